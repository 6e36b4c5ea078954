"""The rank that a program was exported on: recording it, and refusing to run on another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.compat.process_groups import (
    group_named,
    has_process_group,
    is_dtensor,
    is_strided,
    shard_indices,
    shard_offsets,
)
from pt2kit.errors import RankError, quote
from pt2kit.objects.devices import META
from pt2kit.schema.program import Mesh, Ranks, Run, Shard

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
    """Describe this process's rank. A name that is no group of torch's is a custom operator's."""
    distributed = torch.distributed
    ranks = Ranks(distributed.get_world_size(), distributed.get_rank())
    groups = list(filter(None, map(group_named, group_names)))
    meshes = list[Any]()
    for name, tensor in dtensors.items():
        if (mesh := tensor.device_mesh) not in meshes:
            meshes.append(mesh)
            names = list(mesh.mesh_dim_names or ())
            ranks.meshes.append(Mesh(list(mesh.shape), mesh.mesh.flatten().tolist(), names))
            if mesh.get_coordinate() is not None:
                groups += mesh.get_all_groups()
        ranks.shards[name] = Shard(
            shape=list(tensor.shape),
            mesh=meshes.index(mesh),
            placements=list(map(repr, tensor.placements)),
            offsets=shard_offsets(tensor),
            runs=shard_runs(tensor) if is_strided(tensor) else None,
        )
    ranks.groups = {group.group_name: ranks_of_group(group) for group in groups}
    return ranks


def shard_runs(tensor: Any) -> list[list[Run]] | None:
    """The runs of the whole that a DTensor has on this rank, if they are known."""
    indices = shard_indices(tensor)
    return None if indices is None else list(map(_runs_in, indices))


def _runs_in(indices: list[int]) -> list[Run]:
    runs: list[Run] = []
    for index in indices:
        if runs and runs[-1].start + runs[-1].size == index:
            runs[-1] = Run(runs[-1].start, runs[-1].size + 1)
        else:
            runs.append(Run(index, 1))
    return runs


def settle_ranks(
    reader: Reader, programs: Mapping[str, Checked], builds: Mapping[str, Any], map_location: object
) -> None:
    """Give the loaded programs of ranks the versions that their first call compares."""
    signatures = filter(None, (build.signature for build in builds.values()))
    has_ranks = any(checked.ranks for checked in (*programs.values(), *signatures))
    if has_ranks and map_location not in ("meta", META):
        from pt2kit.tools.ranks.versions import settle_versions

        settle_versions(reader, programs, builds)


class RankCheck:
    """What a module of a rank's program asks before a call."""

    def __init__(self, checked: Checked) -> None:
        from pt2kit.checks.collectives import groups_in_use

        assert checked.ranks is not None  # Other programs need no check.
        self.ranks = checked.ranks
        self._where = checked.model.where
        #: The groups whose other ranks have not yet been seen to run the same model.
        self._unconfirmed = groups_in_use(checked.graph, checked.ranks)

    def require_own_rank(self) -> None:
        require_own_rank(self.ranks, self._where)

    def require_one_version(self, values: Callable[[], Iterable[Any]]) -> None:
        """Compare the ranks' versions at the first call, on the device of its `values`."""
        if not self._unconfirmed:
            return
        devices = [value.device for value in values() if isinstance(value, torch.Tensor)]
        device = next((one for one in devices if one.type != "cpu"), torch.device("cpu"))
        if device.type == "meta":
            return
        number = int(self.ranks.version.model[:15], 16) if self.ranks.version else 0
        bounds = torch.tensor([number, -number], device=device)
        for name in self._unconfirmed:
            torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group_named(name))
        if bounds.tolist() != [number, -number]:
            raise RankError(
                f"{self._where}: another rank has loaded an archive with other weights or another "
                "version of the program.",
                "Load one version on all ranks, as pt2kit.distributed.save writes it. Give each "
                "upload a name of its own.",
            )
        self._unconfirmed = []


def require_own_rank(ranks: Ranks, where: str) -> None:
    """Refuse another rank or other groups, since any group of a collective's name would answer."""
    saved = f"{where}: was exported on rank {ranks.rank} of {ranks.world_size}"
    if not has_process_group():
        remedy = "Call torch.distributed.init_process_group first."
        raise RankError(f"{saved}, and this process has no process group.", remedy)
    rank = torch.distributed.get_rank()
    size = torch.distributed.get_world_size()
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
    """Refuse to load another rank's program. The groups need not have been made yet."""
    if ranks is not None and has_process_group():
        made = {name: members for name, members in ranks.groups.items() if group_named(name)}
        require_own_rank(Ranks(ranks.world_size, ranks.rank, made), where)
