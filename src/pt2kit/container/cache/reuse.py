"""Finding the members of a new archive that the cache seems to have in earlier ones.

Equal CRCs only make a guess. Whoever uses it must confirm the result with a strong digest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final, NamedTuple

from pt2kit.container.cache.folder import ARCHIVE, Cache, lease
from pt2kit.container.members import Container, Member
from pt2kit.container.payloads import Span
from pt2kit.container.read_plan import fetch_spans
from pt2kit.container.sources import Source
from pt2kit.container.zip_index import damaged, find_index, read_index
from pt2kit.errors import CorruptArchiveError, LimitError, Pt2Error, UnsupportedError
from pt2kit.limits import Limits

#: What is wrong with a file's content, as against a failure to get at it.
UNREADABLE: Final = (CorruptArchiveError, LimitError, UnsupportedError)
_SMALLEST: Final = 1 << 10
#: Around a member's offset lie the descriptor of the one before, and its header without its name.
_DESCRIPTOR: Final = 24
_HEADER: Final = 128


class Copy(NamedTuple):
    """A range of the new file, and where an entry has bytes like it."""

    start: int
    stop: int
    origin: Source
    offset: int


def members_in(source: Source, limits: Limits) -> list[Member]:
    if (index := find_index(source, (0,), source.size)) is None:
        raise damaged(source.label, "it has no zip index")
    container = Container(source.label, limits, verify=True)
    container.size = source.size
    records = read_index(source, index, limits, source.label)
    return list(container.adopt(records, source, None).values())


def find_copies(
    members: list[Member], cache: Cache, limits: Limits, opened: ExitStack
) -> list[Copy]:
    """Match `members` with those of the entries. `opened` keeps each entry that has any."""
    paths = [Path(entry.path) for entry in cache.entries() if entry.path.endswith(ARCHIVE)]
    wanted = list(_pieces(members)) if paths else []
    found: list[tuple[Member, Source, int]] = []
    for path in paths:
        if not wanted:
            break
        with suppress(Pt2Error, OSError), ExitStack() as trying:  # It is damaged, or was removed.
            entry = lease(str(path), path)
            trying.callback(entry.close)
            held = {_likeness(member): member for member in _pieces(members_in(entry, limits))}
            alike = [member for member in wanted if _likeness(member) in held]
            found += [(member, entry, held[_likeness(member)].start()) for member in alike]
            wanted = [member for member in wanted if _likeness(member) not in held]
            if alike:
                opened.push(trying.pop_all())
    fetch_spans(_header_span(member) for member, _, _ in found)
    copies = []
    for member, origin, offset in found:
        assert member.record is not None
        with suppress(*UNREADABLE):
            start = member.start()
            copies.append(Copy(start, start + member.record.stored_size, origin, offset))
    return copies


def _pieces(members: Iterable[Member]) -> Iterator[Member]:
    """Yield what is worth copying. Up to torch 2.7, all weights are in one inner zip file."""
    for member in members:
        inner: Iterable[Member] = [member]
        if member.name.endswith(".pt") and member.size > 1 << 20 and not member.compressed:
            with suppress(*UNREADABLE):
                inner = member.nested().values()
        yield from (one for one in inner if one.size >= _SMALLEST and one.crc)


def _likeness(member: Member) -> tuple[int, ...]:
    assert member.record is not None
    return member.record.method, member.record.stored_size, member.size, member.record.crc


def _header_span(member: Member) -> Span:
    assert member.record is not None
    offset = member.record.offset
    stop = min(offset + _HEADER + len(member.record.raw_name), member.source.size)
    return Span(member.source, max(offset - _DESCRIPTOR, 0), stop)
