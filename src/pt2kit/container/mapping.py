"""Members as views of a private, copy-on-write mapping of their file."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from functools import partial

from pt2kit.container.crc import crc32, join_crcs
from pt2kit.container.members import Container, Member
from pt2kit.container.sources import Source
from pt2kit.container.threads import OnBytes, Task, run_tasks, usable_cores

_ALIGNMENT = 16  # The widest element is a complex128.
_PART = 16 << 20
_CHECK_THREADS = 8
_PREFETCH_THREADS = 8  # They wait on the disk, so the number of cores does not matter.
_PREFETCH_STEP = 2 << 20


class FileMap:
    """One mapping. Writes to its views reach neither the file nor any other mapping.

    It is unmapped when it and the last of its views are gone.
    """

    def __init__(self, source: Source, mapping: mmap.mmap) -> None:
        self._source = source
        self._memory = memoryview(mapping)

    def view(self, member: Member) -> memoryview | None:
        """The member's bytes, unchecked; None if they are compressed or unaligned."""
        if not self._holds(member) or member.start() % _ALIGNMENT:
            return None
        return self._bytes(member)

    def check(self, members: Iterable[Member], on_bytes: OnBytes | None = None) -> None:
        """Check CRCs through the mapping, so do it before writing to any view.

        Unless ``verify=False``, the amounts given to `on_bytes` add up to the members' sizes.
        """
        members = [member for member in members if member.container.verify]
        guards = dict.fromkeys(filter(None, (member.pending_guard() for member in members)))
        crcs = {guard: _empty_parts(guard) for guard in guards if self._holds(guard)}
        tasks: list[Task] = [
            partial(self._check_part, guard, offset, parts)
            for guard, parts in crcs.items()
            for offset in parts
        ]
        tasks += [partial(check_by_reading, guard) for guard in guards if guard not in crcs]
        owed = sum(member.size for member in members)

        def report(count: int) -> None:
            nonlocal owed
            count = min(count, owed)  # An outer member that stands in is bigger than its parts.
            owed -= count
            if on_bytes is not None and count:
                on_bytes(count)

        worthwhile = sum(guard.size for guard in guards) // _PART
        run_tasks(tasks, min(usable_cores(), _CHECK_THREADS, worthwhile), report)
        for guard, parts in crcs.items():
            guard.start()  # An empty member has no part that would have read its header.
            guard.accept(join_crcs(parts.values()))
        report(owed)

    def prefetch(self, members: Iterable[Member]) -> None:
        """Pull members into the page cache with large parallel reads, which beat page faults."""
        spans = sorted(
            (member.start(), member.start() + member.size)
            for member in members
            if self._holds(member)
        )
        tasks = [
            partial(self._pull, offset, min(offset + _PART, stop))
            for start, stop in spans
            for offset in range(start, stop, _PART)
        ]
        worthwhile = sum(stop - start for start, stop in spans) // _PREFETCH_STEP
        run_tasks(tasks, min(_PREFETCH_THREADS, worthwhile))

    def _holds(self, member: Member) -> bool:
        return member.source is self._source and not member.compressed

    def _bytes(self, member: Member) -> memoryview:
        start = member.start()
        return self._memory[start : start + member.size]

    def _check_part(self, member: Member, offset: int, parts: dict[int, tuple[int, int]]) -> int:
        part = self._bytes(member)[offset : offset + _PART]
        parts[offset] = crc32(part, 0), len(part)
        return len(part)

    def _pull(self, start: int, stop: int) -> int:
        scratch = memoryview(bytearray(min(_PREFETCH_STEP, stop - start)))
        for offset in range(start, stop, _PREFETCH_STEP):
            self._source.read_into(offset, scratch[: stop - offset])
        return stop - start


def _empty_parts(member: Member) -> dict[int, tuple[int, int]]:
    return dict.fromkeys(range(0, member.size, _PART), (0, 0))


def check_by_reading(member: Member) -> int:
    member.check()
    return member.size


def map_file(container: Container) -> FileMap | None:
    """A fresh mapping of the container's file, or None where there can be none."""
    source = container.source
    if source is None or (fd := source.fileno()) is None:
        return None
    try:
        return FileMap(source, mmap.mmap(fd, source.size, access=mmap.ACCESS_COPY))
    except (OSError, ValueError, OverflowError):  # Not every file system can be mapped.
        return None
