"""A program that was traced on ``meta`` gives the eager model's answer, or is refused."""

import io

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from support import import_or_skip, saved, stock_saved
from torch._subclasses.fake_tensor import FakeTensorMode

import pt2kit
from pt2kit.errors import MismatchError, Pt2Error, UnsupportedError

X = torch.randn(2, 8, 8, 3, generator=torch.Generator().manual_seed(0))
DOUBT = "was traced on meta, and node .*with fake tensors"


class Convolved(torch.nn.Conv2d):
    """Its result is channels-last on the CPU, and contiguous on meta."""

    def __init__(self, then):
        super().__init__(3, 4, 3)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x.permute(0, 3, 1, 2)))


def models(then):
    """The eager model, and its program on meta."""
    with torch.device("meta"):
        blank = Convolved(then)
    return Convolved(then).requires_grad_(False), torch.export.export(blank, (X.to("meta"),))


def weights_of(model):
    return io.BytesIO(save({name: t.clone() for name, t in model.state_dict().items()}))


def by_save(program, eager, **options):
    return pt2kit.load_module(io.BytesIO(saved(program, weights=weights_of(eager), **options)))


def by_replace(program, eager, write=saved, **options):
    out = io.BytesIO()
    pt2kit.replace_weights(io.BytesIO(write(program)), weights_of(eager), out, **options)
    return pt2kit.load_module(out)


def by_replace_in_torchs_file(program, eager):
    return by_replace(program, eager, stock_saved)


def by_replace_after_convert(program, eager):
    pt2kit.convert(io.BytesIO(saved(program)), out := io.BytesIO(), device="cpu", strip=True)
    return by_replace(program, eager, lambda _: out.getvalue())


def by_saving_torchs_file(program, eager):
    return by_save(pt2kit.load(io.BytesIO(stock_saved(program)), map_location="meta"), eager)


FILLS = [by_save, by_replace, by_replace_after_convert, by_saving_torchs_file]


def writes_to_a_copy(y):
    return y + y.contiguous().relu_()


def without_gradients(y):
    with torch.no_grad():
        return writes_to_a_copy(y)


def writes_to_a_slice(y):
    y.contiguous()[:, 0].zero_()
    return y


def writes_through_a_reshape(y):
    copy = y.contiguous()
    copy.reshape(-1).zero_()
    return copy


def writes_as_out(y):
    with torch.no_grad():
        torch.neg(y + 1, out=y.contiguous())
    return y


def after_a_size_from_data(y):
    return (y > 0).nonzero().sum() + writes_to_a_copy(y)


def in_a_branch(y):
    def flat(y):
        return y.contiguous().view(2, -1) * 2

    return torch.cond(y.sum() > 0, flat, flat, (y,))


def after_attention(y):
    heads = (y.reshape(2, 4, 6, 6).clone(memory_format=torch.contiguous_format)).transpose(1, 2)
    return writes_to_a_copy(F.scaled_dot_product_attention(heads, heads, heads))


def after_a_roll(y):
    return writes_to_a_copy(y.roll(1, 1) + 1)


def under_autocast(y):
    with torch.autocast("cpu"):
        product = y @ y
    return y.to(product.dtype)


WRONG = [
    writes_to_a_copy,
    without_gradients,
    writes_to_a_slice,
    writes_through_a_reshape,
    writes_as_out,
    after_a_size_from_data,
    in_a_branch,
    after_attention,
    after_a_roll,
    under_autocast,
    pytest.param(lambda y: y.contiguous().view(2, -1), id="view"),
    pytest.param(lambda y: (y + 1).contiguous().as_strided((2, 9), (9, 1)), id="as_strided"),
]


@pytest.mark.parametrize("then", WRONG)
def test_a_wrong_trace_is_refused_however_it_is_filled(then):
    eager, program = models(then)
    for fill in (*FILLS, by_replace_in_torchs_file):
        with pytest.raises(UnsupportedError, match=DOUBT):
            fill(program, eager)


def assigned(module, eager):
    module.load_state_dict(eager.state_dict(), assign=True)


def emptied(module, eager):
    module.to_empty(device="cpu").load_state_dict(eager.state_dict())


def set_one_by_one(module, eager):
    module.weight, module.bias = eager.weight, eager.bias


