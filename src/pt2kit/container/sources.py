"""Where bytes come from: files, memory and streams. Any thread may read any range."""

from __future__ import annotations

import io
import os
import stat
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import accumulate
from typing import IO, Any

from pt2kit.container.files import access_error, label_of, position_of
from pt2kit.container.payloads import Payload, Window, read_all
from pt2kit.container.stamps import changed_meanwhile, was_replaced, was_written
from pt2kit.container.system import open_existing
from pt2kit.errors import CorruptArchiveError, FileAccessError, Pt2Error

_POSITIONAL = hasattr(os, "preadv")
_MOST_PER_CALL = 1 << 30  # Systems cap one read at about 2 GiB.
_SPOOL_IN_MEMORY = 16 << 20


class Source:
    """A payload with random access. Subclasses give `_read`, and `_read_into` if it is faster."""

    step = 1 << 20
    """The size of piece that streams well."""
    remote = False
    concurrent = True
    """Whether reads from several threads overlap."""
    has_sound_crcs = False
    """Whether it is a zip file whose members are known to match their CRCs."""

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size
        self.closed = False

    def read(self, offset: int, size: int) -> bytes:
        self._require(offset, size)
        pieces = []
        try:
            while size:
                piece = self._read(offset, min(size, _MOST_PER_CALL))
                if not piece:
                    raise self._shrunk()
                pieces.append(piece)
                offset += len(piece)
                size -= len(piece)
        except Pt2Error:
            raise
        except Exception as error:
            raise self._failed(error) from error
        return b"".join(pieces)

    def read_into(self, offset: int, view: memoryview) -> None:
        self._require(offset, len(view))
        try:
            while view:
                count = self._read_into(offset, view[:_MOST_PER_CALL])
                if not count:
                    raise self._shrunk()
                offset += count
                view = view[count:]
        except Pt2Error:
            raise
        except Exception as error:
            raise self._failed(error) from error

    def chunks(self) -> Iterator[bytes]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, self.step):
            yield self.read(offset, min(self.step, stop - offset))

    def expecting(self, start: int, stop: int) -> AbstractContextManager[None]:
        """Announce a block in which this thread reads through this range, in order."""
        return nullcontext()

    def fileno(self) -> int | None:
        """A descriptor of these very bytes, if there is one."""
        return None

    def close(self) -> None:
        self.closed = True

    def _read(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def _read_into(self, offset: int, view: memoryview) -> int:
        piece = self._read(offset, min(len(view), self.step))
        view[: len(piece)] = piece
        return len(piece)

    def _require(self, offset: int, size: int) -> None:
        if self.closed:
            raise FileAccessError(f"{self.label}: the archive is closed.", "Open it again.")
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CorruptArchiveError(f"{self.label}: the index points outside the file.")

    def _shrunk(self) -> Pt2Error:
        return CorruptArchiveError(
            f"{self.label}: the file became shorter while it was open.",
            "Wait for whatever is writing it, then open it again.",
        )

    def _failed(self, error: Exception) -> Pt2Error:
        """Word a failed read. A caller's file object may raise anything."""
        return access_error(self.label, "read", error)


class MemorySource(Source):
    def __init__(self, label: str, data: bytes) -> None:
        super().__init__(label, len(data))
        self._data = data

    def _read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def _read_into(self, offset: int, view: memoryview) -> int:
        view[:] = memoryview(self._data)[offset : offset + len(view)]
        return len(view)

    def close(self) -> None:
        super().close()
        self._data = b""


class JoinedSource(Source):
    """Payloads end to end."""

    def __init__(self, label: str, parts: Iterable[Payload]) -> None:
        self._parts = list(parts)
        self._starts = list(accumulate((part.size for part in self._parts), initial=0))
        super().__init__(label, self._starts[-1])

    def _read(self, offset: int, size: int) -> bytes:
        at = bisect_right(self._starts, offset) - 1
        start = offset - self._starts[at]
        part = self._parts[at]
        return read_all(Window(part, start, min(size, part.size - start)))


class DeferredSource(Source):
    """Bytes that are made when they are first read, and then kept."""

    def __init__(self, label: str, size: int, make: Callable[[], bytes]) -> None:
        super().__init__(label, size)
        self._make = make
        self._lock = threading.Lock()
        self._data: bytes | None = None

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._data is None:
                self._data = self._make()
        return self._data[offset : offset + size]


class StreamSource(Source):
    """A caller's seekable object. It is left open, and where it stood."""

    concurrent = False

    def __init__(self, label: str, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._home = file.tell()
        file.seek(0, os.SEEK_END)
        super().__init__(label, file.tell())

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        if not self.closed:
            with self._lock, suppress(OSError, ValueError):
                self._file.seek(self._home)
        super().close()


class FileSource(Source):
    """A regular file, through a descriptor that this object owns."""

    concurrent = _POSITIONAL

    def __init__(self, label: str, fd: int) -> None:
        self._fd = fd
        self._file = io.FileIO(fd, closefd=False)
        self._lock = threading.Lock()
        super().__init__(label, os.fstat(fd).st_size)

    def _read(self, offset: int, size: int) -> bytes:
        if _POSITIONAL:
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _read_into(self, offset: int, view: memoryview) -> int:
        if _POSITIONAL:
            return os.preadv(self._file.fileno(), [view], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(view) or 0

    def fileno(self) -> int:
        self._require(0, 0)
        return self._fd

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                super().close()
                self._file.close()
                os.close(self._fd)

    def __del__(self) -> None:
        self.close()


class WatchedFile(FileSource):
    """A file that someone else may write to. Each streamed piece is of the version that was opened.

    What is read in other ways has a CRC, or is followed by such a piece.
    """

    def __init__(self, label: str, fd: int, path: str | None = None) -> None:
        self.status = os.fstat(fd)
        super().__init__(label, fd)
        self.path = path
        #: For one of several files that belong together, which are replaced one by one.
        self.is_bound_to_name = False

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        for chunk in super().chunks_between(start, stop):
            if self._has_changed():
                raise changed_meanwhile(self.label)
            yield chunk

    def _has_changed(self) -> bool:
        if self.is_bound_to_name and self.path and was_replaced(self.path, self.status):
            return True
        return was_written(self.status, os.fstat(self.fileno()), self.path)


def open_path(path: str, magic: bytes) -> Source:
    with open(path, "rb", buffering=0, opener=open_existing) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return WatchedFile(path, os.dup(file.fileno()), path)
        return spool(path, file, magic)


def open_object(file: IO[bytes], magic: bytes) -> Source:
    label = label_of(file)
    if position_of(file) is None:
        return spool(label, file, magic)
    if type(file) is io.BytesIO:
        return MemorySource(label, file.getvalue())  # Shares the memory until someone writes.
    # Only exact types: a gzip file, for one, has a fileno() that holds other bytes.
    raw: Any = file
    if type(raw) in (io.BufferedReader, io.BufferedRandom):
        raw = raw.raw
    if _POSITIONAL and type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        file.flush()
        return WatchedFile(label, os.dup(raw.fileno()))
    return StreamSource(label, file)


def spool(label: str, stream: IO[bytes], magic: bytes) -> Source:
    """Keep the rest of a stream that cannot seek, since a zip's index comes last."""
    head = io.BytesIO()
    while head.tell() < _SPOOL_IN_MEMORY:
        piece = stream.read(Source.step)
        if not piece:
            return MemorySource(label, head.getvalue())
        head.write(piece)
    if not head.getvalue().startswith(magic):
        # The wrong kind of file, and perhaps endless. This much is enough to say what it is.
        return MemorySource(label, head.getvalue())

    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(head.getvalue())
        while piece := stream.read(Source.step):
            file.write(piece)
        file.flush()
        return FileSource(label, os.dup(file.fileno()))
