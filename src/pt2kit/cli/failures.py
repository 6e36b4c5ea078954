"""Errors and warnings as a line or two on standard error."""

from __future__ import annotations

import os
import shlex
from typing import Any, Final

import click

from pt2kit.cli.terminal import Styled, say
from pt2kit.errors import Pt2Error, Pt2Warning, Remedy, quote

FINDINGS: Final = 1
ERROR: Final = 2
#: How the command spells the parameters that are not simply its options.
_FLAGS: Final = {
    "limits": "--limit",
    "models": "--model",
    "map_location": "--device",
    "examples": "--input",
    "tolerances": "--tolerance",
    "runtime": "pt2kit run --runtime",
}


def _as_option(name: str, value: Any) -> str:
    flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    if name == "sources":
        return "NAME=FILE"
    if value is None or value is True:
        return flag
    if value is False:
        return f"--no-{flag.removeprefix('--')}"
    if name == "limits":
        return f"{flag} {min(value)}=N"
    if name == "rename":
        value = [f"{old}={new}" for old, new in value.items()]
    values = [str(value)] if type(value) in (str, float) else sorted(value)
    return " ".join(f"{flag} {shlex.quote(one)}" for one in values)


def spell(remedy: Remedy) -> str:
    return remedy.spelled(_as_option)


def text_of_error(error: object) -> str:
    """On one line, and naming the command's options."""
    if isinstance(error, Pt2Error | Pt2Warning):
        error = f"{error.problem} {spell(error.remedy)}"
    return " ".join(str(error).split("\n")).rstrip()


def report_warning(warning: object) -> None:
    say(Styled("warning: ", "yellow"), text_of_error(warning), err=True)


def report_error(error: Exception) -> None:
    if os.environ.get("PT2KIT_DEBUG"):
        import traceback

        traceback.print_exception(error)
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
        return
    say(Styled("error: ", "red"), _message(error), err=True)
    if isinstance(error, click.UsageError) and error.ctx is not None:
        say(f"See '{error.ctx.command_path} --help'.", err=True)


def _message(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        from pt2kit.container.files import without_secrets

        return without_secrets(" ".join(error.format_message().split()))
    if isinstance(error, Pt2Error | ValueError | ImportError):
        return text_of_error(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    first = quote(str(error).partition("\n")[0], 400)
    return f"{type(error).__name__}: {first}. Set PT2KIT_DEBUG=1 to see where."