@pytest.mark.filterwarnings("ignore:.*had no data when it was saved")
@pytest.mark.parametrize("give", [assigned, emptied, set_one_by_one])
@pytest.mark.parametrize("load", [pt2kit.load_module, lambda f: pt2kit.load(f).module()])
def test_a_module_that_is_filled_after_its_load_is_right_or_refused(load, give):
    eager, program = models(writes_to_a_copy)
    module = load(io.BytesIO(saved(program)))
    assert module(X.to("meta")).shape == eager(X).shape
    with pytest.raises(UnsupportedError, match=DOUBT):
        give(module, eager)
        module(X)
    eager, program = models(lambda y: y.reshape(2, -1).view(-1).relu_())
    give(module := load(io.BytesIO(saved(program))), eager)
    assert torch.equal(module(X), eager(X))


def test_decomposing_does_not_hide_a_write():
    eager, program = models(writes_to_a_copy)
    program = program.run_decompositions()
    for fill in (by_save, by_replace):
        with pytest.raises(UnsupportedError, match=DOUBT):
            fill(program, eager)


def test_fakes_get_it_right():
    eager, _ = models(writes_to_a_copy)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = Convolved(writes_to_a_copy)
    for fill in (by_save, by_replace):
        assert torch.equal(fill(torch.export.export(fake, (X,)), eager)(X), eager(X))


def test_a_tensor_that_forward_spells_out_is_named():
    eager, program = models(lambda y: y[:, [2, 0]])
    for fill in (by_save, by_replace):
        with pytest.raises(Pt2Error, match="lifted_tensor_0.*with fake tensors"):
            fill(program, eager)


def test_a_save_clears_what_is_sound_for_a_later_fill_on_that_device():
    eager, program = models(lambda y: y.contiguous().reshape(2, -1).view(-1).relu_())
    for fill in FILLS:
        assert torch.equal(fill(program, eager)(X), eager(X))
    with pytest.raises(UnsupportedError, match=r"pt2kit.save\(program, f, weights="):
        by_replace_in_torchs_file(program, eager)
    for fill in (by_save, by_replace):
        with pytest.raises(UnsupportedError, match=DOUBT):
            fill(program, eager, device="xla")


def test_only_the_eager_models_answers_prove_a_program(tmp_path):
    eager, program = models(lambda y: y + y.relu_())
    proof = [pt2kit.Example((X,), outputs=eager(X))]
    pt2kit.save(program, path := tmp_path / "a.pt2", weights=weights_of(eager), examples=proof)
    for examples in (None, [(X,)], [pt2kit.Example((X,))], path):
        with pytest.raises(UnsupportedError, match=DOUBT):
            by_save(program, eager, examples=examples)
    newer, _ = models(eager.then)
    pt2kit.replace_weights(path, weights_of(newer), path)
    assert torch.equal(pt2kit.load_module(path)(X), newer(X))


def test_a_proof_that_fails_or_is_of_another_program_writes_nothing(tmp_path):
    eager, program = models(writes_to_a_copy)
    path = tmp_path / "a.pt2"
    with pytest.raises(MismatchError):
        examples = [pt2kit.Example((X,), outputs=eager(X))]
        pt2kit.save(program, path, weights=weights_of(eager), examples=examples)
    eager.then = torch.relu
    programs = {"model": models(torch.relu)[1], "other": program}
    examples = [pt2kit.Example((X,), outputs=eager(X))]
    with pytest.raises(UnsupportedError, match=f"'other': {DOUBT}"):
        pt2kit.package_pt2(
            path, exported_programs=programs, weights=weights_of(eager), examples=examples
        )
    assert not path.exists()


@pytest.mark.parametrize("name", ["Llama", "Bert", "ResNet", "Dinov2"])
def test_common_models_are_filled_without_examples(name):
    transformers = import_or_skip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 32, "use_cache": False, "image_size": 42}
    if name == "ResNet":
        sizes = {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 4}
    config = getattr(transformers, f"{name}Config")(**sizes)
    eager = transformers.AutoModel.from_config(config).eval()
    with torch.device("meta"):
        blank = transformers.AutoModel.from_config(config).eval()
    x = torch.arange(12).view(2, 6) if name in ("Llama", "Bert") else torch.randn(2, 3, 28, 28)
    program = torch.export.export(blank, (x.to("meta"),))
    # It also has the buffers that no state dict has.
    everything = {n: t.contiguous() for n, t in (*eager.named_parameters(), *eager.named_buffers())}
    for write in (saved, stock_saved):
        pt2kit.replace_weights(
            io.BytesIO(write(program)), io.BytesIO(save(everything)), out := io.BytesIO()
        )
        found = pt2kit.load_module(out)(x).last_hidden_state
        torch.testing.assert_close(found, eager(x).last_hidden_state)
