"""Puts the nodes of a region in its place, so that the other passes see one graph.

A region that only sets the grad mode, advises a compiler or turns autocast off does nothing in a
call that records no gradients and has autocast off. Its operands and results must all be values.
"""

from __future__ import annotations

from msgspec.structs import replace

from pt2kit.checks.subgraphs import PLAIN_CALLS, SubgraphCall, subgraph_call
from pt2kit.passes.rewriter import Call, Rewriter, Value
from pt2kit.schema.arguments import HIGHER_ORDER, description_of, value_name, with_leaves
from pt2kit.schema.program import Argument, Subgraph


def inline_regions(graph: Rewriter) -> None:
    waiting = [call for call in graph.all_calls() if call.node.target.startswith(HIGHER_ORDER)]
    has_changed = False
    while waiting:
        call = waiting.pop()
        region = subgraph_call(call.node) if graph.has(call) else None
        if region is not None and is_idle(region) and _has_only_values(call, region):
            added = _inline(graph, call, region)
            waiting += [one for one in added if one.node.target.startswith(HIGHER_ORDER)]
            has_changed = True
    if has_changed:
        graph.analyse()
        graph.sweep()


def is_idle(region: SubgraphCall) -> bool:
    if region.name == "wrap_with_autocast":
        _, _, is_enabled, _ = region.settings
        return is_enabled.arg == {"as_bool": False}
    return region.name in PLAIN_CALLS or region.name == "wrap_with_set_grad_enabled"


def _has_only_values(call: Call, region: SubgraphCall) -> bool:
    inner = region.graphs[0].graph
    made = [arg for node in inner.nodes for arg in node.outputs if value_name(arg) is not None]
    named = [*inner.inputs, *inner.outputs, *made]
    is_described = all(description_of(arg, inner) is not None for arg in named)
    has_names = all(value_name(arg) is not None for arg in region.operands)
    return is_described and has_names and len(call.results) == len(inner.outputs)


def _inline(graph: Rewriter, call: Call, region: SubgraphCall) -> list[Call]:
    (subgraph,) = region.graphs
    inner = subgraph.graph
    outer = dict(zip(map(value_name, inner.inputs), region.operands, strict=True))

    def moved(leaf: Argument) -> Argument:
        if "as_graph" in leaf:  # Its name is unique only within the region.
            name = f"{subgraph.name}.{leaf['as_graph'].name}"
            return {"as_graph": Subgraph(name, leaf["as_graph"].graph)}
        if (description := description_of(leaf, inner)) is None:
            return leaf
        if (own := value_name(leaf)) not in outer:
            outer[own] = graph.editor.new_value(own or "", description)
        return outer[own]

    added = []
    for node in inner.nodes:
        inputs = [replace(named, arg=with_leaves(named.arg, moved)) for named in node.inputs]
        outputs = [with_leaves(arg, moved) for arg in node.outputs]
        added.append(
            graph.insert(replace(node, inputs=inputs, outputs=outputs, name=None), call, [node])
        )
    call.effects.is_opaque = True  # So that it stays until all its results are replaced.
    for result, arg in zip(call.results, inner.outputs, strict=True):
        graph.replace(result, Value(value_name(moved(arg))))
    graph.remove(call)
    return added
