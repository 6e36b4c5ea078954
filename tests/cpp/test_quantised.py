"""Programs that torchao quantised run in libtorch alone, with the eager model's results."""

import functools
import io

import pytest
import torch
from cpp import c_api
from cpp.building import drive, needs_cmake, needs_cpp
from safetensors.torch import save_file
from support import import_or_skip, saved, stock_load, stock_saved
from torch import nn

import pt2kit
from pt2kit.errors import UnsupportedError

BATCH = [{0: torch.export.Dim("batch")}]
KINDS = ("int8 weights", "int8 dynamic", "pt2e static", "pt2e dynamic")


class Regions(nn.Module):
    """One of its weights is read both inside a region and outside."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        with torch.no_grad():
            x = self.first(x)
        return self.second(self.first(x))


def with_subclasses(model, kind):
    ao = import_or_skip("torchao").quantization
    is_dynamic = kind == "int8 dynamic"
    config = ao.Int8DynamicActivationInt8WeightConfig if is_dynamic else ao.Int8WeightOnlyConfig
    ao.quantize_(model.eval(), config())
    return model


@functools.cache
def quantised(kind):
    """The eager model, its program, and the shape of one input."""
    torch.manual_seed(0)
    if kind.startswith("int8"):
        shape = (5, 32)
        model = with_subclasses(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8)), kind)
    else:
        flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e", exc_type=ImportError)
        x86 = pytest.importorskip(
            "torchao.quantization.pt2e.quantizer.x86_inductor_quantizer", exc_type=ImportError
        )
        shape = (3, 4, 4)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)).eval()
        model = torch.export.export(model, (torch.randn(2, *shape),), dynamic_shapes=BATCH).module()
        config = x86.get_default_x86_inductor_quantization_config(is_dynamic="dynamic" in kind)
        model = flow.prepare_pt2e(model, x86.X86InductorQuantizer().set_global(config))
        model(torch.randn(8, *shape))
        model = flow.convert_pt2e(model)
    program = torch.export.export(model, (torch.randn(2, *shape),), dynamic_shapes=BATCH)
    return model, program, shape


@functools.cache
def archive(kind):
    return saved(quantised(kind)[1], cpp=True, examples=True)


@needs_cmake
@pytest.mark.parametrize("kind", KINDS)
def test_a_process_without_python_gives_the_eager_results(kind, tmp_path):
    model, _, shape = quantised(kind)
    (path := tmp_path / "a.pt2").write_bytes(archive(kind))
    x = torch.randn(7, *shape)
    (result,) = drive(path, "run", x).values()
    assert torch.equal(result, model(x))
    for x in torch.randn(1, *shape) * 50, torch.zeros(3, *shape), torch.rand(2, *shape):
        assert torch.equal(c_api.module_of(path)(x), model(x))
        torch.testing.assert_close(c_api.module_of(path, fast=True)(x), model(x))


@needs_cpp
@pytest.mark.parametrize("runtime", ["cpp", "fast"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_in_cpp_from_python(kind, runtime):
    report = pt2kit.check(io.BytesIO(archive(kind)), runtime=runtime)
    assert report.ok and report.outputs, report


@pytest.mark.parametrize("kind", KINDS)
def test_the_program_stays_as_it_was_and_a_rewrite_keeps_its_plan(kind):
    model, program, shape = quantised(kind)
    x = torch.randn(3, *shape)
    assert torch.equal(stock_load(archive(kind)).module()(x), model(x))
    assert pt2kit.fingerprint(io.BytesIO(archive(kind))) == pt2kit.fingerprint(program)
    for device in None, "cuda":
        pt2kit.convert(io.BytesIO(archive(kind)), again := io.BytesIO(), device=device)
        report = pt2kit.verify(again)
        assert report.ok and not report.warnings
        with pt2kit.open(again) as opened:
            plan = opened.read("pt2kit/plan.msgpack")
        assert (b"cuda" in plan) == (device == "cuda") != (b"cpu" in plan)


@needs_cmake
@pytest.mark.parametrize("save", [saved, stock_saved])
def test_convert_plans_int8_weights_wherever_they_are_read(save, tmp_path):
    model = with_subclasses(Regions(), "int8 weights")
    x = torch.randn(3, 32)
    program = torch.export.export(model, (x,))
    pt2kit.convert(io.BytesIO(save(program)), path := tmp_path / "a.pt2", cpp=True)
    (result,) = drive(path, "run", x).values()
    assert torch.equal(result, model(x))


@pytest.mark.parametrize("save", [saved, stock_saved])
@pytest.mark.parametrize("kind", ["int8 dynamic", "pt2e static"])
def test_convert_refuses_an_operator_that_has_no_form(kind, save, tmp_path):
    with pytest.raises(
        UnsupportedError, match="would lack the operator '(torchao|quantized_d).*cpp="
    ):
        pt2kit.convert(io.BytesIO(save(quantised(kind)[1])), tmp_path / "a.pt2", cpp=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{}, {"partial": True}, {"partial": True, "ignore_unknown": True}]
)
def test_a_float_checkpoint_for_a_quantised_weight_is_refused(options, tmp_path):
    checkpoint = {"0.weight": torch.ones(16, 32), "0.bias": torch.ones(16)}
    save_file(checkpoint, path := tmp_path / "a.safetensors")
    with pytest.raises(UnsupportedError, match="'0.weight' is quantised.*'0.weight.qdata'"):
        pt2kit.replace_weights(io.BytesIO(archive("int8 weights")), path, io.BytesIO(), **options)


@pytest.mark.parametrize("name", ["choose_qparams", "choose_qparams_symmetric"])
@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.uint8, 0, 255), (torch.int8, -127, 127)])
def test_our_form_of_choose_qparams_is_torchs_kernel(name, dtype, low, high):
    from pt2kit.fx.forms import _choose_qparams

    pytest.importorskip("torch.ao.quantization.fx._decomposed", exc_type=ImportError)
    op = getattr(torch.ops.quantized_decomposed, name).tensor
    torch.manual_seed(0)
    samples = [
        torch.randn(9) * 10.0**power + shift for power in range(-6, 6) for shift in (-1, 0, 1)
    ]
    for x in torch.zeros(2), *samples, *(x.bfloat16() for x in samples):
        ours = _choose_qparams(x, low, high, 2**-12, dtype, is_symmetric="symmetric" in name)
        torch.testing.assert_close(ours, op(x, low, high, 2**-12, dtype), rtol=0, atol=0)
