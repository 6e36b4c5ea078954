"""A remote object as a source, of which each byte is fetched once.

A read is served from what was kept, from the request that this thread has announced, or from a
plan that is being read ahead. Any other is unplanned, and what it fetches is kept.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import IO, NamedTuple, Protocol

from pt2kit.container.files import label_of
from pt2kit.container.log import log
from pt2kit.container.payloads import Span
from pt2kit.container.read_plan import GAP, ReadAhead, fetch_spans
from pt2kit.container.remote.failures import explained, retrying
from pt2kit.container.remote.http import HttpObject
from pt2kit.container.remote.kept import KeptRanges
from pt2kit.container.sources import Source, spool
from pt2kit.container.urls import Version

_MOST_UNPLANNED = 128 << 20


class RemoteObject(Protocol):
    size: int
    concurrent: bool
    version: Version | None
    sha256: str | None

    def open(self, start: int, stop: int) -> IO[bytes]:
        """One request. It fails if the object is no longer the version that was opened."""
        ...

    def close(self) -> None: ...


class Opening(NamedTuple):
    """How an object is to be opened."""

    #: A long stream that does not begin with this is cut short.
    magic: bytes = b""
    #: For a look at its start, which is the same whatever follows it.
    is_peek: bool = False
    #: Takes the place of a temporary file, for one stream with its size and version.
    keep: Callable[[IO[bytes], int, Version | None], Source] | None = None

    def read_whole(self, url: str, stream: IO[bytes], stored: RemoteObject) -> Source:
        if stored.size > GAP:
            lack = "no ETag or date" if stored.version is None else "no ranges"
            log.warning("%s: the server gives %s, so it is read whole.", label_of(url), lack)
        if self.keep is None:
            return spool(label_of(url), stream, self.magic)
        return self.keep(stream, stored.size, stored.version)


def open_on_web(url: str, stored: HttpObject, opening: Opening = Opening()) -> Source:  # noqa: B008
    """Open an object for ranges, or read it in one request if they might be of two versions."""
    source: Source | None = None
    try:
        start = stored.start if opening.keep is None else stored.start_for_keeping
        body, is_ranged = start(GAP)
        if is_ranged:
            with closing(body):
                head = body.read(GAP)
            if stored.version is not None or opening.is_peek or len(head) == stored.size:
                source = RemoteSource(url, stored, head)
                return source
            body = stored.whole().body
        with closing(body):
            return opening.read_whole(url, body, stored)
    finally:
        if source is None:
            stored.close()


class RemoteSource(Source):
    step = 2 << 20  # In smaller pieces, the threads spend their time waiting for the GIL.
    remote = True

    def __init__(self, url: str, stored: RemoteObject, head: bytes = b"") -> None:
        self._url = url
        self.stored = stored
        super().__init__(label_of(url), stored.size)
        self.concurrent = stored.concurrent
        self.plans: list[ReadAhead] = []
        self._kept = KeptRanges(self.label)
        self._thread, self._closing = _Announced(), threading.Event()
        self._kept.add(0, head)

    def spans(self, start: int, stop: int, is_peek: bool = False) -> list[Span]:
        return [Span(self, start, stop)]

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        return self._kept.missing(start, stop)

    def download(self, start: int, stop: int, is_kept: bool) -> bytearray:
        """One request, unless it has to be resumed."""
        data, transfer = bytearray(), _Transfer(self, start, stop)
        while transfer.position < stop:
            data += transfer.take(self.step)
        if is_kept:
            self._kept.add(start, data)
        return data

    @contextmanager
    def expecting(self, start: int, stop: int) -> Iterator[None]:
        thread = self._thread
        thread.start, thread.stop = start, stop
        try:
            yield
            if (last := thread.transfer) is not None and last.stop - last.position < GAP:
                self._skip(last, last.stop)  # Then its connection can be used again.
        finally:
            if thread.transfer is not None:
                thread.transfer.close()
            thread.transfer, thread.start, thread.stop = None, 0, 0

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        """Unplanned, it begins with little, since a comparison mostly ends at once."""
        self._require(start, stop - start)
        ahead = GAP
        while start < stop:
            self._require(start, 0)
            piece = self._at_hand(start, min(self.step, stop - start), is_kept=False)
            if piece:
                start += len(piece)
                yield piece
            else:
                self._fetch_unplanned(start, min(stop, start + ahead))
                ahead = min(ahead * 16, _MOST_UNPLANNED)

    def close(self) -> None:
        super().close()
        self._closing.set()
        self.stored.close()
        self._kept.close()

    def __del__(self) -> None:
        self.close()

    def _read(self, offset: int, size: int) -> bytes:
        while not (piece := self._at_hand(offset, size, is_kept=size <= GAP)):
            self._fetch_unplanned(offset, offset + size)
        return piece

    def _read_into(self, offset: int, view: memoryview) -> int:
        size = min(len(view), self.step)
        piece = self._at_hand(offset, size, is_kept=False) or self._read(offset, len(view))
        view[: len(piece)] = piece
        return len(piece)

    def _at_hand(self, offset: int, size: int, is_kept: bool) -> bytes:
        if piece := self._kept.read(offset, size):
            return piece
        if self._thread.start <= offset < self._thread.stop:
            return self._announced(offset, size, is_kept)
        pieces = (plan.read(self, offset, size) for plan in self.plans)
        return next(filter(None, pieces), b"")

    def _announced(self, offset: int, size: int, is_kept: bool) -> bytes:
        """The headers and the padding between tensors are kept: an outer CRC may need them."""
        thread, transfer = self._thread, self._thread.transfer
        if transfer is None or not transfer.position <= offset < transfer.stop:
            if transfer is not None:
                transfer.close()
            if not (missing := self.missing(offset, thread.stop)) or missing[0][0] != offset:
                return self._kept.read(offset, size)  # Another thread has just fetched it.
            transfer = thread.transfer = _Transfer(self, *missing[0])
        self._skip(transfer, offset)
        piece = transfer.take(size)
        if is_kept:
            self._kept.add(offset, piece)
        return piece

    def _skip(self, transfer: _Transfer, offset: int) -> None:
        while (start := transfer.position) < offset:
            self._kept.add(start, transfer.take(offset - start))

    def _fetch_unplanned(self, start: int, stop: int) -> None:
        """With some of what follows or, at the end where a zip has its index, of what precedes."""
        stop = min(max(stop, start + GAP), self.size)
        fetch_spans([Span(self, max(min(start, self.size - GAP), 0), stop)])


class _Announced(threading.local):
    start = stop = 0
    transfer: _Transfer | None = None


class _Transfer:
    """A range as a stream, which goes on from where it was when a connection breaks."""

    def __init__(self, source: RemoteSource, start: int, stop: int) -> None:
        self._source, self.position, self.stop = source, start, stop
        self._body: IO[bytes] | None = None
        self._retrying = retrying(is_known_host=True, sleep=source._closing.wait)

    def take(self, size: int) -> bytes:
        """At least one byte. Each call has its own attempts, so progress is never given up on."""
        size = min(size, self._source.step, self.stop - self.position)
        with explained(self._source._url, "read"):
            piece = self._retrying(self._take, size)
        self.position += len(piece)
        if self.position == self.stop:
            self.close()
        return piece

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    def _take(self, size: int) -> bytes:
        try:
            self._source._require(self.position, size)
            if self._body is not None and (piece := self._body.read(size)):
                return piece
            self.close()  # A server may send less of a range than it was asked for.
            self._body = self._source.stored.open(self.position, self.stop)
            if not (piece := self._body.read(size)):
                raise ConnectionError("the answer broke off")
            return piece
        except BaseException:
            self.close()
            raise
