"""A copy of a program's graph that reads its weights as attributes and updates them in place."""

from __future__ import annotations

import copy
import operator
from collections.abc import Container, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from pt2kit.compat.graphs import node_adder
from pt2kit.compat.unlifting import GUARDS, attribute_node_name, name_giver, provenance
from pt2kit.fx.decode.metadata import Filler
from pt2kit.fx.unlift.as_loaded import AsLoaded

#: A node's name, target and metadata, as they were when the graph was copied.
_Snapshot = tuple[str, Any, dict[str, Any]]


class UnliftedGraph:
    """The copy, with the names and the metadata that torch's copying and rewriting leave."""

    def __init__(
        self,
        source: fx.Graph,
        as_loaded: AsLoaded,
        weights: Mapping[fx.Node, str],
        updated: Sequence[fx.Node | None],
        dead: Container[fx.Node],
    ) -> None:
        """Copy `source` without its `dead` nodes.

        `weights` has each lifted input's path, and `updated` the input that each output sets.
        """
        provenance(None)  # It may fail, which it must not do only when the metadata is filled.
        self.graph = fx.Graph()
        nodes = list(source.nodes)
        self._metadata = _Metadata(source, self.graph, as_loaded.filler)
        self._is_deferred = all(map(as_loaded.is_unread, nodes))
        if not self._is_deferred:
            as_loaded.filler.run()
        self._add = node_adder(self.graph)
        give_name = name_giver(self.graph)
        names = [give_name("output" if node.op == "output" else node.name) for node in nodes]
        by_name = {node.name: node for node in nodes if node.op != "placeholder"}
        self._copies: dict[fx.Node, fx.Node] = {}
        for node, name in zip(nodes, names, strict=True):
            if node in dead:
                continue
            if node in weights:
                given = give_name(attribute_node_name(self.graph, weights[node]))
                made = self._add("get_attr", weights[node], given, (), {}, self._meta_for(node))
            elif node.op == "output":
                made = self._add_output(node, name, updated)
                give_name("output")
            else:
                made = self._copy(node, name)
            self._copies[node] = made
            # torch finds a node's source by the name of its copy, which may have changed.
            named = node if node.op == "placeholder" else by_name.get(name)
            self._metadata.note(made, node, named, name if node in weights else None)

    def _meta_for(self, node: fx.Node) -> dict[str, Any]:
        return self._metadata.filler.new_meta() if self._is_deferred else copy.copy(node.meta)

    def _copy(self, node: fx.Node, name: str) -> fx.Node:
        find = self._copies.__getitem__
        args = node.args
        kwargs = node.kwargs
        args = fx.map_arg(args, find)
        kwargs = kwargs and fx.map_arg(kwargs, find)
        made = self._add(node.op, node.target, name, args, kwargs, self._meta_for(node))
        if node.type is not None:
            made.type = node.type
        return made

    def _add_output(self, node: fx.Node, name: str, updated: Sequence[fx.Node | None]) -> fx.Node:
        results = fx.map_arg(node.args[0], self._copies.__getitem__)
        pairs = list(zip(results, updated, strict=True))
        update = torch.ops.aten.copy_.default
        stored = {
            result: self.graph.call_function(update, (self._copies[target], result))
            for result, target in pairs
            if target is not None
        }
        returned = tuple(stored.get(result, result) for result, target in pairs if target is None)
        return self._add("output", "output", name, (returned,), {}, self._meta_for(node))

    def add_guards_call(self) -> None:
        inputs = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(inputs[-1]):
            node = self.graph.create_node("call_module", GUARDS, tuple(inputs))
        node.meta = self._metadata.of_guards = self._metadata.filler.new_meta()

    def finish(self) -> None:
        """Let the metadata be filled, which until now could not be done whole."""
        self._metadata.filler.follow(self._metadata.leader)
        if not self._is_deferred:
            self._metadata.filler.run()


class _Metadata:
    """The copy's metadata. It is filled no later than the program's, so no later edit gets in."""

    def __init__(self, source: fx.Graph, graph: fx.Graph, leader: Filler) -> None:
        self.source = source
        self.graph = graph
        self.leader = leader
        self.filler = Filler(self.fill)
        self.of_guards: dict[str, Any] | None = None
        self._notes: list[tuple[str, Any, Any, _Snapshot | None, tuple[str, Any] | None]] = []

    def note(self, made: fx.Node, node: fx.Node, named: fx.Node | None, lifted: str | None) -> None:
        """Remember where a node came from. `lifted` names the placeholder that it stands for."""
        replaced = (lifted or made.name, node.target) if lifted or made.op == "output" else None
        snapshot = None if named is None else _snapshot(named)
        self._notes.append((made.op, made.meta, node.meta, snapshot, replaced))

    def fill(self) -> None:
        self.leader.run()
        first_stack: list[Any] = []
        for op, meta, original, source, replaced in self._notes:
            sources = provenance(source and _stand_in(source, self.source))
            if replaced is not None:
                copied = _stand_in((*replaced, {"from_node": sources}), self.graph)
                sources = provenance(copied, is_replaced=True)
            dict.clear(meta)
            dict.update(meta, dict.items(original))
            dict.update(meta, from_node=sources)
            if op == "call_function" and not first_stack and "nn_module_stack" in original:
                first_stack.append(original["nn_module_stack"])
        if self.of_guards is not None:
            dict.clear(self.of_guards)
            dict.update(self.of_guards, nn_module_stack=next(iter(first_stack), None))


_snapshot = operator.attrgetter("name", "target", "meta")


def _stand_in(snapshot: _Snapshot, graph: fx.Graph) -> SimpleNamespace:
    name, target, meta = snapshot
    return SimpleNamespace(name=name, target=target, meta=meta, graph=graph)
