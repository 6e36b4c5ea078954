"""The safetensors format as payloads: a length, a JSON header, then each tensor's elements.

Its own library needs a framework to hold the tensors, and all of them at once to write them.
"""

from __future__ import annotations

import json
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Final, NamedTuple, NoReturn

import msgspec

from pt2kit.container import File, Window, atomic_output, read_all, same_bytes, whole_file
from pt2kit.container.files import is_url, label_of, path_of
from pt2kit.container.folders import is_folder
from pt2kit.container.identity import refuse_overwriting
from pt2kit.container.output import settle, uninterrupted, write_fully
from pt2kit.container.payloads import Joined
from pt2kit.container.read_plan import GAP, read_ahead
from pt2kit.container.sources import Source, WatchedFile
from pt2kit.container.stamps import changed_meanwhile
from pt2kit.container.system import system_path
from pt2kit.container.urls import on_store_of
from pt2kit.errors import (
    FileAccessError,
    FilePermissionError,
    MissingFileError,
    Pt2Error,
    UnsupportedError,
    quote,
)
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress
from pt2kit.schema.dtypes import DTYPE_BY_NAME, DType
from pt2kit.schema.values import Storage, Tensor, contiguous_strides
from pt2kit.tools.dense import dense

SUFFIX: Final = ".safetensors"
SINGLE: Final = f"model{SUFFIX}"
INDEX_SUFFIX: Final = ".index.json"
#: In the metadata of an export, which a later export may therefore remove.
MARK: Final = {"written by": "pt2kit"}
_METADATA: Final = "__metadata__"
_DTYPES: Final = {dtype.safetensors: dtype for dtype in DTYPE_BY_NAME.values() if dtype.safetensors}
#: torch keeps two of these in each element, along the last axis. It has no dtype of six bits.
_PAIRED: Final = "F4"
_BITS: Final = {name: 8 * dtype.itemsize for name, dtype in _DTYPES.items()}
_BITS.update({_PAIRED: 4, "F6_E2M3": 6, "F6_E3M2": 6})


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: Any = None


class Checkpoint(NamedTuple):
    """The files to write."""

    shards: list[tuple[File, Mapping[str, Tensor]]]
    index_path: str | None
    #: What a single file is called, and shards are named after. None for a file object.
    path: str | None

    @property
    def files(self) -> list[File]:
        return [file for file, _ in self.shards] + ([self.index_path] if self.index_path else [])


def read_checkpoint(
    f: File, stack: ExitStack, limits: Limits, output: File | None = None
) -> dict[str, Tensor]:
    """The tensors of a file, of the shards that an index names, or of a folder with either.

    Their data stays in the files, which `stack` keeps open. None of those may be `output`.
    """

    def opened(f: File) -> Source:
        if output is not None:
            refuse_overwriting(output, f, "the checkpoint")
        return stack.enter_context(whole_file(f))

    path = path_of(f, "read")
    query = ""
    if path is not None and is_url(path):
        from pt2kit.container import remote

        f = path = remote.at_one_revision(path)
        if not re.search(r"\.(json|safetensors)(\?|$)", path) and remote.is_remote_folder(path):
            # A token for a folder holds for its files, whereas one for the index does not.
            query = "".join(path.partition("?")[1:])
            f = path = _find_in_folder(on_store_of(path, path.removesuffix(query)), limits, query)
    elif path is not None and is_folder(path):
        f = path = _find_in_folder(path, limits)
    file = opened(f)
    if path is None or not re.search(r"\.json(\?|$)", path, re.IGNORECASE):
        return _read_file(file, limits)
    tensors = {}
    shards = dict[str, dict[str, Tensor]]()
    sources: dict[str, Source] = {}
    for name, shard in _read_index(file, limits).weight_map.items():
        if re.search(r"[/\\:]", shard) or shard in ("", ".", ".."):
            _fail(file, f"the shard {quote(shard)} is not beside it")
        if shard not in shards:
            place = beside(path, shard + query)
            sources[place] = opened(place)
            shards[shard] = _read_file(sources[place], limits)
        if name not in shards[shard]:
            _fail(file, f"it puts {quote(name)} in {quote(shard)}, which lacks it")
        tensors[name] = shards[shard][name]
    if len(sources) > 1:
        _hold_together(sources)
    return tensors


