"""Computes once what a graph computes several times.

Two calls are one if they have the same operator and arguments, no effect but to refuse, and results
that are neither written to nor returned. If an argument is ever written to, both must lie in one
segment. A size that an earlier value has already is taken from there.
"""

from __future__ import annotations

import msgspec

from pt2kit.passes.rewriter import Call, Rewriter, Value
from pt2kit.schema.program import SymInt


def drop_repeats(graph: Rewriter) -> None:
    seen: dict[object, Call] = {}
    sizes: dict[SymInt, Value] = {}
    for call in graph.all_calls():
        effects = call.effects
        if not call.op or not call.results or effects.writes or effects.is_random:
            continue
        if effects.is_opaque or not graph.has(call):
            continue
        if call.op == "sym_size" and _reuse_size(graph, call, sizes):
            continue
        if any(graph.is_exposed(name) or name in graph.pinned for name in call.results):
            continue
        segment = (
            call.segment if any(map(graph.is_written, graph.editor.taken_by(call.node))) else None
        )
        key = call.node.target, segment, msgspec.msgpack.encode(call.node.inputs)
        first = seen.setdefault(key, call)
        if first is call or not graph.has(first) or len(first.results) != len(call.results):
            continue
        for old, new in zip(call.results, first.results, strict=True):
            graph.replace(old, new)
        if graph.has(call):  # The first has refused whatever this one would.
            graph.remove(call)


def _reuse_size(graph: Rewriter, call: Call, sizes: dict[SymInt, Value]) -> bool:
    size = graph.editor.description(call.result)
    if not isinstance(size, SymInt) or size.traced is None or size.as_expr is None:
        return False  # Sizes that depend on data are equal only once an assertion has passed.
    first = sizes.setdefault(size, call.result)
    if first == call.result or graph.producer(first) is None:
        return False
    graph.replace(call.result, first)
    return True
