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
        (T([0.0, 5, 5]), T([1e-5, 5, 5]), 0),  # What cancellation may leave.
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


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def masked(fill, legal):
    return lambda x, large=None: x.masked_fill(torch.arange(x.shape[-1]) >= legal, fill)


def beside(scale, axis):
    return lambda x, large: torch.cat([large * scale] * 4 + [x], axis)


#: The shape of the small values, and how large ones join them.
MIXTURES = {
    "a mask": ((2, 20), masked(-6e4, 5)),
    "a mild mask": ((2, 20), masked(-100, 5)),
    "a mask over all but two": ((1, 50_000), masked(-6e4, 2)),
    "an added mask": ((3, 400), lambda x, large: x - 3e4 * (torch.arange(400) >= 5)),
    "boxes beside scores": ((100, 1), beside(600, 1)),
    "one box beside its score": ((1, 1), beside(6000, 1)),
    "large and small rows": ((1, 30), beside(1000, 0)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("name", MIXTURES)
def test_large_values_excuse_no_change_in_the_small_ones(name, is_rounded, dtype):
    shape, mix = MIXTURES[name]
    small, large = noise(*shape, seed=0).sigmoid(), noise(*shape, seed=1)
    rounding = 1 + is_rounded * torch.finfo(dtype).eps
    expected = mix(small, large).to(dtype)
    assert not between(expected, expected * rounding).beyond
    assert between(expected, mix(small + 0.25, large).to(dtype) * rounding).beyond


def test_tiny_values_that_change_beside_ordinary_ones_are_noticed():
    expected = noise(20, 5, seed=0) * T([1, 1, 1, 1, 1e-6])
    assert between(expected, expected * T([1, 1, 1, 1, -1])).beyond


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4, T([1e4] * 49 + [1]), T([1e4] + [1] * 49)])
@pytest.mark.parametrize("finish", [torch.clone, torch.relu, masked(-1e9, 9)])
def test_sums_in_another_order_pass_though_some_cancel(scale, finish):
    x, weight = noise(400, 256, seed=0), noise(256, 50, seed=1) * scale
    results = x @ weight, x.flip(1) @ weight.flip(0)
    found = between(*map(finish, results))
    assert found.largest and not found.beyond


def test_a_part_that_is_all_rounding_passes():
    points = torch.nn.functional.normalize(noise(16, 64, seed=0))
    # The diagonal of these cosine distances should be zero.
    found = between(1 - points @ points.T, 1 - points.flip(1) @ points.flip(1).T)
    assert found.largest and not found.beyond
