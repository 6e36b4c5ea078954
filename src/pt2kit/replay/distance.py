"""How far one live value is from another, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, NamedTuple, TypeAlias

import torch

from pt2kit.errors import quote
from pt2kit.replay.rounding import Rounding

#: A relative tolerance, or a relative and an absolute one.
_Bounds: TypeAlias = float | tuple[float, float]
TolerancesArgument: TypeAlias = _Bounds | Mapping[Any, _Bounds] | None

#: By the bytes of one real number. They allow for rounding through a whole model.
_RELATIVE: Final = {8: 1e-9, 4: 1e-4, 2: 1e-2, 1: 0.25}
_BFLOAT16: Final = 5e-2
#: Larger values are masks, and are left out of a tensor's norm.
_MASK: Final = 1e30
_CHUNK: Final = 1 << 18


class Tolerances:
    """The ``tolerances`` argument."""

    def __init__(self, given: TolerancesArgument = None) -> None:
        self.is_default = given is None or given == {}
        is_by_dtype = isinstance(given, Mapping)
        self._inexact = None if given is None or is_by_dtype else _parsed(given)
        pairs = given.items() if isinstance(given, Mapping) else ()
        self._by_dtype = {_dtype(key): _parsed(bounds) for key, bounds in pairs}

    def of(self, dtype: torch.dtype) -> tuple[float, float | None]:
        """The relative and the absolute tolerance. None leaves the second to `Rounding`."""
        if dtype in self._by_dtype:
            return self._by_dtype[dtype]
        if not _is_inexact(dtype):
            return 0, 0
        size = dtype.itemsize // (2 if dtype.is_complex else 1)
        return self._inexact or (_BFLOAT16 if dtype == torch.bfloat16 else _RELATIVE[size], None)


def _dtype(key: object) -> torch.dtype:
    dtype = getattr(torch, key.removeprefix("torch."), None) if isinstance(key, str) else key
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"tolerances: {quote(key)} is not a dtype")
    return dtype


def _parsed(bounds: Any) -> tuple[float, float | None]:
    numbers = tuple(bounds) if isinstance(bounds, tuple | list) else (bounds,)
    are_valid = (type(number) in (int, float) and 0 <= number < math.inf for number in numbers)
    if len(numbers) not in (1, 2) or not all(are_valid):
        raise ValueError(
            f"A tolerance is rtol or (rtol, atol), finite and 0 or more, not {quote(bounds)}"
        )
    return numbers[0], numbers[1] if numbers[1:] else None


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


EXACT: Final = Tolerances((0, 0))


class Distance(NamedTuple):
    #: How many elements are beyond the tolerance, of how many.
    beyond: int = 0
    elements: int = 0
    #: The largest difference, its index, and the two values there.
    largest: float = 0.0
    place: tuple[int, ...] | None = None
    expected: str = ""
    actual: str = ""
    #: The norm of the difference over that of the larger side.
    relative: float = 0.0
    #: What it was held to, as `Tolerances.of` gives it. None for what was not subtracted.
    rtol: float | None = None
    atol: float | None = None


def distance(
    expected: Any,
    actual: Any,
    tolerances: Tolerances,
    *,
    may_cast: bool,
    made_from: Iterable[torch.dtype] = (),
) -> Distance:
    """Measure how far `actual` is from `expected`.

    With `may_cast`, floating-point dtypes may differ, and the wider tolerance holds. So does that
    of any dtype which the values were `made_from`, since they inherit its rounding.
    """
    if type(expected) is type(actual) is float:
        # Most come from ``item()``, and are no finer than the tensor was.
        expected, actual = (torch.tensor(v, dtype=torch.float64) for v in (expected, actual))
        return _between(expected, actual, *tolerances.of(torch.float32))
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        is_same = type(expected) is type(actual) and bool(expected == actual)
        return Distance(elements=1) if is_same else unlike(type_text(expected), type_text(actual))
    dtypes = {expected.dtype, actual.dtype}
    can_cast = may_cast and all(dtype.is_floating_point for dtype in dtypes)
    if expected.shape != actual.shape or (len(dtypes) > 1 and not can_cast):
        return unlike(type_text(expected), type_text(actual))
    if can_cast:
        dtypes.update(dtype for dtype in made_from if dtype.is_floating_point)
    bounds = max(map(tolerances.of, dtypes), key=lambda pair: pair[0])
    return _between(expected, actual, *bounds)


def unlike(expected: str, actual: str) -> Distance:
    """The distance of two things that cannot be subtracted."""
    return Distance(
        beyond=1, elements=1, largest=math.inf, expected=expected, actual=actual, relative=math.inf
    )


def type_text(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return quote(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


class _Chunk(NamedTuple):
    """The same stretch of two flattened tensors."""

    start: int
    expected: torch.Tensor
    actual: torch.Tensor
    #: The magnitudes of `expected` and of the differences, as doubles.
    sizes: torch.Tensor
    errors: torch.Tensor


def _between(
    expected: torch.Tensor, actual: torch.Tensor, rtol: float, atol: float | None
) -> Distance:
    found = Distance(elements=expected.numel(), rtol=rtol, atol=atol)
    is_alike = (expected.dtype, expected.device) == (actual.dtype, actual.device)
    if is_alike and torch.equal(expected, actual):
        return found
    rounding = Rounding(expected.shape, rtol)
    squares = torch.zeros(3, dtype=torch.float64)
    is_suspect = False
    for chunk in _compared(expected, actual):
        if atol is None:
            rounding.add(chunk.start, chunk.sizes, chunk.errors)
        is_suspect = is_suspect or bool(_excess(chunk, rtol).max() > (atol or 0))
        sides = (chunk.sizes, _widened(chunk.actual).abs())
        sizes = (chunk.errors, *(side.where(side < _MASK, 0) for side in sides))
        squares += torch.stack([size.square().sum() for size in sizes])
        at = int(chunk.errors.argmax())
        if (largest := float(chunk.errors[at])) > found.largest:
            found = found._replace(
                largest=largest,
                place=_index(chunk.start + at, expected.shape),
                expected=_text(chunk.expected[at]),
                actual=_text(chunk.actual[at]),
            )
    beyond = 0
    if is_suspect:
        for chunk in _compared(expected, actual):
            excess = _excess(chunk, rtol)
            over = (excess > (atol or 0)).nonzero()[:, 0]
            if atol is None:
                over = over[excess[over] > rounding.allowed(chunk.start + over, chunk.sizes[over])]
            beyond += len(over)
    error, *norms = squares.sqrt().tolist()
    relative = math.inf if error else 0.0
    if 0 < max(norms) < math.inf:
        relative = error / max(norms)
    return found._replace(beyond=beyond, relative=relative)


def _compared(expected: torch.Tensor, actual: torch.Tensor) -> Iterator[_Chunk]:
    for number, (own, other) in enumerate(zip(_chunks(expected), _chunks(actual), strict=True)):
        a = _widened(own)
        b = _widened(other)
        if _is_inexact(own.dtype):
            differs = (a != b) & ~(a.isnan() & b.isnan())
            errors = (a - b).abs().nan_to_num(math.inf, math.inf)
        else:  # Doubles cannot tell all integers apart.
            differs = own != other
            errors = (a - b).abs().clamp(min=1)
        yield _Chunk(number * _CHUNK, own, other, a.abs(), errors.where(differs, 0))


def _excess(chunk: _Chunk, rtol: float) -> torch.Tensor:
    """How far each error is past the relative tolerance, which no infinity or NaN has."""
    return chunk.errors - rtol * chunk.sizes.nan_to_num(0, 0)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (chunk.cpu() for chunk in tensor.reshape(-1).split(_CHUNK) if len(chunk))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _index(position: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))


def _text(element: torch.Tensor) -> str:
    digits = 17 if element.dtype in (torch.float64, torch.complex128) else 9
    value = element.item()
    return f"{value:.{digits}g}" if isinstance(value, float | complex) else str(value)


def has_nan(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, float) and math.isnan(value)
    return _is_inexact(value.dtype) and bool(value.isnan().any())
