"""What a node gives to its stored form: named values, and the ``getitem`` nodes that take them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import CustomObjArgument

from pt2kit.bridge import compat
from pt2kit.bridge.encode_arguments import ArgumentEncoder
from pt2kit.bridge.encoding import Encoding, Target
from pt2kit.errors import UnsupportedError
from pt2kit.schema import program as schema
from pt2kit.schema.program import Argument, Name, Notes, Pick
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.unions import NONE, argument, inherited, is_unused, pack_list, value_name


class ResultEncoder(ArgumentEncoder):
    def __init__(self, module: fx.GraphModule, encoding: Encoding) -> None:
        super().__init__(encoding.describe, encoding.objects)
        self.encoding = encoding
        self.notes = Notes()
        self.graph = schema.Graph([], [], [], {}, {}, {}, False, {}, {})
        self.nodes: list[fx.Node] = list(module.graph.nodes)
        #: The order in which a reader makes the nodes unless it is told otherwise.
        self.assumed: list[str] = []
        self.needs_order = False
        self._taken: set[str] | None = None

    def outputs(
        self, node: fx.Node, target: Target, metadata: dict[str, str]
    ) -> tuple[list[Argument], bool]:
        """The outputs, and whether they stand for one bare value."""
        if target.schema is not None and not target.schema.returns:
            self.references[node] = {"as_node": schema.NodeReference(node.name, NONE)}
            return [], False
        value = example_value(node)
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
        graph, descriptions = self.graph, self.encoding.descriptions
        if isinstance(value, torch.Tensor):
            graph.tensor_values[name] = descriptions.tensor(value)
            self.note_subclass(name, value)
            return {"as_tensor": Name(name)}
        if isinstance(value, (bool, torch.SymBool)):
            graph.sym_bool_values[name] = descriptions.truth(value)
            return {"as_sym_bool": {"as_name": name}}
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, enum.Enum):
            graph.sym_int_values[name] = descriptions.integer(value)
            return {"as_sym_int": {"as_name": name}}
        if isinstance(value, (float, torch.SymFloat)):
            graph.sym_float_values[name] = descriptions.real(value)
            return {"as_sym_float": {"as_name": name}}
        if (class_name := _custom_class_name(value)) is not None:
            graph.custom_obj_values[name] = schema.CustomObject(
                getattr(value, "name", name) if isinstance(value, CustomObjArgument) else name,
                class_name,
            )
            return {"as_custom_obj": schema.CustomObject(name, class_name)}
        tagged = to_tagged(self.describe.data(value, "its result"))
        return {"as_named_constant": schema.NamedConstant(name, tagged)}

    def note_subclass(self, name: str, value: torch.Tensor) -> None:
        if hasattr(type(value), "__tensor_flatten__"):
            try:
                tagged = to_tagged(self.describe(value, name))
            except (ValueError, UnsupportedError):
                return  # The outer description serves, as it does in stock torch.
            self.notes.values.setdefault(name, {})["val"] = tagged

    def unused_name(self, producer: fx.Node, path: list[int | str]) -> str:
        if self._taken is None:
            self._taken = {node.name for node in self.nodes}
        name = "_".join(
            [
                producer.name,
                "unused",
                *(str(step) if isinstance(step, int) else "0" for step in path),
            ]
        )
        while name in self._taken:
            name += "_0"
        self._taken.add(name)
        return name

    def note_metadata(self, node: fx.Node, assumed: Mapping[str, str]) -> None:
        metadata, exact = self.encoding.metadata(node.meta, node.name)
        if metadata != assumed:
            self.notes.metadata[node.name] = metadata
        if exact:
            self.notes.values.setdefault(node.name, {}).update(exact)


def example_value(node: fx.Node) -> Any:
    if "val" not in node.meta:
        raise ValueError("it has no meta['val'], which a pass that adds a node must set")
    return node.meta["val"]


def _custom_class_name(value: Any) -> str | None:
    if isinstance(value, CustomObjArgument):
        return value.class_fqn
    if isinstance(value, torch.ScriptObject):
        return compat.script_class_name(value)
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
