"""The forms of a package, and who can load them."""

import inspect
import io
import json
import subprocess
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from compiled_models import (
    QUICK,
    WIDTH,
    Bound,
    Head,
    Net,
    assert_runs_like,
    bound_package,
    export_bound,
    export_head,
    export_net,
    files_of,
    head_package,
    needs_compiler,
    net_package,
    packaged,
)
from support import TORCH, export, members, run_python
from torch._inductor import package as stock
from torch.export.pt2_archive._package_weights import TensorProperties, Weights
from torchbind_library import compile_with_torch, load_library

import pt2kit

pytestmark = needs_compiler
needs_blob = pytest.mark.skipif(TORCH < (2, 10), reason="keeps the weights in the library")
X = torch.linspace(-1, 1, 6 * WIDTH).view(6, WIDTH)


def copies(path, tensor):
    return Path(path).read_bytes().count(tensor.detach().numpy().tobytes())


@pytest.fixture
def shared(tmp_path):
    net = Net()
    files = {"net": net_package(), "head": head_package()}
    return packaged(
        tmp_path / "shared.pt2",
        exported_programs={"net": export_net(net), "head": export_head(net)},
        aoti_files={name: files_of(path, tmp_path / name) for name, path in files.items()},
        share_weights=True,
    )


@pytest.mark.parametrize(
    "theirs",
    [
        stock.package_aoti,
        torch._inductor.aoti_compile_and_package,
        torch._inductor.aoti_load_package,
    ],
)
def test_calls_take_torchs_parameters(theirs):
    ours = inspect.signature(getattr(pt2kit, theirs.__name__)).parameters
    for place, parameter in enumerate(inspect.signature(theirs).parameters.values()):
        own = ours[parameter.name]
        assert (own.kind, own.default) == (parameter.kind, parameter.default)
        assert own.kind == own.KEYWORD_ONLY or list(ours)[place] == own.name


def test_the_default_form_has_the_program_but_nothing_private():
    assert_runs_like(pt2kit.load(net_package()).module(), Net())
    assert_runs_like(pt2kit.load_module(net_package()), Net())
    assert torch.__path__[0].encode() not in net_package().read_bytes()
    program = pt2kit.load(net_package())
    assert not any(node.meta.get("stack_trace") for node in program.graph.nodes)
    assert program.example_inputs[0][0].is_meta
    assert program.state_dict["first.weight"] is program.state_dict["tied.weight"]


@needs_blob
def test_the_default_form_has_one_copy_outside_the_library(tmp_path):
    pt2kit.convert(net_package(), tmp_path / "again.pt2")
    for path in (net_package(), tmp_path / "again.pt2"):
        weight = Net().first.weight.detach().numpy().tobytes()
        (holder,) = (name for name, data in members(path.read_bytes()).items() if weight in data)
        assert holder.endswith(".blob")
        assert copies(path, Net().first.weight) == 1
        assert_runs_like(pt2kit.aoti_load_package(path), Net())


def test_the_default_form_runs_in_stock_torch():
    code = """
        import sys, torch, torch._inductor.codecache  # Torch 2.10 forgets to import it.
        sys.path.insert(0, sys.argv[2])
        from compiled_models import Net, net_inputs
        torch._inductor.config.cpp.vec_isa_ok = False
        runner, (args, kwargs) = torch._inductor.aoti_load_package(sys.argv[1]), net_inputs(9)
        torch.testing.assert_close(runner(*args, **kwargs)["y"], Net()(*args, **kwargs)["y"])
    """
    run_python(code, net_package(), Path(__file__).parents[2])


LOADER = r"""
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <iostream>

int main(int, char** argv) {
  try {
    torch::inductor::AOTIModelPackageLoader loader(argv[1], argv[2]);
    auto outputs = loader.run({at::ones({5, 256}), at::ones({4, 2}), at::ones({3})});
    std::cout << outputs[0].sum().item<float>();
  } catch (const std::exception& error) {
    std::cout << error.what();
  }
}
"""


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=needs_blob)])
def test_torchs_cpp_loader_runs_the_default_form_and_refuses_the_shared(request, is_shared):
    where = [request.getfixturevalue("shared"), "net"] if is_shared else [net_package(), "model"]
    output = subprocess.check_output([compile_with_torch(LOADER), *where], text=True)
    if is_shared:
        assert "needs pt2kit" in output
    else:
        options = {"times": 2, "shift": torch.ones(3)}
        want = Net()(torch.ones(5, WIDTH), torch.ones(4, 2), options=options)["y"].sum()
        assert float(output) == pytest.approx(want.item(), rel=1e-4)


