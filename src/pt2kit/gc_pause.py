"""Pausing the cycle collector, which would otherwise scan all of torch while a graph is built.

The pause holds for the whole process, so it must cover only computing, and never a read.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_PAUSING_THREADS: set[int] = set()


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Only the call that paused it resumes it, so overlapping calls cannot keep it off."""
    if not gc.isenabled():
        yield
        return
    thread = threading.get_ident()
    try:
        _PAUSING_THREADS.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _PAUSING_THREADS.discard(thread)


def _resume_in_child() -> None:
    """The thread that would have resumed it is not in the child."""
    if _PAUSING_THREADS:
        _PAUSING_THREADS.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
