"""Which nodes and weights a program does not need, and which of the other weights have no data."""

from __future__ import annotations

from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.effects import Flow
from pt2kit.checks.program import Checked
from pt2kit.errors import quote
from pt2kit.schema.arguments import arguments_of, graphs_in, leaves_in, names_made, names_used
from pt2kit.schema.program import Graph
from pt2kit.schema.values import Fake, Tensor, Value, tensors_in


def without_unused_nodes(checked: Checked) -> Checked:
    """Drop each node that has no effect, and whose results nothing needs.

    Export keeps such nodes, as it does those of BERT's pooler.
    """
    graphs = graphs_in(checked.graph) if "as_graph" in checked.usage.variants else [checked.graph]
    flow = Flow({})  # So that a live program and its archive lose the same nodes.
    if not any(_has_unused_node(graph, flow) for graph in graphs):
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


def unused_weights(checked: Checked) -> set[str]:
    """Find the weights that nothing reads. Another name for the memory of a used one is used."""
    weights = checked.model.weights()
    editor = GraphEditor(checked)
    used = {name for name, given in checked.weight_inputs.items() if editor.is_used(given.name)}
    used.update(output.target for output in checked.outputs if output.target)
    if "as_custom_obj" in checked.usage.variants:  # Any graph may name a constant inline.
        nodes = (node for graph in graphs_in(checked.graph) for node in graph.nodes)
        leaves = (leaf for node in nodes for leaf in leaves_in(arguments_of(node)))
        used.update(leaf["as_custom_obj"].name for leaf in leaves if "as_custom_obj" in leaf)
    memory = {name: {t.storage for t in tensors_in(v) if t.storage} for name, v in weights.items()}
    in_use = set().union(*(memory[name] for name in used if name in memory))
    return {name for name in weights if name not in used and in_use.isdisjoint(memory[name])}


def lack_of_data(checked: Checked) -> tuple[str, str] | None:
    """Return a problem and its remedy if it reads weights that were saved without data."""
    weights = checked.model.weights()
    empty = [name for name in checked.weight_inputs if _has_no_data(weights.get(name))]
    unused = unused_weights(checked) if empty else ()
    if not (empty := [name for name in empty if name not in unused]):
        return None
    more = f" and {len(empty) - 1} more" if empty[1:] else ""
    return (
        f"{checked.model.where}: the weight {quote(empty[0])}{more} had no data when it was saved, "
        "so the program computes nothing.",
        "Fill it from a checkpoint, with weights= in the save or with pt2kit weights replace.",
    )


def may_be_blank(checked: Checked) -> bool:
    """Whether it was traced on ``meta``, or has any weight without data."""
    return checked.is_traced_on_meta or any(map(_has_no_data, checked.model.weights().values()))


def _has_no_data(value: Value) -> bool:
    is_on_meta = type(value) is Tensor and value.device.type == "meta" and value.numel > 0
    return is_on_meta or type(value) is Fake
