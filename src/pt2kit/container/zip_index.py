"""Reading a zip's index, and proving that its members lie apart and inside the file."""

from __future__ import annotations

import struct
from typing import NamedTuple

import msgspec

from pt2kit.container import zip_format as r
from pt2kit.container.sources import Source
from pt2kit.container.zip_format import decode_name, normalise_name, refuse_duplicates
from pt2kit.errors import BadNameError, CorruptArchiveError, UnsupportedError, quote
from pt2kit.limits import Limits

_TAIL = r.END64.size + r.LOCATOR.size + r.END.size
_DEFLATE_BEST_RATIO = 1032  # Two bits can stand for 258 bytes, and no fewer can.


class ZipRecord(msgspec.Struct, gc=False):
    """What the index says of one member. Offsets count from the start of the source."""

    raw_name: bytes
    method: int
    crc: int
    stored_size: int
    size: int
    offset: int
    """Of the local header."""
    limit: int = 0
    """Where the next header, or the index, begins."""


class ZipIndex(NamedTuple):
    """Where an index lies. The offsets in it count from `base`."""

    base: int
    offset: int
    size: int
    entries: int


def damaged(where: str, problem: str) -> CorruptArchiveError:
    return CorruptArchiveError(f"{where}: {problem}.", "Download or save the file again.")


def find_index(source: Source, starts: tuple[int, ...], stop: int) -> ZipIndex | None:
    """The index of the zip that ends near `stop` and begins at one of `starts`.

    Any other beginning is refused: a truncated archive often ends with a zip that it holds.
    """
    for reach in (_TAIL, _TAIL + r.MAX16):  # A comment may follow the end record.
        first = max(min(starts), stop - reach)
        tail = source.read(first, stop - first)
        at = max(len(tail) - r.END.size + len(r.END_SIGNATURE), 0)
        while (at := tail.rfind(r.END_SIGNATURE, 0, at)) >= 0:
            index = _read_end(tail, at, first)
            if index.base in starts:
                return index
    return None


def sealed_digest(source: Source | None) -> str | None:
    """The digest that a zip file's comment gives for all bytes before its digits, unchecked."""
    size = len(r.DIGEST_MARK) + r.DIGEST_DIGITS
    if source is None or source.size < size:
        return None
    tail = source.read(source.size - size, size)
    return tail[-r.DIGEST_DIGITS :].decode("latin-1") if tail.startswith(r.DIGEST_MARK) else None


def _read_end(tail: bytes, at: int, tail_offset: int) -> ZipIndex:
    *_, count, size, offset, _ = r.END.unpack_from(tail, at)
    wide = at - r.LOCATOR.size - r.END64.size
    if (
        wide >= 0
        and tail.startswith(r.LOCATOR_SIGNATURE, at - r.LOCATOR.size)
        and tail.startswith(r.END64_SIGNATURE, wide)
    ):
        *_, count, size, offset = r.END64.unpack_from(tail, wide)
        at = wide
    position = tail_offset + at - size
    return ZipIndex(position - offset, position, size, count)


def read_index(source: Source, index: ZipIndex, limits: Limits, where: str) -> dict[str, ZipRecord]:
    """The members by normalised name, in file order."""
    limits.enforce("members", index.entries, where)
    limits.enforce("json_bytes", index.size, f"{where}: the zip index")
    try:
        records = _parse(source.read(index.offset, index.size), index, where)
    except struct.error:
        raise damaged(where, "the zip index is cut short") from None
    records.sort(key=lambda record: record.offset)
    _set_limits(records, index.offset, where)
    try:
        named = [(_name(record, where), record) for record in records]
        refuse_duplicates(name for name, _ in named if name)
    except BadNameError as error:
        raise CorruptArchiveError(
            f"{where}: {error.problem}", "Get a sound copy of the file."
        ) from None
    for name, record in named:
        if not name:  # One flipped bit can make a member's name look like litter.
            find_data(source, record, f"{where}: {quote(decode_name(record.raw_name))}")
    return {name: record for name, record in named if name}


