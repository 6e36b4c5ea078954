"""``pt2kit extra list``, ``get`` and ``set``."""

from __future__ import annotations

import os
import sys
from contextlib import nullcontext

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import progress_bar, say, say_json, say_table
from pt2kit.limits import Limits


@click.group()
def extra() -> None:
    """List, read and set extra files."""


@extra.command("list")
@click.argument("file", type=options.PATH)
@options.as_json
@options.limits
def list_(file: str, as_json: bool, limits: Limits) -> None:
    """List the extra files, with their types and their sizes in bytes."""
    from pt2kit.archive.reader import Reader
    from pt2kit.tools.extra import list_extras

    with Reader(options.source(file), limits=limits) as reader:
        found = list_extras(reader)
    if as_json:
        say_json(found)
    else:
        say_table(((item.name, item.type, f"{item.bytes:,}") for item in found), right=[2])


@extra.command()
@click.argument("file", type=options.PATH)
@click.argument("name")
@options.output("Where to write it. By default, standard output.")
@options.limits
def get(file: str, name: str, output: str | None, limits: Limits) -> None:
    """Print an extra file. A terminal gets control characters as escapes, a pipe exact bytes."""
    from pt2kit.archive.reader import Reader
    from pt2kit.container import atomic_output
    from pt2kit.tools.extra import find_extra

    with Reader(options.source(file), limits=limits) as reader:
        member = find_extra(reader, name)
        if output in (None, options.STANDARD) and sys.stdout.isatty():
            text = member.read().decode(errors="backslashreplace").replace("\r\n", "\n")
            for line in text.removesuffix("\n").split("\n"):
                say(line.expandtabs())
            return
        member.check()  # What went down a pipe cannot be taken back.
        with atomic_output(options.destination(output or options.STANDARD)) as out:
            out.writelines(member.chunks())


@extra.command("set")
@click.argument("file", type=options.PATH)
@click.argument("name")
@click.argument("content", type=options.PATH, required=False)
@click.option("--text", metavar="TEXT", help="The content itself, in place of a file.")
@options.in_place
@options.limits
def set_(
    file: str, name: str, content: str | None, text: str | None, output: str | None, limits: Limits
) -> None:
    """Add or replace the extra file NAME with the file CONTENT. Nothing else changes."""
    from pt2kit.container import Buffer
    from pt2kit.tools.extra import set_extra
    from pt2kit.tools.files import whole_file

    if (content is None) == (text is None):
        raise click.UsageError("Give either a CONTENT file or --text.")
    given = Buffer(os.fsencode(text or ""))
    opened = nullcontext(given) if content is None else whole_file(options.source(content))
    with opened as payload, progress_bar("Writing") as progress:
        files = options.source(file), options.destination(output or file)
        set_extra(*files, name, payload, limits=limits, progress=progress)
