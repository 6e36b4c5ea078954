"""``pt2kit graph``, ``convert``, ``merge`` and ``extra``."""

from __future__ import annotations

import os
import re
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options, running
from pt2kit.cli.precision import precision_options, say_report
from pt2kit.cli.terminal import progress_bar, say, say_json, say_table
from pt2kit.limits import Limits

if TYPE_CHECKING:
    from pt2kit.container import File

_FORMATS: dict[str, Any] = {"html": "html", "htm": "html", "svg": "svg", "dot": "dot", "gv": "dot"}
_cpp = click.option(
    "--cpp/--no-cpp",
    default=None,
    help="Add or leave out the plan that C and C++ run. By default a plan is kept.",
)
_digest = click.option(
    "--digest/--no-digest",
    default=None,
    help="Add or leave out the SHA-256 by which caches reuse members. By default one is kept.",
)
_share_state = click.option(
    "--share-state/--no-share-state",
    default=None,
    help="Record whether state that looks shared is, where the archive does not say.",
)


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
def graph(file: str, output: str, format: Any, **settings: Any) -> None:
    """Draw the graph, with its nodes grouped by module.

    The .html page has folding and search, and works offline. No format needs Graphviz.
    """
    from pt2kit.container import atomic_output
    from pt2kit.container.identity import refuse_overwriting
    from pt2kit.tools.draw.render import draw, refuse_replacing_with_picture

    ending = "dot" if output == options.STANDARD else output.rpartition(".")[2].lower()
    if (format := format or _FORMATS.get(ending)) is None:
        raise click.UsageError(
            f"{output!r} must end in .html, .svg or .dot, or come with --format."
        )
    src = options.source(file)
    dst = options.destination(output, is_text=True)
    refuse_overwriting(dst, src)
    refuse_replacing_with_picture(dst)
    picture = draw(src, format, **settings)
    with atomic_output(dst) as out:
        out.write(picture.encode())


