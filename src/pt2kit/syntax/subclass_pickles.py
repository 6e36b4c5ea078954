"""A tensor subclass as stock torch pickles it: an empty wrapper, and then its attributes.

That calls only what ``torch.load(weights_only=True)`` and the scanners of model hubs accept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME, LAYOUTS, STRIDED
from pt2kit.schema.program import Device, SymInt, TensorMeta
from pt2kit.schema.values import Global, Object, Tensor, Value, Wrapper
from pt2kit.syntax.pickle_calls import FROM_TYPE, rebuilder

EMPTY_WRAPPER: Final = rebuilder("wrapper_subclass")
DEVICE: Final = Global("torch", "device")
_LAYOUT: Final = Global("torch.serialization", "_get_layout")


def is_state(state: object) -> bool:
    """Whether it is pickle's usual state of an object: its dict, or that and its slots."""
    return all(group is None or type(group) is dict for group in _groups(state))


def entries_in(state: Value) -> dict[str, Value]:
    return {name: value for group in _groups(state) for name, value in (group or {}).items()}


def map_state(state: Value, function: Callable[[str, Value], Value]) -> Value:
    groups = [g and {key: function(key, item) for key, item in g.items()} for g in _groups(state)]
    return tuple(groups) if isinstance(state, tuple) else groups[0]


def _groups(state: Value) -> tuple[Value, ...]:
    return state if isinstance(state, tuple) else (state,)


def stock_pickle(wrapper: Wrapper) -> Object:
    """Of a wrapper that has `attributes`."""
    meta = wrapper.meta
    fields = (
        wrapper.cls,
        Global("torch", DTYPE_BY_CODE[meta.dtype].name),
        tuple(size.as_int for size in meta.sizes),
        tuple(step.as_int for step in meta.strides),
        meta.storage_offset.as_int,
        Object(_LAYOUT, (f"torch.{LAYOUTS[meta.layout]}",)),
        device_object(meta.device),
        meta.requires_grad,
    )
    state = map_state(wrapper.attributes, wrapper.parts.get)
    return Object(FROM_TYPE, (EMPTY_WRAPPER, wrapper.cls, fields, state))


def device_object(device: Device) -> Object:
    return Object(DEVICE, (device.type,) if device.index is None else (device.type, device.index))


def pickled_state(value: Value) -> Value:
    """The attributes of a subclass in stock torch's form. None for any other value."""
    match value:
        case Object(factory, (inner, Global(), tuple(), state)) if is_state(state):
            return state if (factory, inner) == (FROM_TYPE, EMPTY_WRAPPER) else None
    return None


def with_attributes(value: Value, pickled: Value) -> Value:
    """A subclass from the manifest, with what only its pickle holds."""
    entries = entries_in(state := pickled_state(pickled))
    if not isinstance(value, Wrapper) or not value.parts.keys() <= entries.keys():
        return value
    parts = {name: with_attributes(part, entries[name]) for name, part in value.parts.items()}
    attributes = map_state(state, lambda name, item: None if name in parts else item)
    return replace(value, parts=parts, attributes=attributes)


def without_attributes(value: Value) -> Value:
    if not isinstance(value, Wrapper):
        return value
    parts = {name: without_attributes(part) for name, part in value.parts.items()}
    return replace(value, parts=parts, attributes=None)


def subclass_view(value: Value) -> Wrapper | None:
    """For the tools, and the same whoever saved it: its tensors, and the rest as its context."""
    if isinstance(value, Wrapper):
        if value.attributes is None:
            return value
        value = stock_pickle(value)
    if (state := pickled_state(value)) is None or (meta := _meta_of(value.args[2])) is None:
        return None
    parts, context = {}, {}
    for name, item in entries_in(state).items():
        if (part := item if isinstance(item, Tensor) else subclass_view(item)) is not None:
            parts[str(name)] = part
        elif name != "_is_param":
            context[name] = item
    return Wrapper(value.args[1], parts, context, meta, "_is_param" in entries_in(state))


def _meta_of(fields: tuple[Value, ...]) -> TensorMeta | None:
    """Only its dtype and its sizes."""
    match fields:
        case (_, Global("torch", name), tuple(sizes), *_) if name in DTYPE_BY_NAME:
            numbers = tuple(SymInt(None, size if type(size) is int else None) for size in sizes)
            code, zero = DTYPE_BY_NAME[name].code, SymInt(None, 0)
            return TensorMeta(code, numbers, False, Device("cpu"), (), zero, STRIDED)
    return None
