"""An archive's weights as a checkpoint for ``torch.distributed.checkpoint.load``."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pt2kit.archive.reader import Reader
from pt2kit.compat.process_groups import is_dtensor, is_strided, local_shard
from pt2kit.container import File, Member, Payload, Window
from pt2kit.container.bulk import check_from_parts
from pt2kit.container.crc import crc32
from pt2kit.container.read_plan import fetch, read_ahead
from pt2kit.container.sources import Source
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.container.zip_index import damaged
from pt2kit.distributed.blocks import Slab, slabs_of, stored_weights
from pt2kit.distributed.relay import gathered
from pt2kit.errors import RankError, UnsupportedError, quote
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.memory import host_bytes
from pt2kit.objects.ranks import shard_runs
from pt2kit.schema.values import Tensor
from pt2kit.tools.ranks.layout import pieces_of

#: By the place of a member in the file: the start, size and CRC of each range that a rank read.
_Crcs = dict[tuple[int, int], list[tuple[int, int, int]]]


class StorageReader(dcp.StorageReader):
    """Lets ``torch.distributed.checkpoint.load`` fill a state dict of any layout from any archive.

    It also works without ranks, and on the files that ranks saved with their DTensors, after
    `merge`. Each rank fetches the whole rows that it needs. Shards may be uneven or strided. A
    ``Partial`` weight is refused, and so is a strided shard whose rows the archive does not record.

    Args:
        model: Only this program or build, on all its ranks.
        prefix: What the archive's names have before the state dict's, such as ``"model."``.
        group: The ``process_group`` of the load, if it is given one.
        verify: Check CRCs, which the ranks work out together from the parts that each has read. A
            part that no rank needs is then read too.
    """

    def __init__(
        self,
        f: File,
        *,
        model: str | None = None,
        prefix: str = "",
        group: dist.ProcessGroup | None = None,
        verify: bool = True,
        limits: Limits = DEFAULT_LIMITS,
        storage_options: StorageOptions = None,
        cache_dir: CacheDir = None,
    ) -> None:
        (f,) = bind_urls(f, storage_options=storage_options, cache_dir=cache_dir)
        self._reader = Reader(f, limits, TRUST_ALL, verify=verify)
        self._group = group
        try:
            weights = stored_weights(self._reader, model)
        except BaseException:
            self.close()
            raise
        short = {n.removeprefix(prefix): one for n, one in weights.items() if n.startswith(prefix)}
        self._weights = {n: one for n, one in (weights | short).items() if one.blocks}

    def __enter__(self) -> StorageReader:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the archive, as the end of a ``with`` block does."""
        self._reader.container.close()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise ValueError("A StorageReader has its archive, so leave out checkpoint_id")

    def read_metadata(self) -> dcp.Metadata:
        described = {}
        for name, stored in self._weights.items():
            blocks = {offsets: copies[0].value for offsets, copies in stored.blocks.items()}
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(block.sizes))
                for offsets, block in blocks.items()
            ]
            properties = TensorProperties(torch_dtype(next(iter(blocks.values())).dtype))
            described[name] = dcp.TensorStorageMetadata(
                properties, torch.Size(stored.shape), chunks
            )
        return dcp.Metadata(described)

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Tell each rank how many take part."""
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        is_shared = plan.storage_data > 1 and self._reader.container.verify
        if is_shared and dist.get_world_size(self._group) != plan.storage_data:
            raise RankError(
                f"The load is on {plan.storage_data} ranks, and the reader's group has "
                f"{dist.get_world_size(self._group)}.",
                "Give the reader the load's process_group as group=.",
            )
        crcs: _Crcs = {}
        try:
            guards = self._read(plan.items, planner, crcs)
        finally:  # The other ranks wait for this one, whatever has happened to it.
            everyone = gathered(crcs, self._group) if is_shared else [crcs]
        _check(guards, everyone, dist.get_rank(self._group) if is_shared else 0)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(
        self, items: Iterable[dcp.ReadItem], planner: dcp.LoadPlanner, crcs: _Crcs
    ) -> set[Member]:
        """Do the reads, and return the members whose CRCs vouch for them."""
        wanted = self._with_strided_targets(items, planner)
        blocks = [(item, self._block(item)) for item in wanted if 0 not in item.lengths]
        fetch((_data(block) for _, block in blocks), first=0)  # Their headers.
        reads = [
            (item, _data(block), list(slabs_of(block, item.storage_offsets, item.lengths)))
            for item, block in blocks
        ]
        reads.sort(key=lambda read: _place(read[1])[1] + read[2][0].start)
        longest = max((slab.stop - slab.start for *_, slabs in reads for slab in slabs), default=0)
        guards = set()
        buffer = torch.empty(longest, dtype=torch.uint8, device=CPU)
        with read_ahead(_range(data, slab) for _, data, slabs in reads for slab in slabs):
            for item, data, slabs in reads:
                own = wanted[item]
                target = (planner.resolve_tensor(item) if own is None else own).detach()
                guard = _guard(data)
                for slab in slabs:
                    crc = _copy(_range(data, slab), slab, target, buffer)
                    if guard is not None:
                        guards.add(guard)
                        part = _place(data)[1] + slab.start, slab.stop - slab.start, crc
                        crcs.setdefault(_key(guard), []).append(part)
                if own is None:
                    planner.commit_tensor(item, target)
        return guards

    def _with_strided_targets(
        self, items: Iterable[dcp.ReadItem], planner: dcp.LoadPlanner
    ) -> dict[dcp.ReadItem, torch.Tensor | None]:
        """Pair each read with its target, where the planner's would be wrong.

        torch plans for a strided DTensor as if its shard were one block.
        """
        state = getattr(planner, "state_dict", {})
        wanted: dict[dcp.ReadItem, torch.Tensor | None] = {}
        strided: dict[str, str] = {}
        for item in items:
            value = state.get(item.dest_index.fqn)
            if is_dtensor(value) and is_strided(value):
                strided[item.dest_index.fqn] = item.storage_index.fqn
            else:
                wanted[item] = None
        described = self.read_metadata().state_dict_metadata if strided else {}
        for name, stored in strided.items():
            wanted |= _reads_into(state[name], name, stored, described[stored])
        return wanted

    def _block(self, item: dcp.ReadItem) -> Tensor:
        index = item.storage_index
        return self._weights[index.fqn].tensor_at(tuple(index.offset), self._reader.label)


def _reads_into(
    tensor: Any, name: str, stored: str, described: Any
) -> dict[dcp.ReadItem, torch.Tensor | None]:
    """The reads that fill the strided DTensor `name` from the weight `stored`."""
    if (runs := shard_runs(tensor)) is None:
        raise UnsupportedError(
            f"{quote(name)} is placed as {quote(tensor.placements)}, and its local tensor is not "
            "the shard that torch would make of the whole.",
            "Make it with distribute_tensor, and without a Partial placement.",
        )
    pieces = list(pieces_of(runs))
    chunks = [
        dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
        for piece in pieces
    ]
    reads: dict[dcp.ReadItem, torch.Tensor | None] = {}
    for item in create_read_items_for_chunk_list(stored, described, chunks):
        corner = pieces[item.dest_index.index or 0].local_offsets
        target = local_shard(tensor).detach()
        for dim, length in enumerate(item.lengths):
            target = target.narrow(dim, corner[dim] + item.dest_offsets[dim], length)
        reads[item] = target
    return reads


def _data(block: Tensor) -> Payload:
    assert block.storage is not None  # `Stored.tensor_at` refuses any other.
    return block.storage.data


def _place(data: Payload) -> tuple[Payload | Source, int]:
    """Where the bytes can be read in part. Inflating a compressed member checks it."""
    return data.plain_source() if isinstance(data, Member) else (data, 0)


def _range(data: Payload, slab: Slab) -> Window:
    source, start = _place(data)
    return Window(source, start + slab.start, slab.stop - slab.start)


def _guard(data: Payload) -> Member | None:
    """The member whose CRC has to be worked out from parts. Any other is checked now."""
    if not isinstance(data, Member) or data.compressed or (guard := data.guard()) is None:
        return None
    if guard.compressed or guard.source is not guard.container.source:
        guard.check()
        return None
    return guard


def _key(member: Member) -> tuple[int, int]:
    return member.start(), member.size


def _copy(data: Window, slab: Slab, target: Any, buffer: torch.Tensor) -> int:
    """Copy a slab into `target`, and return the CRC of `data`."""
    flat = buffer[: data.size]
    view = host_bytes(buffer)[: data.size]
    done = 0
    wanted = slab.wanted
    for chunk in data.chunks():
        view[done : done + len(chunk)] = chunk
        done += len(chunk)
    values = flat.view(torch_dtype(wanted.dtype)).as_strided(
        wanted.sizes, wanted.strides, wanted.offset
    )
    (target.narrow(slab.dim, slab.first, wanted.sizes[slab.dim]) if wanted.sizes else target).copy_(
        values
    )
    return crc32(view, 0)


def _check(guards: set[Member], everyone: list[_Crcs], rank: int) -> None:
    """Check each member on the first rank that read of it, with any part that no rank read."""
    parts = {}
    for guard in guards:
        readers = [crcs.get(_key(guard), []) for crcs in everyone]
        if not any(readers[:rank]):
            parts[guard] = found = {part for some in readers for part in some}
            if len({part[:2] for part in found}) != len(found):
                raise damaged(guard.where, "two ranks read different bytes from one place")
    check_from_parts(parts)
