"""The options that all loaders share, and ``device`` among them."""

import inspect
import io

import msgspec
import pytest
import torch
from compiled_models import needs_compiler, net_package
from servers import web_server
from support import mlp, saved

import pt2kit
from pt2kit.objects.loading import LoadOptions

WEIGHTS_BY = {
    "load": lambda f, **options: pt2kit.load(f, **options).state_dict,
    "load_pt2": lambda f, **options: (
        pt2kit.load_pt2(f, **options).exported_programs["model"].state_dict
    ),
    "load_module": lambda f, **options: pt2kit.load_module(f, **options).state_dict(),
    "load_modules": lambda f, **options: pt2kit.load_modules(f, **options)["model"].state_dict(),
}
LOADERS = [
    *(getattr(pt2kit, name) for name in WEIGHTS_BY),
    pt2kit.aoti_load_package,
    pt2kit.distributed.load_module,
    pt2kit.distributed.load_modules,
]


@pytest.fixture(scope="module")
def elsewhere():
    """An archive for a device that no machine has."""
    pt2kit.convert(io.BytesIO(saved(mlp())), file := io.BytesIO(), device="cuda:99")
    return file.getvalue()


def kinds_of(weights):
    return {tensor.device.type for tensor in weights.values()}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_takes_every_option_with_its_default(loader):
    parameters = inspect.signature(loader).parameters
    for name, default in msgspec.structs.asdict(LoadOptions()).items():
        if name != "expected_opset_version":  # Only programs have opsets.
            assert parameters[name].default == default


@pytest.mark.parametrize("name", WEIGHTS_BY)
def test_device_is_where_the_weights_go(name, elsewhere):
    assert kinds_of(WEIGHTS_BY[name](io.BytesIO(elsewhere), device="cpu")) == {"cpu"}
    on_meta = WEIGHTS_BY[name](io.BytesIO(elsewhere), device=torch.device("meta"))
    assert kinds_of(on_meta) == {"meta"}
    with pytest.raises(pt2kit.Pt2Error, match="Pass device=.cpu."):
        WEIGHTS_BY[name](io.BytesIO(elsewhere), device="cuda:98")


@pytest.mark.parametrize("loader", [*LOADERS, pt2kit.load_package])
def test_a_wrong_device_is_refused_before_the_file_is_opened(loader):
    with pytest.raises(ValueError, match="device or map_location, not both"):
        loader("absent.pt2", device="cpu", map_location="cpu")
    with pytest.raises(ValueError, match="device: 'gpu' is not a device"):
        loader("absent.pt2", device="gpu")
    with pytest.raises(TypeError, match="goes in map_location"):
        loader("absent.pt2", device={"cuda": "cpu"})


@needs_compiler
@pytest.mark.parametrize("loader", [pt2kit.aoti_load_package, pt2kit.load_package])
def test_a_build_loads_only_to_the_device_that_it_was_compiled_for(loader):
    assert kinds_of(loader(net_package(), device="cpu").state_dict()) == {"cpu"}
    with pytest.raises(pt2kit.Pt2Error, match="was compiled for cpu"):
        loader(net_package(), device="meta")


def test_the_device_of_an_inner_patch_replaces_an_outer_map_location(elsewhere):
    with pytest.raises(ValueError, match="not both"):
        pt2kit.patch_torch(device="cpu", map_location="cpu")
    with pt2kit.patch_torch(map_location="meta"):
        with pt2kit.patch_torch(device="cpu"):
            assert kinds_of(torch.export.load(io.BytesIO(elsewhere)).state_dict) == {"cpu"}
        assert kinds_of(torch.export.load(io.BytesIO(elsewhere)).state_dict) == {"meta"}


@pytest.mark.parametrize("headers", [{"Authorization": None}, {"X-Count": 1}, [("A", "b")]])
def test_headers_that_are_no_text_are_a_type_error(headers):
    with web_server() as server, pytest.raises(TypeError, match="header"):
        pt2kit.load(f"{server.address}/model.pt2", storage_options={"headers": headers})
