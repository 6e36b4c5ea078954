"""What the subcommands that run a model have in common."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options
from pt2kit.cli.failures import spell
from pt2kit.errors import NotRegisteredError, Pt2Error
from pt2kit.limits import Limits
from pt2kit.runtime.registry import RUNTIMES

if TYPE_CHECKING:
    from pt2kit.container import File

#: A name may hold any key of a dict, as in ``batch['a=b']``.
_NAMED = re.compile(r"((?:[\w.]|\[[^\]]*\])+)=(.+)", re.DOTALL)
RUNTIME = click.Choice(list(RUNTIMES))
_WITH_BUILDS = " and ".join(name for name, choice in RUNTIMES.items() if choice.runs_builds)

inputs = click.option(
    "-i",
    "--input",
    "inputs",
    metavar="[NAME=]VALUE",
    type=options.PATH,
    multiple=True,
    help="A .npy file, a number, or a .safetensors or .npz file of named inputs. May be repeated.",
)
runtime = click.option(
    "--runtime",
    type=RUNTIME,
    default="python",
    help=f"As in `pt2kit.load_module`. {_WITH_BUILDS} may run native code from the archive.",
)
device = click.option("--device", metavar="DEVICE", help="Where to run, such as cpu or cuda:0.")
ignore_machine = click.option(
    "--ignore-machine",
    is_flag=True,
    help="Run a build that seems to be for another CPU, GPU or torch. It may crash.",
)
imports = click.option(
    "--import",
    "imports",
    metavar="MODULE",
    multiple=True,
    help="A module, .py file or shared library that registers operators. May be repeated.",
)


@contextmanager
def torch_with(modules: tuple[str, ...]) -> Iterator[None]:
    """Require torch and import `modules` for a block, whose remedies then name flags."""
    if importlib.util.find_spec("torch") is None:
        name = click.get_current_context().info_name
        raise click.ClickException(
            f'{name} needs torch. Install it with: pip install "pt2kit[torch]"'
        )
    for module in modules:
        _import(module)
    try:
        yield
    except NotRegisteredError as error:
        remedy = f"{spell(error.remedy)} Here, pass --import MODULE."
        raise NotRegisteredError(error.problem, remedy) from error
    except Pt2Error as error:
        if "runtime" not in error.remedy.options:
            raise
        # Other subcommands have to send the user to ``run``.
        remedy = spell(error.remedy).replace("pt2kit run --runtime", "--runtime")
        raise type(error)(error.problem, remedy) from error


def read_inputs(
    arguments: tuple[str, ...], output: File | None, limits: Limits
) -> list[tuple[str | None, Any]]:
    from pt2kit.cli import tensor_files
    from pt2kit.container.identity import refuse_overwriting

    given: list[tuple[str | None, Any]] = []
    for argument in arguments:
        named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
        label, value = named.groups() if named else (None, argument)
        f = options.source(value)
        if output is not None:
            refuse_overwriting(output, f, "the input")
        given += tensor_files.read_inputs(label, f, limits)
    return given


def _import(name: str) -> None:
    if name.endswith((".so", ".dylib", ".dll")):
        import torch

        torch.ops.load_library(name)
    elif name.endswith(".py"):
        if not os.path.isfile(name):
            raise click.BadParameter(f"{name!r} is no file.", param_hint="--import")
        sys.path.insert(0, os.path.dirname(os.path.abspath(name)))
        importlib.import_module(os.path.basename(name).removesuffix(".py"))
    else:
        sys.path.append(os.getcwd())
        importlib.import_module(name)
