"""TorchScript's functions of numbers, lists, dicts and tensors' shapes, for symbolic values too.

torch's own would fix each symbolic number, and would work on copies of lists.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.compat.tracing import symbolic_shapes
from pt2kit.torchscript.slots import Rows, fresh
from pt2kit.torchscript.tracer import SYMBOLIC, Raised, Untraceable, decided, unboxed

_Table = dict[str, Callable[..., Any]]
#: From here on, the bound of a slice means its end.
_END: Final = (1 << 31) - 1
#: By the numbers that stand for them in a script.
DTYPES: Final = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **dict(enumerate([torch.float16, torch.float32, torch.float64], start=5)),
    **dict(enumerate([torch.complex32, torch.complex64, torch.complex128, torch.bool], start=8)),
    15: torch.bfloat16,
}
ENUMS: Final[dict[str, Any]] = {
    "ScalarType": DTYPES,
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}


def whole(items: Any) -> Any:
    """A list, unless each call decides how long it is."""
    if isinstance(items, list) and any(isinstance(item, Rows) for item in items):
        raise Untraceable("a list of dynamic length can only be stacked, joined or indexed")
    return items


def _stacked_rows(item: Rows) -> torch.Tensor:
    if item.stacked is None:
        raise Untraceable("a loop of dynamic length reads a list that it appends to")
    return item.stacked


def length(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.size(0)
    if not isinstance(value, list):
        return len(value)
    return sum(_stacked_rows(item).size(0) if isinstance(item, Rows) else 1 for item in value)


def _stack(items: list[Any], dim: int = 0) -> torch.Tensor:
    parts = [_stacked_rows(item) if isinstance(item, Rows) else item[None] for item in items]
    return (torch.cat(parts) if parts[1:] else parts[0]).movedim(0, dim)


def _cat(items: list[Any], dim: int = 0) -> torch.Tensor:
    def joined(rows: torch.Tensor) -> torch.Tensor:
        axis = dim % (rows.dim() - 1)
        return rows.movedim(0, axis).flatten(axis, axis + 1)

    parts = [joined(_stacked_rows(item)) if isinstance(item, Rows) else item for item in items]
    return torch.cat(parts, dim)


def _item(items: list[Any], index: Any) -> Any:
    if type(index) is int and index == -1 and not isinstance(items[-1], Rows):
        return items[-1]
    if all(isinstance(item, torch.Tensor | Rows) for item in items):
        return _stack(items).select(0, index)
    return _number_in(tensor_of(items, dtype=None, exact=True).select(0, index))


def tensor_of(data: Any, dtype: Any, device: Any = None, exact: bool = False) -> torch.Tensor:
    """``torch.tensor``, made of operators, since a subgraph cannot hold a constant."""
    if isinstance(data, list):
        parts = [tensor_of(item, dtype, device, exact) for item in data]
        return torch.stack(parts) if parts else torch.zeros(0, dtype=dtype, device=device)
    if dtype is None and isinstance(data, bool | torch.SymBool):
        dtype = torch.bool
    elif dtype is None and isinstance(data, int | torch.SymInt):
        dtype = torch.int64
    return torch.scalar_tensor(
        data, dtype=dtype or (torch.float64 if exact else None), device=device
    )


def _number_in(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
    """``item`` of a copy. In a loop, torch cannot trace that of a view at a dynamic offset."""
    return unboxed(tensor.to(dtype or tensor.dtype, copy=True))


def _to_int(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _number_in(value, torch.int64)
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else torch.sym_int(value)


def _to_list(tensor: torch.Tensor, *_: Any) -> Any:
    return list(map(_to_list, tensor.unbind())) if tensor.dim() else _number_in(tensor)


def _unbind(tensor: torch.Tensor, dim: int) -> list[Any]:
    is_dynamic = isinstance(tensor.size(dim), torch.SymInt)
    return [Rows(tensor.movedim(dim, 0))] if is_dynamic else list(tensor.unbind(dim))


def clamped(tensor: torch.Tensor, dim: int, *bounds: Any) -> list[Any]:
    """The bounds of a slice. torch would allow only the sizes that cut it as the sample's does."""
    size = tensor.size(dim)
    if not isinstance(size, torch.SymInt) or symbolic_shapes().has_free_unbacked_symbols(size):
        return list(bounds)

    def within(bound: Any) -> Any:
        if type(bound) is not int or bound >= _END or decided(abs(bound) <= size):
            return bound
        return torch.sym_min(bound, size) if bound > 0 else torch.sym_max(size + bound, 0)

    return list(map(within, bounds))


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return (stop - start + step - (1 if step > 0 else -1)) // step


