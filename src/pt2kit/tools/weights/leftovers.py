"""What an earlier export left under the names of a new one, where a loader would find it."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from pt2kit.container import whole_file
from pt2kit.container.files import access_error, is_url, label_of
from pt2kit.container.folders import is_folder
from pt2kit.container.system import system_path
from pt2kit.errors import FileAccessError, MissingFileError, Pt2Error, warn
from pt2kit.limits import Limits
from pt2kit.tools.weights.safetensors import (
    INDEX_SUFFIX,
    MARK,
    SUFFIX,
    Checkpoint,
    beside,
    read_metadata,
)


def find_leftovers(new: Checkpoint, limits: Limits) -> list[str]:
    """The files to remove once `new` is written, the one that loaders prefer first.

    A file that pt2kit did not export stays. If a loader could take it for `new`, that is an error.
    """
    if new.path is None or (is_url(new.path) and "?" in new.path):  # It is signed for one file.
        return []
    stem = new.path.removesuffix(SUFFIX)
    index = stem + SUFFIX + INDEX_SUFFIX
    rivals = list(dict.fromkeys([stem + SUFFIX, new.path])) if new.index_path else [index]
    names = _names_beside(new.path)
    shard = re.compile(rf"{re.escape(os.path.basename(stem))}-\d{{5,}}-of-\d{{5,}}\{SUFFIX}")
    own = {os.path.basename(str(file)) for file in new.files}
    shards = [beside(stem, n) for n in sorted(names or ()) if shard.fullmatch(n) and n not in own]
    found = []
    for path in (*rivals, *shards):
        metadata = _metadata(path, limits, is_index=path == index)
        if metadata is None:
            continue
        is_export = MARK.items() <= metadata.items()
        if is_export and names is not None:
            found.append(path)
        elif path in rivals:
            why = "it cannot be removed from here" if is_export else "it is not marked as pt2kit's"
            raise Pt2Error(
                f"{label_of(path)}: a loader could take it for the new weights, and {why}.",
                "Move or remove it, or choose another destination.",
            )
        else:
            warn(f"{label_of(path)}: it is no shard of the new weights, and is left as it is.")
    return found


def remove_leftover(path: str) -> None:
    if is_url(path):
        from pt2kit.container.remote import remove

        remove(path)
        return
    try:
        with suppress(FileNotFoundError):
            os.unlink(system_path(path))
    except OSError as error:
        remedy = "Remove it yourself: it has the weights of an earlier export."
        raise access_error(path, "remove it", error, remedy) from error


def _names_beside(path: str) -> list[str] | None:
    """None where files cannot be listed."""
    try:
        if is_url(path):
            from pt2kit.container.remote import names_in

            return names_in(beside(path, ""))
        return os.listdir(system_path(os.path.dirname(path) or os.curdir))
    except FileNotFoundError:
        return []
    except OSError:  # The right to write need not come with the right to list.
        return None


def _metadata(path: str, limits: Limits, is_index: bool) -> dict[str, object] | None:
    """None if nothing is there for a loader to find, and empty for a file of another kind."""
    if is_folder(path):
        return None
    try:
        with whole_file(path) as file:
            if not file.size:
                return None
            metadata = read_metadata(file, limits, is_index)
    except MissingFileError:
        return None
    except FileAccessError as error:
        warn(f"{error.problem} If it is there, it may hide the new weights.")
        return None
    except Pt2Error:
        return {}
    return metadata if isinstance(metadata, dict) else {}
