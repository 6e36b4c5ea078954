"""An FX graph to its stored form."""

from __future__ import annotations

import enum
import inspect
import keyword
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.graph_signature import CustomObjArgument

from pt2kit.checks.allowed_operators import refuse_executorch
from pt2kit.compat.dispatcher import HigherOrderOperator
from pt2kit.compat.eager import script_class_name
from pt2kit.compat.tracing import FakeTensor
from pt2kit.errors import Pt2Error, UnsupportedError, quote
from pt2kit.fx.encode.example_values import ExampleEncoder
from pt2kit.fx.encode.metadata import MetadataEncoder
from pt2kit.objects.encode.arguments import ArgumentEncoder
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.operators import operator_name, operator_schema
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import (
    NONE,
    Names,
    argument,
    inherited,
    is_unused,
    pack_list,
    value_name,
)
from pt2kit.schema.program import KEYWORD, POSITIONAL, Argument, Name, NamedArgument, Notes, Pick
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Value

_REWRITE = "Rewrite or remove it."
_UNNAMED = ("",) * 256
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FAILURES = (TypeError, ValueError, KeyError, IndexError, AttributeError, UnsupportedError)


class Target(NamedTuple):
    op: Any
    name: str
    schema: Any
    parameters: Sequence[str]
    is_higher_order: bool


class Encoding:
    """What the graphs of one program share while it is being saved."""

    def __init__(self, encoder: ValueEncoder, examples: ExampleEncoder) -> None:
        self.encoder, self.examples = encoder, examples
        self.metadata = MetadataEncoder(encoder)
        self.objects: dict[str, Value] = {}
        #: By id, since an operator hashes itself in Python.
        self.targets: dict[int, Target] = {}

    def target(self, op: Any) -> Target:
        name, op_schema = operator_name(op), operator_schema(op)
        refuse_executorch(name, quote(name))  # Before its arguments, which fail more obscurely.
        parameters: Sequence[str] = _UNNAMED
        if op_schema is not None:
            parameters = [p.name for p in op_schema.arguments if not p.kwarg_only]
        elif name.startswith(("_operator.", "math.", "torch.sym_", "torch._sym_")):
            parameters = (*inspect.signature(op).parameters, *_UNNAMED)
        is_higher_order = isinstance(op, HigherOrderOperator)
        self.targets[id(op)] = Target(op, name, op_schema, parameters, is_higher_order)
        return self.targets[id(op)]


