"""Advice to the kernel about memory that is about to be filled."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from functools import cache

_HUGE_PAGE = 2 << 20


def prefer_huge_pages(view: memoryview) -> None:
    """Ask for huge pages under a buffer, as page faults are most of the cost of filling it."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None or len(view) < _HUGE_PAGE or (madvise := _madvise()) is None:
        return
    import ctypes

    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    skip = -address % _HUGE_PAGE
    length = (len(view) - skip) // _HUGE_PAGE * _HUGE_PAGE
    if length:
        madvise(address + skip, length, advice)  # Only advice, so a refusal does not matter.


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    try:
        import ctypes

        function = ctypes.CDLL(None).madvise
    except (ImportError, OSError, AttributeError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
