"""Opening a zip file or a folder as a set of members."""

from __future__ import annotations

import os
import threading
from typing import IO, cast

from pt2kit.container import records
from pt2kit.container.files import File, access_error, is_url, label_of, path_of, position_of
from pt2kit.container.folder import list_folder
from pt2kit.container.index import Record, find_index, read_index
from pt2kit.container.mapping import FileMap, map_source
from pt2kit.container.member import Member
from pt2kit.container.sniff import not_an_archive
from pt2kit.container.source import Source, open_object, open_path
from pt2kit.errors import Pt2Error
from pt2kit.limits import DEFAULT_LIMITS, Limits

_FREE_INFLATION = 64 << 20


class Container:
    """An open zip file or folder. Any number of threads may read from it."""

    def __init__(self, label: str, local_path: str | None, limits: Limits, verify: bool) -> None:
        self.label = label
        """What messages call it."""
        self.local_path = local_path
        """The absolute path of the file or folder, if it was opened by one."""
        self.limits = limits
        self.verify = verify
        self.members: dict[str, Member] = {}
        """By normalised name, in file order."""
        self.size = 0
        self.lock = threading.Lock()
        self._source: Source | None = None
        self._inflated = 0

    @property
    def has_checksums(self) -> bool:
        """False for a folder."""
        return self._source is not None

    def map(self) -> FileMap | None:
        """A fresh copy-on-write mapping of the file, or None where there can be none."""
        return None if self._source is None else map_source(self._source)

    def close(self) -> None:
        """Release the file. Mappings live on, and a caller's file object stays open."""
        if self._source is not None:
            self._source.close()
        else:
            for member in self.members.values():
                member.source.close()

    def __enter__(self) -> Container:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Container {self.label}, {len(self.members):,} members>"

    def adopt(
        self, found: dict[str, Record], source: Source, parent: Member | None
    ) -> dict[str, Member]:
        """Make members of an index. Inner zips share one allowance, or ratios would multiply."""
        inflated = self._inflated + sum(
            record.size for record in found.values() if record.method != records.STORED
        )
        if inflated > _FREE_INFLATION:
            where = self.label if parent is None else parent.where
            self.limits.enforce("inflation_ratio", -(-inflated // self.size), where)
        self._inflated = inflated
        return {name: Member(self, parent, name, source, record) for name, record in found.items()}

    def _read_zip(self, source: Source, position: int) -> None:
        self._source, self.size = source, source.size
        # Like zipfile, also find an archive whose file object was never rewound.
        index = find_index(source, (0, position), source.size)
        if index is None:
            raise not_an_archive(source, position if position < source.size else 0)
        self.members = self.adopt(read_index(source, index, self.limits, self.label), source, None)

    def _read_folder(self, path: str) -> None:
        for name, source in list_folder(path, self.limits).items():
            self.members[name] = Member(self, None, name, source, None)
            self.size += source.size


def open_container(f: File, *, limits: Limits = DEFAULT_LIMITS, verify: bool = True) -> Container:
    """Open a zip file, a pipe, an unpacked folder or a URL, reading only its index."""
    path = path_of(f, "read")
    if path is not None and os.path.isdir(path):
        container = Container(path, os.path.abspath(path), limits, verify)
        container._read_folder(path)
        return container
    position = (position_of(f) or 0) if path is None else 0
    source = open_source(f, path, magic=b"PK")
    local_path = os.path.abspath(path) if path is not None and os.path.isfile(path) else None
    container = Container(source.label, local_path, limits, verify)
    try:
        container._read_zip(source, position)
    except BaseException:
        source.close()
        raise
    return container


def open_source(f: File, path: str | None, *, magic: bytes) -> Source:
    """A long stream that does not begin with `magic` is cut short."""
    if path is not None and is_url(path):
        from pt2kit.container.remote import open_url

        return open_url(path, magic)
    try:
        return open_object(cast("IO[bytes]", f), magic) if path is None else open_path(path, magic)
    except Pt2Error:
        raise
    except Exception as error:
        raise access_error(label_of(f) if path is None else path, "read", error) from error
