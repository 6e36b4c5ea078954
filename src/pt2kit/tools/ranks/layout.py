"""Where the elements of a rank's shard lie in the whole weight."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Final, NamedTuple

from msgspec.structs import replace

from pt2kit.container.payloads import Joined
from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote
from pt2kit.schema.program import Ranks, Run, Shard
from pt2kit.schema.values import Storage, Tensor, contiguous_strides
from pt2kit.tools.dense import dense

#: For each dimension, the runs of the whole that a shard has, in the shard's order.
Runs = Sequence[Sequence[Run]]
_SPLIT: Final = re.compile(r"\w*Shard\(dim=(?P<dim>-?\d{1,9})(, sf=(?P<factor>\d{1,9}))?\)")


class Piece(NamedTuple):
    """A block of the whole weight, and its place in a shard."""

    offsets: tuple[int, ...]
    local_offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def runs_of(ranks: Ranks, name: str, sizes: Sequence[int], where: str) -> Runs:
    """The runs of the shard `name`, which has these `sizes`. An unknown layout is refused."""
    shard = ranks.shards[name]
    if shard.runs is not None:
        runs = shard.runs
    elif shard.offsets is not None and _is_block(shard, ranks.meshes[shard.mesh].shape):
        runs = [[Run(start, size)] for start, size in zip(shard.offsets, sizes, strict=False)]
    else:
        raise UnsupportedError(
            f"{where}: {quote(name)} is placed as {quote(shard.placements)}, and the archive does "
            "not say which elements of the whole each rank has.",
            "Export and save the model again, with any Partial weight redistributed first.",
        )
    ends = [max((run.start + run.size for run in some), default=0) for some in runs]
    held = [sum(run.size for run in some) for some in runs]
    if held != list(sizes) or any(map(int.__gt__, ends, shard.shape)):
        raise CorruptArchiveError(f"{where}: a shard of {quote(name)} lies outside it.")
    return runs


def _is_block(shard: Shard, mesh: Sequence[int]) -> bool:
    """Whether `offsets` can be believed, as torch also gives them for strided shards.

    Those are blocks only where later splits undo the stride, as in FSDP over tensor parallelism.
    """
    matches = zip(map(_SPLIT.fullmatch, shard.placements), mesh, strict=False)
    splits = [(match, count) for match, count in matches if match]
    for at, (match, count) in enumerate(splits):
        if match["factor"] is None or count == 1:
            continue
        later = math.prod(n for other, n in splits[at + 1 :] if other["dim"] == match["dim"])
        if int(match["factor"]) != later:
            return False
    return True


def pieces_of(runs: Runs) -> Iterator[Piece]:
    """The blocks that make up a shard."""
    placed = []
    for some in runs:
        starts = itertools.accumulate((run.size for run in some), initial=0)
        placed.append(list(zip(some, starts, strict=False)))
    for corner in itertools.product(*placed):
        yield Piece(
            offsets=tuple(run.start for run, _ in corner),
            local_offsets=tuple(start for _, start in corner),
            sizes=tuple(run.size for run, _ in corner),
        )


def block_of(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A view of the elements from `offsets` on."""
    offset = tensor.offset + sum(map(mul, offsets, tensor.strides))
    return replace(tensor, sizes=tuple(sizes), offset=offset)


def shard_of(whole: Tensor, runs: Runs) -> Tensor:
    """A rank's part of a whole tensor. Nothing is read yet."""
    for dim, some in enumerate(runs):
        parts = [_narrowed(whole, dim, run) for run in some or [Run(0, 0)]]
        whole = parts[0] if len(parts) == 1 else _concatenated(parts, dim)
    return whole


def _narrowed(tensor: Tensor, dim: int, run: Run) -> Tensor:
    sizes = (*tensor.sizes[:dim], run.size, *tensor.sizes[dim + 1 :])
    return block_of(tensor, [0] * dim + [run.start], sizes)


def _concatenated(parts: list[Tensor], dim: int) -> Tensor:
    """Join the parts along `dim`, which is put outermost so that they lie end to end."""
    turned = [_transposed(part, dim) for part in parts]
    sizes = (sum(part.sizes[0] for part in turned), *turned[0].sizes[1:])
    storage = Storage(Joined(map(dense, turned)))
    joined = Tensor(storage, parts[0].dtype, sizes, contiguous_strides(sizes))
    return _transposed(joined, dim)


def _transposed(tensor: Tensor, dim: int) -> Tensor:
    """Swap `dim` and the first dimension."""
    order = list(range(len(tensor.sizes)))
    order[0] = dim
    order[dim] = 0
    sizes = tuple(tensor.sizes[at] for at in order)
    return replace(tensor, sizes=sizes, strides=tuple(tensor.strides[at] for at in order))
