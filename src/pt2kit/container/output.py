"""Outputs that never harm the old file: write beside it, then rename."""

from __future__ import annotations

import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from pt2kit.container.files import File, access_error, is_url, label_of, path_of, position_of
from pt2kit.errors import Pt2Error

# Other OSErrors in the caller's block are not about our file, and pass through untouched.
_WRITE_FAILURES = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO})
# These name a descriptor that someone holds open, who would not see a renamed file.
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_OPEN_FILES = "/proc/self/fd"
_WINDOWS = sys.platform == "win32"


@contextmanager
def atomic_output(f: File, sources: Iterable[File] = ()) -> Iterator[IO[bytes]]:
    """A binary file whose content becomes `f` only if the block ends without an error.

    File objects, FIFOs and devices cannot be replaced, and are written directly. A file object
    stays open. If it can seek, it is cut after the new content and rewound to where it stood.
    If it is one of the `sources` that the block reads, it is written only after the block.
    """
    path = path_of(f, "write")
    if path is None:
        label, output = label_of(f), (_deferred if any(f is s for s in sources) else _borrow)(f)
    elif is_url(path):
        from pt2kit.container import remote

        label, output = label_of(path), remote.upload(path)
    else:
        label, output = path, _local(path)
    try:
        with output as out:
            yield out
    except OSError as error:
        if isinstance(error, Pt2Error) or error.errno not in _WRITE_FAILURES:
            raise
        raise access_error(label, "write", error) from error


def write_fully(out: IO[bytes], data: bytes | memoryview) -> None:
    """Write all of `data`, though an unbuffered file may take only a part at a time."""
    while data:
        count: int | None = out.write(data)
        if count is None and not isinstance(out, io.RawIOBase):
            return  # Hand-written sinks often return nothing.
        if not count:
            cause = BlockingIOError(errno.EAGAIN, "it accepts no more data")
            raise access_error(label_of(out), "write", cause, "Pass a blocking stream.")
        data = memoryview(data)[count:]


@contextmanager
def _borrow(out: Any) -> Iterator[IO[bytes]]:
    start = position_of(out)
    yield out
    if hasattr(out, "flush"):
        out.flush()
    if start is not None:
        # A zip is read from its end, so the rest of a longer, older one would hide this one.
        with suppress(OSError, AttributeError):
            out.truncate()
        with suppress(OSError):  # A gzip file says that it can seek, but only goes forward.
            out.seek(start)


@contextmanager
def _deferred(out: Any) -> Iterator[IO[bytes]]:
    import tempfile

    with tempfile.TemporaryFile() as scratch:
        yield scratch
        scratch.seek(0)
        with _borrow(out):
            while chunk := scratch.read(1 << 20):
                write_fully(out, chunk)


@contextmanager
def _explained(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = ""
        if isinstance(error, FileNotFoundError):
            remedy = "Create its folder first."
        elif _WINDOWS and isinstance(error, PermissionError) and action == "replace it":
            remedy = (
                "Windows cannot replace a file that is open or mapped. Close it, drop whatever "
                "was loaded from it with mmap=True, or save under another name."
            )
        raise access_error(path, action, error, remedy) from error


@contextmanager
def _local(path: str) -> Iterator[IO[bytes]]:
    out: IO[bytes]
    with _explained(path, "write"):
        old = _status(path)
        if path.startswith(_DESCRIPTOR_PATHS) or (old and not stat.S_ISREG(old.st_mode)):
            draft, out = None, open(path, "wb")  # noqa: SIM115
        else:
            draft = _Draft(os.path.realpath(path), old)
            out = draft.file
    try:
        yield out
        out.flush()
        if draft is not None:
            with _explained(path, "replace it" if old else "write"):
                draft.publish()
    finally:
        with suppress(OSError):  # Closing flushes, which would hide the first error.
            out.close()
        if draft is not None:
            draft.discard()


def _status(path: str) -> os.stat_result | None:
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, "the path has no file name")
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    # A rename needs no right to the file itself, but its owner made it read-only for a reason.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    return status


class _Draft:
    """A new file beside `target`. Where it can be, it is nameless, so a kill leaves nothing."""

    def __init__(self, target: str, old: os.stat_result | None) -> None:
        folder = os.path.dirname(target)
        self._target = target
        self._old = old
        self._path = os.path.join(folder, f".pt2kit-{os.urandom(8).hex()}.tmp")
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
        os.replace(self._path, self._target)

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
