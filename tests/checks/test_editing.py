"""The editor of checked graphs, against a plain list of steps that is edited alongside."""

import io
import random

import msgspec
import pytest
import torch
from support import export, saved

from pt2kit.archive.reader import Reader
from pt2kit.checks import check_model
from pt2kit.checks.editing import GraphEditor
from pt2kit.limits import TRUST_ALL
from pt2kit.schema.arguments import (
    ATEN,
    graphs_in,
    names_made,
    names_taken,
    value_name,
    value_names,
)
from pt2kit.schema.program import POSITIONAL, Name, NamedArgument, Node, SymExpr, SymInt


def tangle(m, x, i):
    a = x.sin()
    a.tan()
    low, high = torch.aminmax(torch.stack([a, x, a]), dim=0)
    with torch.no_grad():
        b = (low * a).exp() + high
    c = torch.cond(x.sum() > 0, lambda t: t.cos() * t, lambda t: t - 1, (b,))
    return c.view(x.shape[0], -1)[:, i] + a[0], a


@pytest.fixture(scope="module")
def program():
    dynamic = [{0: torch.export.Dim("rows")}, None]
    data = saved(export(tangle, torch.ones(3, 2), torch.tensor([0, 1]), dynamic=dynamic))
    with Reader(io.BytesIO(data)) as reader:
        return reader.program("model")


class Step(msgspec.Struct, eq=False):
    node: Node
    takes: list[str]
    makes: list[str]


class Mirror:
    """Makes random edits, to an editor and to its own list."""

    def __init__(self, editor, chance):
        self.editor = editor
        self.chance = chance
        self.steps = [Step(node, names_taken(node), names_made(node)) for node in editor.nodes()]
        self.inputs = value_names(editor.graph.inputs)
        self.returned = value_names(editor.graph.outputs)

    def tensors_before(self, position):
        names = self.inputs + [name for step in self.steps[:position] for name in step.makes]
        return [name for name in names if name in self.editor.graph.tensor_values]

    def insert(self):
        position = self.chance.randint(0, len(self.steps))
        source = self.chance.choice(self.tensors_before(position))
        result = self.editor.new_value("sin", self.editor.description(source))
        inputs = [NamedArgument("self", {"as_tensor": Name(source)}, POSITIONAL)]
        node = Node(f"{ATEN}clone.default", inputs, [result], {}, name=value_name(result))
        following = self.steps[position].node if position < len(self.steps) else None
        self.editor.insert(node, before=following)
        self.steps.insert(position, Step(node, [source], [node.name]))

    def replace_uses(self):
        names = self.tensors_before(len(self.steps))
        position = self.chance.randrange(len(names))
        old = names[position]
        new = self.chance.choice(names[: position + 1])
        self.editor.replace_uses(old, new)
        for step in self.steps:
            step.takes = [new if name == old else name for name in step.takes]

    def remove(self):
        step = self.chance.choice(self.steps)
        used = {name for other in self.steps for name in other.takes}.union(self.returned)
        if used.isdisjoint(step.makes):
            self.editor.remove(step.node)
            self.steps.remove(step)
        else:
            with pytest.raises(ValueError, match="still in use"):
                self.editor.remove(step.node)

    def assert_alike(self):
        assert list(map(id, self.editor.nodes())) == [id(step.node) for step in self.steps]
        producers = {name: step.node for step in self.steps for name in step.makes}
        for name in (*self.inputs, *producers):
            users = [id(step.node) for step in self.steps if name in step.takes]
            assert list(map(id, self.editor.users(name))) == users
            assert self.editor.is_used(name) == bool(users or name in self.returned)
            assert self.editor.producer(name) is producers.get(name)


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_give_the_expected_program_and_it_passes_the_checks(program, seed):
    before = msgspec.json.encode(program.model.program)
    chance = random.Random(seed)
    root = GraphEditor(program)
    mirrors = [Mirror(editor, chance) for editor in root.with_subgraphs()]
    assert len(mirrors) == 4
    for _ in range(60):
        mirror = chance.choice(mirrors)
        chance.choice([mirror.insert, mirror.replace_uses, mirror.remove])()
        mirror.assert_alike()
    edited = root.finished()
    again = check_model(edited.model, program.limits, TRUST_ALL)
    assert again.usage.targets.keys() <= edited.usage.targets.keys()
    assert again.usage.variants.keys() <= edited.usage.variants.keys()
    expected = [[(step.takes, step.makes) for step in mirror.steps] for mirror in mirrors]
    for graph in graphs_in(edited.graph):
        assert [(names_taken(node), names_made(node)) for node in graph.nodes] in expected
    assert msgspec.json.encode(program.model.program) == before
    assert f"{ATEN}clone.default" not in program.usage.targets


def test_a_node_can_be_put_between_a_value_and_its_users(program):
    editor = GraphEditor(program)
    users = editor.users("sin")
    result = editor.new_value("copy", editor.description("sin"))
    inputs = [NamedArgument("self", {"as_tensor": Name("sin")}, POSITIONAL)]
    editor.insert(node := Node(f"{ATEN}clone.default", inputs, [result], {}), before=users[0])
    editor.replace_uses("sin", "copy")
    assert editor.users("sin") == [node] and editor.users("copy") == users
    assert "sin" in value_names(editor.finished().graph.outputs)


def test_the_size_of_a_new_value_is_parsed(program):
    editor = GraphEditor(program)
    size = SymInt(SymExpr("Add(Integer(5), Symbol('s9', integer=True))"))
    assert editor.description(value_name(editor.new_value("size", size))) == size
    assert editor.finished().size_of(size).op == "Add"
    assert size.as_expr.expr_str not in program.sizes
