"""The extra files that loaded modules keep, since their archive is closed and may be replaced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec

from pt2kit.archive.extra_files import ExtraKind, decode_extra
from pt2kit.archive.reader import Reader
from pt2kit.container.crc import crc32
from pt2kit.container.mapping import map_file
from pt2kit.container.members import Member
from pt2kit.container.read_plan import read_ahead
from pt2kit.errors import CorruptArchiveError, LimitError

#: A smaller file is read in less time than a mapping is worth.
_WORTH_MAPPING: Final = 1 << 20


class _Extra(msgspec.Struct, frozen=True):
    data: bytes | memoryview
    kind: ExtraKind
    where: str
    #: What the data must still be checked against.
    crc: int | None = None

    def decoded(self) -> Any:
        data = bytes(self.data)
        if self.crc is not None and crc32(data, 0) != self.crc:
            raise CorruptArchiveError(f"{self.where}: has the wrong CRC.")
        return decode_extra(data, self.kind, self.where)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Extra, (bytes(self.data), self.kind, self.where, self.crc)


class ExtraFiles(Mapping[str, Any]):
    """Text, bytes and JSON values by name. Each look-up decodes anew, so no caller sees another's.

    A file that could not be read raises when it is looked up, as the model runs without it.
    """

    def __init__(self, reader: Reader, *, mmap: bool) -> None:
        members = reader.extra_members
        views = {name: _view(member) if mmap else None for name, member in members.items()}
        with read_ahead(member for name, member in members.items() if views[name] is None):
            self._files = {name: _kept(reader, name, view) for name, view in views.items()}

    def __getitem__(self, name: str) -> Any:
        file = self._files[name]
        if isinstance(file, _Extra):
            return file.decoded()
        raise type(file)(file.problem, file.remedy)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __deepcopy__(self, memo: Any) -> ExtraFiles:
        return self

    def __repr__(self) -> str:
        return f"<extra files {list(self)}>"


def _view(member: Member) -> memoryview | None:
    file = map_file(member.container) if member.size >= _WORTH_MAPPING else None
    return None if file is None else file.view(member)


def _kept(
    reader: Reader, name: str, view: memoryview | None
) -> _Extra | CorruptArchiveError | LimitError:
    member = reader.extra_members[name]
    kind = reader.manifest.extra_files.get(name)
    where = reader.directory.where(member.name)
    try:
        if kind == "json":
            reader.limits.enforce("json_bytes", member.size, where)
        if view is None:
            return _Extra(member.read(), kind, where)
        return _Extra(view, kind, where, member.crc if member.container.verify else None)
    except (CorruptArchiveError, LimitError) as error:
        return type(error)(error.problem, error.remedy)  # Its traceback would hold the archive.
