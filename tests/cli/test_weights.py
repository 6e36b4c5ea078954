"""``weights export`` and ``replace``, against the safetensors library and eager models."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from cli.shell import command, error_of, written
from safetensors import deserialize
from safetensors.torch import load, load_file, save, save_file
from support import assert_same_values, export, mlp, stock_saved

import pt2kit

IDS = torch.tensor([1, 4, 2])


class Tied(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.turned = torch.nn.Parameter(torch.randn(4, 4).t())
        whole = torch.randn(12)
        self.register_buffer("even", whole[0:8:2])
        self.register_buffer("odd", whole[1:9:2])
        self.register_buffer("scratch", torch.full((4,), 2.0), persistent=False)

    def forward(self, ids):
        return self.head(self.embed(ids) @ self.turned * self.even + self.odd + self.scratch)


def checkpoint_of(module, leave_out=()):
    state = module.state_dict().items()
    return {name: t.contiguous().clone() for name, t in state if name not in leave_out}


@pytest.fixture
def archive(tmp_path):
    return written(tmp_path / "a.pt2", torch.export.export(Tied(0), (IDS,)))


def test_export_writes_a_tied_weight_once(archive):
    def exported(*options):
        return load(command("weights", "export", archive, "-o", "-", *options).data)

    state = checkpoint_of(Tied(0))
    torch.testing.assert_close(exported("--untie"), state, rtol=0, atol=0)
    assert state.keys() - exported().keys() == {"head.weight"}
    assert exported("--constants").keys() - state.keys() == {"scratch"}
    assert exported("--prefix", "head.", "--exclude", "[eot]*").keys() == {"weight", "bias"}


@pytest.mark.parametrize("writer", ["stock", "ours", "2.7"])
@pytest.mark.parametrize("leave_out", [(), ("head.weight",), ("embed.weight",)])
def test_replaced_weights_keep_their_ties_and_strides(writer, leave_out, tmp_path):
    path, program, new = tmp_path / "a.pt2", torch.export.export(Tied(0), (IDS,)), Tied(1)
    written(path, program, target="2.7" if writer == "2.7" else None)
    if writer == "stock":
        path.write_bytes(stock_saved(program))
    command("weights", "replace", path, "-", stdin=save(checkpoint_of(new, leave_out)))
    loaded = pt2kit.load(path)
    state = loaded.state_dict
    assert torch.equal(loaded.module()(IDS), new(IDS))
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert (state["turned"].stride(), state["odd"].stride()) == ((1, 4), (2,))


def test_shards_go_out_and_come_in(archive, tmp_path):
    other = written(tmp_path / "b.pt2", torch.export.export(Tied(1), (IDS,)))
    folder = tmp_path / "shards"
    command("weights", "export", other, "-o", f"{folder}/", "--max-shard-size", "150")
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    assert len(set(places.values())) == 3
    for name, shard in places.items():
        assert torch.equal(load_file(folder / shard)[name], Tied(1).state_dict()[name])
    for checkpoint in (folder, index):
        command("weights", "replace", archive, checkpoint, "-o", tmp_path / "c.pt2")
        assert pt2kit.diff(tmp_path / "c.pt2", other) == []
    index.write_text(json.dumps({"weight_map": {"turned": "../b.pt2"}}))
    assert "not beside it" in error_of("weights", "replace", archive, index)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"turned": torch.ones(4, 5)}, "is float32[4, 4], and the checkpoint has float32[4, 5]"),
        ({"turned": torch.ones(4, 4).half()}, "the checkpoint has float16[4, 4]"),
        ({"surplus": torch.ones(1)}, "no weight 'surplus'. Pass --ignore-unknown"),
        ({"turned": None}, "lacks 'turned'. Pass --partial"),
        ({"head.weight": torch.ones(9, 4)}, "share memory"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(archive, change, words):
    before, tensors = archive.read_bytes(), checkpoint_of(Tied(1)) | change
    data = save({name: tensor for name, tensor in tensors.items() if tensor is not None})
    assert words in error_of("weights", "replace", archive, "-", stdin=data)
    assert archive.read_bytes() == before


def test_a_damaged_checkpoint_is_refused(archive):
    data = save(checkpoint_of(Tied(1)))
    for damaged in (b"", data[:5], data[:40], data[:-1], data.replace(b"F32", b"F64")):
        assert "not a sound safetensors" in error_of(
            "weights", "replace", archive, "-", stdin=damaged
        )


def test_a_part_under_other_names(archive):
    data = save({"bias": torch.zeros(9), "step": torch.ones(1)})
    line = "weights", "replace", archive, "-", "--partial", "--ignore-unknown", "--json"
    assert "Pass --prefix head. to" in error_of(*line, stdin=data)
    assert command(*line, "--prefix", "head.", stdin=data).json["changed"] == ["head.bias"]
    assert not pt2kit.load(archive).state_dict["head.bias"].any()


def test_equal_weights_that_are_stored_once_change_apart(tmp_path):
    path = written(tmp_path / "a.pt2", {"a": mlp(0), "b": mlp(0)})
    command("weights", "replace", path, "-", "-m", "b", stdin=save(dict(mlp(1).state_dict)))
    for name, seed in (("a", 0), ("b", 1)):
        assert_same_values(pt2kit.load(path, model=name).state_dict, mlp(seed).state_dict)
    assert "--model" in error_of("weights", "export", path, "-o", "-")


def test_dtypes_and_shapes(tmp_path):
    def tensors(value):
        names = [
            "bool",
            "uint8",
            "int16",
            "int64",
            "float16",
            "bfloat16",
            "float64",
            "float8_e4m3fn",
        ]
        made = {f"as_{name}": torch.full((3,), value).to(getattr(torch, name)) for name in names}
        return made | {"scalar": torch.tensor(value), "empty": torch.ones(0, 2)}

    path = written(tmp_path / "a.pt2", export(lambda m, x: x + 1, IDS, buffers=tensors(0.0)))
    command("weights", "replace", path, "-", stdin=save(tensors(3.0)))
    assert save(load(command("weights", "export", path, "-o", "-").data)) == save(tensors(3.0))


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ],
)
def test_every_dtype_that_torch_and_safetensors_share(name, tmp_path):
    def weight(byte):
        return torch.full((3, 16), byte, dtype=torch.uint8).view(getattr(torch, name))

    path = written(tmp_path / "a.pt2", export(lambda m, x: x + 1, IDS, buffers={"w": weight(0)}))
    command("weights", "replace", path, "-", stdin=save({"w": weight(1)}))
    command("weights", "export", path, "-o", tmp_path / "out.safetensors")
    for found in (pt2kit.load(path).state_dict["w"], load_file(tmp_path / "out.safetensors")["w"]):
        assert found.dtype == weight(1).dtype
        assert torch.equal(found.view(torch.uint8), weight(1).view(torch.uint8))


def test_pairs_of_four_bits_pass_through_run(tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    path = written(tmp_path / "a.pt2", export(lambda m, x: x.t().t(), pairs))
    command(
        "run", path, "-i", "args_0=-", "-o", tmp_path / "y.safetensors", stdin=save({"x": pairs})
    )
    (found,) = load_file(tmp_path / "y.safetensors").values()
    assert found.dtype == pairs.dtype and found.view(torch.uint8).equal(pairs.view(torch.uint8))


@pytest.mark.parametrize(("dtype", "size"), [("F6_E2M3", 9), ("F6_E3M2", 9), ("F4", 6)])
def test_a_tensor_that_torch_cannot_hold_leaves_a_checkpoint_sound(archive, dtype, size):
    def checkpoint(name):
        bias = {"dtype": "F32", "shape": [9], "data_offsets": [0, 36]}
        packed = {"dtype": dtype, "shape": [4, 3], "data_offsets": [36, 36 + size]}
        header = json.dumps({"head.bias": bias, name: packed}).encode()
        return len(header).to_bytes(8, "little") + header + bytes(36 + size)

    assert len(deserialize(checkpoint("packed"))) == 2
    line = "weights", "replace", archive, "-", "--partial", "--ignore-unknown"
    assert f"checkpoint has {dtype}[4, 3]" in error_of(*line, stdin=checkpoint("turned"))
    assert "torch cannot hold" in error_of("run", archive, "-i", "-", stdin=checkpoint("ids"))
    command(*line, stdin=checkpoint("packed"))
    assert not pt2kit.load(archive).state_dict["head.bias"].any()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_a_windows_editor_saved(archive, tmp_path, encoding):
    pt2kit.export_weights(archive, tmp_path, shard_bytes=150)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert command("weights", "replace", archive, index).out.startswith("0 weights")
    pt2kit.export_weights(archive, tmp_path)
    assert not index.exists()


@pytest.mark.slow
def test_distilgpt2_goes_out_is_changed_and_comes_back(tmp_path):
    pytest.importorskip("transformers")
    models = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))
    module, args, shapes = models["distilgpt2"]()
    path, file = tmp_path / "a.pt2", tmp_path / "model.safetensors"
    pt2kit.save(torch.export.export(module, args, dynamic_shapes=shapes), path)
    command("weights", "export", path, "-o", file)
    torch.manual_seed(0)
    changed = {name: t + torch.randn_like(t) / 100 for name, t in load_file(file).items()}
    save_file(changed, tmp_path / "changed.safetensors")
    command("weights", "replace", path, tmp_path / "changed.safetensors")
    with torch.no_grad():
        before = module(*args)
        assert module.load_state_dict(changed, strict=False) == (["model.lm_head.weight"], [])
        after = module(*args)
        assert not torch.allclose(before, after, atol=1)
        for loaded in (pt2kit.load(path), torch.export.load(path)):
            torch.testing.assert_close(loaded.module()(*args), after, rtol=1e-4, atol=1e-4)
