"""What already lies under an output's name, and whether the output may take its place."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from pt2kit.container.drafts import is_replaceable
from pt2kit.container.files import File, is_url, path_of
from pt2kit.container.opening import format_of, whole_file
from pt2kit.container.sources import Source
from pt2kit.container.system import system_path
from pt2kit.errors import FileAccessError, MissingFileError, Pt2Error

#: A server that only takes uploads answers so, and a store that hides which objects it lacks.
_NOT_TOLD: Final = (errno.EACCES, errno.EPERM, errno.EOPNOTSUPP)


@contextmanager
def old_file(f: File) -> Iterator[Source | None]:
    """Open the file that writing to `f` would replace. None if no data would be lost."""
    path = path_of(f, "write")
    with ExitStack() as stack:
        file = None
        if path is not None and _may_hold_data(path):
            with suppress(MissingFileError):
                file = stack.enter_context(whole_file(path, one_version=False))
        yield file if file is not None and file.size else None


def _may_hold_data(path: str) -> bool:
    if is_url(path):
        return "?" not in path and not path.endswith("/")  # A signed URL is for its upload alone.
    return is_replaceable(path) and os.path.isfile(system_path(path))


def is_not_told(error: FileAccessError, f: File) -> bool:
    """Whether `error` only means that the server of `f` will not say what it has."""
    return is_url(path_of(f, "write") or "") and error.errno in _NOT_TOLD


def refuse_replacing(f: File, is_own: Callable[[Source], bool], own: str) -> bool:
    """Raise unless `f` is free, or is a file that `is_own` accepts. Return whether it is that.

    `own` describes such a file, as in ``"a PT2 archive"``.
    """
    try:
        with old_file(f) as file:
            if file is None:
                return False
            found = format_of(file)  # First, since `is_own` may close it.
            if is_own(file):
                return True
            raise Pt2Error(
                f"{file.label}: the output would replace {found}, which is not {own}.",
                "Move or remove that file, or choose another name.",
            )
    except FileAccessError as error:
        if is_not_told(error, f):
            return False
        raise
