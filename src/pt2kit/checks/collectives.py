"""The nodes of a program that talk to other ranks, and its record of those ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Final

from pt2kit.checks.context import Context
from pt2kit.errors import quote
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.program import Graph, NamedArgument, Ranks

#: Those that name their group, and do nothing else with the network.
FUNCTIONAL: Final = (
    "torch.ops._c10d_functional.",
    "torch.ops._c10d_functional_autograd.",
    "torch.ops._dtensor.",
)
COLLECTIVES: Final = (
    *FUNCTIONAL,
    "torch.ops.c10d.",
    "torch.ops.c10d_functional.",
    "torch.ops.symm_mem.",
)
GROUP: Final = "group_name"
REPLICATE: Final = "Replicate()"


def group_arguments(graph: Graph) -> Iterator[NamedArgument]:
    nodes = (node for inner in graphs_in(graph) for node in inner.nodes)
    return (n for node in nodes for n in node.inputs if n.name == GROUP and "as_string" in n.arg)


def groups_in_use(graph: Graph, ranks: Ranks) -> list[str]:
    """The names of the groups on which a call is sure to meet other ranks.

    A mesh may have others, such as that of the replicas, whose calls need not be in step.
    """
    names = {named.arg["as_string"] for named in group_arguments(graph)}
    is_hidden = not graph.nodes or (bool(ranks.shards) and not ranks.is_lowered)
    if is_hidden:  # The collectives are inside compiled code, or inside DTensors.
        idle = _replica_groups(ranks)
        names.update(name for name, members in ranks.groups.items() if set(members) not in idle)
    return [name for name, members in ranks.groups.items() if name in names and members[1:]]


def _replica_groups(ranks: Ranks) -> list[set[int]]:
    """Find this rank's line along each dimension of a mesh that replicates every weight."""
    lines = []
    for number, mesh in enumerate(ranks.meshes):
        if ranks.rank not in mesh.ranks:
            continue
        position = mesh.ranks.index(ranks.rank)
        rows = [shard.placements for shard in ranks.shards.values() if shard.mesh == number]
        for dim, column in zip(range(len(mesh.shape)), zip(*rows, strict=False), strict=False):
            step = math.prod(mesh.shape[dim + 1 :])
            first = position - position // step % mesh.shape[dim] * step
            if set(column) == {REPLICATE}:
                lines.append(set(mesh.ranks[first : first + step * mesh.shape[dim] : step]))
    return lines


def check_ranks(context: Context, ranks: Ranks) -> None:
    place = "the record of its ranks"
    listed = [[ranks.rank], *ranks.groups.values(), *(mesh.ranks for mesh in ranks.meshes)]
    if not all(0 <= rank < ranks.world_size for some in listed for rank in some):
        context.fail(place, f"a rank lies outside its world of {ranks.world_size}")
    if any(math.prod(mesh.shape) != len(mesh.ranks) for mesh in ranks.meshes):
        context.fail(place, "a mesh does not have the ranks that its shape takes")
    if ranks.version is not None and not re.fullmatch("[0-9a-f]+", ranks.version.model):
        context.fail(place, "its version is no digest")
    for name, shard in ranks.shards.items():
        offsets = shard.shape if shard.offsets is None else shard.offsets
        runs = [[]] * len(shard.shape) if shard.runs is None else shard.runs
        numbers = [*offsets, *shard.shape, *(n for some in runs for run in some for n in run)]
        is_sound = len(offsets) == len(runs) == len(shard.shape) and min([0, *numbers]) == 0
        if not (is_sound and 0 <= shard.mesh < len(ranks.meshes)):
            context.fail(place, f"the shard of {quote(name)} is impossible")
