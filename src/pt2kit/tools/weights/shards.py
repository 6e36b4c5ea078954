"""The programs of ranks, each of which takes its own part of a whole checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from operator import mul

from msgspec.structs import replace

from pt2kit.errors import Pt2Error, quote
from pt2kit.schema.program import Shard
from pt2kit.schema.values import Tensor, type_of
from pt2kit.tools.rewrite.contents import Contents


def shards_in(contents: Contents) -> dict[str, tuple[Shard, tuple[int | None, ...]]]:
    """Each weight that is a part of a larger one, with its own sizes."""
    found = {}
    for checked in contents.programs.values():
        weights = checked.model.weights()
        for name, shard in checked.ranks.shards.items() if checked.ranks else ():
            kind = type_of(weights.get(name))
            if isinstance(weights.get(name), Tensor) and kind and list(kind[1]) != shard.shape:
                found[name] = shard, kind[1]
    return found


def by_rank(contents: Contents) -> list[Contents]:
    """One for each rank, if there are shards."""
    if not shards_in(contents):
        return [contents]
    parts: dict[int | None, Contents] = {}
    for name in {**contents.programs, **contents.builds}:
        checked = contents.programs.get(name) or contents.builds[name].signature
        part = parts.setdefault(
            checked.ranks.rank if checked and checked.ranks else None, Contents()
        )
        if name in contents.programs:
            part.programs[name] = contents.programs[name]
        if name in contents.builds:
            part.builds[name] = contents.builds[name]
    return list(parts.values())


def own_parts(
    contents: Contents, checkpoint: Mapping[str, Tensor], targets: Mapping[str, str], label: str
) -> dict[str, Tensor]:
    """The checkpoint as one rank needs it. A shard alone would not say which rank's it is."""
    shards, parts = shards_in(contents), dict(checkpoint)
    for name, target in targets.items():
        if target not in shards:
            continue
        (shard, sizes), whole = shards[target], checkpoint[name]
        offsets = shard.offsets or ()
        ends = [at + (size or 0) for at, size in zip(offsets, sizes, strict=False)]
        is_inside = len(ends) == len(shard.shape) == len(sizes) and all(
            map(int.__le__, ends, shard.shape)
        )
        if list(whole.sizes) != shard.shape or not is_inside:
            raise Pt2Error(
                f"{label}: {quote(target)} is a shard of a weight of the shape {shard.shape}, "
                f"placed as {quote(shard.placements)}, and the checkpoint has {list(whole.sizes)}.",
                "Pass a checkpoint of the whole model, for shards that are blocks of it.",
            )
        offset = whole.offset + sum(map(mul, offsets, whole.strides))
        parts[name] = replace(whole, sizes=sizes, offset=offset)
    return parts
