"""The exception tree. A message gives the place and the problem, and then the remedy."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _as_parameter(name: str, value: Any) -> str:
    if name == "limits":
        return f"limits=pt2kit.Limits({min(value)}=...)"
    if name.startswith("no_"):  # For a remedy that names both values of a switch.
        return f"{name.removeprefix('no_')}=False"
    if isinstance(value, dict | list):  # Whole, since it is there to be copied.
        return f"{name}={value!r}"
    if isinstance(value, set):
        return f"{name}={{{', '.join(map(repr, sorted(value)))}}}"
    shown = f'"{value}"' if isinstance(value, str) else "" if value is None else quote(value)
    return f"{name}={shown}"


class Remedy:
    """Says what to do about an error. As text, it names the library's parameters.

    `options` maps each of those to the value to pass, or to None if you must choose one. For
    ``limits`` the value is a dict of the limit and the first amount that went past it, and the file
    may need more. To make one, give a `template` with a numbered field for each of `values`, and a
    named one for each option.
    """

    def __init__(self, template: str = "", /, *values: object, **options: Any) -> None:
        self._template = template
        self._values = values
        self.options = options

    def spelled(self, spell: Callable[[str, Any], str]) -> str:
        """Return the text, with what `spell` makes of each option's name and value in its place."""
        options = {name: spell(name, value) for name, value in self.options.items()}
        return self._template.format(*self._values, **options)

    def __str__(self) -> str:
        return self.spelled(_as_parameter)

    def __repr__(self) -> str:
        return f"<Remedy {str(self)!r}>"


class _Explained(Exception):
    _usual_remedy = ""

    def __init__(self, problem: str = "", remedy: Remedy | str | None = None) -> None:
        remedy = self._usual_remedy if remedy is None else remedy
        self.problem = problem
        self.remedy = remedy if isinstance(remedy, Remedy) else Remedy("{}", remedy)
        Exception.__init__(self, f"{problem} {self.remedy}".rstrip())

    def __reduce__(self) -> tuple[Any, ...]:
        errno = {"errno": self.errno} if isinstance(self, OSError) else {}
        return type(self), (self.problem, self.remedy), vars(self) | errno


class Pt2Error(_Explained, RuntimeError):
    """Every error about an archive or a program derives from this ``RuntimeError``.

    Its message is its `problem`, which is a string, and then its `remedy`, which is a `Remedy`. A
    wrong argument is a plain ``TypeError`` or ``ValueError`` instead.
    """


class MissingFileError(Pt2Error, FileNotFoundError):
    """The path names no file."""


class FileAccessError(Pt2Error, OSError):
    """The operating system or a server failed a read or a write. `errno` is kept."""


class FilePermissionError(FileAccessError, PermissionError):
    """The operating system or a server refused a read or a write."""


class BadNameError(Pt2Error, ValueError):
    """A member of an archive, such as an extra file, cannot have this name."""

    _usual_remedy = "Choose another name."


class NotAnArchiveError(Pt2Error):
    """The file is something other than a PT2 archive, which the message names."""


class CorruptArchiveError(Pt2Error):
    """The archive is damaged or contradicts itself."""

    _usual_remedy = "Restore the file from a good copy, or save the program again."


class WrongFileError(Pt2Error):
    """The file is not the one that ``sha256`` or ``signature`` stands for."""

    _usual_remedy = "Download it again. If it was replaced on purpose, pass the new digest."


class CallError(Pt2Error):
    """A model raised an error or refused its inputs, while an example was recorded or compared."""


class MismatchError(Pt2Error):
    """An archive does not give the eager answers, or compiled code those of its program."""


class RankError(Pt2Error):
    """A program is for another rank, world size or group, or its ranks are of two versions."""


class UntrustedError(Pt2Error):
    """The archive asks for something that only ``trust`` allows."""


class LimitError(Pt2Error):
    """The archive is past one of the `Limits`."""


class NotRegisteredError(Pt2Error):
    """The archive names an operator or a class that this process does not have."""


class UnknownClassError(NotRegisteredError, UntrustedError):
    """The archive names a class that has not been imported. Importing or trusting it would do."""


class UnsupportedError(Pt2Error):
    """Something cannot be represented exactly by this pt2kit, this torch or the target."""


class ModeError(UnsupportedError, NotImplementedError):
    """``train()`` or ``eval()`` asked for a mode that a node of the graph contradicts."""


class InputError(Pt2Error, ValueError, AssertionError):
    """A program was called with inputs that it was not exported for.

    torch's own module raises one or another of these built-in types in the same cases.
    """


class Pt2Warning(_Explained, UserWarning):
    """The call worked, with a consequence. It has a `problem` and a `remedy`, as an error does."""


def warn(problem: str, remedy: Remedy | str = "") -> None:
    """Issue a `Pt2Warning` that points at the first caller outside this package."""
    level = 1
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("pt2kit."):
        level += 1
        frame = frame.f_back
    warnings.warn(Pt2Warning(problem, remedy), stacklevel=level)


@contextmanager
def with_parameter_renamed(old: str, new: str) -> Iterator[None]:
    """Make the remedies in a block name the caller's parameter `new` in place of `old`."""
    try:
        yield
    except Pt2Error as error:
        if old not in (remedy := error.remedy).options:
            raise
        options = {new if name == old else name: value for name, value in remedy.options.items()}
        template = remedy._template.replace(f"{{{old}}}", f"{{{new}}}")
        raise type(error)(error.problem, Remedy(template, *remedy._values, **options)) from error


def quote(text: object, width: int = 120) -> str:
    """Archive text made fit for a message: escaped, and cut if it is long."""
    shown = repr(text)
    return shown if len(shown) <= width else f"{shown[: width - 3]}..."
