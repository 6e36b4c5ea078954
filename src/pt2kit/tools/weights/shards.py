"""The programs of ranks, each of which takes its own part of a whole checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

from pt2kit.checks import Checked
from pt2kit.errors import Pt2Error, quote
from pt2kit.schema.values import Fake, Tensor, type_of
from pt2kit.tools.ranks.layout import runs_of, shard_of
from pt2kit.tools.rewrite.contents import Contents


def shards_in(contents: Contents) -> dict[str, Checked]:
    """Find each weight that is a part or a summand of a larger one, with a program of it."""
    found = {}
    for checked in contents.programs.values():
        if checked.ranks is None:
            continue
        weights = checked.model.weights()
        for name, shard in checked.ranks.shards.items():
            if not isinstance(weights.get(name), Tensor | Fake):
                continue
            if _sizes(weights[name]) != shard.shape or shard.offsets is None:
                found[name] = checked
    return found


def _sizes(weight: Tensor | Fake) -> list[int]:
    _, sizes = type_of(weight) or ("", ())
    return [size or 0 for size in sizes]


def by_rank(contents: Contents) -> list[Contents]:
    """Split the contents by rank, if there are shards."""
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
    holders = shards_in(contents)
    parts = dict(checkpoint)
    for name, target in targets.items():
        if target not in holders:
            continue
        ranks = holders[target].ranks
        assert ranks is not None  # `shards_in` found it there.
        shard = ranks.shards[target]
        whole = checkpoint[name]
        if list(whole.sizes) != shard.shape:
            raise Pt2Error(
                f"{label}: {quote(target)} is a shard of a weight of the shape {shard.shape}, "
                f"placed as {quote(shard.placements)}, and the checkpoint has {list(whole.sizes)}.",
                "Pass a checkpoint of the whole model.",
            )
        model = holders[target].model
        sizes = _sizes(model.state.get(target) or model.constants[target])
        parts[name] = shard_of(whole, runs_of(ranks, target, sizes, label))
    return parts
