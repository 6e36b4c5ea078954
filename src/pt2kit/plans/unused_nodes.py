"""Drops the nodes that have no effect and whose results nothing needs.

Export keeps such nodes, as it does those of BERT's pooler.
"""

from __future__ import annotations

from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.effects import Flow
from pt2kit.schema.arguments import names_made, names_used
from pt2kit.schema.program import Graph


def without_unused_nodes(checked: Checked) -> Checked:
    """Return a copy without them, or `checked` itself if it has none."""
    flow = Flow({})  # So that a live program and its archive lose the same nodes.
    if not any(_has_unused_node(graph, flow) for graph in checked.graphs()):
        return checked
    root = GraphEditor(checked)
    for editor in root.with_subgraphs():
        for node in reversed(editor.nodes()):
            is_used = any(map(editor.is_used, names_made(node)))
            if not is_used and flow.effects(node, editor.graph).is_pure:
                editor.remove(node)
    return root.finished()


def _has_unused_node(graph: Graph, flow: Flow) -> bool:
    used = names_used(graph)
    return any(
        node.outputs and used.isdisjoint(names_made(node)) and flow.effects(node, graph).is_pure
        for node in graph.nodes
    )
