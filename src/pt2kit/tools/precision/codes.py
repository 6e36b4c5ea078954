"""A weight's numbers to codes and scales and back, a block of rows at a time."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Final

from msgspec.structs import replace

from pt2kit.container import Payload, Window
from pt2kit.container.output import write_fully
from pt2kit.container.sources import FileSource
from pt2kit.errors import Pt2Error, Remedy, quote
from pt2kit.schema.dtypes import DTYPE_BY_NAME, DType
from pt2kit.schema.values import Storage, Tensor
from pt2kit.tools.dense import blocks, dense
from pt2kit.tools.precision.record import GROUP, StoredWeight

_BLOCK: Final = 1 << 17  #: Elements, which stay in the cache.
_BFLOAT16: Final = DTYPE_BY_NAME["bfloat16"]
#: The levels at which a group's largest number is tried.
_PEAK_LEVELS: Final = (-8, -7, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75, 7)


class Encoder:
    """Writes codes and scales to temporary files, which `stack` keeps."""

    def __init__(self, stack: ExitStack, on_bytes: Callable[[int], object] = lambda _: None):
        self._files = [_Scratch(stack), _Scratch(stack)]
        self._on_bytes = on_bytes

    def parts(self, name: str, weight: Tensor, stored: StoredWeight) -> list[Tensor]:
        import numpy as np

        encode = {"bfloat16": _to_bfloat16, "int8": _to_int8, "int4": _to_int4}[stored.coding]
        for block in _rows(_channels_first(weight, stored), stored.channels):
            with np.errstate(all="ignore"):
                numbers = block.astype("<f4", copy=False)
                _refuse_unless_finite(name, numbers, "has NaN or an infinity")
                parts = encode(numbers)
            _refuse_unless_finite(name, parts[-1], f"has a number too large for {stored.coding}")
            for file, part in zip(self._files, parts, strict=False):
                file.write(part.tobytes())
            self._on_bytes(block.nbytes)
        pairs = zip(stored.parts(), self._files, strict=False)
        return [replace(part, storage=Storage(file.cut())) for part, file in pairs]


def refuse_unless_finite(name: str, weight: Tensor) -> None:
    import numpy as np

    for block in blocks(dense(weight), _BLOCK * weight.dtype.itemsize):
        numbers = np.frombuffer(block, weight.dtype.as_numpy())
        _refuse_unless_finite(name, numbers, "has NaN or an infinity")


def _refuse_unless_finite(name: str, numbers: Any, problem: str) -> None:
    import numpy as np

    if not np.isfinite(numbers).all():
        remedy = Remedy("If that is meant, convert the original with {keep}.", keep=[name])
        raise Pt2Error(f"The weight {quote(name)} {problem}.", remedy)


def _to_bfloat16(rows: Any) -> list[Any]:
    return [rows.astype(_BFLOAT16.as_numpy())]


def _to_int8(rows: Any) -> list[Any]:
    import numpy as np

    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
    return [_levels(rows, scales, -127, 127).astype("i1"), scales]


def _to_int4(rows: Any) -> list[Any]:
    """Give each group the scale that leaves the least squared error, among a few."""
    import numpy as np

    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # So that sums run along vectors.
    high = groups.max(axis=0)
    low = groups.min(axis=0)
    peaks = np.where(high > -low, high, low)
    shares = np.nan_to_num(groups / peaks)
    best_fits = np.zeros_like(peaks)
    best_scales = np.zeros_like(peaks)
    for peak_level in _PEAK_LEVELS:
        levels = np.rint(shares * np.float32(peak_level)).clip(-8, 7)
        overlaps = np.einsum("ij,ij->j", levels, shares)
        scales = overlaps / np.einsum("ij,ij->j", levels, levels)
        is_better = overlaps * scales > best_fits
        best_fits = np.where(is_better, overlaps * scales, best_fits)
        best_scales = np.where(is_better, scales, best_scales)
    scales = (best_scales * peaks).astype(_BFLOAT16.as_numpy())
    codes = (_levels(groups, scales.astype("<f4"), -8, 7) + 8).astype("u1")
    return [(codes[: GROUP // 2] | codes[GROUP // 2 :] << 4).T, scales]


def _levels(numbers: Any, scales: Any, least: int, most: int) -> Any:
    import numpy as np

    return np.rint(numbers / np.where(scales == 0, np.float32(1), scales)).clip(least, most)


def decoded(stored: StoredWeight, parts: list[Tensor]) -> Tensor:
    """Return the weight that the graph makes of these parts. Its numbers are made when read."""
    dtype = DTYPE_BY_NAME[stored.dtype]
    storage = Storage(_Decoded(stored, parts, dtype))
    return replace(
        parts[0], storage=storage, dtype=dtype, sizes=stored.sizes, strides=stored.strides, offset=0
    )


class _Decoded:
    def __init__(self, stored: StoredWeight, parts: list[Tensor], dtype: DType) -> None:
        self._stored = stored
        self._parts = [_channels_first(parts[0], stored)] if len(parts) == 1 else parts
        self._dtype = dtype
        self.size = stored.channels * stored.width * dtype.itemsize

    def chunks(self) -> Iterator[bytes]:
        import numpy as np

        stored = self._stored
        count = max(1, _BLOCK // stored.width)
        rows = (_rows(part, stored.channels, count) for part in self._parts)
        for codes, *scales in zip(*rows, strict=True):
            if stored.coding == "int4":
                pairs = codes.reshape(-1, GROUP // 2)
                codes = np.concatenate([pairs & 15, pairs >> 4], axis=1).astype("i1") - 8
            numbers = codes.astype("<f4")
            for scale in scales:
                numbers *= scale.astype("<f4").reshape(-1, 1)
            yield numbers.astype(self._dtype.as_numpy()).tobytes()


def _channels_first(weight: Tensor, stored: StoredWeight) -> Tensor:
    if not stored.is_transposed:
        return weight
    return replace(weight, sizes=weight.sizes[::-1], strides=weight.strides[::-1])


def _rows(tensor: Tensor, channels: int, count: int = 0) -> Iterator[Any]:
    """Yield arrays of `count` rows, or of as many as make a block."""
    import numpy as np

    width = tensor.numel // channels
    size = (count or max(1, _BLOCK // width)) * width * tensor.dtype.itemsize
    for block in blocks(dense(tensor), size):
        yield np.frombuffer(block, tensor.dtype.as_numpy()).reshape(-1, width)


class _Scratch:
    def __init__(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._source = FileSource("a temporary file", os.dup(self._file.fileno()))
        stack.callback(self._source.close)
        self._start = 0

    def write(self, data: bytes) -> None:
        self._file.seek(0, os.SEEK_END)  # On Windows, reading an earlier piece moves it.
        write_fully(self._file, data)

    def cut(self) -> Payload:
        """Return what was written since the last cut."""
        start = self._start
        self._start = self._source.size = self._file.seek(0, os.SEEK_END)
        return Window(self._source, start, self._start - start)
