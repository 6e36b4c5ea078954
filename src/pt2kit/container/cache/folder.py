"""The cache's folder: its entries, which of them are in use, and the removal of the others.

An entry is named after its SHA-256 and never changes. Beside it lies a note, whose first line says
where it came from and whose date is that of its last use. Whoever has an entry open or mapped holds
a shared lock on it, which the system lets go of however the process ends.
"""

from __future__ import annotations

import errno
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

import msgspec

from pt2kit.container import system
from pt2kit.container.files import access_error
from pt2kit.container.log import log
from pt2kit.container.sources import FileSource
from pt2kit.container.threads import in_background
from pt2kit.errors import FilePermissionError, Pt2Error, Remedy, quote
from pt2kit.limits import Progress

ARCHIVE: Final = ".pt2"
OTHER: Final = ".data"
PARTIAL: Final = ".partial"
#: The suffix of a file that says which entry a URL last gave.
LINK: Final = ".link"
_ENTRY: Final = re.compile(r"([0-9a-f]{64})(\.pt2|\.data|\.partial)")
_LIMIT_VARIABLE: Final = "PT2KIT_CACHE_DIR_MB"
_DEFAULT_MEGABYTES: Final = 100_000
#: Seconds before a wait is logged.
_PATIENCE: Final = 10
_MAKE_ROOM: Final = Remedy(
    "Free some space, as `pt2kit cache prune --all` does, or pass another {cache_dir}.",
    cache_dir=None,
)
_CHOOSE_ANOTHER: Final = Remedy("Pass a folder of your own as {cache_dir}.", cache_dir=None)


class CacheEntry(msgspec.Struct, frozen=True):
    """One file of the cache, as `pt2kit cache` lists it."""

    path: str
    #: None for a download that is not finished.
    sha256: str | None
    bytes: int
    #: Seconds since the epoch.
    last_used: float
    source: str


class CachedFile(FileSource):
    """An open entry, which nothing removes until it is closed and no longer mapped."""

    def __init__(self, label: str, fd: int, path: Path) -> None:
        super().__init__(label, fd)
        self.path = path

    @property
    def sha256(self) -> str:
        return self.path.stem

    @property
    def has_sound_crcs(self) -> bool:  # type: ignore[override]
        """Whether it is an archive, whose CRCs had to pass before it got its name."""
        return self.path.suffix == ARCHIVE

    def is_intact(self, progress: Progress | None) -> bool:
        digest = hashlib.sha256()
        done = 0
        with in_background(digest.update, 4) as update:
            for chunk in self.chunks():
                update(chunk)
                done += len(chunk)
                if progress is not None:
                    progress(done, self.size)
        return digest.hexdigest() == self.sha256

    def remove(self) -> None:
        """Remove it though it is in use, unless another file has taken its name."""
        with suppress(OSError):
            if _is_at(self.fileno(), self.path):
                self.path.unlink()


def lease(label: str, path: Path) -> CachedFile:
    while True:
        fd = system.open_existing(str(path), os.O_RDONLY)
        system.hold(fd)
        if _is_at(fd, path):
            return CachedFile(label, fd, path)
        os.close(fd)  # It was removed before the lock was ours.


def _is_at(fd: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(fd), os.stat(path))
    return False


def note_of(entry: str | Path) -> Path:
    return Path(f"{entry}.note")


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(
            f"{_LIMIT_VARIABLE} must be a whole number of megabytes, not {quote(text)}"
        )
    return int(text) * 1_000_000


class Cache:
    """Our own folder inside a ``cache_dir``. Reading an entry needs no right to write."""

    def __init__(self, cache_dir: str) -> None:
        self.path = Path(cache_dir, "downloads").expanduser().absolute()
        with self.writing():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            self._make_private()

    def _make_private(self) -> None:
        if not hasattr(os, "geteuid"):
            return
        if self.path.lstat().st_uid in (os.geteuid(), 0):  # Else it may be a link to anywhere.
            with suppress(OSError):
                if stat.S_IMODE(self.path.stat().st_mode) & 0o022:
                    self.path.chmod(0o700)
            status = self.path.stat()
            if status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022:
                return
        raise FilePermissionError(f"{self.path}: other users can change it.", _CHOOSE_ANOTHER)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Return a block whose failures are told as the cache's."""
        try:
            yield
        except OSError as error:
            if isinstance(error, Pt2Error):
                raise
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = _MAKE_ROOM if is_full else _CHOOSE_ANOTHER
            raise access_error(str(self.path), "use the cache", error, remedy) from error

    @contextmanager
    def turn(self, kind: str, key: str) -> Iterator[None]:
        """Wait until no one else downloads what has this digest as its key."""
        from filelock import FileLock, Timeout

        # Removing a lock's file is never safe, so keys share a few thousand.
        lock = FileLock(self.path / f"{kind}-{key[:3]}.lock", mode=0o600)
        with self.writing():
            try:
                lock.acquire(_PATIENCE)
            except Timeout:
                log.warning("%s: waiting for another download, which holds it.", lock.lock_file)
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def open(self, name: str, label: str) -> CachedFile | None:
        """Open an entry, unchecked, and count that as a use. Return None if there is none."""
        with self.writing():
            try:
                file = lease(label, self.path / name)
            except FileNotFoundError:
                return None
        with suppress(OSError):  # The entry's own date stays, for those who watch it for changes.
            note_of(file.path).touch(0o600)
        return file

    def entries(self) -> list[CacheEntry]:
        """List the entries, the most recently used first."""
        found = []
        for name in filter(None, map(_ENTRY.fullmatch, os.listdir(self.path))):
            path = self.path / name[0]
            source = ""
            last_used = 0.0
            with suppress(OSError), open(note_of(path), errors="replace") as note:
                last_used = os.fstat(note.fileno()).st_mtime
                source = note.readline().strip()
            sha256 = None if name[2] == PARTIAL else name[1]
            with suppress(FileNotFoundError):  # Another process is removing it.
                found.append(CacheEntry(str(path), sha256, path.stat().st_size, last_used, source))
        return sorted(found, key=lambda entry: -entry.last_used)

    def make_room(self, size: int) -> None:
        """Prune so that `size` more bytes fit on the disk.

        They count against the limit only once they are accepted, or a bad file would cost a good.
        """
        room = shutil.disk_usage(self.path).free + sum(entry.bytes for entry in self.entries())
        if size <= room:  # Else they would go in vain.
            self.prune(room - size)
        if size > shutil.disk_usage(self.path).free:
            raise OSError(errno.ENOSPC, f"its disk has no room for {size:,} more bytes")

    def prune(self, limit: int) -> list[CacheEntry]:
        """Remove the least recently used entries that are not in use, down to `limit` bytes."""
        entries = self.entries()
        total = sum(entry.bytes for entry in entries)
        removed = []
        for entry in reversed(entries):
            if (total > limit or not limit) and _remove_if_unused(Path(entry.path)):
                total -= entry.bytes
                removed.append(entry)
        for link in self.path.glob(f"*{LINK}") if removed else ():
            with suppress(OSError):
                if any(Path(one.path).stem.encode() in link.read_bytes() for one in removed):
                    link.unlink()
        return removed


def _remove_if_unused(path: Path) -> bool:
    with suppress(OSError), open(path, "rb", opener=system.open_existing) as file:
        if system.try_lock(file.fileno()) and _is_at(file.fileno(), path):
            note_of(path).unlink(missing_ok=True)
            path.unlink()
            return True
    return False
