"""The calls on local files that differ from one operating system to the next."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

T = TypeVar("T")

WINDOWS: Final = sys.platform == "win32"
#: Seconds to wait for another writer, a reader or a virus scanner to let go of a file.
PATIENCE = 2.0
_LONGEST_FOLDER: Final = 247  # MAX_PATH, less the room that Windows keeps for a short name.
_WORTH_RESERVING: Final = 4 << 20
_KEEP_SIZE: Final = 1
_EXTENDED: Final = "\\\\?\\"


def system_path(path: str, *, is_root: bool = False) -> str:
    """`path`, spelled so that Windows takes it, or with `is_root` all below it, at any length."""
    if not WINDOWS:
        return path
    whole = os.path.abspath(path)
    if whole.startswith((_EXTENDED, "\\\\.\\")) or (len(whole) <= _LONGEST_FOLDER and not is_root):
        return path
    return _EXTENDED + (f"UNC{whole[1:]}" if whole.startswith("\\\\") else whole)


def real_path(path: str) -> str:
    try:
        return os.path.realpath(path)
    except OSError:  # On Windows, not every drive can tell.
        if os.path.islink(path):
            raise
        return os.path.abspath(path)


def open_existing(path: str, flags: int) -> int:
    """An ``opener`` that neither makes a file nor empties it, and minds no one who has it open."""
    if sys.platform == "win32":
        return _patiently(partial(_open_shared, system_path(path), flags))
    return os.open(path, flags & ~(os.O_CREAT | os.O_TRUNC))


def replace(source: str, target: str) -> None:
    _patiently(partial(os.replace, source, target))


def try_lock(fd: int) -> bool:
    """Lock a file until `fd` is closed. False if another writer has locked it."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(fd, 1 << 40, os.SEEK_SET)  # A lock bars reading, so it is far past the data.
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return not isinstance(error, PermissionError)
        finally:
            os.lseek(fd, 0, os.SEEK_SET)
    else:
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            return not isinstance(error, BlockingIOError)
    return True


def hold(fd: int) -> None:
    """Make `try_lock` fail for a file until `fd` is closed and its mappings are gone.

    Windows has no such lock, but there a file that is mapped cannot be removed.
    """
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(fd, fcntl.LOCK_SH)


def reserve(fd: int, size: int) -> None:
    """Get a new file's blocks in one call, which makes writing it cheaper. Only advice.

    ``os.posix_fallocate`` would write the whole file where the file system cannot reserve.
    """
    if sys.platform != "linux" or size < _WORTH_RESERVING:
        return
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        allocate = ctypes.CDLL(None).fallocate64
        allocate(fd, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def _patiently(action: Callable[[], T]) -> T:
    """Windows denies access to a file that is in use, even for the moment of a rename."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action()
        except PermissionError:
            if not WINDOWS or time.monotonic() >= deadline:
                raise
        time.sleep(0.002)


if sys.platform == "win32":
    _GENERIC_READ, _GENERIC_WRITE, _SHARE_ALL, _OPEN_EXISTING = 1 << 31, 1 << 30, 0b111, 3

    def _open_shared(path: str, flags: int) -> int:
        """``open`` does not share the right to delete, which an open temporary file demands."""
        import ctypes
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        if "\0" in path:  # Windows would open whatever comes before it.
            raise ValueError("embedded null character")
        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
        create.restype = HANDLE
        access = _GENERIC_WRITE if flags & os.O_WRONLY else _GENERIC_READ
        handle = create(path, access, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        if handle == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
