"""The inputs that are not tensors, for a build that has them in its code and does not list them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from pt2kit.errors import InputError, Remedy, quote
from pt2kit.runtime.aoti.baked_weights import literals_in
from pt2kit.runtime.aoti.cache import Library

_WHOLE_NUMBER = re.compile(r"(?<![\w.])(\d{1,19})(?:L|\b(?!\.))")
_DECIMAL = re.compile(r"(?<![\w.])\d+(?:\.\d+(?:e[+-]?\d+)?|e[+-]?\d+)")
#: Such a number may name a dimension, which leaves no trace in the code.
_MOST_DIMENSIONS = 4
UNCHECKED_CALLS = "unchecked_calls"
PACKAGE_OR_TRUST = Remedy(
    "Package the build with its exported program or, if you know that the calls suit it, pass "
    "{trust}.",
    trust={UNCHECKED_CALLS},
)


class ConstantInputs:
    """Looks for the first call's values in the source, and holds every later call to them."""

    def __init__(self, library: Library, where: str, trusts_caller: bool) -> None:
        self._library = library
        self._where = where
        self._trusts_caller = trusts_caller
        self._first: dict[int, Any] | None = None

    def check(self, leaves: list[Any], labels: list[str]) -> None:
        given = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        if self._first is None:
            if not self._trusts_caller:
                self._look_up({labels[at]: value for at, value in given.items()})
            self._first = given
        for at, value in self._first.items():
            leaf = leaves[at]
            is_nan = isinstance(leaf, float) and math.isnan(leaf)
            if at not in given or not (leaf == value or (is_nan and value != value)):
                raise InputError(
                    f"{labels[at]} is compiled into the code, so it must be {quote(value)} as in "
                    f"the first call, not {quote(leaf)}.",
                    "Export the program again with that value, or with a tensor there.",
                )

    def _look_up(self, values: dict[str, Any]) -> None:
        if (label := number_not_in(self._library, values)) is not None:
            problem = f"{label} is {values[label]}, and the compiled code has no such number"
            raise InputError(f"{self._where}: {problem}.", PACKAGE_OR_TRUST)
        if unseen := [label for label, value in values.items() if not self._shows(value)]:
            problem = f"does not record what it was compiled with for {quote(unseen)}"
            raise InputError(f"{self._where}: {problem}.", PACKAGE_OR_TRUST)

    def _shows(self, value: Any) -> bool:
        """Tell whether the code bears out a value that it does not contradict."""
        if not isinstance(value, int | float):
            return value is None
        if abs(value) in (0, 1):  # Any code has these, and the compiler drops a product with 1.
            return False
        literals = literals_in(_model_code(self._library))
        if _is_among(value, literals):
            return True
        return _leaves_a_trace(value) and value > 0 and not _is_among(-value, literals)


def number_not_in(library: Library, values: Mapping[str, Any]) -> str | None:
    """The key of a number that would show in the source had it been compiled in, and does not."""
    numbers = {label: value for label, value in values.items() if _leaves_a_trace(value)}
    if not numbers:
        return None
    texts = _model_code(library)
    decimals = {abs(number) for number in literals_in(texts)}
    decimals.update(float(number) for text in texts for number in _DECIMAL.findall(text))
    whole = {int(number) for text in texts for number in _WHOLE_NUMBER.findall(text)}
    for label, value in numbers.items():
        is_whole = isinstance(value, int) and abs(value) in whole
        if not is_whole and not _is_among(abs(value), decimals):
            return label
    return None


def _model_code(library: Library) -> list[str]:
    # Up to that function, the wrapper is much the same for every model.
    bodies = (source.rpartition("::run_impl(")[2] for source in library.sources())
    return [body.partition("// Compile cmd")[0] for body in bodies]


def _leaves_a_trace(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) > _MOST_DIMENSIONS


def _is_among(value: float, numbers: set[float]) -> bool:
    """Whether it is there, or its inverse is, since the compiler makes a division a product."""
    forms = (value, 1 / value) if value else (value,)
    return any(math.isclose(form, number, rel_tol=1e-6) for form in forms for number in numbers)
