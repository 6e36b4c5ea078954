"""An operator that is written in Python runs in C++ as its ATen form, or its save is refused."""

import io
import itertools
import json

import pytest
import torch
from cpp import c_api
from cpp.building import drive, needs_cmake, needs_cpp
from support import export, members, rezipped, saved, stock_load
from torch import Tensor
from torch.library import custom_op

import pt2kit
from pt2kit.errors import CorruptArchiveError, UnsupportedError

LIBRARY = torch.library.Library("in_python", "FRAGMENT")
ROWS = [{0: torch.export.Dim("rows")}]
NUMBERS = itertools.count()
TABLE = torch.arange(3.0)


def operator(kernel, fake=lambda x: torch.empty_like(x), schema="(Tensor x) -> Tensor"):
    name = LIBRARY.define(f"op{next(NUMBERS)}{schema}")
    LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"in_python::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.in_python, name).default


def program_of(op, **attributes):
    return export(lambda m, x: op(x * 2), torch.ones(4, 3), dynamic=ROWS, **attributes)


@custom_op("in_python::rounded", mutates_args=())
def rounded(x: Tensor) -> Tensor:
    return x.round()


rounded.register_fake(lambda x: torch.empty_like(x))
rounded.register_autograd(lambda context, gradient: gradient)


@custom_op("in_python::mixed", mutates_args=("total",))
def mixed(
    xs: list[Tensor], total: Tensor, n: int, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total.add_(xs[0].sum())
    both = rounded(xs[0]) * torch.tensor([1.0, 2.0, 3.0]) + xs[1] * n
    return both, both[both > 0] / xs[0].shape[0]


@mixed.register_fake
def _(xs, total, n, bias=None):
    return torch.empty_like(xs[0]), xs[0].new_empty(torch.library.get_ctx().new_dynamic_size())


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        first, positive = mixed([x, x], self.total, x.shape[0])
        with torch.no_grad():
            second, others = mixed([-x, first], self.total, 2)
        chosen = torch.cond(x.sum() > 0, lambda t: rounded(t), lambda t: rounded(-t), (second,))
        return torch.cat([(chosen + self.total).flatten(), positive, others])


@needs_cmake
def test_lists_sizes_writes_literals_and_nested_operators_run_without_python(tmp_path):
    program = torch.export.export(Mixed(), (torch.ones(4, 3),), dynamic_shapes=ROWS)
    pt2kit.save(program, path := tmp_path / "a.pt2", cpp=True)
    assert pt2kit.verify(path).ok
    torch.manual_seed(0)
    for rows in 1, 6:
        x = torch.randn(rows, 3) * 3
        expected = Mixed()(x)
        assert torch.equal(drive(path, "run", x)["output"], expected)
        torch.testing.assert_close(c_api.module_of(path, fast=True)(x), expected)
    torch.testing.assert_close(stock_load(path.read_bytes()).module()(x), expected)


@needs_cpp
def test_a_backward_is_the_operators_own_or_fails(planned, monkeypatch):
    weight = torch.nn.Parameter(torch.full((3,), 0.7))
    path = planned(export(lambda m, x: rounded(x * m.w), torch.ones(4, 3), w=weight))
    module = pt2kit.load_module(path, "cpp")
    module(torch.ones(4, 3)).sum().backward()
    assert module.w.grad.tolist() == [4, 4, 4]
    monkeypatch.setattr("pt2kit.runtime.loader.is_registered", lambda target: False)
    result = pt2kit.load_module(path, "cpp")(torch.ones(4, 3))
    assert torch.equal(result, torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="in_python.rounded.* form has no backward"):
        result.sum().backward()


REFUSED = {
    "numpy": (lambda x: torch.from_numpy(x.numpy() + 1), "numpy"),
    "value": (lambda x: x + 1 if x.sum() > 0 else x - 1, "data-dependent"),
    "size": (lambda x: x + (1 if len(x[0]) * x.shape[0] > 30 else 2), "branches on whether"),
    "one row": (lambda x: x + (1 if x.shape[0] == 1 else 2), "something else for a size of 1"),
    "no row": (lambda x: x + 1 if x.numel() else x.double(), "something else for a size of 0"),
    "aware": (lambda x: x * (2 if type(x.shape[0]) is int else 3), "else when it is traced"),
    "counter": (lambda x: x + next(NUMBERS), "else when it is traced"),
    "global": (lambda x: x + TABLE, "none of its arguments"),
    "wrong fake": (lambda x: x.double(), "different dtypes or sizes"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_traced_is_refused_and_nothing_is_written(case, tmp_path):
    kernel, reason = REFUSED[case]
    program = program_of(operator(kernel))
    with pytest.raises(UnsupportedError, match=f"node 'op.*'in_python::op.*{reason}.*cpp=False"):
        pt2kit.save(program, tmp_path / "a.pt2", cpp=True)
    assert not list(tmp_path.iterdir())


def test_an_operator_that_is_there_for_its_effects_is_refused():
    log = operator(lambda x: None, lambda x: None, "(Tensor x) -> ()")
    with pytest.raises(UnsupportedError, match="no result"):
        saved(program_of(lambda x: (log(x), x)[1]), cpp=True)


def test_an_operator_that_decomposing_has_wrapped_is_refused():
    double = operator(lambda x: (x.mul_(2), None)[1], lambda x: None, "(Tensor(a!) x) -> ()")
    program = program_of(lambda x: (double(x), x)[1])
    assert saved(program, cpp=True)
    with pytest.raises(UnsupportedError, match="would lack the operator.*from before that"):
        saved(program.run_decompositions({}), cpp=True)


def test_a_save_runs_no_kernel_unless_it_is_for_cpp_and_leaves_the_program_alone():
    calls = []
    program = program_of(operator(lambda x: calls.append(1) or x.reshape(-1).view(x.shape) + 1))
    plain = saved(program)
    assert not calls
    planned = saved(program, cpp=True)
    assert calls and saved(program) == plain and saved(program, cpp=True) == planned
    versions = (json.loads(members(one)["pt2kit/manifest.json"]) for one in (plain, planned))
    assert [manifest["format_version"] for manifest in versions] == [1, 4]


@needs_cpp
def test_check_runs_the_form_that_the_plan_has():
    factor = [2]
    program = program_of(operator(lambda x: x * factor[0]))
    data = saved(program, cpp=True)
    factor[0] = 3
    pt2kit.record(io.BytesIO(data), recorded := io.BytesIO(), examples=[(torch.ones(4, 3),)])
    assert pt2kit.check(recorded) and not pt2kit.check(recorded, runtime="cpp")


@needs_cpp
@pytest.mark.parametrize("runtime", ["cpp", "fast"])
def test_check_fails_on_an_old_plan_that_needs_python(runtime, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("pt2kit.fx.forms.add_forms", lambda checked: None)
        as_released.setattr("pt2kit.plans.without_python.operators_to_link", lambda checked: {})
        data = saved(program_of(rounded), cpp=True, examples=True)
    assert pt2kit.check(io.BytesIO(data))
    (problem,) = pt2kit.check(io.BytesIO(data), runtime=runtime).problems
    assert "cannot run without Python" in problem and "in_python.rounded" in problem


def test_a_form_is_checked_like_any_graph():
    files = members(saved(program_of(rounded), cpp=True))
    manifest = files["pt2kit/manifest.json"]
    assert manifest.count(b"aten.round.default") == 1
    files["pt2kit/manifest.json"] = manifest.replace(b"aten.round.", b"aten.from_file.")
    assert [finding.kind for finding in pt2kit.verify(rezipped(files)).findings] == ["untrusted"]
    files["pt2kit/manifest.json"] = manifest.replace(b"aten.round.", b"aten.floor.")
    assert "is not the" in pt2kit.verify(rezipped(files)).findings[0].message
    files["pt2kit/manifest.json"] = manifest.replace(b"torch.ops.aten.round.default", b"os.system")
    with pytest.raises(CorruptArchiveError, match="is not an operator"):
        pt2kit.load(rezipped(files))
