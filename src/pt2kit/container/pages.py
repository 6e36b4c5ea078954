"""Advice to the kernel about memory that is about to be filled."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from functools import cache

_POPULATE_WRITE = 23  # Linux 5.14 and later.
_WORTHWHILE = 64 << 10


def populate(view: memoryview) -> None:
    """Get a buffer's pages in one call, as faulting them in singly is half the cost of a read.

    Huge pages are faster still at times, but in a virtual machine often several times slower.
    """
    if len(view) < _WORTHWHILE or (madvise := _madvise()) is None:
        return
    import ctypes

    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    skip = -address % mmap.PAGESIZE
    length = (len(view) - skip) // mmap.PAGESIZE * mmap.PAGESIZE
    madvise(address + skip, length, _POPULATE_WRITE)  # Only advice, so a refusal does not matter.


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    try:
        import ctypes

        function = ctypes.CDLL(None).madvise
    except (ImportError, OSError, AttributeError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
