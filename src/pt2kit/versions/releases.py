"""The torch releases that wrote PT2 archives, one row each."""

from __future__ import annotations

from collections.abc import Collection
from typing import Final, Literal, NamedTuple

from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.schema.program import Program

Version = tuple[int, int]


class Release(NamedTuple):
    name: str
    number: Version
    schema: Version
    #: No root folder; a root folder with one pickle of weights per model; or raw payloads.
    layout: Literal["flat", "pickled", "raw"]

    def has(self, trait: str) -> bool:
        return self.number >= SINCE[trait]

    def is_older_than(self, other: Release) -> bool:
        return self.number < other.number


#: What code outside this package needs to know of a release, with the first release that has it.
SINCE: Final[dict[str, Version]] = {
    "table of constants": (2, 2),
    "sample inputs": (2, 4),
    "quoted infinities": (2, 7),
    "checks on integer inputs": (2, 8),
    "guards": (2, 9),
    "integer parameters": (2, 10),
    "opaque objects": (2, 13),
    "booleans among results": (2, 16),
}


RELEASES: Final = (
    Release("2.1", (2, 1), (1, 0), "flat"),
    Release("2.2", (2, 2), (2, 0), "flat"),
    Release("2.3", (2, 3), (5, 1), "flat"),
    Release("2.4", (2, 4), (5, 3), "flat"),
    Release("2.5", (2, 5), (7, 3), "flat"),
    Release("2.6", (2, 6), (8, 2), "flat"),
    Release("2.7", (2, 7), (8, 7), "flat"),
    Release("2.8", (2, 8), (8, 8), "pickled"),
    Release("2.9", (2, 9), (8, 14), "raw"),
    Release("2.10", (2, 10), (8, 15), "raw"),
    Release("2.11", (2, 11), (8, 17), "raw"),
    Release("2.12", (2, 12), (8, 20), "raw"),
    Release("2.13", (2, 13), (8, 20), "raw"),
    Release("2.14", (2, 14), (8, 20), "raw"),
    Release("2.15", (2, 15), (8, 20), "raw"),
    Release("2.16", (2, 16), (8, 20), "raw"),
)
NEWEST: Final = RELEASES[-1]
OLDEST_TARGET: Final = RELEASES[5]
OLDEST_RAW: Final = next(release for release in RELEASES if release.layout == "raw")


def schema_of(program: Program) -> Version:
    return program.schema_version.major, program.schema_version.minor


def format_of(program: Program) -> Release:
    return writer_of(program.torch_version, schema_of(program))


def is_same_release(first: str, second: str) -> bool:
    return release_number(first) == release_number(second)


def default_target(programs: Collection[Program], needs_folders: bool) -> Release:
    """The release that wrote the programs, if pt2kit can write for it."""
    release = max(map(format_of, programs), key=lambda release: release.number, default=NEWEST)
    is_too_old = release.is_older_than(OLDEST_RAW if needs_folders else OLDEST_TARGET)
    return OLDEST_RAW if is_too_old else release


def release_number(version: str) -> Version | None:
    """(2, 13) for ``2.13``, ``2.13.0+cpu`` or ``2.13.0a0``; None for anything else."""
    parts = version.partition("+")[0].split(".")
    if len(parts) < 2 or (len(parts) > 2 and not parts[2][:1].isdigit()):
        return None
    if not all(part.isascii() and part.isdigit() and len(part) < 5 for part in parts[:2]):
        return None
    return int(parts[0]), int(parts[1])


def find_release(target: str) -> Release:
    """The release that a writer's ``target`` names."""
    if not isinstance(target, str):
        # The float 2.10 is 2.1, so numbers cannot be accepted.
        raise TypeError(f'target must be a string such as "2.7", not {quote(target)}')
    number = release_number(target)
    if number is None:
        raise ValueError(f'target must be a torch version such as "2.7", not {quote(target)}')
    if not OLDEST_TARGET.number <= number <= NEWEST.number:
        upgrade = "Upgrade pt2kit, or choose" if number > NEWEST.number else "Choose"
        raise UnsupportedError(
            f"This pt2kit writes for torch {OLDEST_TARGET.name} to {NEWEST.name}, "
            f"and not for {quote(target)}.",
            Remedy("{} one of those for {target}.", upgrade, target=None),
        )
    return nearest_release(target)


def nearest_release(torch_version: str) -> Release:
    """The row that best describes a torch: the newest one if that torch is unknown."""
    number = release_number(torch_version) or NEWEST.number
    return next((row for row in RELEASES if row.number >= number), NEWEST)


def writer_of(torch_version: str | None, schema: tuple[int, int]) -> Release:
    """A best guess at the release whose format a program is in.

    The schema decides, as a converted program keeps the version of the torch that exported it.
    The version only chooses among releases that share a schema.
    """
    known = max((row.schema for row in RELEASES if row.schema <= schema), default=(1, 0))
    rows = [row for row in RELEASES if row.schema == known]
    if schema > NEWEST.schema:
        return NEWEST
    number = release_number(torch_version or "") or (0, 0)
    return next((row for row in rows if row.number >= number), rows[-1])
