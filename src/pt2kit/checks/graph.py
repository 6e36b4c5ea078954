"""A graph is well formed: each value is defined once, before its uses, under a usable name."""

from __future__ import annotations

from typing import Any

from pt2kit.checks.allowed_operators import check_call, check_operator_argument, check_target
from pt2kit.checks.allowed_values import check_inline, check_inline_tagged, check_tagged
from pt2kit.checks.context import Context
from pt2kit.errors import quote
from pt2kit.schema.arguments import (
    ATEN,
    SYMBOLIC_VARIANTS,
    items_of,
    label_of_node,
    parts_of,
    result_items,
    result_of,
    value_name,
    value_tables,
    variant,
)
from pt2kit.schema.dtypes import LAYOUTS, MEMORY_FORMATS
from pt2kit.schema.json_io import plain_json
from pt2kit.schema.program import Argument, Graph, Node, Notes, Subgraph
from pt2kit.schema.values import Wrapper
from pt2kit.syntax.escaping import is_variable, safe_path

_LITERALS = frozenset({"as_none", "as_int", "as_float", "as_bool", "as_string", "as_value"})
_NEED_NO_CHECK = (_LITERALS - {"as_value"}) | frozenset(
    "as_ints as_floats as_bools as_strings as_complex as_int_lists as_float_lists".split()  # noqa: SIM905
)
_TORCH_CONSTANTS = frozenset({"as_scalar_type", "as_device", "as_layout", "as_memory_format"})


def check_graph(context: Context, graph: Graph, depth: int = 1) -> set[str]:
    """Return the names of the graph's values and nodes."""
    return _GraphCheck(context, graph, depth).run()


def is_literal(arg: Argument) -> bool:
    return variant(arg)[0] in _LITERALS


