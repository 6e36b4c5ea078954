"""Where compiled code is put for the system to load.

Code that is known to hold no weights is kept, in a folder named by its content. Each file is
renamed into place, and each process compares every file with the archive's before it loads any,
so a damaged or half-made entry is fixed, not run. Any other code goes into files that have no
name, which the system frees however the process ends.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import torch

from pt2kit.archive import paths
from pt2kit.compat.inductor import LoadedCode, load_code
from pt2kit.container import Buffer, Entry, Payload, Zip, read_all
from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.loading import RunnerOptions
from pt2kit.runtime.cache_entries import PRIVATE, Lease, trim
from pt2kit.runtime.code_cache import in_cache

MODEL: Final = paths.DEFAULT_MODEL
_FOLDER: Final = f"{paths.ROOT}/{paths.BUILDS}{MODEL}/"
COMPILE_HERE: Final = (
    "Compile the program again on this machine, or run it with pt2kit.load_module."
)
_WORTH_MAPPING: Final = 64 << 10
_PIECE: Final = 64 << 10
_DESCRIPTORS: Final = "/proc/self/fd"
#: The code opens these when it first runs, and not while it is loaded.
_GPU_KERNELS: Final = (".cubin", ".fatbin", ".hsaco", ".spv")
_LOCK: Final = ForkSafeLock()


class Library:
    """A build's files, which can be loaded again after the archive is closed."""

    def __init__(
        self,
        files: Mapping[str, Payload],
        library: str | None,
        options: RunnerOptions,
        where: str,
        may_hold_weights: bool,
    ) -> None:
        for name in files:
            if ":" in name:  # On Windows it would name a drive or a stream.
                raise CorruptArchiveError(f"{quote(name)} cannot name a file of compiled code.")
        self._library = library
        self._options = options
        self._where = where
        self._may_hold_weights = may_hold_weights
        self._digest = _digest(files)
        self._leases: dict[str, Lease] = {}
        self._unnamed: dict[str, _UnnamedFile] = {}
        #: The kept entry, until the first load. For a later one it is compared again.
        self._compared: Path | None = None
        # Mappings cost no memory of their own, and outlive the deletion of the cache.
        if may_hold_weights:
            self.files = {name: self._held(name, payload) for name, payload in files.items()}
        else:
            self.files = dict(files)
            self._compared = in_cache("aoti", self._fill_kept)
            self.files = {name: _mapped(self._compared / _FOLDER / name) for name in files}

    def load(self) -> LoadedCode:
        with _LOCK():
            # torch compiles a package of sources where it finds them, which must not be the cache.
            code = (self._load_folder() if self._library else None) or self._load_zipped()
            code.keep_alive(list(self._leases.values()))
        return code

    def sources(self) -> list[str]:
        files = (file for name, file in self.files.items() if name.endswith(".cpp"))
        return [read_all(file).decode(errors="replace") for file in files]

    def _held(self, name: str, payload: Payload) -> Payload:
        if name.endswith((".cpp", ".json", *_GPU_KERNELS)) or not payload.size:
            return Buffer(read_all(payload))
        file = _UnnamedFile.alive.get((self._digest, name))
        if file is None:
            file = in_cache("aoti", functools.partial(_UnnamedFile, payload))
            _UnnamedFile.alive[self._digest, name] = file
        self._unnamed[name] = file
        return file.payload

    def _entry(self, root: Path, name: str) -> Path:
        lease = self._leases.get(name)
        if lease is None or lease.path.parent != root or not lease.is_intact:
            self._leases[name] = Lease(root / name)
        return root / name

    def _private_entry(self, root: Path) -> Path:
        # The system never unloads a library, and loads it only once if its path is the same.
        return self._entry(root, f"{self._digest}.{_token(os.getpid())}{PRIVATE}")

    def _fill_kept(self, root: Path) -> Path:
        entry = self._entry(root, self._digest)
        for name, payload in self.files.items():
            _place(payload, entry / _FOLDER / name, entry)
        _remove_strangers(entry, {entry / _FOLDER / name for name in self.files})
        trim(root)
        return entry

    def _load_folder(self) -> LoadedCode | None:
        if not self._may_hold_weights:
            entry = self._compared
            self._compared = None
            return self._load(entry or in_cache("aoti", self._fill_kept))
        with contextlib.ExitStack() as removals:
            return self._load(in_cache("aoti", lambda root: self._fill_private(root, removals)))

    def _fill_private(self, root: Path, removals: contextlib.ExitStack) -> Path:
        entry = self._private_entry(root)
        for name, payload in self.files.items():
            path = entry / _FOLDER / name
            if not name.endswith(_GPU_KERNELS):
                removals.callback(_unlink, path)
            if name in self._unnamed:
                self._unnamed[name].show_at(path)
            elif not name.endswith(".cpp"):
                _place(payload, path, entry)
        return entry

    def _load_zipped(self) -> LoadedCode:
        """Load it from a zip file, for a loader that takes no folder."""
        archive = Zip([Entry(_FOLDER + name, payload) for name, payload in self.files.items()])

        def show(root: Path) -> tuple[Path, _UnnamedFile]:
            path = self._private_entry(root) / "code.pt2"
            file = _UnnamedFile(archive, root)
            file.show_at(path)
            return path, file

        path, _open_file = in_cache("aoti", show)
        before = _folders_with(self._library)
        try:
            code = self._load(path)
        finally:
            _unlink(path)
        assert code is not None
        # torch unpacks it into the temporary folder, and cleans up only at a normal exit.
        for folder in _folders_with(self._library) - before:
            for name in self.files:
                if not name.endswith(_GPU_KERNELS):
                    _unlink(folder / name)
        return code

    def _load(self, path: Path) -> LoadedCode | None:
        options = self._options
        try:
            return load_code(
                str(path),
                MODEL,
                options.run_single_threaded,
                options.num_runners,
                options.device_index,
                options.use_stream_affinity,
            )
        except RuntimeError as error:
            raise UnsupportedError(
                f"{self._where}: torch {torch.__version__} cannot load it "
                f"({quote(str(error), 600)}).",
                "If it uses custom operators or torchbind classes, load their library first. "
                f"Otherwise: {COMPILE_HERE}",
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        files = {name: read_all(payload) for name, payload in self.files.items()}
        others = self._library, self._options, self._where, self._may_hold_weights
        return _library_of, (files, *others)


def _library_of(files: Mapping[str, bytes], *others: Any) -> Library:
    return Library({name: Buffer(data) for name, data in files.items()}, *others)


class _UnnamedFile:
    """A copy of a payload on the file system of `folder`, which lasts while it is in use."""

    #: By the digest of a build and the name of the file.
    alive = weakref.WeakValueDictionary[tuple[str, str], "_UnnamedFile"]()

    def __init__(self, payload: Payload, folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(payload.chunks())
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.payload = Buffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))

    def show_at(self, path: Path) -> None:
        """Make a link that leads only this process to the file or, where that cannot be, a copy."""
        if os.path.isdir(_DESCRIPTORS):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(f"{_DESCRIPTORS}/{self._descriptor}")
        else:
            _place(self.payload, path, path.parent)


@functools.cache
def _token(process: int) -> str:
    """A name for this process. Containers that share a cache may have processes of one number."""
    return f"{process}_{os.urandom(4).hex()}"


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows keeps a loaded library until a later process.
        path.unlink()


def _folders_with(library: str | None) -> set[Path]:
    """The folders from which this process has loaded a library of that name, where Linux tells."""
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return set()
    lines = (line for line in mappings if line.endswith(f"/{MODEL}/{library}"))
    return {Path(line[line.index("/") :]).parent for line in lines}


def _mapped(path: Path) -> Payload:
    if path.stat().st_size < _WORTH_MAPPING:
        return Buffer(path.read_bytes())
    with open(path, "rb") as file:
        return Buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _digest(files: Mapping[str, Payload]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(f"{name}\0{files[name].size}\0".encode())
        for chunk in files[name].chunks():
            digest.update(chunk)
    return digest.hexdigest()[:32]


def _place(payload: Payload, path: Path, scratch: Path) -> None:
    if _holds(path, payload):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=scratch, suffix=".partial")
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
    """Remove every other file, since torch loads whichever library it finds."""
    for path in list(folder.rglob("*")):
        if path not in own and not path.is_dir() and path.suffix != ".partial":
            path.unlink(missing_ok=True)
