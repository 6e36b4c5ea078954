"""The programs, examples and files of each task, through transformers' own exporter."""

from __future__ import annotations

from typing import Any, Final

import torch
from torch.export import Dim, ExportedProgram
from transformers.exporters import DynamoConfig, DynamoExporter

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.errors import InputError, Remedy, UnsupportedError, quote, warn
from pt2kit.exporting import preprocessing
from pt2kit.exporting.decoder import CachedDecoder
from pt2kit.exporting.embedding import Embedder
from pt2kit.exporting.job import ExportJob, explained
from pt2kit.exporting.preprocessing import TEXTS
from pt2kit.exporting.repository import Repository, cross_encoder_activation
from pt2kit.replay.examples import Example
from pt2kit.tasks.card import LABELS, PREPROCESSOR, Activation, Card, TaskName

DEFAULT_CONTEXT: Final = 1024
#: For a model that names no limit, as its positions are relative.
_LONGEST: Final = 1 << 20
_Inputs = dict[str, torch.Tensor]


class _Exporter(DynamoExporter):
    """transformers' exporter on any torch, since each result is held to the eager answers."""

    min_versions: dict[str, str] = {}
    tested_versions: dict[str, str] = {}


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs, return_dict=True).logits


def pretrained_job(
    source: str,
    *,
    task: TaskName | None,
    revision: str | None,
    context: int | None,
    trust_remote_code: bool,
) -> ExportJob:
    with explained(source, "loaded"):
        repository = Repository(source, revision, trust_remote_code)
        card = repository.card(task)
        assert card.task is not None
        if context is not None and card.task != "text-generation":
            problem = f"{quote(card.source)} is for {card.task}, and has no cache."
            raise InputError(problem, Remedy("Leave out {context}.", context=None))
        if card.task == "image-classification":
            processor = repository.load("AutoImageProcessor", backend="pil")
        else:
            processor = repository.load("AutoTokenizer")
        model = repository.model(card.task)
    with explained(source, "run"), torch.no_grad():
        if card.task == "text-generation":
            return _generation_job(model, processor, card, context)
        model.config.use_cache = False
        if card.task == "image-classification":
            job = _image_job(model, processor, card)
        else:
            job = _text_job(model, processor, card, repository)
    if card.task != "embedding":
        card.activation = _activation(card, repository)
        job.files[LABELS] = [str(label) for _, label in sorted(model.config.id2label.items())]
    return job


def _activation(card: Card, repository: Repository) -> Activation:
    config = repository.config
    if card.task == "reranking":
        name = (cross_encoder_activation(repository) or "Sigmoid").rpartition(".")[2]
        if config.num_labels != 1 or name not in ("Sigmoid", "Identity"):
            raise UnsupportedError(
                f"{quote(card.source)} gives no single score with a known activation.",
                Remedy("Pass {task}.", task="text-classification"),
            )
        return "sigmoid" if name == "Sigmoid" else "none"
    if config.problem_type == "regression":
        return "none"
    is_each_apart = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_each_apart else "softmax"


def _image_job(model: Any, processor: Any, card: Card) -> ExportJob:
    card.inputs = ["pixel_values"]
    card.image = preprocessing.image_steps(processor)
    if card.image is None:
        warn(
            "The preprocessor does more than resize, crop and normalise, so the archive takes "
            "tensors and no pictures."
        )
    picture = preprocessing.sample_pictures()[0]
    pixels = processor(picture, return_tensors="pt")["pixel_values"]
    calls = [{"pixel_values": torch.cat([pixels, pixels.flip(-1)])}, {"pixel_values": pixels}]
    files = {PREPROCESSOR: preprocessing.settings_of(processor)}
    return _stateless_job(_Logits(model), card, calls, {0: Dim.DYNAMIC}, files)


