"""Makes one step of attention, whether it is called, decomposed or spelled out.

Spelled out, it is ``softmax(mask(query @ key * scale)) @ value``, where the mask is added or fills
scores with a constant, and nothing else takes the scores. Keys and values that are repeated for
groups of heads are read once. Attention with dropout stays as it is.
"""

from __future__ import annotations

import math
from typing import Any, Final

import msgspec

from pt2kit.passes.rewriter import FUSED, RESHAPES, Call, Rewriter, Value, is_number
from pt2kit.schema.dtypes import DTYPE_BY_NAME

_BOOL: Final = DTYPE_BY_NAME["bool"].code
_PRODUCTS: Final = ("matmul", "bmm")


class _Attention(msgspec.Struct, kw_only=True):
    """The arguments of the fused step, in order."""

    query: Any = None
    key: Any = None
    value: Value
    mask: Value | None = None
    scale: float = 1.0
    is_causal: bool = False
    fill: float | None = None
    zeroes_masked_rows: bool = False
    joins_heads: bool = False


def fuse_attention(graph: Rewriter) -> None:
    for call in graph.calls("scaled_dot_product_attention", *_PRODUCTS):
        if not graph.suits_kernels(call.result) or len(graph.sizes(call.result)) not in (3, 4):
            continue
        found = _spelled_out(graph, call) if call.op in _PRODUCTS else _called(graph, call)
        if found is None or graph.sizes(call.result)[:-1] != graph.sizes(found.query)[:-1]:
            continue
        found.query = _unscaled(graph, found.query, found)
        key = _ungrouped(graph, found.key)
        value = _ungrouped(graph, found.value)
        if graph.sizes(key)[:-1] == graph.sizes(value)[:-1]:
            found.key = key
            found.value = value
        graph.rewrite(call, f"{FUSED}attention", **msgspec.structs.asdict(found))
    graph.sweep()  # A match may have added nodes, and then done without them.


def _called(graph: Rewriter, call: Call) -> _Attention | None:
    args = call.args
    found = _Attention(
        query=args["query"],
        key=args["key"],
        value=args["value"],
        mask=args.get("attn_mask"),
        is_causal=args.get("is_causal", False),
        zeroes_masked_rows=True,
    )
    if call.effects.is_random or type(found.is_causal) is not bool:
        return None
    query = graph.sizes(found.query)
    key = graph.sizes(found.key)
    if not _fits(graph, found, key, is_grouped=args.get("enable_gqa", False)):
        return None
    scale = args.get("scale", float(query[-1]) ** -0.5)
    if not is_number(scale) or (found.is_causal and found.mask is not None):
        return None
    found.scale = float(scale)
    return found


def _spelled_out(graph: Rewriter, call: Call) -> _Attention | None:
    weights, value = _operands(call)
    found = _Attention(value=value)
    guarded = _without_row_guard(graph, weights)
    softmax = graph.source(guarded or weights, "softmax", "_softmax", "_safe_softmax")
    if softmax is None or graph.editor.only_user(weights) is None:
        return None
    scores = softmax.args["self"]
    if softmax.args["dim"] not in (-1, len(graph.sizes(scores)) - 1):
        return None
    found.zeroes_masked_rows = guarded is not None or softmax.op == "_safe_softmax"
    product = graph.source(_unscaled(graph, _unmasked(graph, scores, found), found), *_PRODUCTS)
    if product is None or graph.sizes(product.result) != graph.sizes(scores):
        return None
    found.query, turned = _operands(product)
    found.key = _unscaled(graph, turned, found)
    sizes = graph.sizes(found.key)
    if not _fits(graph, found, (*sizes[:-2], *sizes[:-3:-1]), is_grouped=False):
        return None
    found.key = _unscaled(graph, graph.transposed(call, found.key), found)
    return found


def _operands(product: Call) -> tuple[Value, Value]:
    return product.args["self"], product.args["mat2" if product.op == "bmm" else "other"]


