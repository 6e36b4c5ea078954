"""Recognises GELU, SiLU and hard swish where they are spelled out.

Each is a constant times ``x`` times a gate, whose argument is a polynomial in ``x``. The factors
and the terms may come in any order. The constants must be right to the precision of float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Final

from pt2kit.passes.rewriter import FLOAT32, Call, Rewriter, Value, is_number

#: The coefficients, by power.
_Polynomial = dict[int, float]
_ROOT: Final = math.sqrt(2 / math.pi)
_GELUS: Final[dict[str, tuple[str, _Polynomial]]] = {
    "erf": ("none", {1: math.sqrt(0.5)}),
    "tanh": ("tanh", {1: _ROOT, 3: _ROOT * 0.044715}),
}
_CLAMPS: Final = ("clamp", "hardtanh", "relu6")
_DEPTH: Final = 6


def recognise_activations(graph: Rewriter) -> None:
    if not any(graph.calls("erf", "tanh", "sigmoid", "hardsigmoid", *_CLAMPS)):
        return
    for call in graph.calls("mul", "div"):
        if graph.tensor(call.result).dtype != FLOAT32:
            continue
        for x in _operands(graph, call, depth=2):
            if graph.tensor(x).dtype == FLOAT32 and _recognise(graph, call, x):
                break


def bounds_of(call: Call) -> tuple[float, float] | None:
    """Find the constant bounds of a call that clamps its operand."""
    args = call.args
    bounds = {
        "relu": (0, math.inf),
        "relu6": (0, 6),
        "hardtanh": (args.get("min_val", -1), args.get("max_val", 1)),
        "clamp": (args.get("min", -math.inf), args.get("max", math.inf)),
        "clamp_min": (args.get("min"), math.inf),
    }.get(call.op)
    if bounds is None or not all(map(is_number, bounds)) or not bounds[0] <= bounds[1]:
        return None
    return float(bounds[0]), float(bounds[1])


def _recognise(graph: Rewriter, call: Call, x: Value) -> bool:
    constant, factors = _factors(graph, call.result, x, _DEPTH)
    if len(factors) != 2 or factors.count(x) != 1:
        return False
    factors.remove(x)
    (gate,) = factors
    if (sigmoid := graph.source(gate, "sigmoid")) is not None:
        return _recognise_silu(graph, call, x, constant, sigmoid.args["self"])
    if (total := graph.source(gate, "add")) is not None and _is_close(constant, 0.5):
        for term, one in total.either_way():
            curve = graph.source(term, *_GELUS)
            if curve is None or one != 1:
                continue
            form, wanted = _GELUS[curve.op]
            if _is_polynomial(graph, curve.args["self"], x, wanted):
                graph.rewrite(call, "gelu.default", self=x, approximate=form)
                return True
    if _is_hard_sigmoid(graph, gate, x, constant):
        graph.rewrite(call, "hardswish.default", self=x)
        return True
    return False


def _recognise_silu(graph: Rewriter, call: Call, x: Value, constant: float, of: Value) -> bool:
    if constant != 1:
        return False
    if of == x:
        graph.rewrite(call, "silu.default", self=x)
        return True
    line = _polynomial(graph, of, x, _DEPTH) or {}
    if line.keys() != {1} or not 1 <= line[1] <= 2:
        return False
    silu = graph.emit(call, "silu.default", graph.tensor(of), self=of)  # As in "quick GELU".
    graph.rewrite(call, "mul.Tensor", self=silu, other=1 / line[1])
    return True


def _is_hard_sigmoid(graph: Rewriter, gate: Value, x: Value, constant: float) -> bool:
    if (whole := graph.source(gate, "hardsigmoid")) is not None:
        return constant == 1 and whole.args["self"] == x
    low = -math.inf
    high = math.inf
    while (clamp := graph.source(gate, *_CLAMPS)) and (bounds := bounds_of(clamp)):
        if bounds[0] > high or bounds[1] < low:
            return False
        low = max(low, bounds[0])
        high = min(high, bounds[1])
        gate = clamp.args["self"]
    has_bounds = (low, high) == (0, 6) and _is_close(constant, 1 / 6)
    return has_bounds and _is_polynomial(graph, gate, x, {0: 3, 1: 1})


def _operands(graph: Rewriter, call: Call, depth: int) -> Iterator[Value]:
    """Yield the tensors that a product is made of, the outermost first."""
    tensors = [arg for arg in call.args.values() if graph.meta(arg) is not None]
    yield from tensors
    for tensor in tensors:
        if depth and (inner := graph.source(tensor, "mul", "div")) is not None:
            yield from _operands(graph, inner, depth - 1)


def _factors(graph: Rewriter, value: Any, x: Value, depth: int) -> tuple[float, list[Any]]:
    """Take a product apart into a constant and its other factors, of which `x` may be one."""
    if is_number(value):
        return value, []
    call = graph.source(value, "mul", "div") if depth and value != x else None
    if call is None or (call.op == "div" and not _is_divisor(call.args["other"])):
        return 1, [value]
    left, first = _factors(graph, call.args["self"], x, depth - 1)
    right, second = _factors(graph, call.args["other"], x, depth - 1)
    return left * right if call.op == "mul" else left / right, first + second


def _polynomial(graph: Rewriter, value: Any, x: Value, depth: int) -> _Polynomial | None:
    if value == x or is_number(value):
        return {1: 1} if value == x else {0: value}
    call = graph.source(value, "add", "mul", "div", "pow") if depth else None
    left = None if call is None else _polynomial(graph, call.args["self"], x, depth - 1)
    if call is None or left is None:
        return None
    if call.op == "pow":
        return {3: 1} if left == {1: 1} and call.args["exponent"] == 3 else None
    other = call.args["other"]
    if call.op == "div":
        return {power: c / other for power, c in left.items()} if _is_divisor(other) else None
    if (right := _polynomial(graph, other, x, depth - 1)) is None:
        return None
    terms = [*left.items(), *right.items()]
    if call.op == "mul":
        terms = [(p + q, c * d) for p, c in left.items() for q, d in right.items()]
    return {power: sum(c for p, c in terms if p == power) for power, _ in terms}


def _is_polynomial(graph: Rewriter, value: Value, x: Value, wanted: _Polynomial) -> bool:
    found = _polynomial(graph, value, x, _DEPTH) or {}
    return found.keys() == wanted.keys() and all(_is_close(found[p], wanted[p]) for p in wanted)


def _is_divisor(value: Any) -> bool:
    return is_number(value) and value != 0


def _is_close(found: float, wanted: float) -> bool:
    return math.isclose(found, wanted, rel_tol=2e-7)
