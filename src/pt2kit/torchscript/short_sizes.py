"""Fails the calls that are too short for what a trace knows of an operator's result.

torch traces each dynamic size as 2 or more, and so takes ``x[:2]`` to have 2 rows and ``x.diff()``
to have one less than ``x``. A script that reads such a size in a shorter call would be misled.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.pytrees import pytree
from pt2kit.torchscript.tracer import SYMBOLIC, TOO_SHORT, Tracer, either


def require_traced_sizes(tracer: Tracer, target: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Run the operator without data on short inputs, and fail those where its sizes differ."""
    operands = pytree.tree_leaves((args, kwargs))
    if torch.Tag.pointwise in target.tags or not any(map(torch.is_tensor, operands)):
        return
    symbols = {symbol for expr in _exprs(operands) for symbol in expr.free_symbols}
    for sizes, short, values in tracer.short_calls(symbols):
        # Whatever data gives is 1, and sizes that follow from that are not compared.
        found = _shapes_for(target, (args, kwargs), dict.fromkeys(symbols, 1) | values)
        if found is not None and _differ(_shapes(result), found, values):
            tests = [tracer.compare(operator.ne, size, short) for size in sizes]
            tracer.require(tracer.apply(functools.reduce, either, tests), TOO_SHORT)


def _shapes(values: Any) -> list[torch.Size]:
    return [leaf.shape for leaf in pytree.tree_leaves(values) if torch.is_tensor(leaf)]


def _exprs(leaves: list[Any]) -> list[Any]:
    numbers = leaves + [size for shape in _shapes(leaves) for size in shape]
    return [number.node.expr for number in numbers if isinstance(number, SYMBOLIC)]


def _shapes_for(target: Any, arguments: Any, values: dict[Any, int]) -> list[torch.Size] | None:
    """The sizes of the results, or None if the operator fails or needs data to tell them."""

    def concrete(leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return torch.empty(list(map(concrete, leaf.shape)), dtype=leaf.dtype, device="meta")
        return leaf.node.pytype(leaf.node.expr.xreplace(values)) if type(leaf) in SYMBOLIC else leaf

    try:
        with ordinary_tensors():
            args, kwargs = pytree.tree_map(concrete, arguments)
            return _shapes(target(*args, **kwargs))
    except Exception:  # Operators raise all kinds.
        return None


def _differ(traced: list[torch.Size], found: list[torch.Size], values: dict[Any, int]) -> bool:
    if list(map(len, traced)) != list(map(len, found)):
        return True
    for traced_shape, shape in zip(traced, found, strict=True):
        for size, number in zip(traced_shape, shape, strict=True):
            if not isinstance(size, torch.SymInt):
                if size != number:
                    return True
            elif size.node.expr.free_symbols <= values.keys() and _value(size, values) != number:
                return True
    return False


def _value(size: torch.SymInt, values: dict[Any, int]) -> int | None:
    try:
        return int(size.node.expr.xreplace(values))
    except ZeroDivisionError:
        return None
