"""Weights that a module shows and its code does not read, since the compiler used their values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

import torch

from pt2kit.compat.eager import lazy_clone, storage_address
from pt2kit.objects.views import inner_tensors, is_ordinary, named_inner_tensors
from pt2kit.runtime.aoti.tensor_layout import same_bits
from pt2kit.runtime.weight_slots import Slot

_WORTH_SHARING: Final = 1 << 12
_LITERAL = re.compile(r"static_cast<[\w:]+>\((-?[0-9][0-9.e+-]*|true|false)L*\)")


class WeightSource(NamedTuple):
    """The module's slot that holds a weight, and which inner tensor it is of a subclass."""

    slot: int
    part: int | None

    def pick(self, weights: list[Any]) -> Any:
        value = weights[self.slot]
        return value if self.part is None else list(inner_tensors(value))[self.part]


def sources_in(slots: Iterable[Slot], values: Iterable[Any]) -> dict[str, WeightSource]:
    """Where each plain tensor lies, by the name that the compiler gives it."""
    return {
        name: WeightSource(slot, None if tensor is value else part)
        for slot, (weight, value) in enumerate(zip(slots, values, strict=True))
        for part, (name, tensor) in enumerate(named_inner_tensors(weight.name, value).items())
        if is_ordinary(tensor) and not tensor.is_meta
    }


class BakedWeights:
    """Notices a change to one of them, however it was made."""

    def __init__(self, baked: Mapping[str, WeightSource], weights: list[Any]) -> None:
        self._baked = baked
        self._values = {name: _snapshot(source.pick(weights)) for name, source in baked.items()}

    def changed(self, weights: list[Any]) -> str | None:
        """The name of one that no longer has the values that the code computes with."""
        for name, source in self._baked.items():
            if not has_values(source.pick(weights), self._values[name]):
                return name
        return None


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Copy it. A large copy shares memory until a write, so an equal address shows equal values."""
    if tensor.numel() < _WORTH_SHARING:
        return tensor.detach().clone()
    tensor.data = tensor.detach().clone()  # torch can share only memory that it allocated.
    return lazy_clone(tensor.detach())


def has_values(tensor: Any, values: Any) -> bool:
    if tensor is values:
        return True
    if not (is_ordinary(tensor) and is_ordinary(values)):
        return False
    if (tensor.dtype, tensor.shape, tensor.device) != (values.dtype, values.shape, values.device):
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # Reading a value would end the capture.
    if _place(tensor) == _place(values):
        return True
    try:
        return torch.equal(tensor, values) or same_bits(tensor, values)
    except NotImplementedError:
        return same_bits(tensor, values)


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return storage_address(tensor), tensor.storage_offset(), tensor.stride(), tensor.is_neg()


def literals_in(sources: Iterable[str]) -> set[float]:
    """The numbers that the kernels compute with."""
    found = set()
    for text in {text for source in sources for text in _LITERAL.findall(source)}:
        try:
            found.add(float({"true": "1", "false": "0"}.get(text, text)))
        except ValueError:
            continue
    return found
