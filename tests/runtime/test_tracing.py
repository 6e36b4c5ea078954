"""On the Python runtime, torch's tracers and transforms see an ordinary module."""

import collections
import io

import pytest
import torch
from compiled_models import needs_compiler
from support import assert_same_values, export, mlp, run_python, saved
from torch.export import Dim

import pt2kit
from pt2kit.errors import InputError

X = torch.arange(24.0).reshape(6, 4) / 7
ROWS = [{0: Dim.AUTO}]
Pair = collections.namedtuple("Pair", "left right")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


def counter(m, x):
    m.calls.add_(1)
    return x * m.calls + m.constant


def without_grad(m, x):
    with torch.no_grad():
        y = x * m.w
    return y + x


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda t: t.sin() * m.w, lambda t: t.cos(), (x,))


def stateful():
    return export(counter, X, buffers={"calls": torch.zeros(1)}, constant=torch.ones(4))


def weight():
    return torch.nn.Parameter(torch.arange(4.0))


PROGRAMS = {
    "layers": mlp,
    "state": stateful,
    "functional state": lambda: stateful().run_decompositions(),
    "a guard": lambda: export(lambda m, x: x.reshape(2, -1, 4) + 1, X, dynamic=ROWS),
    "a branch": lambda: export(branch, X, w=weight()),
    "grad mode": lambda: export(without_grad, X, w=weight()),
    "containers": lambda: export(lambda m, x: {"a": Pair(x + 1, [x * 2]), "b": None}, X),
    "a made tensor": lambda: export(lambda m, x: x + torch.arange(4) * torch.tensor([2.0]), X),
}


def compiled(module):
    graphs = []
    torch._dynamo.reset()
    function = torch.compile(module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    results = function(X), function(-X)
    assert len(graphs) == 1
    return results


def called_twice(module):
    return module(X), module(-X)


TRACERS = {
    "compile": compiled,
    "export": lambda module: called_twice(torch.export.export(module, (X,)).module()),
    "strict export": lambda m: called_twice(torch.export.export(m, (X,), strict=True).module()),
    "jit.trace": lambda m: called_twice(torch.jit.trace(m, (X,), check_trace=False, strict=False)),
    "vmap": lambda module: torch.vmap(module)(torch.stack([X, -X])),
    "grad": lambda module: torch.func.grad(lambda x: module(x).sum())(X),
}


@pytest.mark.parametrize("trace", TRACERS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_works_wherever_torchs_own_module_does(name, trace):
    data = saved(PROGRAMS[name]())
    try:
        want = TRACERS[trace](pt2kit.load(io.BytesIO(data)).module())
    except Exception:
        assert name != "layers" or not hasattr(torch.jit, "trace")
        pytest.skip("torch's own module cannot do this")
    assert_same_values(TRACERS[trace](pt2kit.load_module(io.BytesIO(data))), want)


def test_a_compiled_module_keeps_its_checks_weights_and_dynamic_sizes():
    module, graphs = pt2kit.load_module(io.BytesIO(saved(mlp()))), []
    torch._dynamo.reset()
    function = torch.compile(module, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    module.load_state_dict(mlp(1).state_dict)
    for rows in (5, 9, 33):
        assert_same_values(function(torch.ones(rows, 4)), mlp(1).module()(torch.ones(rows, 4)))
    assert len(graphs) == 1
    with pytest.raises(InputError, match="batch must be at most 64"):
        function(torch.ones(65, 4))


def test_containers_and_keywords_compile_as_one_graph():
    class Net(torch.nn.Module):
        def forward(self, pair, mode, *, options):
            return pair.left * options["gain"] + pair.right[0]

    args, kwargs = (Pair(X, [X]), "fast"), {"options": {"gain": 2}}
    module = pt2kit.load_module(io.BytesIO(saved(torch.export.export(Net(), args, kwargs))))
    torch._dynamo.reset()
    assert torch.compile(module, fullgraph=True, backend="eager")(*args, **kwargs).equal(X * 3)
    assert torch.export.export(module, args, kwargs).module()(*args, **kwargs).equal(X * 3)


def test_many_programs_do_not_exhaust_dynamos_limit_on_recompiling():
    torch._dynamo.reset()
    for number in range(10):
        module = pt2kit.load_module(io.BytesIO(saved(export(lambda m, x, n=number: x + n, X))))
        assert torch.compile(module, fullgraph=True, backend="eager")(X).equal(X + number)


@needs_compiler
def test_inductor_compiles_programs_that_share_state():
    from runtime.decoder import Decoder, generate, programs_of

    with pytest.warns(pt2kit.Pt2Warning, match="share state"):
        modules = pt2kit.load_modules(io.BytesIO(saved(programs_of(Decoder()))))
    torch._dynamo.reset()
    options = {"cpp.vec_isa_ok": False, "compile_threads": 1}
    pair = {**modules, "decode": torch.compile(modules["decode"], fullgraph=True, options=options)}
    for _ in range(2):
        want = generate(dict.fromkeys(modules, Decoder()), [1, 2])
        torch.testing.assert_close(generate(pair, [1, 2]), want)
        modules.reset()


def test_a_plain_call_imports_no_tracer(tmp_path):
    pt2kit.save(mlp(), tmp_path / "a.pt2")
    code = """
        import sys, torch, pt2kit
        pt2kit.load_modules(sys.argv[1])["model"].eval()(torch.ones(5, 4))
        print([name for name in ("torch._dynamo", "sympy", "pt2kit.fx") if name in sys.modules])
    """
    assert run_python(code, tmp_path / "a.pt2") == "[]"
