"""The ranges of a remote object that have been fetched and may be read again."""

from __future__ import annotations

import os
import tempfile
import threading
from bisect import bisect_right

from pt2kit.container.files import access_error

_IN_MEMORY = 8 << 20


class KeptRanges:
    """They lie in memory, and past a few megabytes in a temporary file."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._begin()

    def _begin(self) -> None:
        self._lock, self._process = threading.Lock(), os.getpid()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._starts: list[int] = []
        #: For each start: where the range stops, and where it begins in the file.
        self._places: list[tuple[int, int]] = []

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes, and none if that offset is not kept."""
        with self._turn():
            at = bisect_right(self._starts, offset) - 1
            if at < 0 or offset >= self._places[at][0]:
                return b""
            stop, position = self._places[at]
            self._file.seek(position + offset - self._starts[at])
            return self._file.read(min(size, stop - offset))

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        with self._turn():
            return self._missing(start, stop)

    def add(self, start: int, data: bytes | bytearray) -> None:
        with self._turn():
            for first, last in self._missing(start, start + len(data)):
                try:
                    position = self._file.seek(0, 2)
                    self._file.write(memoryview(data)[first - start : last - start])
                    self._file.flush()  # Or a fork would write it again.
                except OSError as error:
                    remedy = "Set TMPDIR to a folder that has more room."
                    raise access_error(self._label, "keep a part of it", error, remedy) from error
                at = bisect_right(self._starts, first)
                self._starts.insert(at, first)
                self._places.insert(at, (last, position))

    def close(self) -> None:
        with self._turn():
            self._file.close()

    def _turn(self) -> threading.Lock:
        if self._process != os.getpid():  # A fork would share the file and its position.
            self._begin()
        return self._lock

    def _missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        gaps, at = [], max(bisect_right(self._starts, start) - 1, 0)
        while start < stop and at < len(self._starts) and self._starts[at] < stop:
            if start < self._starts[at]:
                gaps.append((start, self._starts[at]))
            start, at = max(start, self._places[at][0]), at + 1
        return [*gaps, (start, stop)] if start < stop else gaps
