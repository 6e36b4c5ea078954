"""Fast, safe and portable PT2 archives for PyTorch.

The names in ``__all__`` and the classes in `pt2kit.errors` are public. All else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pt2kit.errors import Pt2Error, Pt2Warning

if TYPE_CHECKING:
    from pt2kit.api.aoti import aoti_compile_and_package, aoti_load_package, package_aoti
    from pt2kit.api.export_for_training import export_for_training
    from pt2kit.api.fingerprint import canonical_form, fingerprint
    from pt2kit.api.load import PT2ArchiveContents, load, load_module, load_pt2
    from pt2kit.api.save import package_pt2, save
    from pt2kit.limits import Limits
    from pt2kit.objects.operators import register_extension
    from pt2kit.objects.stand_ins import NamedTupleAdapter
    from pt2kit.tools.diff.archives import diff
    from pt2kit.tools.inspect.overview import Archive, open
    from pt2kit.tools.rewrite.convert import convert
    from pt2kit.tools.verify.findings import verify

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
    "Archive": "tools.inspect.overview",
    "Limits": "limits",
    "NamedTupleAdapter": "objects.stand_ins",
    "PT2ArchiveContents": "api.load",
    "aoti_compile_and_package": "api.aoti",
    "aoti_load_package": "api.aoti",
    "canonical_form": "api.fingerprint",
    "convert": "tools.rewrite.convert",
    "diff": "tools.diff.archives",
    "export_for_training": "api.export_for_training",
    "fingerprint": "api.fingerprint",
    "load": "api.load",
    "load_module": "api.load",
    "load_pt2": "api.load",
    "open": "tools.inspect.overview",
    "package_aoti": "api.aoti",
    "package_pt2": "api.save",
    "register_extension": "objects.operators",
    "save": "api.save",
    "verify": "tools.verify.findings",
}
_NEED_TORCH = ("api.export_for_training", "api.load", "api.save", "api.aoti", "objects.")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pt2kit' has no attribute {name!r}")
    if _HOMES[name].startswith(_NEED_TORCH):
        try:
            importlib.import_module("pt2kit.compat")  # It refuses an old torch.
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f'pt2kit.{name} needs torch. Install it with: pip install "pt2kit[torch]"'
            raise ModuleNotFoundError(message, name="torch") from None
    globals()[name] = getattr(importlib.import_module(f"pt2kit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
