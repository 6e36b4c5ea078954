"""Checks the ranks and sizes of a call's flat inputs against what the program expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from pt2kit.errors import InputError
from pt2kit.plans.expectations import Dynamic, Expectations


def refuse_input(problem: str) -> NoReturn:
    remedy = "Pass inputs like those it was exported for, or export it again."
    raise InputError(f"{problem}.", remedy)


def check_sizes(expected: Expectations, leaves: Sequence[Any]) -> None:
    labels = expected.labels
    for leaf, rank, fixed in expected.tensors:
        tensor = leaves[leaf]
        if not isinstance(tensor, torch.Tensor):
            refuse_input(f"{labels[leaf]} must be a tensor, not {type(tensor).__name__}")
        shape = tensor.shape
        if len(shape) != rank:
            refuse_input(f"{labels[leaf]} must have {rank} dimensions, not {len(shape)}")
        for dim, size in fixed:
            if shape[dim] != size:
                refuse_input(f"{labels[leaf]}.shape[{dim}] must be {size}, not {shape[dim]}")
    if expected.dynamic:
        _check_dynamic(expected.dynamic, leaves)


def _check_dynamic(sizes: Sequence[Dynamic], leaves: Sequence[Any]) -> None:
    seen: dict[object, tuple[int, Dynamic, int]] = {}
    for size in sizes:
        value = leaves[size.leaf] if size.dim is None else leaves[size.leaf].shape[size.dim]
        if not isinstance(value, (int, torch.SymInt)):
            refuse_input(f"{size.label} must be an int, not {type(value).__name__}")
        if size.low is not None and value < size.low:
            refuse_input(f"{size.label} is {value}, but {size.name} must be at least {size.low}")
        if size.high is not None and value > size.high:
            refuse_input(f"{size.label} is {value}, but {size.name} must be at most {size.high}")
        root = size.line.solve(value) if size.line is not None and size.is_derived else value
        if root is None:
            refuse_input(f"{size.label} is {value}, which is not of the form {size.name}")
        first, other, other_value = seen.setdefault(size.key, (root, size, value))
        if root != first:
            refuse_input(
                f"{size.label} ({size.name}) is {value}, which does not fit "
                f"{other.label} ({other.name}) being {other_value}"
            )
