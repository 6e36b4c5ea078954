"""Inert values to the pickle stream that stock torch expects. Equal values give equal bytes."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable

import msgspec

from pt2kit.container import read_all
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.values import (
    ORDERED_DICT,
    Fake,
    Global,
    Object,
    ScriptObject,
    Storage,
    Tensor,
    Value,
    Wrapper,
    tensors_in,
)
from pt2kit.syntax import pickle_calls as recipes
from pt2kit.syntax.pickle_calls import rebuilder
from pt2kit.syntax.subclass_pickles import stock_pickle

_NO_HOOKS = Object(ORDERED_DICT)
#: The format before zip has no untyped storages.
_BYTE_STORAGE = Global("torch", "ByteStorage")
_FITS_A_LINE = re.compile(r"[\w.]+", re.ASCII)


class _StorageId(msgspec.Struct):
    fields: tuple[Value, ...]


def write_pickle(
    value: Value,
    protocol: int = 2,
    *,
    torchscript: bool = False,
    is_bare: bool = False,
) -> tuple[bytes, list[Storage]]:
    """The stream, and the storages whose keys in it are 0, 1 and so on.

    `torchscript` selects the dialect of torchbind payloads. A bare pickle has nowhere to keep
    storages, so it embeds them.
    """
    writer = _Writer(value, torchscript, is_bare)
    writer.out += b"\x80" + bytes([max(protocol, 2)])  # Later protocols read these opcodes too.
    writer.write(value)
    return bytes(writer.out + b"."), list(writer.keys)


class _Writer:
    def __init__(self, root: Value, torchscript: bool, is_bare: bool) -> None:
        self.torchscript, self.is_bare = torchscript, is_bare
        self.embedded: dict[Storage, Object] = {}
        self.out = bytearray()
        self.keys: dict[Storage, str] = {}
        self.memo: dict[object, int] = {}
        self.dtypes: dict[Storage | None, set[str]] = {}
        for tensor in tensors_in(root):
            self.dtypes.setdefault(tensor.storage, set()).add(tensor.dtype.name)

    def write(self, value: Value) -> None:
        kind, out = type(value), self.out
        if value is None:
            out += b"N"
        elif kind is bool:
            out += b"\x88" if value else b"\x89"
        elif kind is int:
            self.integer(value)
        elif kind is float:
            out += b"G" + struct.pack(">d", value)
        elif kind is str:
            data = value.encode("utf-8", "surrogatepass")
            out += b"X" + struct.pack("<I", len(data)) + data
        elif kind is bytes:
            self.object(Object(recipes.ENCODE, (value.decode("latin1"), "latin1")))
        elif kind is tuple:
            self.group(value, b"t")
        elif kind is list:
            out += b"]"
            self.group(value, b"e")
        elif kind is dict:
            out += b"}"
            self.entries(value.items())
        elif kind is _StorageId:
            self.write(value.fields)
            out += b"Q"
        elif value is _NO_HOOKS:
            self.object(value)
        else:
            self.remembered(value)

    def integer(self, value: int) -> None:
        if -(1 << 31) <= value < 1 << 31:
            self.out += b"J" + struct.pack("<i", value)
            return
        # TorchScript reads only longs of eight bytes.
        size = 8 if -(1 << 63) <= value < 1 << 63 else value.bit_length() // 8 + 1
        self.out += b"\x8a" + bytes([size]) if size < 256 else b"\x8b" + struct.pack("<i", size)
        self.out += value.to_bytes(size, "little", signed=True)

    def group(self, items: Iterable[Value], opcode: bytes) -> None:
        self.out += b"("
        for item in items:
            self.write(item)
        self.out += opcode

    def entries(self, entries: Iterable[tuple[Value, Value]]) -> None:
        self.group((part for entry in entries for part in entry), b"u")

    def remembered(self, value: Value) -> None:
        """Write a record once, so that one object comes back as one object."""
        if value in self.memo:
            self.out += b"j" + struct.pack("<I", self.memo[value])
            return
        if isinstance(value, Global) and "." not in value.name:
            self.name(value)
        else:
            self.object(value if isinstance(value, Object) else self.recipe(value))
        self.out += b"r" + struct.pack("<I", self.memo.setdefault(value, len(self.memo)))

    def name(self, name: Global) -> None:
        if _FITS_A_LINE.fullmatch(name.module) and _FITS_A_LINE.fullmatch(name.name):
            self.out += f"c{name.module}\n{name.name}\n".encode()
        else:
            self.write(name.module)
            self.write(name.name)
            self.out += b"\x93"

    def object(self, value: Object) -> None:
        self.write(value.factory)
        self.write(value.args)
        self.out += b"\x81" if value.uses_new else b"R"
        if value.items:
            self.group(value.items, b"e")
        if value.entries:
            self.entries(value.entries)
        if value.state is not None:
            self.write(value.state)
            self.out += b"b"

    def recipe(self, value: Value) -> Object:
        if isinstance(value, Global):
            owner, _, attribute = value.name.rpartition(".")
            return Object(recipes.GETATTR, (Global(value.module, owner), attribute))
        if isinstance(value, Fake):
            return Object(
                recipes.FAKE_TENSOR, (msgspec.json.encode(value.meta), value.is_parameter)
            )
        if isinstance(value, ScriptObject):
            if self.torchscript:
                module, _, name = value.class_name.rpartition(".")
                return Object(Global(module, name), uses_new=True, state=value.state)
            return Object(
                recipes.SCRIPT_OBJECT, uses_new=True, state=(value.state, value.class_name)
            )
        if isinstance(value, Wrapper):
            return _by_unflattening(value) if value.attributes is None else stock_pickle(value)
        return self.tensor(value)

    def tensor(self, tensor: Tensor) -> Object:
        as_parameter = tensor.is_parameter and tensor.cls is None
        # torch casts a subclass, and if autograd saw that it would be no leaf. So it is told later.
        is_late = tensor.cls and tensor.requires_grad and isinstance(tensor.attributes or {}, dict)
        data = self.view(tensor, tensor.requires_grad and not as_parameter and not is_late)
        if as_parameter:
            args = (data, tensor.requires_grad, _NO_HOOKS)
            if tensor.attributes:
                return Object(rebuilder("parameter_with_state"), (*args, tensor.attributes))
            return Object(rebuilder("parameter"), args)
        if tensor.cls or tensor.attributes:
            cls, state = tensor.cls or recipes.PLAIN_TENSOR, tensor.attributes or {}
            state = state | {"requires_grad": True} if is_late else state
            return Object(recipes.FROM_TYPE, (data.factory, cls, data.args, state))
        return data

    def view(self, tensor: Tensor, requires_grad: bool) -> Object:
        storage, dtype = tensor.storage, tensor.dtype
        named_dtype, shape = Global("torch", dtype.name), (tensor.sizes, tensor.strides)
        if storage is None:
            return Object(rebuilder("meta_tensor_no_storage"), (named_dtype, *shape, requires_grad))
        count, spare = divmod(storage.data.size, dtype.itemsize)
        is_typed = dtype.storage is not None and not spare and len(self.dtypes[storage]) == 1
        untyped = _BYTE_STORAGE if self.is_bare else recipes.UNTYPED_STORAGE
        kind = Global("torch", dtype.storage or "") if is_typed else untyped
        key = self.keys.setdefault(storage, str(len(self.keys)))
        size = count if is_typed else storage.data.size
        fields = ("storage", kind, key, device_text(tensor.device), size)
        if self.is_bare and storage not in self.embedded:
            data = _old_storage_file(fields, key, size) + read_all(storage.data)
            self.embedded[storage] = Object(recipes.FROM_BYTES, (data,))
        place = self.embedded.get(storage) or _StorageId(fields)
        head, tail = (place, tensor.offset, *shape), (requires_grad, _NO_HOOKS)
        if tensor.quantizer:
            return Object(rebuilder("qtensor"), (*head, tensor.quantizer, *tail))
        flags = {name: True for name in ("conj", "neg") if getattr(tensor, name)}
        extra = (flags,) if flags else ()
        if is_typed:
            return Object(rebuilder("tensor_v2"), (*head, *tail, *extra))
        return Object(rebuilder("tensor_v3"), (*head, *tail, named_dtype, *extra))


def _old_storage_file(fields: tuple[Value, ...], key: str, count: int) -> bytes:
    """All but the data of a storage in the format before zip, the only one that 2.16 embeds."""
    magic, version = 0x1950A86A20F9469CFC6C, 1001
    machine = {"protocol_version": version, "little_endian": True}
    parts = (magic, version, machine, _StorageId((*fields, None)), [key])
    return b"".join(write_pickle(part)[0] for part in parts) + struct.pack("<q", count)


def _by_unflattening(wrapper: Wrapper) -> Object:
    """For a subclass whose attributes are not known, or cannot be pickled."""
    meta, cls = wrapper.meta, wrapper.cls
    sizes, strides = (tuple(n.as_int for n in numbers) for numbers in (meta.sizes, meta.strides))
    tensor = Object(
        Global(cls.module, f"{cls.name}.__tensor_unflatten__"),
        (wrapper.parts, wrapper.context, Object(Global("torch", "Size"), (sizes,)), strides),
    )
    if wrapper.is_parameter:
        return Object(rebuilder("parameter"), (tensor, meta.requires_grad, _NO_HOOKS))
    return tensor
