"""`load_module` behaves like ``load(f).module()``."""

import copy
import io
import weakref

import pytest
import torch
from support import export, mlp, run_python, saved
from torch.export import Dim
from torch.nn import Parameter
from versions.corpus import all_cases, cases, runs_here

import pt2kit
from pt2kit.runtime.module import state_of_module


def both(program):
    data = saved(program)
    return pt2kit.load_module(io.BytesIO(data)), pt2kit.load(io.BytesIO(data)).module()


def is_direct(module):
    """Whether it runs without FX."""
    return not state_of_module(module).runtime._fx.functions


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
        self.head = torch.nn.Linear(3, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("temporary", torch.ones(3), persistent=False)
        self.constant = torch.full((3,), 2.0)

    def forward(self, x):
        y = self.head(self.norm(self.embed(x))) * self.temporary
        return torch.cond(y.sum() > 0, lambda t: t * self.constant, lambda t: t - 1, (y,))


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    return torch.export.export(Everything(), (torch.randn(4, 3),))


def test_weights_have_their_own_names(everything):
    ours, theirs = both(everything)
    assert is_direct(ours)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for names in ("named_parameters", "named_buffers"):
        assert (
            dict(getattr(ours, names)(remove_duplicate=False)).keys()
            == dict(getattr(theirs, names)(remove_duplicate=False)).keys()
        )
    assert ours.head.weight is ours.embed.weight
    assert torch.equal(ours.constant, theirs.constant)


@pytest.mark.parametrize("decomposed", [False, True])
def test_gradients_and_buffer_updates_match(everything, decomposed):
    modules = both(everything.run_decompositions() if decomposed else everything)
    x = torch.randn(4, 3)
    for module in modules:
        loss = module(x).square().sum()
        if not decomposed:  # Decomposed, batch norm overwrites a buffer that backward needs.
            loss.backward()
    torch.testing.assert_close(*(module.state_dict() for module in modules))
    torch.testing.assert_close(
        *({n: p.grad for n, p in m.named_parameters(remove_duplicate=False)} for m in modules)
    )
    assert modules[0].norm.num_batches_tracked == 1


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_are_used(assign):
    (ours, _), other, x = both(mlp()), mlp(seed=1), torch.randn(5, 4)
    twin = copy.deepcopy(ours)
    ours.load_state_dict(other.state_dict, assign=assign)
    assert torch.equal(ours(x), other.module()(x))
    assert torch.equal(twin(x), mlp().module()(x))
    assert torch.equal(torch.func.functional_call(twin, dict(other.state_dict), x), ours(x))


def test_to_moves_constants_too(everything):
    ours, _ = both(everything)
    assert ours.to(torch.float64)(torch.randn(4, 3, dtype=torch.float64)).dtype == torch.float64
    assert ours.to("meta").constant.is_meta


class Strict(torch.nn.Module):
    def forward(self, x, pair, mode, *, count):
        if pair["b"].shape[0] % 3 == 0:
            x = x + 1
        return x[::2] + pair["a"][1:, None], pair["b"].repeat(count), mode


@pytest.fixture(scope="module")
def strict():
    rows = Dim("rows", min=3, max=10)
    shapes = (
        {0: 2 * rows},
        {"a": {0: rows + 1}, "b": {0: Dim.DYNAMIC}},
        None,
        Dim.DYNAMIC(min=3, max=9),
    )
    args, kwargs = call()
    return both(torch.export.export(Strict(), args, kwargs, dynamic_shapes=shapes))


def call(x=(8, 2), a=5, b=6, mode="fast", count=4):
    return (torch.ones(x), {"a": torch.ones(a), "b": torch.ones(b)}, mode), {"count": count}


def test_other_sizes_in_range_are_taken(strict):
    args, kwargs = call(x=(20, 2), a=11, b=9, count=9)
    assert repr(strict[0](*args, **kwargs)) == repr(strict[1](*args, **kwargs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (call(x=(8, 3)), r"x.shape\[1\] must be 2, not 3"),
        (call(x=(8,)), "x must have 2 dimensions"),
        (call(x=(22, 2), a=12), r"x.shape\[0\] is 22, but 2\*rows must be at most 20"),
        (call(x=(4, 2), a=3), r"2\*rows must be at least 6"),
        (call(a=6), r"pair\['a'\].shape\[0\] \(rows \+ 1\) is 6, which does not fit x.shape\[0\]"),
        (call(x=(9, 2)), r"not of the form 2\*rows"),
        (call(b=7), r"assumes .*pair\['b'\].shape\[0\] % 3.* is 7"),
        (call(mode="slow"), "mode must be 'fast', not 'slow'"),
        (call(count=10), "count is 10, but .* at most 9"),
        ((call()[0], {}), r"'count'\], but was given 3 by position"),
        ((call()[0][:2], call()[1]), "by position"),
        (
            ((torch.ones(8, 2), {"a": torch.ones(5)}, "fast"), call()[1]),
            r"pair must be a dict with \['a', 'b'\]",
        ),
        (((3, *call()[0][1:]), call()[1]), "x must be a tensor, not int"),
    ],
)
def test_what_torch_refuses_is_refused_with_a_clear_message(strict, inputs, message):
    (ours, theirs), (args, kwargs) = strict, inputs
    with pytest.raises((AssertionError, RuntimeError, ValueError, IndexError, AttributeError)):
        theirs(*args, **kwargs)
    with pytest.raises(pt2kit.Pt2Error, match=message):
        ours(*args, **kwargs)


ALIVE = []


@torch.library.custom_op("pt2kit_test::count_alive", mutates_args=())
def count_alive(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    results = x * 0 + sum(ref() is not None for ref in ALIVE), x + 1
    ALIVE.extend(weakref.ref(result) for result in results)
    return results


count_alive.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def test_values_are_freed_after_their_last_use():
    def function(module, x):
        for _ in range(10):
            x, _ = count_alive(x)
        return x

    ours, _ = both(export(function, torch.ones(1)))
    assert ours(torch.ones(1)).item() == 1  # Only its own argument.


def test_an_unknown_higher_order_operator_runs_as_fx():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.randn(1, 1, 8, 16)
    ours, theirs = both(export(lambda m, x: flex_attention(x, x, x), x))
    assert torch.equal(ours(x), theirs(x))


def test_nothing_heavy_is_imported(everything, tmp_path):
    loop = export(
        lambda m, x: torch.while_loop(lambda t: t.sum() < 99, lambda t: (t * 2,), (x,)),
        torch.ones(4, 3),
        dynamic=[{0: Dim("n")}],
    )
    (tmp_path / "m.pt2").write_bytes(saved({"a": everything, "b": loop}))
    code = """
        import sys, torch, pt2kit
        for name in "ab":
            pt2kit.load_module(sys.argv[1], model=name, mmap=True)(torch.ones(4, 3))
        print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
    """
    assert run_python(code, tmp_path / "m.pt2") == "[]"


def test_a_complex_argument_keeps_the_sign_of_its_zero():
    program = export(lambda m: torch.full((1,), complex(-4.0, -0.0)).sqrt())
    assert pt2kit.load_module(io.BytesIO(saved(program)))().item() == -2j


def test_map_location_meta():
    data = saved(export(lambda m, x: x * m.w, torch.ones(2), w=Parameter(torch.ones(2))))
    assert pt2kit.load_module(io.BytesIO(data), map_location="meta")(
        torch.ones(2, device="meta")
    ).is_meta


def test_the_corpus_gives_its_recorded_results_on_the_direct_path():
    direct = []
    for case in filter(runs_here, all_cases()):
        module = pt2kit.load_module(case.path, model=case.model)
        direct.append(is_direct(module))
        (record,) = (p for p in case.record["programs"] if p["model"] == case.model)
        for entry in record["calls"]:
            args, kwargs = cases.decode(entry["args"]), cases.decode(entry["kwargs"])
            with torch.no_grad():
                cases._compare(module(*args, **kwargs), cases.decode(entry["output"]), str(case))
            cases._compare(args, cases.decode(entry.get("args_after", entry["args"])), str(case))
    assert len(direct) == sum(map(runs_here, all_cases())) > 750
    assert all(direct)
