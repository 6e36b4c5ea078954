"""Has an elementwise node write its result over the tensor that a fused step made for it alone.

The two must have the same sizes and dtype. It comes late, since most passes shun writes.
"""

from __future__ import annotations

from typing import Final

from pt2kit.passes.rewriter import FUSED, Rewriter
from pt2kit.passes.tables import KEPT

_ELEMENTWISE: Final = ("add", "sub", "mul", "div", "relu", "hardtanh", "silu", "sigmoid", "tanh")
_OVERLOADS: Final = ("default", "Tensor", "Scalar")


def work_in_place(graph: Rewriter) -> None:
    reused = set()
    for call in graph.calls(*_ELEMENTWISE):
        overload = call.node.target.rpartition(".")[2]
        if overload not in _OVERLOADS or not graph.suits_kernels(call.result):
            continue
        orders = [call.args]
        if call.op in ("add", "mul") and graph.meta(call.args["other"]) is not None:
            orders.append({"self": call.args["other"], "other": call.args["self"]})
        for args in orders:
            own = args["self"]
            producer = graph.producer(own) if graph.meta(own) else None
            if producer is None or graph.editor.only_user(own) is None:
                continue
            is_ours = own in reused or (producer.op.startswith(FUSED) and producer.op != KEPT)
            if is_ours and graph.sizes(own) == graph.sizes(call.result):
                graph.rewrite(call, f"{call.op}_.{overload}", **args)
                reused.add(call.result)
                break
