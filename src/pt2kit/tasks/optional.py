"""The packages that only some tasks need."""

from __future__ import annotations

import importlib
from typing import Any


def optional_module(name: str, package: str) -> Any:
    """Import a module, or say which package to install for it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in (name, name.partition(".")[0]):
            raise
        message = f'This needs {error.name}. Install it with: pip install "{package}"'
        raise ModuleNotFoundError(message, name=error.name) from None
