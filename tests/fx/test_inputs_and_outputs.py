"""Constant inputs, containers, stand-in types and sample inputs."""

import collections
import dataclasses
import io
import json
import textwrap

import pytest
import torch
from support import (
    assert_round_trips,
    export,
    members,
    rezipped,
    round_trip,
    run_python,
    saved,
    stock_load,
    stock_saved,
)
from torch.utils import _pytree as pytree

import pt2kit

Point = collections.namedtuple("Point", "x y")
pytree._register_namedtuple(Point, serialized_type_name="tests.Point")


def test_export_for_training_gives_a_graph_that_trains_after_loading():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.ReLU(True))
    x = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    program = pt2kit.export_for_training(net, (x,))
    assert program.dialect == "TRAINING"
    assert torch.ops.aten.relu_.default in [node.target for node in program.graph.nodes]
    # Only strict export records where in Python each call was made from.
    assert not any("source_fn_stack" in node.meta for node in program.graph.nodes)
    module = round_trip(program).module()
    for model in (net, module):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(module.state_dict(), net.state_dict())


class TakesNone(torch.nn.Module):
    def forward(self, first, arg0, second):
        return arg0 + 1


@pytest.mark.parametrize("form", ["constant_input", "user_input"])
def test_none_inputs_get_valid_unique_names(form):
    args = (None, torch.ones(2), None)
    files = members(saved(torch.export.export(TakesNone(), args)))
    document = json.loads(files["models/model.json"])
    specs = document["graph_module"]["signature"]["input_specs"]
    assert ["constant_input" in spec for spec in specs] == [True, False, True]
    if form == "user_input":
        specs[0] = specs[2] = {"user_input": {"arg": {"as_none": True}}}
    del files["pt2kit/manifest.json"]
    loaded = pt2kit.load(rezipped({**files, "models/model.json": json.dumps(document)}))
    names = [node.name for node in loaded.graph.find_nodes(op="placeholder")]
    assert len(set(names)) == 3
    assert all(name.isidentifier() for name in names)
    assert names == [spec.arg.name for spec in loaded.graph_signature.input_specs]
    unflattened = torch.export.unflatten(loaded)
    unflattened._run_with_interpreter = False
    for module in (loaded.module(), unflattened):
        assert module(*args).tolist() == [2, 2]


def test_namedtuple_fields_are_in_the_side_table_and_the_adapter_uses_them():
    program = export(lambda m, p: p.x - p.y, Point(torch.ones(2), torch.zeros(2)))
    loaded = assert_round_trips(program, stock_reads=True)
    assert loaded.graph_module.meta["treespec_namedtuple_fields"] == {"tests.Point": ["x", "y"]}
    module = torch.export.unflatten(loaded, pt2kit.NamedTupleAdapter())
    grown = collections.namedtuple("Grown", "y extra x")
    assert module(grown(torch.ones(2), [torch.ones(9), 3], torch.full((2,), 5.0))).tolist() == [
        4,
        4,
    ]
    with pytest.raises(pt2kit.Pt2Error, match="needs the field 'y'"):
        module(collections.namedtuple("Shrunk", "x z")(torch.ones(2), torch.ones(2)))


def test_a_registered_namedtuple_that_has_gained_a_field_still_runs():
    program = export(lambda m, p: p.x - p.y, Point(torch.ones(2), torch.zeros(2)))
    files = members(saved(program))
    del files["pt2kit/manifest.json"]
    files["models/model.json"] = files["models/model.json"].replace(b"tests.Point", b"tests.Grown")
    grown = collections.namedtuple("Grown", "z x y")
    pytree._register_namedtuple(grown, serialized_type_name="tests.Grown")
    module = torch.export.unflatten(pt2kit.load(rezipped(files)), pt2kit.NamedTupleAdapter())
    assert module(grown(torch.zeros(2), torch.full((2,), 5.0), torch.ones(2))).tolist() == [4, 4]


def test_sample_inputs_keep_their_python_attributes():
    x = torch.ones(2)
    x.label, x.marks, x.callback = "left", {1, 2}, lambda: None
    (sample,), _ = assert_round_trips(
        export(lambda m, x: x + 1, x), stock_reads=True
    ).example_inputs
    assert (sample.label, sample.marks, hasattr(sample, "callback")) == ("left", {1, 2}, False)


@pytest.mark.parametrize(
    "cut", [lambda t: t[500:502], lambda t: t[:, 3], lambda t: t[7, 1::2], lambda t: t[9:9]]
)
def test_a_slice_does_not_drag_its_whole_tensor_into_the_file(cut):
    part = cut(torch.randn(1000, 500))
    program = export(lambda m, x: x * 2, part)
    assert len(saved(program)) < 30_000
    assert torch.equal(assert_round_trips(program, stock_reads=True).example_inputs[0][0], part)


