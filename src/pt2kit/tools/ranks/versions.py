"""Whether the programs of ranks are of one model, which their `RankVersion` says.

Only a save of all ranks at once knows that they belong together. Ranks that were saved apart are
told apart by what they should have in common, such as their replicated weights.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.errors import RankError, quote
from pt2kit.schema.program import Ranks, RankVersion
from pt2kit.schema.values import Tensor
from pt2kit.tools.ranks import digests
from pt2kit.tools.ranks.digests import Replica, common_digest, digest_of

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild

Programs = Mapping[str, Checked]
Builds = Mapping[str, "CheckedBuild"]
_SAVE_TOGETHER: Final = (
    "Give all ranks the weights of one checkpoint, and save them together with "
    "pt2kit.distributed.save."
)


def own_version(checked: Checked, model: str = "") -> RankVersion:
    """The digests of this program, as a part of `model`."""
    graph = digests.graph_digest(checked)
    return RankVersion(model=model, graph=graph, weights=digests.weights_digest(checked))


def renewed_version(checked: Checked, ranks: Ranks) -> RankVersion | None:
    """Work out the version of a program that was loaded, and may have been edited since."""
    old = ranks.version
    if old is None or not old.weights:
        return None
    new = own_version(checked, old.model)
    if new.weights != old.weights:
        new.model = digest_of(old.model, common_digest(checked, ranks, has_plain=True))
    elif new.graph != old.graph:
        new.model = digest_of(old.model)
    return new


def follow_checkpoint(
    programs: Programs,
    builds: Builds,
    checkpoint: Mapping[str, Tensor],
    *,
    ignored: Collection[str],
) -> None:
    """Give a new version to the ranks that have just taken their weights from `checkpoint`."""
    records = list(_records(programs, builds))
    own = {name: own_version(checked) for name, checked in programs.items() if checked.ranks}
    present = {ranks.rank for _, ranks in records}
    if all(name in own and len(present) == ranks.world_size for name, ranks in records):
        source = digest_of(sorted(version.weights for version in own.values()))
    elif any(ranks.shards for _, ranks in records):
        taken = checkpoint.keys() - ignored
        whole = {name: checkpoint[name] for name in taken if not name.endswith("._local_tensor")}
        source = digest_of(digests.checksums(whole))
    else:
        source = ""  # Ranks that were sharded by hand each have a checkpoint of their own.
    for name, ranks in records:
        if ranks.version is not None:
            old = ranks.version.model
        else:
            old = _common(programs.get(name), ranks, has_plain=not ranks.is_lowered)
        ranks.version = replace(own.get(name, RankVersion("")), model=digest_of(old, source))


def settle_versions(reader: Reader, programs: Programs, builds: Builds) -> None:
    """Check the versions in a folder, and work out those that are not recorded."""
    refuse_swapped_files(reader, programs)
    source = functools.cache(lambda: digests.archive_digest(reader) if _has_ranks(reader) else "")
    for name, ranks in _records(programs, builds):
        if ranks.version is None:
            has_plain = not (source() and ranks.is_lowered)
            common = _common(programs.get(name), ranks, has_plain=has_plain)
            ranks.version = RankVersion(model=digest_of(source(), common))


def keep_versions(reader: Reader, programs: Programs, builds: Builds) -> None:
    """Record the versions of ranks that a rewrite takes away from the others."""
    if len({*programs, *builds}) == len(reader.select(None)) or not _has_ranks(reader):
        refuse_swapped_files(reader, programs)
        return
    settle_versions(reader, programs, builds)
    for checked in programs.values():
        if checked.ranks and checked.ranks.version and not checked.ranks.version.weights:
            checked.ranks.version = own_version(checked, checked.ranks.version.model)


def refuse_mixed_ranks(programs: Programs, builds: Builds) -> None:
    """Refuse the programs that are named as the ranks of one model and are not."""
    models: dict[str, list[tuple[str, Ranks]]] = {}
    for name, ranks in _records(programs, builds):
        if split := paths.split_rank(name):
            model, _ = split
            models.setdefault(model, []).append((name, ranks))
    for records in models.values():
        ranked = {name: programs[name] for name, _ in records if name in programs}
        refuse_unequal_replicas({name: digests.replicas_of(one) for name, one in ranked.items()})
        refuse_other_versions(dict(records))


def refuse_other_versions(records: Mapping[str, Ranks]) -> None:
    """Refuse the ranks of one model, given by program name, if their versions differ."""
    first: dict[str | None, str] = {}
    for name, ranks in records.items():
        first.setdefault(ranks.version.model if ranks.version else None, name)
    if len(first) > 1:
        one, other, *_ = first.values()
        problem = f"{quote(one)} and {quote(other)} are ranks of two checkpoints or versions."
        raise RankError(problem, _SAVE_TOGETHER)


def refuse_unequal_replicas(programs: Mapping[str, Mapping[Replica, str]]) -> None:
    """Refuse programs whose checksums of one replicated weight differ."""
    first: dict[Replica, str] = {}
    for program, replicas in programs.items():
        for replica, checksum in replicas.items():
            other = first.setdefault(replica, program)
            if programs[other][replica] != checksum:
                raise RankError(
                    f"{quote(other)} and {quote(program)} are ranks of two checkpoints, since "
                    f"they have different values of the replicated weight {quote(replica.name)}.",
                    _SAVE_TOGETHER,
                )


def refuse_swapped_files(reader: Reader, programs: Programs) -> None:
    """Refuse a folder in which a rank's weights were replaced by those of another version."""
    if reader.container.source is not None or not reader.container.verify:
        return
    for checked in programs.values():
        version = checked.ranks.version if checked.ranks else None
        if version and version.weights and version.weights != digests.weights_digest(checked):
            raise RankError(
                f"{checked.model.where}: the folder has other weights than this rank saved.",
                "Unpack the archive again, into an empty folder.",
            )


def _records(programs: Programs, builds: Builds) -> Iterator[tuple[str, Ranks]]:
    """Yield the record of each rank with the name of its model. A build has its own."""
    signatures = [(name, build.signature) for name, build in builds.items()]
    for name, checked in (*signatures, *programs.items()):
        if checked is not None and checked.ranks is not None:
            yield name, checked.ranks


def _common(checked: Checked | None, ranks: Ranks, *, has_plain: bool) -> str:
    return "" if checked is None else common_digest(checked, ranks, has_plain=has_plain)


def _has_ranks(reader: Reader) -> bool:
    """Whether the archive has the programs of several ranks."""
    splits = filter(None, map(paths.split_rank, reader.select(None)))
    return len({rank for _, rank in splits}) > 1
