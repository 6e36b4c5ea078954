"""What an earlier export left under the names of a new one, where a loader would find it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from pt2kit.container import atomic_output
from pt2kit.container.drafts import replaced_path
from pt2kit.container.files import access_error, is_url, label_of, path_of
from pt2kit.container.replacing import is_not_told, old_file, refuse_replacing
from pt2kit.container.system import system_path
from pt2kit.errors import FileAccessError, Pt2Error, warn
from pt2kit.limits import Limits
from pt2kit.tools.weights.safetensors import (
    INDEX_SUFFIX,
    MARK,
    SUFFIX,
    Checkpoint,
    beside,
    is_marked,
    with_ending,
)


class Leftovers(NamedTuple):
    """The files of an earlier export. In each list, those that a loader starts from come first."""

    #: Those under the names of new shards or of their index.
    replaced: list[str]
    others: list[str]
    #: False on a web server.
    can_remove: bool = True

    @property
    def must_go_first(self) -> bool:
        """Whether they go before any new file appears. If they can, they outlast an upload."""
        return bool(self.replaced) or not all(map(is_url, self.others))

    def remove(self) -> None:
        for path in self.replaced:
            if self.can_remove:
                _remove(path if is_url(path) else replaced_path(path))
            elif path.endswith(INDEX_SUFFIX):
                with atomic_output(path):
                    pass  # No loader takes an empty index.
        for path in self.others:
            _remove(path)


def find_leftovers(new: Checkpoint, limits: Limits) -> Leftovers:
    """Find the files that must not be mixed with those of `new`.

    A file that pt2kit did not export stays. It is an error if `new` would replace it, or if a
    loader could take it for `new`.
    """
    if new.path is None or (is_url(new.path) and "?" in new.path):  # It is signed for one file.
        return Leftovers(replaced=[], others=[])
    listed = _names_beside(new.path)

    def may_exist(path: str) -> bool:
        return listed is None or not is_url(path) or os.path.basename(path) in listed

    own = [path_of(file, "write") or "" for file in reversed(new.files)]
    replaced = [path for path in own if may_exist(path) and _is_replacing(path, limits)]
    stem = new.path.removesuffix(SUFFIX)
    if new.index_path is None:
        replaced = []  # One file takes the place of another in one step.
        rivals = [with_ending(new.path, SUFFIX + INDEX_SUFFIX)]
    else:
        rivals = list(dict.fromkeys([with_ending(new.path, SUFFIX), new.path]))
    shard = re.compile(rf"{re.escape(os.path.basename(stem))}-\d{{5,}}-of-\d{{5,}}\{SUFFIX}")
    unused = set(listed or ()) - set(map(os.path.basename, own))
    shards = [beside(new.path, name) for name in sorted(unused) if shard.fullmatch(name)]
    others = []
    for path in filter(may_exist, (*rivals, *shards)):
        # Loaders prefer a single file, so an index that cannot be seen hides none.
        is_export = _is_export(path, limits, is_optional=listed is None and not new.index_path)
        if is_export is None:
            continue
        if is_export and listed is not None:
            others.append(path)
        elif path in rivals:
            why = "it cannot be removed from here" if is_export else "it is not marked as pt2kit's"
            raise Pt2Error(
                f"{label_of(path)}: a loader could take it for the new weights, and {why}.",
                "Move or remove it, or choose another destination.",
            )
        else:
            warn(f"{label_of(path)}: it is no shard of the new weights, and is left as it is.")
    can_remove = listed is not None or not is_url(new.path)
    return Leftovers(replaced=replaced, others=others, can_remove=can_remove)


def _is_replacing(path: str, limits: Limits) -> bool:
    return refuse_replacing(
        path, lambda old: is_marked(old, MARK, limits), "marked as an export of pt2kit's"
    )


def _is_export(path: str, limits: Limits, *, is_optional: bool) -> bool | None:
    """Tell whether pt2kit exported `path`. Return None if a loader would find nothing there."""
    try:
        with old_file(path) as file:
            return None if file is None else is_marked(file, MARK, limits)
    except FileAccessError as error:
        if not is_not_told(error, path):
            raise
        if is_optional:
            return None
        raise Pt2Error(
            f"{error.problem} If it is there, a loader would take it for the new weights.",
            "Allow reading or listing there, or export a single file.",
        ) from None


def _remove(path: str) -> None:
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
    """List the files in the folder of `path`. Return None where they cannot be listed."""
    try:
        if is_url(path):
            from pt2kit.container.remote import names_in

            return names_in(beside(path, ""))
        return os.listdir(system_path(os.path.dirname(path) or os.curdir))
    except FileNotFoundError:
        return []
    except OSError:  # The right to write need not come with the right to list.
        return None
