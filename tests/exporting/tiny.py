"""Folders of small random models, as transformers and sentence-transformers save them."""

import json

import pytest
import torch
from support import import_or_skip

transformers = import_or_skip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SIZES = {
    "vocab_size": 259,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.5,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{% if message.role == 'tool' %}{{ raise_exception('No tools') }}{% endif %}"
    "{% generation %}{{ message.role }}: {{ message.content | trim }}{% endgeneration %}"
    "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def byte_tokenizer(*, is_encoder, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate(["<s>", "<pad>", "</s>", *alphabet])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    if is_encoder:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>",
            pair="<s> $A </s> $B:1 </s>:1",
            special_tokens=[("<s>", 0), ("</s>", 2)],
        )
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def text_model(folder, name, *, template=None, **settings):
    """Save a model of the class `name` with a tokenizer, and return both."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES | settings)).eval()
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * name.startswith("Bert")]
    tokenizer = byte_tokenizer(
        is_encoder=not model.can_generate(), chat_template=template, model_input_names=inputs
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_steps(folder, **steps):
    """List sentence-transformers' modules after the encoder, each with its settings."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings in steps.items():
        entries.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        write_json(folder / kind / "config.json", settings)
    write_json(folder / "modules.json", entries)
