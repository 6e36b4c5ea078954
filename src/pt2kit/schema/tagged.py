"""Values as strict JSON. What JSON lacks becomes an object with one key, which is its tag."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.schema.arguments import json_float
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import Device, Sparse, Tagged, TensorMeta
from pt2kit.schema.values import (
    Fake,
    Global,
    Object,
    ScriptObject,
    Storage,
    Tensor,
    Value,
    Wrapper,
)

_FLAGS = ("requires_grad", "is_parameter", "conj", "neg")


class _Tensor(Sparse):
    storage: str | None
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: Device
    flags: list[str] = []
    quantizer: Tagged = None
    cls: Global | None = None
    attributes: Tagged = None


class _Object(Sparse):
    factory: Global
    args: list[Tagged] = []
    uses_new: bool = False
    state: Tagged = None
    items: list[Tagged] = []
    entries: list[tuple[Tagged, Tagged]] = []


class _Wrapper(Sparse):
    cls: Global
    parts: dict[str, Tagged]
    context: Tagged
    meta: TensorMeta
    is_parameter: bool
    attributes: Tagged = None


def _no_storage(_: object) -> NoReturn:
    raise ValueError("a tensor with data cannot be part of this value")


def to_tagged(value: Value, locate: Callable[[Storage], str] = _no_storage) -> Tagged:
    """`locate` gives the member that holds a storage."""

    def convert(value: Value) -> Tagged:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": json_float(value)}
        if kind is list:
            return [convert(item) for item in value]
        if kind is tuple:
            return {"tuple": [convert(item) for item in value]}
        if kind is dict:
            return {"dict": [[convert(key), convert(item)] for key, item in value.items()]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        tag, body = record(value)
        return {tag: msgspec.json.decode(msgspec.json.encode(body))}

    def record(value: Value) -> tuple[str, Any]:
        if isinstance(value, Global):
            return "global", value
        if isinstance(value, Fake):
            return "fake", value
        if isinstance(value, ScriptObject):
            return "script_object", [value.class_name, convert(value.state)]
        if isinstance(value, Wrapper):
            parts = {name: convert(part) for name, part in value.parts.items()}
            rest = convert(value.context), value.meta, value.is_parameter, convert(value.attributes)
            return "wrapper", _Wrapper(value.cls, parts, *rest)
        if isinstance(value, Object):
            return "object", _Object(
                value.factory,
                convert(list(value.args)),
                value.uses_new,
                convert(value.state),
                convert(value.items),
                [(convert(key), convert(item)) for key, item in value.entries],
            )
        return "tensor", _Tensor(
            None if value.storage is None else locate(value.storage),
            value.dtype.name,
            value.sizes,
            value.strides,
            value.offset,
            value.device,
            [flag for flag in _FLAGS if getattr(value, flag)],
            convert(value.quantizer),
            value.cls,
            convert(value.attributes),
        )

    return convert(value)


def from_tagged(
    tagged: Tagged, limits: Limits, where: str, find: Callable[[str], Storage] = _no_storage
) -> Value:
    """Invert `to_tagged`. `find` gives the storage that a member holds."""
    try:
        return _Reader(limits, where, find).read(tagged, 0)
    except (ValueError, TypeError, KeyError) as error:
        raise CorruptArchiveError(
            f"{where}: {quote(tagged)} is not a valid value ({error}).", "Save the program again."
        ) from error


class _Reader:
    def __init__(self, limits: Limits, where: str, find: Callable[[str], Storage]) -> None:
        self.limits, self.where, self.find = limits, where, find

    def read(self, tagged: Tagged, depth: int) -> Value:
        if not isinstance(tagged, (list, dict)):
            return tagged
        depth += 1
        self.limits.enforce("nesting", depth, self.where)
        if isinstance(tagged, list):
            return [self.read(item, depth) for item in tagged]
        ((tag, body),) = tagged.items()
        if tag == "tuple":
            return tuple(self.read(item, depth) for item in body)
        if tag == "dict":
            return {self.read(key, depth): self.read(item, depth) for key, item in body}
        if tag == "float":
            return float(msgspec.convert(body, str))
        if tag == "bytes":
            return base64.b64decode(body, validate=True)
        return self.record(tag, body, depth)

    def record(self, tag: str, body: Any, depth: int) -> Value:
        if tag == "global":
            return msgspec.convert(body, Global)
        if tag == "fake":
            return msgspec.convert(body, Fake)
        if tag == "script_object":
            name, state = body
            return ScriptObject(msgspec.convert(name, str), self.read(state, depth))
        if tag == "wrapper":
            wrapper = msgspec.convert(body, _Wrapper)
            parts = {name: self.read(part, depth) for name, part in wrapper.parts.items()}
            context, state = (self.read(v, depth) for v in (wrapper.context, wrapper.attributes))
            return Wrapper(wrapper.cls, parts, context, wrapper.meta, wrapper.is_parameter, state)
        if tag == "object":
            found = msgspec.convert(body, _Object)
            return Object(
                found.factory,
                tuple(self.read(found.args, depth)),
                found.uses_new,
                self.read(found.state, depth),
                self.read(found.items, depth),
                [(self.read(key, depth), self.read(item, depth)) for key, item in found.entries],
            )
        if tag == "tensor":
            return self.tensor(msgspec.convert(body, _Tensor), depth)
        raise ValueError(f"unknown tag {quote(tag)}")

    def tensor(self, found: _Tensor, depth: int) -> Tensor:
        if not set(found.flags) <= set(_FLAGS):
            raise ValueError("unknown tensor flag")
        return Tensor(
            None if found.storage is None else self.find(found.storage),
            DTYPE_BY_NAME[found.dtype],
            found.sizes,
            found.strides,
            found.offset,
            found.device,
            requires_grad="requires_grad" in found.flags,
            is_parameter="is_parameter" in found.flags,
            conj="conj" in found.flags,
            neg="neg" in found.flags,
            quantizer=self.read(found.quantizer, depth),
            cls=found.cls,
            attributes=self.read(found.attributes, depth),
        )
