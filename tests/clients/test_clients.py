"""Libraries that take exported programs, with ours. The slow ones need the `clients` extra."""

import pytest
import torch
from same_module import is_ours
from support import import_or_skip, stock_saved

import pt2kit

X = torch.randn(5, 3, 8, 8)


def net():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(144, 2)
    return torch.nn.Sequential(*layers).eval()


@pytest.fixture(params=["ours", "stock"])
def path(request, tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=16)},)
    program = torch.export.export(net(), (X,), dynamic_shapes=shapes)
    if request.param == "ours":
        pt2kit.save(program, tmp_path / "net.pt2")
    else:
        (tmp_path / "net.pt2").write_bytes(stock_saved(program))
    return tmp_path / "net.pt2"


def test_torchao_quantises_our_module_as_it_does_torchs(path):
    import_or_skip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def quantised(module):
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = prepare_pt2e(module, quantizer)
        prepared(X)
        return convert_pt2e(prepared)

    ours, torchs = (quantised(api.load(path).module()) for api in (pt2kit, torch.export))
    assert "quantize_per_tensor" in ours.code and ours.code == torchs.code
    assert ours(X[:3]).equal(torchs(X[:3]))
    pt2kit.save(torch.export.export(ours, (X,)), path)
    assert pt2kit.load(path).module()(X).equal(torchs(X))


@pytest.mark.slow
def test_onnx_export_runs_in_onnxruntime(path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(pt2kit.load(path), f=path.with_suffix(".onnx"), verbose=False)
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"))
    (result,) = session.run(None, {session.get_inputs()[0].name: X[:3].numpy()})
    torch.testing.assert_close(torch.from_numpy(result), net()(X[:3]))


@pytest.mark.slow
def test_executorch_lowers_it(path):
    exir = pytest.importorskip("executorch.exir")
    ours, torchs = (exir.to_edge(api.load(path)) for api in (pt2kit, torch.export))
    assert ours.exported_program().graph_module.code == torchs.exported_program().graph_module.code
    torch.testing.assert_close(ours.exported_program().module()(X[:3]), net()(X[:3]))
    assert len(ours.to_executorch().buffer) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("saver", ["patched", "stock"])
def test_mlflow_saves_and_loads_through_the_patch(saver, tmp_path):
    flavour = pytest.importorskip("mlflow.pytorch")
    with pt2kit.patch_torch() as patch:
        if saver == "stock":
            patch.undo()
        options = {"input_example": X.numpy(), "pip_requirements": []}
        flavour.save_model(net(), tmp_path / "m", serialization_format="pt2", **options)
    with pt2kit.patch_torch(mmap=True):
        module = flavour.load_model(tmp_path / "m")
    assert is_ours(module)
    for loaded in (module, flavour.load_model(tmp_path / "m")):
        torch.testing.assert_close(loaded(X[:3]), net()(X[:3]))
