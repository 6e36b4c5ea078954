"""A checked graph to an FX graph. Its nodes' metadata is filled in later, by `fill`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import CustomObjArgument

from pt2kit.compat.generated_code import TextMeta
from pt2kit.compat.graphs import generate_code, lazy_graph_module, node_adder
from pt2kit.compat.tracing import assume_true, bind_unbacked
from pt2kit.errors import CorruptArchiveError, Pt2Error
from pt2kit.fx.decode.example_values import ExampleDecoder
from pt2kit.fx.decode.metadata import Filler, MetadataDecoder
from pt2kit.objects.decode.arguments import ArgumentDecoder, Operators
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import (
    ASSERT_SCALAR,
    Names,
    inherited,
    is_unused,
    names_in,
    result_items,
    result_of,
    value_name,
    value_tables,
    variant,
)
from pt2kit.schema.program import Argument, NodeReference, Notes, Subgraph
from pt2kit.syntax.escaping import inert, needs_escape

_ResultPath = tuple[int | str, ...]
_NO_METADATA: Mapping[str, str] = {}


class GraphDecoder(ArgumentDecoder):
    def __init__(
        self, graph: schema.Graph, calls: Operators, filler: Filler, input_names: Mapping[int, str]
    ) -> None:
        super().__init__(calls)
        self.stored = graph
        self.filler = filler
        self.notes = graph.notes or Notes()
        self.input_names = input_names
        self.graph = fx.Graph()
        self.add_node = node_adder(self.graph)
        self.attributes: dict[str, Any] = {}
        self.subgraphs: dict[str, GraphDecoder] = {}
        #: For `fill`: each node, its result, and the metadata that it has unless a note differs.
        self.pending: list[tuple[fx.Node, Argument | None, Mapping[str, str]]] = []
        self.unmade: dict[str, tuple[fx.Node, _ResultPath]] = {}
        self.picked: dict[tuple[fx.Node, _ResultPath], fx.Node] = {}
        self.producers: dict[fx.Node, schema.Node] = {}
        self.attribute_names = iter(self.notes.attribute_names)
        self.attribute_nodes: dict[str, fx.Node] = {}
        self.user = schema.Node("", [], [], {})
        self.module = self.decode()

    def decode(self) -> fx.GraphModule:
        stored = self.stored
        values = self.values
        operators = self.calls.operators
        for index, arg in enumerate(stored.inputs):
            name = value_name(arg) or self.input_names.get(index) or self.names.fresh(f"arg{index}")
            values[name] = self.add("placeholder", name, name, (), {}, arg, _NO_METADATA)
            if "as_string" in arg and needs_escape(arg["as_string"]):
                values[name].meta = TextMeta(val=inert(arg["as_string"]))
        for node in stored.nodes:
            self.user = node
            args, kwargs = self.call_arguments(node)
            target = operators[node.target]
            outputs = node.outputs
            tensor = outputs[0].get("as_tensor") if len(outputs) == 1 else None
            if tensor is not None and (
                tensor.name == node.name or node.is_hop_single_tensor_return is None
            ):
                values[tensor.name] = self.add(
                    "call_function", target, tensor.name, args, kwargs, outputs[0], node.metadata
                )
            else:
                self.call_with_result(node, target, args, kwargs)
        self.add_output()
        if self.notes.order is not None:
            self.reorder(self.notes.order)
        return lazy_graph_module(self.attributes, self.graph)

    def add_output(self) -> None:
        results: Any = [self.argument(arg) for arg in self.stored.outputs]
        if self.stored.is_single_tensor_return:
            results = results[0]
        elif not self.notes.returns_list:
            results = tuple(results)
        name = self.notes.output_name
        name = self.names.fresh(name) if name in self.values else name
        self.add("output", "output", name, (results,), {}, None, _NO_METADATA)

    def add(
        self,
        op: str,
        target: Any,
        name: str,
        args: Any,
        kwargs: Any,
        result: Argument | None,
        metadata: Mapping[str, str],
    ) -> fx.Node:
        node = self.add_node(op, target, name, args, kwargs, self.filler.new_meta())
        self.pending.append((node, result, metadata))
        return node

    def call_with_result(self, node: schema.Node, target: Any, args: Any, kwargs: Any) -> None:
        result = result_of(node)
        name = value_name(result) or node.name or self.names.fresh(_base_name(node.target))
        made = self.values[name] = self.add(
            "call_function", target, name, args, kwargs, result, node.metadata
        )
        if result_items(result) is not None:
            self.producers[made] = node
            self.picked[made, ()] = made
            picks = {tuple(pick.path): pick.name for pick in self.notes.picks.get(name, ())}
            self.unpack(made, result, (), picks)

    def unpack(
        self, producer: fx.Node, result: Argument, path: _ResultPath, picks: dict[_ResultPath, str]
    ) -> None:
        """Make the ``getitem`` nodes that the saved graph had. The rest wait for a use."""
        for key, item in result_items(result) or ():
            place = (*path, key)
            if name := value_name(item) or picks.get(place):
                self.unmade[name] = producer, place
                if not is_unused(name) or name in (self.notes.order or ()):
                    self.missing(name)
            self.unpack(producer, item, place, picks)

    def missing(self, name: str) -> fx.Node:
        self.values[name] = self.pick(*self.unmade.pop(name), name)
        return self.values[name]

    def pick(self, producer: fx.Node, path: _ResultPath, name: str | None = None) -> fx.Node:
        if (producer, path) not in self.picked:
            stored = self.producers[producer]
            result = result_of(stored)
            for key in path:
                result = dict(result_items(result) or ())[key]
            args = (self.pick(producer, path[:-1]), path[-1])
            name = name or self.names.fresh("getitem")
            self.picked[producer, path] = self.add(
                "call_function",
                operator.getitem,
                name,
                args,
                {},
                result,
                inherited(stored.metadata),
            )
        return self.picked[producer, path]

    def whole_node(self, reference: NodeReference) -> Any:
        is_made = reference.name in self.values or reference.name in self.unmade
        return self.named(reference.name) if is_made else self.argument(reference.value)

    def subgraph(self, subgraph: Subgraph) -> fx.Node:
        if subgraph.name not in self.subgraphs:
            names = subgraph.graph.notes.input_names if subgraph.graph.notes else {}
            self.subgraphs[subgraph.name] = GraphDecoder(
                subgraph.graph, self.calls, self.filler, names
            )
        return self.attribute(subgraph.name, self.subgraphs[subgraph.name].module)

    def attribute(self, name: str, value: Any) -> fx.Node:
        self.attributes[name] = value
        given = next(self.attribute_names, name)
        made = self.attribute_nodes.get(given)
        if made is None or made.target != name:
            is_free = made is None and (given != name or name in self.notes.attribute_names)
            made = self.add(
                "get_attr",
                name,
                given if is_free else self.names.fresh(given),
                (),
                {},
                None,
                inherited(self.user.metadata),
            )
            self.attribute_nodes[given] = made
        return made

    def reorder(self, order: list[str]) -> None:
        """Move ``getitem`` and ``get_attr`` nodes only, so that no note can reorder effects."""
        nodes = {node.name: node for node in self.graph.nodes}
        movable = {*self.attribute_nodes.values(), *self.picked.values()} - self.producers.keys()
        inputs = self.graph.find_nodes(op="placeholder")
        previous = inputs[-1] if inputs else None
        for node in (nodes[name] for name in dict.fromkeys(order) if name in nodes):
            if node in movable and previous is not None:
                previous.append(node)
            elif node in movable and node is not next(iter(self.graph.nodes)):
                next(iter(self.graph.nodes)).prepend(node)
            previous = node
        try:
            self.graph.lint()
        except RuntimeError as error:
            raise CorruptArchiveError(
                f"{self.calls.model.where}: the manifest puts a node before its inputs.",
                "Save the program again.",
            ) from error

    def fill(
        self, examples: ExampleDecoder, metadata: MetadataDecoder, is_root: bool = True
    ) -> None:
        """Give every node its metadata, its example value and its unbacked bindings.

        It uses nothing up, so that it can start again after an interruption.
        """
        notes = self.notes
        unbound = examples.unbound
        subgraphs = dict(self.subgraphs)
        made: dict[str, Any] = {}
        shape_env = examples.mode.shape_env
        for node, result, text in self.pending:
            name = node.name
            exact = notes.values.get(node.name, {})
            meta = metadata(notes.metadata.get(name, text), exact)
            if node.op == "get_attr":
                if (subgraph := subgraphs.pop(node.target, None)) is not None:
                    subgraph.fill(examples, metadata, is_root=False)
                    generate_code(subgraph.module)
            elif result is None:
                meta["val"] = fx.node.map_arg(node.args[0], lambda arg: arg.meta.get("val"))
            else:
                meta["val"] = self.example(result, examples, made)
                bindings = unbound and bind_unbacked(shape_env, meta["val"], unbound)
                if node.op == "call_function":
                    meta.setdefault("nn_module_stack", {})
                    if bindings:
                        meta["unbacked_bindings"] = bindings
            dict.clear(node.meta)
            dict.update(node.meta, meta)
            if is_root and node.target is self.calls.operators.get(ASSERT_SCALAR) and node.args:
                condition = getattr(node.args[0], "meta", {}).get("val")
                if isinstance(condition, torch.SymBool):
                    assume_true(shape_env, condition)

    def example(self, result: Argument, examples: ExampleDecoder, made: dict[str, Any]) -> Any:
        name = value_name(result)
        if name is None:
            items = result_items(result)
            if items is None:
                return inert(self.argument(result))
            parts = {key: self.example(item, examples, made) for key, item in items}
            if "as_string_to_argument" in result:
                return parts
            return tuple(parts.values()) if "as_tuple" in result else list(parts.values())
        if name not in made:
            made[name] = self.named_example(name, *variant(result), examples)
        return made[name]

    def named_example(self, name: str, key: str, value: Any, examples: ExampleDecoder) -> Any:
        stored = self.stored
        decoder = self.calls.decoder
        where = self.calls.model.where
        if key in ("as_tensor", "as_optional_tensor"):
            if (subclass := self.notes.values.get(name, {}).get("val")) is not None:
                try:
                    return decoder.tagged(subclass, where)
                except Pt2Error:
                    pass  # Without the class, the outer description serves.
            return examples.tensor(stored.tensor_values[name])
        if key == "as_custom_obj":
            value = stored.custom_obj_values.get(name, value)
            return CustomObjArgument(value.name, value.class_fqn)
        if key == "as_named_constant":
            return decoder.tagged(value.value, where)
        return examples.number(value_tables(stored)[key][name])

    @cached_property
    def names(self) -> Names:
        return Names(names_in(self.stored) | set(self.input_names.values()))


def _base_name(target: str) -> str:
    parts = target.split(".")
    name = parts[3] if target.startswith("torch.ops.") else parts[-1]
    return name if name.isidentifier() and not name.startswith("__") else "node"
