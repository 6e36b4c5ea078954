"""Makes one step of a rotary embedding: ``x * cos + cat(-second half, first half) * sin``.

The halves are those of the last dimension, and the two tables must broadcast to the sizes of ``x``.
"""

from __future__ import annotations

from typing import Any

from pt2kit.passes.rewriter import FUSED, Call, Rewriter, Value, is_number


def fuse_rotary(graph: Rewriter) -> None:
    for call in graph.calls("add"):
        for straight, turned in call.either_way():
            if _fuse(graph, call, graph.source(straight, "mul"), graph.source(turned, "mul")):
                break


def _fuse(graph: Rewriter, call: Call, straight: Call | None, turned: Call | None) -> bool:
    if straight is None or turned is None:
        return False
    for halves, sin in turned.either_way():
        x = _turned(graph, halves)
        for own, cos in straight.either_way():
            if own != x or not graph.suits_kernels(x, cos, sin):
                continue
            if graph.sizes(own) == graph.sizes(call.result) and len(graph.sizes(own)) <= 4:
                graph.rewrite(call, f"{FUSED}rotary", x=x, cos=cos, sin=sin)
                return True
    return False


def _turned(graph: Rewriter, value: Any) -> Value | None:
    """Find the ``x`` whose halves `value` has swapped, with the second negated."""
    joined = graph.source(value, "cat")
    if joined is None or len(joined.args["tensors"]) != 2 or not _is_along_last(graph, joined):
        return None
    negated, first = joined.args["tensors"]
    if (negation := graph.source(negated, "neg")) is None:
        return None
    x = _whole_of(graph, first, half=0)
    return x if x == _whole_of(graph, negation.args["self"], half=1) else None


def _whole_of(graph: Rewriter, part: Value, half: int) -> Value | None:
    """Find the tensor of which `part` is this half."""
    producer = graph.producer(part)
    call = producer and graph.source(producer.result, "slice", "chunk", "split", "split_with_sizes")
    if not call or not _is_along_last(graph, call):
        return None
    whole = call.args["self"]
    width = graph.sizes(part)[-1]
    if not isinstance(width, int) or graph.sizes(whole)[-1] != 2 * width:
        return None
    if call.op != "slice":
        return whole if len(call.results) == 2 and call.results[half] == part else None
    start = call.args.get("start", 0)
    is_there = is_number(start) and start in (half * width, (half - 2) * width)
    return whole if is_there and call.args.get("step", 1) == 1 else None


def _is_along_last(graph: Rewriter, call: Call) -> bool:
    return call.args.get("dim", 0) in (-1, len(graph.sizes(call.result)) - 1)
