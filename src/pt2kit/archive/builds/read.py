"""The builds of an archive, whether stock torch or pt2kit wrote them."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import asdict, replace

from pt2kit.archive import paths
from pt2kit.archive.builds.build import (
    DEVICE_KEY,
    METADATA_SUFFIX,
    OBJECTS_CONFIG,
    WEIGHTS_CONFIG,
    Build,
    BuildEntry,
    Origin,
    code_of,
)
from pt2kit.archive.builds.generated_cpp import read_generated_code
from pt2kit.archive.builds.weights import split_blob
from pt2kit.archive.reader import Reader
from pt2kit.archive.storages import Storages
from pt2kit.container import Buffer, Payload, read_all, same_bytes
from pt2kit.container.files import access_error
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import UNLIMITED, Limits
from pt2kit.schema import json_io
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import Tensor, Value

T = TypeVar("T")
_Pickled = dict[str, tuple[str, tuple[int, ...], tuple[int, ...], int]]
_AGAIN = "Restore the file from a good copy, or package the model again."


def read_builds(reader: Reader) -> dict[str, Build]:
    return {name: read_build(reader, name) for name in reader.builds}


def read_build(reader: Reader, name: str) -> Build:
    where, limits = reader.directory.where(paths.BUILDS + name), reader.limits
    build = _from_files(dict(reader.builds[name]), limits, where)
    storages = Storages(reader.directory, name, {}, {})
    for argument, file in _take_objects(build, limits, where).items():
        build.objects[argument] = reader.directory.member(paths.CONSTANTS + file)
    if config := build.files.pop(WEIGHTS_CONFIG, None):
        build.weights = _pickled_weights(
            _decode_file(config, _Pickled, limits, where), storages, where
        )
    if name in reader.manifest.builds:
        listing = reader.directory.where(paths.MANIFEST)
        entry = json_io.convert(reader.manifest.builds[name], BuildEntry, listing)
        _apply(entry, build, storages, where)
    else:
        split_blob(build, where)
    if build.origin.device.startswith(paths.NEEDS_PT2KIT):
        raise CorruptArchiveError(
            f"{where}: needs {paths.MANIFEST}, which is missing or does not describe it. {_AGAIN}"
        )
    return build


def build_from_files(names: Iterable[str | os.PathLike[str]], where: str) -> Build:
    """The build whose files the compiler listed."""
    build = _from_files(read_files(names, where), UNLIMITED, where)
    listed = _take_objects(build, UNLIMITED, where)
    if missing := sorted(set(listed.values()) - build.files.keys()):
        raise ValueError(
            f"{where}: {OBJECTS_CONFIG} names {quote(missing)}, which the list lacks. "
            "Pass every file that the compiler returned."
        )
    build.objects = {argument: build.files[file] for argument, file in listed.items()}
    build.files = {name: file for name, file in build.files.items() if name not in listed.values()}
    split_blob(build, where)
    return build


def _from_files(files: dict[str, Payload], limits: Limits, where: str) -> Build:
    metadata, code = read_metadata(files, limits, where), read_generated_code(files, limits, where)
    return Build(files, Origin.from_metadata(metadata), code=code, metadata=metadata)


def _take_objects(build: Build, limits: Limits, where: str) -> dict[str, str]:
    config = build.files.pop(OBJECTS_CONFIG, None)
    return {} if config is None else _decode_file(config, dict[str, str], limits, where)


def read_metadata(files: Mapping[str, Payload], limits: Limits, where: str) -> dict[str, str]:
    """torch's description of a build, with the entries that its author added."""
    names = [name for name in files if name.endswith(METADATA_SUFFIX)]
    if not names:
        return {}
    chosen = max(names, key=lambda name: ".wrapper" in name)
    return _decode_file(files[chosen], dict[str, str], limits, f"{where}/{chosen}")


def with_device_key(files: Mapping[str, Payload], key: str, limits: Limits) -> dict[str, Payload]:
    """`files` with another device in their metadata."""
    changed = dict(files)
    for name, payload in files.items():
        if name.endswith(METADATA_SUFFIX):
            metadata = _decode_file(payload, dict[str, str], limits, name) | {DEVICE_KEY: key}
            changed[name] = Buffer(json.dumps(metadata).encode())
    return changed


def _decode_file(payload: Payload, kind: type[T], limits: Limits, where: str) -> T:
    limits.enforce("json_bytes", payload.size, where)
    return json_io.decode(read_all(payload), kind, where)


def _apply(entry: BuildEntry, build: Build, storages: Storages, where: str) -> None:
    limits = storages.directory.limits
    if entry.code != code_of(build):
        raise CorruptArchiveError(
            f"{where}: the code was changed after it was packaged, so what {paths.MANIFEST} says "
            f"of its weights and inputs may be wrong. {_AGAIN}"
        )
    if entry.shares_weights:
        build.files = with_device_key(build.files, entry.origin.device, limits)
        build.metadata[DEVICE_KEY] = entry.origin.device
    # What torch's own metadata says stands, since that is what its loaders go by.
    stated = asdict(Origin.from_metadata(build.metadata))
    build.origin = replace(entry.origin, **{key: value for key, value in stated.items() if value})
    build.blob, build.interface = entry.blob, entry.interface
    build.shares_weights, build.holds_program = entry.shares_weights, entry.holds_program
    for fqn, tagged in entry.weights.items():
        build.weights[fqn] = _checked(from_tagged(tagged, limits, where, storages.at), fqn, where)
    if entry.blob is not None:
        build.files.pop(entry.blob.file, None)
        if entry.blob.sizes.keys() != build.weights.keys():
            raise CorruptArchiveError(f"{where}: its blob lists other weights than it. {_AGAIN}")


def _pickled_weights(config: _Pickled, storages: Storages, where: str) -> dict[str, Tensor]:
    weights = {}
    for fqn, (file, sizes, strides, offset) in config.items():
        view = storages.saved(paths.WEIGHTS + file)
        if isinstance(view, Tensor):
            view = Tensor(view.storage, view.dtype, sizes, strides, offset, view.device)
        weights[fqn] = _checked(view, fqn, where)
    return weights


def _checked(value: Value, fqn: str, where: str) -> Tensor:
    if not (
        isinstance(value, Tensor)
        and value.is_plain
        and value.storage is not None
        and len(value.sizes) == len(value.strides)
        and all(0 <= number < 1 << 63 for number in (value.offset, *value.sizes, *value.strides))
        and value.extent <= value.storage.data.size
    ):
        raise CorruptArchiveError(
            f"{where}: the weight {quote(fqn)} is not a plain tensor that fits its data. {_AGAIN}"
        )
    return replace(value, requires_grad=False, is_parameter=False)


_READ_WHOLE = 16 << 20


def read_files(names: Iterable[str | os.PathLike[str]], where: str) -> dict[str, Payload]:
    """By their base names, since a build's folder is flat."""
    files: dict[str, Payload] = {}
    for path in dict.fromkeys(os.fspath(name) for name in names):
        payload = _file_payload(path)
        first = files.setdefault(os.path.basename(path), payload)
        if first is not payload and not same_bytes(first, payload):
            raise ValueError(
                f"{where}: two different files are named {quote(os.path.basename(path))}. "
                "Give each compiled model its own list, in a dict."
            )
    return files


def _file_payload(path: str) -> Payload:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size <= _READ_WHOLE:
                return Buffer(file.read())
            return Buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise access_error(path, "read", error) from error
