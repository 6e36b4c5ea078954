"""The exception tree. A message gives the place, the problem and the remedy."""

from __future__ import annotations

import sys
import warnings


class Pt2Error(RuntimeError):
    """The base of every error about an archive or a program."""


class MissingFileError(Pt2Error, FileNotFoundError):
    """The path names no file."""


class NotAnArchiveError(Pt2Error):
    """The file is something other than a PT2 archive."""


class CorruptArchiveError(Pt2Error):
    """The archive is damaged or contradicts itself."""


class UntrustedError(Pt2Error):
    """The archive asks for something that only ``trust`` allows."""


class LimitError(Pt2Error):
    """The archive is past one of the `Limits`."""


class NotRegisteredError(Pt2Error):
    """The archive names an operator or a class that this process does not have."""


class UnsupportedError(Pt2Error):
    """Something cannot be represented exactly by this pt2kit, this torch or the target."""


class InputError(Pt2Error, ValueError, AssertionError):
    """A program was called with inputs that it was not exported for.

    torch's own module raises one or another of these built-in types in the same cases.
    """


class Pt2Warning(UserWarning):
    """The call worked, with a consequence that the caller should know about."""


def warn(message: str) -> None:
    """Issue a `Pt2Warning` that points at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("pt2kit."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, Pt2Warning, stacklevel=level)


def quote(text: object, width: int = 120) -> str:
    """Archive text made fit for a message: escaped, and cut if it is long."""
    shown = repr(text)
    return shown if len(shown) <= width else f"{shown[: width - 3]}..."


class FileAccessError(Pt2Error, OSError):
    """The operating system or a server failed a read or a write. `errno` is kept."""


class FilePermissionError(FileAccessError, PermissionError):
    """A `FileAccessError` that ``except PermissionError`` still catches."""


class BadNameError(Pt2Error, ValueError):
    """A member cannot have this name."""


class UnknownClassError(NotRegisteredError, UntrustedError):
    """Either importing the class first or trusting the file would do."""
