"""Fast, safe and portable PT2 archives for PyTorch.

The names in ``__all__`` and the classes in `pt2kit.errors` are public. All else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pt2kit.errors import Pt2Error, Pt2Warning

if TYPE_CHECKING:
    from pt2kit.api.compiled import aoti_compile_and_package, aoti_load_package, package_aoti
    from pt2kit.api.exporting import export_for_training
    from pt2kit.api.fingerprinting import canonical_form, fingerprint
    from pt2kit.api.loading import PT2ArchiveContents, load, load_pt2
    from pt2kit.api.running import load_module
    from pt2kit.api.saving import package_pt2, save
    from pt2kit.bridge.adapter import NamedTupleAdapter
    from pt2kit.bridge.operators import register_extension
    from pt2kit.limits import Limits
    from pt2kit.tools.convert import convert
    from pt2kit.tools.diff import diff
    from pt2kit.tools.opening import Archive, open
    from pt2kit.tools.verify import verify

__version__ = "0.1.0"

__all__ = [
    "Archive",
    "Limits",
    "NamedTupleAdapter",
    "PT2ArchiveContents",
    "Pt2Error",
    "Pt2Warning",
    "aoti_compile_and_package",
    "aoti_load_package",
    "canonical_form",
    "convert",
    "diff",
    "export_for_training",
    "fingerprint",
    "load",
    "load_module",
    "load_pt2",
    "open",
    "package_aoti",
    "package_pt2",
    "register_extension",
    "save",
    "verify",
]

# Each is imported on first use, so that the torch-free ones never import torch.
_HOMES = {
    "Archive": "tools.opening",
    "Limits": "limits",
    "NamedTupleAdapter": "bridge.adapter",
    "PT2ArchiveContents": "api.loading",
    "aoti_compile_and_package": "api.compiled",
    "aoti_load_package": "api.compiled",
    "canonical_form": "api.fingerprinting",
    "convert": "tools.convert",
    "diff": "tools.diff",
    "export_for_training": "api.exporting",
    "fingerprint": "api.fingerprinting",
    "load": "api.loading",
    "load_module": "api.running",
    "load_pt2": "api.loading",
    "open": "tools.opening",
    "package_aoti": "api.compiled",
    "package_pt2": "api.saving",
    "register_extension": "bridge.operators",
    "save": "api.saving",
    "verify": "tools.verify",
}
_NEED_TORCH = (
    "api.exporting",
    "api.loading",
    "api.saving",
    "api.running",
    "api.compiled",
    "bridge.",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pt2kit' has no attribute {name!r}")
    if _HOMES[name].startswith(_NEED_TORCH):
        try:
            importlib.import_module("pt2kit.bridge.compat")  # It refuses an old torch.
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f'pt2kit.{name} needs torch. Install it with: pip install "pt2kit[torch]"'
            raise ModuleNotFoundError(message, name="torch") from None
    globals()[name] = getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
