"""A lock that survives a fork."""

from __future__ import annotations

import os
import threading


class ForkSafeLock:
    """Re-entrant, and free in a child that was forked while another thread held it.

    Write ``with lock():``. The real lock's methods are in C, where Ctrl-C cannot cut them short.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(
            process, threading.RLock()
        )
