"""Reading all of an archive as records and writing it again, for `convert` and other tools."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.archive.writer import Writer
from pt2kit.checks import Checked, check_model
from pt2kit.container import File, Payload
from pt2kit.errors import UnsupportedError, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, Trust
from pt2kit.schema.model import strip as strip_model
from pt2kit.versions.newer import schema_of
from pt2kit.versions.releases import NEWEST, OLDEST_TARGET, Release, find_release, writer_of


def convert(
    src: File,
    dst: File,
    *,
    target: str | None = None,
    models: Collection[str] | None = None,
    strip: bool = False,
    trust: bool | Collection[str] = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> None:
    """Write the archive `src` again as `dst`, which may be the same path. It needs no torch.

    Args:
        target: The torch release that must read `dst`. By default it is the one that wrote
            `src`, or 2.9 if that is older than 2.6.
        models: The names of the programs and compiled builds to keep. By default, all.
        strip: Leave out stack traces and the values of the sample inputs.
    """
    picked = [models] if isinstance(models, str) else models
    with Reader(src, limits=limits) as reader:
        contents = read_contents(reader, Trust(trust), picked)
        write_contents(contents, dst, target=target, strip=strip, progress=progress)


if TYPE_CHECKING:
    from pt2kit.archive.builds import Build

_OLDEST_WITH_RAW_WEIGHTS = "2.9"


class Contents(msgspec.Struct):
    """Tensor data stays in the source until it is written, so that must stay open."""

    programs: dict[str, Checked] = {}
    builds: dict[str, Build] = {}
    extra_files: dict[str, Any] = {}
    #: By member name: what pt2kit carries along without reading it.
    others: dict[str, Payload] = {}


def read_contents(reader: Reader, trust: Trust, models: Collection[str] | None = None) -> Contents:
    """`models` picks programs and builds by name."""
    contents = Contents(extra_files=reader.extra_files())
    if reader.builds:
        from pt2kit.archive.builds import read_builds

        found = read_builds(reader)
        contents.builds = {name: found[name] for name in found if models is None or name in models}
    for name in reader.model_names if models is None else models:
        if name in reader.model_names or name not in contents.builds:
            contents.programs[name] = check_model(
                reader.model(reader.choose(name)), reader.limits, trust
            )
    contents.others.update(
        (paths.EXECUTORCH + name, member)
        for name, member in reader.directory.under(paths.EXECUTORCH).items()
    )
    return contents


def default_release(contents: Contents) -> Release:
    """The release that wrote the programs, if pt2kit can write for it."""
    programs = [checked.model.program for checked in contents.programs.values()]
    writers = [writer_of(p.torch_version, schema_of(p)) for p in programs]
    release = max(writers, key=lambda release: release.number, default=NEWEST)
    needs_folders = len(programs) > 1 or contents.builds or contents.others
    if release.number < OLDEST_TARGET.number or (needs_folders and release.layout != "raw"):
        return find_release(_OLDEST_WITH_RAW_WEIGHTS)
    return release


def write_contents(
    contents: Contents,
    f: File,
    *,
    target: str | None = None,
    strip: bool = False,
    progress: Progress | None = None,
) -> None:
    """Programs and builds are written under their keys in `contents`."""
    if strip:
        for checked in contents.programs.values():
            strip_model(checked.model)
    release = default_release(contents) if target is None else find_release(target)
    try:
        writer = _planned(contents, Writer(release, is_explicit=target is not None))
    except UnsupportedError:
        if target is not None or release.layout == "raw":
            raise
        # An old release may have written what it cannot read back.
        newer = find_release(_OLDEST_WITH_RAW_WEIGHTS)
        writer = _planned(contents, Writer(newer, is_explicit=False))
        warn(f"The result is for torch {newer.name}, since {release.name} cannot read it.")
    writer.write(f, progress)


def _planned(contents: Contents, writer: Writer) -> Writer:
    writer.add_extra_files(contents.extra_files)
    for name, payload in contents.others.items():
        writer.add_file(name, payload)
    programs = {
        name: (msgspec.structs.replace(checked.model, name=name), checked.usage)
        for name, checked in contents.programs.items()
    }
    if contents.builds:
        from pt2kit.archive.builds import add_models

        add_models(writer, programs, contents.builds)
    else:
        for model, usage in programs.values():
            writer.add_model(model, usage)
    return writer
