"""Bytes of a known size that can be streamed without being held."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from pt2kit.container.crc import crc32

# Small enough that the copy made for each comparison stays in the processor's cache.
_COMPARE_STEP = 256 << 10


class Payload(Protocol):
    """Bytes of a known size."""

    @property
    def size(self) -> int: ...

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Flat pieces of any size, afresh at each call. Earlier pieces stay valid."""
        ...


class Changing:
    """The base of payloads over memory that others may write to while it is saved."""

    #: What raises if this payload, or one that belongs with it, has changed.
    confirm: Callable[[], None] | None = None

    def pieces(self, first: int, step: int) -> Iterator[bytes | memoryview]:
        """Stream the bytes to a reader that calls `confirm`, in pieces of these sizes if it can."""
        raise NotImplementedError


class Span(NamedTuple):
    """A range of a remote source."""

    source: Any
    start: int
    stop: int
    #: Whether it will be read more than once.
    is_kept: bool = False


def spans_of(payload: Payload, start: int, stop: int, is_peek: bool = False) -> list[Span]:
    """What reading this range of a payload would fetch. One that may be remote offers ``spans``."""
    spans = getattr(payload, "spans", None)
    return [] if spans is None else spans(start, stop, is_peek)


def peek(payload: Payload, start: int, stop: int) -> bytes:
    """A few bytes to tell payloads apart by. They are not checked, which would read all."""
    direct = getattr(payload, "peek", None)
    stop = min(stop, payload.size)
    return read_all(Window(payload, start, stop - start)) if direct is None else direct(start, stop)


class Buffer:
    """A payload over any C-contiguous buffer, with no copy."""

    __slots__ = ("size", "view")

    def __init__(self, data: Any) -> None:
        view = memoryview(data)
        if not view.c_contiguous:
            raise ValueError("Buffer needs contiguous memory, in C order")
        self.size = view.nbytes
        # cast() refuses a shape that has a zero in it.
        self.view = view.cast("B") if self.size else memoryview(b"")

    def chunks(self) -> Iterator[memoryview]:
        yield self.view

    def chunks_between(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self.view[start:stop]


class Window:
    """A byte range of another payload.

    A payload that can seek offers ``chunks_between(start, stop)``; others are read from the top.
    """

    __slots__ = ("_payload", "_start", "size")

    def __init__(self, payload: Payload, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > payload.size:
            raise ValueError(f"{size} bytes at {start} do not fit a payload of {payload.size}")
        self._payload = payload
        self._start = start
        self.size = size

    def chunks(self) -> Iterator[bytes | memoryview]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes | memoryview]:
        start = self._start + start
        stop = self._start + stop
        if stop - start == self._payload.size:
            return self._payload.chunks()
        if seek := getattr(self._payload, "chunks_between", None):
            return seek(start, stop)
        return cut(self._payload.chunks(), start, stop)

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        return spans_of(self._payload, self._start + start, self._start + stop, is_peek)

    def peek(self, start: int, stop: int) -> bytes:
        return peek(self._payload, self._start + start, self._start + stop)


def cut(chunks: Iterable[bytes | memoryview], start: int, stop: int) -> Iterator[memoryview]:
    """The bytes of a stream from `start` up to `stop`."""
    position = 0
    for chunk in chunks:
        if position + len(chunk) > start:
            yield memoryview(chunk)[max(start - position, 0) : stop - position]
        position += len(chunk)
        if position >= stop:
            return


def split(chunks: Iterable[bytes | memoryview], step: int) -> Iterator[memoryview]:
    """The same stream in pieces of 1 to `step` bytes."""
    for chunk in chunks:
        view = memoryview(chunk)
        for start in range(0, len(view), step):
            yield view[start : start + step]


def read_all(payload: Payload) -> bytes:
    return b"".join(payload.chunks())


def crc_of(payload: Payload) -> int:
    crc = 0
    for chunk in payload.chunks():
        crc = crc32(chunk, crc)
    return crc


def same_bytes(a: Payload, b: Payload) -> bool:
    """Whether two payloads are equal. Reading stops at the first difference."""
    if a.size != b.size:
        return False
    others = split(b.chunks(), _COMPARE_STEP)
    other = memoryview(b"")
    for piece in split(a.chunks(), _COMPARE_STEP):
        # Memoryviews compare item by item, whereas bytes.startswith is a memcmp.
        mine = bytes(piece)
        done = 0
        while done < len(mine):
            other = other or next(others, other)
            count = min(len(other), len(mine) - done)
            if count == 0 or not mine.startswith(other[:count], done):
                return False
            other = other[count:]
            done += count
    return not other and next(others, None) is None


class Joined:
    """Payloads end to end."""

    def __init__(self, parts: Iterable[Payload]) -> None:
        self.parts = list(parts)
        self.size = sum(part.size for part in self.parts)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for part in self.parts:
            yield from part.chunks()

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        parts = () if is_peek else self.parts
        return [span for part in parts for span in spans_of(part, 0, part.size)]


def resized(payload: Payload, size: int) -> Payload:
    """Cut a payload to `size`, or pad it with zeros."""
    if size > payload.size:
        return Joined([payload, Buffer(bytes(size - payload.size))])
    return payload if size == payload.size else Window(payload, 0, size)
