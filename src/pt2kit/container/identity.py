"""Whether two ``f`` arguments are one file, so that no output takes the place of an input."""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable
from typing import Any

from pt2kit.container.files import File, is_url, label_of, path_in
from pt2kit.container.folders import is_folder
from pt2kit.container.system import real_path, system_path


def is_same_file(a: File, b: File) -> bool:
    """Tell whether two arguments are one file, by any spelling. A pipe or terminal never is."""
    return a is b or ((identity := _identity(a)) is not None and identity == _identity(b))


def refuse_overwriting(output: File, source: File, what: str = "the archive") -> None:
    """Raise `ValueError` if `output` is the file `source`, or a file in that folder."""
    refuse_same_file(output, source, what)
    refuse_overwriting_member(output, source, what)


def refuse_same_file(output: File, source: File, what: str) -> None:
    if is_same_file(output, source):
        raise _refusal(output, f"{what} {label_of(source)}")


def refuse_overwriting_member(output: File, source: File, what: str = "the archive") -> None:
    folder = path_in(source)
    if folder is None or not is_folder(folder):
        return
    if (identity := _identity(output)) is None:
        return
    for parent, _, names in os.walk(system_path(folder, is_root=True)):
        if any(_identity(os.path.join(parent, name)) == identity for name in names):
            raise _refusal(output, f"a file of {what} {folder}")


def _refusal(output: File, victim: str) -> ValueError:
    return ValueError(
        f"{label_of(output)}: the output would replace {victim}. Choose another destination."
    )


def _identity(f: Any) -> Hashable:
    """Identify a file. Return None if it is absent, or has no data that a write could destroy."""
    path = path_in(f)
    if path is not None and is_url(path):
        from pt2kit.container.remote import location_of

        if not isinstance(location := location_of(path), str):
            return location
        path = location
    try:
        status = os.fstat(f.fileno()) if path is None else os.stat(system_path(path))
    except (OSError, ValueError, AttributeError):
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    if status.st_ino:
        return status.st_dev, status.st_ino
    return path and os.path.normcase(real_path(path))  # Some network drives number no files.
