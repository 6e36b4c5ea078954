"""Quantised weights and other tensor subclasses, as stock torch and scanners see them."""

import enum
import io

import pytest
import torch
from cli.shell import command, written
from picklescan.scanner import scan_bytes
from safetensors.torch import load_file, save_file
from support import export, import_or_skip, members, saved, stock_saved
from torch.testing._internal.two_tensor import TwoTensor

import pt2kit

X = torch.linspace(-1, 1, 64).view(2, 32)
CONFIGS = [
    "Int8WeightOnlyConfig",
    "Float8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
]


def quantised(config="Int8WeightOnlyConfig"):
    import_or_skip("torchao")
    from torchao import quantization

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    quantization.quantize_(model, getattr(quantization, config)())
    return torch.export.export(model, (X,))


def nested_pairs():
    pairs = (TwoTensor(X + step, X - step) for step in (1, 2))
    return export(lambda m, x: x * m.weight, X, weight=torch.nn.Parameter(TwoTensor(*pairs)))


PROGRAMS = {"nested": nested_pairs} | {name: lambda name=name: quantised(name) for name in CONFIGS}
by_program = pytest.mark.parametrize("make", PROGRAMS.values(), ids=PROGRAMS)


def pickles_in(data):
    return {name: file for name, file in members(data).items() if file.startswith(b"PK")}


def dangerous_names(data):
    scans = [scan_bytes(io.BytesIO(file), "member.pt", ".pt") for file in pickles_in(data).values()]
    assert any(scan.globals for scan in scans)
    return {one.name for scan in scans for one in scan.globals if one.safety.value == "dangerous"}


def converted(data, **options):
    pt2kit.convert(io.BytesIO(data), file := io.BytesIO(), **options)
    return file.getvalue()


@by_program
def test_scanners_and_weights_only_accept_the_pickles(make):
    data = saved(make())
    for form in (data, converted(data), converted(data, target="2.8")):
        assert dangerous_names(form) == set()
        with torch.serialization.safe_globals([TwoTensor]):
            for file in pickles_in(form).values():
                torch.load(io.BytesIO(file), weights_only=True)
    assert converted(data) == data


@by_program
def test_stock_and_our_file_are_equal_and_export_alike(make, tmp_path):
    program = make()
    files = io.BytesIO(stock_saved(program)), io.BytesIO(saved(program))
    assert pt2kit.diff(*files) == []
    sources = (*files, program, *map(pt2kit.load, files))
    assert len({pt2kit.fingerprint(source, weights=True) for source in sources}) == 1
    exported, described = [], []
    for file in files:
        pt2kit.export_weights(file, tmp_path / "w.safetensors")
        exported.append((tmp_path / "w.safetensors").read_bytes())
        with pt2kit.open(file) as archive:
            described.append(archive.program().weights)
    assert exported[0] == exported[1] and described[0] == described[1]


@pytest.mark.parametrize("save", [saved, stock_saved])
def test_new_inner_tensors_reach_every_reader(save, tmp_path):
    old, checkpoint, new = io.BytesIO(save(quantised())), tmp_path / "w.safetensors", io.BytesIO()
    pt2kit.export_weights(old, checkpoint)
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint).items()}
    tensors["0.weight.scale"].zero_()
    save_file(tensors, changed := tmp_path / "changed.safetensors")
    assert pt2kit.replace_weights(old, changed, new).changed == ("0.weight.scale",)
    assert [found.place for found in pt2kit.diff(old, new)] == ["0.weight.scale"]
    for module in (pt2kit.load_module(new), torch.export.load(io.BytesIO(new.getvalue())).module()):
        assert torch.equal(module(X), tensors["0.bias"].expand(2, 32))


def test_inspect_gives_the_dtype_that_is_stored(tmp_path):
    path = written(tmp_path / "m.pt2", quantised())
    with pt2kit.open(path) as archive:
        weight, bias = archive.program().weights
    assert (weight.dtype, weight.shape, weight.kind) == ("int8", (32, 32), "parameter")
    assert weight.subclass.startswith("torchao.") and bias.subclass is None
    assert "int8[32, 32]" in command("inspect", path, "--weights").data.decode()


class Tagged(torch.Tensor):
    pass


class Mode(enum.Enum):
    FAST = "fast"


def test_a_plain_subclass_and_an_enum_need_no_getattr():
    weight = torch.nn.Parameter(X.clone().as_subclass(Tagged))
    program = export(lambda m, x: x + 1, X)
    program.state_dict["weight"] = weight
    program.example_inputs[0][0].speed = Mode.FAST
    try:
        data = saved(program)
    finally:
        del X.speed
    assert dangerous_names(data) == set()
    for loaded in (pt2kit.load(io.BytesIO(data)), torch.export.load(io.BytesIO(data))):
        found = loaded.state_dict["weight"]
        assert type(found) is Tagged and found.is_leaf and found.requires_grad
        assert loaded.example_inputs[0][0].speed is Mode.FAST


def test_an_attribute_that_cannot_be_pickled_does_not_stop_a_save():
    program = nested_pairs()
    program.state_dict["weight"].hook = lambda: None
    data, want = saved(program), program.module()(X)
    for loaded in (pt2kit.load(io.BytesIO(data)), torch.export.load(io.BytesIO(data))):
        assert torch.equal(loaded.module()(X).b.a, want.b.a)
    assert pt2kit.diff(io.BytesIO(data), io.BytesIO(saved(nested_pairs()))) == []


def test_quantised_weights_of_a_stock_file_are_no_state():
    with pt2kit.open(io.BytesIO(stock_saved(quantised()))) as archive:
        assert archive.state == []
