"""``pt2kit run``, the one subcommand that needs torch."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options
from pt2kit.cli.failures import spell
from pt2kit.cli.terminal import Styled, progress_bar, say, say_json
from pt2kit.errors import NotRegisteredError
from pt2kit.limits import Limits

if TYPE_CHECKING:
    from pt2kit.container import File

#: A name may hold any key of a dict, as in ``batch['a=b']``.
_NAMED = re.compile(r"((?:[\w.]|\[[^\]]*\])+)=(.+)", re.DOTALL)


@click.command()
@click.argument("file", type=options.PATH)
@click.option(
    "-i",
    "--input",
    "inputs",
    metavar="[NAME=]VALUE",
    type=options.PATH,
    multiple=True,
    help="A .npy file, a number, or a .safetensors file whose keys name inputs. May be repeated.",
)
@options.output("Save the outputs as .safetensors, .npz or, if there is just one, .npy.")
@click.option(
    "--runtime",
    type=click.Choice(["python", "aoti", "native", "auto"]),
    default="python",
    help="As in pt2kit.load_module. Any but python may run native code from the archive.",
)
@click.option("--device", metavar="DEVICE", help="Where to run, such as cpu or cuda:0.")
@click.option(
    "--ignore-machine",
    is_flag=True,
    help="Run a build that seems to be for another CPU, GPU or torch. It may crash.",
)
@click.option("--seed", type=int, metavar="N", help="Seed torch's random numbers.")
@click.option(
    "--import",
    "imports",
    metavar="MODULE",
    multiple=True,
    help="A module, .py file or shared library that registers operators. May be repeated.",
)
@options.model
@options.trust
@options.as_json
@options.limits
def run(
    file: str,
    inputs: tuple[str, ...],
    output: str | None,
    imports: tuple[str, ...],
    as_json: bool,
    limits: Limits,
    **settings: Any,
) -> None:
    """Run a program on its sample inputs or on yours, and print or save the outputs."""
    if as_json and output == options.STANDARD:
        raise click.UsageError("--json and the outputs cannot both go to standard output.")
    if output not in (None, options.STANDARD) and not output.endswith(
        (".safetensors", ".npz", ".npy")
    ):
        raise click.UsageError(f"{output!r} must end in .safetensors, .npz or .npy.")
    target = None if output is None else options.destination(output)
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException('run needs torch. Install it with: pip install "pt2kit[torch]"')
    from pt2kit.cli import one_call, tensor_files
    from pt2kit.container.identity import refuse_overwriting

    def source(path: str, what: str) -> File:
        f = options.source(path)
        if target is not None:
            refuse_overwriting(target, f, what)
        return f

    for name in imports:
        _import(name)
    given: list[tuple[str | None, Any]] = []
    for argument in inputs:
        named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
        label, value = named.groups() if named else (None, argument)
        given += tensor_files.read_inputs(label, source(value, "the input"), limits)
    with progress_bar("Loading") as progress:
        try:
            f = source(file, "the archive")
            outputs = one_call.run_once(f, given, limits=limits, progress=progress, **settings)
        except NotRegisteredError as error:
            remedy = f"{spell(error.remedy)} Here, pass --import MODULE."
            raise NotRegisteredError(error.problem, remedy) from error
    if target is not None:
        tensor_files.write_outputs(target, outputs)
    described = [
        one_call.describe(name, value, as_json and target is None)
        for name, value in outputs.items()
    ]
    if as_json:
        say_json({"outputs": described})
    elif output != options.STANDARD:
        for entry, value in zip(described, outputs.values(), strict=True):
            say(Styled(entry["name"], "bold"), "  ", Styled(entry["type"], "cyan"))
            for line in one_call.preview(value) if target is None else ():
                say(line)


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
