"""Digests of a rank's program and weights. They notice a mix-up, not a forgery."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.checks.collectives import GROUP, REPLICATE
from pt2kit.checks.unused import unused_weights
from pt2kit.container import Member, Payload
from pt2kit.container.payloads import crc_of
from pt2kit.container.read_plan import fetch
from pt2kit.schema.arguments import graphs_in, leaves_in
from pt2kit.schema.program import Argument, Ranks
from pt2kit.schema.values import Tensor, Value, Wrapper, is_contiguous, tensors_in
from pt2kit.tools.dense import dense

_OF_MODELS: Final = (paths.MODELS, paths.WEIGHTS, paths.CONSTANTS, paths.BUILDS, paths.OURS)


class Replica(NamedTuple):
    """A key that is equal for several ranks' copies of one weight, or of one part of it."""

    name: str
    mesh: tuple[int, ...]
    place: str


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def graph_digest(checked: Checked) -> str:
    """Hash the operators and their arguments, without the devices and groups of a load."""
    return digest_of(_calls(checked, _is_portable), checked.graph.outputs)


def _calls(checked: Checked, is_kept: Callable[[Argument], bool]) -> list[object]:
    calls: list[object] = []
    for graph in graphs_in(checked.graph):
        for node in graph.nodes:
            args = [named.arg for named in node.inputs if named.name != GROUP]
            leaves = [leaf for leaf in leaves_in(args) if is_kept(leaf)]
            calls.append((node.target, leaves))
    return calls


def _is_portable(leaf: Argument) -> bool:
    """Tell whether an argument is hashed. A subgraph's calls are listed by themselves."""
    return "as_device" not in leaf and "as_graph" not in leaf


def _is_common(leaf: Argument) -> bool:
    return any(kind in leaf for kind in ("as_tensor", "as_float", "as_bool", "as_scalar_type"))


def weights_digest(checked: Checked) -> str:
    """Hash the values that the program reads, however an archive lays them out."""
    unused = unused_weights(checked)
    weights = checked.model.weights()
    return digest_of(checksums({name: weights[name] for name in weights.keys() - unused}))


def common_digest(checked: Checked, ranks: Ranks, *, has_plain: bool) -> str:
    """Hash what all the ranks that this one talks to must have too, if they are of one model.

    With `has_plain`, the parameters that are no DTensors count as replicated.
    """
    peers = {rank for members in ranks.groups.values() for rank in members}
    meshes = [at for at, mesh in enumerate(ranks.meshes) if peers.issubset(mesh.ranks)]
    if not meshes:  # It was sharded by hand, or is one stage of a pipeline.
        return ""
    shards = {name: shard for name, shard in sorted(ranks.shards.items()) if shard.mesh in meshes}
    names = {name for name, shard in shards.items() if set(shard.placements) == {REPLICATE}}
    if has_plain:
        parameters = {given.target for given in checked.inputs if given.kind == "parameter"}
        names.update(filter(None, parameters - ranks.shards.keys()))
    weights = checked.model.weights()
    layouts = [(name, shard.shape, shard.placements) for name, shard in shards.items()]
    # Until its DTensors are taken apart, every rank makes the same calls, with its own integers.
    operators = [] if ranks.is_lowered else _calls(checked, _is_common)
    values = checksums({name: weights[name] for name in names & weights.keys()})
    return digest_of(layouts, operators, values)


def replicas_of(checked: Checked) -> dict[Replica, str]:
    """The checksums of the DTensor weights of which other ranks have copies."""
    if (ranks := checked.ranks) is None:
        return {}
    weights = checked.model.weights()
    replicas = {}
    for name, shard in ranks.shards.items():
        is_placed = shard.offsets is not None or shard.runs is not None
        if name in weights and is_placed and REPLICATE in shard.placements:
            mesh = tuple(ranks.meshes[shard.mesh].ranks)
            sizes = [tensor.sizes for tensor in tensors_in(weights[name])]
            replicas[name] = Replica(name, mesh, repr([shard.offsets, shard.runs, sizes]))
    found = checksums({name: weights[name] for name in replicas})
    return {replicas[name]: checksum for name, checksum in found.items()}


def archive_digest(reader: Reader) -> str:
    """Hash all the models of an archive, alike for a zip file and its unpacked folder."""
    members = sorted(reader.directory.members.items())
    return digest_of([(name, _crc(one)) for name, one in members if name.startswith(_OF_MODELS)])


def checksums(values: Mapping[str, Value]) -> dict[str, str]:
    """Return a checksum for each tensor among `values`, in the order of their names."""
    payloads = {
        name: [_elements(tensor) for tensor in tensors_in(values[name])]
        for name in sorted(values)
        if isinstance(values[name], Tensor | Wrapper)
    }
    fetch(one for parts in payloads.values() for one in parts if _stored_crc(one) is None)
    return {
        name: " ".join(f"{one.size}:{_crc(one):08x}" for one in parts)
        for name, parts in payloads.items()
    }


def _elements(tensor: Tensor) -> Payload:
    """Return a tensor's elements, as its storage if it can, whose CRC a zip's index has."""
    if tensor.storage is None or not is_contiguous(tensor.sizes, tensor.strides):
        return dense(tensor)
    return tensor.storage.data if tensor.storage.data.size == tensor.nbytes else dense(tensor)


def _stored_crc(payload: Payload) -> int | None:
    return payload.crc if isinstance(payload, Member) else None


def _crc(payload: Payload) -> int:
    stored = _stored_crc(payload)
    return crc_of(payload) if stored is None else stored
