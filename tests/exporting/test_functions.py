"""Exporting what a function of the user's returns."""

import io

import pytest
import torch
from cli.shell import command, error_of
from support import Function

import pt2kit
from pt2kit.errors import InputError, MismatchError, MissingFileError, Pt2Error, UnsupportedError

CALLS = [(torch.ones(1, 1, 4),), (torch.ones(3, 5, 4),)]
SCRIPT = """
import torch

class Branch(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def branch():
    return Branch(), [(torch.ones(2),)]

def linear():
    print("Building")
    return torch.nn.Linear(4, 2), [{"input": torch.ones(n, 4)} for n in (1, 3)]
"""


class Counter(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        if isinstance(count, torch.Tensor):
            self.register_buffer("count", count)
        else:
            self.count = count

    def forward(self, x):
        self.count += 1
        return x.mul_(self.count)


class RowSums(torch.nn.Module):
    def forward(self, x):
        return torch.vmap(torch.sum)(x)


class Loop(torch.nn.Module):
    def forward(self, x):
        return sum(x[row] for row in range(len(x)))


ROWS = [(torch.randn(3, 4),), (torch.randn(5, 4),)]
SEEN = []


def listed_count(_, x):
    SEEN.append(None)
    return x * len(SEEN)


def one_row_apart(_, x):
    return x * 2 if x.shape[0] == 1 else x - x.mean(0)


def no_row_apart(_, x):
    return x.new_ones(4) if x.shape[0] == 0 else x.sum(0)


def test_a_mean_of_no_rows_is_no_difference(tmp_path):
    pt2kit.export(lambda: (Function(lambda _, x: x.mean(0)), ROWS), tmp_path / "a.pt2")
    assert pt2kit.load_module(tmp_path / "a.pt2")(torch.ones(0, 4)).isnan().all()


def test_sizes_that_differ_are_dynamic(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout())
    steps = []
    pt2kit.export(lambda: (model, CALLS), tmp_path / "a.pt2", progress=lambda *s: steps.append(s))
    assert steps == [(0, 3), (1, 3), (2, 3), (3, 3)] and pt2kit.check(tmp_path / "a.pt2").ok
    session = pt2kit.load_modules(tmp_path / "a.pt2")
    x = torch.randn(7, 2, 4)
    torch.testing.assert_close(session["model"](x), model(x))
    with pytest.raises(UnsupportedError, match="only tensors"):
        pt2kit.Pipeline(session)


def test_a_program_that_can_have_no_plan_is_written_without(tmp_path):
    with pytest.warns(pt2kit.Pt2Warning, match="no plan for C"):
        pt2kit.export(lambda: (RowSums(), CALLS), tmp_path / "a.pt2")
    assert pt2kit.check(tmp_path / "a.pt2").ok


def test_the_state_is_saved_as_it_was_before_the_sample_calls(tmp_path):
    pt2kit.export(lambda: (Counter(torch.tensor(0)), CALLS), tmp_path / "a.pt2")
    module = pt2kit.load_module(tmp_path / "a.pt2")
    assert [float(module(torch.ones(1, 1, 4)).max()) for _ in range(3)] == [1, 2, 3]
    assert pt2kit.check(tmp_path / "a.pt2").ok and CALLS[1][0].max() == 1


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        ((Counter(0), CALLS[:1]), UnsupportedError, "attribute 'count' with each call"),
        ((Function(listed_count), CALLS[:1]), MismatchError, "answers otherwise.*example"),
        ((Function(one_row_apart), ROWS), MismatchError, r"otherwise.*sizes \[\[1, 4\]\]"),
        ((Function(no_row_apart), ROWS), MismatchError, r"otherwise.*sizes \[\[0, 4\]\]"),
        ((Loop(), CALLS), UnsupportedError, r"cannot be exported.*functions.py:\d+: return sum"),
        ((torch.nn.Linear(3, 3), CALLS), UnsupportedError, "sample calls.*cannot be multiplied"),
        (Loop(), InputError, "Return a module and a list"),
        ((Loop(), CALLS[0]), InputError, "no list of sample calls"),
    ],
)
def test_a_refusal_leaves_the_old_file(result, kind, message, tmp_path):
    pt2kit.package_pt2(path := tmp_path / "a.pt2", extra_files={"old": ""})
    before = path.read_bytes()
    with pytest.raises(kind, match=message):
        pt2kit.export(lambda: result, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_wrong_sources_and_outputs_are_refused_before_any_work(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Keep this.")
    with pytest.raises(InputError, match="is a file"):
        pt2kit.export(notes, tmp_path / "a.pt2")
    with pytest.raises(MissingFileError, match="neither a folder"):
        pt2kit.export("./missing", tmp_path / "a.pt2")
    with pytest.raises(TypeError, match="pass a function"):
        pt2kit.export(Loop(), tmp_path / "a.pt2")
    for output in (notes, tmp_path / "missing" / "a.pt2"):
        with pytest.raises(Pt2Error, match=output.name):
            pt2kit.export(lambda: pytest.fail("It was called"), output)
    assert notes.read_text() == "Keep this."


def test_the_command_takes_a_file_and_names_the_line_that_fails(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (script := tmp_path / "my-models.py").write_text(SCRIPT)
    result = command("export", f"{script}:linear", "-o", "-")
    assert "[3/3]" in result.err and result.data.startswith(b"PK")
    assert pt2kit.check(io.BytesIO(result.data)).ok
    failed = command("export", f"{script}:branch", "-o", tmp_path / "a.pt2", status=2).err
    assert "data-dependent" in failed and "my-models.py:6: return x if x.sum() > 0" in failed
    assert len(failed.splitlines()) == 3 and not (tmp_path / "a.pt2").exists()
    assert "no task" in error_of("export", f"{script}:linear", "-o", "-", "--task", "embedding")
