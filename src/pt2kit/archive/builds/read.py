"""The builds of an archive, whether stock torch or pt2kit wrote them."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from pt2kit.archive import paths
from pt2kit.archive.builds.build import (
    DEVICE_KEY,
    METADATA_SUFFIX,
    OBJECTS_CONFIG,
    PACKAGE_AGAIN,
    Build,
    BuildEntry,
    CheckedBuild,
    Origin,
    check_build,
    code_of,
)
from pt2kit.archive.builds.generated_cpp import read_generated_code
from pt2kit.archive.builds.weights import split_blob
from pt2kit.archive.directory import Directory
from pt2kit.archive.storages import Known, Storages
from pt2kit.container import Buffer, Payload, read_all, same_bytes
from pt2kit.container.files import access_error
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import UNLIMITED, Limits, Trust
from pt2kit.schema import json_io
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import Tensor

T = TypeVar("T")
_Pickled = dict[str, tuple[str, tuple[int, ...], tuple[int, ...], int]]


_READ_WHOLE = 16 << 20
_VECTOR_FLAGS = {"-mavx512f": "AVX512", "-mavx2": "AVX2"}


def read_build(
    name: str,
    files: Mapping[str, Payload],
    entry: Any,
    directory: Directory,
    trust: Trust,
    known: Known,
) -> CheckedBuild:
    """`entry` is the manifest's, if it has one."""
    where, limits = directory.where(paths.BUILDS + name), directory.limits
    build = _from_files(dict(files), limits, where)
    # Stock torch puts the weights of two builds in one member only if they were one storage.
    storages = Storages(directory, paths.BUILDS + ("" if entry is None else name), {}, known)
    for argument, file in _take_objects(build, limits, where).items():
        build.objects[argument] = directory.member(paths.CONSTANTS + file)
    if config := build.files.pop(paths.WEIGHTS_CONFIG, None):
        listing = _decode_file(config, _Pickled, limits, where)
        directory.prefetch(zips=(paths.WEIGHTS + file for file, *_ in listing.values()))
        for fqn, (file, sizes, strides, offset) in listing.items():
            view = storages.saved(paths.WEIGHTS + file)
            if isinstance(view, Tensor):
                view = Tensor(view.storage, view.dtype, sizes, strides, offset, view.device)
            build.weights[fqn] = view
    if entry is None:
        split_blob(build, where)
    else:
        listed = json_io.convert(entry, BuildEntry, directory.where(paths.MANIFEST))
        _apply(listed, build, storages, where)
    if build.origin.device.startswith(paths.NEEDS_PT2KIT):
        problem = f"needs {paths.MANIFEST}, which is missing or does not describe it"
        raise CorruptArchiveError(f"{where}: {problem}.", PACKAGE_AGAIN)
    return check_build(build, where, limits, trust)


def build_from_files(names: Iterable[str | os.PathLike[str]], where: str) -> Build:
    """The build whose files the compiler listed."""
    build = _from_files(_read_files(names, where), UNLIMITED, where)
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
    metadata, code = _read_metadata(files, limits, where), read_generated_code(files, limits, where)
    origin, flags = Origin.from_metadata(metadata), code.machine_flags if code else []
    # Up to torch 2.9 the metadata has only the device.
    stated = (isa for flag, isa in _VECTOR_FLAGS.items() if flag in flags)
    origin.vector_isa = origin.vector_isa or next(stated, "")
    return Build(files, origin, code=code, metadata=metadata)


def _take_objects(build: Build, limits: Limits, where: str) -> dict[str, str]:
    config = build.files.pop(OBJECTS_CONFIG, None)
    return {} if config is None else _decode_file(config, dict[str, str], limits, where)


def _read_metadata(files: Mapping[str, Payload], limits: Limits, where: str) -> dict[str, str]:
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
            f"of its weights and inputs may be wrong.",
            PACKAGE_AGAIN,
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
        build.weights[fqn] = from_tagged(tagged, limits, where, storages.at)
    if entry.blob is not None:
        build.files.pop(entry.blob.file, None)


def _read_files(names: Iterable[str | os.PathLike[str]], where: str) -> dict[str, Payload]:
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