class _GraphCheck:
    def __init__(self, context: Context, graph: Graph, depth: int) -> None:
        self.context, self.graph, self.depth = context, graph, depth
        self.values: set[str] = set()
        self.nodes: set[str] = set()  # Those that are not values: tuples, lists and None.
        self.subgraphs: dict[str, Graph] = {}
        self.index: int | None = None
        self.harmless: set[str] = set()  # Variants that need no check and are in the usage.
        self.tables = value_tables(graph)

    @property
    def place(self) -> str:
        if self.index is None:
            return "the graph's inputs and outputs"
        return label_of_node(self.graph.nodes[self.index], self.index)

    def run(self) -> set[str]:
        context, graph = self.context, self.graph
        context.limits.enforce("nesting", self.depth, context.where("subgraphs"))
        for name, meta in graph.tensor_values.items():
            context.tensor_meta(meta, name)
        for key in SYMBOLIC_VARIANTS:
            for name, number in self.tables[key].items():
                context.number(number, f"value {quote(name)}")
        for arg in graph.inputs:
            kind, value = self.variant(arg)
            if kind == "as_tensor" and value.name in graph.tensor_values:
                self.claim(value.name, self.values)
            elif kind in _LITERALS:
                self.argument(arg, 1)
            elif parts_of(arg) or "as_named_constant" in arg or self.define(arg, 1) is None:
                context.fail(self.place, f"{quote(arg)} cannot be an input")
        self.check_nodes()
        for arg in graph.outputs:
            self.argument(arg, 1)
        if graph.is_single_tensor_return and len(graph.outputs) != 1:
            context.fail(self.place, "a single result is promised, but there is not one")
        if graph.notes is not None:
            self.check_notes(graph.notes)
        return self.values | self.nodes

    def check_nodes(self) -> None:
        context, values = self.context, self.values
        targets, described = context.usage.targets, self.graph.tensor_values
        picks = self.graph.notes.picks if self.graph.notes else {}
        customs, harmless = set(), self.harmless
        for index, node in enumerate(self.graph.nodes):
            self.index = index
            if node.target not in targets:
                check_target(context, node.target, self.place)
            for named in node.inputs:
                arg = named.arg
                if len(arg) == 1:
                    tensor = arg.get("as_tensor")
                    if tensor.name in values if tensor else not harmless.isdisjoint(arg):
                        continue
                self.argument(arg, 1)
            if not node.target.startswith(ATEN):
                check_call(context, node, self.place)
            outputs = node.outputs
            tensor = outputs[0].get("as_tensor") if len(outputs) == 1 else None
            if (
                tensor
                and tensor.name == node.name
                and node.name in described
                and len(outputs[0]) == 1
            ):
                self.claim(tensor.name, values)
            else:
                self.define_result(node)
            for pick in picks.get(node.name or "", ()) if picks else ():
                self.check_pick(node, pick.name, pick.path)
            if "custom" in node.metadata and node.metadata["custom"] not in customs:
                customs.add(node.metadata["custom"])
                plain_json(node.metadata["custom"] or "null", context.where(self.place))
        self.index = None

    def variant(self, union: Any) -> tuple[str, Any]:
        if len(union) != 1:
            self.context.fail(self.place, "an argument is not of exactly one known kind")
        return variant(union)

    def claim(self, name: str, names: set[str]) -> None:
        if name in self.values or name in self.nodes:
            self.context.fail(self.place, f"the name {quote(name)} is defined twice")
        if not is_variable(name):
            self.context.fail(self.place, f"{quote(name)} cannot name a value")
        names.add(name)

    def define_result(self, node: Node) -> None:
        for output in node.outputs:
            self.define(output, 1)
        if node.name and value_name(result_of(node)) is None:
            self.claim(node.name, self.nodes)

    def define(self, result: Argument, depth: int) -> str | None:
        key, value = self.variant(result)
        self.context.limits.enforce("nesting", depth, self.context.model.where)
        if (items := result_items(result)) is not None:
            for _, item in items:
                self.define(item, depth + 1)
            return None
        if key in SYMBOLIC_VARIANTS or key == "as_optional_tensor":
            self.variant(value)
        name = value_name(result)
        if name is None:
            if key != "as_none":
                self.context.fail(self.place, f"{quote(result)} cannot be a result")
        elif key in self.tables and name not in self.tables[key]:
            self.context.fail(self.place, f"the value {quote(name)} has no description")
        elif key == "as_optional_tensor":
            self.define(value, depth)
        else:
            if key == "as_named_constant":
                check_tagged(self.context, value.value, self.place)
            self.claim(name, self.values)
        return name

    def check_pick(self, node: Node, name: str, path: list[int | str]) -> None:
        result = result_of(node)
        for step in path:
            part = dict(result_items(result) or ()).get(step)
            if part is None:
                self.context.fail(self.place, f"its result has no part {quote(path)}")
            result = part
        self.claim(name, self.nodes)

    def argument(self, arg: Argument, depth: int) -> None:
        context = self.context
        key, value = self.variant(arg)
        if key not in context.usage.variants:
            context.usage.variants[key] = self.place
        if key in _NEED_NO_CHECK:
            self.harmless.add(key)
            return
        if key in _TORCH_CONSTANTS:
            self.literal(key, value)
            return
        if key == "as_sym_ints" and all(map(self.is_known_size, value)):
            return
        if key in SYMBOLIC_VARIANTS or key == "as_optional_tensor":
            self.variant(value)
        if (name := value_name(arg)) is not None:
            is_inline = key == "as_custom_obj" and name in context.model.constants
            if is_inline and arg not in self.graph.inputs:
                check_inline(context, context.model.constants[name], self.place)
            elif name not in self.values:
                context.fail(self.place, f"uses {quote(name)}, which nothing before it defines")
        elif parts := parts_of(arg):
            context.limits.enforce("nesting", depth + 1, context.model.where)
            for part in parts:
                self.argument(part, depth + 1)
            if key == "as_dict" and any(_is_unhashable(pair[0]) for pair in value):
                context.fail(self.place, "a list or a dict cannot be a key")
        elif key == "as_operator":
            user = None if self.index is None else self.graph.nodes[self.index]
            check_operator_argument(context, arg, user, self.place)
        else:
            self.literal(key, value)

    def is_known_size(self, size: Any) -> bool:
        return len(size) == 1 and ("as_int" in size or size["as_name"] in self.values)

    def literal(self, key: str, value: Any) -> None:
        context = self.context
        if key == "as_scalar_type":
            if value not in context.usage.dtypes:
                context.dtype(value, self.place)
        elif key == "as_device":
            context.device(value, "a device argument")
        elif key == "as_graph":
            self.subgraph(value)
        elif key == "as_value":
            check_inline_tagged(context, value, self.place)
        elif key == "as_object":
            if value.key not in context.model.objects:
                context.fail(self.place, f"the object {quote(value.key)} is missing")
            if value.attribute is None:
                check_inline(context, context.model.objects[value.key], self.place)
            else:
                self.attribute(value.attribute)
        elif key in ("as_layout", "as_memory_format"):
            if value not in (LAYOUTS if key == "as_layout" else MEMORY_FORMATS):
                context.unknown(self.place, f"{key[3:]} {value}")
            if key == "as_layout":
                context.usage.layouts.add(value)

    def attribute(self, name: str) -> None:
        if not is_variable(name) or safe_path(name) != name:
            self.context.fail(self.place, f"{quote(name)} cannot name a subgraph or an attribute")

    def subgraph(self, subgraph: Subgraph) -> None:
        self.attribute(subgraph.name)
        if self.subgraphs.setdefault(subgraph.name, subgraph.graph) != subgraph.graph:
            self.context.fail(self.place, f"two subgraphs are named {quote(subgraph.name)}")
        check_graph(self.context, subgraph.graph, self.depth + 1)

    def check_notes(self, notes: Notes) -> None:
        names = (*dict.fromkeys(notes.attribute_names), *notes.input_names.values())
        for name in (*names, notes.output_name) if notes.output_name != "output" else names:
            self.claim(name, self.nodes)
        for name, values in notes.values.items():
            place = f"the metadata of {quote(name)}"
            for key, tagged in values.items():
                value = check_tagged(self.context, tagged, place)
                if key == "val" and not isinstance(value, Wrapper):
                    self.context.fail(place, "its example value is not a tensor subclass")
        for name, metadata in notes.metadata.items():
            if metadata.get("custom"):
                plain_json(metadata["custom"], self.context.where(f"node {quote(name)}"))


def _is_unhashable(arg: Argument) -> bool:
    if "as_tuple" in arg:
        return any(map(_is_unhashable, arg["as_tuple"]))
    return items_of(arg) is not None or "as_dict" in arg or "as_string_to_argument" in arg
