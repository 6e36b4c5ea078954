"""A build computes with the weights that its module shows, however they came to be there."""

import copy
import pickle

import pytest
import torch
from compiled_models import (
    WIDTH,
    Net,
    assert_runs_like,
    export_head,
    files_of,
    kept,
    needs_compiler,
    net_package,
    stock_compile,
)
from torch._inductor.package import package_aoti
from torch.export.pt2_archive._package import package_pt2 as stock_package_pt2

import pt2kit
from pt2kit.errors import InputError, UnsupportedError
from pt2kit.runtime.aoti.baked_weights import BakedWeights, WeightSource

pytestmark = needs_compiler
X = torch.linspace(-1, 1, 32).view(2, 16)


class Mixed(torch.nn.Module):
    """With torch's defaults, each of its weights reaches the code in another way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
        self.tied.weight = self.first.weight
        self.last = torch.nn.Linear(16, 3)
        self.offset = torch.randn(16)
        self.register_buffer("total", torch.ones(16))
        self.register_buffer("gain", torch.randn(16))
        self.requires_grad_(False)

    def forward(self, x, scale):
        self.total.add_(x.sum(0))
        return self.last(self.tied(self.first(x * scale) + self.offset) * self.gain + self.total)


def export_mixed(model):
    return torch.export.export(model, (X, 3.0))


@kept
def mixed_package(path):
    package_aoti(path, stock_compile(export_mixed(Mixed())))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return files_of(mixed_package(), tmp_path_factory.mktemp("mixed") / "files")


@pytest.fixture(scope="module")
def paired(files, tmp_path_factory):
    path = tmp_path_factory.mktemp("paired") / "a.pt2"
    return pt2kit.package_pt2(path, exported_programs=export_mixed(Mixed()), aoti_files=files)


def assert_alike(module, eager):
    torch.testing.assert_close(module(X, 3.0), eager(X, 3.0))


def in_inference_mode(owner, name):
    with torch.inference_mode():
        getattr(owner, name).data.mul_(2)


def assigned(owner, name):
    old = getattr(owner, name)
    is_parameter = isinstance(old, torch.nn.Parameter)
    setattr(owner, name, torch.nn.Parameter(old * 2, False) if is_parameter else old * 2)


CHANGES = {
    "data": lambda owner, name: getattr(owner, name).data.mul_(2),
    "numpy": lambda owner, name: getattr(owner, name).numpy().fill(0.5),
    "inference mode": in_inference_mode,
    "new data": lambda owner, name: setattr(getattr(owner, name), "data", getattr(owner, name) + 1),
    "assigned": assigned,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("weight", "stays_compiled"),
    [
        ("last.weight", True),
        ("gain", True),
        ("total", True),
        ("last.bias", False),
        ("offset", False),
    ],
)
def test_every_change_to_a_weight_of_torchs_build_counts(
    weight, stays_compiled, change, paired, compiled_calls
):
    module, eager = pt2kit.load_module(paired, "auto"), Mixed()
    assert_alike(module, eager)
    path, _, name = weight.rpartition(".")
    for model in (module, eager):
        CHANGES[change](model.get_submodule(path), name)
    assert_alike(module, eager)
    assert len(compiled_calls) == 1 + stays_compiled


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_weight_that_the_code_reads_a_copy_of_is_followed(is_inference):
    module, eager = pt2kit.aoti_load_package(net_package()), Net()
    with torch.inference_mode(is_inference):
        weight = torch.nn.Parameter(torch.randn(WIDTH, 3).T, requires_grad=False)
        module.last.weight = eager.last.weight = weight
        assert_runs_like(module, eager)
        weight.numpy().fill(0.5)
        assert_runs_like(module, eager)


def test_another_view_at_the_same_address_is_followed():
    module, eager = pt2kit.aoti_load_package(net_package()), Net()
    assert_runs_like(module, eager)
    for model in (module, eager):
        model.first.weight.data = model.first.weight.data.T
    assert_runs_like(module, eager)


def test_a_write_to_a_large_frozen_weight_is_noticed():
    weights = [torch.ones(1 << 13)]
    baked = BakedWeights({"frozen": WeightSource(0, None)}, weights)
    assert baked.changed(weights) is None
    view = weights[0].numpy()
    assert baked.changed(weights) is None
    view[-1] = 2
    assert baked.changed(weights) == "frozen"


def packaged_by_stock(weight, files, tmp_path):
    """The model changed between compiling and packaging."""
    eager, path = Mixed(), str(tmp_path / "a.pt2")
    owner, _, name = weight.rpartition(".")
    getattr(eager.get_submodule(owner), name).mul_(2)
    stock_package_pt2(
        path, exported_programs={"model": export_mixed(eager)}, aoti_files={"model": files}
    )
    return path, eager


@pytest.mark.parametrize("weight", ["last.weight", "gain"])
def test_the_code_is_given_the_values_of_its_program(weight, files, tmp_path, compiled_calls):
    path, eager = packaged_by_stock(weight, files, tmp_path)
    assert_alike(pt2kit.load_module(path, "auto"), eager)
    assert compiled_calls


@pytest.mark.parametrize("weight", ["last.bias", "offset"])
@pytest.mark.parametrize("runtime", ["auto", "aoti"])
def test_code_with_other_values_inside_is_not_run(runtime, weight, files, tmp_path, compiled_calls):
    path, eager = packaged_by_stock(weight, files, tmp_path)
    with pytest.warns(pt2kit.Pt2Warning, match=f"other values for .*{weight}"):
        module = pt2kit.load_module(path, runtime)
    assert_alike(module, eager)
    assert not compiled_calls


def test_code_with_another_constant_input_than_its_program_is_not_run(files, tmp_path):
    program = torch.export.export(Mixed(), (X, 5.0))
    path = pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=program, aoti_files=files)
    with pytest.warns(pt2kit.Pt2Warning, match="another value for the input scale"):
        module = pt2kit.aoti_load_package(path)
    torch.testing.assert_close(module(X, 5.0), Mixed()(X, 5.0))


def test_a_program_that_the_code_was_not_compiled_from_is_not_packaged_with_it(files, tmp_path):
    newer = Mixed()
    newer.last.weight.mul_(2)
    for program, message in (
        (export_mixed(newer), "different values for .*last.weight"),
        (export_head(Net()), "other inputs or outputs"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=program, aoti_files=files)
    assert not list(tmp_path.iterdir())


def test_auto_runs_the_program_where_the_code_is_anothers(files, tmp_path):
    path, x = str(tmp_path / "a.pt2"), torch.ones(2, WIDTH)
    stock_package_pt2(
        path, exported_programs={"model": export_head(Net())}, aoti_files={"model": files}
    )
    with pytest.warns(pt2kit.Pt2Warning, match="other inputs or outputs"):
        module = pt2kit.load_module(path, "auto")
    torch.testing.assert_close(module(x), Net().first(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_torchs_build_carries_on_from_its_state(clone):
    runner, eager = pt2kit.aoti_load_package(mixed_package()), Mixed()
    assert_alike(runner, eager)
    twin, other = clone(runner), copy.deepcopy(eager)
    for _ in range(2):
        assert_alike(twin, other)
    assert_alike(runner, eager)
    with pytest.raises(InputError, match="must be 3.0 as in the first call, not 5.0"):
        twin(X, 5.0)


@pytest.mark.slow
def test_the_state_is_found_where_large_weights_follow_the_library(tmp_path):
    files = stock_compile(export_mixed(Mixed()), **{"aot_inductor.force_mmap_weights": True})
    runner, eager = (
        pt2kit.aoti_load_package(pt2kit.package_aoti(tmp_path / "a.pt2", files)),
        Mixed(),
    )
    assert_alike(runner, eager)
    assert_alike(copy.deepcopy(runner), eager)
