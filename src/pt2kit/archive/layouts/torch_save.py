"""The members that are files of torch's own: ``torch.save`` zips and bare pickles."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from pt2kit.container import Buffer, Member, open_container
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.limits import Limits
from pt2kit.schema.values import Storage, Value
from pt2kit.syntax.pickle_calls import StorageUse
from pt2kit.syntax.pickle_reader import read_next, read_pickle
from pt2kit.syntax.pickle_writer import write_pickle

if TYPE_CHECKING:
    from pt2kit.container import Zip

_PICKLE = "data.pkl"


def split_saved(members: dict[str, Member], where: str) -> dict[str, Member]:
    """The members of a ``torch.save`` zip, by their names below its root folder."""
    inner = {name.partition("/")[2]: member for name, member in members.items()}
    if _PICKLE not in inner or len(inner) != len(members):
        raise CorruptArchiveError(f"{where}: is not a torch.save file.", "Save the program again.")
    return inner


def check_byte_order(member: Member | None, where: str) -> None:
    if member is not None and (member.size > 16 or member.read().strip() != b"little"):
        raise UnsupportedError(
            f"{where}: the data is not little-endian.", "Save it again on a little-endian machine."
        )


def read_saved(
    inner: dict[str, Member], storage: Callable[[str, Member], Storage], limits: Limits, where: str
) -> Value:
    """Read the value of a ``torch.save`` file. `storage` gives the record for a key's member."""
    check_byte_order(inner.get("byteorder"), where)
    limits.enforce("json_bytes", inner[_PICKLE].size, where)
    data = inner[_PICKLE].read()
    return read_pickle(data, lambda key: storage(key, inner[f"data/{key}"]), limits, where)


def write_saved(
    value: Value, protocol: int, torchscript: bool = False
) -> tuple[Zip, list[Storage]]:
    """The file, and the storages under its keys 0, 1 and so on."""
    from pt2kit.container.zip_writer import Entry, Zip

    data, storages = write_pickle(value, protocol, torchscript=torchscript)
    entries = [
        Entry(f"archive/{_PICKLE}", Buffer(data)),
        Entry("archive/byteorder", Buffer(b"little")),
        *(Entry(f"archive/data/{key}", storage.data) for key, storage in enumerate(storages)),
        Entry("archive/version", Buffer(b"3\n")),
    ]
    return Zip(entries), storages


def write_bare(value: Value, protocol: int) -> Buffer:
    return Buffer(write_pickle(value, protocol, is_bare=True)[0])


def read_in_memory(data: bytes, limits: Limits, where: str) -> Value:
    """The value in a ``torch.save`` file that another document embeds."""
    if not data.startswith(b"PK"):
        return _read_old_storage(data, limits, where)
    storages: dict[str, Storage] = {}
    with open_container(io.BytesIO(data), limits=limits) as container:
        return read_saved(
            split_saved(container.members, where),
            lambda key, part: storages.setdefault(key, Storage(Buffer(part.read()))),
            limits,
            where,
        )


def read_bare(member: Member, limits: Limits, where: str) -> Value:
    def embedded(data: bytes) -> Value:
        return read_in_memory(data, limits, where)

    limits.enforce("json_bytes", member.size, where)
    return read_pickle(member.read(), dict[str, Storage]().__getitem__, limits, where, embedded)


def _read_old_storage(data: bytes, limits: Limits, where: str) -> StorageUse:
    """A storage in the format before zip: five pickles, the fourth naming it, then its bytes."""
    stream = io.BytesIO(data)
    storage = Storage(Buffer(b""))
    use = [read_next(stream, len(data), lambda _: storage, limits, where) for _ in range(5)][3]
    if not isinstance(use, StorageUse):
        raise CorruptArchiveError(
            f"{where}: embeds data that is no tensor.", "Save the program again."
        )
    storage.data = Buffer(data[stream.tell() + 8 :])  # After the count of its elements.
    return use
