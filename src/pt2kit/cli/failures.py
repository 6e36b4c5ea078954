"""Errors and warnings as a line or two on standard error."""

from __future__ import annotations

import os
import re
from typing import Final

import click

from pt2kit.cli.terminal import Styled, say
from pt2kit.errors import Pt2Error, quote

FINDINGS: Final = 1
ERROR: Final = 2

#: The library's remedies name its parameters. Here they are options.
_OPTIONS: Final = (
    (r"\btrust=\{(.*?)\}", r"--trust \1"),
    (r"\blimits=pt2kit\.Limits\((\w+)=\.\.\.\)", r"--limit \1=N"),
    (r'\btarget=["\']([^"\']*)["\']', r"--target \1"),
    (r"^target must", "--target must"),
    (r"\bPass model= with", "Pass --model with"),
    (r'\bruntime=["\'](\w+)["\']', r"--runtime \1"),
    (r"Load it with pt2kit\.aoti_load_package", "Run it with pt2kit run --runtime aoti"),
)


def in_command_terms(message: str) -> str:
    for pattern, option in _OPTIONS:
        message = re.sub(pattern, option, message)
    return message


def report_warning(message: str) -> None:
    say(Styled("warning: ", "yellow"), in_command_terms(" ".join(message.split())), err=True)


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
        return " ".join(error.format_message().split())
    if isinstance(error, Pt2Error | ValueError | ImportError):
        return in_command_terms(" ".join(str(error).split("\n")))
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    first = quote(str(error).partition("\n")[0], 400)
    return f"{type(error).__name__}: {first}. Set PT2KIT_DEBUG=1 to see where."
