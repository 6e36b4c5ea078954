"""Process groups by name, and the pieces of a DTensor."""

from __future__ import annotations

import sys
from typing import Any

import torch

from pt2kit.compat.capabilities import needs_private


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@needs_private
def group_named(name: str) -> Any:
    """Find a process group, or return None if this process has no such group."""
    try:
        return torch.distributed.distributed_c10d._resolve_process_group(name)
    except RuntimeError:
        return None


def is_dtensor(value: object) -> bool:
    """There is none unless someone has imported the class, which takes long."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


@needs_private
def local_shard(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor


@needs_private
def shard_offsets(tensor: Any) -> list[int] | None:
    """Where the local shard lies in the whole, as checkpoints have it. None if it is no block."""
    if is_strided(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return None
    chunks = tensor.__create_chunk_list__()
    is_block = len(chunks) == 1 and tuple(chunks[0].sizes) == tuple(local_shard(tensor).shape)
    return list(chunks[0].offsets) if is_block else None


def is_strided(tensor: Any) -> bool:
    """Whether a DTensor has a ``_StridedShard``, which torch's checkpoints take for a block."""
    return any(hasattr(placement, "split_factor") for placement in tensor.placements)


def shard_indices(tensor: Any) -> list[list[int]] | None:
    """List the indices of the whole that the local shard has in each dimension, if known.

    Releases deal out uneven sizes differently, so torch is asked to shard the indices themselves.
    """
    from torch.distributed.tensor import Replicate, distribute_tensor

    if any(placement.is_partial() for placement in tensor.placements):
        return None
    found = []
    for dim, size in enumerate(tensor.shape):
        placements = [
            one if not one.is_replicate() and one.dim % tensor.ndim == dim else Replicate()
            for one in tensor.placements
        ]
        shape = [size if other == dim else 1 for other in range(tensor.ndim)]
        whole = torch.arange(size, device="cpu").view(shape)
        dealt = distribute_tensor(whole, tensor.device_mesh, placements, src_data_rank=None)
        found.append(local_shard(dealt).flatten().tolist())
    return found if list(map(len, found)) == list(local_shard(tensor).shape) else None


@needs_private
def is_composite(operator: Any) -> bool:
    """Whether it is defined by other operators, and so may have no sharding rule of its own."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return isinstance(operator, torch._ops.OpOverload) and operator.has_kernel_for_dispatch_key(key)
