"""The rank that a program was exported on: recording it, and refusing to run on another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from pt2kit.compat.process_groups import group_named, has_process_group, is_dtensor, shard_offsets
from pt2kit.errors import RankError, quote
from pt2kit.schema.program import Mesh, Ranks, Shard

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_ONE_ARCHIVE = (
    "Give each rank the file that it saved, or use pt2kit.distributed.save and load_module."
)


def ranks_of_group(group: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(group))


def dtensors_of(program: ExportedProgram) -> dict[str, Any]:
    weights = {**program.state_dict, **program.constants}
    return {name: value for name, value in weights.items() if is_dtensor(value)}


def record_ranks(group_names: Iterable[str], dtensors: Mapping[str, Any]) -> Ranks:
    """This process's. A name that is no group of torch's belongs to a custom operator."""
    distributed = torch.distributed
    ranks = Ranks(distributed.get_world_size(), distributed.get_rank())
    groups, meshes = list(filter(None, map(group_named, group_names))), list[Any]()
    for name, tensor in dtensors.items():
        if (mesh := tensor.device_mesh) not in meshes:
            meshes.append(mesh)
            layout = list(mesh.shape), mesh.mesh.flatten().tolist(), [*(mesh.mesh_dim_names or ())]
            ranks.meshes.append(Mesh(*layout))
            groups += mesh.get_all_groups() if mesh.get_coordinate() is not None else ()
        placements, offsets = list(map(repr, tensor.placements)), shard_offsets(tensor)
        ranks.shards[name] = Shard(list(tensor.shape), meshes.index(mesh), placements, offsets)
    ranks.groups = {group.group_name: ranks_of_group(group) for group in groups}
    return ranks


def require_own_rank(ranks: Ranks, where: str) -> None:
    """A collective names its group but not its size, so any group of that name would answer."""
    saved = f"{where}: was exported on rank {ranks.rank} of {ranks.world_size}"
    if not has_process_group():
        remedy = "Call torch.distributed.init_process_group first."
        raise RankError(f"{saved}, and this process has no process group.", remedy)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if (rank, size) != (ranks.rank, ranks.world_size):
        raise RankError(f"{saved}, and this is rank {rank} of {size}.", _ONE_ARCHIVE)
    for name, members in ranks.groups.items():
        group = group_named(name)
        if (found := group and ranks_of_group(group)) != members:
            here = "there is no such group" if found is None else f"it has {quote(found)}"
            raise RankError(
                f"{saved}, where the group {quote(name)} had the ranks {quote(members)}. "
                f"In this process {here}.",
                "Make the same groups in the same order, or use pt2kit.distributed.save and "
                "load_module.",
            )


def refuse_other_rank(ranks: Ranks | None, where: str) -> None:
    """For a load, which may come before the groups are made."""
    if ranks is not None and has_process_group():
        made = {name: members for name, members in ranks.groups.items() if group_named(name)}
        require_own_rank(Ranks(ranks.world_size, ranks.rank, made), where)
