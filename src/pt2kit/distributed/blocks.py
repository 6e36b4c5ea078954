"""Each weight of an archive as the blocks in which it is stored, and their parts as byte ranges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pt2kit.archive.paths import split_rank
from pt2kit.archive.reader import Reader
from pt2kit.container.read_plan import PART
from pt2kit.errors import CorruptArchiveError, RankError, UnsupportedError, quote
from pt2kit.schema.program import Ranks
from pt2kit.schema.values import Tensor
from pt2kit.tools.ranks.layout import block_of, pieces_of, runs_of
from pt2kit.tools.ranks.versions import refuse_other_versions, refuse_swapped_files
from pt2kit.tools.rewrite.contents import Contents
from pt2kit.tools.weights.by_name import Weight, common_weight, unplain_reason, weights_by_name

Offsets = tuple[int, ...]
_LOCAL = "._local_tensor"


class Stored(NamedTuple):
    """One weight. Each block has the copies of all the ranks and models that hold it."""

    shape: tuple[int, ...]
    blocks: dict[Offsets, list[Weight]]

    def tensor_at(self, offsets: Offsets, label: str) -> Tensor:
        weight = common_weight(self.blocks[offsets], label)
        if reason := unplain_reason(weight.value):
            raise UnsupportedError(
                f"{label}: cannot read {quote(weight.name)}, since {reason}.",
                "Leave it out of the state dict.",
            )
        return weight.value


def stored_weights(reader: Reader, model: str | None) -> dict[str, Stored]:
    of_ranks = [n for n in reader.program_names if (split_rank(n) or [n])[0] == model]
    names = reader.select(of_ranks or model)
    programs = {n: reader.program(n, samples=False) for n in names if n in reader.program_names}
    builds = {name: reader.build(name) for name in names if name not in programs}
    refuse_swapped_files(reader, programs)
    found: dict[str, Stored] = {}
    #: For each weight that was a DTensor, the record of each program that has a part of it.
    holders: dict[str, dict[str, Ranks]] = {}
    for weight in itertools.chain(*weights_by_name(Contents(programs, builds)).values()):
        if not isinstance(tensor := weight.value, Tensor):
            continue
        name = weight.name.removesuffix(_LOCAL)
        ranks = programs[weight.owner].ranks if weight.owner in programs else None
        if ranks is None or name not in ranks.shards:
            stored = found.setdefault(weight.name, Stored(tensor.sizes, {}))
            stored.blocks.setdefault((0,) * len(tensor.sizes), []).append(weight)
            continue
        holders.setdefault(name, {})[weight.owner] = ranks
        stored = found.setdefault(name, Stored(tuple(ranks.shards[name].shape), {}))
        for piece in pieces_of(runs_of(ranks, name, tensor.sizes, reader.label)):
            block = block_of(tensor, piece.local_offsets, piece.sizes)
            if block.numel or not math.prod(stored.shape):  # An uneven split may leave a rank none.
                stored.blocks.setdefault(piece.offsets, []).append(weight._replace(value=block))
    for name, records in holders.items():
        _require_whole(name, found[name], reader.label)
        refuse_other_versions(records)
    return found


def _require_whole(name: str, stored: Stored, label: str) -> None:
    """Refuse a weight that its blocks do not cover, which torch would leave as it was."""
    boxes = [(offsets, copies[0].value.sizes) for offsets, copies in stored.blocks.items()]
    for offsets, sizes in boxes:
        ends = zip(offsets, sizes, stored.shape, strict=False)
        if len(sizes) != len(stored.shape) or any(at + size > whole for at, size, whole in ends):
            raise CorruptArchiveError(f"{label}: a shard of {quote(name)} lies outside it.")
    if any(_overlap(*a, *b) for a, b in itertools.combinations(boxes, 2)):
        raise UnsupportedError(
            f"{label}: its programs have {quote(name)} in different shards.",
            "Choose one program with model=.",
        )
    if (held := sum(math.prod(sizes) for _, sizes in boxes)) != math.prod(stored.shape):
        raise RankError(
            f"{label}: has only {held:,} of the {math.prod(stored.shape):,} elements of "
            f"{quote(name)}, and other ranks have the rest.",
            "Merge the files of all ranks, or save them with pt2kit.distributed.save.",
        )


def _overlap(a: Offsets, a_sizes: Offsets, b: Offsets, b_sizes: Offsets) -> bool:
    return all(x < y + m and y < x + n for x, n, y, m in zip(a, a_sizes, b, b_sizes, strict=True))


class Slab(NamedTuple):
    """Whole rows of a block, which are one range of its storage, and what is wanted of them."""

    start: int
    stop: int
    #: As a view of that range.
    wanted: Tensor
    #: The dimension of the rows, and the place of the first among all that are wanted.
    dim: int
    first: int


def slabs_of(block: Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> Iterator[Slab]:
    """Split a read into whole rows, so that ranks which want other columns get equal ranges."""
    itemsize = block.dtype.itemsize
    if 0 in lengths:
        return
    if not block.sizes:
        yield Slab(block.offset * itemsize, block.extent, replace(block, offset=0), 0, 0)
        return
    dim = max(range(len(block.sizes)), key=lambda d: (block.sizes[d] > 1, block.strides[d]))
    stride = block.strides[dim]
    step = max(PART // max(stride * itemsize, 1), 1)
    inside = sum(
        at * one for d, (at, one) in enumerate(zip(offsets, block.strides, strict=True)) if d != dim
    )
    for first in range(0, lengths[dim], step):
        count = min(step, lengths[dim] - first)
        offset = block.offset + (offsets[dim] + first) * stride
        rows = replace(block, sizes=_with(block.sizes, dim, count), offset=offset)
        wanted = replace(block, sizes=_with(lengths, dim, count), offset=inside)
        yield Slab(offset * itemsize, rows.extent, wanted, dim, first)


def _with(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])
