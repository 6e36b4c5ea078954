"""Writing a zip file: every offset is planned first, then the bytes stream out in order.

Each CRC follows its data in a descriptor, as in torch's files. So nothing is read twice and
nothing seeks, and a pipe gets the same bytes as a file.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import IO, NamedTuple

from pt2kit.container import zip_format as r
from pt2kit.container.crc import crc32
from pt2kit.container.files import File
from pt2kit.container.output import atomic_output, piece_writer
from pt2kit.container.payloads import Buffer, Changing, Payload, Span, crc_of, spans_of
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.sources import JoinedSource, Source
from pt2kit.container.zip_format import encode_name, refuse_duplicates
from pt2kit.errors import Pt2Error, quote
from pt2kit.limits import Progress

ALIGNMENT = 64

_PADDING_KIND = 0x4246  # "FB", the extra field that torch pads with.
_FLAGS = r.FLAG_UTF8 | r.FLAG_DESCRIPTOR
_TIME = 0
_DATE = 1 << 5 | 1  # 1980-01-01, the earliest that a zip can say.
_VERSION = 20
_VERSION64 = 45
_MADE_BY = 3 << 8 | _VERSION64  # Unix, or unzip would take the names for a DOS code page.
_ATTRIBUTES = 0o100644 << 16

# A piece is copied into the processor's cache, where the CRC and the write find it. Pieces end at
# multiples of this in the file, since the system takes whole pages faster.
_PIECE = 512 << 10
_REPORT = 4 << 20  # Bytes between two reports of progress.
_GATHER = 64 << 10  # Smaller pieces are joined, to save calls of write().


class Entry(NamedTuple):
    """A member to be written."""

    name: str
    payload: Payload


class Shared:
    """A payload that is written in place of others too, for as long as they are its equals."""

    def __init__(self, first: Payload, equals: list[Payload]) -> None:
        self.first = first
        self.equals = equals
        self.size = first.size

    def chunks(self) -> Iterator[bytes | memoryview]:
        return self.first.chunks()

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        return spans_of(self.first, start, stop, is_peek)


class _Written:
    """What has gone into a zip file so far, with the zip files inside it."""

    def __init__(self) -> None:
        self.crcs: dict[int, int] = {}  # By the id of the payload.
        self.copied = 0  # The pieces that came from memory that can change.
        self.confirmations: set[Callable[[], None]] = set()


class _Slot(NamedTuple):
    entry: Entry
    name: bytes
    size: int
    offset: int
    header: bytes


class Zip:
    """A payload whose bytes are a whole zip file of stored, aligned members.

    With `digest` it ends in its own SHA-256, by which a cache confirms the members that it reuses.
    """

    def __init__(self, entries: Iterable[Entry], *, digest: bool = False) -> None:
        self._has_digest = digest
        self._slots: list[_Slot] = []
        offset = index_size = 0
        for entry in entries:
            name = encode_name(entry.name)
            size = entry.payload.size
            slot = _Slot(entry, name, size, offset, _local_header(name, size, offset))
            self._slots.append(slot)
            offset += len(slot.header) + size + len(_descriptor(size, 0))
            index_size += len(_index_record(slot, 0))
        refuse_duplicates(slot.entry.name for slot in self._slots)
        mark = r.DIGEST_MARK if digest else b""
        digits = r.DIGEST_DIGITS if digest else 0
        self._end = _end_records(len(self._slots), index_size, offset, len(mark) + digits) + mark
        self.size = offset + index_size + len(self._end) + digits

    def chunks(self) -> Iterator[bytes | memoryview]:
        chunks = _gather(self._pieces(0, _Written()))
        return _with_digest(chunks) if self._has_digest else chunks

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        payloads = () if is_peek else (slot.entry.payload for slot in self._slots)
        return [span for payload in payloads for span in spans_of(payload, 0, payload.size)]

    def _pieces(self, origin: int, written: _Written) -> Iterator[bytes | memoryview]:
        index = []
        for slot in self._slots:
            yield slot.header
            crc = yield from _data(slot, origin + slot.offset + len(slot.header), written)
            yield _descriptor(slot.size, crc)
            index.append(_index_record(slot, crc))
        if not origin:  # Without its index, not even a pipe has got a zip file.
            for confirm in written.confirmations:
                confirm()
        yield from index
        yield self._end

    def preview(self, label: str) -> Source:
        """The file with zeros for its CRCs, of which any part can be read without the rest."""
        return JoinedSource(label, self._parts())

    def _parts(self) -> Iterator[Payload]:
        for slot in self._slots:
            payload = slot.entry.payload
            payload = payload.first if isinstance(payload, Shared) else payload
            yield Buffer(slot.header)
            yield from payload._parts() if isinstance(payload, Zip) else [payload]
            yield Buffer(_descriptor(slot.size, 0))
        yield Buffer(b"".join(_index_record(slot, 0) for slot in self._slots) + self._end)

    def write(self, out: IO[bytes], progress: Progress | None = None) -> None:
        """Write the file as the whole content of `out`."""
        if hasattr(out, "write_whole"):  # An upload that can stream only if it knows its length.
            sources = {span.source.label for span in self.spans(0, self.size, False)}
            out.write_whole(self.size, partial(self._reported, progress), sources)
            return
        with piece_writer(out, self.size) as write, closing(self._reported(progress)) as chunks:
            for chunk in chunks:
                write(chunk)

    def _reported(self, progress: Progress | None) -> Generator[bytes | memoryview, None, None]:
        done = reported = 0
        with read_ahead([self]):
            for chunk in self.chunks():
                yield chunk
                done += len(chunk)
                if progress is not None and (done - reported >= _REPORT or done == self.size):
                    progress(done, self.size)
                    reported = done


def write_zip(
    f: File, entries: Iterable[Entry], progress: Progress | None = None, *, digest: bool = False
) -> None:
    """Write a zip file as `atomic_output` does, calling ``progress(done_bytes, total_bytes)``."""
    archive = Zip(entries, digest=digest)
    with atomic_output(f, size=archive.size) as out:
        archive.write(out, progress)


def _with_digest(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    import hashlib

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    yield digest.hexdigest().encode()


def _data(slot: _Slot, start: int, written: _Written) -> Generator[bytes | memoryview, None, int]:
    """A member's bytes, and then their CRC. Another thread may be updating them all the while."""
    payload = slot.entry.payload
    equals = list[Payload]()
    if isinstance(payload, Shared):
        equals = payload.equals
        payload = payload.first
    crc = 0
    done = 0
    copied = written.copied
    for view in _aligned(_chunks(payload, start, written), start):
        piece: bytes | memoryview = view
        if type(view.obj) is not bytes:  # The CRC and the write must see the same bytes.
            piece = view.tobytes()
            written.copied += 1
        crc = crc32(piece, crc)
        done += len(piece)
        yield piece
    if done != slot.size:
        raise _changed(slot, f"got {done:,} bytes to write where {slot.size:,} were planned")
    if written.crcs.setdefault(id(payload), crc) != crc:  # They would load as two storages.
        raise _changed(slot, "the data is stored twice, and changed between the two copies")
    if written.copied > copied and any(crc_of(other) != crc for other in equals):
        raise _changed(slot, "it was to hold several equal weights, and one of them has changed")
    return crc


