"""Drops the nodes that have no effect and whose results nothing needs.

Export keeps such nodes, as it does those of BERT's pooler.
"""

from __future__ import annotations

from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.effects import Flow
from pt2kit.schema.arguments import names_made, names_taken, names_used
from pt2kit.schema.program import Graph


def without_unused_nodes(checked: Checked) -> Checked:
    """Return a copy without them, or `checked` itself if it has none."""
    flow = Flow({})  # So that a live program and its archive lose the same nodes.
    unused = {id(graph): _unused_values(graph, flow) for graph in checked.graphs()}
    if not any(unused.values()):
        return checked
    root = GraphEditor(checked)
    for editor in root.with_subgraphs():
        waiting = unused[id(editor.original)]
        while waiting:
            node = editor.producer(waiting.pop())
            if node is None or any(map(editor.is_used, names_made(node))):
                continue
            if flow.effects(node, editor.graph).is_pure:
                editor.remove(node)
                waiting += names_taken(node)
    return root.finished()


def _unused_values(graph: Graph, flow: Flow) -> list[str]:
    """List the results of the nodes without effects that have no users."""
    used = names_used(graph)
    found = []
    for node in graph.nodes:
        results = names_made(node)
        if results and used.isdisjoint(results) and flow.effects(node, graph).is_pure:
            found += results
    return found
