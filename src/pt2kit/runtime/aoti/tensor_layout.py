"""The dtypes, devices and strides that compiled code takes for granted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pt2kit.checks import Checked
from pt2kit.errors import UnsupportedError
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.input_sizes import refuse_input
from pt2kit.objects.views import is_ordinary
from pt2kit.runtime.inputs import require_dtype
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import overlaps, span_of
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import evaluate_size, linear_form, normal_form, symbols_in, to_infix

#: The place of a tensor that must be copied, and the strides of its copy.
Repair = tuple[int, Sequence[int]]


class _Slot(NamedTuple):
    label: str
    dtype: torch.dtype
    device: torch.device
    sizes: list[Expr]
    strides: list[Expr]


class ShortSize(NamedTuple):
    label: str
    value: int
    symbols: list[str]


class TensorLayouts:
    """Checks the dtypes, devices and strides of tensors that `InputChecker` has passed."""

    def __init__(self, checked: Checked, device: torch.device) -> None:
        #: Where the tensors are among the leaves.
        self.places: list[int] = []
        self._slots: list[_Slot] = []
        for place, given in enumerate(checked.user_inputs):
            if isinstance(meta := given.description, TensorMeta):
                dtype = torch_dtype(DTYPE_BY_CODE[meta.dtype])
                sizes, strides = (
                    [normal_form(checked.size_of(number)) for number in numbers]
                    for numbers in (meta.sizes, meta.strides)
                )
                to = CPU if meta.device.type == "cpu" else device
                self.places.append(place)
                self._slots.append(_Slot(given.label, dtype, to, sizes, strides))

    def repairs(self, tensors: list[torch.Tensor]) -> list[Repair]:
        """The tensors to copy with other strides. Raises `InputError` if no copy would do."""
        for slot, tensor in zip(self._slots, tensors, strict=True):
            _check_tensor(slot, tensor)
        values = self.values(tensors)
        repairs: list[Repair] = []
        for number, (slot, tensor) in enumerate(zip(self._slots, tensors, strict=True)):
            for tree, stride in zip(slot.strides, tensor.stride(), strict=True):
                if tree.op == "Symbol":  # If no size has set it, the code reads it from here.
                    values.setdefault(tree, stride)
            strides = [_stride(tree, values, slot.label) for tree in slot.strides]
            if has_strides(tensor, strides):
                continue
            if overlaps(tensor.shape, strides):
                refuse_input(
                    f"{slot.label} must have the strides {strides} of an expanded tensor, "
                    f"not {list(tensor.stride())}"
                )
            repairs.append((number, strides))
        return repairs

    def values(self, tensors: list[torch.Tensor]) -> dict[Expr, int]:
        """The values of the sizes, and of the symbols that they are made of."""
        values: dict[Expr, int] = {}
        for slot, tensor in zip(self._slots, tensors, strict=True):
            for tree, size in zip(slot.sizes, tensor.shape, strict=True):
                _bind(tree, size, values)
        return values

    def short_sizes(self, values: dict[Expr, int]) -> list[ShortSize]:
        """The dynamic sizes that are below 2, or are made of a symbol that is."""
        found = []
        for slot in self._slots:
            for dim, tree in enumerate(slot.sizes):
                names = symbols_in(tree)
                roots = [values.get(Expr("Symbol", (name, ())), 2) for name in names]
                if names and min(values[tree], *roots) < 2:
                    found.append(ShortSize(f"{slot.label}.shape[{dim}]", values[tree], names))
        return found


def _check_tensor(slot: _Slot, tensor: torch.Tensor) -> None:
    if not is_ordinary(tensor):
        refuse_input(f"{slot.label} must be a plain dense tensor")
    require_dtype(slot.label, tensor, slot.dtype)
    if tensor.device != slot.device:
        refuse_input(f"{slot.label} must be on {slot.device}, not on {tensor.device}")


def _bind(tree: Expr, size: int, values: dict[Expr, int]) -> None:
    values[tree] = size
    if (line := linear_form(tree)) and (root := line.solve(size)) is not None:
        values.setdefault(Expr("Symbol", (line.symbol, ())), root)


def _stride(tree: Expr, values: dict[Expr, int], label: str) -> int:
    try:
        return max(evaluate_size(tree, values), 0)
    except (LookupError, ArithmeticError):
        raise UnsupportedError(
            f"The compiled code takes {label} with the stride {to_infix(tree)}, which cannot be "
            "worked out for this call.",
            "Export the program with contiguous sample inputs.",
        ) from None


def has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether code that assumes `strides` reads the tensor's values."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    found = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or own == wanted for size, own, wanted in found)


def restrided(tensor: torch.Tensor, strides: Sequence[int], device: torch.device) -> torch.Tensor:
    """A copy. Where `strides` overlap, the tensor must have them already."""
    tensor = tensor.detach()
    if not overlaps(tensor.shape, strides):
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        return copy.copy_(tensor)
    span = span_of(tensor.shape, strides)
    return tensor.as_strided((span,), (1,)).to(device, copy=True).as_strided(tensor.shape, strides)


def can_overwrite(target: object, tensor: torch.Tensor) -> bool:
    if not (isinstance(target, torch.Tensor) and is_ordinary(target)) or target.is_meta:
        return False
    if (target.dtype, target.shape) != (tensor.dtype, tensor.shape):
        return False
    return not overlaps(target.shape, target.stride()) or has_strides(tensor, target.stride())


def overwrite(target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copy into `target`. Where its strides overlap, `tensor` must have them too."""
    target = target.detach()
    tensor = tensor.detach()
    if overlaps(target.shape, target.stride()):
        span = span_of(target.shape, target.stride())
        target = target.as_strided((span,), (1,))
        tensor = tensor.as_strided((span,), (1,))
    target.copy_(tensor)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compare as ``torch.equal`` does, but also NaN and every dtype."""
    flat = (
        torch.empty(t.shape, dtype=t.dtype, device=a.device).copy_(t.detach()).view(-1)
        for t in (a, b)
    )
    return torch.equal(*(t.view(torch.uint8) for t in flat))