def _chunks(payload: Payload, start: int, written: _Written) -> Iterator[bytes | memoryview]:
    if isinstance(payload, Zip):
        return payload._pieces(start, written)
    if not isinstance(payload, Changing):
        return payload.chunks()
    written.copied += 1
    if payload.confirm is not None:
        written.confirmations.add(payload.confirm)
    return payload.pieces(_PIECE - start % _PIECE, _PIECE)


def _aligned(chunks: Iterable[bytes | memoryview], position: int) -> Iterator[memoryview]:
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            room = _PIECE - position % _PIECE
            piece = rest[:room]
            rest = rest[room:]
            position += len(piece)
            yield piece


def _changed(slot: _Slot, problem: str) -> Pt2Error:
    return Pt2Error(
        f"{quote(slot.entry.name)}: {problem}.", "Do not change the data while it is being saved."
    )


def _gather(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    held = bytearray()
    for piece in pieces:
        small = len(piece) < _GATHER
        if small:
            held += piece
        if held and (not small or len(held) >= _GATHER):
            yield bytes(held)
            held.clear()
        if not small:
            yield piece
    if held:
        yield bytes(held)


def _zip64_extra(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", r.EXTRA_ZIP64, 8 * len(values), *values)


def _version(size: int, offset: int) -> int:
    return _VERSION64 if size >= r.MAX32 or offset >= r.MAX32 else _VERSION


def _local_header(name: bytes, size: int, offset: int) -> bytes:
    # The zip64 field is what tells a streaming reader that the descriptor is the wide kind.
    extra = _zip64_extra(size, size) if size >= r.MAX32 else b""
    padding = -(offset + r.LOCAL.size + len(name) + len(extra) + r.EXTRA.size) % ALIGNMENT
    extra += r.EXTRA.pack(_PADDING_KIND, padding) + bytes(padding)
    short = r.MAX32 if size >= r.MAX32 else 0
    common = (_version(size, offset), _FLAGS, r.STORED, _TIME, _DATE, 0, short, short)
    return r.LOCAL.pack(r.LOCAL_SIGNATURE, *common, len(name), len(extra)) + name + extra


def _descriptor(size: int, crc: int) -> bytes:
    layout = r.DESCRIPTOR64 if size >= r.MAX32 else r.DESCRIPTOR
    return layout.pack(r.DESCRIPTOR_SIGNATURE, crc, size, size)


def _index_record(slot: _Slot, crc: int) -> bytes:
    name = slot.name
    size = slot.size
    offset = slot.offset
    version = _version(size, offset)
    extra = b""
    if version == _VERSION64:
        extra = _zip64_extra(*(value for value in (size, size, offset) if value >= r.MAX32))
        size = min(size, r.MAX32)
        offset = min(offset, r.MAX32)
    common = (version, _FLAGS, r.STORED, _TIME, _DATE, crc, size, size, len(name), len(extra))
    fixed = r.CENTRAL.pack(r.CENTRAL_SIGNATURE, _MADE_BY, *common, 0, 0, 0, _ATTRIBUTES, offset)
    return fixed + name + extra


def _end_records(count: int, size: int, offset: int, comment_size: int) -> bytes:
    counts = (min(count, r.MAX16),) * 2
    index = (min(size, r.MAX32), min(offset, r.MAX32))
    end = r.END.pack(r.END_SIGNATURE, 0, 0, *counts, *index, comment_size)
    if count < r.MAX16 and size < r.MAX32 and offset < r.MAX32:
        return end
    rest = r.END64.size - 12  # The record's length leaves out its first two fields.
    wide = (rest, _MADE_BY, _VERSION64, 0, 0, count, count, size, offset)
    locator = r.LOCATOR.pack(r.LOCATOR_SIGNATURE, 0, offset + size, 1)
    return r.END64.pack(r.END64_SIGNATURE, *wide) + locator + end
