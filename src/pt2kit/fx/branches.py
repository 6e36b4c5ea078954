"""Whether the trace of a kernel serves all sizes, though the kernel has compared some."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.tracing import symbolic_parts


def check_branches(
    kernel: Callable[..., Any],
    traced: Callable[..., Any],
    operands: Sequence[Any],
    assumptions: Sequence[Any],
) -> None:
    """Raise ValueError unless the `assumptions` of the trace exclude only sizes of 1.

    Kernels often ask that with no effect on their results, so both are then run on such sizes.
    """
    sympy = import_module("sympy")
    sizes = [n for one in operands for n in getattr(one, "shape", [one]) if type(n) is torch.SymInt]
    own = set().union(*(symbolic_parts(size)[0].free_symbols for size in sizes))
    compared = set()
    for condition in assumptions:
        symbols = condition.free_symbols
        from_two = {one: sympy.Dummy(integer=True, nonnegative=True) + 2 for one in symbols}
        if condition.subs(from_two) is not sympy.true:
            raise ValueError(f"it branches on whether {condition}")
        compared |= symbols & own
    for ones in dict.fromkeys([*(frozenset([one]) for one in compared), frozenset(compared)]):
        values = {symbol: 1 if symbol in ones else 3 for symbol in own}
        if ones and not _agree(_run(kernel, operands, values), _run(traced, operands, values)):
            raise ValueError("it computes something else for a size of 1")


def _run(function: Callable[..., Any], fakes: Sequence[Any], values: Mapping[Any, int]) -> Any:
    generator = torch.Generator().manual_seed(0)

    def real(fake: Any) -> Any:
        if isinstance(fake, torch.SymInt):
            return int(symbolic_parts(fake)[0].subs(values))
        if not isinstance(fake, torch.Tensor):
            return fake
        # Positive floats suit scales, and the integers 0 and 1 suit indices.
        numbers = torch.rand(list(map(real, fake.shape)), generator=generator) + 0.5
        return numbers.to(fake.device, fake.dtype)

    with torch.no_grad():
        operands = list(map(real, fakes))
        return [*function(*operands), *operands]


def _agree(first: list[Any], second: list[Any]) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True
