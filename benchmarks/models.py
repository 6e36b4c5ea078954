"""Real Hugging Face models, ready for torch.export.

Each function returns (module, example_args, dynamic_shapes). The module is in
eval mode and takes and returns plain tensors, so its archive loads in a process
without transformers:

    module, args, dynamic_shapes = distilgpt2()
    program = torch.export.export(module, args, dynamic_shapes=dynamic_shapes)
"""

import torch
import transformers
from torch.export import Dim


class _Plain(torch.nn.Module):
    """Pass positional tensors to `model` by name; return one output field."""

    def __init__(self, model, inputs, output, **fixed):
        super().__init__()
        self.model, self.inputs, self.output, self.fixed = model, inputs, output, fixed
        self.eval()

    def forward(self, *tensors):
        return self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.fixed)[self.output]


def _case(module, args, dims):
    # forward(*tensors) has one parameter, so the specs nest one level.
    return module, args, (dims,)


def _randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def _ids(length):
    return torch.randint(5, 1000, (2, length), generator=torch.Generator().manual_seed(0))


def _text(module):
    ids = _ids(8)
    dims = {0: Dim("batch", max=64), 1: Dim("seq", max=512)}
    return _case(module, (ids, torch.ones_like(ids)), (dims, dims))


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return _text(_Plain(model, ("input_ids", "attention_mask"), "logits", use_cache=False))


def minilm():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return _text(_Plain(model, ("input_ids", "attention_mask"), "last_hidden_state"))


def t5_small():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    module = _Plain(model, ("input_ids", "decoder_input_ids"), "logits", use_cache=False)
    batch = Dim("batch", max=64)
    dims = ({0: batch, 1: Dim("src", max=512)}, {0: batch, 1: Dim("tgt", max=512)})
    return _case(module, (_ids(8), _ids(5)), dims)


def whisper_tiny():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    module = _Plain(model, ("input_features", "decoder_input_ids"), "logits", use_cache=False)
    batch = Dim("batch", max=64)
    dims = ({0: batch}, {0: batch, 1: Dim("tgt", max=447)})
    return _case(module, (_randn(2, 80, 3000), _ids(5)), dims)


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    module = _Plain(model, ("pixel_values",), "logits")
    return _case(module, (_randn(2, 3, 224, 224),), ({0: Dim("batch", max=64)},))


def bert_base():
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    return _text(_Plain(model, ("input_ids", "attention_mask"), "last_hidden_state"))


def vit_base():
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    module = _Plain(model, ("pixel_values",), "logits")
    return _case(module, (_randn(2, 3, 224, 224),), ({0: Dim("batch", max=64)},))


def mlp():
    """So small that a call is all overhead."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    return nn.Sequential(*layers).eval(), (_randn(2, 32),), ({0: Dim("batch")},)


def narrow_llama(layers=20):
    """The benchmark's graph: many nodes, few weights, no download."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
    )
    module = _Plain(
        transformers.LlamaForCausalLM(config), ("input_ids",), "logits", use_cache=False
    )
    # torch 2.10 to 2.12 cannot prove a guard on the length, which a named Dim requires.
    return _case(module, (_ids(16),), ({0: Dim("batch", max=64), 1: Dim.DYNAMIC(max=512)},))


def distilgpt2_pair():
    """Two exported programs on one set of weights: any length, and a single token."""
    module, args, dynamic_shapes = distilgpt2()
    return {
        "prefill": torch.export.export(module, args, dynamic_shapes=dynamic_shapes),
        "decode": torch.export.export(module, tuple(a[:, :1].clone() for a in args)),
    }
