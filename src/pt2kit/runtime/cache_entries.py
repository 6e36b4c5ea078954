"""Which entries of the cache of native code are in use, and the removal of the others.

A process holds a shared lock on each entry that it uses. The system lets go of that however the
process ends, and a forked worker has it too.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import sys
import weakref
from pathlib import Path
from typing import Final

if sys.platform != "win32":
    import fcntl

#: The suffix of an entry that is of no use to any other process.
PRIVATE: Final = ".private"
_DEFAULT_MEGABYTES: Final = 1024
_KEPT = re.compile(r"[0-9a-f]{32}|pt2kit-[0-9a-f]{32}\.so")
#: Entries with longer digests are an earlier release's, which kept weights in them.
_LEFT_BEHIND = re.compile(r"[0-9a-f]{32}\.\w+\.private|[0-9a-f]{40}(\.pt2)?|tmp\w{8}\.partial")


class Lease:
    """Keeps an entry from being removed for as long as this object lives."""

    def __init__(self, path: Path, *, is_folder: bool = True) -> None:
        self.path = path
        self._descriptor: int | None = None
        while True:
            if is_folder:
                path.mkdir(mode=0o700, exist_ok=True)
            if self._lock(is_folder):
                break
        weakref.finalize(self, _let_go, path, self._descriptor, os.getpid())
        with contextlib.suppress(OSError):  # A cache that was filled earlier may be read-only.
            os.utime(path)

    def _lock(self, is_folder: bool) -> bool:
        """Take the lock. Returns False if another process removed the entry first."""
        if sys.platform == "win32":
            return True  # There, a library that is loaded cannot be removed.
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            if is_folder:
                return False
            raise
        with contextlib.suppress(OSError):  # Where locks fail, so does every removal.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not _is_at(descriptor, self.path):
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        return True

    @property
    def is_intact(self) -> bool:
        """Whether the entry is still there. Someone may have deleted the cache."""
        return self.path.exists() and (
            self._descriptor is None or _is_at(self._descriptor, self.path)
        )


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _let_go(path: Path, descriptor: int | None, process: int) -> None:
    if descriptor is not None:
        os.close(descriptor)
    if path.suffix == PRIVATE and process == os.getpid():
        _remove_if_unused(path)


def remove_leftovers(folder: Path) -> None:
    """Remove what killed processes and earlier releases have left."""
    for name in filter(_LEFT_BEHIND.fullmatch, os.listdir(folder)):
        _remove_if_unused(folder / name)


def trim(folder: Path) -> None:
    """Remove the least recently used entries until `folder` is within the size limit."""
    limit = _size_limit()
    entries = []
    for name in filter(_KEPT.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # Another process is removing it.
            path = folder / name
            entries.append((path.stat().st_mtime_ns, path, _size_of(path)))
    total = sum(size for _, _, size in entries)
    for _, path, size in sorted(entries):
        if total > limit and _remove_if_unused(path):
            total -= size


def _size_limit() -> int:
    text = os.environ.get("PT2KIT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"PT2KIT_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 1_000_000


def _size_of(path: Path) -> int:
    found = (one.lstat() for one in (path, *path.rglob("*")))
    return sum(one.st_size for one in found if stat.S_ISREG(one.st_mode))


def _remove_if_unused(path: Path) -> bool:
    try:
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not _is_at(descriptor, path):
                    return False
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError:
        return False
    return True
