"""Makes ``x.add_(y)`` into ``x + y`` where nothing could tell, so that it can be fused.

``x`` must be all of a tensor that the graph made, no earlier view of which is used afterwards.
Every operand must have its dtype, or the result would get another.
"""

from __future__ import annotations

import math
from typing import Final

from pt2kit.passes.rewriter import Rewriter
from pt2kit.schema.arguments import ATEN, value_names

_WRITERS: Final = frozenset(
    f"{name}_"
    for name in (
        *("add", "sub", "mul", "div", "masked_fill", "dropout", "detach", "sigmoid", "tanh"),
        *("relu", "relu6", "leaky_relu", "hardtanh", "clamp", "silu", "gelu", "hardswish"),
    )
)


def drop_needless_writes(graph: Rewriter) -> None:
    calls = graph.all_calls()
    if not any(call.op in _WRITERS for call in calls):
        return
    last_use: dict[str, float] = {}
    for place, call in enumerate(calls):
        last_use |= dict.fromkeys(graph.editor.taken_by(call.node), place)
    last_use |= dict.fromkeys(value_names(graph.editor.graph.outputs), math.inf)
    #: For each group, the last use of the values that it has so far.
    group_use = {"": math.inf}
    for place, call in enumerate(calls):
        if call.op in _WRITERS and call.results and not call.effects.is_random:
            target = call.args["self"]
            group = graph.group(target)
            operands = (graph.meta(arg) for name, arg in call.args.items() if name != "mask")
            dtypes = {meta.dtype for meta in operands if meta is not None}
            is_alone = group_use.get(group, math.inf) <= place and len(dtypes) == 1
            is_whole = graph.editor.description(group) == graph.meta(target)
            if (is_alone and is_whole) or call.op == "dropout_":  # Unless it is random, it is idle.
                args = call.args
                if call.op == "dropout_":
                    args = {"input": args.pop("self"), **args}
                graph.rewrite(call, call.node.target.removeprefix(ATEN).replace("_.", "."), **args)
        for name in call.results:
            group = graph.group(name)
            group_use[group] = max(group_use.get(group, 0), last_use.get(name, 0))
    graph.analyse()
