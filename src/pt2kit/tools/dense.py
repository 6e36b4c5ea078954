"""A tensor's elements in row-major order, streamed, whatever its strides are."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Iterable, Iterator
from typing import Any, Final

from pt2kit.container import Buffer, Payload, Window, read_all
from pt2kit.container.payloads import Span, spans_of
from pt2kit.schema.values import (
    Axis,
    Tensor,
    Value,
    axes_of,
    contiguous_strides,
    is_contiguous,
    tensors_in,
)

_BLOCK: Final = 8 << 20
#: Past this, a strided tensor is rearranged from a mapped temporary file instead of memory.
_IN_MEMORY: Final = 32 << 20
_UNITS: Final[dict[int, Any]] = {1: "B", 2: "H", 4: "I", 8: "Q"}


def dense(tensor: Tensor) -> Payload:
    """The tensor must have passed the checks. One without a storage gives no bytes."""
    if tensor.storage is None or not tensor.numel:
        return Buffer(b"")
    data, itemsize = tensor.storage.data, tensor.dtype.itemsize
    if tensor.dtype.name in ("quint4x2", "quint2x4"):
        return Window(data, 0, tensor.extent)  # Several elements share each byte.
    span = Window(data, tensor.offset * itemsize, tensor.extent - tensor.offset * itemsize)
    return span if is_contiguous(tensor.sizes, tensor.strides) else _Gathered(span, tensor)


def elements_in(values: Iterable[Value]) -> Iterator[Payload]:
    """Those of each tensor among `values`, to plan their reading by."""
    return (dense(tensor) for value in values for tensor in tensors_in(value))


def blocks(payload: Payload, size: int) -> Iterator[bytes]:
    """Pieces of exactly `size` bytes, but for the last."""
    held = bytearray()
    for chunk in payload.chunks():
        view = memoryview(chunk)
        while len(held) + len(view) >= size:
            take = size - len(held)
            yield b"".join((held, view[:take]))
            held, view = bytearray(), view[take:]
        held += view
    if held:
        yield bytes(held)


def scatter(values: Payload, tensor: Tensor, storage: memoryview) -> None:
    """The inverse of `dense`: write `values` to the places that `tensor` has in `storage`."""
    walk, start = _Walk(tensor), tensor.offset * tensor.dtype.itemsize
    chunks, held = iter(values.chunks()), bytearray()
    with storage[start : tensor.extent].cast(walk.format) as target:
        for first, axes in walk.blocks():
            size = math.prod(axis.size for axis in axes) * walk.unit
            while len(held) < size:
                held += next(chunks)
            block = memoryview(held[:size]).cast(walk.format)
            del held[:size]
            for place, stride, line in _lines(first, axes):
                items = block[line] if stride else block[line][:1]
                target[place : place + len(items) * (stride or 1) : stride or 1] = items


class _Walk:
    """A view's elements as blocks of bounded size, in units that a memoryview can step over."""

    def __init__(self, tensor: Tensor) -> None:
        self.unit = min(tensor.dtype.itemsize, 8)
        self.format = _UNITS[self.unit]
        parts = tensor.dtype.itemsize // self.unit
        strides = [stride * parts for stride in tensor.strides]
        self._axes = axes_of([*tensor.sizes, parts], [*strides, 1]) or [Axis(1, 1)]

    def blocks(self, start: int = 0, dim: int = 0) -> Iterator[tuple[int, list[Axis]]]:
        (size, stride), *inner = self._axes[dim:]
        rows = _BLOCK // (math.prod(axis.size for axis in inner) * self.unit)
        for row in range(0, size, rows or 1):
            if rows:
                yield start + row * stride, [Axis(min(rows, size - row), stride), *inner]
            else:
                yield from self.blocks(start + row * stride, dim + 1)


class _Gathered:
    def __init__(self, span: Payload, tensor: Tensor) -> None:
        self._span, self.size = span, tensor.nbytes
        self._walk = _Walk(tensor)

    def chunks(self) -> Iterator[bytes | memoryview]:
        walk = self._walk
        source = memoryview(self._source()).cast(walk.format)
        for start, axes in walk.blocks():
            result = memoryview(bytearray(math.prod(axis.size for axis in axes) * walk.unit))
            block = result.cast(walk.format)
            for place, stride, line in _lines(start, axes):
                count = len(block[line])
                if stride:
                    block[line] = source[place : place + count * stride : stride]
                else:
                    repeated = bytes(source[place : place + 1]) * count
                    block[line] = memoryview(repeated).cast(walk.format)
            yield result

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        return spans_of(self._span, 0, self._span.size)

    def _source(self) -> bytes | mmap.mmap:
        if self._span.size <= _IN_MEMORY:
            return read_all(self._span)
        import tempfile

        with tempfile.TemporaryFile() as file:
            file.writelines(self._span.chunks())
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _lines(start: int, axes: list[Axis]) -> Iterator[tuple[int, int, slice]]:
    """Each line of a block: its place and stride in the storage, and its slice of the block.

    Lines run along the longest axis, which keeps the loop in Python short.
    """
    sizes = [axis.size for axis in axes]
    steps = contiguous_strides(sizes)
    longest = sizes.index(max(sizes))
    (count, stride), step = axes[longest], steps[longest]
    others = [
        [(index * axis.stride, index * steps[dim]) for index in range(axis.size)]
        for dim, axis in enumerate(axes)
        if dim != longest
    ]
    for corner in itertools.product(*others):
        place, first = start + sum(pair[0] for pair in corner), sum(pair[1] for pair in corner)
        yield place, stride, slice(first, first + count * step, step)
