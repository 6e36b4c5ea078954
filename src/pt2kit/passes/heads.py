"""Has fused steps part and join the heads of attention themselves, which saves the views.

A linear layer whose only user views [batch, position, feature] as [batch, head, position, feature]
makes that view, and attention whose only user does the reverse makes that.
"""

from __future__ import annotations

from typing import Any, Final

from pt2kit.passes.rewriter import FUSED, PERMUTES, RESHAPES, Call, Rewriter

_SWAP: Final = [0, 2, 1, 3]


def fuse_head_views(graph: Rewriter) -> None:
    for call in graph.calls(f"{FUSED}linear"):
        if (reshape := graph.only_user(call)) is None or reshape.op not in RESHAPES:
            continue
        permute = graph.only_user(reshape)
        if permute and _swaps(graph, permute) and _has_heads(graph, reshape, call):
            _extend(graph, call, permute, head_size=graph.sizes(permute.result)[-1])
    for call in graph.calls(f"{FUSED}attention"):
        if (permute := graph.only_user(call)) is None or not _swaps(graph, permute):
            continue
        reshape = graph.only_user(permute)
        if reshape and reshape.op in RESHAPES and _has_heads(graph, permute, reshape):
            _extend(graph, call, reshape, joins_heads=True)


def _swaps(graph: Rewriter, call: Call) -> bool:
    return call.op in PERMUTES and graph.order_of(call) == _SWAP


def _has_heads(graph: Rewriter, parted: Call, joined: Call) -> bool:
    sizes = graph.sizes(parted.result)
    whole = graph.sizes(joined.result)
    return len(whole) == 3 and sizes[:2] == whole[:2] and isinstance(sizes[-1], int)


def _extend(graph: Rewriter, step: Call, last: Call, **changes: Any) -> None:
    args = {named.name: step.args.get(named.name) for named in step.node.inputs}
    graph.rewrite(last, step.op, **args | changes).node.metadata = step.node.metadata
