"""Copying memory of this process that another thread may free at any moment."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Final

from pt2kit.gc_pause import paused_gc

#: A thread whose innermost frame is in one of these is waiting, or is writing for us.
_HARMLESS: Final = (
    "threading",
    "queue",
    "selectors",
    "socket",
    "ssl",
    "concurrent.futures.",
    "pt2kit.container.",
)
_Range = ctypes.c_size_t * 2


def others_are_busy() -> bool:
    """Whether another thread may be inside a call that has let go of the GIL."""
    if threading.active_count() == 1:
        return False
    if sum(not thread.name.startswith("pt2kit") for thread in threading.enumerate()) == 1:
        return False
    with paused_gc():  # A collection inside this call can deadlock Python 3.11.
        frames = sys._current_frames()
    frames.pop(threading.get_ident(), None)
    for frame in frames.values():
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "run" or not module.startswith(_HARMLESS):
            return True
    return False


def copy_through_system(address: int, size: int) -> bytes:
    """A slower copy, which on Linux reads zeros where a plain one would crash."""
    read = _process_vm_readv()
    if read is None or not size:
        return ctypes.string_at(address, size)
    data = bytearray(size)
    target = _Range(ctypes.addressof(ctypes.c_char.from_buffer(data)), size)
    count = read(os.getpid(), target, 1, _Range(address, size), 1, 0)
    is_forbidden = count < 0 and ctypes.get_errno() != errno.EFAULT
    return ctypes.string_at(address, size) if is_forbidden else bytes(data)


@cache
def _process_vm_readv() -> Callable[..., int] | None:
    if sys.platform != "linux":
        return None
    function = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
    if function is not None:
        count = ctypes.c_ulong
        function.argtypes = (ctypes.c_int, _Range, count, _Range, count, count)
        function.restype = ctypes.c_ssize_t
    return function