def test_a_target_makes_the_program_visible_to_stock_torch(tmp_path):
    pt2kit.convert(net_package(), path := tmp_path / "a.pt2", target=torch.__version__)
    assert_runs_like(pt2kit.aoti_load_package(path), Net())
    assert "models/model.json" in members(path.read_bytes())


@needs_blob
@pytest.mark.parametrize("mmap", [False, True])
def test_two_programs_and_two_builds_share_one_copy(shared, mmap):
    assert copies(shared, Net().first.weight) == 1
    assert pt2kit.verify(shared).ok
    contents = pt2kit.load_pt2(shared, mmap=mmap)
    modules = {name: program.module() for name, program in contents.exported_programs.items()}
    for models in (modules, contents.aoti_runners):
        assert_runs_like(models["net"], Net())
        torch.testing.assert_close(models["head"](X), Head(Net())(X))


@needs_blob
def test_a_programs_writes_never_reach_a_runner(shared):
    contents = pt2kit.load_pt2(shared)
    contents.exported_programs["net"].state_dict["first.weight"].data.zero_()
    assert_runs_like(contents.aoti_runners["net"], Net())


@needs_blob
def test_stock_torch_refuses_shared_weights_with_our_words(shared):
    code = """
        import sys, torch, torch._inductor.codecache  # Torch 2.10 forgets to import it.
        from torch._inductor.package import load_package
        torch._inductor.config.cpp.vec_isa_ok = False
        try:
            load_package(sys.argv[1], "head")(torch.ones(4, 256))
        except Exception as error:
            print(error)
    """
    assert "needs pt2kit" in run_python(code, shared)


@needs_blob
def test_only_the_runner_that_is_asked_for_is_loaded(shared, cache):
    runners = pt2kit.load_pt2(shared).aoti_runners
    assert sorted(runners) == ["head", "net"] and "net" in runners and not cache.exists()
    assert runners["head"] is runners["head"]
    assert len({entry.stem for entry in cache.iterdir()}) == 1
    assert list(pt2kit.load_pt2(shared, model="head").aoti_runners) == ["head"]
    with pytest.raises(pt2kit.Pt2Error, match="several compiled models.*model="):
        pt2kit.aoti_load_package(shared)


def test_compiling_with_shared_weights_and_no_program(tmp_path):
    program = pt2kit.load(net_package())  # Its samples have no values.
    options = {"inductor_configs": QUICK, "share_weights": True, "include_program": False}
    path = pt2kit.aoti_compile_and_package(program, package_path=tmp_path / "a.pt2", **options)
    assert pt2kit.load_pt2(path).exported_programs == {}
    assert copies(path, Net().first.weight) == 1
    assert_runs_like(pt2kit.load_module(path, "auto", mmap=True), Net())


def test_a_program_is_not_compiled_under_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        program = export(lambda m, x: x / 7, torch.arange(3))
    finally:
        torch.set_default_dtype(torch.float32)
    with pytest.raises(pt2kit.Pt2Error, match="div.* default dtype was torch.float64"):
        pt2kit.aoti_compile_and_package(program)


def test_stocks_pickled_weights_load_and_survive_conversion(tmp_path):
    pt2kit.convert(head_package(), tmp_path / "a.pt2")
    for path in (head_package(), tmp_path / "a.pt2"):
        torch.testing.assert_close(pt2kit.aoti_load_package(path)(X), Head(Net())(X))


@needs_blob
def test_stocks_blob_loads(tmp_path):
    stock.package_aoti(path := str(tmp_path / "a.pt2"), files_of(net_package(), tmp_path / "net"))
    runner = pt2kit.aoti_load_package(path, mmap=True)
    args, options = (X, torch.ones(2, 2)), {"times": 2, "shift": torch.ones(3)}
    want = Net()(*args, options=options)["y"]
    torch.testing.assert_close(runner(*args, options=options)["y"], want)


@pytest.mark.parametrize("share_weights", [False, True])
def test_pickled_weights_beside_their_program_are_stored_once(tmp_path, share_weights):
    head = Head(net := Net())
    weights = Weights({name: (t, TensorProperties(t)) for name, t in head.state_dict().items()})
    files = [weights, *files_of(head_package(), tmp_path / "head")]
    options = {"exported_programs": export_head(net), "share_weights": share_weights}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pt2kit.Pt2Warning)
        path = packaged(tmp_path / "a.pt2", aoti_files=files, **options)
    assert any("only with pt2kit" in str(w.message) for w in caught) != share_weights
    assert copies(path, net.first.weight) == 1
    torch.testing.assert_close(pt2kit.aoti_load_package(path)(X), head(X))


