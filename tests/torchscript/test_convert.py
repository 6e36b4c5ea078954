"""What a conversion carries over, and what it refuses."""

import inspect
import io
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn
from torchscript.scripts import CASES, Counter, rows, save
from torchscript.scripts import TestsOfData as OfData

import pt2kit
from pt2kit import errors
from pt2kit.torchscript import builtins


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(model, inputs, **options):
    torch.jit.script(model).save("a.pt")
    pt2kit.convert("a.pt", "a.pt2", inputs=inputs, **options)
    return pt2kit.load_modules("a.pt2")


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)
        self.count = 0

    def forward(self, x, times: int = 1, scale: float = 1.0):
        self.total = self.total + x.sum(0) * times * scale
        self.count += 1
        return self.total

    @torch.jit.export
    def mean(self):
        return self.total / self.count

    @torch.jit.export
    def reset(self):
        self.total = torch.zeros(4)
        self.count = 0


def test_names_files_and_trainable_parameters_carry_over():
    case = CASES["Gru-scripted"]
    save(case, "a.pt", _extra_files={"labels.txt": "é", "raw/blob": b"\xff\x00"})
    pt2kit.convert("a.pt", "a.pt2", inputs=[case.call(4), case.call(5)])
    files = {}
    pt2kit.load("a.pt2", extra_files=files)
    assert files == {"labels.txt": "é", "raw/blob": b"\xff\x00"}
    module = pt2kit.load_module("a.pt2")
    script = torch.jit.load("a.pt")
    assert list(inspect.signature(module.forward).parameters) == ["ids"]
    assert module.out.weight is module.embed.weight
    (ids,) = case.call(8)
    module(ids=ids).sum().backward()
    script(ids).sum().backward()
    for name, parameter in script.named_parameters():
        torch.testing.assert_close(module.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("name", ["Lstm-scripted", "CellLoop-scripted", "Streaming-scripted"])
def test_stock_torch_runs_the_archive(name):
    save(case := CASES[name], "a.pt")
    pt2kit.convert("a.pt", "a.pt2", inputs=list(map(case.call, case.given)))
    stock = torch.export.load("a.pt2").module()
    script = torch.jit.load("a.pt")
    for call in map(case.call, case.tried[-2:]):
        with torch.no_grad():
            torch.testing.assert_close(stock(*call), script(*call))


def test_methods_have_one_state():
    with pytest.warns(pt2kit.Pt2Warning, match="share state"):
        session = converted(
            Accumulator(), {"forward": [rows(2), rows(3)], "mean": [()], "reset": [()]}
        )
    x = torch.ones(5, 4)
    for _ in range(2):
        session["forward"](x), session["forward"](3 * x), session["forward"](2 * x)
        assert session["mean"]().tolist() == [10.0] * 4
        assert session["reset"]() is None
    assert session.new_session()["forward"](x).tolist() == [5.0] * 4


def test_the_caller_can_name_sizes_and_leave_arguments_out():
    inputs = [{"x": torch.ones(1, 4), "scale": 2}]
    module = converted(Accumulator(), inputs, dynamic={"x": 0})["model"]
    assert module(torch.ones(6, 4), scale=2.0).tolist() == [12.0] * 4
    with pytest.raises(errors.InputError, match="scale"):
        module(torch.ones(6, 4), scale=3.0)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - 2 * b


def test_a_tensor_that_is_given_twice_is_two_inputs():
    module = converted(Difference(), [rows(2) * 2])["model"]
    assert module(torch.ones(2, 4), torch.zeros(2, 4)).sum() == 8


def test_the_examples_are_the_scripts_answers_in_a_row():
    converted(Counter(), [rows(2), rows(3)])
    report = pt2kit.check("a.pt2")
    assert report.ok and len(report.outputs) >= 7


def test_what_the_script_raises_fails_a_call():
    module = converted(OfData(), [rows(2)])["model"]
    with pytest.raises(Exception, match="x has a NaN"):
        module(torch.full((2, 4), torch.nan))


class RaisesOnOnePath(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            assert x.size(0) < 6, "too long"
            x = -x
        return x


def test_a_check_in_a_branch_holds_only_there():
    module = converted(RaisesOnOnePath(), [(torch.ones(2),), (torch.ones(3),)])["model"]
    assert module(-torch.ones(9)).sum() == -9
    with pytest.raises(Exception, match="too long"):
        module(torch.ones(9))


class Halves(nn.Module):
    def forward(self, x):
        return x * (x.size(0) / 2)


def test_an_answer_that_differs_is_refused(monkeypatch):
    monkeypatch.setitem(builtins.OF_NUMBERS, "div", lambda a, b: a / b + 1)
    with pytest.raises(errors.MismatchError, match=r"the script gives.*line \d+.*x.size"):
        converted(Halves(), [rows(2), rows(3)])


class Splits(nn.Module):
    def forward(self, x):
        pieces = x.split(1)
        return pieces[0] * len(pieces)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(0, 4)

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum(0)


class Grows(nn.Module):
    def forward(self, x):
        while x.sum().abs() < 20:
            x = torch.cat([x, x])
        return x


class WritesToEither(nn.Module):
    def forward(self, x):
        y = x.clone()
        z = y if x.sum() < 0 else -y
        z += 1
        return y + z


class WritesBesideAView(nn.Module):
    def forward(self, x):
        y = x.clone()
        first = y[0]
        if x.sum() > 0:
            y += 1
            x = x + first
        return x


@pytest.mark.parametrize(
    ("model", "sizes", "message"),
    [
        (
            Splits,
            (4, 6),
            r"fixes x.shape\[0\] at 6.*line \d+ of 'test_convert.py', 'pieces = x.split",
        ),
        (Remembers, (4, 6), r"'seen' follows a dynamic size.*line \d+"),
        (Remembers, (4,), r"'seen'.*more than 8 different shapes"),
        (WritesToEither, (4,), r"also another one on some paths.*line \d+"),
        (Grows, (4,), r"either float32\[8, 4\] or float32\[16, 4\].*line \d+"),
        (WritesBesideAView, (4,), r"also uses a view.*line \d+"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_the_old_file(model, sizes, message, tmp_path):
    pt2kit.package_pt2("a.pt2", extra_files={"old": "file"})
    before = (tmp_path / "a.pt2").read_bytes()
    with pytest.raises(pt2kit.Pt2Error, match=message):
        converted(model(), [(torch.ones(size, 4),) for size in sizes])
    assert (tmp_path / "a.pt2").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": rows(2)}, r"inputs=\[\(x,\)\]"),
        ({"inputs": [()]}, "does not fit.*'x', 'times'"),
        ({"inputs": {"predict": [()]}}, "no method 'predict'.*'reset'"),
        ({"inputs": [(torch.ones(2, 3),)]}, "script's 'forward' fails on a call"),
        ({"inputs": [rows(2), (torch.ones(4),)]}, "rank or the dtype of x"),
        ({"inputs": [(*rows(2), 1, 1.0), (*rows(2), 1, 2.0)]}, "differ in scale"),
        ({"inputs": [rows(2)], "dynamic": {"y": 0}}, "No input is named 'y'"),
        ({"inputs": [rows(2)], "dynamic": {"x": 2}}, "has 2 dimensions"),
        ({"inputs": None, "dynamic": {"x": 0}}, "needs inputs"),
    ],
)
def test_wrong_calls_are_told_as_that(options, message):
    with pytest.raises((pt2kit.Pt2Error, TypeError, ValueError), match=message):
        converted(Accumulator(), **options)


def test_only_convert_with_inputs_gives_torch_a_file(monkeypatch, tmp_path):
    converted(Counter(), [rows(2)])
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("It was loaded"))
    for call in pt2kit.load_module, pt2kit.open, lambda f: pt2kit.convert(f, "b.pt2"):
        with pytest.raises(errors.NotAnArchiveError, match="pt2kit convert SRC DST --inputs"):
            call("a.pt")
    with pytest.raises(pt2kit.Pt2Error, match="is not a TorchScript file"):
        pt2kit.convert("a.pt2", "b.pt2", inputs=[rows(2)])
    with pytest.raises(ValueError, match="would replace the TorchScript file"):
        pt2kit.convert("a.pt", "a.pt", inputs=[rows(2)])
    damaged = (tmp_path / "a.pt").read_bytes().replace(b"count", b"mount", 1)
    with pytest.raises(errors.CorruptArchiveError, match="CRC"):
        pt2kit.convert(io.BytesIO(damaged), "b.pt2", inputs=[rows(2)])
    monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(errors.UnsupportedError, match="no TorchScript.*torch 2.13"):
        pt2kit.convert("a.pt", "b.pt2", inputs=[rows(2)])


def test_the_command():
    torch.jit.script(Accumulator()).save("a.pt")
    numpy.save("x.npy", numpy.ones((2, 4), "float32"))
    numpy.savez("call.npz", x=numpy.ones((2, 4), "float32"))
    calls = ["--inputs", "x.npy,2", "--inputs", "mean:", "--inputs", "call.npz,times=3"]
    command = [sys.executable, "-m", "pt2kit", "convert", "a.pt", "a.pt2", "--dynamic", "x=0"]
    subprocess.run([*command, *calls], check=True)
    session = pt2kit.load_modules("a.pt2")
    session["forward"](torch.ones(5, 4), 4)
    assert session["mean"]().tolist() == [20.0] * 4
