"""Editing a checked program. The edits go to a copy, which comes back as a new `Checked`."""

from __future__ import annotations

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Final, NamedTuple

from msgspec.structs import replace

from pt2kit.checks.context import Context
from pt2kit.checks.program import Checked
from pt2kit.schema.arguments import (
    ATEN,
    Names,
    argument,
    label_of_node,
    names_in,
    names_made,
    names_taken,
    parts_of,
    subgraphs_of,
    value_name,
    value_names,
    value_tables,
    variant,
    with_leaves,
)
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import (
    Argument,
    Description,
    Graph,
    Hint,
    Name,
    NamedArgument,
    Node,
    Subgraph,
    SymBool,
    SymExpr,
    SymFloat,
    SymInt,
    TensorMeta,
)

_VARIANTS: Final = {
    TensorMeta: "as_tensor",
    SymInt: "as_sym_int",
    SymFloat: "as_sym_float",
    SymBool: "as_sym_bool",
}


class _Placed(NamedTuple):
    #: Nodes run in the order of their ranks. There is room for another just before any of them.
    rank: tuple[float, ...]
    node: Node


class GraphEditor:
    """Edits one graph of a program. Values go by their names, and nodes by their identity.

    Change a node only through these methods. The caller sees to it that a value is made before it
    is used, and that its description stays true.
    """

    def __init__(self, checked: Checked, subgraph: Graph | None = None) -> None:
        self.checked = checked
        #: The graph as it was, which is never changed.
        self.original = subgraph or checked.graph
        #: Its inputs, outputs and descriptions. For the nodes, see `nodes`.
        self.graph = replace(
            self.original,
            nodes=[],
            tensor_values=dict(self.original.tensor_values),
            sym_int_values=dict(self.original.sym_int_values),
            sym_float_values=dict(self.original.sym_float_values),
            sym_bool_values=dict(self.original.sym_bool_values),
        )
        self._tables = list(value_tables(self.graph).values())
        self._placed: dict[int, _Placed] = {}
        for position, node in enumerate(map(replace, self.original.nodes)):
            self._placed[id(node)] = _Placed((position, math.inf), node)
        self._clock = itertools.count()
        self._inner: dict[str, GraphEditor] = {}
        self._changed: dict[int, Node] = {}
        self._added: list[str] = []
        self._has_removed = False

    def nodes(self) -> list[Node]:
        """List the nodes in the order in which they run."""
        return [placed.node for placed in sorted(self._placed.values())]

    def in_order(self, nodes: list[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: self._placed[id(node)].rank)

    def producer(self, name: str) -> Node | None:
        """Find the node that makes a value. An input has none."""
        return self._producers.get(name)

    def users(self, name: str) -> list[Node]:
        """List the nodes that take a value, in order."""
        return [placed.node for placed in sorted(self._placed[key] for key in self._users[name])]

    def taken_by(self, node: Node) -> list[str]:
        """List the values that a node takes."""
        return self._taken[id(node)]

    def only_user(self, name: str) -> Node | None:
        """Find the one node that takes a value, if nothing else has a use for it."""
        keys = self._users[name]
        is_alone = len(keys) == 1 and name not in self._pinned
        return self._placed[next(iter(keys))].node if is_alone else None

    def is_used(self, name: str) -> bool:
        """Tell whether a node takes a value, the graph returns it, or a signature names it."""
        return bool(self._users[name]) or name in self._pinned

    def is_result(self, name: str) -> bool:
        """Tell whether the graph returns a value, or a signature names it."""
        return name in self._pinned

    def description(self, name: str) -> Description | None:
        """Find the dtype, sizes and strides of a tensor, or the expression of a number."""
        return next((table[name] for table in self._tables if name in table), None)

    def subgraphs(self, node: Node) -> list[GraphEditor]:
        """List the editors of the graphs that `node` runs. Those of one name share theirs."""
        editors = []
        for subgraph in subgraphs_of(node):
            if subgraph.name not in self._inner:
                self._inner[subgraph.name] = GraphEditor(self.checked, subgraph.graph)
            editors.append(self._inner[subgraph.name])
        return editors

    def with_subgraphs(self) -> Iterator[GraphEditor]:
        """Yield this editor, and then that of every graph inside its own."""
        yield self
        callers = (node for node in self.nodes() if not node.target.startswith(ATEN))
        for inner in dict.fromkeys(inner for node in callers for inner in self.subgraphs(node)):
            yield from inner.with_subgraphs()

    def new_value(self, stem: str, description: Description) -> Argument:
        """Name and describe a value, for the outputs of a node that is then inserted."""
        name = self._names.fresh(stem)
        key = _VARIANTS[type(description)]
        value_tables(self.graph)[key][name] = description
        self._added.append(name)
        return argument(key, Name(name) if key == "as_tensor" else {"as_name": name})

    def insert(self, node: Node, *, before: Node | None) -> None:
        """Add `node` just before another, or else at the end."""
        last = (len(self.original.nodes), math.inf)
        *stem, _ = last if before is None else self._placed[id(before)].rank
        self._placed[id(node)] = _Placed((*stem, next(self._clock), math.inf), node)
        self._producers.update(dict.fromkeys(names_made(node), node))
        self._note_inputs(node)

    def change(self, node: Node, inputs: list[NamedArgument], target: str | None = None) -> None:
        """Have `node` make the same values from other inputs, or with another operator."""
        self._forget_inputs(node)
        node.inputs = inputs
        node.target = target or node.target
        self._note_inputs(node)

    def replace_uses(self, old: str, new: str) -> None:
        """Have each node that takes `old` take `new`, but for the node that makes `new`.

        For what the graph returns, see `replace_result`.
        """

        def renamed(leaf: Argument) -> Argument:
            return _renamed(leaf, new) if value_name(leaf) == old else leaf

        for node in self.users(old):
            if node is not self.producer(new):
                inputs = [
                    replace(one, arg=with_leaves(one.arg, renamed))
                    if old in value_names([one.arg])
                    else one
                    for one in node.inputs
                ]
                self.change(node, inputs)

    def replace_result(self, old: str, new: str) -> None:
        """Have the graph return `new` where it returns `old`. Its stored signature stays."""

        def renamed(leaf: Argument) -> Argument:
            return _renamed(leaf, new) if value_name(leaf) == old else leaf

        if old in self._pinned:
            self.graph.outputs = [with_leaves(arg, renamed) for arg in self.graph.outputs]
            del self._pinned

    def keep_first_result(self, node: Node) -> None:
        """Drop a node's other results, once `change` has given it an operator that has one."""
        for name in names_made(node)[1:]:
            del self._producers[name]
            self.graph.tensor_values.pop(name, None)
        node.outputs = node.outputs[:1]

    def remove(self, node: Node) -> None:
        """Take out a node, none of whose results may be in use."""
        results = names_made(node)
        if any(map(self.is_used, results)):
            raise ValueError(f"{label_of_node(node)} is still in use")
        self._forget_inputs(node)
        for name in results:
            del self._producers[name]
            for table in self._tables:
                table.pop(name, None)
        del self._placed[id(node)]
        del self._taken[id(node)]
        self._has_removed = True

    def finished(self) -> Checked:
        """End the editing, and return the program. Its `usage` keeps what removed nodes needed."""
        checked = self.checked
        context = Context(checked.model, checked.limits, is_saving=checked.schemas is not None)
        context.usage = copy.deepcopy(checked.usage)
        context.sizes = dict(checked.sizes)
        program = checked.model.program
        module = replace(program.graph_module, graph=self._finished_graph(context))
        model = replace(checked.model, program=replace(program, graph_module=module))
        outputs = [replace(one, arg=self.graph.outputs[one.position]) for one in checked.outputs]
        return replace(
            checked, model=model, usage=context.usage, sizes=context.sizes, outputs=outputs
        )

    def _finished_graph(self, context: Context) -> Graph:
        graphs = {name: inner._finished_graph(context) for name, inner in self._inner.items()}

        def edited(leaf: Argument) -> Argument:
            name = leaf["as_graph"].name if "as_graph" in leaf else ""
            return {"as_graph": Subgraph(name, graphs[name])} if name in graphs else leaf

        nodes = self.nodes()
        for node in nodes:
            if graphs and not node.target.startswith(ATEN):
                node.inputs = [
                    replace(one, arg=with_leaves(one.arg, edited)) for one in node.inputs
                ]
        for node in self._changed.values():  # One that was removed may be in a new subgraph.
            place = label_of_node(node)
            context.usage.targets.setdefault(node.target, place)
            for named in node.inputs:
                _note_usage(context, named.arg, place)
        for name in self._added:
            if isinstance(description := self.description(name), TensorMeta):
                context.tensor_meta(description, name)
            elif description is not None:
                context.number(description, name)
        notes = self.graph.notes
        if notes is not None and (self._changed or self._has_removed):
            # These two must list every node of their kind, or else none.
            attributes = [] if self._has_removed else notes.attribute_names
            notes = replace(notes, order=None, attribute_names=attributes)
        return replace(self.graph, nodes=nodes, notes=notes)

    def _note_inputs(self, node: Node) -> None:
        self._changed[id(node)] = node
        self._taken[id(node)] = names_taken(node)
        for name in self._taken[id(node)]:
            self._users[name].add(id(node))

    def _forget_inputs(self, node: Node) -> None:
        for name in self.taken_by(node):
            self._users[name].discard(id(node))

    @cached_property
    def _users(self) -> defaultdict[str, set[int]]:
        users = defaultdict[str, set[int]](set)
        for key, names in self._taken.items():
            for name in names:
                users[name].add(key)
        return users

    @cached_property
    def _taken(self) -> dict[int, list[str]]:
        return {key: names_taken(placed.node) for key, placed in self._placed.items()}

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for _, node in self._placed.values() for name in names_made(node)}

    @cached_property
    def _pinned(self) -> set[str]:
        args = list(self.graph.outputs)
        if self.original is self.checked.graph:
            for entry in self.checked.model.program.graph_module.module_call_graph:
                if entry.signature is not None:
                    args += [*entry.signature.inputs, *entry.signature.outputs]
        return set(value_names(args))

    @cached_property
    def _names(self) -> Names:
        return Names(names_in(self.original) | {given.name for given in self.checked.inputs})


