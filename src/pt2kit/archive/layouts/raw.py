"""The layout since torch 2.9: a config for each table, and a member for each storage."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Final

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.layouts.torch_save import read_bare, write_bare, write_saved
from pt2kit.archive.storages import Storages
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.gc_pause import paused_gc
from pt2kit.schema import json_io
from pt2kit.schema.dtypes import DTYPE_BY_CODE, STRIDED
from pt2kit.schema.manifest import ProgramEntry, Table
from pt2kit.schema.model import Model
from pt2kit.schema.program import PayloadConfig, PayloadEntry, SymInt, TensorMeta
from pt2kit.schema.tagged import from_tagged, to_tagged
from pt2kit.schema.values import Fake, Object, ScriptObject, Storage, Tensor, Value, Wrapper
from pt2kit.syntax.subclass_pickles import with_attributes, without_attributes
from pt2kit.versions.releases import Release

if TYPE_CHECKING:
    from pt2kit.archive.draft import Draft, Payloads

STOCK_TABLES: Final[tuple[Table, ...]] = ("state", "constants")
_OPAQUE = "opaque_obj_"
_TORCHBIND = "custom_obj_"


def read_config(
    table: Table, text: bytes, entry: ProgramEntry, storages: Storages
) -> dict[str, Value]:
    where = storages.directory.where(paths.config(table, storages.model))
    with paused_gc():
        payloads = json_io.decode(text, PayloadConfig, where).config
    has_pickles = entry.subclasses.get(table) or any(
        payload.use_pickle or payload.path_name.startswith(_OPAQUE) for payload in payloads.values()
    )
    if has_pickles:
        pickles = (payload.path_name for payload in payloads.values() if payload.use_pickle)
        storages.directory.prefetch(zips=(paths.folder(table) + file for file in pickles))
    with nullcontext() if has_pickles else paused_gc():  # Only a pickle is read here.
        return _read_payloads(table, payloads, entry, storages, where)


def _read_payloads(
    table: Table,
    payloads: dict[str, PayloadEntry],
    entry: ProgramEntry,
    storages: Storages,
    where: str,
) -> dict[str, Value]:
    directory = storages.directory
    subclasses = entry.subclasses.get(table, {})
    values: dict[str, Value] = {}
    dtypes: dict[str, object] = {}
    for name, payload in payloads.items():
        member = paths.folder(table) + payload.path_name
        if name in subclasses:
            flattened = from_tagged(subclasses[name], directory.limits, where, storages.at)
            values[name] = with_attributes(flattened, storages.saved(member))
        elif payload.path_name.startswith(_OPAQUE):
            values[name] = read_bare(
                directory.member(member), directory.limits, directory.where(member)
            )
        elif payload.use_pickle:
            values[name] = storages.saved(member)
        else:
            tensor: Value = _read_tensor(payload, storages.at(member), name, where)
            values[name] = tensor
            has_data = isinstance(tensor, Tensor) and tensor.storage is not None
            if has_data and dtypes.setdefault(member, tensor.dtype) != tensor.dtype:
                raise CorruptArchiveError(
                    f"{directory.where(member)}: {quote(name)} reads it as {tensor.dtype.name}, "
                    "and another tensor as another dtype, which torch misreads.",
                    "Save the program again with pt2kit.",
                )
    return values


def _read_tensor(payload: PayloadEntry, storage: Storage, name: str, where: str) -> Tensor | Fake:
    meta = payload.tensor_meta
    if meta is None or meta.layout != STRIDED or meta.dtype not in DTYPE_BY_CODE:
        found = "no description" if meta is None else f"layout {meta.layout}, dtype {meta.dtype}"
        raise CorruptArchiveError(
            f"{where}: {quote(name)} is not a strided tensor of a known dtype ({found}).",
            "If a newer torch wrote the file, upgrade pt2kit.",
        )
    sizes, strides, offset = (
        tuple([number.as_int for number in numbers if number.as_int is not None])
        for numbers in (meta.sizes, meta.strides, (meta.storage_offset,))
    )
    has_data = meta.device.type != "meta" and (storage.data.size > 0 or 0 in sizes)
    if len(sizes) != len(meta.sizes) or len(strides) != len(meta.strides) or not offset:
        if not storage.data.size:
            return Fake(meta, payload.is_param)  # Tracing can leave one among the constants.
        raise CorruptArchiveError(f"{where}: {quote(name)} has data but no fixed shape.")
    return Tensor(
        storage if has_data else None,
        DTYPE_BY_CODE[meta.dtype],
        sizes,
        strides,
        offset[0],
        meta.device,
        meta.requires_grad,
        payload.is_param,
    )


def write_config(table: Table, model: Model, draft: Draft, entry: ProgramEntry) -> bytes:
    """Plan the table's payloads, note its subclasses in `entry`, and return its config."""
    payloads = draft.payloads
    protocol = draft.protocol
    config = dict[str, PayloadEntry]()
    pickled: dict[int, str] = {}
    stem = paths.folder(table) + ("weight_" if table == "state" else "tensor_")
    for name, value in model.table(table).items():
        is_raw = isinstance(value, Tensor) and _fits_config(value, draft.release)
        if is_raw:
            member = payloads.raw(value.storage, stem, value.dtype)
        elif (member := pickled.get(id(value), "")) == "":
            member = pickled[id(value)] = _write_pickled(value, table, stem, payloads, protocol)
        if isinstance(value, Wrapper):
            flattened = to_tagged(without_attributes(value), payloads.location)
            entry.subclasses.setdefault(table, {})[name] = flattened
        is_parameter = getattr(value, "is_parameter", False)
        file = member.removeprefix(paths.folder(table))
        config[name] = PayloadEntry(file, is_parameter, not is_raw, _describe(value))
    return msgspec.json.encode(PayloadConfig(config))


def is_opaque(value: Value) -> bool:
    """Whether a constant is a Python object, neither a tensor nor a torchbind object."""
    if isinstance(value, Object):
        return not (value.factory.module.startswith("torch._") and "_rebuild" in value.factory.name)
    return not isinstance(value, (Tensor, Wrapper, ScriptObject))


def _write_pickled(value: Value, table: Table, stem: str, payloads: Payloads, protocol: int) -> str:
    if table == "constants" and is_opaque(value):
        return payloads.place(write_bare(value, protocol), paths.CONSTANTS + _OPAQUE)
    is_torchbind = isinstance(value, ScriptObject)
    file, storages = write_saved(value, 2 if is_torchbind else protocol, is_torchbind)
    member = payloads.place(file, paths.CONSTANTS + _TORCHBIND if is_torchbind else stem)
    payloads.note_nested(member, storages)
    return member


def _fits_config(tensor: Tensor, release: Release) -> bool:
    if not tensor.is_plain or tensor.dtype.number is None:
        return False
    is_old = not release.has("integer parameters")
    if tensor.is_parameter and not tensor.dtype.is_differentiable and is_old:
        return False  # Torch 2.9 asks for the gradient of every parameter in a config.
    # For a tensor without data, stock torch makes a dense one and takes the view of that.
    return tensor.storage is not None or tensor.extent <= tensor.nbytes


def _describe(value: Value) -> TensorMeta | None:
    if isinstance(value, Wrapper):
        return value.meta if isinstance(value.meta.dtype, int) else None
    if not isinstance(value, Tensor) or value.dtype.number is None:
        return None
    return TensorMeta(
        value.dtype.number,
        tuple([SymInt(None, size) for size in value.sizes]),
        value.requires_grad,
        value.device,
        tuple([SymInt(None, step) for step in value.strides]),
        SymInt(None, value.offset),
        STRIDED,
    )
