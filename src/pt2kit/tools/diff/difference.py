"""The records that `diff` returns, and how far two tensors of one shape are apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, Literal, NamedTuple

import msgspec

from pt2kit.schema.dtypes import DType
from pt2kit.schema.values import Tensor, contiguous_strides
from pt2kit.tools.dense import blocks, dense

DifferenceKind = Literal[
    "program", "signature", "range", "guard", "graph", "weight", "state", "extra", "build"
]


class Difference(msgspec.Struct, frozen=True):
    """Describes one thing that is not the same in two archives."""

    kind: DifferenceKind
    """``program``, ``signature``, ``range``, ``guard``, ``graph``, ``weight``, ``state``,
    ``build``, or ``extra`` for extra and ExecuTorch files.
    """
    place: str
    """The input, size, node, weight or file."""
    before: str | None
    """What the first archive has, as text, or None if only the second has it."""
    after: str | None
    """What the second has, or None if only the first has it."""
    model: str | None = None
    """The program or build. None for an extra file."""
    deviation: Deviation | None = None
    """For a weight whose values changed."""


def compare_tables(
    kind: DifferenceKind, before: Mapping[str, str], after: Mapping[str, str]
) -> Iterator[Difference]:
    for place in {**before, **after}:
        if before.get(place) != after.get(place):
            yield Difference(kind, place, before.get(place), after.get(place))


_BLOCK: Final = 1 << 16  #: Elements.


class Deviation(msgspec.Struct, frozen=True):
    """Measures the difference between two versions of a weight."""

    changed: int
    """The number of elements that differ."""
    elements: int
    """The number of all its elements."""
    largest: float
    """The largest absolute difference. It is infinite if a NaN or an infinity came or went."""
    index: tuple[int, ...]
    """Where that is."""
    before: str
    """The old value there."""
    after: str
    """The new value there."""


class _Worst(NamedTuple):
    distance: float
    position: int
    before: Any
    after: Any


def is_numeric(dtype: DType) -> bool:
    return dtype.numpy is not None or dtype.name.startswith(("bfloat16", "complex32", "float8_"))


def deviation(a: Tensor, b: Tensor, on_bytes: Callable[[int], object]) -> Deviation | None:
    """Measure how two tensors differ, if they do. Both need data, one shape and `is_numeric`."""
    changed = 0
    worst = None
    same_dtype = a.dtype == b.dtype
    streams = (blocks(dense(tensor), _BLOCK * tensor.dtype.itemsize) for tensor in (a, b))
    for number, (old, new) in enumerate(zip(*streams, strict=True)):
        on_bytes(len(old))
        if same_dtype and old == new:
            continue
        count, found = _compare(old, a.dtype, new, b.dtype)
        changed += count
        if found is not None and (worst is None or found.distance > worst.distance):
            worst = found._replace(position=number * _BLOCK + found.position)
    if worst is None:
        return None
    steps = zip(contiguous_strides(a.sizes), a.sizes, strict=True)
    index = tuple(worst.position // step % size for step, size in steps)
    before = _text(worst.before, a.dtype)
    after = _text(worst.after, b.dtype)
    return Deviation(changed, a.numel, float(worst.distance), index, before, after)


def _compare(old: bytes, was: DType, new: bytes, now: DType) -> tuple[int, _Worst | None]:
    """Count the changes and find the worst. In one dtype bits decide, so 0.0 is not -0.0."""
    import numpy as np

    with np.errstate(all="ignore"):
        x = _numbers(old, was)
        y = _numbers(new, now)
        both_nan = (x != x) & (y != y)
        if was == now:
            bits = [np.frombuffer(data, f"u{min(was.itemsize, 8)}") for data in (old, new)]
            differs = (bits[0] != bits[1]).reshape(len(x), -1).any(axis=1)
        else:
            differs = (x != y) & ~both_nan
        distances = np.abs(x - y).astype(np.float64)
    distances[np.isnan(distances)] = math.inf
    distances[both_nan] = 0.0
    distances[~differs] = -1.0
    position = int(distances.argmax())
    count = int(np.count_nonzero(differs))
    worst = _Worst(distances.item(position), position, x.item(position), y.item(position))
    return count, worst if count else None


def _numbers(data: bytes, dtype: DType) -> Any:
    """Read `data` in a type that holds every value, and every difference of integers, exactly."""
    import numpy as np

    if dtype.name == "complex32":
        return np.frombuffer(data, "<f2").astype("f8").view("c16")
    wide = {"i8": object, "u8": object, "c8": "c16", "c16": "c16"}.get(dtype.numpy or "", "f8")
    return np.frombuffer(data, dtype.as_numpy()).astype(wide)


def _text(number: Any, dtype: DType) -> str:
    if not dtype.is_differentiable:
        return str(bool(number) if dtype.name == "bool" else int(number))
    return repr(number) if dtype.name in ("float64", "complex128") else f"{number:.9g}"