def dense_like(like: TensorMeta, sizes: Sequence[SymInt | int], dtype: str) -> TensorMeta:
    """Describe a new contiguous tensor on the device of another."""
    numbers = [SymInt(as_int=size) if isinstance(size, int) else size for size in sizes]
    strides = [SymInt(as_int=1)]
    for size in reversed(numbers[1:]):
        strides.insert(0, _product(size, strides[0]))
    return replace(
        like,
        dtype=DTYPE_BY_NAME[dtype].code,
        sizes=tuple(numbers),
        strides=tuple(strides[: len(numbers)]),
        storage_offset=SymInt(as_int=0),
        requires_grad=False,
    )


def _product(a: SymInt, b: SymInt) -> SymInt:
    if 1 in (a.as_int, b.as_int):
        return b if a.as_int == 1 else a
    traced = None if a.traced is None or b.traced is None else a.traced * b.traced
    if a.as_expr is None and b.as_expr is None:
        return SymInt(as_int=traced)
    left, right = (n.as_expr.expr_str if n.as_expr else f"Integer({n.as_int})" for n in (a, b))
    hint = None if traced is None else Hint(as_int=traced)
    return SymInt(as_expr=SymExpr(f"Mul({left}, {right})", hint))


def _renamed(leaf: Argument, name: str) -> Argument:
    key, value = variant(leaf)
    if key == "as_optional_tensor":
        return argument(key, _renamed(value, name))
    return argument(key, {"as_name": name} if type(value) is dict else replace(value, name=name))


def _note_usage(context: Context, arg: Argument, place: str) -> None:
    key, value = variant(arg)
    context.usage.variants.setdefault(key, place)
    if key in ("as_tensor", "as_none", "as_int", "as_float", "as_string"):
        return
    if key == "as_scalar_type":
        context.dtype(value, place)
    elif key == "as_device":
        context.device(value, place)
    for part in parts_of(arg):
        _note_usage(context, part, place)
