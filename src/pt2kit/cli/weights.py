"""``pt2kit weights export`` and ``replace``."""

from __future__ import annotations

from typing import Any

import click

from pt2kit.cli import options
from pt2kit.cli.failures import report_warning
from pt2kit.cli.terminal import progress_bar, say, say_json
from pt2kit.tools.display import counted

_prefix = click.option(
    "--prefix",
    metavar="TEXT",
    default="",
    help="What the archive's names have before the checkpoint's, such as 'model.'.",
)


def _to_rules(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
    if wrong := [rule for rule in given if "=" not in rule]:
        raise click.BadParameter(f"{wrong[0]!r} is not of the form OLD=NEW.")
    return dict(rule.split("=", 1) for rule in given)


@click.group()
def weights() -> None:
    """Move weights to and from safetensors."""


@weights.command()
@click.argument("file", type=options.PATH)
@options.output("A .safetensors file, or a folder for model.safetensors.", required=True)
@click.option(
    "--max-shard-size",
    "shard_bytes",
    type=options.byte_count,
    metavar="SIZE",
    help="Split into shards of at most this size, such as 2GB, with an index.",
)
@click.option("--constants", is_flag=True, help="Add constants and non-persistent buffers.")
@click.option("--untie", is_flag=True, help="Write a tied weight under each of its names.")
@click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Leave out these weights. May be repeated."
)
@_prefix
@options.model
@options.limits
def export(file: str, output: str, **settings: Any) -> None:
    """Write the parameters and buffers as safetensors. A tied weight is written once.

    `pt2kit.export_weights` says what it replaces and what it refuses.
    """
    from pt2kit.tools.weights.export import export_weights

    with progress_bar("Exporting") as progress:
        files = options.source(file), options.destination(output)
        export_weights(*files, progress=progress, **settings)


@weights.command()
@click.argument("file", type=options.PATH)
@click.argument("checkpoint", type=options.PATH)
@options.in_place
@click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    callback=_to_rules,
    help="Replace these dotted parts of the checkpoint's names. May be repeated.",
)
@click.option("--cast", is_flag=True, help="Convert the values to the dtypes of the weights.")
@click.option("--device", metavar="DEVICE", help="What takes the place of meta. By default, cpu.")
@click.option("--partial", is_flag=True, help="Keep the weights that the checkpoint lacks.")
@click.option("--ignore-unknown", is_flag=True, help="Skip tensors that the archive lacks.")
@click.option(
    "--drop-builds", is_flag=True, help="Remove compiled builds that cannot take new weights."
)
@_prefix
@options.model
@options.target
@options.trust
@options.as_json
@options.limits
def replace(file: str, checkpoint: str, output: str | None, as_json: bool, **settings: Any) -> None:
    """Put the values of a checkpoint into the programs and compiled builds.

    CHECKPOINT is a .safetensors file, the index of its shards, or their folder or repository.
    `pt2kit.replace_weights` has the rules.
    """
    from pt2kit.tools.weights.replace import replace_weights

    output = output or file
    if as_json and output == options.STANDARD:
        raise click.UsageError("--json and the archive cannot both go to standard output.")
    with progress_bar("Writing") as progress:
        files = options.source(file), options.source(checkpoint), options.destination(output)
        done = replace_weights(*files, progress=progress, **settings)
    for name in done.dropped_builds:
        report_warning(f"The compiled build {name!r} was removed. Compile it again.")
    if as_json:
        say_json(done)
    else:
        line = f"{counted(len(done.changed), 'weight')} changed, {len(done.unchanged)} unchanged"
        line += f" ({len(done.missing)} not in the checkpoint)" * bool(done.missing)
        line += f", {counted(len(done.ignored), 'tensor')} ignored" * bool(done.ignored)
        say(line, err=output == options.STANDARD)
