"""Rewriting an archive for another torch release."""

from __future__ import annotations

from collections.abc import Collection

from pt2kit.archive.reader import Reader
from pt2kit.archive.writer import Progress
from pt2kit.container import File
from pt2kit.limits import DEFAULT_LIMITS, Limits, Trust
from pt2kit.tools.contents import read_contents, write_contents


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
