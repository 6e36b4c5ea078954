"""A graph as a flat list of steps, free of what differs between writers and releases."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, TypeAlias

import msgspec

from pt2kit.checks import Checked
from pt2kit.gc_pause import paused_gc
from pt2kit.schema.arguments import (
    ASSERT_SCALAR,
    HIGHER_ORDER,
    SYMBOLIC_VARIANTS,
    description_of,
    items_of,
    leaves_of,
    value_name,
    variant,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE, LAYOUTS, MEMORY_FORMATS, device_text
from pt2kit.schema.program import (
    KEYWORD,
    Argument,
    Description,
    Graph,
    Node,
)
from pt2kit.schema.tagged import from_tagged
from pt2kit.tools.listing.literals import value_text

#: torch's own messages name symbols and nodes, and say no more than the condition does.
_GENERATED_MESSAGE: Final = "Runtime assertion failed for expression "


class Ref(msgspec.Struct, eq=False):
    """A value of a graph."""

    id: str  #: By position, or for a weight by its path.
    name: str
    meta: Description | None = None
    weight: str | None = None


class Step(msgspec.Struct, eq=False):
    target: str
    name: str
    #: By name. A positional argument of an operator without a schema has none.
    args: list[tuple[str, Term]]
    results: list[Ref]
    node: Node

    def tokens(self) -> Iterator[Token]:
        return (token for _, term in self.args for token in term)


class Body(msgspec.Struct, eq=False):
    name: str
    inputs: list[Ref]
    steps: list[Step]
    outputs: list[Term]


Token: TypeAlias = "str | Ref | Body"
Term: TypeAlias = "list[Token]"


@paused_gc()
def listing(checked: Checked) -> Body:
    weights = {given.position: given.target for given in checked.inputs if given.target}
    return _Lister(checked, checked.graph).body("forward", weights)


def term_text(term: Term, spell: Callable[[Ref | Body], str]) -> str:
    return "".join([token if isinstance(token, str) else spell(token) for token in term])


def call_text(step: Step, spell: Callable[[Ref | Body], str]) -> str:
    args = (f"{name}{'=' if name else ''}{term_text(term, spell)}" for name, term in step.args)
    return f"{step.target}({', '.join(args)})"


def by_name(token: Ref | Body) -> str:
    return token.name


def subgraphs(step: Step) -> list[Body]:
    return [token for token in step.tokens() if isinstance(token, Body)]


class _Lister:
    def __init__(self, checked: Checked, graph: Graph) -> None:
        self.checked, self.graph = checked, graph
        self.refs: dict[str, Ref] = {}

    def body(self, name: str, weights: dict[int, str]) -> Body:
        inputs, count = [], 0
        for position, arg in enumerate(self.graph.inputs):
            if position in weights:
                ref = self.define(arg, f"@{json.dumps(weights[position])}")
                ref.weight = weights[position]
            else:
                ref, count = self.define(arg, f"%in{count}"), count + 1
            inputs.append(ref)
        steps = [self.step(node, index) for index, node in enumerate(self.graph.nodes)]
        return Body(name, inputs, steps, [self.term(arg) for arg in self.graph.outputs])

    def define(self, arg: Argument, id: str) -> Ref:
        name = value_name(arg)
        if name is None:
            return Ref(id, term_text(self.term(arg), by_name))  # A constant input.
        self.refs[name] = Ref(id, name, description_of(arg, self.graph))
        return self.refs[name]

    def step(self, node: Node, index: int) -> Step:
        is_higher_order = node.target.startswith(HIGHER_ORDER)
        has_schema = node.target.startswith(("torch.ops.", "#")) and not is_higher_order
        args = []
        for named in node.inputs:
            is_named = has_schema or named.kind == KEYWORD or (is_higher_order and not named.kind)
            args.append((named.name if is_named else "", self.term(named.arg)))
        if node.target == ASSERT_SCALAR:
            message = node.inputs[-1].arg.get("as_string", "") if node.inputs else ""
            args = args[:-1] if message.startswith(_GENERATED_MESSAGE) else args
        leaves = [leaf for output in node.outputs for leaf in leaves_of(output)]
        results = [
            self.define(leaf, f"%{index}.{position}" if position else f"%{index}")
            for position, leaf in enumerate(leaves)
            if value_name(leaf) is not None
        ]
        name = node.name or (results[0].name if results else f"node_{index}")
        return Step(node.target.removeprefix("torch.ops."), name, args, results, node)

    def term(self, arg: Argument) -> Term:
        if (name := value_name(arg)) is not None:
            return [self.refs.get(name) or f"@{json.dumps(name)}"]
        if (items := items_of(arg)) is not None:
            return _joined("[", map(self.term, items), "]")
        key, value = variant(arg)
        if key in SYMBOLIC_VARIANTS or key == "as_optional_tensor":
            return self.term(value)
        if key == "as_node":
            return self.term(value.value)
        if key == "as_graph":
            return [_Lister(self.checked, value.graph).body(value.name, {})]
        if key == "as_slice":
            return _joined("slice(", map(self.term, value), ")")
        if key == "as_string_to_argument":
            key, value = "as_dict", [({"as_string": k}, item) for k, item in value.items()]
        if key == "as_dict":
            return _joined("{", ([*self.term(k), ": ", *self.term(v)] for k, v in value), "}")
        return [self.literal(key, value)]

    def literal(self, key: str, value: Any) -> str:
        model = self.checked.model
        match key:
            case "as_none":
                return "None"
            case "as_float":
                return repr(float(value))
            case "as_complex":
                return repr(complex(float(value.real), float(value.imag)))
            case "as_scalar_type":
                return f"torch.{DTYPE_BY_CODE[value].name}"
            case "as_layout":
                return f"torch.{LAYOUTS[value]}"
            case "as_memory_format":
                return f"torch.{MEMORY_FORMATS[value]}"
            case "as_device":
                return json.dumps(device_text(value))
            case "as_operator":
                return value.removeprefix("torch.ops.")
            case "as_object":
                return value_text(model.objects[value.key], with_data=True)
            case "as_value":
                value = from_tagged(value, self.checked.limits, model.where)
        return value_text(value)


def _joined(opening: str, terms: Iterable[Term], closing: str) -> Term:
    tokens: Term = [opening]
    for position, term in enumerate(terms):
        tokens += [", ", *term] if position else term
    return [*tokens, closing]
