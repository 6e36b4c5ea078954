"""An FX graph to its stored form."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import CustomObjArgument

from pt2kit.bridge.compat import FakeTensor
from pt2kit.bridge.encode_results import ResultEncoder, example_value
from pt2kit.bridge.encoding import Encoding, Target
from pt2kit.errors import Pt2Error, UnsupportedError, quote
from pt2kit.schema import program as schema
from pt2kit.schema.program import KEYWORD, POSITIONAL, Argument, Name, NamedArgument, Notes
from pt2kit.schema.unions import inherited

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FAILURES = (TypeError, ValueError, KeyError, IndexError, AttributeError, UnsupportedError)


class GraphEncoder(ResultEncoder):
    def __init__(self, module: fx.GraphModule, encoding: Encoding) -> None:
        super().__init__(module, encoding)
        self.module = module
        self.user_metadata: dict[str, str] = {}
        self.attribute_uses: list[fx.Node] = []

    def encode(self) -> schema.Graph:
        for node in self.nodes:
            try:
                if node.op == "call_function":
                    if node not in self.references:
                        self.call(node)
                elif node.op == "placeholder":
                    self.placeholder(node)
                elif node.op == "output":
                    self.output(node)
                elif node.op != "get_attr":
                    raise TypeError(f"an exported program has no {node.op} nodes")
            except _FAILURES as error:
                problem = (
                    error if isinstance(error, Pt2Error) else f"{error}. Rewrite or remove it."
                )
                raise UnsupportedError(f"Cannot save node {quote(node.name)}: {problem}") from error
        self.finish_notes()
        return self.graph

    def placeholder(self, node: fx.Node) -> None:
        value = example_value(node)
        if isinstance(value, (torch.Tensor, *_SYMBOLIC, CustomObjArgument)):
            arg = self.references[node] = self.named_value(node.name, value)
        else:
            arg = self.constant(value)
            # A use of a constant input is written as the constant, and refined to the node.
            self.references[node] = {"as_node": schema.NodeReference(node.name, arg)}
            self.notes.input_names[len(self.graph.inputs)] = node.name
        self.graph.inputs.append(arg)
        self.note_metadata(node, {})

    def output(self, node: fx.Node) -> None:
        (result,) = node.args
        is_single = self.graph.is_single_tensor_return = not isinstance(result, (list, tuple))
        self.graph.outputs = [
            self.output_value(item) for item in ((result,) if is_single else result)
        ]
        self.notes.returns_list, self.notes.output_name = isinstance(result, list), node.name
        self.note_metadata(node, {})

    def output_value(self, item: Any) -> Argument:
        arg = (
            self.argument(item)
            if isinstance(item, (fx.Node, list, tuple, dict))
            else self.constant(item)
        )
        return arg["as_node"].value if "as_node" in arg else arg

    def call(self, node: fx.Node) -> None:
        target = self.encoding.targets.get(node.target) or self.encoding.target(node.target)
        metadata, exact = self.encoding.metadata(node.meta, node.name)
        if exact:
            self.notes.values[node.name] = dict(exact)
        self.user_metadata = metadata
        inputs = self.inputs(node, target)
        self.assumed.append(node.name)
        value, flag = node.meta.get("val"), None
        if type(value) is FakeTensor:
            self.graph.tensor_values[node.name] = self.encoding.descriptions.tensor(value)
            result = self.references[node] = {"as_tensor": Name(node.name)}
            outputs: list[Argument] = [result]
            flag = True
        else:
            outputs, flag = self.outputs(node, target, metadata)
        flag = flag if target.is_higher_order else None
        self.graph.nodes.append(
            schema.Node(target.name, inputs, outputs, metadata, flag, node.name)
        )

    def inputs(self, node: fx.Node, target: Target) -> list[NamedArgument]:
        args, kwargs, references = node.args, node.kwargs, self.references
        if kwargs and target.schema is not None and any(map(keyword.iskeyword, kwargs)):
            args, kwargs = _without_keyword_names(target.schema, args, kwargs)
        if len(args) > len(target.parameters) and target.schema is not None:
            raise TypeError(f"it has more arguments than {target.schema}")
        names = target.parameters if len(args) <= len(target.parameters) else ("",) * len(args)
        inputs = [
            NamedArgument(
                name,
                (type(arg) is fx.Node and references.get(arg))
                or self.argument(arg, target.schema, name),
                POSITIONAL,
            )
            for name, arg in zip(names, args, strict=False)
        ]
        for name, arg in kwargs.items():
            inputs.append(NamedArgument(name, self.argument(arg, target.schema, name), KEYWORD))
        return inputs

    def attribute(self, node: fx.Node) -> Argument:
        if node not in self.attribute_uses:
            self.assumed.append(node.name)
            self.note_metadata(node, inherited(self.user_metadata))
        self.attribute_uses.append(node)
        value, user_metadata = operator.attrgetter(node.target)(self.module), self.user_metadata
        name = node.target.replace(".", "_")
        if not isinstance(value, fx.GraphModule):
            return self.stored_object(value, name)
        graph = GraphEncoder(value, self.encoding).encode()
        self.user_metadata = user_metadata
        return {"as_graph": schema.Subgraph(name, graph)}

    def finish_notes(self) -> None:
        notes, made = self.notes, set(self.assumed)
        actual = [node.name for node in self.nodes if node.name in made]
        if self.needs_order or actual != self.assumed:
            notes.order = actual
        names = [node.name for node in self.attribute_uses]
        if names != [node.target for node in self.attribute_uses]:
            notes.attribute_names = names
        self.graph.notes = None if notes == Notes() else notes


def _without_keyword_names(
    op_schema: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass by position every argument up to the last that is named like ``from``."""
    rest = dict(kwargs)
    for parameter in op_schema.arguments[len(args) :]:
        if not parameter.kwarg_only and any(map(keyword.iskeyword, rest)):
            args = (*args, rest.pop(parameter.name, parameter.default_value))
    return args, rest
