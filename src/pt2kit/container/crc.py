"""CRC-32 and inflation: by isal where it is installed, which is three times as fast as zlib."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator

try:
    from isal import isal_zlib as _engine
except ImportError:
    _engine = zlib

crc32: Callable[[bytes | memoryview, int], int] = _engine.crc32

# CRCs are polynomials over GF(2), with x**0 in the top bit.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


class InflateError(Exception):
    """The data is not a whole deflate stream."""


def inflate(chunks: Iterable[bytes], step: int) -> Iterator[bytes]:
    """Inflate a raw deflate stream, at most `step` bytes at a time."""
    inflater = _engine.decompressobj(-zlib.MAX_WBITS)
    for chunk in chunks:
        while not inflater.eof:
            try:
                piece = inflater.decompress(chunk, step)
            except _engine.error as error:
                raise InflateError(str(error)) from error
            chunk = inflater.unconsumed_tail
            if not piece:
                break
            yield piece
        if inflater.eof:
            return
    raise InflateError("the stream ends early")


def join_crcs(parts: Iterable[tuple[int, int]]) -> int:
    """The CRC of a whole, from the (CRC, size) of each of its parts in order."""
    total = 0
    shifts: dict[int, int] = {}
    for crc, size in parts:
        if total:
            if size not in shifts:
                shifts[size] = _power_of_x(8 * size)
            total = _multiply(total, shifts[size])
        total ^= crc
    return total


def _multiply(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        if a & (_ONE >> degree):
            product ^= b
        b = (b >> 1) ^ (_MODULUS if b & 1 else 0)
    return product


def _power_of_x(exponent: int) -> int:
    result, square = _ONE, _ONE >> 1
    while exponent:
        if exponent & 1:
            result = _multiply(result, square)
        square, exponent = _multiply(square, square), exponent >> 1
    return result
