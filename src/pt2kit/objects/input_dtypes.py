"""Refuses dtypes for which a graph would not give the eager model's answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pt2kit.checks import Checked, Input
from pt2kit.compat.tracing_state import run_at_trace_time
from pt2kit.errors import InputError, UnsupportedError, quote
from pt2kit.objects.devices import stored_dtype, torch_dtype
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DType
from pt2kit.schema.program import TensorMeta

_EXPORT_AGAIN = "export the model in the dtype that it is to run in"


class DtypeChecker:
    """Checks dtypes. Another width is promoted as in eager code, unless the graph fixes it.

    Another kind never is, since a model tells pixels from floats, or a mask from indices, by it.
    """

    def __init__(self, checked: Checked) -> None:
        self._checked = checked
        self._fixed: dict[DType, str | None] = {}
        #: The leaf of each tensor, and its dtype if this torch has that.
        self._expected: list[tuple[int, torch.dtype | None]] = []
        for leaf, given in enumerate(checked.user_inputs):
            if isinstance(given.description, TensorMeta):
                self._expected.append((leaf, getattr(torch, _dtype_of(given).name, None)))
        self._problem = run_at_trace_time(lambda leaf, dtype: self._problem_with(leaf, dtype))

    def has_tensors(self, leaves: Sequence[Any]) -> bool:
        return all(isinstance(leaves[leaf], torch.Tensor) for leaf, _ in self._expected)

    def check_inputs(self, leaves: Sequence[Any]) -> None:
        for leaf, dtype in self._expected:
            found = leaves[leaf].dtype
            if found != dtype and (problem := self._problem(leaf, found)):
                raise InputError(problem, f"Convert it as the model expects, or {_EXPORT_AGAIN}.")

    def promoted(self, leaves: Sequence[Any]) -> list[str]:
        """Name each input that has another dtype than the exported one, with that one."""
        return [
            f"{self._checked.user_inputs[leaf].label} as {dtype}"
            for leaf, dtype in self._expected
            if leaves[leaf].dtype != dtype
        ]

    def check_cast(self, cast: Callable[[torch.dtype], torch.dtype]) -> None:
        """Refuse to give the parameters and buffers these dtypes in place of the exported ones."""
        for dtype, name in weight_of_each_dtype(self._checked).items():
            self.check_weight(name, cast(dtype))

    def check_weight(self, name: str, dtype: torch.dtype) -> None:
        exported = _dtype_of(self._checked.weight_inputs[name])
        if stored_dtype(dtype) is not exported and (reason := self._what_fixes(exported)):
            raise UnsupportedError(
                f"{self._checked.model.where}: the weight {quote(name)} cannot go from "
                f"torch.{exported.name} to {dtype}, since {reason}.",
                f"Cast first, and {_EXPORT_AGAIN}.",
            )

    def _problem_with(self, leaf: int, dtype: torch.dtype) -> str:
        given = self._checked.user_inputs[leaf]
        exported = _dtype_of(given)
        problem = f"{given.label} must be torch.{exported.name}, not {dtype}"
        if stored_dtype(dtype).kind != exported.kind:
            return f"{problem}."
        reason = self._what_fixes(exported)
        return f"{problem}, since {reason}." if reason else ""

    def _what_fixes(self, dtype: DType) -> str | None:
        if dtype not in self._fixed:
            from pt2kit.plans.fixed_dtypes import what_fixes

            self._fixed[dtype] = what_fixes(self._checked, dtype)
        return self._fixed[dtype]


def weight_of_each_dtype(checked: Checked) -> dict[torch.dtype, str]:
    """Name one parameter or buffer of each dtype. Those are what ``to`` casts."""
    names = {
        given.description.dtype: name
        for name, given in reversed(checked.weight_inputs.items())
        if given.kind in ("parameter", "buffer") and isinstance(given.description, TensorMeta)
    }
    return {torch_dtype(DTYPE_BY_CODE[code]): name for code, name in names.items()}


def _dtype_of(tensor: Input) -> DType:
    assert isinstance(tensor.description, TensorMeta)
    return DTYPE_BY_CODE[tensor.description.dtype]
