"""Writing a local path: to a draft beside it, which takes the name once it is whole."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pt2kit.container import system
from pt2kit.container.files import access_error
from pt2kit.container.folders import SHARED_BLOBS_MARK
from pt2kit.errors import Pt2Error

# These name a descriptor that someone holds open, who would not see a renamed file.
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_OPEN_FILES = "/proc/self/fd"


@contextmanager
def _explained(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = ""
        if isinstance(error, FileNotFoundError):
            remedy = "Create its folder first."
        elif system.WINDOWS and isinstance(error, PermissionError) and action == "replace it":
            remedy = (
                "Windows cannot replace a file that is open or mapped. Close it, drop whatever "
                "was loaded from it with mmap=True, or save under another name."
            )
        raise access_error(path, action, error, remedy) from error


def is_replaceable(path: str) -> bool:
    return not path.startswith(_DESCRIPTOR_PATHS)


def replaced_path(path: str) -> str:
    """The name that an output to `path` takes: that of the file behind any symlinks.

    Other snapshots share a blob of the Hugging Face cache, so there the link itself is replaced.
    """
    target = system.system_path(path)
    real = system.real_path(target)
    if not _is_hub_blob(Path(real)):
        return real
    if os.path.islink(target):
        return os.path.join(system.real_path(os.path.dirname(target)), os.path.basename(target))
    if os.path.exists(real):
        raise Pt2Error(
            f"{path}: is a blob of the Hugging Face cache, which its snapshots share.",
            "Choose a name outside the cache.",
        )
    return real


def _is_hub_blob(path: Path) -> bool:
    """Blobs lie beside a repository's snapshots, or in a store for the whole cache."""
    if path.parent.name == "blobs" and os.path.isdir(path.parent.with_name("snapshots")):
        return True
    stores = (folder for folder in path.parents if folder.name == "blobs")
    return any(os.path.isfile(store / SHARED_BLOBS_MARK) for store in stores)


@contextmanager
def local_output(path: str, size: int) -> Iterator[IO[bytes]]:
    out: IO[bytes]
    draft: _Draft | _EmptyFile | None
    with _explained(path, "write"):
        if not os.path.basename(path):
            raise IsADirectoryError(errno.EISDIR, "the path has no file name")
        target = system.system_path(path)
        replaced = replaced_path(path)
        is_written_through = replaced == system.real_path(target) or not is_replaceable(path)
        old = _status(target) if is_written_through else None
        if not is_replaceable(path) or (old and not stat.S_ISREG(old.st_mode)):
            draft = None
            out = open(target, "wb")  # noqa: SIM115
        else:
            # Filling a file would fill it under its other names too.
            is_fillable = old is not None and not old.st_size and old.st_nlink <= 1
            draft = _claim_empty(target) if is_fillable else None
            draft = draft or _Draft(replaced, old)
            out = draft.file
    try:
        if draft is not None:
            system.reserve(out.fileno(), size)
        yield out
        out.flush()
        if draft is not None:
            with _explained(path, "replace it" if os.path.exists(target) else "write"):
                draft.publish()
    finally:
        with suppress(OSError):  # Closing flushes, which would hide the first error.
            out.close()
        if draft is not None:
            draft.discard()


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):  # Windows would call it a matter of permissions.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    # A rename needs no right to the file itself, but its owner made it read-only for a reason.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    return status


class _EmptyFile:
    """An empty file that is filled in place, since its maker often holds it open to read it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_whole = False
        self.file: IO[bytes] = open(fd, "wb", closefd=False)  # noqa: SIM115

    def publish(self) -> None:
        self._is_whole = True

    def discard(self) -> None:
        if not self._is_whole:
            with suppress(OSError):
                os.ftruncate(self._fd, 0)
        os.close(self._fd)


def _claim_empty(path: str) -> _EmptyFile | None:
    """Lock an empty file to fill it. Return None if another writer came first."""
    fd = system.open_existing(path, os.O_WRONLY)
    if system.try_lock(fd) and not os.fstat(fd).st_size:
        return _EmptyFile(fd)
    os.close(fd)
    return None


class _Draft:
    """A new file beside `target`. Where it can be, it is nameless, so a kill leaves nothing."""

    def __init__(self, target: str, old: os.stat_result | None) -> None:
        folder = os.path.dirname(target)
        self._target = system.system_path(target)
        self._old = old
        self._path = system.system_path(os.path.join(folder, f".pt2kit-{os.urandom(8).hex()}.tmp"))
        mode = 0o600 if old else 0o666  # The system applies the umask.
        fd = _open_nameless(folder, mode)
        self._nameless = fd is not None
        if fd is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            fd = os.open(self._path, flags, mode)
        self.file: IO[bytes] = open(fd, "wb")  # noqa: SIM115

    def publish(self) -> None:
        fd = self.file.fileno()
        if self._old is not None:
            _inherit(fd, self._old)
            os.fsync(fd)  # Or a power cut could leave the new name on unwritten data.
        elif self._nameless:
            with suppress(FileExistsError):  # Another writer came first; replace its file.
                _link(fd, self._target)
                return
        if self._nameless:
            _link(fd, self._path)
        self.file.close()
        system.replace(self._path, self._target)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


def _open_nameless(folder: str, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):  # Not every file system has it.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _link(fd: int, path: str) -> None:
    # Python follows the link in /proc only when it is given a directory descriptor.
    folder = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(fd), path, src_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _inherit(fd: int, old: os.stat_result) -> None:
    """Give a file the group, owner and mode of the one it replaces, as far as we may."""
    if hasattr(os, "fchown"):
        with suppress(OSError):
            os.fchown(fd, -1, old.st_gid)
        with suppress(OSError):
            os.fchmod(fd, stat.S_IMODE(old.st_mode))
        with suppress(OSError):
            os.fchown(fd, old.st_uid, -1)
