"""A build's weights, from its blob or from the program that it was compiled from."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from pt2kit.archive.builds.build import (
    BLOB_SUFFIX,
    LITERAL,
    NUMBERED_WEIGHT,
    Blob,
    Build,
    storage_of,
)
from pt2kit.archive.builds.generated_cpp import CompiledWeight, GeneratedCode
from pt2kit.archive.builds.library import weight_bytes
from pt2kit.archive.sharing import plain_weights
from pt2kit.container import Member, Payload, Window, same_bytes
from pt2kit.container.payloads import Joined, crc_of, resized
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.schema.model import Model
from pt2kit.schema.program import Device
from pt2kit.schema.values import Storage, Tensor


def split_blob(build: Build, where: str) -> None:
    """Turn a blob among the files into weights, if the source describes all that is in it."""
    blobs = [name for name in build.files if name.endswith(BLOB_SUFFIX)]
    if len(blobs) != 1 or build.code is None:
        return
    constants = build.code.constants
    blob = build.files[blobs[0]]
    sizes = {constant.fqn: constant.room for constant in constants}
    if sum(constant.room for constant in constants) > blob.size:
        raise CorruptArchiveError(
            f"{where}: {quote(blobs[0])} is too short for the weights that the code reads.",
            "Compile the model again.",
        )
    if len(sizes) < len(constants) or not all(constant.dtype for constant in constants):
        return
    build.weights |= _weights_in(blob, constants, build.origin.device)
    build.blob = Blob(blobs[0], sizes)
    del build.files[blobs[0]]


def library_weights(build: Build, files: Mapping[str, Payload]) -> dict[str, Tensor]:
    """Find the weights that can be read out of the library, which is among `files`."""
    code = build.code
    if code is None or not code.has_weights or build.library is None:
        return {}
    data = weight_bytes(files[build.library])
    if data is None or sum(constant.room for constant in code.constants) > data.size:
        return {}
    weights = _weights_in(data, code.constants, build.origin.device).items()
    return {fqn: weight for fqn, weight in weights if weight.extent <= storage_of(weight).data.size}


def _weights_in(blob: Payload, constants: list[CompiledWeight], device: str) -> dict[str, Tensor]:
    weights = {}
    start = 0
    for constant in constants:
        room = constant.room
        data = blob.part(start, room) if isinstance(blob, Member) else Window(blob, start, room)
        if constant.dtype is not None:
            weights[constant.fqn] = _weight(constant, Storage(data), device)
        start += room
    return weights


def baked_weights(build: Build, model: Model) -> dict[str, Tensor]:
    """Find the weights that the program reads and the code does not take under any name."""
    code = build.code
    known = build.interface
    assert code is not None and known is not None
    accounted = {*(constant.fqn for constant in code.constants), *known.aliases, *known.unused}
    return {
        name: weight
        for name, weight in _plain_weights(model).items()
        if name not in accounted and not name.rpartition(".")[2].startswith(LITERAL)
    }


def digest_of(weights: Mapping[str, Tensor]) -> str:
    return f"{crc_of(Joined(_used_bytes(weights[name]) for name in sorted(weights))):08x}"


def has_original_names(code: GeneratedCode, model: Model) -> bool:
    """Tell whether the code knows each weight by its name, which freezing changes."""
    names = dict(plain_weights(model))
    originals = (constant.copy_of or constant.fqn for constant in code.constants)
    return all(fqn in names or fqn.startswith(NUMBERED_WEIGHT) for fqn in originals)


def _weight(constant: CompiledWeight, storage: Storage, device: str) -> Tensor:
    assert constant.dtype is not None
    place = Device(constant.device or device or "cpu")
    return Tensor(storage, constant.dtype, constant.sizes, constant.strides, constant.offset, place)


def borrow_weights(build: Build, model: Model) -> None:
    """Give a build that `lacks_weights` those of the program that it was compiled from."""
    if build.code is None or not build.lacks_weights:
        return
    constants = build.code.constants
    named = _plain_weights(model)
    known = {constant.fqn for constant in constants}
    numbered = [constant for constant in constants if constant.fqn not in named]
    attributes = [named[name] for name in model.constants if name in named and name not in known]
    for constant in constants:
        if constant.fqn in named and _fits(named[constant.fqn], constant):
            build.weights[constant.fqn] = named[constant.fqn]
        elif constant.fqn.startswith(NUMBERED_WEIGHT):
            # Only its layout can tell which attribute this was.
            fitting = [value for value in attributes if _fits(value, constant)]
            if len(fitting) == 1 and sum(_fits(fitting[0], other) for other in numbered) == 1:
                build.weights[constant.fqn] = fitting[0]


def unify_storages(build: Build, model: Model, state: Collection[str]) -> list[str]:
    """Put weights on the program's storages where those hold the same, so views stay views.

    `state` goes there whatever the compiler has left in it. Returns the parameters for which the
    two have different values.
    """
    if build.code is None:
        return []
    named = _plain_weights(model)
    different = []
    own = build.weights or library_weights(build, build.files)
    for constant in build.code.constants:
        ours = own.get(constant.fqn)
        theirs = named.get(constant.fqn)
        if not (ours and theirs and _fits(theirs, constant) and ours.offset == theirs.offset):
            continue
        if constant.fqn in state or same_bytes(_used_bytes(ours), _used_bytes(theirs)):
            own[constant.fqn] = theirs
        elif constant.is_parameter and ours.extent == ours.nbytes:
            different.append(constant.fqn)  # A view's bytes may differ where it has no element.
    return different


def _plain_weights(model: Model) -> dict[str, Tensor]:
    return {
        name: replace(value, requires_grad=False, is_parameter=False)
        for name, value in plain_weights(model)
        if isinstance(value, Tensor) and value.is_plain and value.storage is not None
    }


def _used_bytes(tensor: Tensor) -> Payload:
    return resized(storage_of(tensor).data, tensor.extent)


def _fits(tensor: Tensor, constant: CompiledWeight) -> bool:
    layout = constant.dtype, constant.sizes, constant.strides
    return (tensor.dtype, tensor.sizes, tensor.strides) == layout
