"""The dtypes, devices and strides that compiled code takes for granted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, NoReturn

import torch

from pt2kit.archive.builds.generated_cpp import CompiledInput
from pt2kit.checks import Checked
from pt2kit.compat.eager import has_own_dispatch
from pt2kit.errors import InputError, UnsupportedError
from pt2kit.objects.devices import torch_dtype
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import SymInt
from pt2kit.schema.values import overlaps
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import integer, linear_form, normal_form, to_infix

#: The place of a tensor that must be copied, and the strides of its copy.
Repair = tuple[int, Sequence[int]]

_FUNCTIONS: Final[dict[str, Callable[[list[int]], int]]] = {
    "Add": sum,
    "Mul": math.prod,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda pair: pair[0] // pair[1]),
    **dict.fromkeys(("Mod", "PythonMod"), lambda pair: pair[0] % pair[1]),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda pair: pair[0] ** range(64)[pair[1]]),
}


class _Slot(NamedTuple):
    label: str
    dtype: torch.dtype
    device: torch.device
    sizes: list[Expr]
    strides: list[Expr]
    #: The compiler may have narrowed what the program allows.
    compiled: CompiledInput


class TensorLayouts:
    """For tensors that `InputChecker` has passed: dtypes, devices and strides."""

    def __init__(
        self,
        checked: Checked,
        labels: list[str],
        compiled: list[CompiledInput] | None,
        device: torch.device,
    ) -> None:
        def tree(size: SymInt) -> Expr:
            if size.as_expr is None:
                return integer(size.as_int or 0)
            return normal_form(checked.sizes[size.as_expr.expr_str])

        metas = checked.model.program.graph_module.graph.tensor_values
        #: Where the tensors are among the leaves.
        self.places = [at for at, arg in enumerate(checked.user_inputs) if "as_tensor" in arg]
        self._slots: list[_Slot] = []
        for number, place in enumerate(self.places):
            meta = metas[checked.user_inputs[place]["as_tensor"].name]
            self._slots.append(
                _Slot(
                    labels[place],
                    torch_dtype(DTYPE_BY_CODE[meta.dtype]),
                    torch.device("cpu") if meta.device.type == "cpu" else device,
                    list(map(tree, meta.sizes)),
                    list(map(tree, meta.strides)),
                    compiled[number] if compiled and number < len(compiled) else CompiledInput(),
                )
            )

    def repairs(self, tensors: list[torch.Tensor]) -> list[Repair]:
        """Raises `InputError` for what no copy can fix."""
        values: dict[Expr, int] = {}
        for slot, tensor in zip(self._slots, tensors, strict=True):
            _check_tensor(slot, tensor)
            for tree, size in zip(slot.sizes, tensor.shape, strict=True):
                _bind(tree, size, values)
        repairs: list[Repair] = []
        for number, (slot, tensor) in enumerate(zip(self._slots, tensors, strict=True)):
            for tree, stride in zip(slot.strides, tensor.stride(), strict=True):
                if tree.op == "Symbol":  # If no size has set it, the code reads it from here.
                    values.setdefault(tree, stride)
            strides = [_stride(tree, values, slot.label) for tree in slot.strides]
            if has_strides(tensor, strides):
                continue
            if overlaps(tensor.shape, strides):
                _refuse(
                    f"{slot.label} must have the strides {strides} of an expanded tensor, "
                    f"not {list(tensor.stride())}"
                )
            repairs.append((number, strides))
        return repairs


def _check_tensor(slot: _Slot, tensor: torch.Tensor) -> None:
    label, compiled = slot.label, slot.compiled
    if not is_ordinary(tensor):
        _refuse(f"{label} must be a plain dense tensor")
    if tensor.dtype != slot.dtype:
        _refuse(f"{label} must be {slot.dtype}, not {tensor.dtype}")
    if tensor.device != slot.device:
        _refuse(f"{label} must be on {slot.device}, not on {tensor.device}")
    for dim, size in enumerate(tensor.shape):
        low, high = compiled.lows.get(dim, 0), compiled.highs.get(dim, size)
        if isinstance(fixed := compiled.sizes.get(dim), int) and size != fixed:
            _refuse(f"{label}.shape[{dim}] must be {fixed}, not {size}")
        # As in a program, a size may be 0 or 1 unless its range starts above 2.
        if size > high or (size < low and low > 2):
            bound = f"at most {high}" if size > high else f"at least {low}"
            _refuse(f"{label}.shape[{dim}] is {size}, but must be {bound}")


def _bind(tree: Expr, size: int, values: dict[Expr, int]) -> None:
    values[tree] = size
    if (line := linear_form(tree)) and (root := line.solve(size)) is not None:
        values.setdefault(Expr("Symbol", (line.symbol, ())), root)


def _stride(tree: Expr, values: dict[Expr, int], label: str) -> int:
    def value(node: Any) -> int:
        if node.op == "Integer":
            return node.args[0]
        return values[node] if node in values else _FUNCTIONS[node.op](list(map(value, node.args)))

    try:
        return max(value(tree), 0)
    except (LookupError, ArithmeticError):
        raise UnsupportedError(
            f"The compiled code takes {label} with the stride {to_infix(tree)}, which cannot be "
            "worked out for this call. Export the program with contiguous sample inputs."
        ) from None


def _refuse(problem: str) -> NoReturn:
    raise InputError(f"{problem}. Pass inputs like those it was compiled for, or compile it again.")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its sizes and strides lead to its values."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and not has_own_dispatch(tensor)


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
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).to(device, copy=True).as_strided(tensor.shape, strides)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike ``torch.equal``, it holds for NaN and for every dtype."""
    flat = (
        torch.empty(t.shape, dtype=t.dtype, device=a.device).copy_(t.detach()).view(-1)
        for t in (a, b)
    )
    return torch.equal(*(t.view(torch.uint8) for t in flat))
