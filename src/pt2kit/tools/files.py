"""Plain files, local or remote, as payloads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pt2kit.container import File
from pt2kit.container.files import path_of
from pt2kit.container.reader import open_source
from pt2kit.container.source import Source


class Span:
    """A range of a file's bytes."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size

    def chunks(self) -> Iterator[bytes]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        return self.source.chunks(self.start + start, self.start + stop)


@contextmanager
def whole_file(f: File) -> Iterator[Span]:
    source = open_source(f, path_of(f, "read"), magic=b"")
    try:
        yield Span(source, 0, source.size)
    finally:
        source.close()
