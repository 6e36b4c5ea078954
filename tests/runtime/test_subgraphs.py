"""`switch`, and the operators that only wrap a subgraph, on each runtime.

The program with `switch` is a frozen one, so that releases without the operator run it too.
"""

import io
from pathlib import Path

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake, needs_cpp
from frozen.recipes import switched
from msgspec.structs import replace
from runtime.test_python_runtime import is_direct
from support import TORCH, Function, export, saved

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.plans.layouts import required_layouts
from pt2kit.tools.listing.flow import operands_of
from pt2kit.tools.listing.graph import listing, subgraphs

(SWITCH,) = Path(__file__).parents[1].glob("frozen/archives/**/switch.pt2")
X = torch.arange(6.0).view(2, 3)
RUNTIMES = ["python", pytest.param("cpp", marks=needs_cpp)]


@pytest.fixture(params=[*RUNTIMES, pytest.param("stored", marks=needs_cmake)])
def load(request, tmp_path, monkeypatch):
    def stored(source):
        pt2kit.convert(source, tmp_path / "planned.pt2", cpp=True)
        report = pt2kit.verify(tmp_path / "planned.pt2")
        assert report.ok and not any("plan" in str(warning) for warning in report.warnings)
        return c_api.module_of(tmp_path / "planned.pt2")

    if TORCH < (2, 14):  # A load asks for the operator, though only tracing would call it.
        monkeypatch.setitem(torch._ops._higher_order_ops, "switch", pytest.fail)
    if request.param == "stored":
        return stored
    return lambda source: pt2kit.load_module(source, request.param)


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


pytestmark = pytest.mark.filterwarnings("ignore:Program .* will load only with pt2kit")


def test_switch_runs_the_branch_at_its_index_with_its_state_and_layouts(load):
    module = load(SWITCH)
    eager = Function(None, total=torch.zeros(3), scale=torch.full((3,), 2.0))
    for index in (0, 1, 2, 3, 4, 3, -7, 9):
        for x in (X, X.T.contiguous().T):
            want = switched(eager, min(max(index, 0), 4), X, lambda i, fs, args: fs[i](*args))
            torch.testing.assert_close(module((torch.tensor(index), x)), want)
    assert eager.total.sum() > 0


@pytest.mark.usefixtures("float64_by_default")
def test_a_branch_keeps_the_default_dtype_of_its_export(load):
    assert load(SWITCH)((torch.tensor(2), X)).dtype == torch.float32


def test_writes_layouts_and_weights_are_followed_into_the_branches():
    with Reader(SWITCH) as reader:
        program = reader.program("model")
    assert replace(program, model=replace(program.model, writes=None)).written == {"total"}
    assert 1 in [layout.leaf for layout in required_layouts(program)]
    step = listing(program).steps[-1]
    for body in subgraphs(step):
        assert {one.outer.weight for one in operands_of(step, body).values()} >= {"total", "scale"}


def test_a_call_with_too_few_operands_has_no_known_form():
    with Reader(SWITCH) as reader:
        node = GraphEditor(reader.program("model")).nodes()[-1]
    assert len(subgraph_call(node).graphs) == 5
    node.inputs = [*node.inputs[:2], replace(node.inputs[2], arg={"as_tensors": []})]
    assert subgraph_call(node) is None


@pytest.mark.skipif(TORCH < (2, 14), reason="needs switch")
def test_switch_takes_a_size_and_refuses_an_index_out_of_range(load):
    from torch._higher_order_ops.switch import switch

    branches = [lambda t: t + 1, lambda t: t * 2, lambda t: -t]
    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    program = export(lambda m, x: switch(x.shape[0] - 2, branches, (x,)), X, dynamic=dynamic)
    module = load(io.BytesIO(saved(program)))
    for rows, branch in zip((2, 3, 4, 9), (*branches, branches[-1]), strict=True):
        assert module(x := torch.rand(rows, 3)).equal(branch(x))
    program = export(lambda m, i, x: switch(i, branches, (x,)), torch.tensor(0), X)
    (clamp,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default)
    clamp.args = clamp.args[0], -9, 9
    module = load(io.BytesIO(saved(program)))
    for index in (-1, 3):
        with pytest.raises((ValueError, c_api.Failed), match=f"3 branches, and none at {index}"):
            module(torch.tensor(index), X)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "name", ["wrap", "tag_activation_checkpoint", "wrap_activation_checkpoint"]
)
def test_a_checkpointed_region_runs_without_fx_and_has_gradients(name, runtime):
    def function(m, x):
        with torch.no_grad():
            return x.sin() * m.w

    # Export inlines such regions, or fails on them, so another kind stands in while it traces.
    program = export(function, X, w=torch.nn.Parameter(torch.ones(3)))
    region = torch.ops.higher_order.wrap_with_set_grad_enabled
    (node,) = program.graph.find_nodes(op="call_function", target=region)
    node.target = getattr(torch.ops.higher_order, name)
    node.args = node.args[1:]
    node.kwargs = {} if name == "wrap" else {"use_reentrant": False}
    module = pt2kit.load_module(io.BytesIO(saved(program)), runtime)
    module(X).sum().backward()
    torch.testing.assert_close(module.w.grad, X.sin().sum(0))
    assert runtime == "cpp" or is_direct(module)
