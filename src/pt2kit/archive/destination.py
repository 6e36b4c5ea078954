"""Which files a tool may replace with an archive."""

from __future__ import annotations

from collections.abc import Iterable

from pt2kit.archive.directory import has_archive
from pt2kit.container import File, open_container
from pt2kit.container.identity import is_same_file
from pt2kit.container.opening import ARCHIVE, format_of
from pt2kit.container.replacing import refuse_replacing
from pt2kit.container.sources import Source
from pt2kit.errors import FileAccessError, Pt2Error


def refuse_replacing_other(dst: File, sources: Iterable[File] = ()) -> None:
    """Raise if `dst` is a file of another format. `sources` are known to be archives."""
    if not any(is_same_file(dst, source) for source in sources):
        refuse_replacing(dst, _is_archive, "a PT2 archive")


def _is_archive(file: Source) -> bool:
    """Tell whether `file` is an archive, even one that was cut short."""
    if format_of(file) == ARCHIVE:
        return True
    try:
        return has_archive(open_container(file))
    except FileAccessError:
        raise
    except Pt2Error:
        return False
