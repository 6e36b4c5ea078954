"""Tensors in the memory layout that compiled code takes for granted."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pt2kit.bridge import compat_aoti


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its sizes and strides lead to its values."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and not compat_aoti.has_own_dispatch(tensor)


def has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether code that assumes `strides` reads the tensor's values."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    found = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or own == wanted for size, own, wanted in found)


def overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may lie at one address, as in an expanded tensor."""
    span = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1:
            if stride < span:
                return 0 not in sizes
            span += (size - 1) * stride
    return False


def restrided(tensor: torch.Tensor, strides: Sequence[int], device: torch.device) -> torch.Tensor:
    """A copy. Where `strides` overlap, the tensor must have them already."""
    tensor = tensor.detach()
    if not overlaps(tensor.shape, strides):
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        return copy.copy_(tensor)
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).to(device, copy=True).as_strided(tensor.shape, strides)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike ``torch.equal``, it holds for NaN and for every dtype."""
    flat = (
        torch.empty(t.shape, dtype=t.dtype, device=a.device).copy_(t.detach()).view(-1)
        for t in (a, b)
    )
    return torch.equal(*(t.view(torch.uint8) for t in flat))