def _text_job(model: Any, tokenizer: Any, card: Card, repository: Repository) -> ExportJob:
    module: Any = _Logits(model)
    settings = repository.json("sentence_bert_config.json")
    if card.task == "embedding":
        module = Embedder(model, repository)
        card.prefix = module.prefix
    longest = settings.get("max_seq_length") or tokenizer.model_max_length
    card.max_length = min(longest, _positions(model))

    def encoded(*texts: list[str]) -> _Inputs:
        options = {"padding": True, "truncation": True, "max_length": card.max_length}
        return dict(tokenizer(*texts, **options, return_attention_mask=True, return_tensors="pt"))

    single = encoded([TEXTS[0]])
    calls = [
        encoded(list(TEXTS[:2]), list(TEXTS[1:])),
        encoded(list(TEXTS)),
        single,
        {name: tensor[:, -1:] for name, tensor in single.items()},
    ]
    card.inputs = list(single)
    is_lower_case = settings.get("do_lower_case", False)
    files = preprocessing.tokenizer_files(tokenizer, card, is_lower_case=is_lower_case)
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC(min=1, max=card.max_length)}
    return _stateless_job(module, card, calls, sizes, files)


def _stateless_job(
    module: torch.nn.Module,
    card: Card,
    calls: list[_Inputs],
    sizes: dict[int, Any],
    files: dict[str, Any],
) -> ExportJob:
    """Export for the first call, and prove all."""
    return ExportJob(
        card=card,
        examples=[Example(kwargs=call, outputs=module(**call)) for call in calls],
        trace=lambda: {DEFAULT_MODEL: _exported(module, calls[0], sizes)},
        files=files,
    )


def _generation_job(model: Any, tokenizer: Any, card: Card, context: int | None) -> ExportJob:
    most = _positions(model)
    if context is not None and context > most:
        problem = f"{quote(card.source)} has only {most:,} positions."
        raise InputError(problem, Remedy("Pass a smaller {context}.", context=None))
    card.inputs = ["input_ids"]
    card.max_length = context or min(most, DEFAULT_CONTEXT)
    named = tokenizer.special_tokens_map.items()
    card.special_tokens = {name: token for name, token in named if isinstance(token, str)}
    ends = model.generation_config.eos_token_id
    card.end_tokens = [ends] if isinstance(ends, int) else list(ends or ())
    card.repetition_penalty = model.generation_config.repetition_penalty or 1.0
    # The answers come from the model without any cache, so they prove the cache too.
    tokens = torch.tensor([tokenizer(TEXTS[2])["input_ids"][: card.max_length]])
    logits = model(input_ids=tokens, use_cache=False, return_dict=True).logits
    end = tokens.shape[1]
    steps = [("prefill", 0, end - 6), ("decode", end - 6, end - 5), ("prefill", end - 5, end - 4)]
    steps += [("prefill", end - 4, end - 1), ("decode", end - 1, end)]
    examples = [
        Example(
            kwargs={"input_ids": tokens[:, start:stop]}, model=name, outputs=logits[:, stop - 1]
        )
        for name, start, stop in steps
    ]
    module = CachedDecoder(model, card.max_length)
    length = Dim.DYNAMIC(min=1, max=card.max_length - 1)
    return ExportJob(
        card=card,
        examples=examples,
        trace=lambda: {
            "prefill": _exported(module, {"input_ids": tokens[:, :3]}, {1: length}),
            "decode": _exported(module, {"input_ids": tokens[:, :1]}, {}),
        },
        files=preprocessing.tokenizer_files(tokenizer, card),
    )


def _positions(model: Any) -> int:
    """How many tokens have a position. Some tables start after the row of the padding."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            return count - table.padding_idx - 1
    return count if count > 0 else _LONGEST


def _exported(module: torch.nn.Module, inputs: _Inputs, sizes: dict[int, Any]) -> ExportedProgram:
    config = DynamoConfig(dynamic_shapes=dict.fromkeys(inputs, sizes))
    sample = {
        name: one.clone(memory_format=torch.contiguous_format) for name, one in inputs.items()
    }
    program, _ = _Exporter().export_program(module.eval(), sample, config)
    return program
