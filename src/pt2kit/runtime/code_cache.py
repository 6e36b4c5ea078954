"""The folder for native code that this process will load, which no other user can change."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final, TypeVar

from pt2kit.container.files import access_error
from pt2kit.errors import warn
from pt2kit.runtime.cache_entries import remove_leftovers

T = TypeVar("T")
_REMEDY: Final = "Set PT2KIT_CACHE to a folder of your own that has room."


def in_cache(kind: str, fill: Callable[[Path], T]) -> T:
    """What `fill` returns, given the folder for this kind of code."""
    try:
        return fill(_private_folder(kind))
    except OSError as error:
        if "PT2KIT_CACHE" in os.environ:
            warn(f"The cache cannot be used ({error}), so a temporary folder is.", _REMEDY)
    try:
        return fill(_temporary_folder(os.getpid()))
    except OSError as error:
        raise access_error("The cache", "hold the compiled code", error, _REMEDY) from error


def _private_folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    base = os.environ.get("PT2KIT_CACHE") or os.path.join(home, "pt2kit")
    if base.startswith("~"):
        raise PermissionError(f"{base} is in no home folder")
    root = Path(base, kind).absolute()
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(mode=0o700, exist_ok=True)
    root = root.resolve()
    if hasattr(os, "geteuid"):
        own = root.stat()
        outer = root.parent.stat()
        can_be_swapped = outer.st_mode & 0o002 and not outer.st_mode & 0o1000
        if own.st_uid != os.geteuid() or own.st_mode & 0o022 or can_be_swapped:
            raise PermissionError(f"other users can change {root}")
    remove_leftovers(root)
    return root


@functools.cache
def _temporary_folder(process: int) -> Path:
    root = Path(tempfile.mkdtemp(prefix="pt2kit-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # A forked child runs its parent's exit handlers too.
            shutil.rmtree(root, ignore_errors=True)

    return root
