"""Builds to the members of an archive."""

from __future__ import annotations

import json
from collections.abc import Mapping

from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.builds.build import (
    OBJECT_STEM,
    OBJECTS_CONFIG,
    Blob,
    Build,
    BuildEntry,
    CheckedBuild,
    code_of,
    storage_of,
)
from pt2kit.archive.builds.read import with_device_key
from pt2kit.archive.compiler_folders import without_folders
from pt2kit.archive.critical import IN_BUILD
from pt2kit.archive.draft import Draft
from pt2kit.archive.finder import Finder
from pt2kit.archive.layouts.torch_save import write_saved
from pt2kit.container import Buffer, Payload, Window
from pt2kit.container.payloads import Joined, resized
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.limits import UNLIMITED
from pt2kit.schema import json_io
from pt2kit.schema.model import Model
from pt2kit.schema.program import Tagged
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Storage, Tensor, tensors_in
from pt2kit.versions.releases import is_same_release

_WEIGHT_STEM = f"{paths.WEIGHTS}weight_"
# Stock torch would run the code without its weights. An unknown device stops it, with these words.
_REFUSAL = f"{paths.NEEDS_PT2KIT}shared weights; load it with pt2kit.aoti_load_package"


def add_build(
    draft: Draft, name: str, build: CheckedBuild, program: Model | None
) -> dict[Storage, str]:
    """Plan a build. If it holds a `program`, return where it has that program's storages."""
    built_by = build.origin.torch_version
    release = draft.release.name
    if draft.is_explicit and built_by and not is_same_release(built_by, release):
        warn(
            f"The build {quote(name)} was compiled by torch {built_by}, and stays as it is.",
            f"Compile it again to run it on torch {release}.",
        )
    draft.payloads.begin(paths.BUILDS + name)
    folder = f"{paths.BUILDS}{name}/"
    files = without_folders(build.files, build.library)
    entry = BuildEntry(code_of(build), build.origin, blob=build.blob)
    entry.interface = build.interface
    entry.shares_weights = _will_share(draft, name, build)
    parts: list[tuple[str, Payload]] = []
    if entry.shares_weights:
        entry.weights = _share(draft, build.weights)
        files = with_device_key(files, _REFUSAL, UNLIMITED)
    elif build.blob is not None:
        entry.weights, parts = _lay_out(folder + build.blob.file, build.blob, build.weights)
        files[build.blob.file] = Joined(part for _, part in parts)
        entry.holds_program = program is not None
    elif build.weights:
        config, parts = _pickle(draft, build)
        files[paths.WEIGHTS_CONFIG] = _json(config)
        entry.holds_program = program is not None
    else:
        entry.holds_program = build.holds_program
    if build.objects:
        stem = paths.CONSTANTS + OBJECT_STEM
        members = {key: draft.payloads.place(file, stem) for key, file in build.objects.items()}
        files[OBJECTS_CONFIG] = _json(
            {key: member.removeprefix(paths.CONSTANTS) for key, member in members.items()}
        )
    # Of several libraries, torch's loader may take the last.
    for file in sorted(files, key=lambda file: (file == build.library, file)):
        draft.add_file(folder + file, files[file])
    draft.manifest.builds[name] = json_io.to_plain(entry)
    return {} if program is None else _find_among(program, parts)


def _find_among(model: Model, parts: list[tuple[str, Payload]]) -> dict[Storage, str]:
    stored = Finder(parts)
    found = {}
    sizes = {location: part.size for location, part in parts}
    tensors = (tensor for _, _, value in model.entries() for tensor in tensors_in(value))
    for storage in dict.fromkeys(tensor.storage for tensor in tensors if tensor.storage):
        if location := stored.claim(storage.data, storage.data.size):
            if part := paths.split_part(location):
                # The blob pads a storage, which the program must get at its own size.
                found[storage] = paths.part(*part[:2], storage.data.size)
            elif sizes[location] == storage.data.size:
                found[storage] = location
    return found


def _will_share(draft: Draft, name: str, build: Build) -> bool:
    # Stock torch cannot read pickled weights from a folder that also holds a program's.
    is_beside = any(IN_BUILD not in entry.needs for entry in draft.manifest.programs.values())
    is_forced = build.blob is None and is_beside
    if not build.weights or not (build.shares_weights or is_forced):
        return False
    if not build.shares_weights and not draft.is_explicit:
        warn(
            f"The build {quote(name)} will load only with pt2kit, since torch cannot find its "
            "weights beside a program's.",
            "Pass share_weights=True to say that this is meant, or compile it with its weights in "
            "the library or in a blob.",
        )
    if draft.is_explicit and build.blob is None:
        raise UnsupportedError(
            f"The build {quote(name)} shares its weights, which torch {draft.release.name} cannot "
            "load.",
            "Choose no target, for a file that only pt2kit reads.",
        )
    return not draft.is_explicit


def _share(draft: Draft, weights: Mapping[str, Tensor]) -> dict[str, Tagged]:
    extents: dict[Storage, int] = {}
    for tensor in weights.values():
        storage = storage_of(tensor)
        extents[storage] = max(extents.get(storage, 0), tensor.extent)
    stored = Finder(draft.payloads.entries)
    members = {
        storage: stored.claim(storage.data, extent)
        or draft.payloads.place(storage.data, f"{paths.WEIGHTS}compiled_")
        for storage, extent in extents.items()
    }
    return {fqn: to_tagged(tensor, members.__getitem__) for fqn, tensor in weights.items()}


def _lay_out(
    member: str, blob: Blob, weights: Mapping[str, Tensor]
) -> tuple[dict[str, Tagged], list[tuple[str, Payload]]]:
    """The weights as they lie in the blob, and the blob's parts with their locations."""
    tagged = {}
    parts = []
    start = 0
    for fqn, size in blob.sizes.items():
        tensor = weights[fqn]
        location = paths.part(member, start, size)
        if tensor.extent > size:
            raise UnsupportedError(
                f"The weight {quote(fqn)} spans {tensor.extent:,} bytes, and the compiled code "
                f"has room for {size:,}.",
                "Compile the model again.",
            )
        tagged[fqn] = to_tagged(tensor, {storage_of(tensor): location}.__getitem__)
        parts.append((location, resized(storage_of(tensor).data, size)))
        start += size
    return tagged, parts


def _pickle(draft: Draft, build: Build) -> tuple[dict[str, object], list[tuple[str, Payload]]]:
    """Place a ``torch.save`` file for each storage. Return their config, and what each holds.

    Stock torch loads a file as one storage for all builds, so state that is only equal stays apart.
    """
    config: dict[str, object] = {}
    files = draft.pickled_weights
    written = build.written
    parts = dict[str, Payload]()
    for fqn, tensor in build.weights.items():
        storage = storage_of(tensor)
        dtype = tensor.dtype
        count = storage.data.size // dtype.itemsize
        key = (storage, dtype, tensor.device.type)
        data = Window(storage.data, 0, count * dtype.itemsize)
        if key not in files:
            whole = replace(tensor, storage=Storage(data), sizes=(count,), strides=(1,), offset=0)
            file = write_saved(whole, draft.protocol)[0]
            files[key] = draft.payloads.place(file, _WEIGHT_STEM, is_private=fqn in written)
        parts[paths.nested(files[key], 0)] = data
        name = files[key].removeprefix(paths.WEIGHTS)
        config[fqn] = (name, tensor.sizes, tensor.strides, tensor.offset)
    return config, list(parts.items())


def _json(document: object) -> Buffer:
    return Buffer(json.dumps(document).encode())
