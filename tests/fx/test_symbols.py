"""Symbolic sizes, ranges, and values that depend on data."""

import io
import json
import math
import shutil
import zipfile

import pytest
import sympy
import torch
from support import (
    TORCH,
    assert_round_trips,
    export,
    graph_json,
    round_trip,
    saved,
    stock_load,
    stock_saved,
)
from torch.export import Dim
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

import pt2kit


def test_size_symbols_and_dim_names_are_kept():
    rows = Dim("rows", min=2, max=50)
    shapes = [{0: 2 * rows, 1: Dim("columns")}, {0: rows + 1}]
    program = export(
        lambda m, x, y: x[::2].sum(1) + y[1:], torch.ones(8, 3), torch.ones(5), dynamic=shapes
    )
    loaded = assert_round_trips(program, stock_reads=True)
    assert loaded.range_constraints == program.range_constraints
    double, columns = next(iter(program.graph.nodes)).meta["val"].shape
    (root,) = double.node.expr.free_symbols
    names = {
        str(double): "2*rows",
        str(columns): "columns",
        f"{root} + 1": "rows + 1",
        str(root): "rows",
    }
    for candidate in (loaded, round_trip(loaded), round_trip(loaded.run_decompositions())):
        assert candidate.graph_module.meta["dim_names"] == names


def test_dim_names_are_kept_from_a_strict_export():
    program = export(lambda m, x: x + 1, torch.ones(4), dynamic=[{0: Dim("batch")}], strict=True)
    assert list(round_trip(program).graph_module.meta["dim_names"].values()) == ["batch"]


def specialised(module, x, count):
    n = count.item()
    torch._check(n == 3)
    return x[:n] * 2


def replaced(module, x, count):
    first, second = x.nonzero(), (x * count).nonzero()
    torch._check(first.shape[0] == second.shape[0])
    return first + second


def summed(module, x, count):
    sizes = torch.stack([count, 6 - count]).tolist()
    return [part.sum() for part in x.split(sizes)]


def in_branch(module, x, count):
    return torch.cond(count > 0, lambda t: t[t > 2].sum(), lambda t: t.sum(), (x[x > 1],))


def scalars(module, x, count):
    return x * x.sum().item() * torch.sym_ite((count > 1).item(), 2, 3), x[x > 2].repeat(2)


DATA_DEPENDENT = [specialised, replaced, summed, in_branch, scalars]


def data_dependent(function):
    if function is in_branch and TORCH < (2, 10):
        pytest.skip("torch cannot export it")
    return export(function, torch.arange(6.0), torch.tensor(3))


@pytest.mark.parametrize("function", DATA_DEPENDENT)
def test_unbacked_bindings_are_recomputed_and_agree_with_the_example_values(function):
    program = data_dependent(function)
    assert b"unbacked_bindings" not in saved(program)
    loaded = assert_round_trips(program, stock_reads=True)
    bound, used = [], set()
    for module in loaded.graph_module.modules():
        for node in module.graph.nodes:
            used |= set(
                torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(node.meta.get("val"))
                if node.op == "call_function"
                else ()
            )
            for symbol, path in node.meta.get("unbacked_bindings", {}).items():
                value = node.meta["val"]
                if path and type(path[-1]).__name__ == "ConvertIntKey":
                    assert value.node.expr == sympy.Eq(symbol, 1)
                else:
                    assert follow(value, path).node._expr == symbol
                bound.append(symbol)
    assert sorted(bound, key=str) == sorted(set(bound) | used, key=str)
    args = (torch.arange(6.0) + 1, torch.tensor(3))
    torch.testing.assert_close(loaded.run_decompositions().module()(*args), program.module()(*args))


def follow(value, path):
    for key in path:
        value = key.get(value)
    return value


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
@pytest.mark.parametrize(
    "function",
    [
        replaced,
        *(pytest.param(f, marks=pytest.mark.slow) for f in DATA_DEPENDENT if f is not replaced),
    ],
)
def test_data_dependent_sizes_compile_under_inductor(function):
    module, args = (
        round_trip(data_dependent(function)).module(),
        (torch.arange(6.0) + 1, torch.tensor(3)),
    )
    options = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(options):
        got = torch.compile(module, fullgraph=True)(*args)
    torch.testing.assert_close(got, function(None, *args))


@pytest.mark.slow
@pytest.mark.parametrize("function", DATA_DEPENDENT)
def test_data_dependent_sizes_compile_ahead_of_time(function, tmp_path):
    loaded, args = round_trip(data_dependent(function)), (torch.arange(6.0) + 1, torch.tensor(3))
    path = torch._inductor.aoti_compile_and_package(loaded, package_path=str(tmp_path / "m.pt2"))
    torch.testing.assert_close(
        torch._inductor.aoti_load_package(path)(*args), function(None, *args)
    )


def test_symbolic_operators_with_plain_values_round_trip():
    program = data_dependent(specialised)
    (item,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.item.default)
    with program.graph.inserting_after(item):
        for target, value in ((torch.sym_max, 3), (torch.sym_not, False), (torch.sym_float, 3.0)):
            args = (item, 1) if target is torch.sym_max else (item,)
            program.graph.call_function(target, args).meta.update(
                item.meta, val=value, unbacked_bindings={}
            )
    loaded = assert_round_trips(program, stock_reads=True)
    values = {node.name: node.meta["val"] for node in loaded.graph.nodes}
    assert [repr(values[name]) for name in ("sym_max", "sym_not", "sym_float")] == [
        "3",
        "False",
        "3.0",
    ]
    with pytest.raises(RuntimeError):
        loaded.module()(torch.arange(6.0), torch.tensor(4))


