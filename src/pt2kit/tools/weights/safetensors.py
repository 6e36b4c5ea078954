"""The safetensors format as payloads: a length, a JSON header, then each tensor's elements.

Its own library needs a framework to hold the tensors, and all of them at once to write them.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Final, NoReturn

import msgspec

from pt2kit.container import File, Window, atomic_output, read_all, whole_file
from pt2kit.container.files import is_url, path_of
from pt2kit.container.output import write_fully
from pt2kit.container.sources import Source
from pt2kit.errors import MissingFileError, Pt2Error, UnsupportedError, quote
from pt2kit.limits import Limits, Progress
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.values import Storage, Tensor, contiguous_strides
from pt2kit.tools.dense import dense

SINGLE: Final = "model.safetensors"
_INDEX_SUFFIX: Final = ".index.json"
_METADATA: Final = "__metadata__"
_DTYPES: Final = {dtype.safetensors: dtype for dtype in DTYPE_BY_NAME.values() if dtype.safetensors}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_checkpoint(f: File, stack: ExitStack, limits: Limits) -> dict[str, Tensor]:
    """The tensors of a file, of the shards that an index names, or of a folder with either.

    Their data stays in the files, which `stack` keeps open.
    """
    path = path_of(f, "read")
    if path is not None and (os.path.isdir(path) or (is_url(path) and path.endswith("/"))):
        return _read_folder(path, stack, limits)
    file = stack.enter_context(whole_file(f))
    if path is None or not re.search(r"\.json(\?|$)", path):
        return _read_file(file, limits)
    limits.enforce("json_bytes", file.size, file.label)
    tensors, shards = {}, dict[str, dict[str, Tensor]]()
    for name, shard in _decode(read_all(file), _Index, file).weight_map.items():
        if re.search(r"[/\\:]", shard) or shard in ("", ".", ".."):
            _fail(file, f"the shard {quote(shard)} is not beside it")
        if shard not in shards:
            opened = stack.enter_context(whole_file(_beside(path, shard)))
            shards[shard] = _read_file(opened, limits)
        if name not in shards[shard]:
            _fail(file, f"it puts {quote(name)} in {quote(shard)}, which lacks it")
        tensors[name] = shards[shard][name]
    return tensors


def _read_folder(path: str, stack: ExitStack, limits: Limits) -> dict[str, Tensor]:
    join = posixpath.join if is_url(path) else os.path.join
    found = []
    for name in (SINGLE, SINGLE + _INDEX_SUFFIX):
        try:
            stack.enter_context(whole_file(join(path, name)))
        except MissingFileError:
            continue
        found.append(name)
    if len(found) != 1:
        first, second = ("both", "and") if found else ("neither", "nor")
        raise Pt2Error(
            f"{path}: holds {first} {SINGLE} {second} {SINGLE}{_INDEX_SUFFIX}.",
            "Name the file or the index itself.",
        )
    return read_checkpoint(join(path, found[0]), stack, limits)


def _read_file(file: Source, limits: Limits) -> dict[str, Tensor]:
    start = 8 + int.from_bytes(file.read(0, min(8, file.size)), "little")
    if start > file.size:
        is_zip = file.read(0, min(2, file.size)) == b"PK"
        found = "it is a zip file, as torch.save writes" if is_zip else "it has no header"
        _fail(file, found)
    limits.enforce("json_bytes", start, file.label)
    tensors = {}
    for name, text in _decode(file.read(8, start - 8), dict[str, msgspec.Raw], file).items():
        if name == _METADATA:
            continue
        entry = _decode(text, _Entry, file)
        if entry.dtype not in _DTYPES:
            _fail(file, f"{quote(name)} has the unknown dtype {quote(entry.dtype)}")
        (first, last), dtype, sizes = entry.data_offsets, _DTYPES[entry.dtype], entry.shape
        if len(sizes) > 64 or min(first, last, *sizes) < 0 or start + last > file.size:
            _fail(file, f"{quote(name)} lies outside the file")
        data = Storage(Window(file, start + first, last - first))
        tensors[name] = Tensor(data, dtype, sizes, contiguous_strides(sizes))
        if tensors[name].nbytes != last - first:
            _fail(file, f"the shape of {quote(name)} does not fit its data")
    return tensors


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


def _beside(path: str, name: str) -> str:
    if is_url(path):
        return posixpath.join(posixpath.dirname(path.partition("?")[0]), name)
    return os.path.join(os.path.dirname(path), name)


def unfit_reason(tensor: Tensor) -> str | None:
    dtype = tensor.dtype
    return None if dtype.safetensors else f"pt2kit knows no safetensors form of {dtype.name}"


def write_checkpoint(
    f: File,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    *,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
) -> None:
    """A folder gets ``model.safetensors``. Shards and their index are named after `f`.

    No file takes its name until all are written.
    """
    for name, tensor in tensors.items():
        if reason := unfit_reason(tensor) or (name == _METADATA and "the name is reserved"):
            raise UnsupportedError(f"{quote(name)} cannot be written, since {reason}.")
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    files, index = _plan_files(f, tensors, shard_bytes)
    with ExitStack() as stack:
        if index is not None:  # Entered first, so that it appears last.
            where = {n: os.path.basename(str(file)) for file, shard in files for n in shard}
            document = {"metadata": {"total_size": total}, "weight_map": where}
            stack.enter_context(atomic_output(index)).write(json.dumps(document, indent=2).encode())
        for file, shard in files:
            out = stack.enter_context(atomic_output(file))
            # The widest elements come first, so that every tensor is aligned.
            ordered = dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize))
            write_fully(out, _header(ordered, metadata))
            for chunk in (chunk for tensor in ordered.values() for chunk in dense(tensor).chunks()):
                write_fully(out, chunk)
                done += len(chunk)
                if progress is not None:
                    progress(done, total)


def _plan_files(
    f: File, tensors: Mapping[str, Tensor], shard_bytes: int | None
) -> tuple[list[tuple[File, Mapping[str, Tensor]]], str | None]:
    path = path_of(f, "write")
    if path is not None and (os.path.isdir(path) or path.endswith(("/", os.sep))):
        if not is_url(path):
            os.makedirs(path, exist_ok=True)
        f = path = path + SINGLE if is_url(path) else os.path.join(path, SINGLE)
    shards, size = [dict[str, Tensor]()], 0
    for name, tensor in tensors.items():
        if shard_bytes is not None and shards[-1] and size + tensor.nbytes > shard_bytes:
            shards, size = [*shards, {}], 0
        shards[-1][name], size = tensor, size + tensor.nbytes
    if len(shards) == 1:
        return [(f, tensors)], None
    if path is None:
        raise Pt2Error("Shards are several files, so they need a path or a folder.", "Pass one.")
    stem = path.removesuffix(".safetensors")
    names = (f"{stem}-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards)))
    return list(zip(names, shards, strict=True)), f"{stem}.safetensors{_INDEX_SUFFIX}"


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {_METADATA: {**metadata, "format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        stop = start + tensor.nbytes
        entries[name] = _Entry(tensor.dtype.safetensors or "", tensor.sizes, (start, stop))
        start = stop
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
