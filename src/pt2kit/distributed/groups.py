"""The caller's process groups in the places of those that a program was exported on."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from pt2kit.checks import Checked
from pt2kit.checks.allowed_operators import trust_name
from pt2kit.checks.collectives import FUNCTIONAL, GROUP, group_arguments
from pt2kit.compat.process_groups import group_named, has_process_group
from pt2kit.errors import RankError, quote
from pt2kit.limits import TRUST_ALL, Trust, TrustArgument
from pt2kit.objects.operators import find_operator, operator_schema
from pt2kit.objects.ranks import ranks_of_group
from pt2kit.schema.arguments import arguments_of, graphs_in, leaves_in
from pt2kit.schema.program import Node, Ranks

_NAMESPACES = tuple(f"{prefix.split('.')[2]}::" for prefix in FUNCTIONAL)
_ELSEWHERE = "uses the network, in a way that may reach other groups than the given ones"


class CollectiveTrust(Trust):
    """A trust that also allows the functional collectives, which `Team.adopt` confines."""

    def allows(self, item: str) -> bool:
        return item.startswith(_NAMESPACES) or super().allows(item)


class Team:
    """The ranks that run a model together: those of a mesh or a group, or else all."""

    def __init__(self, mesh: Any, trust: TrustArgument) -> None:
        if not has_process_group():
            remedy = "Call torch.distributed.init_process_group first."
            raise RankError("There is no process group.", remedy)
        self._trust = Trust(trust)
        mesh = dist.group.WORLD if mesh is None else mesh
        if isinstance(mesh, dist.ProcessGroup):
            self._members = sorted(ranks_of_group(mesh))
            self._groups = [mesh]
        elif isinstance(mesh, dist.DeviceMesh):
            self._members = sorted(mesh.mesh.flatten().tolist())
            is_member = dist.get_rank() in self._members
            self._groups = [*mesh.get_all_groups(), dist.group.WORLD] if is_member else []
        elif mesh == dist.GroupMember.NON_GROUP_MEMBER:
            self._members = []
        else:
            raise TypeError(f"mesh must be a DeviceMesh or a ProcessGroup, not {quote(mesh)}")
        if dist.get_rank() not in self._members:
            raise RankError(f"Rank {dist.get_rank()} is not in the mesh.", "Pass one that has it.")
        self.rank = self._members.index(dist.get_rank())
        self.size = len(self._members)

    def adopt(self, checked: Checked) -> None:
        """Change the program in place, to one that was exported on this rank and these groups."""
        program = checked.model.program
        where = checked.model.where
        if program.notes is None or (saved := program.notes.ranks) is None:
            raise RankError(f"{where}: records no rank.", "Save it with pt2kit.distributed.save.")
        if (saved.rank, saved.world_size) != (self.rank, self.size):
            raise RankError(
                f"{where}: was exported on rank {saved.rank} of {saved.world_size}, and this is "
                f"rank {self.rank} of {self.size}.",
                "Save it with pt2kit.distributed.save.",
            )
        for node in (node for graph in graphs_in(checked.graph) for node in graph.nodes):
            self._hold_to_groups(node, saved, where)
        if any(name.startswith("torch.distributed.") for name in checked.usage.classes):
            return  # A DTensor has the names of its groups inside it, so they must be the same.
        used = [
            one for one in group_arguments(checked.graph) if one.arg["as_string"] in saved.groups
        ]
        names = dict.fromkeys(named.arg["as_string"] for named in used)
        groups = {name: self._group_for(name, saved, where) for name in names}
        for named in used:
            named.arg = {"as_string": groups[named.arg["as_string"]].group_name}
        own = {group.group_name: ranks_of_group(group) for group in groups.values()}
        program.notes.ranks = Ranks(
            dist.get_world_size(),
            dist.get_rank(),
            own,
            is_lowered=saved.is_lowered,
            version=saved.version,
        )

    def _group_for(self, name: str, saved: Ranks, where: str) -> Any:
        wanted = [self._members[rank] for rank in saved.groups[name]]
        for group in filter(None, [*self._groups, group_named(name)]):
            if ranks_of_group(group) == wanted:
                return group
        meshes = " or ".join(str(tuple(mesh.shape)) for mesh in saved.meshes)
        raise RankError(
            f"{where}: needs a group of the ranks {quote(wanted)}, and was given none.",
            f"Pass a mesh that has it. Its weights were on one of the shape {meshes}."
            if meshes
            else "Pass a mesh that has it.",
        )

    def _hold_to_groups(self, node: Node, saved: Ranks, where: str) -> None:
        """Ask for trust in any collective but a plain call on a recorded group."""
        leaves = leaves_in(arguments_of(node))
        doubtful = [leaf["as_operator"] for leaf in leaves if "as_operator" in leaf]
        if node.target.startswith(FUNCTIONAL):
            schema = operator_schema(find_operator(node.target, TRUST_ALL, where))
            expected = [argument.name for argument in schema.arguments]
            given = {named.name: named.arg.get("as_string") for named in node.inputs}
            is_plain = [named.name for named in node.inputs] == expected[: len(node.inputs)]
            has_group = any("group" in name for name in expected)
            if not is_plain or (has_group and given.get(GROUP) not in saved.groups):
                doubtful.append(node.target)
        for target in (target for target in doubtful if target.startswith(FUNCTIONAL)):
            self._trust.require(trust_name(target), _ELSEWHERE, where)