def test_an_unbounded_range_stays_unbounded():
    program = export(
        lambda m, x, n: x + n.item(), torch.ones(4), torch.tensor(1), dynamic=[{0: Dim("n")}, None]
    )
    assert {"min_val": 0, "max_val": None} in graph_json(saved(program))[
        "range_constraints"
    ].values()
    loaded = round_trip(program)
    assert loaded.range_constraints == program.range_constraints
    assert all(bounds.upper is int_oo for bounds in loaded.range_constraints.values())


def test_a_range_on_an_expression_is_no_symbols_range():
    def function(module, x, y):
        torch._check(x.shape[0] + y.shape[0] <= 10)
        return torch.cat([x, y])

    program = export(function, torch.ones(3), torch.ones(4), dynamic=[{0: Dim.DYNAMIC}] * 2)
    first, second = symbols = list(program.range_constraints)
    program.range_constraints[first + second] = ValueRanges(7, 10)
    loaded = assert_round_trips(program, stock_reads=True)
    assert loaded.range_constraints == program.range_constraints
    shape_env = next(iter(loaded.graph.nodes)).meta["val"].fake_mode.shape_env
    assert {k: v.lower for k, v in shape_env.var_to_range.items()} == dict.fromkeys(symbols, 2)
    for module in (loaded.module(), pt2kit.load_module(io.BytesIO(saved(program)))):
        assert len(module(torch.ones(2), torch.ones(2))) == 4
        with pytest.raises((AssertionError, RuntimeError)):
            module(torch.ones(6), torch.ones(6))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n & 6,
        lambda n: n | 3,
        lambda n: math.ceil(n / 3),
        lambda n: torch.sym_min(n, 9) % 5 + 1,
        lambda n: 2 ** (n // 4),
        lambda n: torch.sym_int(round(n / 3, 1)),
        lambda n: torch.sym_int(torch.sym_float(n) ** 0.5),
    ],
)
def test_symbolic_functions_round_trip_as_sizes(function):
    program = export(
        lambda m, x: x.new_ones(function(x.shape[0])), torch.ones(14), dynamic=[{0: Dim.AUTO}]
    )
    assert_round_trips(program)


def refuse_constant(word):
    raise AssertionError(f"{word} is not strict JSON")


@pytest.mark.parametrize("target", [None, "2.7"])
def test_special_floats_are_strings_everywhere(target):
    def function(module, x, limit):
        return (
            x.clamp(-math.inf, limit).nan_to_num(math.nan),
            torch._foreach_add([x], [math.inf]),
            -math.inf,
        )

    program = export(function, torch.ones(2), math.inf)
    custom = {"bounds": [-math.inf, math.inf], "missing": math.nan}
    for holder in (program.graph_module, *program.graph.nodes):
        holder.meta.update(custom=custom, quantization_tag=math.inf)
    data = saved(program, target=target)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    documents = [json.loads(text, parse_constant=refuse_constant) for text in texts]
    module = next(d for d in documents if "graph_module" in d)["graph_module"]
    for holder in (module, *module["graph"]["nodes"]):
        written = json.loads(holder["metadata"]["custom"], parse_constant=refuse_constant)
        assert written == {"bounds": ["-Infinity", "Infinity"], "missing": "NaN"}
    loaded = pt2kit.load(io.BytesIO(data))
    assert all(
        repr(h.meta["custom"]) == repr(custom) for h in (loaded.graph_module, *loaded.graph.nodes)
    )
    want = repr(program.module()(torch.ones(2), math.inf))
    assert repr(loaded.module()(torch.ones(2), math.inf)) == want
    assert repr(stock_load(data).module()(torch.ones(2), math.inf)) == want


def lower_bound(program):
    size = next(iter(program.graph.nodes)).meta["val"].shape[0].node
    listed = getattr(size.shape_env, "size_like", ())
    return size.shape_env.var_to_range[size.expr].lower, size.expr in listed


def skip_if_specialised(program):
    """torch 2.9 takes ``x[:2]`` to have two rows, even of an oblivious size."""
    (result,) = program.graph.output_node().args[0]
    if isinstance(result.meta["val"].shape[0], int):
        pytest.skip("this torch does not trace a slice obliviously")


@pytest.mark.parametrize("dim", [Dim.DYNAMIC, Dim("rows"), Dim("rows", min=1, max=9)], ids=str)
@pytest.mark.parametrize("function", [lambda m, x: x[:2].flatten(), lambda m, x: x + 1])
def test_an_oblivious_size_keeps_its_lower_bound(dim, function):
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = export(function, torch.ones(5, 3), dynamic=[{0: dim}])
        loaded = round_trip(round_trip(program))
        assert lower_bound(loaded) == lower_bound(program)
        skip_if_specialised(program)
        x = torch.ones(1, 3)
        assert torch.equal(loaded.run_decompositions().module()(x), function(None, x))


def test_a_file_of_stock_torch_shows_that_a_size_is_oblivious():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = export(lambda m, x: x[:2] + 1, torch.ones(5, 3), dynamic=[{0: Dim.DYNAMIC}])
    skip_if_specialised(program)
    loaded = pt2kit.load(io.BytesIO(stock_saved(program)))
    assert lower_bound(loaded) == lower_bound(program) and lower_bound(loaded)[0] == 0
    usual = export(lambda m, x: x + 1, torch.ones(5, 3), dynamic=[{0: Dim("rows")}])
    assert lower_bound(round_trip(usual)) == lower_bound(usual) == (2, False)
