"""A model on the Hugging Face Hub or in a folder: its files, its task and its weights."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Final

import torch
import transformers
import yaml
from huggingface_hub.repocard import metadata_load
from transformers.utils import cached_file

from pt2kit.errors import Remedy, UnsupportedError, UntrustedError, quote
from pt2kit.tasks.card import TASKS, Card, TaskName

_LOADERS: Final = {
    "embedding": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "reranking": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
    "text-generation": "AutoModelForCausalLM",
}
#: transformers names a model's class after its head.
_HEADS: Final[dict[str, TaskName]] = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}
_NAME_TASK: Final = Remedy("Pass {task} with one of {}.", ", ".join(TASKS), task=None)


class Repository:
    """Every file comes from one commit, whatever is pushed meanwhile."""

    def __init__(self, source: str, revision: str | None, trust_remote_code: bool) -> None:
        self._source = source
        self._trust_remote_code = trust_remote_code
        is_local = os.path.isdir(source)
        #: A folder's whole path would tell of this machine.
        self.name = Path(source).resolve().name if is_local else source
        self.revision = None
        if not is_local:
            self.revision = Path(
                str(cached_file(source, "config.json", revision=revision))
            ).parent.name
        self.config = self.load("AutoConfig")

    def load(self, loader: str, **options: Any) -> Any:
        """Call ``from_pretrained`` of one of transformers' classes."""
        try:
            return getattr(transformers, loader).from_pretrained(
                self._source,
                revision=self.revision,
                trust_remote_code=self._trust_remote_code,
                **options,
            )
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            raise UntrustedError(
                f"{quote(self.name)} needs Python code of its own.",
                Remedy("If you trust it, pass {trust_remote_code}.", trust_remote_code=True),
            ) from error

    def file(self, name: str) -> str | None:
        """The local path of a file, if the model has it."""
        return cached_file(
            self._source, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )

    def json(self, name: str) -> Any:
        """The content of a file, or an empty dict if the model has none."""
        path = self.file(name)
        return {} if path is None else json.loads(Path(path).read_bytes())

    def card(self, task: TaskName | None) -> Card:
        metadata: dict[str, Any] = {}
        if readme := self.file("README.md"):
            with contextlib.suppress(ValueError, yaml.YAMLError):  # Then no licence is known.
                metadata = metadata_load(readme) or {}
        licence = metadata.get("license_name") or metadata.get("license")
        return Card(
            source=self.name,
            revision=self.revision,
            license=", ".join(licence) if isinstance(licence, list) else licence,
            task=task or self._task(),
        )

    def model(self, task: TaskName) -> Any:
        loader = _LOADERS[task]
        if (
            task == "embedding"
            and type(self.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        ):
            loader = "AutoModelForTextEncoding"  # This leaves out any decoder.
        model, report = self.load(loader, dtype=torch.float32, output_loading_info=True)
        # An embedding does not use the pooler, which many checkpoints leave out.
        unused = ("pooler.",) if task == "embedding" else ()
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise UnsupportedError(
                f"{quote(self.name)} has no weights for {task}: {quote(missing)} would be random.",
                "Choose a model that was trained for it.",
            )
        return model.eval()

    def _task(self) -> TaskName:
        config = self.config
        classes = " ".join(config.architectures or ())
        task = next((task for head, task in _HEADS.items() if head in classes), None)
        if config.model_type == "timm_wrapper" and config.num_labels:
            return "image-classification"
        if task == "text-classification":
            is_score = config.num_labels == 1 and config.problem_type is None
            return "reranking" if is_score or cross_encoder_activation(self) else task
        kind = self.json("config_sentence_transformers.json").get("model_type")
        if self.file("modules.json") and kind in (None, "SentenceTransformer"):
            return "embedding"
        if task is None or self.file("modules.json"):
            problem = (
                f"{quote(self.name)} is a {quote(kind or classes)}, which is of no known task."
            )
            raise UnsupportedError(problem, _NAME_TASK)
        return task


def cross_encoder_activation(repository: Repository) -> str | None:
    """The class that sentence-transformers applies to one logit, wherever its release wrote it."""
    config = repository.config
    if config.num_labels != 1:
        return None
    return (
        repository.json("config_sentence_transformers.json").get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