@needs_blob
def test_a_build_of_other_weights_than_its_program_is_refused(tmp_path):
    files, program = files_of(net_package(), tmp_path / "net"), export_net(Net(seed=1))
    with pytest.raises(pt2kit.Pt2Error, match="different values for .*last.weight"):
        packaged(tmp_path / "a.pt2", exported_programs=program, aoti_files=files)


@pytest.mark.parametrize("opened", [Path.open, lambda path, _: io.BytesIO(path.read_bytes())])
def test_a_runner_can_be_taken_after_its_file_was_closed(opened):
    with opened(net_package(), "rb") as file:
        contents = pt2kit.load_pt2(file)
    assert_runs_like(contents.aoti_runners["model"], Net())


def test_code_without_weights_asks_for_them(tmp_path):
    path = pt2kit.package_aoti(tmp_path / "a.pt2", files_of(head_package(), tmp_path / "head"))
    runner, head = pt2kit.aoti_load_package(path), Head(Net())
    with pytest.raises(pt2kit.Pt2Error, match="no values for.*layer.weight"):
        runner(X)
    runner.load_constants(head.state_dict(), check_full_update=True)
    torch.testing.assert_close(runner(X), head(X))


def test_torchbind_runs_alone():
    load_library()
    x = torch.randn(2, 16)
    torch.testing.assert_close(pt2kit.aoti_load_package(bound_package())(x), Bound()(x))


def test_torchbind_objects_of_several_models_and_programs_stay_apart(tmp_path):
    programs = {"a": export_bound(2), "b": export_bound(5)}
    files = {name: files_of(bound_package(), tmp_path / name) for name in programs}
    other = torch._C._pickle_save(Bound(5).scaler)
    (tmp_path / "b" / "custom_obj_0").write_bytes(other)
    path = packaged(tmp_path / "a.pt2", exported_programs=programs, aoti_files=files)
    stored, x = members(Path(path).read_bytes()), torch.randn(2, 16)
    for name, shift in (("a", 2), ("b", 5)):
        (file,) = json.loads(stored[f"data/aotinductor/{name}/custom_objs_config.json"]).values()
        assert f"data/constants/{file}" in stored
        for runtime in ("python", "aoti"):
            module = pt2kit.load_module(path, runtime, model=name)
            torch.testing.assert_close(module(x), Bound(shift)(x))
        by_stock = torch._C._aoti.AOTIModelPackageLoader(path, name, False, 1, -1)
        torch.testing.assert_close(by_stock.run([x])[0], Bound(shift)(x))


def test_a_missing_torchbind_library_is_explained():
    code = """
        import sys, pt2kit
        try:
            pt2kit.aoti_load_package(sys.argv[1])
        except pt2kit.Pt2Error as error:
            print(error)
    """
    assert "load their library first" in run_python(code, bound_package())


def test_gpu_kernels_are_packaged_like_any_file(tmp_path):
    (kernel := tmp_path / "kernel.cubin").write_bytes(b"\x7fELF kernel")
    files = [*files_of(head_package(), tmp_path / "head"), str(kernel)]
    with zipfile.ZipFile(pt2kit.package_aoti(tmp_path / "a.pt2", {"gpu": files})) as archive:
        assert archive.read("archive/data/aotinductor/gpu/kernel.cubin") == kernel.read_bytes()


def test_plain_calls_import_nothing_for_compiled_code(tmp_path):
    code = """
        import sys, torch, pt2kit
        pt2kit.load_module(sys.argv[1], "auto")
        pt2kit.save(pt2kit.load_pt2(sys.argv[1]).exported_programs["model"], sys.argv[1])
        print([name for name in sys.modules if name.startswith("pt2kit.archive.builds")])
    """
    pt2kit.save(export_head(Net()), tmp_path / "a.pt2")
    assert run_python(code, tmp_path / "a.pt2") == "[]"


@pytest.mark.parametrize(
    ("files", "error"), [("a.so", TypeError), ([], ValueError), (["none.so"], pt2kit.Pt2Error)]
)
def test_a_wrong_list_of_files_leaves_no_archive(tmp_path, files, error):
    with pytest.raises(error):
        pt2kit.package_aoti(tmp_path / "a.pt2", files)
    assert not list(tmp_path.iterdir())
