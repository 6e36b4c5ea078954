"""The nodes of a program that talk to other ranks, and its record of those ranks."""

from __future__ import annotations

import math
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


def group_arguments(graph: Graph) -> Iterator[NamedArgument]:
    nodes = (node for inner in graphs_in(graph) for node in inner.nodes)
    return (n for node in nodes for n in node.inputs if n.name == GROUP and "as_string" in n.arg)


def check_ranks(context: Context, ranks: Ranks) -> None:
    place = "the record of its ranks"
    listed = [[ranks.rank], *ranks.groups.values(), *(mesh.ranks for mesh in ranks.meshes)]
    if not all(0 <= rank < ranks.world_size for some in listed for rank in some):
        context.fail(place, f"a rank lies outside its world of {ranks.world_size}")
    if any(math.prod(mesh.shape) != len(mesh.ranks) for mesh in ranks.meshes):
        context.fail(place, "a mesh does not have the ranks that its shape takes")
    for name, shard in ranks.shards.items():
        offsets = shard.shape if shard.offsets is None else shard.offsets
        is_sound = len(offsets) == len(shard.shape) and min([0, *offsets, *shard.shape]) == 0
        if not (is_sound and 0 <= shard.mesh < len(ranks.meshes)):
            context.fail(place, f"the shard of {quote(name)} is impossible")
