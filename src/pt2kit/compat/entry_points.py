"""torch's calls that save and load, and how to put others in their place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

Call = Callable[..., Any]

#: The module that defines each. Some take seconds to import, so none is imported for this.
HOMES: Final = {
    "torch.export": ("save", "load"),
    "torch.export.pt2_archive._package": ("package_pt2", "load_pt2"),
    "torch._inductor": ("aoti_compile_and_package", "aoti_load_package"),
    "torch._inductor.package.package": ("package_aoti", "load_package"),
}
_AWAITED: Final[set[str]] = set()


def when_imported(home: str, action: Callable[[ModuleType], None]) -> None:
    """Now, if `home` is imported, and else as soon as it is. `action` is always the same."""
    from wrapt import register_post_import_hook

    # A hook waits for as long as the process lives, so one for each module must do.
    if home in sys.modules or home not in _AWAITED:
        _AWAITED.add(home)
        register_post_import_hook(action, home)


def as_torchs_contents(contents: Any, load_pt2: Call) -> Any:
    """In the class that torch's `load_pt2` returns."""
    return load_pt2.__globals__["PT2ArchiveContents"](**vars(contents))


def rebind(name: str, old: Call, new: Call) -> None:
    """In every module, so that it reaches those that have run ``from torch.export import load``."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            scope = object.__getattribute__(module, "__dict__")  # It leaves lazy modules lazy.
            if scope.get(name) is old:
                scope[name] = new