class Pair:
    def __init__(self, left, right, tags=("a", 1)):
        self.right, self.left, self.tags = right, left, tags


pytree.register_pytree_node(
    Pair,
    lambda pair: ([pair.left, pair.right], pair.tags),
    lambda items, tags: Pair(*items, tags),
    serialized_type_name="tests.Pair",
    flatten_with_keys_fn=lambda pair: (
        [(pytree.GetAttrKey(name), getattr(pair, name)) for name in ("left", "right")],
        pair.tags,
    ),
)
torch.fx._pytree.register_pytree_flatten_spec(Pair, lambda pair, _: [pair.left, pair.right])


def test_a_custom_container_keeps_its_context_and_order():
    program = export(lambda m, p: p.left - p.right, Pair(torch.ones(2), torch.zeros(2)))
    (sample,), _ = assert_round_trips(program).example_inputs
    assert (sample.left.sum(), sample.right.sum(), sample.tags) == (2, 0, ("a", 1))


def test_a_tuple_in_an_outputs_context_is_exact_and_readable_by_stock():
    data = saved(export(lambda m, x: Pair(x, x + 1), torch.ones(2)))
    assert pt2kit.load(io.BytesIO(data)).module()(torch.ones(2)).tags == ("a", 1)
    assert torch.export.load(io.BytesIO(data)).module()(torch.ones(2)).right.sum() == 4


class TakesModule(torch.nn.Module):
    def forward(self, x, layer):
        return layer(x)


def test_a_module_can_be_an_input():
    layer, other = (
        torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).eval() for _ in "ab"
    )
    x = torch.ones(4, 2)
    program = torch.export.export(TakesModule(), (x, layer))
    for data in (saved(program), stock_saved(program), saved(round_trip(program))):
        loaded = pt2kit.load(io.BytesIO(data))
        torch.testing.assert_close(loaded.example_inputs[0][1].state_dict(), layer.state_dict())
        direct = pt2kit.load_module(io.BytesIO(data))
        for module in (loaded.module(), direct, stock_load(data).module()):
            assert torch.equal(module(x, other), other(x))
    torch.testing.assert_close(loaded.run_decompositions().module()(x, other), other(x))
    with pytest.raises(pt2kit.Pt2Error, match="layer must be a .*Sequential"):
        direct(x, other[0])


@dataclasses.dataclass
class Request:
    values: torch.Tensor
    mask: torch.Tensor | None = None


torch.export.register_dataclass(Request, serialized_type_name="tests.Request")
Unregistered = collections.namedtuple("Unregistered", "low high")

SERVE = """
    import collections, sys, types, torch, pt2kit
    path = sys.argv[1]
    program = pt2kit.load(path)
    request, point = program.example_inputs[0]
    assert (request.values.tolist(), request.mask, point._fields) == ([1, 1], None, ("x", "y"))
    pt2kit.save(program, path + "2")
    own = collections.namedtuple("Own", "x y")(torch.ones(2), torch.ones(2))
    for module in (program.module(), pt2kit.load_module(path), pt2kit.load(path + "2").module()):
        out, pair, echo = module(type(request)(values=torch.zeros(2)), own)
        assert out.logits is out["logits"] is out[0] and list(out) == ["logits"]
        print(out.logits.tolist(), pair.high.tolist(), echo.values.tolist(), echo.mask)
    plain = types.SimpleNamespace(values=torch.zeros(2))
    assert pt2kit.load_module(path)(plain, own)[0].logits.tolist() == [1, 1]
    assert not {"transformers", "support"} & set(sys.modules)
"""


def test_a_machine_without_the_classes_uses_stand_ins(tmp_path):
    output = pytest.importorskip("transformers.modeling_outputs").CausalLMOutput

    def function(module, request, point):
        total = request.values + point.x
        return output(logits=total), Unregistered(total - 1, total + point.y), Request(total)

    program = export(function, Request(torch.ones(2)), Point(torch.ones(2), torch.zeros(2)))
    assert type(round_trip(program).module()(*program.example_inputs[0])[0]) is output
    (tmp_path / "m.pt2").write_bytes(saved(program))
    lines = run_python(textwrap.dedent(SERVE), tmp_path / "m.pt2").splitlines()
    assert lines == ["[1.0, 1.0] [2.0, 2.0] [1.0, 1.0] None"] * 3
