"""Python arguments to stored ones, in torch's variants wherever one is exact."""

from __future__ import annotations

import enum
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from pt2kit.compat.dispatcher import HigherOrderOperator, OpOverload
from pt2kit.objects.devices import LAYOUT_CODES, MEMORY_FORMAT_CODES, stored_device, stored_dtype
from pt2kit.objects.encode.values import ValueEncoder, is_plain_data
from pt2kit.objects.operators import operator_name
from pt2kit.schema.arguments import NONE, argument, json_float, pack_list
from pt2kit.schema.program import Argument, Complex, ObjectReference
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Value

_SCALAR_VARIANTS = {int: "as_int", bool: "as_bool", str: "as_string"}
_CONSTANTS: dict[type, Callable[[Any], Argument]] = {
    float: lambda number: {"as_float": json_float(number)},
    torch.dtype: lambda dtype: {"as_scalar_type": stored_dtype(dtype).code},
    torch.device: lambda device: {"as_device": stored_device(device)},
    torch.layout: lambda layout: {"as_layout": LAYOUT_CODES[layout]},
    torch.memory_format: lambda order: {"as_memory_format": MEMORY_FORMAT_CODES[order]},
}
_EMPTY_LIST_VARIANTS = {
    "int": "as_ints",
    "bool": "as_bools",
    "float": "as_floats",
    "str": "as_strings",
}


class ArgumentEncoder(ABC):
    def __init__(self, encoder: ValueEncoder, objects: dict[str, Value]) -> None:
        self.encoder, self.objects = encoder, objects
        #: The argument that stands for each node so far.
        self.references: dict[fx.Node, Argument] = {}

    @abstractmethod
    def attribute(self, node: fx.Node) -> Argument:
        """The argument for a ``get_attr`` node."""

    def argument(self, arg: Any, op_schema: Any = None, name: str = "") -> Argument:
        """The schema and the parameter's name tell what an empty list is a list of."""
        kind = type(arg)
        if kind in _SCALAR_VARIANTS:
            return {_SCALAR_VARIANTS[kind]: arg}  # type: ignore[misc]
        if kind in _CONSTANTS:
            return _CONSTANTS[kind](arg)
        if isinstance(arg, list):
            if not arg:
                return argument(_empty_list_variant(op_schema, name), [])
            if set(map(type, arg)) == {int}:
                return {"as_ints": list(arg)}
            return pack_list([self.argument(item) for item in arg])
        if isinstance(arg, fx.Node):
            return self.attribute(arg) if arg.op == "get_attr" else self.references[arg]
        if arg is None:
            return NONE
        if isinstance(arg, tuple) and not hasattr(arg, "_fields"):
            return {"as_tuple": [self.argument(item) for item in arg]}
        if isinstance(arg, dict):
            if all(type(key) is str for key in arg):
                return {"as_string_to_argument": {k: self.argument(v) for k, v in arg.items()}}
            return {"as_dict": [(self.argument(k), self.argument(v)) for k, v in arg.items()]}
        if isinstance(arg, slice):
            start, stop, step = map(self.argument, (arg.start, arg.stop, arg.step))
            return {"as_slice": (start, stop, step)}
        if isinstance(arg, (OpOverload, HigherOrderOperator)):
            return {"as_operator": operator_name(arg)}
        return _number_or_text(arg) or self.stored_object(arg)

    def constant(self, value: Any) -> Argument:
        """A constant input or output, whose type the caller sees."""
        if value is None:
            return NONE
        if not isinstance(value, enum.Enum) and (found := _number_or_text(value)):
            return found
        return {"as_value": to_tagged(self.encoder.data(value, "a constant"))}

    def stored_object(self, value: Any, attribute: str | None = None) -> Argument:
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            raise TypeError(f"its argument {value} is a bare symbol, not a node that computes it")
        record = self.encoder(value, f"its argument {attribute or type(value).__name__}")
        if attribute is None and isinstance(value, enum.Enum) and is_plain_data(record):
            return {"as_value": to_tagged(record)}
        known = (key for key, other in self.objects.items() if other is record)
        key = next(known, f"object_{len(self.objects)}")
        self.objects[key] = record
        return {"as_object": ObjectReference(key, attribute)}


def _number_or_text(arg: Any) -> Argument | None:
    """An operator sees only the number or the string in an enum member or a NumPy scalar."""
    if isinstance(arg, str):
        return {"as_string": "".join(str.__iter__(arg))}
    if isinstance(arg, bool) or type(arg).__name__ in ("bool", "bool_"):
        return {"as_bool": bool(arg)}
    if isinstance(arg, numbers.Integral):
        return {"as_int": int(arg)}
    if isinstance(arg, numbers.Real):
        return {"as_float": json_float(float(arg))}
    if isinstance(arg, numbers.Complex):
        return {"as_complex": Complex(json_float(float(arg.real)), json_float(float(arg.imag)))}
    return None


def _empty_list_variant(op_schema: Any, name: str) -> str:
    """Python cannot tell empty lists apart, but the native runtime can."""
    for parameter in op_schema.arguments if op_schema is not None else ():
        if parameter.name == name:
            item = str(parameter.type).replace("Optional[", "").removeprefix("List[").rstrip("]")
            return _EMPTY_LIST_VARIANTS.get(item, "as_tensors")
    return "as_tensors"
