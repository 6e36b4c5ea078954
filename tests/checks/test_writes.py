"""Writes that reach a weight through what no schema calls a view."""

import io

import pytest
import torch
from support import export, saved, stock_saved
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit

ATEN, F, X = torch.ops.aten, torch.nn.functional, torch.ones(4)
LIBRARY = torch.library.Library("pt2kit_writes", "FRAGMENT")
for name, function in {
    "same": lambda x, other: x,
    "half": lambda x, other: x[2:],
    "product": lambda x, other: x * other,
}.items():
    LIBRARY.define(f"{name}(Tensor x, Tensor other) -> Tensor")
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
OURS = torch.ops.pt2kit_writes


def in_a_region(a, b):
    with torch.autocast("cpu", enabled=False):
        return a.view(4)


#: From two buffers to a tensor that is then written to.
ALIASES = {
    "dropout": lambda a, b: F.dropout(a, training=False),
    "alpha dropout": lambda a, b: F.alpha_dropout(a),
    "to": lambda a, b: a.to(b),
    "contiguous": lambda a, b: a.contiguous(),
    "einsum": lambda a, b: torch.einsum("i->i", a),
    "atleast_2d": lambda a, b: torch.atleast_2d(a),
    "broadcast_tensors": lambda a, b: torch.broadcast_tensors(a, b + 1)[0],
    "meshgrid": lambda a, b: torch.meshgrid(a, indexing="ij")[0],
    "unsafe_chunk": lambda a, b: a.unsafe_chunk(2)[0],
    "sum_to_size": lambda a, b: a.sum_to_size(4),
    "_cast_Float": lambda a, b: ATEN._cast_Float(a),
    "flatten_dense_tensors": lambda a, b: ATEN.flatten_dense_tensors([a]),
    "unflatten_dense_tensors": lambda a, b: ATEN.unflatten_dense_tensors(a, [b + 1])[0],
    "a region": in_a_region,
    "a custom operator": lambda a, b: OURS.same(a, b),
    "a custom slice": lambda a, b: OURS.half(a, b),
}
COPIES = {
    "einsum of two": lambda a, b: torch.einsum("i,i->i", a, b),
    "a cast of integers": lambda a, b: b.to(torch.float32),
    "native dropout": lambda a, b: torch.native_dropout(a, 0.5, True)[0],
    "a custom operator's weight": lambda a, b: OURS.product(X + 1, a),
}


def writing_to(function):
    buffers = {"a": torch.ones(4), "b": torch.ones(4)}
    if function is COPIES["a cast of integers"]:
        buffers["b"] = buffers["b"].to(torch.int8)
    return export(lambda m, x: function(m.a, m.b).add_(x.sum()) * 1, X, buffers=buffers)


def state_names(data):
    return {name for one in pt2kit.open(io.BytesIO(data)).state for name in one.names}


@pytest.mark.parametrize("function", ALIASES.values(), ids=ALIASES)
def test_a_write_through_an_undeclared_view_stays_in_its_session(function):
    program = writing_to(function)
    assert state_names(saved(program)) == {"a"}
    for data in (saved(program), stock_saved(program)):
        session = pt2kit.load_modules(io.BytesIO(data))
        other = session.new_session()
        session["model"](X)
        assert session["model"].a.max() > 1
        assert other["model"].a.equal(X) and other["model"].b is session["model"].b


@pytest.mark.parametrize("function", COPIES.values(), ids=COPIES)
def test_a_write_to_a_copy_makes_no_state(function):
    assert not state_names(saved(writing_to(function)))


def test_an_operator_that_another_one_calls_may_write():
    program = export(lambda m, x: x + m.a + m.b, X, buffers={"a": X / 2, "b": X / 2})
    graph, (a, b, _) = program.graph, program.graph.find_nodes(op="placeholder")
    for operator, weight in ((ATEN.relu_.default, a), (ATEN.relu.default, b)):
        with graph.inserting_before(graph.output_node()):
            call = torch.ops.higher_order.run_and_save_rng_state, (operator, weight)
            graph.call_function(*call).meta["val"] = weight.meta["val"], weight.meta["val"]
    assert state_names(saved(program)) == {"a"}


@pytest.mark.usefixtures("torchbind_library")
def test_a_method_may_write_to_a_buffer_that_it_is_given():
    scaler = torch.classes.pt2kit_test.Scaler(X.clone(), 2)
    program = export(
        lambda m, x: m.scaler.apply(m.a) + m.scaler.apply(m.w) + m.b,
        X,
        scaler=scaler,
        w=torch.nn.Parameter(X.clone()),
        buffers={"a": X.clone(), "b": X.clone()},
    )
    assert state_names(saved(program)) == {"scaler", "a"}
