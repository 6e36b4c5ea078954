"""``pt2kit export``."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Any

import click

from pt2kit.cli import options, running
from pt2kit.cli.precision import precision_options, say_report
from pt2kit.cli.terminal import Styled, say
from pt2kit.tasks.card import TASKS

_STEPS = ("Loading and running the model", "Exporting", "Replaying its answers, and writing")


@click.command()
@click.argument("source")
@options.output("The archive to write.", required=True)
@click.option("--task", type=click.Choice(TASKS), help="What it does, if its files do not say.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit on the Hub.")
@click.option(
    "--context",
    type=click.IntRange(8),
    metavar="N",
    help="How many tokens a language model's cache holds. By default up to 1,024.",
)
@click.option("--trust-remote-code", is_flag=True, help="Run Python code that comes with it.")
@precision_options
def export(source: str, output: str, **settings: Any) -> None:
    """Export a model to an archive that is shown to give the model's answers.

    SOURCE is a name on the Hugging Face Hub, a folder of such a model, or a function that returns a
    module and a list of sample calls, as package.module:function or file.py:function.
    `pt2kit.export` has the details.
    """
    target = options.destination(output)
    imports: tuple[str, ...] = ()
    module, _, function = source.rpartition(":")
    if module and function.replace(".", "_").isidentifier() and not os.path.isdir(source):
        imports = (module,)
        source = f"{os.path.basename(module).removesuffix('.py')}:{function}"
    with contextlib.ExitStack() as stack:
        if not os.environ.get("PT2KIT_DEBUG"):  # torch logs pages about a failure.
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
        # What the model's code prints must not end up in an archive on standard output.
        diversion = stack.enter_context(contextlib.ExitStack())
        diversion.enter_context(contextlib.redirect_stdout(sys.stderr))

        def progress(done: int, total: int) -> None:
            if done == total - 1:
                diversion.close()
            if done < total:
                say(Styled(f"[{done + 1}/{total}] ", "dim"), _STEPS[done], err=True)

        with running.torch_with(imports):
            from pt2kit.api.export import export

            report = export(source, target, progress=progress, **settings)
    say_report(report, err=output == options.STANDARD)
