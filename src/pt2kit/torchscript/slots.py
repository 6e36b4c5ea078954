"""The values that leave a subgraph, which can return only tensors.

A template is a value of the script with a `ResultSlot` wherever two runs of its code differ.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import torch

from pt2kit.compat.tracing import symbolic_shapes
from pt2kit.torchscript.tracer import (
    TRACED,
    Tracer,
    Untraceable,
    box_dtype,
    boxed,
    decided,
    unboxed,
)

#: The value of a variable on a path that never reads it.
UNSET: Final = object()


class Rows(NamedTuple):
    """Stands in a list for a dynamic number of tensors, which are stacked here."""

    #: None while the loop that appends them runs.
    stacked: torch.Tensor | None


@dataclasses.dataclass(eq=False)
class ResultSlot:
    dtype: torch.dtype
    device: torch.device
    #: None stands for a size that differs between the runs.
    sizes: list[Any]
    is_number: bool = False


def _slot_of(value: Any) -> ResultSlot | None:
    if isinstance(value, torch.Tensor):
        return ResultSlot(value.dtype, value.device, list(value.shape))
    if (dtype := box_dtype(value)) is not None:
        return ResultSlot(dtype, torch.device("cpu"), [], is_number=True)
    return value if isinstance(value, ResultSlot) else None


def unified(tracer: Tracer, a: Any, b: Any, *, may_resize: bool) -> Any:
    """The template of two values. `a` may be a template itself."""
    if a is b:
        return a
    if a is UNSET or b is UNSET:
        return _all_slots(b if a is UNSET else a)
    if isinstance(a, dict) and isinstance(b, dict) and list(a) == list(b):
        return {key: unified(tracer, a[key], b[key], may_resize=may_resize) for key in a}
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        pairs = zip(a, b, strict=True)
        return _like(a, [unified(tracer, *pair, may_resize=may_resize) for pair in pairs])
    if type(a) is type(b) and not isinstance(a, (*TRACED, list, tuple, dict)) and a == b:
        return a
    is_same_size = type(a) is type(b) is torch.SymInt and a.node.expr == b.node.expr
    if is_same_size and (size := tracer.input_size(a)) is not None:
        return size
    first = _slot_of(a)
    second = _slot_of(b)
    if first and second and _kind(first) == _kind(second):
        shapes = symbolic_shapes()
        is_same = shapes.statically_known_true if may_resize else shapes.guard_or_false
        pairs = zip(first.sizes, second.sizes, strict=True)
        sizes = [size if is_same(size == other) else None for size, other in pairs]
        if may_resize or all(size is not None for size in sizes):
            return dataclasses.replace(first, sizes=sizes)
    raise Untraceable(f"a value is either {_text(a)} or {_text(b)} there, as each call decides")


def _kind(slot: ResultSlot) -> tuple[object, ...]:
    return slot.dtype, slot.device, len(slot.sizes), slot.is_number


def _text(value: Any) -> str:
    if (slot := _slot_of(value)) and not slot.is_number:
        return f"{str(slot.dtype).removeprefix('torch.')}{slot.sizes}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, str | None) else f"some {type(value).__name__}"


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    return getattr(container, "_make", type(container))(items)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _all_slots(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return _like(value, list(map(_all_slots, _items(value))))
    return _slot_of(value) if isinstance(value, TRACED) else value


def slots_in(template: Any) -> list[ResultSlot]:
    if isinstance(template, list | tuple | dict):
        return [slot for item in _items(template) for slot in slots_in(item)]
    return [template] if isinstance(template, ResultSlot) else []


def _blank(tracer: Tracer, slot: ResultSlot) -> torch.Tensor:
    """Zeros for a slot, with 0 for each size that the inputs do not give."""
    known = (None if size is None else tracer.input_size(size) for size in slot.sizes)
    sizes = [0 if size is None else size for size in known]
    return tracer.apply(torch.zeros, sizes, dtype=slot.dtype, device=slot.device)


def example(tracer: Tracer, slot: ResultSlot) -> torch.Tensor:
    """A new tensor for a slot, in a rehearsal."""
    sizes = [_new_size(tracer) if size is None else size for size in slot.sizes]
    return tracer.apply(lambda: torch.empty(sizes, dtype=slot.dtype, device=slot.device))


def _new_size(tracer: Tracer) -> torch.SymInt:
    size = tracer.shape_env.create_unbacked_symint()
    symbolic_shapes().constrain_range(size, min=0)
    return size


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """A subgraph's results may not alias its inputs, and must have the same strides each time."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    strides = [math.prod(copy.shape[dim + 1 :]) for dim in range(copy.dim())]
    # cond accepts only plain products, and the tracer may have written ``max(1, size)``.
    return (
        copy if str(strides) == str(list(copy.stride())) else copy.as_strided(copy.shape, strides)
    )


def _is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is known not to be contiguous."""
    dims = (dim for dim, size in enumerate(tensor.shape) if not decided(size == 1))
    return any(decided(tensor.stride(dim) != math.prod(tensor.shape[dim + 1 :])) for dim in dims)


def in_slots(template: Any, value: Any) -> list[Any]:
    """What `value` has in the place of each slot."""
    if value is UNSET or isinstance(template, ResultSlot):
        return [value] * len(slots_in(template))
    if template is value or not isinstance(template, list | tuple | dict):
        return []
    pairs = zip(_items(template), _items(value), strict=True)
    return [part for pair in pairs for part in in_slots(*pair)]


def extracted(tracer: Tracer, template: Any, value: Any) -> list[torch.Tensor]:
    """A new tensor for each slot, with what `value` has there."""
    parts = in_slots(template, value)
    tracer.has_new_strides |= any(_is_strided(one) for one in parts if torch.is_tensor(one))
    return [
        _blank(tracer, slot)
        if part is UNSET
        else tracer.apply(boxed if slot.is_number else fresh, part)
        for slot, part in zip(slots_in(template), parts, strict=True)
    ]


def filled(tracer: Tracer, template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """The inverse of `extracted`. A list without slots stays the same object."""

    def fill(part: Any, rest: Iterator[torch.Tensor]) -> Any:
        if isinstance(part, ResultSlot):
            return tracer.apply(unboxed, next(rest)) if part.is_number else next(rest)
        if not slots_in(part):
            return part
        return _like(part, [fill(item, rest) for item in _items(part)])

    return fill(template, iter(tensors))
