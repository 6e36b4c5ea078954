"""Copies of a caller's values that lie in memory as the originals do."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Final

import torch
from msgspec.structs import replace

from pt2kit.compat.eager import is_fake, ordinary_tensors, storage_identity
from pt2kit.compat.pytrees import pytree
from pt2kit.objects.views import Role, View, is_ordinary, whole_storage

#: Memory is copied with its gaps unless it is this much larger than twice the tensors in it.
_SLACK_BYTES: Final = 4096
_ALIGNMENT: Final = 64


def copied(tree: Any) -> Any:
    """Copy the containers and tensors, which keep their strides and what memory they share."""
    leaves, spec = pytree.tree_flatten(tree)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    copies: dict[int, torch.Tensor] = {}
    by_storage = defaultdict[int, list[torch.Tensor]](list)
    with ordinary_tensors():
        for key, tensor in tensors.items():
            if tensor.is_meta or is_fake(tensor):
                continue
            if is_ordinary(tensor) and type(tensor) in (torch.Tensor, torch.nn.Parameter):
                by_storage[storage_identity(tensor.untyped_storage())].append(tensor)
            else:
                copies[key] = tensor.detach().clone()
        for views in by_storage.values():
            copies.update(zip(map(id, views), _copied_views(views), strict=True))
    return pytree.tree_unflatten([copies.get(id(leaf), leaf) for leaf in leaves], spec)


def _copied_views(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy tensors of one storage, without the rest of it, which may be a whole data set."""
    memory = whole_storage(tensors[0])
    allowed = _SLACK_BYTES + 2 * sum(tensor.nbytes for tensor in tensors)
    start = 0
    end = len(memory)
    if end > allowed:
        start = min(int(t.storage_offset()) * t.element_size() for t in tensors)
        start -= start % _ALIGNMENT
        end = max(map(_end_of, tensors))
    if end - start > allowed:
        return [tensor.detach().clone() for tensor in tensors]
    memory = memory[start:end].clone()
    copies = []
    for tensor in tensors:
        view = View.of(tensor)
        view = replace(view, offset=view.offset - start // view.dtype.itemsize)
        copies.append(view.on(memory, Role.of(tensor)))
    return copies


def _end_of(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return (int(tensor.storage_offset()) + span) * tensor.element_size()
