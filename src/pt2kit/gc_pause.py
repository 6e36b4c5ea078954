"""Pausing the cycle collector, which would otherwise scan all of torch while a graph is built."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_LOCK = threading.Lock()


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Only the call that paused it resumes it, so overlapping calls cannot keep it off."""
    with _LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            with _LOCK:
                gc.enable()
