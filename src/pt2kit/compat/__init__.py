"""torch's private APIs, chosen by what the running torch has. No other package uses one.

Importing this package refuses a torch that is too old, and adds nothing to ``import torch``.
"""

from __future__ import annotations

import importlib
import threading
from typing import Any, Final

import torch

from pt2kit.errors import UnsupportedError
from pt2kit.versions.releases import nearest_release

RUNNING_RELEASE: Final = nearest_release(torch.__version__)
if RUNNING_RELEASE.layout != "raw":
    raise UnsupportedError(
        f"This part of pt2kit needs torch 2.9 or later, and this is torch {torch.__version__}. "
        "Upgrade torch. pt2kit.open, verify, diff and convert work with any torch or none."
    )

# torch's lazily imported packages have cycles, which two threads must not enter at once.
IMPORT_LOCK: Final = threading.RLock()


def import_module(name: str) -> Any:
    with IMPORT_LOCK:
        return importlib.import_module(name)