def _on_tensor(name: str) -> Callable[[Any], Any]:
    """A function for which a symbolic number has no counterpart that a program can store."""
    return lambda number: getattr(torch, name)(tensor_of(number, torch.float64)).item()


def _raise(message: str, kind: str | None = None) -> None:
    raise Raised(message or kind or "an error")


def _format(text: str, *values: Any) -> str:
    for value in values:
        is_known = not isinstance(value, (torch.Tensor, list, *SYMBOLIC))
        text = text.replace("{}", str(value) if is_known else "...", 1)
    return text


def _in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(container: Any, *args: Any) -> Any:
        method(container, *args)
        return container

    return call


#: For a list with `Rows`, and for an index that each call decides.
OF_ROWS: Final[_Table] = {
    "stack": lambda items, dim: fresh(_stack(items, dim)),
    "cat": _cat,
    "__getitem__": _item,
}

#: These move values and compute nothing. They apply if the first argument is a container.
OF_CONTAINERS: Final[_Table] = {
    "__getitem__": lambda container, key: container[key],
    "__contains__": lambda container, key: key in container,
    "_set_item": _in_place(operator.setitem),
    "Delete": operator.delitem,
    "append": _in_place(list.append),
    "extend": list.extend,
    "add_": _in_place(list.extend),
    "add": operator.add,
    "mul": lambda items, count: whole(items) * count,
    "insert": lambda items, index, item: whole(items).insert(index, item),
    "pop": lambda container, *args: whole(container).pop(*args),
    "reverse": lambda items: whole(items).reverse(),
    "slice": lambda items, *bounds: whole(items)[slice(*bounds)],
    "list": list,
    "dict": dict,
    "copy": lambda container: container.copy(),
    "clear": lambda container: container.clear(),
    "keys": list,
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "get": dict.get,
    "update": dict.update,
    "setdefault": dict.setdefault,
}

CHANGING: Final = {
    *("_set_item", "Delete", "append", "extend", "add_", "insert", "pop", "reverse", "clear"),
    *("update", "setdefault"),
}

#: These apply if an argument is symbolic and none is a tensor.
OF_NUMBERS: Final[_Table] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("abs", "__and__", "__or__")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": lambda a, b: torch.sym_float(a) ** b,
    "sqrt": lambda a: torch.sym_float(a) ** 0.5,
    "floor": math.floor,
    "ceil": math.ceil,
    "sum": sum,
    "__not__": torch.sym_not,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "Int": _to_int,
    "Float": torch.sym_float,
    "str": lambda _: "...",
    **{name: _on_tensor(name) for name in ("log", "log10", "exp", "sin", "cos", "tanh", "round")},
}

#: These apply if the first argument is a tensor.
OF_TENSORS: Final[_Table] = {
    "size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.size(dim),
    "shape": lambda tensor: list(tensor.shape),
    **{name: operator.methodcaller(name) for name in ("dim", "numel", "cpu", "element_size")},
    **{name: operator.methodcaller(name) for name in ("is_floating_point", "is_complex")},
    **{name: operator.attrgetter(name) for name in ("device", "requires_grad", "is_nested")},
    **{name: operator.attrgetter(name) for name in ("is_cuda", "is_cpu", "is_sparse", "is_meta")},
    "dtype": lambda tensor: next(code for code, own in DTYPES.items() if own == tensor.dtype),
    "layout": lambda tensor: ENUMS["Layout"].index(tensor.layout),
    "data": torch.detach,
    **dict.fromkeys(("item", "ScalarImplicit"), _number_in),
    **dict.fromkeys(("Int", "IntImplicit"), _to_int),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda tensor: _number_in(tensor, torch.float64)),
    **dict.fromkeys(("Bool", "is_nonzero"), lambda tensor: unboxed(tensor.bool())),
    "equal": lambda a, b: a.shape == b.shape and unboxed((a == b).all()),
    "allclose": lambda *args: unboxed(torch.isclose(*args).all()),
    "tolist": _to_list,
    "unbind": _unbind,
    "str": lambda _: "...",
}

#: These apply to any arguments.
OF_ANYTHING: Final[_Table] = {
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    **dict.fromkeys(("unchecked_cast", "_unwrap_optional", "wait"), lambda value: value),
    **dict.fromkeys(("Print", "warn"), lambda *_: None),
    "RaiseException": _raise,
    "format": _format,
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "TupleIndex": operator.getitem,
}
