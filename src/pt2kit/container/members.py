"""An open container, its members, and the checks that every read of a member passes."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from pt2kit.container import zip_format
from pt2kit.container.crc import InflateError, crc32, inflate
from pt2kit.container.payloads import Span, cut, spans_of
from pt2kit.container.sources import DeferredSource, Source
from pt2kit.container.zip_index import ZipRecord, damaged, find_data, find_index, read_index
from pt2kit.errors import quote
from pt2kit.limits import Limits

# An inner zip's index has no CRC of its own. Up to this size, the outer CRC is cheap enough.
_CHECK_NESTED_WHOLE = 1 << 20
_USUAL_HEADER = 256  # Beside the name. A longer one only costs another request.
_ENDS = 32 << 10  # Of an inner zip: room for its pickle at one end, and its index at the other.


class Member:
    """A payload inside a container. `source`, `record` and the like are for this package."""

    __slots__ = (
        "_checked",
        "_inflated",
        "_nested",
        "_start",
        "compressed",
        "container",
        "crc",
        "name",
        "parent",
        "record",
        "size",
        "source",
    )

    def __init__(
        self,
        container: Container,
        parent: Member | None,
        name: str,
        source: Source,
        record: ZipRecord | None,
    ) -> None:
        """Without a `record`, the member is the whole of `source`."""
        self.container = container
        self.parent = parent
        self.name = name
        self.source = source
        self.record = record
        self.size: int = source.size if record is None else record.size
        self.crc: int | None = None if record is None else record.crc
        # Some tools call an empty member deflated, yet store no stream for it.
        self.compressed = bool(record and record.method != zip_format.STORED and record.stored_size)
        self._start = 0
        self._checked = False
        self._nested: dict[str, Member] | None = None
        self._inflated: Source | None = None

    def __repr__(self) -> str:
        return f"<Member {quote(self.name)}, {self.size:,} bytes>"

    @property
    def where(self) -> str:
        """The container, any outer members and this one, for messages."""
        outer = self.container.label if self.parent is None else self.parent.where
        return f"{outer}: {quote(self.name, 300)}"

    def read(self) -> bytes:
        if self.compressed:
            return b"".join(self.chunks())
        checking = self.prepare_read()
        data = self.source.read(self.start(), self.size)
        if checking:
            self.accept(crc32(data, 0))
        return data

    def chunks(self) -> Iterator[bytes]:
        """The bytes, in bounded pieces. If the CRC is wrong, the last piece never comes."""
        if not self.prepare_read():
            yield from self._unchecked_chunks()
            return
        crc, held = 0, b""
        for chunk in self._unchecked_chunks():
            if held:
                yield held
            crc, held = crc32(chunk, crc), chunk
        self.accept(crc)
        if held:
            yield held

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """A range of the bytes. The CRC covers them all, so the first call reads them all."""
        self.check()
        if self.compressed:
            yield from cut(self._unchecked_chunks(), start, stop)
        else:
            yield from self.source.chunks_between(self.start() + start, self.start() + stop)

    def peek(self, start: int, stop: int) -> bytes:
        if self.compressed:
            return b"".join(cut(self._unchecked_chunks(), start, stop))
        return self.source.read(self.start() + start, stop - start)

    def spans(self, start: int, stop: int, is_peek: bool = False) -> list[Span]:
        if not self.source.remote:
            return []
        first, last = self.span(_USUAL_HEADER + len(self.record.raw_name) if self.record else 0)
        guard = None if is_peek else self.pending_guard()
        if guard is not None and (guard is not self or stop - start < self.size):
            return [span._replace(is_kept=True) for span in guard.spans(0, guard.size)]
        if self.compressed or stop - start == self.size:
            return spans_of(self.source, first, last)
        # Until the header is read, it is not known just where the bytes lie.
        header = last - first - self.size
        if self._start:
            first, header = self._start, 0
        spans = [(first, first + header), (first + start, first + header + stop)]
        return [Span(self.source, *span) for span in spans]

    def index_spans(self) -> list[Span]:
        """What `nested` fetches, and reading the small members at the start."""
        if self.compressed or self.size <= _CHECK_NESTED_WHOLE:
            return self.spans(0, self.size)
        return self.spans(0, _ENDS, True) + self.spans(self.size - _ENDS, self.size, True)

    def check(self) -> None:
        """Raise `CorruptArchiveError` if the CRC is wrong. A pass is remembered."""
        if (guard := self.pending_guard()) is not None:
            for _ in guard.chunks():
                pass

    def nested(self) -> dict[str, Member]:
        """The members of the zip file that this member holds."""
        with self.container.lock:
            if self._nested is None:
                self._nested = self._read_nested()
        return self._nested

    def part(self, start: int, size: int) -> Member:
        """A range of the bytes, which can be mapped and read in bulk like any member."""
        if start < 0 or size < 0 or start + size > self.size:
            problem = f"it has {self.size:,} bytes, so no {size:,} of them start at {start:,}"
            raise damaged(self.where, problem)
        return _Part(self, start, size)

    def plain_source(self) -> tuple[Source, int]:
        """Where the inflated bytes lie. A compressed member is inflated at the first read."""
        if not self.compressed:
            return self.source, self.start()
        if self._inflated is None:
            self._inflated = DeferredSource(self.where, self.size, self.read)
        return self._inflated, 0

    def span(self, header: int) -> tuple[int, int]:
        """Where it lies in `source`, if its header has at most `header` bytes. Reads nothing."""
        if self.record is None:
            return self._start, self._start + self.size
        offset = self.record.offset
        return offset, min(self.record.limit, offset + self.record.stored_size + header)

    def start(self) -> int:
        """The offset of the stored bytes in `source`."""
        if not self._start and self.record is not None:
            self._start = find_data(self.source, self.record, self.where)
        return self._start

    def guard(self) -> Member | None:
        """The member whose CRC vouches for these bytes; None if there is nothing to check."""
        if self.crc is None or not self.container.verify:
            return None
        if self.parent is None and self.source.has_sound_crcs:
            return None
        # torch.save can be told to skip CRCs, and then writes zeros.
        if self.crc == 0 and self.size and self.parent is not None:
            return self.parent.guard()
        return self

    def pending_guard(self) -> Member | None:
        """The `guard`, unless it has passed already."""
        guard = self.guard()
        return None if guard is None or guard._checked else guard

    def unchecked_outer(self) -> Member | None:
        """The member that holds these very bytes, if its CRC is yet to be checked."""
        outer = None if self.parent is None or self.compressed else self.parent.pending_guard()
        return outer if outer and outer.source is self.source and not outer.compressed else None

    def prepare_read(self) -> bool:
        """Whether the reader must give `accept` a CRC. If an outer CRC stands in, check that."""
        if self.guard() is self:
            return True
        self.check()
        return False

    def accept(self, crc: int) -> None:
        """Compare the CRC of the bytes that were read with the recorded one."""
        if crc != self.crc:
            problem = f"the data is damaged: its CRC is {crc:08x}, not the recorded {self.crc:08x}"
            raise damaged(self.where, problem)
        self._checked = True

    def _unchecked_chunks(self) -> Iterator[bytes]:
        start = self.start()
        if self.record is None or not self.compressed:
            yield from self.source.chunks_between(start, start + self.size)
            return
        done = 0
        stored = self.source.chunks_between(start, start + self.record.stored_size)
        try:
            for chunk in inflate(stored, Source.step):
                done += len(chunk)
                if done > self.size:
                    break
                yield chunk
        except InflateError as error:
            raise damaged(self.where, f"the compressed data is damaged ({error})") from None
        if done != self.size:
            raise damaged(self.where, f"it does not inflate to its declared {self.size:,} bytes")

    def _read_nested(self) -> dict[str, Member]:
        source, start = self.plain_source()
        if not self.compressed and self.size <= _CHECK_NESTED_WHOLE:
            self.check()
        index = find_index(source, (start,), start + self.size)
        if index is None:
            raise damaged(self.where, "it should be a zip file, but has no zip index")
        found = read_index(source, index, self.container.limits, self.where)
        return self.container.adopt(found, source, self)


class _Part(Member):
    """It has no CRC of its own, so the first read of any part checks the whole."""

    __slots__ = ()

    def __init__(self, whole: Member, start: int, size: int) -> None:
        source, offset = whole.plain_source()
        super().__init__(whole.container, whole, f"{start}+{size}", source, None)
        self.size, self._start = size, offset + start

    def guard(self) -> Member | None:
        return self.parent and self.parent.guard()


_FREE_INFLATION = 64 << 20


class Container:
    """An open zip file or folder. Any number of threads may read from it."""

    def __init__(self, label: str, limits: Limits, verify: bool) -> None:
        self.label = label
        """What messages call it."""
        self.limits = limits
        self.verify = verify
        self.members: dict[str, Member] = {}
        """By normalised name, in file order."""
        self.size = 0
        self.lock = threading.Lock()
        self.source: Source | None = None
        """None for a folder, which has no CRCs and cannot be mapped."""
        self._inflated = 0

    def close(self) -> None:
        """Release the file. Mappings live on, and a caller's file object stays open."""
        if self.source is not None:
            self.source.close()
        else:
            for member in self.members.values():
                member.source.close()

    def __enter__(self) -> Container:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Container {self.label}, {len(self.members):,} members>"

    def adopt(
        self, found: dict[str, ZipRecord], source: Source, parent: Member | None
    ) -> dict[str, Member]:
        """Make members of an index. Inner zips share one allowance, or ratios would multiply."""
        inflated = self._inflated + sum(
            record.size for record in found.values() if record.method != zip_format.STORED
        )
        if inflated > _FREE_INFLATION:
            where = self.label if parent is None else parent.where
            self.limits.enforce("inflation_ratio", -(-inflated // self.size), where)
        self._inflated = inflated
        return {name: Member(self, parent, name, source, record) for name, record in found.items()}
