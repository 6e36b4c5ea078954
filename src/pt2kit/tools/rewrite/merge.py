"""Bundling archives. The writer stores equal weights once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.container import File, atomic_output, same_bytes
from pt2kit.errors import Pt2Error, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, Trust
from pt2kit.tools.rewrite.convert import Contents, read_contents, write_contents

T = TypeVar("T")


class Part(NamedTuple):
    f: File
    name: str
    """For a program that has only the default name, and for extra files that need a folder."""
    renames: bool = False
    """Whether the user chose `name`, so that it also replaces a program's own."""


def merge(
    parts: Sequence[Part],
    dst: File,
    *,
    target: str | None = None,
    strip: bool = False,
    prefix_extras: bool = False,
    trust: bool | Collection[str] = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> None:
    merged = Contents()
    with atomic_output(dst) as out, ExitStack() as readers:
        for part in parts:
            reader = readers.enter_context(Reader(part.f, limits=limits))
            contents = read_contents(reader, Trust(trust))
            names = _new_names(part, [*contents.programs, *contents.builds])
            _add_models(merged.programs, contents.programs, names, reader.label)
            _add_models(merged.builds, contents.builds, names, reader.label)
            _add_files(merged, contents, f"{part.name}/" if prefix_extras else "", reader.label)
        write_contents(merged, out, target=target, strip=strip, progress=progress)


def _new_names(part: Part, names: list[str]) -> dict[str, str]:
    if len(set(names)) == 1 and (part.renames or names[0] == paths.DEFAULT_MODEL):
        return {names[0]: part.name}
    return {name: f"{part.name}.{name}" if part.renames else name for name in names}


def _add_models(
    merged: dict[str, T], models: dict[str, T], names: dict[str, str], label: str
) -> None:
    for name, model in models.items():
        if names[name] in merged:
            raise Pt2Error(
                f"{label}: an earlier archive also gives a model named {quote(names[name])}. "
                "Give each its own name, as in NAME=FILE."
            )
        merged[names[name]] = model


def _add_files(merged: Contents, contents: Contents, prefix: str, label: str) -> None:
    for name, value in contents.extra_files.items():
        # repr() tells 1 from True and 1.0.
        if repr(merged.extra_files.setdefault(prefix + name, value)) != repr(value):
            raise Pt2Error(
                f"{label}: its extra file {quote(name)} differs from that of an earlier archive. "
                "Pass --prefix-extras to keep each archive's in a folder of its own."
            )
    for name, payload in contents.others.items():
        first = merged.others.setdefault(name, payload)
        if first is not payload and not same_bytes(first, payload):
            raise Pt2Error(
                f"{label}: {quote(name)} differs from that of an earlier archive. "
                "Package one of them under another name."
            )
