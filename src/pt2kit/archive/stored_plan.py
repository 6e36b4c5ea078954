"""Whether the plan in an archive is that of its programs. C++ runs the plan, and not them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.plan import fast_plan_of, plan_of
from pt2kit.archive.reader import Reader
from pt2kit.container.crc import crc32
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.plans.encoding import PLAN_VERSION
from pt2kit.plans.fast_code import FAST_PLAN_VERSION

_MAKE_AGAIN: Final = "Make it again with pt2kit convert --cpp."


class _Versioned(msgspec.Struct, array_like=True):
    version: int


class _Named(msgspec.Struct, array_like=True):
    name: str


class _Plan(_Versioned, forbid_unknown_fields=True):
    sources: frozenset[tuple[str, int, int]]
    extra_folders: Raw
    storages: Raw
    weights: Raw
    entries: list[Raw]


class _FastPlan(_Versioned):
    plan_crc: int


def check_stored_plan(reader: Reader, warn: Callable[[str, str], object]) -> None:
    """Raise unless it is the plan that this pt2kit, or an earlier one, makes of the programs."""
    data = reader.directory.text(paths.PLAN)
    where = reader.directory.where(paths.PLAN)
    try:
        version = msgspec.msgpack.decode(data, type=_Versioned).version
        if version != PLAN_VERSION:
            problem = f"{where}: has version {version}, and this pt2kit makes {PLAN_VERSION}."
            raise UnsupportedError(problem, "Upgrade pt2kit.")
        stored = msgspec.msgpack.decode(data, type=_Plan)
        names = [msgspec.msgpack.decode(entry, type=_Named).name for entry in stored.entries]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptArchiveError(f"{where}: is not a plan.", _MAKE_AGAIN) from error
    _check_fast_plan(reader, data, warn)
    is_named_alike = sorted(names) == sorted(reader.program_names)
    if is_named_alike and _fits(stored, names, reader, as_traced=False):
        return
    if not (is_named_alike and _fits(stored, names, reader, as_traced=True)):
        raise CorruptArchiveError(
            f"{where}: is not the plan of the archive's programs, so C++ would refuse it or "
            "compute something else.",
            _MAKE_AGAIN,
        )
    warn(
        f"{where}: is the plan that an earlier pt2kit made of these programs, which takes the "
        f"layouts and dtypes of a call on trust. {_MAKE_AGAIN}",
        "",
    )


def _check_fast_plan(reader: Reader, plan: bytes, warn: Callable[[str, str], object]) -> None:
    if paths.FAST_PLAN not in reader.directory.members:
        return
    data = reader.directory.text(paths.FAST_PLAN)
    where = reader.directory.where(paths.FAST_PLAN)
    try:
        stored = msgspec.msgpack.decode(data, type=_FastPlan)
        if stored.version != FAST_PLAN_VERSION or stored.plan_crc != crc32(plan, 0):
            warn(
                f"{where}: is of another pt2kit or another plan, so C++ ignores it. {_MAKE_AGAIN}",
                "",
            )
            return
        is_right = data == fast_plan_of(reader.trusting(), plan)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, UnsupportedError):
        is_right = False
    if not is_right:
        problem = f"{where}: is not the fast plan of the archive's programs."
        raise CorruptArchiveError(problem, _MAKE_AGAIN)


def _fits(stored: _Plan, names: list[str], reader: Reader, *, as_traced: bool) -> bool:
    # A zip tool may have changed the order of the programs, by which a plan numbers its parts.
    ordered = reader.trusting()
    ordered.program_names = names
    ordered._storages = {}
    try:
        made = msgspec.msgpack.decode(plan_of(ordered, as_traced=as_traced), type=_Plan)
    except UnsupportedError:
        return False
    # A file that a tool has added since is one more source, which no program reads.
    return stored.sources <= made.sources and made == replace(stored, sources=made.sources)
