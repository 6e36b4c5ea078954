"""Filling many buffers at once, as fast as the disk or the network allows."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from pt2kit.container.crc import crc32, join_crcs
from pt2kit.container.members import Member
from pt2kit.container.threads import OnBytes, Task, run_tasks, usable_cores
from pt2kit.gc_pause import paused_gc

_PART = 8 << 20  # One thread's share of a big member, and one request to a server.
_STEP = 512 << 10  # Read, then checked while it is still in the processor's cache.
_GAP = 64 << 10  # Unwanted bytes that cost less than another request.
_MOST_THREADS = 16
_POPULATE_WRITE = 23  # Linux 5.14 and later.
_WORTHWHILE = 64 << 10


class _Job(NamedTuple):
    member: Member
    view: memoryview


class _Parts:
    """A stored member that several threads fill, each with a CRC of its own part."""

    def __init__(self, job: _Job) -> None:
        self._member, self._view = job
        self._checking = False
        self._crcs = dict.fromkeys(range(0, job.member.size, _PART), (0, 0))

    def prepare(self) -> int:
        self._member.start()
        self._checking = self._member.prepare_read()
        return 0

    def tasks(self) -> list[Task]:
        return [partial(self._fill, offset) for offset in self._crcs]

    def _fill(self, offset: int) -> int:
        view = self._view[offset : offset + _PART]
        self._crcs[offset] = _fill(self._member, offset, view, self._checking), len(view)
        return len(view)

    def finish(self) -> None:
        if self._checking:
            self._member.accept(join_crcs(self._crcs.values()))


def read_into(jobs: Sequence[tuple[Member, memoryview]], on_bytes: OnBytes | None = None) -> None:
    """Fill each buffer with its whole member, checking CRCs.

    `on_bytes` is told of each further amount that is done, on the caller's thread.
    """
    with paused_gc():
        flat = [_flatten(member, view) for member, view in jobs]
    workers = _workers([job.member for job in flat])
    big: list[_Parts] = []
    whole: list[_Job] = []
    for job in flat:
        if job.member.size > _PART and not job.member.compressed:
            big.append(_Parts(job))
        else:
            whole.append(job)
    # Members that lean on one outer CRC would otherwise each check it, all at once.
    for member, _ in flat:
        if member.parent is not None:
            member.prepare_read()
    remote = any(member.source.remote for member, _ in flat)
    run_tasks([parts.prepare for parts in big], workers if remote else 1)
    tasks: list[Task] = [partial(_fill_run, run) for run in _runs(whole)]
    run_tasks(tasks + [task for parts in big for task in parts.tasks()], workers, on_bytes)
    for parts in big:
        parts.finish()


def _flatten(member: Member, view: memoryview) -> _Job:
    if view.nbytes != member.size or (view.readonly and member.size):
        raise ValueError(f"{member.where} needs a writable buffer of {member.size:,} bytes")
    return _Job(member, view.cast("B") if member.size else memoryview(bytearray()))


def _workers(members: list[Member]) -> int:
    if any(member.source.remote for member in members):
        return _MOST_THREADS
    if not all(member.source.concurrent for member in members):
        return 1
    return min(usable_cores(), _MOST_THREADS, sum(member.size for member in members) // _PART)


def _runs(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Neighbours in the file, in groups that are worth one task and one request."""
    run: list[_Job] = []
    first = last = 0
    for job in sorted(jobs, key=lambda job: (id(job.member.source), job.member.span(_GAP))):
        start, stop = job.member.span(_GAP)
        if run and (
            job.member.source is not run[0].member.source
            or start - last > _GAP
            or stop - first > _PART
        ):
            yield run
            run = []
        if not run:
            first = start
        run.append(job)
        last = stop
    if run:
        yield run


def _fill_run(run: list[_Job]) -> int:
    start, stop = run[0].member.span(_GAP)[0], run[-1].member.span(_GAP)[1]
    run[0].member.source.expect(start, min(stop, start + _PART + _GAP))
    for member, view in run:
        if member.compressed:
            done = 0
            for chunk in member.chunks():
                view[done : done + len(chunk)] = chunk
                done += len(chunk)
        elif member.prepare_read():
            member.accept(_fill(member, 0, view, checking=True))
        else:
            _fill(member, 0, view, checking=False)
    return sum(member.size for member, _ in run)


def _fill(member: Member, offset: int, view: memoryview, checking: bool) -> int:
    """Fill `view` from `offset` of a stored member. Return its CRC if `checking`."""
    source, start = member.source, member.start() + offset
    source.expect(start, start + len(view))
    if not checking:
        populate(view)
        source.read_into(start, view)
        return 0
    crc = 0
    for done in range(0, len(view), _STEP):
        piece = view[done : done + _STEP]
        populate(piece)
        source.read_into(start + done, piece)
        crc = crc32(piece, crc)
    return crc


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
