"""A checkpoint's tensor in another dtype, converted as it streams, with torch's rounding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from pt2kit.container import Window
from pt2kit.container.payloads import Span, spans_of
from pt2kit.errors import Pt2Error, quote
from pt2kit.schema.dtypes import DType
from pt2kit.schema.values import Storage, Tensor, contiguous_strides
from pt2kit.tools.dense import blocks, dense

_FLOATS: Final = frozenset({"bfloat16", "float16", "float32", "float64"})
_INTEGERS: Final = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_BLOCK: Final = 1 << 17  #: Elements.


def can_cast(old: DType, new: DType) -> bool:
    """Tell whether a cast keeps the meaning. Between kinds, or from float8, that takes scales."""
    return any({old.name, new.name} <= kind for kind in (_FLOATS, _INTEGERS))


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    data = _Cast(name, tensor, dtype)
    return Tensor(Storage(data), dtype, tensor.sizes, contiguous_strides(tensor.sizes))


class _Cast:
    def __init__(self, name: str, tensor: Tensor, dtype: DType) -> None:
        self._name = name
        self._elements = dense(tensor)
        self._old = tensor.dtype
        self._new = dtype
        self.size = tensor.numel * dtype.itemsize

    def chunks(self) -> Iterator[bytes]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        first, last = self._stored(start, stop)
        skipped = start % self._new.itemsize
        left = stop - start
        window = Window(self._elements, first, last - first)
        for block in blocks(window, _BLOCK * self._old.itemsize):
            piece = self._converted(block)[skipped : skipped + left]
            skipped = 0
            left = left - len(piece)
            yield piece

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        return spans_of(self._elements, *self._stored(start, stop), is_peek)

    def _stored(self, start: int, stop: int) -> tuple[int, int]:
        first = start // self._new.itemsize
        end = -(-stop // self._new.itemsize)
        return first * self._old.itemsize, end * self._old.itemsize

    def _converted(self, block: bytes) -> bytes:
        import numpy as np

        values = _decoded(block, self._old)
        with np.errstate(all="ignore"):
            data = _encoded(values, self._new)
            after = _decoded(data, self._new)
        if self._new.name in _INTEGERS:
            lost = (after != values) | ((after < 0) != (values < 0))
        else:
            lost = np.isinf(after)
            lost = lost & np.isfinite(values) if lost.any() else lost
        if lost.any():
            raise Pt2Error(
                f"The checkpoint's {quote(self._name)} has the value {values[lost][0]}, which "
                f"{self._new.name} cannot hold.",
                f"Export the model in {self._old.name}.",
            )
        return data


def _decoded(data: bytes, dtype: DType) -> Any:
    import numpy as np

    values = np.frombuffer(data, dtype.as_numpy())
    return values.astype("<f4") if dtype.name == "bfloat16" else values


def _encoded(values: Any, dtype: DType) -> bytes:
    import numpy as np

    if dtype.name in ("bfloat16", "float16"):  # torch too goes by way of float32.
        values = values.astype("<f4", copy=False)
    result = values.astype(dtype.as_numpy())
    if dtype.name == "bfloat16":
        result[np.isnan(values)] = np.nan  # Without its sign, as in torch.
    return result.tobytes()
