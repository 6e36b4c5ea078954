"""Zip files and folders as named byte ranges, and an aligned atomic writer. Nothing of PT2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pt2kit.container.files import File
from pt2kit.container.members import Container, Member
from pt2kit.container.opening import open_container, whole_file
from pt2kit.container.payloads import Buffer, Payload, Window, read_all, same_bytes

__all__ = ["Buffer", "Container", "Entry", "File", "Member", "Payload", "Window", "Zip"]
__all__ += ["atomic_output", "open_container", "read_all", "same_bytes", "whole_file", "write_zip"]


def _import_writer(name: str) -> Any:
    """Import one of the names for writing, which a load never needs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "output" if name == "atomic_output" else "zip_writer"
    return getattr(import_module(f"{__name__}.{home}"), name)


if TYPE_CHECKING:
    from pt2kit.container.output import atomic_output
    from pt2kit.container.zip_writer import Entry, Zip, write_zip
else:
    __getattr__ = _import_writer
