"""The default absolute tolerance: how much rounding each element of a tensor can be excused.

A sum that cancels keeps the rounding error of its terms, so a relative tolerance alone fails honest
values near zero. The tensor's magnitude is no measure of that error, since a mask or a column of
pixels would then excuse anything. The measure is the rounding that an element's neighbours show.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Final

import torch

#: An element may be this many times as far off as its neighbours typically are, but no further
#: than the relative tolerance of the second many times their magnitude.
_SPREAD: Final = 64
_REACH: Final = 2
#: With fewer differences than this, a row or a column says too little to count.
_ENOUGH: Final = 8
#: The share of `rtol` that cancellation may leave where no other element shows any rounding.
_RESIDUE: Final = 0.1
#: Values from here up are set apart from those far below, unless chance could explain the gap.
_LARGE: Final = 16
_CHANCE: Final = 1e-2
#: The exponent of the least double is -1073.
_BIAS: Final = 1074


class _Slices:
    """One way to cut a tensor up, with the mean of the logarithms that each part was given."""

    def __init__(self, *, stride: int, count: int) -> None:
        self._stride = stride
        self._sums = torch.zeros(count, dtype=torch.float64)
        self._counts = torch.zeros(count, dtype=torch.float64)

    def add(self, positions: torch.Tensor, logarithms: torch.Tensor) -> None:
        parts = self._parts(positions)
        self._sums.index_add_(0, parts, logarithms)
        self._counts.index_add_(0, parts, torch.ones_like(logarithms))

    def means(self, positions: torch.Tensor, default: float) -> torch.Tensor:
        parts = self._parts(positions)
        counts = self._counts[parts]
        return (self._sums[parts] / counts).where(counts >= _ENOUGH, default)

    def _parts(self, positions: torch.Tensor) -> torch.Tensor:
        return positions // self._stride % len(self._sums)


class Rounding:
    """Gathers the differences between two tensors, and then says how large each may be."""

    def __init__(self, shape: torch.Size, rtol: float) -> None:
        self._rtol = rtol
        #: How many of the expected magnitudes have each binary exponent.
        self._octaves = torch.zeros(2 * _BIAS, dtype=torch.int64)
        self._differences = 0
        self._sum_of_logarithms = 0.0
        self._largest = 0.0
        sizes = [size for size in shape if size > 1]
        if len(sizes) > 2 and sizes[-1] >= _ENOUGH:  # Each row can speak for itself.
            sizes = [math.prod(sizes[:-1]), sizes[-1]]
        self._slices = [
            _Slices(stride=math.prod(sizes[axis + 1 :]), count=size)
            for axis, size in enumerate(sizes)
            if size * _ENOUGH <= shape.numel()
        ]

    def add(self, start: int, sizes: torch.Tensor, errors: torch.Tensor) -> None:
        """Take in the expected magnitudes and their errors, from the flat position `start` on."""
        exponents = sizes[(sizes > 0) & sizes.isfinite()].frexp().exponent
        self._octaves += torch.bincount(exponents + _BIAS, minlength=len(self._octaves))
        allowances = torch.minimum(_SPREAD * errors, _REACH * self._rtol * sizes)
        differing = ((allowances > 0) & errors.isfinite()).nonzero()[:, 0]
        if not len(differing):
            return
        # A geometric mean, unlike a plain one, is not ruled by a few large values.
        logarithms = allowances[differing].log()
        self._differences += len(differing)
        self._sum_of_logarithms += float(logarithms.sum())
        self._largest = max(self._largest, float(allowances[differing].max()))
        for slices in self._slices:
            slices.add(start + differing, logarithms)

    def allowed(self, positions: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """The absolute tolerance at these flat positions, whose expected magnitudes are `sizes`."""
        if not self._differences:
            return torch.full_like(sizes, self._floor())
        overall = self._sum_of_logarithms / self._differences
        logarithms = torch.full_like(sizes, overall)
        # A row and a column each scale it by how their rounding compares with the whole's.
        for slices in self._slices:
            logarithms += slices.means(positions, overall) - overall
        allowed = logarithms.exp().clamp(max=self._largest)
        for top in self._tops_below_gaps():
            allowed = allowed.where(sizes >= top, allowed.clamp(max=self._rtol * top))
        return allowed.clamp(min=self._floor())

    def _floor(self) -> float:
        """The least tolerance, at most `rtol`, for a part that is nothing but rounding."""
        is_past_half = 2 * self._octaves.cumsum(0) >= self._octaves.sum()
        median = math.ldexp(1, min(int(is_past_half.nonzero()[0]) - _BIAS, 0))
        # Many small values that differ beside large ones that do not are a change, not chance.
        residue = _RESIDUE * self._rtol / min(max(self._differences, 1), _SPREAD)
        return max(residue * median, min(self._largest, self._rtol * median))

    def _tops_below_gaps(self) -> list[float]:
        """Where the magnitudes break off, to go on with large values of another kind."""
        tops: list[float] = []
        below = 0
        for octave, following in pairwise(self._octaves.nonzero()[:, 0].tolist()):
            below += int(self._octaves[octave])
            # That of values spread evenly up to the next one all falling below the gap.
            chance = 0.5 ** ((following - 1 - octave) * below)
            if chance < min(self._rtol, _CHANCE) and following - _BIAS > math.log2(_LARGE):
                tops.append(math.ldexp(1, octave - _BIAS))
                below = 0
        return tops
