"""The members that another tool has added to an archive, which every rewrite carries over."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final

from pt2kit.archive import paths
from pt2kit.archive.directory import Directory
from pt2kit.container import Member
from pt2kit.errors import Pt2Error, quote

_OURS: Final = (
    r"pt2kit/(?:manifest\.json|plan\.msgpack(?:\.fast|\.origins)?|examples\.json"
    r"|models/.+\.json|weights/weight_\d+|examples/.+|extra/.+)"
)
_IN_FLAT: Final = re.compile(
    rf"{_OURS}|version|extra_files/.+"
    r"|serialized_(?:exported_program|state_dict|constants|example_inputs)\.(?:json|pt)",
    re.DOTALL,
)
_IN_FOLDERS: Final = re.compile(
    rf"{_OURS}|archive_format|archive_version|byteorder|extra/.+|models/.+\.json"
    r"|\.data/(?:version|serialization_id)|data/aotinductor/.+/.+"
    r"|data/(?:weights|constants|sample_inputs)/"
    r"(?:weight|compiled|tensor|custom_obj|opaque_obj|input)_\d+",
    re.DOTALL,
)
_PAYLOAD_FOLDERS: Final = (paths.WEIGHTS, paths.CONSTANTS)


def foreign_members(directory: Directory) -> dict[str, Member]:
    """Find the members that other tools added, by their names below the root.

    Those beside it move in, or torch would not read the file.
    """
    own = _IN_FLAT if directory.is_flat else _IN_FOLDERS
    found = {name: member for name, member in directory.members.items() if not own.fullmatch(name)}
    for name in _named_after_programs(directory):
        found.pop(name, None)
    if paths.ARCHIVE_VERSION not in directory.members:  # An early package of builds.
        found.pop(paths.FLAT_VERSION, None)
    for name in _listed_payloads(directory, found):
        del found[name]
    if directory.container.source is None:
        # A folder's neighbours, hidden files and earlier outputs were never members.
        return {
            name: member
            for name, member in found.items()
            if not (name.startswith(".") or name.endswith(".pt2"))
        }
    for name, member in directory.container.members.items():
        if not name.startswith(directory.root):
            if name in found:
                raise _cannot_carry(member.where)
            found[name] = member
    return found


def refuse_taken_name(name: str, *, is_flat: bool) -> None:
    """Raise if a carried member would be read as a part of an archive of this layout."""
    if (_IN_FLAT if is_flat else _IN_FOLDERS).fullmatch(name):
        raise _cannot_carry(quote(name))


def _named_after_programs(directory: Directory) -> Iterator[str]:
    for file in directory.under(paths.MODELS):
        model = file.removesuffix(".json")
        yield paths.samples(model)
        for table in ("state", "constants"):
            yield paths.config(table, model)
            yield paths.pickled_table(table, model)


def _listed_payloads(directory: Directory, members: dict[str, Member]) -> list[str]:
    """List the `members` that hold weights, since a config may give its payloads any name."""
    names = [name for name in members if name.startswith(_PAYLOAD_FOLDERS)]
    if not names:
        return []
    listed = set()
    for config in directory.members:
        if config.endswith("_config.json") and config not in members:
            listed.update(re.findall(rb'"([^"]*)"', directory.text(config)))
    return [name for name in names if name.split("/", 2)[2].encode(errors="replace") in listed]


def _cannot_carry(where: str) -> Pt2Error:
    return Pt2Error(
        f"{where}: another tool added this member, and its name is taken in the new archive.",
        "Rename or remove it with a zip tool.",
    )
