"""Filling many buffers at once, as fast as the disk or the network allows."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import NamedTuple

from pt2kit.container.crc import crc32, join_crcs
from pt2kit.container.members import Member
from pt2kit.container.payloads import Window, crc_of
from pt2kit.container.read_plan import GAP, PARALLEL, PART, allowed_gap, fetch
from pt2kit.container.threads import OnBytes, Task, run_tasks, usable_cores
from pt2kit.gc_pause import paused_gc

_STEP = 512 << 10  # Read, then checked while it is still in the processor's cache.
_LONGEST_REQUEST = 32 << 20
_POPULATE_WRITE = 23  # Linux 5.14 and later.
_WORTHWHILE = 64 << 10

#: For memory that a read cannot reach, such as a device's. Given an offset and a size of at most
#: `PART`, it lends a buffer whose content goes there when the block ends.
Staged = Callable[[int, int], AbstractContextManager[memoryview]]


class _Job:
    """A member to fill. Threads share a big one by parts, each with a CRC of its own."""

    __slots__ = ("crcs", "is_checked", "member", "outer", "target")

    def __init__(self, member: Member, target: memoryview | Staged) -> None:
        if isinstance(target, memoryview):
            if target.nbytes != member.size or (target.readonly and member.size):
                raise ValueError(f"{member.where} needs a writable buffer of {member.size:,} bytes")
            target = target.cast("B") if member.size else memoryview(bytearray())
        self.member, self.target = member, target
        #: The member around this one, whose CRC is worked out from those of its parts.
        self.outer = member.unchecked_outer()
        self.is_checked = False
        offsets = [0] if member.compressed else range(0, member.size or 1, PART)
        self.crcs = dict.fromkeys(offsets, (0, 0))

    def prepare(self) -> None:
        member = self.member
        self.is_checked = member.guard() is member if self.outer else member.prepare_read()

    def span(self, offset: int) -> tuple[int, int]:
        """Where a part lies. That of a member with only one includes the header."""
        if len(self.crcs) == 1:
            return self.member.span(GAP)
        start = self.member.start()
        return start + offset, start + min(offset + PART, self.member.size)

    def fill(self, offset: int) -> int:
        if self.member.compressed:
            return self._inflate()
        size = min(PART, self.member.size - offset)
        if isinstance(self.target, memoryview):
            crc = self._read(offset, self.target[offset : offset + size], is_fresh=True)
        else:
            with self.target(offset, size) as view:
                crc = self._read(offset, view, is_fresh=False)
        self.crcs[offset] = crc, size
        return size

    def _inflate(self) -> int:
        done = 0
        for chunk in self.member.chunks():
            if isinstance(self.target, memoryview):
                self.target[done : done + len(chunk)] = chunk
            else:
                with self.target(done, len(chunk)) as view:
                    view[:] = chunk
            done += len(chunk)
        return done

    def finish(self) -> None:
        if self.is_checked and not self.member.compressed:  # Inflating checks it.
            self.member.accept(join_crcs(self.crcs.values()))

    def _read(self, offset: int, view: memoryview, is_fresh: bool) -> int:
        source, start, crc = self.member.source, self.member.start() + offset, 0
        needs_crc = self.is_checked or self.outer is not None
        step = source.step if source.remote else _STEP if needs_crc else PART
        for done in range(0, len(view), step):
            piece = view[done : done + step]
            if is_fresh:
                populate(piece)
            source.read_into(start + done, piece)
            crc = crc32(piece, crc) if needs_crc else 0
        return crc


def read_into(
    jobs: Sequence[tuple[Member, memoryview | Staged]], on_bytes: OnBytes | None = None
) -> None:
    """Fill each buffer with its whole member, checking CRCs.

    `on_bytes` is told of each further amount that is done, on the caller's thread. After a failure
    of a remote read, a thread may still be writing to a buffer.
    """
    with paused_gc():
        made = [_Job(member, target) for member, target in jobs]
    for job in made:  # Members that lean on one outer CRC would otherwise each check it at once.
        job.prepare()
    fetch((job.member for job in made if len(job.crcs) > 1), first=0)  # Their headers.
    is_remote = any(job.member.source.remote for job in made)
    total = sum(job.member.size for job in made)
    # Each request waits for its first byte, so a long read takes fewer and longer ones.
    longest = min(max(total // (2 * PARALLEL), PART), _LONGEST_REQUEST) if is_remote else PART
    tasks: list[Task] = [partial(_fill_run, run) for run in _runs(made, longest)]
    run_tasks(tasks, _workers(made, is_remote, total), on_bytes, can_abandon=is_remote)
    for job in made:
        job.finish()
    _check_outer_members(made)


def _workers(jobs: list[_Job], is_remote: bool, total: int) -> int:
    if not all(job.member.source.concurrent for job in jobs):
        return 1
    if is_remote:
        return PARALLEL
    # A thread that waits for a device leaves its core to another.
    is_staged = any(not isinstance(job.target, memoryview) for job in jobs)
    return min(usable_cores() + is_staged, PARALLEL, total // PART)


class _Part(NamedTuple):
    start: int
    stop: int
    job: _Job
    offset: int


def _runs(jobs: list[_Job], longest: int) -> Iterator[list[_Part]]:
    """Neighbours in the file, in groups that are worth one task and one request."""
    parts = [_Part(*job.span(offset), job, offset) for job in jobs for offset in job.crcs]
    run: list[_Part] = []
    for part in sorted(parts, key=lambda part: (id(part.job.member.source), part.start)):
        if run and (
            part.job.member.source is not run[0].job.member.source
            or part.start - run[-1].stop > allowed_gap(part.stop - part.start)
            or part.stop - run[0].start > longest
        ):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _fill_run(run: list[_Part]) -> int:
    with run[0].job.member.source.expecting(run[0].start, run[-1].stop):
        return sum(part.job.fill(part.offset) for part in run)


def _check_outer_members(jobs: list[_Job]) -> None:
    inside: dict[Member, list[tuple[int, int, int]]] = {}
    for job in jobs:
        if job.outer is not None:
            parts = [(job.member.start() + at, size, crc) for at, (crc, size) in job.crcs.items()]
            inside.setdefault(job.outer, []).extend(parts)
    check_from_parts(inside)


def check_from_parts(members: Mapping[Member, Iterable[tuple[int, int, int]]]) -> None:
    """Each part has its offset in the source, its size and its CRC. Only the rest is read."""
    layouts = {member: list(_layout(member, parts)) for member, parts in members.items()}
    fetch(part for parts in layouts.values() for part in parts if isinstance(part, Window))
    for member, parts in layouts.items():
        member.accept(join_crcs((crc_of(p), p.size) if isinstance(p, Window) else p for p in parts))


def _layout(
    member: Member, parts: Iterable[tuple[int, int, int]]
) -> Iterator[Window | tuple[int, int]]:
    """From its start to its end: each gap, and the CRC and size of each part."""
    position = member.start()
    for start, size, crc in sorted(parts):
        if start >= position:
            yield Window(member.source, position, start - position)
            yield crc, size
            position = start + size
    yield Window(member.source, position, member.start() + member.size - position)


def populate(view: memoryview) -> None:
    """Get a buffer's pages in one call, as faulting them in singly is half the cost of a read.

    Huge pages are faster still at times, but in a virtual machine often several times slower.
    """
    if len(view) < _WORTHWHILE or (madvise := _madvise()) is None:
        return
    import ctypes

    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    skip = -address % mmap.PAGESIZE
    length = (len(view) - skip) // mmap.PAGESIZE * mmap.PAGESIZE
    madvise(address + skip, length, _POPULATE_WRITE)  # Only advice, so a refusal does not matter.


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    try:
        import ctypes

        function = ctypes.CDLL(None).madvise
    except (ImportError, OSError, AttributeError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
