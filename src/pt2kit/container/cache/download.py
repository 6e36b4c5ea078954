"""An entry in the making: a file that threads fill in any order, and a later call can go on with.

Its note has a line for each piece that came from the server, with the stamp of the version
and the piece's CRC.
"""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Final, NamedTuple

from pt2kit.container import system
from pt2kit.container.cache.folder import PARTIAL, Cache, CachedFile, lease, note_of
from pt2kit.container.cache.reuse import Copy
from pt2kit.container.crc import crc32
from pt2kit.container.output import write_fully
from pt2kit.container.payloads import Window, crc_of
from pt2kit.container.read_plan import PARALLEL, PART
from pt2kit.container.sources import Source
from pt2kit.container.threads import Lookahead
from pt2kit.container.zip_format import DIGEST_DIGITS
from pt2kit.limits import Progress

_PIECE: Final = 1 << 20
_ENOUGH_TO_TELL: Final = 16 << 20


class Digests(NamedTuple):
    """The SHA-256 of a file, and of all but the digits that may end it."""

    whole: str
    sealed: str = ""


class _Step(NamedTuple):
    """A range of the file, and what brings it there. None if it is there already."""

    start: int
    stop: int
    fill: Callable[[int, int], None] | None


class Download:
    """The partial file of one source. Only the holder of its turn may make it."""

    def __init__(
        self, cache: Cache, key: str, stamp: str, label: str, progress: Progress | None
    ) -> None:
        self._stamp = stamp
        self._cache = cache
        self._label = label
        self._progress = progress
        self._path = cache.path / f"{key}{PARTIAL}"
        self._lock = threading.Lock()
        self._lease: CachedFile | None = None
        with cache.writing():
            while self._lease is None:  # A prune may come between the two.
                self._path.touch(0o600)
                self._lease = cache.open(self._path.name, label)
            self._file = open(self._path, "r+b", buffering=0)  # noqa: SIM115
            note = note_of(self._path)
            self._note = open(note, "a+b", buffering=0, opener=open_private)  # noqa: SIM115
            if stamp.encode() not in note.read_bytes():
                self._note.truncate(0)
                self._note.write(_line(label))

    def close(self) -> None:
        """Let go of the file. A thread that still waits for a server then fails to write."""
        with self._lock:
            self._file.close()
            self._note.close()
        if self._lease is not None:
            self._lease.close()

    def discard(self) -> None:
        self.close()
        with suppress(OSError):
            note_of(self._path).unlink(missing_ok=True)
            self._path.unlink()

    def content(self) -> CachedFile:
        """Open the file at its present size."""
        return lease(self._label, self._path)

    def publish(self, name: str) -> CachedFile:
        file = self.content()
        self.close()
        file.path = self._cache.path / name
        with self._cache.writing():
            note_of(self._path).write_bytes(_line(self._label))
            system.replace(str(note_of(self._path)), str(note_of(file.path)))
            system.replace(str(self._path), str(file.path))
            if not system.WINDOWS:  # There it could then not be removed.
                file.path.chmod(0o400)
        return file

    def fill_from_stream(self, stream: IO[bytes], size: int, magic: bytes) -> Digests:
        """Take all of a stream, unless it lacks `magic`. Its `size` is only the server's word."""
        self.resize(0)
        self.resize(size)
        digest = hashlib.sha256()
        done = 0
        head = b""
        while piece := stream.read(_PIECE):
            self._write(done, piece)
            digest.update(piece)
            done += len(piece)
            head = (head + piece[: len(magic)])[: len(magic)]
            if head != magic and done >= _ENOUGH_TO_TELL:
                break
            if self._progress is not None:
                self._progress(done, max(size, done))
        self.resize(done)
        return Digests(digest.hexdigest())

    def fill(self, source: Source, copies: Iterable[Copy]) -> Digests:
        """Fetch all that is neither in the file already nor among `copies`."""
        self.resize(source.size)
        with closing(self.content()) as file:
            known = [_Step(*piece, None) for piece in self._fetched_pieces(file)]
            known += [_Step(one.start, one.stop, partial(self._copy, one)) for one in copies]
            steps = _steps(known, source.size, partial(self._fetch, source))
            tasks = [partial(_run, step) for step in steps]
            workers = PARALLEL if source.concurrent and source.remote else 1
            with closing(Lookahead(tasks, [0] * len(tasks), 1, workers)) as ahead:
                digest = hashlib.sha256()
                sealed_size = max(source.size - DIGEST_DIGITS, 0)
                for number, step in enumerate(steps):
                    ahead.result(number)
                    for chunk in file.chunks_between(step.start, min(step.stop, sealed_size)):
                        digest.update(chunk)
                    if self._progress is not None:
                        self._progress(step.stop, source.size)
            sealed = digest.hexdigest()
            digest.update(file.read(sealed_size, source.size - sealed_size))
        return Digests(digest.hexdigest(), sealed)

    def _fetched_pieces(self, file: Source) -> list[tuple[int, int]]:
        """List the pieces that the note names and that are still as they came."""
        self._note.seek(0)
        pieces = []
        for line in re.findall(self._stamp.encode() + rb" (\d+) (\d+) (\d+)\n", self._note.read()):
            start, size, crc = map(int, line)
            if start + size <= file.size and crc_of(Window(file, start, size)) == crc:
                pieces.append((start, start + size))
        return pieces

    def _fetch(self, source: Source, start: int, stop: int) -> None:
        with source.expecting(start, stop):
            for offset in range(start, stop, _PIECE):
                piece = source.read(offset, min(_PIECE, stop - offset))
                line = f"{self._stamp} {offset} {len(piece)} {crc32(piece, 0)}\n"
                self._write(offset, piece, line)

    def _copy(self, copy: Copy, start: int, stop: int) -> None:
        for offset in range(start, stop, _PIECE):
            size = min(_PIECE, stop - offset)
            self._write(offset, copy.origin.read(copy.offset + offset - copy.start, size))

    def _write(self, offset: int, piece: bytes, line: str = "") -> None:
        with self._lock, self._cache.writing():
            self._file.seek(offset)
            write_fully(self._file, piece)
            self._note.write(line.encode())

    def resize(self, size: int) -> None:
        """Make room in the cache for a file of this size."""
        with self._cache.writing():
            self._cache.make_room(max(size - os.fstat(self._file.fileno()).st_size, 0))
            self._file.truncate(size)


def _steps(known: list[_Step], size: int, fetch: Callable[[int, int], None]) -> list[_Step]:
    """Cover the file in order with what is `known`, and with `fetch` in between."""
    steps = []
    position = 0
    for step in (*sorted(known, key=lambda step: step.start), _Step(size, size, None)):
        for stop, fill in ((step.start, fetch), (step.stop, step.fill)):
            steps += [_Step(at, min(at + PART, stop), fill) for at in range(position, stop, PART)]
            position = max(position, stop)
    return steps


def _run(step: _Step) -> None:
    if step.fill is not None:
        step.fill(step.start, step.stop)


def _line(label: str) -> bytes:
    return " ".join(label.splitlines()).encode(errors="replace") + b"\n"


def open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