class GraphEncoder(ArgumentEncoder):
    def __init__(self, module: fx.GraphModule, encoding: Encoding) -> None:
        super().__init__(encoding.encoder, encoding.objects)
        self.module, self.encoding, self.notes = module, encoding, Notes()
        self.graph = schema.Graph([], [], [], {}, {}, {}, False, {}, {})
        self.nodes: list[fx.Node] = list(module.graph.nodes)
        #: The order in which a reader makes the nodes unless it is told otherwise.
        self.assumed: list[str] = []
        self.needs_order = False
        self.user_metadata: dict[str, str] = {}
        self.attribute_uses: list[fx.Node] = []
        self.attributes_seen: set[fx.Node] = set()

    @cached_property
    def names(self) -> Names:
        return Names(node.name for node in self.nodes)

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
                ours = error if isinstance(error, Pt2Error) else Pt2Error(f"{error}.", _REWRITE)
                problem = f"Cannot save node {quote(node.name)}: {ours.problem}"
                raise UnsupportedError(problem, ours.remedy) from error
        self.finish_notes()
        return self.graph

    def placeholder(self, node: fx.Node) -> None:
        value = _example_value(node)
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
        target = self.encoding.targets.get(id(node.target)) or self.encoding.target(node.target)
        metadata, exact = self.encoding.metadata(node.meta, node.name)
        if exact:
            self.notes.values[node.name] = dict(exact)
        self.user_metadata = metadata
        inputs = self.inputs(node, target)
        self.assumed.append(node.name)
        value, flag = node.meta.get("val"), None
        if type(value) is FakeTensor:
            self.graph.tensor_values[node.name] = self.encoding.examples.tensor(value)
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
        if node not in self.attributes_seen:
            self.attributes_seen.add(node)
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

    def outputs(
        self, node: fx.Node, target: Target, metadata: dict[str, str]
    ) -> tuple[list[Argument], bool]:
        """The outputs, and whether they stand for one bare value."""
        if target.schema is not None and not target.schema.returns:
            self.references[node] = {"as_node": schema.NodeReference(node.name, NONE)}
            return [], False
        value = _example_value(node)
        if target.schema is not None and isinstance(value, (list, tuple)):
            returns = target.schema.returns
            is_list = len(returns) == 1 and isinstance(returns[0].real_type, torch.ListType)
            value = list(value) if is_list else tuple(value)
        result = self.result(node, [node], value, [], metadata)
        items = result.get("as_tuple")
        if items is not None and len(items) > 1:
            return items, False
        is_method = target.name.endswith(".call_torchbind")
        if items and target.is_higher_order and value_name(items[0]) and not is_method:
            return items, False
        return [result], value_name(result) is not None

    def result(
        self,
        producer: fx.Node,
        nodes: list[fx.Node],
        value: Any,
        path: list[int | str],
        metadata: dict[str, str],
    ) -> Argument:
        """The part of a result at `path`. `nodes` are all those that stand for this part."""
        name = nodes[0].name if nodes else self.unused_name(producer, path)
        if nodes and path:
            self.assumed.append(name)
            self.needs_order |= is_unused(name)
            self.note_metadata(nodes[0], inherited(metadata))
        if isinstance(value, (list, tuple, dict)):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            pickers = _pickers(nodes, keys)
            parts = [
                self.result(producer, pickers[key], value[key], [*path, key], metadata)
                for key in keys
            ]
            if isinstance(value, dict):
                result = argument("as_string_to_argument", dict(zip(keys, parts, strict=True)))
            else:
                result = pack_list(parts) if isinstance(value, list) else {"as_tuple": parts}
        else:
            result = NONE if value is None else self.named_value(name, value)
        reference = result
        if value_name(result) is None:
            reference = {"as_node": schema.NodeReference(name, result)}
            if nodes and path:
                self.notes.picks.setdefault(producer.name, []).append(Pick(name, path))
        self.references.update(dict.fromkeys(nodes, reference))
        return result

    def named_value(self, name: str, value: Any) -> Argument:
        graph, examples = self.graph, self.encoding.examples
        if isinstance(value, torch.Tensor):
            graph.tensor_values[name] = examples.tensor(value)
            self.note_subclass(name, value)
            return {"as_tensor": Name(name)}
        if isinstance(value, (bool, torch.SymBool)):
            graph.sym_bool_values[name] = examples.truth(value)
            return {"as_sym_bool": {"as_name": name}}
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, enum.Enum):
            graph.sym_int_values[name] = examples.integer(value)
            return {"as_sym_int": {"as_name": name}}
        if isinstance(value, (float, torch.SymFloat)):
            graph.sym_float_values[name] = examples.real(value)
            return {"as_sym_float": {"as_name": name}}
        if (class_name := _custom_class_name(value)) is not None:
            graph.custom_obj_values[name] = schema.CustomObject(
                getattr(value, "name", name) if isinstance(value, CustomObjArgument) else name,
                class_name,
            )
            return {"as_custom_obj": schema.CustomObject(name, class_name)}
        tagged = to_tagged(self.encoder.data(value, "its result"))
        return {"as_named_constant": schema.NamedConstant(name, tagged)}

    def note_subclass(self, name: str, value: torch.Tensor) -> None:
        if hasattr(type(value), "__tensor_flatten__"):
            try:
                tagged = to_tagged(self.encoder(value, name))
            except (ValueError, UnsupportedError):
                return  # The outer description serves, as it does in stock torch.
            self.notes.values.setdefault(name, {})["val"] = tagged

    def unused_name(self, producer: fx.Node, path: list[int | str]) -> str:
        steps = (str(step) if isinstance(step, int) else "0" for step in path)
        return self.names.fresh("_".join([producer.name, "unused", *steps]))

    def note_metadata(self, node: fx.Node, assumed: Mapping[str, str]) -> None:
        metadata, exact = self.encoding.metadata(node.meta, node.name)
        if metadata != assumed:
            self.notes.metadata[node.name] = metadata
        if exact:
            self.notes.values.setdefault(node.name, {}).update(exact)


def _example_value(node: fx.Node) -> Any:
    if "val" not in node.meta:
        raise ValueError("it has no meta['val'], which a pass that adds a node must set")
    return node.meta["val"]


def _custom_class_name(value: Any) -> str | None:
    if isinstance(value, CustomObjArgument):
        return value.class_fqn
    if isinstance(value, torch.ScriptObject):
        return script_class_name(value)
    return getattr(value, "script_class_name", None)


def _pickers(nodes: list[fx.Node], keys: Sequence[Any]) -> dict[Any, list[fx.Node]]:
    """The ``getitem`` nodes that take each key out of `nodes`. Repeats become one node."""
    found: dict[Any, list[fx.Node]] = {key: [] for key in keys}
    for user in (user for node in nodes for user in node.users):
        if (
            user.target is operator.getitem
            and user.args[0] in nodes
            and type(key := user.args[1]) in (int, str)
        ):
            key = key + len(keys) if isinstance(key, int) and key < 0 else key
            if key in found:
                found[key].append(user)
    return {key: sorted(users) for key, users in found.items()}


def _without_keyword_names(
    op_schema: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass by position every argument up to the last that is named like ``from``."""
    rest = dict(kwargs)
    for parameter in op_schema.arguments[len(args) :]:
        if not parameter.kwarg_only and any(map(keyword.iskeyword, rest)):
            args = (*args, rest.pop(parameter.name, parameter.default_value))
    return args, rest
