"""Drops the nodes that do nothing.

A node that returns its operand can always go, and so can an assertion of what is known. One that
makes a copy can go unless either tensor is written to, or the copy is returned. What is known of
dtypes and devices holds because a call whose inputs differ from the export's runs without passes.
"""

from __future__ import annotations

from typing import Any, Final

from pt2kit.passes.layouts import memory_format
from pt2kit.passes.rewriter import FUSED, PERMUTES, RESHAPES, Call, Rewriter, Value, is_number
from pt2kit.schema.arguments import value_names
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME, STRIDED

_ALIASES: Final = ("alias", "detach")
_DROPOUTS: Final = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_CASTS: Final = ("to", "type_as", "_to_copy")
_COPIES: Final = ("clone", "contiguous", "lift_fresh_copy")
_ARITHMETIC: Final = ("mul", "div", "add")
_SUSPECTS: Final = (
    *(*_ALIASES, *_DROPOUTS, *_CASTS, *_COPIES, *_ARITHMETIC, *RESHAPES, *PERMUTES),
    *("expand", "slice", "_assert_tensor_metadata"),
)
_HALVES: Final = frozenset(DTYPE_BY_NAME[name].code for name in ("float16", "bfloat16"))


def drop_no_ops(graph: Rewriter) -> None:
    inputs = map(graph.editor.graph.tensor_values.get, value_names(graph.editor.graph.inputs))
    # An export under autocast describes tensors as halves that only that mode would make so.
    doubtful = _HALVES - {meta.dtype for meta in inputs if meta is not None}

    def is_known(value: Value) -> bool:
        producer = graph.producer(value)
        is_foreign = producer is not None and producer.is_foreign
        return not is_foreign and graph.tensor(value).dtype not in doubtful

    for call in graph.calls(*_SUSPECTS, even_pinned=True):
        operand: Any = call.args.get("self") or call.args.get("input") or call.args.get("a")
        if graph.meta(operand) is None or not is_known(operand):
            continue
        if call.op == "_assert_tensor_metadata":
            if _holds(graph, call.args):
                graph.remove(call)
        elif _returns_operand(graph, call, operand):
            graph.replace(call.result, operand)
        elif call.result in graph.pinned:
            continue
        elif _has_same_elements(graph, call, operand):
            is_view = call.op not in (*_CASTS, *_COPIES, *_ARITHMETIC)
            if is_view or not (graph.is_written(operand) or graph.is_exposed(call.result)):
                graph.replace(call.result, operand)
        elif call.op in PERMUTES:
            _join_permutations(graph, call)


def drop_leftovers(graph: Rewriter) -> None:
    """Make one reshape of several, whose shapes patterns needed, and trust fused steps' layouts."""
    for call in graph.calls("contiguous", even_pinned=True):
        step = graph.source(call.args["self"], f"{FUSED}linear", f"{FUSED}norm")
        if step is not None and call.args.get("memory_format") == memory_format(
            "contiguous_format"
        ):
            graph.replace(call.result, step.result)
    for call in graph.calls("reshape"):
        if (earlier := graph.source(call.args["self"], *RESHAPES)) is None:
            continue
        operand = earlier.args["self"]
        if graph.sizes(operand) == graph.sizes(call.result):
            graph.replace(call.result, operand)
        else:
            graph.rewrite(call, "reshape.default", self=operand, shape=call.args["shape"])


def _holds(graph: Rewriter, asserted: dict[str, Any]) -> bool:
    meta = graph.tensor(asserted["a"])
    known = {
        "a": asserted["a"],
        "dtype": {"as_scalar_type": meta.dtype},
        "device": {"as_device": meta.device},
        "layout": {"as_layout": STRIDED},
    }
    return all(known.get(name) == value for name, value in asserted.items())


def _returns_operand(graph: Rewriter, call: Call, operand: Value) -> bool:
    if call.op in _DROPOUTS:
        return call.args["train"] is False
    if call.op in ("to", "type_as"):
        is_plain = not call.args.get("copy") and "memory_format" not in call.args
        return is_plain and _is_same_kind(graph, operand, call.result)
    return call.op in _ALIASES


def _has_same_elements(graph: Rewriter, call: Call, operand: Value) -> bool:
    args = call.args
    if not _is_same_kind(graph, operand, call.result):
        return False
    if call.op == "slice":
        end = args.get("end", 1 << 62)
        reaches_end = is_number(end) and end >= 1 << 62
        return args.get("start", 0) == 0 and reaches_end and args.get("step", 1) == 1
    if call.op in ("mul", "div"):
        return args["other"] == 1 and DTYPE_BY_CODE[graph.tensor(operand).dtype].kind != "complex"
    if call.op == "add":  # A float's negative zero would become positive.
        return args["other"] == 0 and DTYPE_BY_CODE[graph.tensor(operand).dtype].kind == "int"
    if call.op in (*RESHAPES, "expand"):
        return graph.sizes(operand) == graph.sizes(call.result)
    return call.op in (*_CASTS, *_COPIES) and not args.get("pin_memory")


def _is_same_kind(graph: Rewriter, first: Value, second: Value) -> bool:
    a = graph.tensor(first)
    b = graph.tensor(second)
    return a.dtype == b.dtype and a.device == b.device


def _join_permutations(graph: Rewriter, call: Call) -> None:
    if (earlier := graph.source(call.args["self"], *PERMUTES)) is None:
        return
    first = graph.order_of(earlier)
    order = [first[dim] for dim in graph.order_of(call)]
    if order == sorted(order):
        graph.replace(call.result, earlier.args["self"])
    else:
        graph.rewrite(call, "permute.default", self=earlier.args["self"], dims=order)
