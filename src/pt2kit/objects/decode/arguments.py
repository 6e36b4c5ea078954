"""Stored arguments to Python ones. FX graphs and the interpreter share this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import torch_dtype
from pt2kit.objects.operators import Binding, bind, find_operator, operator_schema
from pt2kit.schema.arguments import HIGHER_ORDER, items_of, label_of_node, variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE, LAYOUTS, MEMORY_FORMATS
from pt2kit.schema.origins import origins_of
from pt2kit.schema.program import Argument, Node, NodeReference, ObjectReference, Subgraph

#: torch's JSON has no tuples, and these refuse lists.
_TAKE_TUPLES = (f"{HIGHER_ORDER}while_loop", f"{HIGHER_ORDER}while_loop_stack_output")


class Operators:
    """A program's operators, and how each pattern of inputs binds to them.

    `own` has the functions for any targets that a runtime has put into the graph.
    """

    def __init__(
        self, checked: Checked, decoder: ValueDecoder, own: Mapping[str, Any] | None = None
    ) -> None:
        refuse_process_indices(checked)
        self.model, self.decoder = checked.model, decoder
        self.operators = dict(own or {})
        origins = origins_of(checked.model)
        for name, place in checked.usage.targets.items():
            if name not in self.operators:
                where = f"{checked.model.where}: {place}"
                self.operators[name] = find_operator(name, decoder.trust, where, origins.get(name))
        self._bindings: dict[tuple[Any, ...], Binding] = {}

    def binding(self, node: Node) -> Binding:
        given = [(named.name, named.kind) for named in node.inputs]
        key = (node.target, *given)
        binding = self._bindings.get(key)
        if binding is None:
            schema = operator_schema(self.operators[node.target])
            where = f"{self.model.where}: {label_of_node(node)}"
            is_function = not node.target.startswith(HIGHER_ORDER)
            binding = self._bindings[key] = bind(schema, given, is_function, where)
        return binding


class ArgumentDecoder(ABC):
    """For one graph. A subclass says what stands for a value, a subgraph and an attribute."""

    def __init__(self, calls: Operators) -> None:
        self.calls = calls
        self.values: dict[str, Any] = {}

    @abstractmethod
    def missing(self, name: str) -> Any:
        """What stands for a value that is not among `values`."""

    @abstractmethod
    def subgraph(self, subgraph: Subgraph) -> Any: ...

    @abstractmethod
    def attribute(self, name: str, value: Any) -> Any: ...

    @abstractmethod
    def whole_node(self, reference: NodeReference) -> Any: ...

    def call_arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values, inputs = self.values, []
        for named in node.inputs:
            ((key, value),) = named.arg.items()
            if key == "as_tensor" and (name := value.name) in values:  # type: ignore[attr-defined]
                inputs.append(values[name])
            elif key == "as_string":
                inputs.append(self.calls.decoder.placement.map.text(node, named))
            elif key in _AS_THEY_ARE:
                inputs.append(value)
            else:
                inputs.append(_DECODERS[key](self, value))
        if node.target in _TAKE_TUPLES:
            inputs = [tuple(item) if isinstance(item, list) else item for item in inputs]
        positional, keywords, is_direct = self.calls.binding(node)
        if is_direct:
            return tuple(inputs), {}
        args = tuple([item[0] if isinstance(item, tuple) else inputs[item] for item in positional])
        return args, {name: inputs[index] for name, index in keywords}

    def argument(self, arg: Argument) -> Any:
        ((key, value),) = arg.items()
        return value if key in _AS_THEY_ARE else _DECODERS[key](self, value)

    def named(self, name: str) -> Any:
        return self.values[name] if name in self.values else self.missing(name)

    def number(self, value: dict[str, Any]) -> Any:
        return self.named(value["as_name"]) if "as_name" in value else self.argument(value)  # type: ignore[arg-type]

    def custom_object(self, name: str) -> Any:
        constants = self.calls.model.constants
        if name in self.values or name not in constants:
            return self.named(name)
        return self.calls.decoder(constants[name], f"{self.calls.model.where}: constant {name!r}")

    def stored_object(self, reference: ObjectReference) -> Any:
        model = self.calls.model
        value = self.calls.decoder(model.objects[reference.key], f"{model.where}: {reference.key}")
        return value if reference.attribute is None else self.attribute(reference.attribute, value)


def constant_input(arg: Argument, decoder: ValueDecoder, where: str) -> Any:
    """The value that a program was exported with, for an input that has no node of its own."""
    key, value = variant(arg)
    if key == "as_value":
        return decoder.tagged(value, where)
    if key == "as_none":
        return None
    return float(value) if key == "as_float" else value


def _list_of(key: str) -> Callable[[ArgumentDecoder, Any], Any]:
    return lambda self, value: [self.argument(item) for item in items_of({key: value}) or ()]  # type: ignore[misc]


_AS_THEY_ARE = frozenset({"as_int", "as_bool", "as_string", "as_ints", "as_bools", "as_strings"})
_LISTS = "list optional_tensors nested_tensors int_lists float_lists floats sym_floats sym_bools"
_DECODERS: dict[str, Callable[[ArgumentDecoder, Any], Any]] = {
    **{f"as_{kind}": _list_of(f"as_{kind}") for kind in _LISTS.split()},
    **dict.fromkeys(("as_sym_int", "as_sym_float", "as_sym_bool"), ArgumentDecoder.number),
    **dict.fromkeys(("as_tensor", "as_named_constant"), lambda self, value: self.named(value.name)),
    "as_none": lambda self, value: None,
    "as_float": lambda self, value: float(value),
    "as_complex": lambda self, value: complex(float(value.real), float(value.imag)),
    "as_tensors": lambda self, value: [self.named(item.name) for item in value],
    "as_sym_ints": lambda self, value: [self.number(item) for item in value],
    "as_optional_tensor": ArgumentDecoder.argument,
    "as_scalar_type": lambda self, value: torch_dtype(DTYPE_BY_CODE[value]),
    "as_layout": lambda self, value: getattr(torch, LAYOUTS[value]),
    "as_memory_format": lambda self, value: getattr(torch, MEMORY_FORMATS[value]),
    "as_device": lambda self, value: self.calls.decoder.placement(value),
    "as_operator": lambda self, value: self.calls.operators[value],
    "as_graph": lambda self, value: self.subgraph(value),
    "as_custom_obj": lambda self, value: self.custom_object(value.name),
    "as_string_to_argument": lambda self, value: {k: self.argument(v) for k, v in value.items()},
    "as_tuple": lambda self, value: tuple(map(self.argument, value)),
    "as_dict": lambda self, value: {self.argument(k): self.argument(v) for k, v in value},
    "as_slice": lambda self, value: slice(*map(self.argument, value)),
    "as_value": lambda self, value: self.calls.decoder.tagged(value, self.calls.model.where),
    "as_node": lambda self, value: self.whole_node(value),
    "as_object": ArgumentDecoder.stored_object,
}
