"""Where compiled code is put for the system to load: a private folder, named by its content.

Each file is renamed into place, and each process compares every file with the archive's before
it loads any. So no lock is needed, and a damaged or half-made entry is fixed, not run.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import torch

from pt2kit.archive import paths
from pt2kit.compat.inductor import LoadedCode, load_code
from pt2kit.container import Buffer, Entry, Payload, Zip, read_all
from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote
from pt2kit.objects.loading import RunnerOptions
from pt2kit.runtime.code_cache import in_cache

MODEL: Final = paths.DEFAULT_MODEL
_FOLDER: Final = f"{paths.ROOT}/{paths.BUILDS}{MODEL}/"
COMPILE_HERE: Final = (
    "Compile the program again on this machine, or run it with pt2kit.load_module."
)
_WORTH_MAPPING: Final = 64 << 10
_PIECE: Final = 64 << 10


class Library:
    """A build's files, which can be loaded again after the archive is closed."""

    def __init__(
        self, files: Mapping[str, Payload], library: str | None, options: RunnerOptions, where: str
    ) -> None:
        self._library, self._options, self._where = library, options, where
        # Mappings cost no memory of their own, and outlive the deletion of the cache.
        self._folder: str | None = extract(files)
        self._files = {name: _mapped(Path(self._folder, _FOLDER, name)) for name in files}

    def load(self) -> LoadedCode:
        folder, self._folder = self._folder, None  # Later, the files must be compared again.
        # torch compiles a package of sources where it finds them, which must not be in the cache.
        code = self._library and self._load(folder or extract(self._files))
        return code or self._load(extract_zipped(self._files))

    def _load(self, path: str) -> Any:
        options = self._options
        threads = options.run_single_threaded, options.num_runners
        try:
            return load_code(
                path, MODEL, *threads, options.device_index, options.use_stream_affinity
            )
        except RuntimeError as error:
            raise UnsupportedError(
                f"{self._where}: torch {torch.__version__} cannot load it "
                f"({quote(str(error), 600)}).",
                "If it uses custom operators or torchbind classes, load their library first. "
                f"Otherwise: {COMPILE_HERE}",
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        files = {name: read_all(payload) for name, payload in self._files.items()}
        return _library_of, (files, self._library, self._options, self._where)


def _library_of(files: Mapping[str, bytes], *others: Any) -> Library:
    return Library({name: Buffer(data) for name, data in files.items()}, *others)


def _mapped(path: Path) -> Payload:
    if path.stat().st_size < _WORTH_MAPPING:
        return Buffer(path.read_bytes())
    with open(path, "rb") as file:
        return Buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def extract(files: Mapping[str, Payload]) -> str:
    """A folder that holds `files` as the build `MODEL` of an unpacked archive."""
    for name in files:
        if ":" in name:  # On Windows it would name a drive or a stream.
            raise CorruptArchiveError(f"{quote(name)} cannot name a file of compiled code.")
    entry = _digest(files)

    def fill(root: Path) -> str:
        for name, payload in files.items():
            _place(payload, root / entry / _FOLDER / name, root)
        _remove_strangers(root / entry, {root / entry / _FOLDER / name for name in files})
        return str(root / entry)

    return in_cache("aoti", fill)


def extract_zipped(files: Mapping[str, Payload]) -> str:
    """The same as an archive, for a loader that takes no folder."""
    name = f"{_digest(files)}.pt2"

    def fill(root: Path) -> str:
        _place(Zip([Entry(_FOLDER + file, files[file]) for file in files]), root / name, root)
        return str(root / name)

    return in_cache("aoti", fill)


def _digest(files: Mapping[str, Payload]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(f"{name}\0{files[name].size}\0".encode())
        for chunk in files[name].chunks():
            digest.update(chunk)
    return digest.hexdigest()[:40]


def _place(payload: Payload, path: Path, root: Path) -> None:
    if _holds(path, payload):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=root, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.writelines(payload.chunks())
        os.chmod(partial, 0o700)
        os.replace(partial, path)
    except OSError:
        if not _holds(path, payload):  # Windows keeps a file that another process has loaded.
            raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def _holds(path: Path, payload: Payload) -> bool:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError:
        return False
    with file:
        pieces = (c[at : at + _PIECE] for c in payload.chunks() for at in range(0, len(c), _PIECE))
        is_same = all(file.read(len(piece)) == bytes(piece) for piece in pieces)
        return is_same and not file.read(1)


def _remove_strangers(folder: Path, own: set[Path]) -> None:
    """torch loads whichever library it finds."""
    for path in list(folder.rglob("*")):
        if path not in own and not path.is_dir():
            path.unlink(missing_ok=True)
