"""Noticing that a local file has changed since it was opened."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Final

from pt2kit.errors import FileAccessError, Pt2Error

#: File systems take their times from a clock that ticks this often, in seconds.
_TICK: Final = 0.01


def changed_meanwhile(label: str) -> Pt2Error:
    return FileAccessError(
        f"{label}: it changed while it was being read.",
        "Wait for whatever is writing it, then try again.",
    )


def was_written(old: os.stat_result, new: os.stat_result, path: str | None) -> bool:
    """Whether the content may differ. A file that was only moved, linked or removed is the same."""
    if (old.st_ino, old.st_size, old.st_mtime_ns) != (new.st_ino, new.st_size, new.st_mtime_ns):
        return True
    if old.st_ctime_ns == new.st_ctime_ns or path is None:
        return False
    # A copy may have put the old time back. Then nothing else explains the change of status.
    fields = ("st_nlink", "st_mode", "st_uid", "st_gid")
    if any(getattr(old, field) != getattr(new, field) for field in fields):
        return False
    with suppress(OSError):
        return os.path.samestat(os.stat(path), new)
    return False


def was_replaced(path: str, old: os.stat_result) -> bool:
    """Whether `path` now names another file."""
    with suppress(OSError):
        return not os.path.samestat(os.stat(path), old)
    return False


def wait_for_next_tick(status: os.stat_result) -> None:
    """Let a file that was just written age, so that another write would change its time."""
    age = time.time() - status.st_mtime
    if 0 <= age < _TICK:
        time.sleep(_TICK - age)
