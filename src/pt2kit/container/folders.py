"""An unpacked archive: the files under a folder, and which links among them are followed."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pt2kit.container.files import access_error
from pt2kit.container.sources import Source
from pt2kit.container.stamps import changed_meanwhile, was_written
from pt2kit.container.system import real_path, system_path
from pt2kit.container.zip_format import normalise_name, refuse_duplicates
from pt2kit.errors import BadNameError, CorruptArchiveError, quote
from pt2kit.limits import Limits

SHARED_BLOBS_MARK = ".huggingface-shared-blobs"
# Should the file be swapped for a link or a FIFO after it was listed, fail rather than follow.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class _FolderFile(Source):
    """A file that is opened for each read, as a folder may have too many to hold open."""

    def __init__(self, label: str, path: str, status: os.stat_result) -> None:
        super().__init__(label, status.st_size)
        self._path = path
        self._status = status

    def _read(self, offset: int, size: int) -> bytes:
        with self._opened_at(offset) as file:
            return file.read(size)

    def _read_into(self, offset: int, view: memoryview) -> int:
        with self._opened_at(offset) as file:
            return file.readinto(view) or 0

    @contextmanager
    def _opened_at(self, offset: int) -> Iterator[io.FileIO]:
        """Open the file for one read, and check afterwards that it has not changed."""
        with open(self._path, "rb", buffering=0, opener=_open) as file:
            file.seek(offset)
            yield file
            if was_written(self._status, os.fstat(file.fileno()), self._path):
                raise changed_meanwhile(self.label)


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | _OPEN_FLAGS)


def is_folder(path: str) -> bool:
    return os.path.isdir(system_path(path))


def list_folder(folder: str, limits: Limits) -> dict[str, Source]:
    """The files under `folder` by member name, sorted."""
    root = real_path(system_path(folder, is_root=True))
    homes = tuple(os.path.join(home, "") for home in (Path(root), *_blob_stores(Path(root))))
    found: list[tuple[str, Source]] = []
    try:
        for spelled, entry in _walk(root, folder, limits):
            if not _is_draft(entry.name) and (name := normalise_name(spelled)) is not None:
                found.append((name, _file(entry, homes, f"{folder}: {quote(name)}")))
        refuse_duplicates(name for name, _ in found)
    except BadNameError as error:
        raise CorruptArchiveError(
            f"{folder}: {error.problem}", "Rename or remove the file."
        ) from None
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


def _is_draft(name: str) -> bool:
    return name.startswith(".pt2kit-") and name.endswith(".tmp")


def _is_real(path: str) -> bool:
    return real_path(path) == path


def _blob_stores(root: Path) -> Iterator[Path]:
    """Where the links of a snapshot in the Hugging Face cache lead.

    That is the repository's ``blobs``, whose entries may in turn be links to the whole cache's.
    """
    for repository in (above.parent for above in root.parents if above.name == "snapshots"):
        yield repository / "blobs"
        if os.path.isfile(repository.parent / "blobs" / SHARED_BLOBS_MARK):
            yield repository.parent / "blobs"


def _file(entry: os.DirEntry[str], homes: tuple[str, ...], where: str) -> Source:
    path = real_path(entry.path) if entry.is_symlink() else entry.path
    if not path.startswith(homes):
        raise CorruptArchiveError(
            f"{where} is a link that leaves the folder.", "Replace it with a copy of its target."
        )
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        raise CorruptArchiveError(f"{where} is not a regular file.", "Remove it from the folder.")
    return _FolderFile(where, path, status)
