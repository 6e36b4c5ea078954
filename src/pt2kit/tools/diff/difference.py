"""The records that `diff` returns, and how far two tensors of one shape are apart."""

from __future__ import annotations

import functools
import importlib.util
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

import msgspec

from pt2kit.schema.dtypes import DType
from pt2kit.schema.values import Tensor, contiguous_strides
from pt2kit.tools.dense import blocks, dense

DifferenceKind = Literal[
    "program", "signature", "range", "guard", "graph", "weight", "extra", "build"
]


class Difference(msgspec.Struct, frozen=True):
    """One thing that is not the same in two archives."""

    kind: DifferenceKind
    place: str
    """The input, size, node, weight or file."""
    before: str | None
    """None if only the second archive has it."""
    after: str | None
    """None if only the first has it."""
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
_NATIVE: Final = {
    "bool": "B",
    "float32": "f",
    "float64": "d",
    "qint8": "b",
    "quint8": "B",
    "qint32": "i",
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
}
_PARTS: Final = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
#: Bits of the fraction, and the bias of the exponent.
_FLOAT8: Final = {"e4m3fn": (3, 7), "e5m2": (2, 15), "e4m3fnuz": (3, 8), "e5m2fnuz": (2, 16)}


class Deviation(msgspec.Struct, frozen=True):
    """The numeric difference between two versions of a weight."""

    changed: int
    """The number of elements that differ."""
    elements: int
    largest: float
    """The largest absolute difference. It is infinite if a NaN or an infinity came or went."""
    index: tuple[int, ...]
    """Where that is."""
    before: str
    after: str


class _Worst(NamedTuple):
    distance: float
    position: int
    before: Any
    after: Any


def is_numeric(dtype: DType) -> bool:
    name = _PARTS.get(dtype.name, dtype.name)
    return name in _NATIVE or name in ("float16", "bfloat16") or name.startswith("float8_")


def deviation(a: Tensor, b: Tensor, on_bytes: Callable[[int], object]) -> Deviation | None:
    """None if no element differs. Both need data, one shape and dtypes that are `is_numeric`."""
    changed, worst, same_dtype = 0, None, a.dtype == b.dtype
    streams = (blocks(dense(tensor), _BLOCK * tensor.dtype.itemsize) for tensor in (a, b))
    for number, (old, new) in enumerate(zip(*streams, strict=True)):
        on_bytes(len(old))
        if same_dtype and old == new:
            continue
        is_big = len(old) == _BLOCK * a.dtype.itemsize
        compare = _compare_arrays if is_big and _fits_numpy(a.dtype, b.dtype) else _compare
        count, found = compare(old, a.dtype, new, b.dtype)
        changed += count
        if found is not None and (worst is None or found.distance > worst.distance):
            worst = found._replace(position=number * _BLOCK + found.position)
    if worst is None:
        return None
    steps = zip(contiguous_strides(a.sizes), a.sizes, strict=True)
    index = tuple(worst.position // step % size for step, size in steps)
    before, after = _text(worst.before, a.dtype), _text(worst.after, b.dtype)
    return Deviation(changed, a.numel, float(worst.distance), index, before, after)


def _compare(old: bytes, was: DType, new: bytes, now: DType) -> tuple[int, _Worst | None]:
    """With one dtype, bits decide what changed, so that 0.0 is not -0.0 and a NaN is itself."""
    count, worst, size = 0, None, was.itemsize
    for position, (x, y) in enumerate(zip(_numbers(old, was), _numbers(new, now), strict=True)):
        if x == y and x:
            continue
        both_nan, start = x != x and y != y, position * size
        if was == now:
            if old[start : start + size] == new[start : start + size]:
                continue
        elif x == y or both_nan:
            continue
        count += 1
        distance = 0.0 if both_nan else _distance(x - y)
        if worst is None or distance > worst.distance:
            worst = _Worst(distance, position, x, y)
    return count, worst


def _distance(difference: Any) -> float:
    return math.inf if difference != difference else math.hypot(difference.real, difference.imag)


def _numbers(data: bytes, dtype: DType) -> Sequence[Any]:
    view: Any = memoryview(data)
    name = _PARTS.get(dtype.name, dtype.name)
    if name in _NATIVE:
        numbers = view.cast(_NATIVE[name]).tolist()
    else:
        numbers = list(map(_table(name).__getitem__, view.cast(_code_format(name))))
    return list(map(complex, numbers[::2], numbers[1::2])) if dtype.name in _PARTS else numbers


def _fits_numpy(*dtypes: DType) -> bool:
    """Whether NumPy is there, and float64 holds every value exactly."""
    is_exact = not any(dtype.name in (*_PARTS, "int64", "uint64") for dtype in dtypes)
    return is_exact and importlib.util.find_spec("numpy") is not None


def _compare_arrays(old: bytes, was: DType, new: bytes, now: DType) -> tuple[int, _Worst | None]:
    import numpy as np

    with np.errstate(all="ignore"):
        x, y = _array(old, was.name), _array(new, now.name)
        both_nan = np.isnan(x) & np.isnan(y)
        if was == now:
            differs = np.frombuffer(old, f"u{was.itemsize}") != np.frombuffer(
                new, f"u{now.itemsize}"
            )
        else:
            differs = (x != y) & ~both_nan
        distances = np.abs(x - y)
    distances[np.isnan(distances)] = math.inf
    distances[both_nan], distances[~differs] = 0.0, -1.0
    position, count = int(distances.argmax()), int(np.count_nonzero(differs))
    worst = _Worst(float(distances[position]), position, float(x[position]), float(y[position]))
    return count, worst if count else None


def _array(data: bytes, name: str) -> Any:
    import numpy as np

    if name in _NATIVE:
        return np.frombuffer(data, _NATIVE[name]).astype(np.float64)
    return np.frombuffer(_table(name))[np.frombuffer(data, _code_format(name))]


def _code_format(name: str) -> str:
    return "B" if name.startswith("float8_") else "H"


@functools.cache
def _table(name: str) -> memoryview[float]:
    """The value of each bit pattern of a narrow float."""
    if name == "float16":
        values = struct.unpack("<65536e", struct.pack("<65536H", *range(1 << 16)))
    elif name == "bfloat16":
        values = struct.unpack("<65536f", struct.pack("<65536I", *range(0, 1 << 32, 1 << 16)))
    else:
        values = tuple(_float8(code, name.removeprefix("float8_")) for code in range(256))
    return memoryview(struct.pack(f"{len(values)}d", *values)).cast("d")


def _float8(code: int, kind: str) -> float:
    if kind == "e8m0fnu":
        return math.nan if code == 255 else 2.0 ** (code - 127)
    bits, bias = _FLOAT8[kind]
    sign, (exponent, fraction) = -1.0 if code & 128 else 1.0, divmod(code & 127, 1 << bits)
    if (kind.endswith("fnuz") and code == 128) or (kind == "e4m3fn" and code & 127 == 127):
        return math.nan
    if kind == "e5m2" and exponent == 31:
        return math.nan if fraction else sign * math.inf
    return sign * (bool(exponent) + fraction / (1 << bits)) * 2.0 ** (max(exponent, 1) - bias)


def _text(number: Any, dtype: DType) -> str:
    if not dtype.is_differentiable:
        return str(bool(number) if dtype.name == "bool" else int(number))
    return repr(number) if dtype.name in ("float64", "complex128") else f"{number:.9g}"
