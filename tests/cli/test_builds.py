"""The command on archives with compiled code."""

import pytest
import torch
from cli.shell import command, error_of
from compiled_models import (
    WIDTH,
    Head,
    Net,
    bound_package,
    edited,
    export_bound,
    files_of,
    head_package,
    needs_compiler,
    net_inputs,
    net_package,
)
from safetensors.torch import load, save
from support import TORCH

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.tools.rewrite.contents import Contents, write_contents

pytestmark = needs_compiler
needs_blob = pytest.mark.skipif(TORCH < (2, 10), reason="the weights are inside the library")


def checkpoint_of(state):
    return save({name: tensor.detach().clone() for name, tensor in state.items()})


def without_program(path, inside=()):
    with Reader(net_package()) as reader:
        builds = {name: reader.build(name) for name in reader.build_files}
        builds["model"].interface.inside += inside
        with open(path, "wb") as out:
            write_contents(Contents(builds=builds), out)
    return path


def test_inspect_says_what_a_build_runs_on():
    (build,) = command("inspect", net_package(), "--json").json["builds"]
    assert (build["device"], build["torch_version"]) == ("cpu", torch.__version__)
    assert "runs on      cpu" in command("inspect", head_package()).out
    command("verify", head_package())
    assert "native code" in command("verify", head_package(), "--strict", status=1).out


@pytest.mark.parametrize("tool", ["inspect", "verify"])
def test_a_build_without_its_program_is_described(tool, tmp_path):
    lines = {" ".join(line.split()) for line in command(tool, bound_package()).out.split("\n")}
    assert {"inputs arg_0 float32[2, 16]", "outputs output not recorded"} <= lines
    assert any(line.startswith("weights 272 parameters") for line in lines)
    assert any("operator" in line and "pt2kit_test::scale" in line for line in lines)
    shown = " ".join(command(tool, without_program(tmp_path / "a.pt2")).out.split())
    for part in ("metadata author tests", "output['rows'] number", "3 to 40", "<= 50"):
        assert part in shown


def test_the_listings_of_a_build_without_its_program():
    assert command("inspect", bound_package(), "--operators").out == "pt2kit_test::scale\n"
    rows = command("inspect", bound_package(), "--weights").out.split("\n")
    assert rows[0].split()[:4] == ["layer.weight", "parameter", "float32[16,", "16]"]
    (report,) = command("verify", head_package(), "--json").json
    assert report["builds"] == command("inspect", head_package(), "--json").json["builds"]


def test_run_can_overrule_the_check_of_the_machine(tmp_path):
    def change(files, _):
        for name in (name for name in files if name.endswith("_metadata.json")):
            files[name] = '{"AOTI_DEVICE_KEY": "cpu", "AOTI_MACHINE": "s390x"}'

    (path := tmp_path / "a.pt2").write_bytes(edited(head_package(), change).getvalue())
    line, x = ("run", path, "--runtime", "aoti", "-i", "-", "-o", "-"), torch.ones(3, WIDTH)
    assert "pass --ignore-machine" in error_of(*line, stdin=save({"x": x}))
    outputs = load(command(*line, "--ignore-machine", stdin=save({"x": x})).data)
    torch.testing.assert_close(outputs["output"], Head(Net())(x))


def test_converting_and_merging_keep_builds_and_one_copy_of_their_weights(tmp_path):
    path = tmp_path / "a.pt2"
    command("convert", net_package(), path)
    assert pt2kit.diff(net_package(), path) == []
    assert path.stat().st_size < net_package().stat().st_size + WIDTH * WIDTH
    command("merge", f"net={net_package()}", f"head={head_package()}", "-o", path)
    x = torch.ones(4, WIDTH)
    torch.testing.assert_close(pt2kit.aoti_load_package(path, model="head")(x), Head(Net())(x))
    assert {found.kind for found in pt2kit.diff(net_package(), head_package())} >= {"build"}


