"""One archive for the programs of all ranks. Ranks and collectives are ``torch.distributed``'s.

The names in ``__all__`` are public.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["StorageReader", "load_module", "load_modules", "save"]

# A server that only loads should not wait for torch's checkpoint package.
_HOMES = dict(zip(__all__, ("storage_reader", "loading", "loading", "saving"), strict=True))


def _import_name(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


if TYPE_CHECKING:
    from pt2kit.distributed.loading import load_module, load_modules
    from pt2kit.distributed.saving import save
    from pt2kit.distributed.storage_reader import StorageReader
else:
    __getattr__ = _import_name