def _fits(graph: Rewriter, found: _Attention, key: tuple[Any, ...], *, is_grouped: bool) -> bool:
    """Tell whether the kernel takes these operands, of which the key has the sizes `key`."""
    query = graph.sizes(found.query)
    if not graph.suits_kernels(found.query, found.key, found.value) or len(query) != len(key):
        return False
    if found.mask is not None:
        meta = graph.meta(found.mask)
        if meta is None or not (meta.dtype == _BOOL or graph.suits_kernels(found.mask)):
            return False
    if len(query) < 3 or graph.sizes(found.value)[:-1] != key[:-1] or query[:-3] != key[:-3]:
        return False
    return (is_grouped or query[-3] == key[-3]) and isinstance(query[-1], int) and query[-1] > 0


def _without_row_guard(graph: Rewriter, weights: Value) -> Value | None:
    """Find the softmax under ``where(all scores are -inf, 0, softmax)``, as torch decomposes it."""
    choice = graph.source(weights, "where")
    softmax = choice and graph.source(choice.args["other"], "_softmax", "softmax")
    if not choice or not softmax or _constant(graph, choice.args["self"]) != 0:
        return None
    value = choice.args["condition"]
    for op in ("logical_not", "any", "logical_not", "eq"):
        if (step := graph.source(value, op)) is None:
            return None
        if op == "any" and (step.args.get("dim"), step.args.get("keepdim")) != (-1, True):
            return None
        if op == "eq" and step.args["other"] != -math.inf:
            return None
        value = step.args["self"]
    is_whole = graph.sizes(weights) == graph.sizes(softmax.result)
    return softmax.result if is_whole and value == softmax.args["self"] else None


def _unmasked(graph: Rewriter, scores: Value, found: _Attention) -> Value:
    call = graph.source(scores, "add", "masked_fill", "where")
    if call is None:
        return scores
    args = call.args
    if call.op == "add":
        for plain, bias in call.either_way():
            is_product = graph.source(plain, "mul", "div", *_PRODUCTS) is not None
            if is_product and graph.suits_kernels(bias):
                found.mask = bias
                return plain
        return scores
    if call.op == "masked_fill":
        mask, fill, kept = args["mask"], args["value"], args["self"]
    else:
        mask, fill, kept = args["condition"], args["self"], args["other"]
    is_inverted = _constant(graph, fill) is not None
    if not is_inverted and call.op == "where":
        fill, kept = kept, fill
    found.fill = _constant(graph, fill)
    if found.fill is None or graph.tensor(mask).dtype != _BOOL:
        return scores
    found.mask = mask
    if is_inverted:
        found.mask = graph.emit(call, "logical_not.default", graph.tensor(mask), self=mask)
    return kept


def _constant(graph: Rewriter, value: Any) -> float | None:
    """Find the number that `value` is, or is filled with."""
    if (call := graph.source(value, "scalar_tensor", "full", "full_like")) is not None:
        number = call.args.get("s", call.args.get("fill_value"))
        value = number if graph.suits_kernels(value) else None
    return float(value) if is_number(value) else None


def _unscaled(graph: Rewriter, value: Value, found: _Attention) -> Value:
    """Move the constant factors of `value` into the scale."""
    while (call := graph.source(value, "mul", "div")) and graph.suits_kernels(call.args["self"]):
        factor = call.args["other"]
        if not is_number(factor) or not 1e-6 < abs(factor) < 1e6:
            break
        found.scale *= factor if call.op == "mul" else 1 / factor
        value = call.args["self"]
    return value


def _ungrouped(graph: Rewriter, heads: Value) -> Value:
    """Find the tensor of which `heads` has each head several times in a row."""
    sizes = graph.sizes(heads)
    if len(sizes) != 4:
        return heads
    if (repeat := graph.source(heads, "repeat_interleave")) is not None:
        is_even = is_number(repeat.args.get("repeats")) and repeat.args.get("dim") in (1, -3)
        return repeat.args["self"] if is_even else heads
    merge = graph.source(heads, *RESHAPES)
    expand = merge and graph.source(merge.args["self"], "expand")
    insert = expand and graph.source(expand.args["self"], "unsqueeze")
    if not expand or not insert or insert.args["dim"] not in (2, -3):
        return heads
    own = graph.sizes(insert.args["self"])
    wide = graph.sizes(expand.result)
    is_repeat = len(own) == 4 and (*wide[:2], *wide[3:]) == own
    return (
        insert.args["self"] if is_repeat and (own[0], *own[2:]) == (sizes[0], *sizes[2:]) else heads
    )
