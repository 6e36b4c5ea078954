"""A hand-written wrapper with transformers' static cache, at a size that needs no download."""

import pytest
import torch
from compiled_models import QUICK, needs_compiler
from support import TORCH, import_or_skip

import pt2kit

transformers = import_or_skip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
TOKENS = torch.tensor([[5, 6, 7, 8, 9]])


class WithCache(torch.nn.Module):
    """From new tokens to the logits of the next one. The cache counts the tokens so far."""

    def __init__(self, model, context):
        super().__init__()
        self.model, config = model, model.config
        self.cache = transformers.StaticCache(config=config, max_cache_len=context)
        shape = 1, config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(*shape, model.dtype, model.device)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{number}", getattr(layer, name), persistent=False)

    def forward(self, tokens):
        # The cache goes by position, since releases of transformers differ in its name.
        output = self.model(tokens, None, None, self.cache, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1]


def export(model, context):
    """Two programs of one module, so they have the same weights and the same cache."""
    module = WithCache(model, context).eval()
    length = torch.export.Dim("length", min=1, max=context - 1)
    prompt, token = torch.ones(1, 8, dtype=torch.int64), torch.ones(1, 1, dtype=torch.int64)
    with torch.no_grad():
        programs = {
            "prefill": torch.export.export(module, (prompt,), dynamic_shapes=({1: length},)),
            "decode": torch.export.export(module, (token,)),
        }
    module.cache.reset()  # Exporting has really advanced its count of tokens.
    return programs


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()


@pytest.fixture(scope="module")
def programs(model):
    return export(model, 16)


@pytest.fixture
def modules(programs, tmp_path):
    return pt2kit.load_modules(pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=programs))


@torch.no_grad()
def assert_like_eager(modules, model):
    steps = [modules["prefill"](TOKENS[:, :3])]
    steps += [modules["decode"](TOKENS[:, at : at + 1]) for at in (3, 4)]
    torch.testing.assert_close(torch.cat(steps), model(TOKENS).logits[0, 2:], atol=1e-4, rtol=1e-4)


@needs_compiler
def test_compiling_leaves_the_state_as_it_was(programs, model, tmp_path):
    options = {"inductor_configs": QUICK, "share_weights": TORCH < (2, 10)}
    path = pt2kit.aoti_compile_and_package(programs, package_path=tmp_path / "a.pt2", **options)
    assert programs["decode"].constants["cumulative_length_0"] == 0
    for runtime in ("python", "aoti"):
        assert_like_eager(modules := pt2kit.load_modules(path, runtime), model)
        assert_like_eager(modules.new_session(), model)
    with pytest.raises(pt2kit.errors.InputError, match="at least 1"):
        modules["prefill"](TOKENS[:, :0])


def test_exporting_again_leaves_the_state_as_it_was(modules, model):
    with torch.no_grad():
        torch.export.export(modules["decode"], (TOKENS[:, :1],))
    assert_like_eager(modules, model)


def test_a_cast_that_the_graph_cannot_follow_is_explained(modules):
    with pytest.raises(pt2kit.errors.UnsupportedError, match="names float32.*export the model"):
        modules.to(torch.float64)
    with pytest.raises(KeyError, match="none of .*prefill"):
        modules["prefil"]
