"""``pt2kit inspect``."""

from __future__ import annotations

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import say_json
from pt2kit.limits import Limits


@click.command()
@click.argument("file", type=options.PATH)
@options.model
@click.option("--operators", "--ops", is_flag=True, help="List the operators, most used first.")
@click.option("--weights", is_flag=True, help="List the parameters, buffers and constants.")
@click.option("--members", is_flag=True, help="List the files in the archive.")
@click.option("--code", is_flag=True, help="Print the graph as readable code.")
@click.option("--canonical", is_flag=True, help="Print the text that the fingerprint hashes.")
@click.option("-a", "--all", "in_full", is_flag=True, help="Cut no list short in the summary.")
@options.as_json
@options.limits
def inspect(
    file: str, model: str | None, in_full: bool, as_json: bool, limits: Limits, **listings: bool
) -> None:
    """Say what an archive holds and needs. No weights are read."""
    from pt2kit.archive.reader import Reader
    from pt2kit.cli import screens
    from pt2kit.tools.opening import members_of
    from pt2kit.tools.overview import describe

    wanted = [name for name, is_wanted in listings.items() if is_wanted]
    with Reader(options.source(file), limits=limits) as reader:
        if wanted == ["members"] and not as_json:
            screens.say_members(members_of(reader))  # Even if a program cannot be read.
            return
        found = describe(reader, model, code=listings["code"], canonical=listings["canonical"])
    if as_json:
        say_json(found)
    elif wanted:
        screens.say_listings(found, wanted)
    else:
        screens.say_summary(found, in_full)