def _parse(data: bytes, index: ZipIndex, where: str) -> list[ZipRecord]:
    records = []
    at = 0
    for _ in range(index.entries):
        fields = r.CENTRAL.unpack_from(data, at)
        flags, method, _, _, crc, stored, size, name_size, extra_size, comment_size = fields[3:13]
        if fields[0] != r.CENTRAL_SIGNATURE:
            raise damaged(where, "the zip index is damaged")
        offset = fields[-1]
        extra_at = at + r.CENTRAL.size + name_size
        name = data[extra_at - name_size : extra_at]
        at = extra_at + extra_size + comment_size
        if r.MAX32 in (size, stored, offset):
            extra = data[extra_at : extra_at + extra_size]
            size, stored, offset = _widen((size, stored, offset), extra)
        if flags & r.FLAG_ENCRYPTED or method not in (r.STORED, r.DEFLATED):
            how = "encrypted" if flags & r.FLAG_ENCRYPTED else f"compressed by method {method}"
            raise UnsupportedError(
                f"{where}: {quote(decode_name(name))} is {how}.",
                "Unpack the archive with a zip tool, and open the folder.",
            )
        records.append(ZipRecord(name, method, crc, stored, size, index.base + offset))
    if at != len(data):
        raise damaged(where, "the zip index disagrees with its count of members")
    return records


def _widen(values: tuple[int, ...], extra: bytes) -> tuple[int, ...]:
    """Replace each saturated value with the next one in the zip64 field."""
    at = 0
    while at + r.EXTRA.size <= len(extra):
        kind, length = r.EXTRA.unpack_from(extra, at)
        at += r.EXTRA.size
        if kind == r.EXTRA_ZIP64:
            wide = iter(struct.unpack_from(f"<{values.count(r.MAX32)}Q", extra[at : at + length]))
            return tuple(next(wide) if value == r.MAX32 else value for value in values)
        at += length
    return values


def _set_limits(records: list[ZipRecord], limit: int, where: str) -> None:
    for record in reversed(records):
        if record.offset + r.LOCAL.size + len(record.raw_name) + record.stored_size > limit:
            name = quote(decode_name(record.raw_name))
            raise damaged(where, f"{name} overlaps the next member or the index")
        record.limit, limit = limit, record.offset


def _name(record: ZipRecord, where: str) -> str | None:
    spelled = decode_name(record.raw_name)
    if record.method == r.STORED:
        possible = record.size == record.stored_size
    else:
        possible = record.size <= record.stored_size * _DEFLATE_BEST_RATIO
    if not possible or (record.size and spelled.endswith(("/", "\\"))):
        raise damaged(where, f"{quote(spelled)} cannot hold the {record.size:,} bytes it declares")
    return normalise_name(spelled)


def find_data(source: Source, record: ZipRecord, where: str) -> int:
    """The offset of a member's data, from its local header, which must agree with the index."""
    header = source.read(record.offset, r.LOCAL.size + len(record.raw_name))
    signature, _, flags, method, _, _, *declared, name_size, extra_size = r.LOCAL.unpack_from(
        header
    )
    # A writer that streams leaves zeros here, and one that needs zip64 leaves the maximum.
    blanks = (0, r.MAX32) if flags & r.FLAG_DESCRIPTOR else (r.MAX32,)
    expected = [record.crc, record.stored_size, record.size]
    start = record.offset + len(header) + extra_size
    if (
        signature != r.LOCAL_SIGNATURE
        or flags & r.FLAG_ENCRYPTED
        or method != record.method
        or name_size != len(record.raw_name)
        or not header.endswith(record.raw_name)
        or (
            declared != expected
            and any(a != b and a not in blanks for a, b in zip(declared, expected, strict=True))
        )
    ):
        raise damaged(where, "its header disagrees with the zip index")
    if start + record.stored_size > record.limit:
        raise damaged(where, "it overlaps the next member or the index")
    return start
