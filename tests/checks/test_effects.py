"""What `checks.effects` says of a node is what torch does when it runs."""

import io

import pytest
import torch
from support import export, saved

from pt2kit.archive.reader import Reader
from pt2kit.checks.effects import Flow, is_in_place
from pt2kit.plans.unused_nodes import without_unused_nodes
from pt2kit.schema.arguments import aten_name, graphs_in, value_names
from pt2kit.versions.aten import aliasing_of, is_seeded

ATEN = torch.ops.aten
F = torch.nn.functional
X = torch.full((1, 2, 2), 0.5)


def checked(function):
    with Reader(io.BytesIO(saved(export(lambda m, x: function(x), X.clone())))) as reader:
        return reader.program("model")


def effects_in(program):
    return [Flow({}).effects(node, program.graph) for node in program.graph.nodes]


def test_every_operator_that_the_running_torch_tags_as_random_is_known_to_be():
    tagged = set()
    known = set()
    for schema in torch._C._jit_get_all_schemas():
        target = f"torch.ops.aten.{schema.name[6:]}.{schema.overload_name or 'default'}"
        if schema.name.startswith("aten::") and aliasing_of(target) is not None:
            _, _, tags = torch._C._get_operation_overload(schema.name, schema.overload_name)
            if torch.Tag.nondeterministic_seeded in tags:
                tagged.add(target)
            if is_seeded(target):
                known.add(target)
    assert len(tagged) > 100 and tagged <= known
    assert len(known - tagged) < 10  # Another release may tag a few more.


def without_gradients(x):
    with torch.no_grad():
        return x + torch.rand(2)


DRAWS = {
    "rand_like": torch.rand_like,
    "in place": lambda x: x.clone().bernoulli_(),
    "dropout": F.dropout,
    "dropout in evaluation": lambda x: F.dropout(x, training=False),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "attention with dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "a subgraph": without_gradients,
    "sin": torch.sin,
}


@pytest.mark.parametrize("function", DRAWS.values(), ids=DRAWS)
def test_a_node_is_random_if_it_moves_the_generator(function):
    before = torch.get_rng_state()
    function(X)
    has_drawn = not torch.get_rng_state().equal(before)
    assert any(effects.is_random for effects in effects_in(checked(function))) == has_drawn


def test_a_node_reads_writes_and_aliases_its_own_arguments():
    view, write = effects_in(checked(lambda x: x.view(4).add_(1)))
    assert value_names(view.reads) == value_names(view.returns) == ["args_0"] and view.is_pure
    assert value_names(write.writes) == ["view"] and not write.is_pure


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ("aten.add_.Tensor", True),
        ("aten.add.out", True),
        ("aten.__iand__.Tensor", True),
        ("aten.__and__.Tensor", False),
        ("aten.view.default", False),
        ("custom.scale_.default", True),
        ("custom.scale.default", False),
    ],
)
def test_an_operator_is_in_place_if_it_returns_what_it_writes(operator, expected):
    assert is_in_place(f"torch.ops.{operator}") == expected


def test_only_nodes_without_effects_are_dropped():
    def function(x):
        x.sin().softmax(0).max(0)
        F.dropout(x.tan(), training=False)
        with torch.no_grad():
            x.exp()
            kept = x.cos()
        torch.rand(2)
        ATEN._assert_async.msg(x.sum() > 0, "negative")
        x.index_select(0, torch.arange(1))
        x.view(4).mul_(2)
        return kept

    program = checked(function)
    graphs = graphs_in(without_unused_nodes(program).graph)
    names = {aten_name(node.target) for graph in graphs for node in graph.nodes} - {""}
    assert names == set("cos rand sum gt _assert_async arange index_select view mul_".split())  # noqa: SIM905


def test_a_program_that_needs_every_node_is_not_copied():
    program = checked(lambda x: x.sin().to(torch.float64))
    assert without_unused_nodes(program) is program
