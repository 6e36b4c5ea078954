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
    They are always run on sizes of 0, which tracing rules out without noting it, and on the traced
    sizes, since a kernel may notice that it is being traced.
    """
    sympy = import_module("sympy")
    sizes = [n for one in operands for n in getattr(one, "shape", [one]) if type(n) is torch.SymInt]
    own = set().union(*(symbolic_parts(size)[0].free_symbols for size in sizes))
    usual = dict.fromkeys(own, 3) | {
        symbol: hint for symbol, hint, *_ in map(symbolic_parts, sizes) if symbol in own and hint
    }
    compared = set()
    for condition in assumptions:
        symbols = condition.free_symbols
        from_two = {one: sympy.Dummy(integer=True, nonnegative=True) + 2 for one in symbols}
        if condition.subs(from_two) is not sympy.true:
            raise ValueError(f"it branches on whether {condition}")
        compared |= symbols & own
    trials = [("when it is traced", usual)]
    for small, symbols in (0, own), (1, compared):
        for chosen in filter(None, {frozenset(symbols), *(frozenset([one]) for one in symbols)}):
            trials.append((f"for a size of {small}", usual | dict.fromkeys(chosen, small)))
    for occasion, values in trials:
        if (expected := _run(kernel, operands, values)) is None:
            continue
        try:
            torch.testing.assert_close(_run(traced, operands, values), expected, equal_nan=True)
        except (AssertionError, TypeError):
            raise ValueError(f"it computes something else {occasion}") from None


def _run(function: Callable[..., Any], fakes: Sequence[Any], values: Mapping[Any, int]) -> Any:
    """Return the results and then the operands of a call on made-up data, or None if it fails."""
    generator = torch.Generator().manual_seed(0)

    def real(fake: Any) -> Any:
        if isinstance(fake, torch.SymInt):
            return int(symbolic_parts(fake)[0].subs(values))
        if not isinstance(fake, torch.Tensor):
            return fake
        # Positive floats suit scales, and the integers 0 and 1 suit indices.
        numbers = torch.rand(list(map(real, fake.shape)), generator=generator) + 0.5
        return numbers.to(fake.device, fake.dtype)

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            operands = list(map(real, fakes))
            return [*function(*operands), *operands]
    except Exception:  # A kernel may raise anything.
        return None
