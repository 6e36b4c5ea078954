"""`pt2kit.diff`: one change is one difference, in its place."""

import io
import math

import pytest
import torch
from cli.shell import command, written
from support import export, mlp, saved, stock_saved
from torch.export import Dim

import pt2kit
from pt2kit.tools.diff import difference

X = torch.ones(4)


def differences(a, b, **options):
    files = (io.BytesIO(side if isinstance(side, bytes) else saved(side)) for side in (a, b))
    return pt2kit.diff(*files, **options)


def rows(a, b):
    return [(found.kind, found.place, found.before, found.after) for found in differences(a, b)]


def holding(tensor):
    return export(lambda m, x: (x + 1, m.w), X.clone(), buffers={"w": tensor})


def test_writers_formats_names_and_traces_do_not_count():
    program = mlp()
    before = stock_saved(program)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        node.name, node.meta["stack_trace"] = "other", "elsewhere"
    for options in ({}, {"target": "2.6"}, {"target": "2.8"}, {"strip": True}):
        assert differences(before, saved(program, **options)) == []


def test_one_weight_element():
    changed = mlp()
    changed.state_dict["2.weight"].data[1, 5] += 0.25
    (found,) = differences(mlp(), changed)
    assert (found.kind, found.place, found.model) == ("weight", "2.weight", "model")
    assert (found.deviation.changed, found.deviation.index) == (1, (1, 5))
    assert found.deviation.largest == pytest.approx(0.25)
    assert differences(mlp(), changed, weights=False) == []


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        "float64",
        "int8",
        "int64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
    ],
)
def test_the_size_of_a_change_in_a_strided_weight_of_several_blocks(dtype, monkeypatch):
    monkeypatch.setattr(difference, "_BLOCK", 64)
    old, new = torch.ones(20, 15), torch.ones(15, 20).t()
    new[2, 3], new[11, 7], new[19, 14] = 2, -6, 3
    (found,) = differences(*(holding(w.to(getattr(torch, dtype))) for w in (old, new)))
    size = found.deviation
    assert (size.changed, size.elements, size.largest, size.index) == (3, 300, 7, (11, 7))


def test_nan_is_itself_and_zero_has_a_sign():
    def changes(old, new):
        found = differences(holding(torch.tensor([old])), holding(torch.tensor([new])))
        return [difference.deviation.largest for difference in found]

    assert changes(math.nan, math.nan) == []
    assert changes(1.0, math.nan) == [math.inf]
    assert changes(0.0, -0.0) == [0]


def test_a_weights_shape_dtype_and_sharing():
    assert rows(holding(X), holding(X[:2])) == [
        ("weight", "w", "buffer float32[4]", "buffer float32[2]")
    ]
    (found,) = differences(holding(X / 3), holding((X / 3).half()))
    assert found.after == "buffer float16[4]" and 0 < found.deviation.largest < 1e-3
    apart, shared = (
        export(lambda m, x: x + m.a + m.b, X, buffers={"a": X, "b": b}) for b in (X.clone(), X[:])
    )
    assert rows(apart, shared) == [("weight", "b, memory", None, "shared with a")]


def test_one_node_argument_in_a_repetitive_graph():
    def chain(odd):
        def forward(module, x):
            for layer in range(30):
                x = torch.nn.functional.leaky_relu(x.sin(), 0.3 if layer == odd else 0.2)
            return x

        return export(forward, X)

    place = "node leaky_relu_17 (aten.leaky_relu.default), argument negative_slope"
    assert rows(chain(None), chain(17)) == [("graph", place, "0.2", "0.3")]


def test_added_removed_swapped_and_rewired_nodes():
    plain, longer = (
        export(f, X) for f in (lambda m, x: x.sin().exp(), lambda m, x: x.sin().abs().exp())
    )
    assert rows(plain, longer) == [("graph", "node abs_1", None, "aten.abs.default(self=sin)")]
    assert rows(longer, plain) == [("graph", "node abs_1", "aten.abs.default(self=sin)", None)]
    assert [row[1] for row in rows(plain, export(lambda m, x: x.cos().exp(), X))] == ["node sin"]
    first, second = (
        export(lambda m, x, order=order: torch.sub(*[x.sin(), x.cos()][::order]), X)
        for order in (1, -1)
    )
    assert [row[2:] for row in rows(first, second)] == [("sin", "cos"), ("cos", "sin")]


def test_a_change_inside_a_branch():
    first, second = (
        export(lambda m, x, f=f: torch.cond(x.sum() > 0, lambda x: x + 1, f, (x,)), X)
        for f in (lambda x: x * 2, lambda x: x * 3)
    )
    ((_, place, *sides),) = rows(first, second)
    assert "false_graph_0, node mul" in place and sides == ["2", "3"]


def test_one_range_and_the_signature():
    def sized(dim, x=X):
        return export(lambda m, x: x + 1, x, dynamic=[[dim]])

    first = sized(Dim("a", min=3, max=8))
    assert rows(first, sized(Dim("b", min=3, max=9))) == [
        ("range", "args_0.size(0)", "3 to 8", "3 to 9")
    ]
    assert rows(first, sized(Dim("a", min=3, max=8), X.double())) == [
        ("signature", "input args_0", "float32[a]", "float64[a]")
    ]


def test_extra_files():
    same = {"same": "1"}
    old = saved(mlp(), extra_files={**same, "notes": "a\nb\n", "gone": b"\xff", "kind": "7"})
    new = saved(mlp(), extra_files={**same, "notes": "a\nc\n", "new": "", "kind": 7})
    assert sorted(row[1:] for row in rows(old, new)) == [
        ("gone", "1 bytes", None),
        ("kind, type", "text", "json"),
        ("new", None, "0 bytes"),
        ("notes, line 2", r"'b\n'", r"'c\n'"),
    ]


def test_several_programs():
    old, new = {"a": mlp(), "b": mlp(), "c": mlp()}, {"a": mlp(), "b": mlp(1), "d": mlp()}
    found = differences(old, new)
    assert {(d.kind, d.model) for d in found} == {("weight", "b"), *(("program", n) for n in "cd")}
    assert differences(old, new, model="a") == differences(old, mlp(), model="b") == []
    with pytest.raises(pt2kit.Pt2Error, match="no program 'z'"):
        differences(old, new, model="z")


def test_the_command_prints_them_and_exits_with_1(tmp_path):
    changed = mlp()
    changed.state_dict["0.bias"].data[6] = math.inf
    a, b = written(tmp_path / "a.pt2", mlp()), written(tmp_path / "b.pt2", changed)
    assert command("diff", a, "-", stdin=a.read_bytes()).out == "no differences\n"
    assert "0.bias: 1 of 8 elements changed, by at most inf at [6]" in (
        command("diff", a, b, status=1).out
    )
    report = command("diff", a, b, "--json", status=1).json
    assert not report["same"] and report["differences"][0]["deviation"]["largest"] == "Infinity"
