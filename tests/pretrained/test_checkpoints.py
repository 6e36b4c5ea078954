"""Models that are exported on ``meta`` and filled from their own checkpoints on the Hub."""

import pytest
import torch
from support import import_or_skip

import pt2kit

pytestmark = pytest.mark.slow


def following_hints(program, path, weights):
    options = {}
    for _ in range(3):
        try:
            return pt2kit.save(program, path, weights=weights, **options) or options
        except pt2kit.Pt2Error as error:
            options |= error.remedy.options
    raise AssertionError(options)


def test_dinov2_with_the_suggested_names(tmp_path):
    transformers, name = import_or_skip("transformers"), "facebook/dinov2-small"
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name))
        program = torch.export.export(model.eval(), (torch.ones(2, 3, 224, 224),))
    assert following_hints(program, tmp_path / "a.pt2", f"hf://{name}").keys() <= {"rename"}
    x, eager = torch.randn(2, 3, 224, 224), transformers.AutoModel.from_pretrained(name)
    torch.testing.assert_close(torch.export.load(tmp_path / "a.pt2").module()(x)[0], eager(x)[0])


def test_smollm2_in_float32(tmp_path):
    transformers, name = import_or_skip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    kind = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.float32).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    ids = torch.arange(18).view(2, 9)
    program = torch.export.export(
        model, (ids[:, :5].to("meta"),), dynamic_shapes=({1: torch.export.Dim.AUTO},)
    )
    assert following_hints(program, tmp_path / "a.pt2", f"hf://{name}") == {"cast": True}
    found = pt2kit.load_module(tmp_path / "a.pt2", mmap=True)(ids).logits
    torch.testing.assert_close(found, kind.from_pretrained(name, dtype=torch.float32)(ids).logits)
