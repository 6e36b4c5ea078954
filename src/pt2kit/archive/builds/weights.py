"""A build's weights, from its blob or from the program that it was compiled from."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from pt2kit.archive.builds.build import BLOB_SUFFIX, NUMBERED_WEIGHT, Blob, Build, storage_of
from pt2kit.archive.builds.generated_cpp import CompiledWeight
from pt2kit.archive.sharing import plain_weights
from pt2kit.container import Member, Payload, Window, same_bytes
from pt2kit.container.payloads import resized
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.schema.model import Model
from pt2kit.schema.program import Device
from pt2kit.schema.values import Storage, Tensor


def split_blob(build: Build, where: str) -> None:
    """Turn a blob among the files into weights, if the source describes all that is in it."""
    blobs = [name for name in build.files if name.endswith(BLOB_SUFFIX)]
    if len(blobs) != 1 or build.code is None:
        return
    constants, blob = build.code.constants, build.files[blobs[0]]
    sizes = {constant.fqn: constant.room for constant in constants}
    if sum(constant.room for constant in constants) > blob.size:
        raise CorruptArchiveError(
            f"{where}: {quote(blobs[0])} is too short for the weights that the code reads.",
            "Compile the model again.",
        )
    if len(sizes) < len(constants) or not all(constant.dtype for constant in constants):
        return
    start = 0
    for constant in constants:
        room = constant.room
        data = blob.part(start, room) if isinstance(blob, Member) else Window(blob, start, room)
        build.weights[constant.fqn] = _weight(constant, Storage(data), build.origin.device)
        start += room
    build.blob = Blob(blobs[0], sizes)
    del build.files[blobs[0]]


def _weight(constant: CompiledWeight, storage: Storage, device: str) -> Tensor:
    assert constant.dtype is not None
    layout = constant.sizes, constant.strides, constant.offset
    return Tensor(storage, constant.dtype, *layout, Device(constant.device or device or "cpu"))


def borrow_weights(build: Build, model: Model) -> None:
    """Give a build that `lacks_weights` those of the program that it was compiled from."""
    if build.code is None or not build.lacks_weights:
        return
    constants, named = build.code.constants, _plain_weights(model)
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
    named, different = _plain_weights(model), []
    for constant in build.code.constants if build.code else ():
        ours, theirs = build.weights.get(constant.fqn), named.get(constant.fqn)
        if not (ours and theirs and _fits(theirs, constant) and ours.offset == theirs.offset):
            continue
        if constant.fqn in state or same_bytes(_used_bytes(ours), _used_bytes(theirs)):
            build.weights[constant.fqn] = theirs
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
