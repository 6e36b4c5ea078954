"""An archive that was unpacked into a folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from pt2kit.container import names
from pt2kit.container.files import access_error
from pt2kit.container.source import Source
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits

# Should the file be swapped for a link or a FIFO after it was listed, fail rather than follow.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class _FolderFile(Source):
    """Opened for each read, as a folder may have more files than a process may hold open."""

    def __init__(self, label: str, path: str, size: int) -> None:
        super().__init__(label, size)
        self._path = path

    def _read(self, offset: int, size: int) -> bytes:
        with open(self._path, "rb", buffering=0, opener=_open) as file:
            file.seek(offset)
            return file.read(size)

    def _read_into(self, offset: int, view: memoryview) -> int:
        with open(self._path, "rb", buffering=0, opener=_open) as file:
            file.seek(offset)
            return file.readinto(view) or 0


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | _OPEN_FLAGS)


def list_folder(folder: str, limits: Limits) -> dict[str, Source]:
    """The files under `folder` by member name, sorted."""
    root = os.path.realpath(folder)
    found: list[tuple[str, Source]] = []
    try:
        for spelled, entry in _walk(root, folder, limits):
            if (name := names.normalise(spelled)) is not None:
                found.append((name, _file(entry, root, f"{folder}: {quote(name)}")))
        names.refuse_duplicates(name for name, _ in found)
    except names.BadNameError as error:
        raise CorruptArchiveError(f"{folder}: {error}. Rename or remove the file.") from None
    except OSError as error:
        raise access_error(folder, f"read {quote(error.filename)}", error) from error
    return dict(sorted(found, key=lambda item: item[0]))


def _walk(root: str, label: str, limits: Limits) -> Iterator[tuple[str, os.DirEntry[str]]]:
    waiting = [("", root)]
    files = folders = 0
    while waiting:
        prefix, path = waiting.pop()
        with os.scandir(path) as entries:
            for entry in entries:
                # A Windows junction passes for a plain folder; its real path gives it away.
                if entry.is_dir(follow_symlinks=False) and _is_real(entry.path):
                    folders += 1
                    waiting.append((f"{prefix}{entry.name}/", entry.path))
                else:
                    files += 1
                    yield prefix + entry.name, entry
                limits.enforce("members", max(files, folders), label)


def _is_real(path: str) -> bool:
    return os.path.realpath(path) == path


def _file(entry: os.DirEntry[str], root: str, where: str) -> Source:
    path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
    if not path.startswith(os.path.join(root, "")):
        raise CorruptArchiveError(
            f"{where} is a link that leaves the folder. Replace it with a copy of its target."
        )
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        raise CorruptArchiveError(f"{where} is not a regular file. Remove it from the folder.")
    return _FolderFile(where, path, status.st_size)