def _hold_together(shards: Mapping[str, Source]) -> None:
    """Make it an error if one of the open `shards` is replaced, since the others may be too."""
    for shard in shards.values():
        if isinstance(shard, WatchedFile):
            shard.is_bound_to_name = True
    # A copy will never ask its server again. The last one is newer than all the others.
    for place, shard in list(shards.items())[:-1]:
        is_copy = is_url(place) and (not shard.remote or shard.size <= GAP)
        if is_copy:
            with whole_file(place) as again:
                if not same_bytes(shard, again):
                    raise changed_meanwhile(shard.label)


def is_marked(file: Source, mark: Mapping[str, str], limits: Limits = DEFAULT_LIMITS) -> bool:
    """Whether `file` is a safetensors file or an index that has `mark` in its metadata."""
    try:
        if file.label.endswith(INDEX_SUFFIX):
            metadata = _read_index(file, limits).metadata
        else:
            metadata = _decode(_read_header(file, limits)[0].get(_METADATA, b"null"), Any, file)
    except FileAccessError:
        raise
    except Pt2Error:
        return False
    return isinstance(metadata, dict) and mark.items() <= metadata.items()


def _read_index(file: Source, limits: Limits) -> _Index:
    limits.enforce("json_bytes", file.size, file.label)
    try:
        return msgspec.convert(json.loads(read_all(file)), _Index)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        _fail(file, str(error))


def _find_in_folder(path: str, limits: Limits, query: str = "") -> str:
    join = posixpath.join if is_url(path) else os.path.join
    single = on_store_of(path, join(path, SINGLE) + query)
    index = on_store_of(path, join(path, SINGLE + INDEX_SUFFIX) + query)
    denials: list[FilePermissionError] = []

    @contextmanager
    def unless_absent() -> Iterator[None]:
        try:
            with suppress(MissingFileError):
                yield
        except FilePermissionError as error:
            if not is_url(path):
                raise
            denials.append(error)  # A bucket that cannot be listed denies a key that it lacks.

    has_single = False
    with unless_absent(), whole_file(single, one_version=False):
        has_single = True
    shards = None
    with unless_absent(), whole_file(index) as file:
        shards = set(_read_index(file, limits).weight_map.values()) if has_single else set()
    if denials and shards is None and not has_single:
        raise denials[0]
    if shards is not None and not has_single:
        return index
    if has_single and (shards is None or shards <= {SINGLE}):
        return single
    first, second = ("both", "and") if has_single else ("neither", "nor")
    raise Pt2Error(
        f"{label_of(path)}: holds {first} {SINGLE} {second} {SINGLE}{INDEX_SUFFIX}.",
        "Name the file or the index itself.",
    )


def _read_header(file: Source, limits: Limits) -> tuple[dict[str, msgspec.Raw], int]:
    """The entries, and where the data starts."""
    start = 8 + int.from_bytes(file.read(0, min(8, file.size)), "little")
    if start > file.size:
        is_zip = file.read(0, min(2, file.size)) == b"PK"
        found = "it is a zip file, as torch.save writes" if is_zip else "it has no header"
        _fail(file, found)
    limits.enforce("json_bytes", start, file.label)
    return _decode(file.read(8, start - 8), dict[str, msgspec.Raw], file), start


def _read_file(file: Source, limits: Limits) -> dict[str, Tensor]:
    entries, start = _read_header(file, limits)
    tensors = {}
    for name, text in entries.items():
        if name == _METADATA:
            continue
        entry = _decode(text, _Entry, file)
        if entry.dtype not in _BITS:
            _fail(file, f"{quote(name)} has the unknown dtype {quote(entry.dtype)}")
        first, last = entry.data_offsets
        shape = entry.shape
        if len(shape) > 64 or min(first, last, *shape) < 0 or start + last > file.size:
            _fail(file, f"{quote(name)} lies outside the file")
        if math.prod(shape) * _BITS[entry.dtype] != 8 * (last - first):
            _fail(file, f"the shape of {quote(name)} does not fit its data")
        data = Window(file, start + first, last - first)
        dtype, sizes = _as_in_torch(entry)
        tensors[name] = Tensor(Storage(data), dtype, sizes, contiguous_strides(sizes))
    return tensors


