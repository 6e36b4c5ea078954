"""Frees the layout of every value that does not need the one that it was traced with.

The later passes put channels last and heads side by side, and drop copies. A value needs its layout
if it is returned or written to, or if a node relies on its strides, or draws or sums in their
order. A new tensor that lay contiguous is then made so again. Any other such value is pinned, and
passes the need on to what it is made of. Every other ``view`` becomes a ``reshape``.
"""

from __future__ import annotations

from typing import Final

from pt2kit.checks.effects import reliance_of
from pt2kit.passes.rewriter import FUSED, Call, Rewriter, Value
from pt2kit.schema.arguments import value_names
from pt2kit.schema.dtypes import MEMORY_FORMATS
from pt2kit.schema.program import Argument, TensorMeta, traced_values
from pt2kit.schema.values import is_contiguous

_FORMAT_CODES: Final = {name: code for code, name in MEMORY_FORMATS.items()}
#: These are right with any strides, though others of their kind are not.
_TAKE_ANY_LAYOUT: Final = frozenset(
    {
        *("view", "_unsafe_view", "_softmax", "_safe_softmax", "_log_softmax"),
        *("native_layer_norm", "_native_batch_norm_legit_no_training", "_adaptive_avg_pool2d"),
    }
)
#: Whether these return a view depends on the operand's layout.
_MAY_COPY: Final = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")


def free_layouts(graph: Rewriter) -> None:
    calls = graph.all_calls()
    needed = set(value_names(graph.editor.graph.outputs))
    following = None
    for call in reversed(calls):  # So that each value has heard from all its users.
        if _needs_layouts(call):
            needed.update(graph.editor.taken_by(call.node))
        for value in call.results:
            meta = graph.meta(value)
            if meta is None or not (value in needed or graph.is_written(value)):
                continue
            layout = None if call.effects.returns or not call.op else format_of(meta)
            if layout is None:
                graph.pinned.update(call.results)
                needed.update(value_names(call.effects.returns) or graph.editor.taken_by(call.node))
            else:
                _restore(graph, value, layout, following)
        following = call
    for call in graph.calls("view", "_unsafe_view"):
        graph.rewrite(call, "reshape.default", self=call.args["self"], shape=call.args["size"])


def has_channels_last(graph: Rewriter) -> bool:
    """Tell whether it has fused convolutions. Nothing else gains from having the channels last."""
    return any(graph.calls(f"{FUSED}convolution"))


def drop_needless_restores(graph: Rewriter) -> None:
    """Free the values again whose layout was needed only by nodes that have since been fused."""

    def takes_any_layout(user: Call) -> bool:
        if user.op.startswith(FUSED):
            return True
        return graph.pinned.isdisjoint(user.results) and not _needs_layouts(user)

    for call in graph.calls("contiguous", even_pinned=True):
        users = map(graph.call_of, graph.editor.users(call.result))
        if not graph.is_exposed(call.result) and all(map(takes_any_layout, users)):
            graph.replace(call.result, call.args["self"])


def _needs_layouts(call: Call) -> bool:
    if call.effects.is_random or not call.op or _sums_by_layout(call):
        return True
    if call.op == "_assert_tensor_metadata" and "stride" in call.args:
        return True
    return call.op not in _TAKE_ANY_LAYOUT and bool(reliance_of(call.node))


def _sums_by_layout(call: Call) -> bool:
    """Tell whether it is one of torch's norms, which round far more with the channels last."""
    if call.op == "batch_norm":
        return call.args["training"] is not False
    if call.op in (*_TAKE_ANY_LAYOUT, "layer_norm", "rms_norm"):
        return False
    return "norm" in call.op or call.op in ("cosine_similarity", "pairwise_distance")


def answers_by_layout(graph: Rewriter) -> bool:
    """Tell whether the values that the graph gives may depend on how its inputs lie."""
    for call in graph.all_calls():
        if call.effects.is_random and any(map(graph.meta, call.args.values())):
            return True
        if call.op in _MAY_COPY and graph.group(call.result) and graph.is_written(call.result):
            return True
    return False


def was_contiguous(meta: TensorMeta) -> bool:
    sizes = traced_values(meta.sizes)
    strides = traced_values(meta.strides)
    return sizes is not None and strides is not None and is_contiguous(sizes, strides)


def format_of(meta: TensorMeta) -> str | None:
    sizes = traced_values(meta.sizes)
    strides = traced_values(meta.strides)
    if sizes is None or strides is None or meta.storage_offset.as_int != 0:
        return None
    if is_contiguous(sizes, strides):
        return "contiguous_format"
    order = (0, 2, 3, 1)
    if len(sizes) == 4 and is_contiguous([sizes[d] for d in order], [strides[d] for d in order]):
        return "channels_last"
    return None


def _restore(graph: Rewriter, value: Value, layout: str, before: Call | None) -> None:
    args = {"self": value, "memory_format": memory_format(layout)}
    restored = graph.emit(before, "contiguous.default", graph.tensor(value), **args)
    graph.replace(value, restored)
    graph.pinned.add(restored)


def memory_format(name: str) -> Argument:
    return {"as_memory_format": _FORMAT_CODES[name]}
