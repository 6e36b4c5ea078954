"""``pt2kit graph``, ``convert`` and ``merge``."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import progress_bar

if TYPE_CHECKING:
    from pt2kit.tools.merge import Part

_FORMATS = {"html": "html", "htm": "html", "svg": "svg", "dot": "dot", "gv": "dot"}


@click.command()
@click.argument("file", type=options.PATH)
@options.output("A .html, .svg or .dot file.", required=True)
@click.option(
    "--format",
    type=click.Choice(["html", "svg", "dot"]),
    help="By default the ending of OUT says, and standard output gets dot.",
)
@click.option(
    "--depth", type=click.IntRange(0), metavar="N", help="Fold the modules below N levels."
)
@options.model
@options.limits
def graph(file: str, output: str, format: str | None, **settings: Any) -> None:
    """Draw the graph, with its nodes grouped by module.

    The .html page has folding and search, and works offline. No format needs Graphviz.
    """
    from pt2kit.container import atomic_output
    from pt2kit.tools.pictures.draw import draw

    ending = "dot" if output == options.STANDARD else output.rpartition(".")[2].lower()
    if (format := format or _FORMATS.get(ending)) is None:
        raise click.UsageError(
            f"{output!r} must end in .html, .svg or .dot, or come with --format."
        )
    picture = draw(options.source(file), format, **settings)
    with atomic_output(options.destination(output, is_text=True)) as out:
        out.write(picture.encode())


@click.command()
@click.argument("src", type=options.PATH)
@click.argument("dst", type=options.PATH)
@options.target
@click.option(
    "-m",
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="Keep only this program, with its compiled build. May be repeated.",
)
@options.strip
@options.trust
@options.limits
def convert(src: str, dst: str, models: tuple[str, ...], **settings: Any) -> None:
    """Write an archive again, for another torch release or with less in it."""
    from pt2kit.tools import convert as tool

    with progress_bar("Converting") as progress:
        files = options.source(src), options.destination(dst)
        tool.convert(*files, models=models or None, progress=progress, **settings)


@click.command()
@click.argument("files", metavar="[NAME=]FILE...", type=options.PATH, nargs=-1, required=True)
@options.output("The archive to write.", required=True)
@click.option(
    "--prefix-extras", is_flag=True, help="Put each archive's extra files in a folder, NAME/."
)
@options.target
@options.strip
@options.trust
@options.limits
def merge(files: tuple[str, ...], output: str, **settings: Any) -> None:
    """Bundle archives into one, with equal weights stored once.

    A program that was saved without a name gets NAME, or else that of its file.
    """
    from pt2kit.tools import merge as tool

    parts = list(map(_part, files))
    with progress_bar("Merging") as progress:
        tool.merge(parts, options.destination(output), progress=progress, **settings)


def _part(argument: str) -> Part:
    from pt2kit.tools.merge import Part

    named = re.fullmatch(r"([^=/\\:]+)=(.+)", argument)
    if named and not os.path.exists(argument):
        return Part(options.source(named[2]), named[1], renames=True)
    path = argument.partition("?")[0] if "://" in argument else os.path.abspath(argument)
    stem = "model" if argument == options.STANDARD else os.path.splitext(os.path.basename(path))[0]
    return Part(options.source(argument), stem)
