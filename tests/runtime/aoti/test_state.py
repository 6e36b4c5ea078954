"""State and weights in the forms of a package that `test_conformance` does not run."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
from compiled_models import (
    QUICK,
    Net,
    bound_package,
    edited,
    head_package,
    kept,
    needs_compiler,
    stock_compile,
)
from runtime.decoder import Decoder, generate, package, shared_package
from support import TORCH, export, import_or_skip
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit
from pt2kit.errors import UnsupportedError

pytestmark = [needs_compiler, pytest.mark.filterwarnings("ignore:The models .* share state")]


def assert_generates(modules, seed=0):
    want = generate(dict.fromkeys(("prefill", "decode"), Decoder(seed)), [1, 2])
    torch.testing.assert_close(generate(modules, [1, 2]), want)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("file", [package, shared_package])
def test_the_runners_of_load_pt2_share_state(file, mmap):
    assert_generates(pt2kit.load_pt2(file(), mmap=mmap).aoti_runners)
    with pytest.warns(pt2kit.Pt2Warning, match="load_modules"):
        pt2kit.aoti_load_package(file(), model="decode")


def test_builds_share_state_without_their_programs():
    def drop_programs(files, manifest):
        for name in [name for name in files if name.startswith(("models/", "pt2kit/models/"))]:
            del files[name]
        del manifest["programs"]

    pt2kit.convert(edited(shared_package(), drop_programs), file := io.BytesIO())
    assert {one.models for one in pt2kit.open(file).state} == {("prefill", "decode")}
    modules = pt2kit.load_modules(file, "auto")
    assert_generates(modules)
    assert_generates(modules.new_session())
    with pytest.raises(pt2kit.errors.ModeError, match="dropout"):
        modules["decode"].train()


def test_a_package_of_the_first_release_shares_state():
    def forget(files, manifest):
        del manifest["sharing"], manifest["same_weights"]
        for entry in manifest["builds"].values():
            del entry["interface"]["writes"], entry["interface"]["modes"]

    assert_generates(pt2kit.load_modules(edited(shared_package(), forget), "aoti"))


@pytest.mark.parametrize("file", [package, shared_package])
def test_state_stays_shared_through_the_tools_and_load_constants(file):
    if TORCH > (2, 9) or file is shared_package:
        state = {name: tensor.clone() for name, tensor in Decoder(1).state_dict().items()}
        checkpoint = io.BytesIO(safetensors.torch.save(state))
        pt2kit.replace_weights(file(), checkpoint, replaced := io.BytesIO())
        assert_generates(pt2kit.load_modules(replaced, "aoti"), seed=1)
    pt2kit.convert(file(), converted := io.BytesIO())
    assert pt2kit.diff(file(), converted) == []
    modules = pt2kit.load_modules(converted, "aoti")
    for module in modules.values():
        module.load_constants(Decoder(1).state_dict(), check_full_update=True)
    assert_generates(modules, seed=1)
    assert_generates(modules.new_session(), seed=1)
    assert modules["decode"].state_dict()["mix.bias"].equal(Decoder(1).mix.bias)


def test_a_session_starts_after_the_cache_is_deleted(cache):
    import shutil

    modules = pt2kit.load_modules(shared_package(), "aoti")
    shutil.rmtree(cache)
    assert_generates(modules.new_session())


@pytest.mark.parametrize("is_shared", [True, False])
def test_pickled_weights_share_what_was_one_storage_and_nothing_else(is_shared, tmp_path):
    from torch._inductor.package import package_aoti
    from torch.export.pt2_archive._package import load_pt2

    options = {"always_keep_tensor_constants": True, "aot_inductor.package_constants_in_so": False}
    on_disk = ("_format", "pickle_weights") if TORCH > (2, 9) else ("", True)
    options[f"aot_inductor.package_constants_on_disk{on_disk[0]}"] = on_disk[1]
    x, totals = torch.ones(3, 4), [torch.zeros(3, 4) for _ in range(2)]
    programs = {
        name: export(lambda m, x: m.total.add_(x) * 1, x, buffers={"total": total})
        for name, total in zip("ab", totals[:1] * 2 if is_shared else totals, strict=True)
    }
    builds = {name: stock_compile(program, **options) for name, program in programs.items()}
    ours = str(pt2kit.package_aoti(tmp_path / "ours.pt2", builds))
    theirs = package_aoti(str(tmp_path / "theirs.pt2"), builds)
    loaded = [
        pt2kit.load_pt2(ours),
        pt2kit.load_pt2(theirs),
        load_pt2(ours, load_weights_from_disk=True),
    ]
    for runners in (contents.aoti_runners for contents in loaded):
        assert [runners[name](x)[0, 0] for name in "aba"] == ([1, 2, 3] if is_shared else [1, 1, 2])


def test_a_stock_package_has_the_state_dict_that_its_weights_allow():
    runner, layer, x = pt2kit.aoti_load_package(head_package()), Net(1).first, torch.ones(2, 256)
    runner.load_state_dict({f"layer.{name}": value for name, value in layer.state_dict().items()})
    torch.testing.assert_close(copy.deepcopy(runner)(x), layer(x))


@pytest.mark.usefixtures("torchbind_library")
def test_weights_inside_a_library_cannot_be_read_and_can_be_replaced():
    runner, x = pt2kit.aoti_load_package(bound_package()), torch.ones(2, 16)
    with pytest.raises(UnsupportedError, match="'layer.weight'.*cannot be read"):
        runner.state_dict()
    with pytest.raises(UnsupportedError, match="'layer.weight'.*cannot be read"):
        torch.nn.Sequential(runner).state_dict()
    twin = copy.deepcopy(runner)
    state = {"layer.weight": torch.zeros(16, 16), "layer.bias": torch.zeros(16)}
    before = runner(x)
    with pytest.raises(UnsupportedError, match="a copy cannot take over"):
        copy.deepcopy(runner)
    runner.load_state_dict(state)
    assert not runner(x).equal(before) and twin(x).equal(before)
    torch.testing.assert_close(dict(runner.state_dict()), state)


def quantised(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    quantize_(net := torch.nn.Sequential(torch.nn.Linear(32, 32)), Int8WeightOnlyConfig())
    return net


@kept
def quantised_package(path):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(quantised(0), (torch.ones(3, 32),))
        pt2kit.aoti_compile_and_package(program, package_path=path, inductor_configs=QUICK)


@pytest.mark.parametrize(
    "update",
    [
        lambda module, state: module.load_state_dict(state),
        lambda module, state: module.load_state_dict(state, assign=True),
        lambda module, state: module.load_constants(state, check_full_update=True),
    ],
)
@torch.no_grad()
def test_a_quantised_build_takes_a_state_dict(update):
    import_or_skip("torchao")
    old, new, x = quantised(0), quantised(1), torch.randn(3, 32)
    module = pt2kit.load_module(quantised_package(), "aoti")
    assert type(module.state_dict()["0.weight"]) is type(old.state_dict()["0.weight"])
    twin = copy.deepcopy(module)
    update(module, new.state_dict())
    torch.testing.assert_close((twin(x), module(x)), (old(x), new(x)), atol=1e-4, rtol=1e-4)


@kept
def counters_package(path):
    x = torch.ones(3, 4)
    programs = {
        name: export(lambda m, x: m.total.add_(x) * 1, x, buffers={"total": torch.zeros(3, 4)})
        for name in "ab"
    }
    pt2kit.aoti_compile_and_package(
        programs, package_path=path, inductor_configs=QUICK, share_weights=True
    )


@pytest.mark.parametrize("mmap", [False, True])
def test_a_runner_taken_later_never_sees_writes_to_state_that_was_only_equal(mmap):
    runners = pt2kit.load_pt2(counters_package(), mmap=mmap).aoti_runners
    assert [runners[name](torch.ones(3, 4))[0, 0] for name in "aaba"] == [1, 2, 1, 3]
