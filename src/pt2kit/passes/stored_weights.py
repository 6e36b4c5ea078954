"""Has fused layers read a weight as it is stored: in bfloat16, or as integers with scales.

The nodes that make floats of it must be a cast, a product with a scale for each output, perhaps
after its zero point is taken off, or the unpacking of int4 groups that a conversion spells out. A
linear layer on int8 also takes over the rounding of its input's rows. An embedding of such floats
makes only the rows that it looks up.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from pt2kit.checks.editing import dense_like
from pt2kit.passes.rewriter import FLOAT32, FUSED, PERMUTES, RESHAPES, Call, Rewriter, Value
from pt2kit.schema.dtypes import DTYPE_BY_CODE

#: A row is rounded to multiples of its largest magnitude over the second, or of the first over it.
LEAST_MAGNITUDE: Final = 1e-30
LEVELS: Final = 127
_CASTS: Final = ("to", "_to_copy", "type_as")


class _Stored(NamedTuple):
    codes: Value
    scales: Value | None = None
    zero_points: Value | None = None


def fuse_stored_weights(graph: Rewriter) -> None:
    for call in graph.calls(f"{FUSED}linear", f"{FUSED}convolution"):
        weight = call.args["weight"]
        if (stored := _elements(graph, call, weight) or _groups(graph, weight)) is None:
            continue
        args: dict[str, Any] = {one.name: call.args.get(one.name) for one in call.node.inputs}
        args |= {"weight": stored.codes, "scales": stored.scales, "zero_points": stored.zero_points}
        if "rounds" in args and _dtype(graph, stored.codes) == "int8":
            unrounded = _before_rounding(graph, call, args["x"])
            args |= {"x": unrounded or args["x"], "rounds": unrounded is not None}
        graph.rewrite(call, call.op, **args)
    for call in graph.calls("embedding"):
        table = call.args["weight"]
        stored = _elements(graph, call, table) if graph.suits_kernels(table) else None
        if stored is not None and stored.zero_points is None:
            _look_up_first(graph, call, stored)


def _dtype(graph: Rewriter, value: object) -> str:
    meta = graph.meta(value)
    return "" if meta is None else DTYPE_BY_CODE[meta.dtype].name


def _before_cast(graph: Rewriter, value: Value) -> Value:
    """Find what `value` is a float32 copy of, on the same device, or else itself."""
    cast = graph.source(value, *_CASTS)
    if cast is None or graph.tensor(value).dtype != FLOAT32:
        return value
    operand = cast.args["self"]
    return operand if graph.tensor(operand).device == graph.tensor(value).device else value


def _before_shift(graph: Rewriter, value: Value) -> tuple[Value, Value | None]:
    """Find the codes and the zero points of which `value` is the difference, or else itself."""
    shift = graph.source(value, "sub")
    if shift is None or shift.args.get("alpha", 1) != 1:
        return value, None
    if _dtype(graph, shift.args["other"]) not in ("int32", "int64"):
        return value, None
    return shift.args["self"], shift.args["other"]


def _elements(graph: Rewriter, user: Call, weight: Value) -> _Stored | None:
    """Find the bfloat16 or int8 numbers of a weight, and the scales of its outputs."""
    sizes = graph.sizes(weight)
    if (product := graph.source(weight, "mul")) is not None:
        for operand, scales in product.either_way():
            if graph.meta(operand) is None or not graph.suits_kernels(scales):
                continue
            codes, zero_points = _before_shift(graph, _before_cast(graph, operand))
            column = (sizes[0], *[1] * (len(sizes) - 1))
            has_columns = graph.sizes(scales) == graph.sizes(zero_points or scales) == column
            if has_columns and _dtype(graph, codes) == "int8" and graph.sizes(codes) == sizes:
                return _Stored(codes, scales, zero_points)
        return None
    permute = graph.source(weight, *PERMUTES) if len(sizes) == 2 else None
    is_flipped = permute is not None and graph.order_of(permute) == [1, 0]
    codes = _before_cast(graph, permute.args["self"] if permute and is_flipped else weight)
    if _dtype(graph, codes) not in ("bfloat16", "int8"):
        return None
    if len(sizes) == 2 and graph.tensor(codes).strides[0 if is_flipped else 1].as_int != 1:
        return None  # The kernels would have to transpose the codes in each call.
    return _Stored(graph.transposed(user, codes) if is_flipped else codes)


def _operand(graph: Rewriter, value: object, op: str, **constants: object) -> Any:
    """Find the operand from which `op` makes `value` with exactly these other arguments."""
    call = graph.source(value, op)
    if call is None or {k: v for k, v in call.args.items() if k != "self"} != constants:
        return None
    return call.args["self"]


def _groups(graph: Rewriter, weight: Value) -> _Stored | None:
    reshape = graph.source(weight, *RESHAPES)
    if (product := graph.source(reshape and reshape.args["self"], "mul")) is None:
        return None
    scales = product.args["other"]
    floats = _operand(graph, product.args["self"], "sub", other=8)
    if floats is None or _dtype(graph, floats) != "float32":
        return None
    cat = graph.source(_before_cast(graph, floats), "cat")
    if cat is None or cat.args.get("dim") not in (-1, 2) or len(cat.args["tensors"]) != 2:
        return None
    low, high = cat.args["tensors"]
    codes = _operand(graph, low, "bitwise_and", other=15)
    if codes is None or codes != _operand(graph, high, "bitwise_right_shift", other=4):
        return None
    if (_dtype(graph, codes), _dtype(graph, scales)) != ("uint8", "bfloat16"):
        return None
    sizes = graph.sizes(codes)
    has_groups = len(sizes) == 3 and sizes[::2] == (graph.sizes(weight)[0], 16)
    return _Stored(codes, scales) if has_groups and graph.sizes(scales) == (*sizes[:2], 1) else None


def _before_rounding(graph: Rewriter, user: Call, rounded: Value) -> Value | None:
    if (reshape := graph.source(rounded, "reshape")) is not None:
        rows, shape = reshape.args["self"], reshape.args["shape"]
        if graph.sizes(rows)[-1:] != graph.sizes(rounded)[-1:]:
            return None
        x = _before_rounding(graph, user, rows)
        return x and graph.emit(user, "reshape.default", graph.tensor(rounded), self=x, shape=shape)
    if (product := graph.source(rounded, "mul")) is None:
        return None
    step = product.args["other"]
    x = _operand(graph, _operand(graph, product.args["self"], "round"), "div", other=step)
    found = _operand(graph, step, "mul", other=1 / LEVELS)
    found = _operand(graph, found, "clamp", min=LEAST_MAGNITUDE)
    found = _operand(graph, _operand(graph, found, "amax", dim=[-1], keepdim=True), "abs")
    return x if x == found and graph.suits_kernels(x) else None


def _look_up_first(graph: Rewriter, call: Call, stored: _Stored) -> None:
    result = graph.tensor(call.result)

    def rows_of(table: Value) -> Value:
        sizes = (*result.sizes[:-1], graph.tensor(table).sizes[-1])
        meta = dense_like(result, sizes, _dtype(graph, table))
        return graph.emit(
            call, "embedding.default", meta, weight=table, indices=call.args["indices"]
        )

    rows = rows_of(stored.codes)
    if stored.scales is None:
        graph.rewrite(call, "_to_copy.default", self=rows, dtype={"as_scalar_type": result.dtype})
    else:
        graph.rewrite(call, "mul.Tensor", self=rows, other=rows_of(stored.scales))
