"""Makes one step of LayerNorm and RMSNorm over the last dimensions, even if spelled out.

RMSNorm is ``x`` over the root of the mean of its squares plus a constant, and LayerNorm is the same
of ``x`` less its mean. A following product and sum with vectors become the weight and the bias.
"""

from __future__ import annotations

import math
from typing import Any, Final

import msgspec

from pt2kit.passes.rewriter import FLOAT32, FUSED, Call, Rewriter, Value, is_number

#: What ``rms_norm`` takes for float32 when it is given none.
_EPSILON: Final = 2.0**-23


class _Norm(msgspec.Struct):
    x: Value
    shape: list[int]
    epsilon: float
    centers: bool
    weight: Value | None = None
    bias: Value | None = None


def fuse_norms(graph: Rewriter) -> None:
    for call in graph.calls("layer_norm", "native_layer_norm", "rms_norm", "mul", "div"):
        norm = _spelled_out(graph, call) if call.op in ("mul", "div") else _called(call)
        if norm is None or graph.tensor(norm.x).dtype != FLOAT32:
            continue
        if not all(isinstance(size, int) and size > 0 for size in norm.shape):
            continue
        if norm.weight is None and norm.bias is None:
            call, norm.weight = _with_vector(graph, call, "mul", norm.shape)
        if graph.suits_kernels(norm.x, *filter(None, (norm.weight, norm.bias))):
            if norm.bias is None:
                call, norm.bias = _with_vector(graph, call, "add", norm.shape)
            graph.rewrite(
                call,
                f"{FUSED}norm",
                x=norm.x,
                width=math.prod(norm.shape),
                weight=norm.weight,
                bias=norm.bias,
                epsilon=float(norm.epsilon),
                centers=norm.centers,
            )
        elif call.op in ("mul", "div") and norm.bias is None:
            target = "layer_norm.default" if norm.centers else "rms_norm.default"
            args = {"normalized_shape": norm.shape, "weight": norm.weight, "eps": norm.epsilon}
            graph.rewrite(call, target, input=norm.x, **args)


def _called(call: Call) -> _Norm | None:
    args = call.args
    centers = call.op != "rms_norm"
    epsilon = args.get("eps", 1e-5 if centers else _EPSILON)
    if not is_number(epsilon):
        return None
    shape = args["normalized_shape"]
    return _Norm(args["input"], shape, epsilon, centers, args.get("weight"), args.get("bias"))


def _spelled_out(graph: Rewriter, call: Call) -> _Norm | None:
    is_product = call.op == "mul"
    for x, scale in call.either_way()[: 2 if is_product else 1]:
        root = graph.source(scale, "rsqrt" if is_product else "sqrt")
        total = root and graph.source(root.args["self"], "add")
        if not total or not is_number(epsilon := total.args["other"]):
            continue
        if graph.meta(x) is None or not (sizes := graph.sizes(x)):
            continue
        uncentered = _uncentered(graph, x)
        spread = total.args["self"]
        if _is_mean_square(graph, spread, x) or _is_variance(graph, spread, uncentered):
            shape: list[Any] = [sizes[-1]]
            return _Norm(uncentered or x, shape, float(epsilon), centers=uncentered is not None)
    return None


def _uncentered(graph: Rewriter, value: Value) -> Value | None:
    """Find the ``x`` of ``x - mean(x)``."""
    difference = graph.source(value, "sub")
    if difference is None:
        return None
    x = difference.args["self"]
    return x if _reduced(graph, graph.source(difference.args["other"], "mean")) == x else None


def _is_mean_square(graph: Rewriter, value: Value, x: Value) -> bool:
    square = graph.source(_reduced(graph, graph.source(value, "mean")), "pow", "mul", "square")
    if square is None or square.args["self"] != x:
        return False
    return square.args.get("exponent", 2) == 2 and square.args.get("other", x) == x


def _is_variance(graph: Rewriter, value: Value, x: Value | None) -> bool:
    call = graph.source(value, "var")
    if call is None or x is None or _reduced(graph, call) != x:
        return False
    return call.args.get("correction", call.args.get("unbiased")) == 0


def _reduced(graph: Rewriter, call: Call | None) -> Value | None:
    """Find the operand of a reduction over the last dimension that keeps it, and the dtype."""
    if call is None or not call.args.get("keepdim") or "dtype" in call.args:
        return None
    operand = call.args["self"]
    return operand if call.args.get("dim") in ([-1], [len(graph.sizes(operand)) - 1]) else None


def _with_vector(graph: Rewriter, call: Call, op: str, shape: list[int]) -> tuple[Call, Any]:
    """Go on to the only user, if that applies `op` with a tensor of this shape."""
    user = graph.only_user(call)
    if user is None or user.op != op:
        return call, None
    for own, vector in user.either_way():
        meta = graph.meta(vector)
        if own != call.result or vector == own or meta is None or meta.dtype != FLOAT32:
            continue
        if graph.sizes(vector) == tuple(shape):
            return user, vector
    return call, None
