"""``pt2kit fetch`` and ``pt2kit cache``, and the option that names the cache."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import Styled, progress_bar, say, say_json, say_table
from pt2kit.limits import CACHE_VARIABLE, Limits
from pt2kit.tools.display import bytes_text, counted

if TYPE_CHECKING:
    from pt2kit.container.cache.folder import Cache


def _set_cache_dir(context: click.Context, option: click.Parameter, given: str | None) -> None:
    """Set the variable until the command ends, so that every file which it reads is cached."""
    if given is None:
        return
    if "://" in given:
        raise click.BadParameter("It must be a local folder, not a URL.")
    before = os.environ.get(CACHE_VARIABLE)
    os.environ[CACHE_VARIABLE] = given

    @context.find_root().call_on_close
    def restore() -> None:
        del os.environ[CACHE_VARIABLE]
        if before is not None:
            os.environ[CACHE_VARIABLE] = before


cache_dir = click.option(
    "--cache-dir",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False),
    expose_value=False,
    callback=_set_cache_dir,
    help=f"Keep what is fetched in this folder. By default ${CACHE_VARIABLE}, if that is set.",
)


def offer_cache_dir(command: click.Command) -> None:
    """Give ``--cache-dir`` to each subcommand that reads archives, and so takes limits."""
    if any(parameter.name == "limits" for parameter in command.params):
        cache_dir(command)
    for child in getattr(command, "commands", {}).values():
        offer_cache_dir(child)


def _chosen_cache() -> Cache:
    from pt2kit.container.cache.folder import Cache

    if not os.environ.get(CACHE_VARIABLE):
        raise click.UsageError(f"Name the cache with --cache-dir, or set {CACHE_VARIABLE}.")
    return Cache(os.environ[CACHE_VARIABLE])


@click.command()
@click.argument("url", type=options.PATH)
@options.pin
@options.limits
def fetch(url: str, limits: Limits, **settings: Any) -> None:
    """Bring an archive into the cache, and print its path there.

    The path does not keep the file there: a later download may remove it to make room.
    """
    from pt2kit.archive.reader import Reader
    from pt2kit.container.cache.folder import CachedFile
    from pt2kit.container.files import is_url
    from pt2kit.container.pinning import pin_of
    from pt2kit.container.urls import Stores

    _chosen_cache()
    if not is_url(url) or url.lower().startswith("file:"):
        raise click.UsageError("Only a URL can be fetched. A local file needs no cache.")
    settings = options.with_signature(settings)
    with progress_bar("Fetching") as progress:
        stores = Stores(url, storage_options=None, progress=progress)
        reader = Reader(stores.bind(url), limits, pin=pin_of(**settings, progress=progress))
    with reader:
        if not isinstance(reader.container.source, CachedFile):
            for member in reader.container.members.values():
                member.check()  # The cache takes no damaged archive, and this says where it is.
            raise click.ClickException(f"{reader.label}: the cache did not take it.")
        click.echo(reader.container.source.path)


@click.group(invoke_without_command=True)
@options.as_json
@cache_dir
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List or prune the cache of downloads."""
    if context.invoked_subcommand is None:
        context.invoke(list_, as_json=as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@cache.command("list")
@options.as_json
@cache_dir
def list_(as_json: bool) -> None:
    """List the cached files, the most recently used first."""
    entries = _chosen_cache().entries()
    if as_json:
        say_json(entries)
        return
    say_table(
        (
            (
                Styled("partial", "dim") if entry.sha256 is None else entry.sha256[:12],
                bytes_text(entry.bytes),
                time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
                entry.source,
            )
            for entry in entries
        ),
        right=[1],
    )
    say(f"{counted(len(entries), 'file')}, {bytes_text(sum(entry.bytes for entry in entries))}")


@cache.command()
@click.option("--max-size", metavar="SIZE", help="Such as 20GB. By default, the cache's limit.")
@click.option("-a", "--all", "everything", is_flag=True, help="Remove all that is not in use.")
@options.as_json
@cache_dir
def prune(max_size: str | None, everything: bool, as_json: bool) -> None:
    """Remove the least recently used files. Those in use stay."""
    from pt2kit.container.cache.folder import size_limit

    limit = size_limit() if max_size is None else options.byte_count(max_size)
    removed = _chosen_cache().prune(0 if everything else limit)
    if as_json:
        say_json(removed)
    else:
        freed = bytes_text(sum(entry.bytes for entry in removed))
        say(f"removed {counted(len(removed), 'file')}, {freed}")