def _as_in_torch(entry: _Entry) -> tuple[DType, tuple[int, ...]]:
    """Return torch's dtype and sizes. What it cannot hold gets a dtype that no weight has."""
    if entry.dtype == _PAIRED and entry.shape[-1] % 2 == 0:
        return _DTYPES[_PAIRED], (*entry.shape[:-1], entry.shape[-1] // 2)
    if _BITS[entry.dtype] % 8:
        return DType(entry.dtype, 1), entry.shape
    return _DTYPES[entry.dtype], entry.shape


def _decode(text: bytes | msgspec.Raw, kind: Any, file: Source) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        _fail(file, str(error))


def _fail(file: Source, problem: str) -> NoReturn:
    raise Pt2Error(
        f"{file.label}: is not a sound safetensors checkpoint: {problem}.",
        "Pass a .safetensors file, the index of its shards, or their folder.",
    )


def beside(path: str, name: str) -> str:
    if is_url(path):
        folder = posixpath.dirname(path.partition("?")[0])
        return on_store_of(path, posixpath.join(folder, name))
    return os.path.join(os.path.dirname(path), name)


def with_ending(path: str, ending: str) -> str:
    """Return `path` with `ending` in the place of its ``.safetensors``, if it has that."""
    return on_store_of(path, path.removesuffix(SUFFIX) + ending)


def unfit_reason(tensor: Tensor) -> str | None:
    dtype = tensor.dtype
    if dtype.safetensors == _PAIRED and not tensor.sizes:
        return f"safetensors has no form of a {dtype.name} without dimensions"
    return None if dtype.safetensors else f"pt2kit knows no safetensors form of {dtype.name}"


def write_checkpoint(
    checkpoint: Checkpoint,
    metadata: Mapping[str, str],
    progress: Progress | None = None,
    make_room: Callable[[], object] | None = None,
) -> None:
    """Write all the files, call `make_room`, and then give them their names, the index last."""
    # The widest elements come first, so that every tensor is aligned.
    shards = [
        (file, dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)))
        for file, shard in checkpoint.shards
    ]
    tensors = [tensor for _, shard in shards for tensor in shard.values()]
    done = 0
    total = sum(tensor.nbytes for tensor in tensors)
    written = []
    with ExitStack() as last, ExitStack() as outputs:
        if checkpoint.index_path is not None:  # Entered first, so that it appears last.
            where = {
                name: os.path.basename(str(file))
                for file, shard in checkpoint.shards
                for name in shard
            }
            document = {"metadata": {"total_size": total, **MARK}, "weight_map": where}
            out = outputs.enter_context(atomic_output(checkpoint.index_path))
            write_fully(out, json.dumps(document, indent=2).encode())
            written.append(out)
        with read_ahead(map(dense, tensors)):
            for file, shard in shards:
                out = outputs.enter_context(atomic_output(file))
                write_fully(out, _header(shard, metadata))
                for chunk in Joined(map(dense, shard.values())).chunks():
                    write_fully(out, chunk)
                    done += len(chunk)
                    if progress is not None:
                        progress(done, total)
                written.append(out)
        if make_room is not None:
            for out in written:
                settle(out)
            if not is_url(checkpoint.path or ""):  # An upload may take long.
                last.enter_context(uninterrupted())
            make_room()


def plan_checkpoint(
    f: File, tensors: Mapping[str, Tensor], shard_bytes: int | None = None
) -> Checkpoint:
    """Split the tensors into files named after `f`. A folder is made if `f` names one."""
    for name, tensor in tensors.items():
        if reason := unfit_reason(tensor) or (name == _METADATA and "the name is reserved"):
            raise UnsupportedError(f"{quote(name)} cannot be written, since {reason}.")
    path = path_of(f, "write")
    if path is not None and (is_folder(path) or path.endswith(("/", os.sep))):
        if not is_url(path):
            os.makedirs(system_path(path), exist_ok=True)
        f = path = on_store_of(path, path + SINGLE) if is_url(path) else os.path.join(path, SINGLE)
    shards = [dict[str, Tensor]()]
    size = 0
    for name, tensor in tensors.items():
        if shard_bytes is not None and shards[-1] and size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return Checkpoint([(f, tensors)], None, path)
    if path is None:
        raise Pt2Error("Shards are several files, so they need a path or a folder.", "Pass one.")
    files: list[tuple[File, Mapping[str, Tensor]]] = [
        (with_ending(path, f"-{number:05}-of-{len(shards):05}{SUFFIX}"), shard)
        for number, shard in enumerate(shards, start=1)
    ]
    return Checkpoint(shards=files, index_path=with_ending(path, SUFFIX + INDEX_SUFFIX), path=path)


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {_METADATA: {**metadata, "format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        stop = start + tensor.nbytes
        dtype = tensor.dtype.safetensors or ""
        shape = tensor.sizes
        if dtype == _PAIRED:
            shape = (*shape[:-1], 2 * shape[-1])
        entries[name] = _Entry(dtype, shape, (start, stop))
        start = stop
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
