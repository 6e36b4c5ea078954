"""torch's private APIs, chosen by what the running torch has. No other package uses one.

Importing this package refuses a torch that is too old, and adds nothing to ``import torch``.
"""

from __future__ import annotations

import importlib
from typing import Any, Final

import torch

from pt2kit.errors import UnsupportedError
from pt2kit.locks import ForkSafeLock
from pt2kit.versions.releases import OLDEST_RAW, Release, nearest_release


def running_release() -> Release:
    return nearest_release(torch.__version__)


if running_release().is_older_than(OLDEST_RAW):
    raise UnsupportedError(
        f"This part of pt2kit needs torch 2.9 or later, and this is torch {torch.__version__}.",
        "Upgrade torch. pt2kit.open, verify, diff and convert work with any torch or none.",
    )

# torch's lazily imported packages have cycles, which two threads must not enter at once.
IMPORT_LOCK: Final = ForkSafeLock()


def import_module(name: str) -> Any:
    with IMPORT_LOCK():
        return importlib.import_module(name)