def _to_devices(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
    if given and all("=" in item for item in given):
        return dict(item.split("=", 1) for item in given)
    if given[1:]:
        raise click.BadParameter("Give one device, or several as OLD=NEW.")
    return given[0] if given else None


def _to_dimensions(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    found: dict[str, list[int]] = {}
    for name, _, dims in (item.partition("=") for item in given):
        if not re.fullmatch(r"(-?\d+(,-?\d+)*)?", dims):
            raise click.BadParameter("Give an input and its dimensions, as in x=0,1.")
        found.setdefault(name, []).extend(map(int, filter(None, dims.split(","))))
    return found or None


@click.command()
@click.argument("src", type=options.PATH)
@click.argument("dst", type=options.PATH)
@click.option(
    "--inputs",
    "calls",
    metavar="[METHOD:][NAME=]FILE,...",
    multiple=True,
    help="The arguments of one call of SRC, a TorchScript file, which is then loaded and run. "
    "May be repeated. Sizes that differ between the calls are dynamic.",
)
@click.option(
    "--dynamic",
    metavar="NAME[=DIM,...]",
    multiple=True,
    callback=_to_dimensions,
    help="More dimensions of an input that are dynamic, or an integer that is. May be repeated.",
)
@precision_options
@running.imports
@options.target
@click.option(
    "-m",
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="Keep only this program, with its compiled build. May be repeated.",
)
@click.option(
    "--device",
    metavar="[OLD=]NEW",
    multiple=True,
    callback=_to_devices,
    help="Move the programs to this device. With OLD= it may be repeated.",
)
@click.option("--drop-unused", is_flag=True, help="Leave out the weights that are never read.")
@click.option("--drop-builds", is_flag=True, help="Leave out the compiled builds.")
@_cpp
@_digest
@_share_state
@options.strip
@options.trust
@options.limits
def convert(
    src: str,
    dst: str,
    calls: tuple[str, ...],
    imports: tuple[str, ...],
    models: tuple[str, ...],
    **settings: Any,
) -> None:
    """Write an archive again for another precision, release or device, or one of TorchScript.

    For TorchScript, a call is written as x.npy,16000 or x=x.npy,sr=16000, or is one .npz or
    .safetensors file. Strings and containers can be given only to `pt2kit.convert`, which has the
    details.
    """
    from pt2kit import conversion

    with ExitStack() as stack:
        source = options.source(src)
        destination = options.destination(dst)
        if calls or imports:
            stack.enter_context(running.torch_with(imports))
        if calls:
            settings["inputs"] = [_call(one, destination, settings["limits"]) for one in calls]
        progress = stack.enter_context(progress_bar("Converting"))
        report = conversion.convert(
            source, destination, models=models or None, progress=progress, **settings
        )
    say_report(report, err=dst == options.STANDARD)


def _call(text: str, output: File, limits: Limits) -> Any:
    from pt2kit.replay.examples import Example

    # One letter is a drive, and two slashes make a URL.
    named = not os.path.exists(text) and re.fullmatch(r"(\w\w+):(?!//)(.*)", text)
    method, listed = named.groups() if named else (None, text)
    values = [listed] if os.path.exists(listed) else filter(None, listed.split(","))
    given = running.read_inputs(tuple(values), output, limits)
    # NumPy names the arrays that it was given by position.
    kwargs = {name: value for name, value in given if name and not re.fullmatch(r"arr_\d+", name)}
    args = tuple(value for name, value in given if name not in kwargs)
    return Example(args, kwargs, model=method)


@click.command()
@click.argument("files", metavar="[NAME=]FILE...", type=options.PATH, nargs=-1, required=True)
@options.output("The archive to write.", required=True)
@click.option(
    "--prefix-extras", is_flag=True, help="Put each archive's extra files in a folder, NAME/."
)
@_cpp
@_digest
@_share_state
@options.target
@options.strip
@options.trust
@options.limits
def merge(files: tuple[str, ...], output: str, **settings: Any) -> None:
    """Bundle archives into one, with equal weights stored once.

    A program that was saved without a name gets NAME, or else that of its file.
    """
    from pt2kit.tools.rewrite import archives as tool

    sources = list(map(_source, files))
    with progress_bar("Merging") as progress:
        tool.merge(sources, options.destination(output), progress=progress, **settings)


def _source(argument: str) -> File | tuple[str, File]:
    named = not os.path.exists(argument) and re.fullmatch(r"([^=/\\:]+)=(.+)", argument)
    return (named[1], options.source(named[2])) if named else options.source(argument)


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
    from pt2kit.tools.rewrite.extra import list_extras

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
    from pt2kit.container.identity import refuse_overwriting
    from pt2kit.container.opening import format_of
    from pt2kit.container.read_plan import read_ahead
    from pt2kit.container.replacing import refuse_replacing
    from pt2kit.tools.rewrite.extra import find_extra

    src = options.source(file)
    with Reader(src, limits=limits) as reader:
        member = find_extra(reader, name)
        if output in (None, options.STANDARD) and sys.stdout.isatty():
            text = member.read().decode(errors="backslashreplace").replace("\r\n", "\n")
            for line in text.removesuffix("\n").split("\n"):
                say(line.expandtabs())
            return
        dst = options.destination(output or options.STANDARD)
        refuse_overwriting(dst, src)
        member.check()  # What went down a pipe cannot be taken back.
        kind = format_of(member)
        refuse_replacing(dst, lambda old: format_of(old) == kind, f"{kind}, as {name!r} is")
        with atomic_output(dst) as out, read_ahead([member]):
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
    """Add or replace the extra file NAME with the file CONTENT. Nothing else changes.

    An extra file that loads as a JSON value must stay valid JSON.
    """
    from pt2kit.container import Buffer, Payload, whole_file
    from pt2kit.container.identity import refuse_same_file
    from pt2kit.tools.rewrite.extra import put_extra

    if (content is None) == (text is None):
        raise click.UsageError("Give either a CONTENT file or --text.")
    src = options.source(file)
    dst = options.destination(output or file)
    with ExitStack() as stack, progress_bar("Writing") as progress:
        payload: Payload = Buffer(os.fsencode(text or ""))
        if content is not None:
            refuse_same_file(dst, given := options.source(content), "the content")
            payload = stack.enter_context(whole_file(given))
        put_extra(src, dst, name, payload, {}, limits, progress)