@needs_blob
def test_new_weights_reach_the_program_and_its_build(tmp_path):
    path, new = tmp_path / "a.pt2", Net(seed=1)
    data = checkpoint_of(new.state_dict())
    command("weights", "replace", net_package(), "-", "-o", path, stdin=data)
    args, kwargs = net_inputs()
    wanted = new(*args, **kwargs)["y"]
    for module in (pt2kit.aoti_load_package(path), pt2kit.load(path).module()):
        torch.testing.assert_close(module(*args, **kwargs)["y"], wanted)


def test_new_weights_reach_a_build_that_stock_torch_packaged(tmp_path):
    path, new, x = tmp_path / "a.pt2", Head(Net(seed=1)), torch.ones(4, WIDTH)
    exported = load(command("weights", "export", head_package(), "-o", "-").data)
    torch.testing.assert_close(exported, dict(Head(Net()).state_dict()))
    data = checkpoint_of(new.state_dict())
    command("weights", "replace", head_package(), "-", "-o", path, stdin=data)
    torch.testing.assert_close(pt2kit.aoti_load_package(path)(x), new(x))


@pytest.mark.parametrize("has_program", [True, False])
def test_a_weight_inside_compiled_code_never_goes_stale(has_program, tmp_path):
    path, data = tmp_path / "a.pt2", save({"layer.bias": torch.zeros(16)})
    pt2kit.package_pt2(
        path,
        exported_programs={"model": export_bound()} if has_program else None,
        aoti_files=files_of(bound_package(), tmp_path / "files"),
    )
    line = "weights", "replace", path, "-", "--partial", "--ignore-unknown"
    assert "compil" in error_of(*line, stdin=data)
    if has_program:
        assert "was removed" in command(*line, "--drop-builds", stdin=data).err
        assert command("inspect", path, "--json").json["builds"] == []
        assert not pt2kit.load(path).state_dict["layer.bias"].any()


def test_run_takes_compiled_code():
    x = torch.ones(3, WIDTH)
    line = "run", head_package(), "-i", "-", "-o", "-"
    assert "--runtime aoti" in error_of(*line, stdin=save({"x": x}))
    outputs = load(command(*line, "--runtime", "aoti", stdin=save({"x": x})).data)
    torch.testing.assert_close(outputs["output"], Head(Net())(x))


@pytest.mark.parametrize("has_program", [True, False])
def test_run_names_the_inputs_of_compiled_code(has_program, tmp_path):
    path = net_package() if has_program else without_program(tmp_path / "a.pt2")
    assert "options['shift']" in command("inspect", path).out
    (x, total), kwargs = net_inputs()
    given = save({"options['shift']": kwargs["options"]["shift"], "total": total, "x": x})
    outputs = load(
        command("run", path, "--runtime", "aoti", "-i", "-", "-o", "-", stdin=given).data
    )
    torch.testing.assert_close(outputs["output['y']"], Net()(x, total, **kwargs)["y"])


@needs_blob
def test_a_build_alone_refuses_a_weight_that_was_compiled_in(tmp_path):
    path = without_program(tmp_path / "a.pt2", inside=["small"])
    data = checkpoint_of({**Net(seed=1).state_dict(), "small": torch.ones(1)})
    error = error_of("weights", "replace", path, "-", "--ignore-unknown", stdin=data)
    assert "'small' inside its compiled code" in error
    state = {name: t for name, t in Net(seed=1).state_dict().items() if name != "small"}
    error = error_of(
        "weights", "replace", path, "-", "--ignore-unknown", stdin=checkpoint_of(state)
    )
    assert "lacks 'small', which compiled code has. Pass --partial" in error


def test_compiled_code_never_keeps_the_weights_of_another_precision(tmp_path):
    small = tmp_path / "small.pt2"
    options = small, "--precision", "bfloat16"
    assert "only compiled code" in error_of("convert", without_program(tmp_path / "a"), *options)
    assert "--drop-builds" in error_of("convert", net_package(), *options)
    assert not small.exists()
