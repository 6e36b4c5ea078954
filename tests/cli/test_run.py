"""``run``."""

import math

import numpy as np
import pytest
import torch
from cli.shell import command, edited, error_of, written
from safetensors.torch import load, load_file, save_file
from support import export, mlp
from torch.export import Dim


class Mixer(torch.nn.Module):
    def forward(self, x, batch, *, times):
        return {"sum": x + batch["y"] * times, "rows": x.shape[0], "none": None}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = {"x": [Dim("rows", max=9)], "batch": {"y": None}, "times": None}
    args = torch.arange(3.0), {"y": torch.ones(1)}
    program = torch.export.export(Mixer(), args, {"times": 10}, dynamic_shapes=shapes)
    np.save("x.npy", np.array([1, math.inf], ">f4"))
    return written(tmp_path / "a.pt2", program)


def values(*args, **options):
    outputs = command("run", *args, "--json", **options).json["outputs"]
    return {output["name"]: output["value"] for output in outputs}


def test_the_sample_inputs_are_the_default(archive):
    wanted = {"output['sum']": [10, 11, 12], "output['rows']": 3, "output['none']": None}
    assert values(archive) == values("-", stdin=archive.read_bytes()) == wanted
    assert command("run", archive).out.startswith("output['sum']  float32[3]\ntensor([10., 11.,")


def test_inputs_by_position_and_by_name(archive):
    save_file({"x": torch.zeros(2), "batch['y']": torch.full((1,), 2.0)}, "in.safetensors")
    np.save("y.npy", np.array([3], "f4"))
    assert values(archive, "-i", "in.safetensors")["output['sum']"] == [20, 20]
    for first, second in (("x.npy", "y.npy"), ("batch['y']=y.npy", "x.npy")):
        assert values(archive, "-i", first, "-i", second)["output['sum']"] == [31, "Infinity"]


def test_given_inputs_are_never_mixed_with_samples(archive):
    np.save("x.npy", np.ones(2, "f4"))
    message = error_of("run", archive, "-i", "x.npy")
    assert "was given no value for the input batch['y']" in message


@pytest.mark.parametrize("as_dict", [False, True])
def test_inputs_that_were_exported_by_name_must_be_named(tmp_path, monkeypatch, as_dict):
    monkeypatch.chdir(tmp_path)

    class Difference(torch.nn.Module):
        def forward(self, a=None, b=None):
            return a["a"] - a["b"] if as_dict else a - b

    samples = {"b": torch.zeros(1), "a": torch.zeros(1)}
    call = ((samples,), {}) if as_dict else ((), samples)
    path = written(tmp_path / "a.pt2", torch.export.export(Difference(), *call))
    np.save("a.npy", np.array([5], "f4"))
    np.save("b.npy", np.array([2], "f4"))
    assert "have no order" in error_of("run", path, "-i", "a.npy", "-i", "b.npy")
    name = "a['a']" if as_dict else "a"
    assert values(path, "-i", f"{name}=a.npy", "-i", "b.npy") == {"output": [3]}


def test_outputs_are_saved(archive, tmp_path):
    for name, read in (("out.safetensors", load_file), ("out.npz", np.load)):
        command("run", archive, "-o", name)
        assert read(name)["output['sum']"].tolist() == [10, 11, 12]
    assert "Use .npz" in error_of("run", archive, "-o", "out.npy")
    program = mlp()
    command("run", written(tmp_path / "b.pt2", program), "-o", "out.npy")
    assert np.load("out.npy").tolist() == program.module()(*program.example_inputs[0]).tolist()


@pytest.mark.parametrize(
    ("array", "name", "words"),
    [
        (np.ones(10, "f4"), "x", "9"),
        (np.ones(2, "f8"), "x", "x must be torch.float32, not torch.float64"),
        (np.ones(2, "f4"), "z", "The program takes: x, batch['y'], times"),
        (np.array([{}]), "x", "not a NumPy file of numbers"),
    ],
)
def test_an_input_that_does_not_fit(archive, array, name, words):
    np.save("bad.npy", array)
    np.save("y.npy", np.ones(1, "f4"))
    assert words in error_of("run", archive, "-i", f"{name}=bad.npy", "-i", "batch['y']=y.npy")


def test_a_stripped_archive_asks_for_inputs(archive):
    command("convert", archive, archive, "--strip")
    assert "has no sample for the input x" in error_of("run", archive)


def test_a_seed_repeats_a_run(tmp_path):
    path = written(tmp_path / "a.pt2", export(lambda m, x: torch.rand_like(x), torch.ones(4)))
    found = load(command("run", path, "--seed", 5, "-o", "-").data)["output"]
    assert torch.equal(found, torch.rand(4, generator=torch.Generator().manual_seed(5)))


def test_an_import_registers_an_operator(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = written(tmp_path / "a.pt2", export(lambda m, x: x.neg(), torch.ones(2)))
    data = edited(path.read_bytes(), _call_custom_operator)
    assert "--import MODULE" in error_of("run", "-", stdin=data)
    (tmp_path / "run_operators.py").write_text(
        "import torch\n"
        "library = torch.library.Library('pt2kit_run', 'DEF')\n"
        "library.define('triple(Tensor self) -> Tensor')\n"
        "library.impl('triple', lambda x: x * 3, 'CompositeExplicitAutograd')\n"
    )
    assert values("-", "--import", tmp_path / "run_operators.py", stdin=data) == {"output": [3, 3]}


def _call_custom_operator(document):
    document["graph_module"]["graph"]["nodes"][0]["target"] = "torch.ops.pt2kit_run.triple.default"
