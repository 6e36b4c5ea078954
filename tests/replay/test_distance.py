"""The measure that every check and comparison rests on."""

import math

import pytest
import torch

from pt2kit.replay.distance import Tolerances, distance

T, INF, NAN = torch.tensor, math.inf, math.nan


def between(a, b, may_cast=False):
    return distance(a, b, Tolerances(), may_cast=may_cast)


@pytest.mark.parametrize(
    ("expected", "actual", "beyond"),
    [
        (T([1e-9, 2e-9]), T([1e-9, 3e-9]), 1),  # No fixed floor hides small outputs.
        (T([0.0, 5, 5]), T([1e-5, 5, 5]), 0),  # Near zero, the tensor's scale counts.
        (T([-3e38, -3e38, 1]), T([-3e38, -3e38, 1.01]), 1),  # A mask is no scale.
        (T([NAN, INF, -INF, 1]), T([NAN, INF, -INF, 1.00001]), 0),
        (T([NAN, INF, 1, INF]), T([1, -INF, NAN, 1]), 4),
        (torch.zeros(2), T([0, 1e-30]), 1),
        (T([1 << 60]), T([(1 << 60) + 1]), 1),
        (T([True, False]), T([True, True]), 1),
        (T([1 + 1j, 1]), T([1 - 1j, 1]), 1),
        (T([1.0, 2]).bfloat16(), T([1.02, 3]).bfloat16(), 1),
        (T([1.0, 2]).double(), T([1.000001, 2]).double(), 1),
        (T([1.0, 2]).to(torch.float8_e5m2), T([1.0, 8]).to(torch.float8_e5m2), 1),
        (1.0, 1.00001, 0),
        (NAN, NAN, 0),
        (1, 2, 1),
        (1, True, 1),
        (None, T(0), 1),
        (torch.ones(2), torch.ones(1), 1),
        (torch.ones(2), torch.ones(2).double(), 1),
    ],
)
def test_what_is_beyond_the_default_tolerance(expected, actual, beyond):
    assert between(expected, actual).beyond == beyond


def test_the_largest_error_is_found_in_any_chunk_and_layout():
    a = torch.ones(700, 1000).t()
    b = a.clone()
    b[2, 5], b[901, 33] = 2, -2
    found = between(a, b)
    assert found[:6] == (2, 700_000, 3, (901, 33), "1", "-2")
    assert found.relative == pytest.approx(math.sqrt(10 / 700_006))


def test_across_dtypes_the_wider_tolerance_holds():
    x = torch.linspace(1, 2, 100)
    assert between(x, x.half(), may_cast=True).beyond == 0
    assert between(x, x.long(), may_cast=True).largest == INF
