"""Weights that were loaded without values, from which a call must not make up an answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch

from pt2kit.checks import Checked
from pt2kit.checks.unused import unused_weights
from pt2kit.errors import InputError, quote
from pt2kit.objects.devices import META, Placement
from pt2kit.objects.views import is_ordinary, whole_storage
from pt2kit.schema.arguments import value_name

Convert = Callable[[torch.Tensor], torch.Tensor]
#: What the memory from ``to_empty`` is filled with. It shows a write of any kind, ``.data`` too.
_UNSET: Final = 0xA5
_SAMPLED_BYTES: Final = 64


class BlankWeights:
    def __init__(self, checked: Checked, placement: Placement, names: Sequence[str]) -> None:
        """`names` are those of the weights that were loaded on ``meta``."""
        unused = unused_weights(checked)
        self.names = [name for name in names if name not in unused]
        self._where = checked.model.where
        results = [value_name(output.arg) for output in checked.outputs if output.is_for_caller]
        metas = [checked.graph.tensor_values.get(name or "") for name in results]
        self._results_on_meta = [
            place
            for place, meta in enumerate(metas)
            if meta is not None and placement(meta.device) == META
        ]

    def still_blank(self, weights: Mapping[str, Any]) -> list[str]:
        """List those on ``meta``. Raises for one that ``to_empty`` gave memory and no values."""
        for name, weight in weights.items():
            if _is_unset(weight):
                raise InputError(
                    f"{self._where}: the weight {quote(name)} has had no values since to_empty.",
                    "Give it some. A state dict leaves out the buffers that are not persistent.",
                )
        return [name for name, weight in weights.items() if getattr(weight, "is_meta", False)]

    def check(self, weights: Mapping[str, Any], results: Sequence[Any]) -> None:
        """Raise unless the call's `results` came from real values, or hold none themselves.

        Some of torch's kernels take a weight on ``meta``, and return whatever was in memory.
        """
        # A graph that was traced on real devices may depend on the weight in any result.
        doubtful = [results[place] for place in self._results_on_meta] or results
        is_real = any(isinstance(one, torch.Tensor) and not one.is_meta for one in doubtful)
        if is_real:
            self.require_values(weights)

    def require_values(self, weights: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            if getattr(weight, "is_meta", False):
                raise InputError(
                    f"{self._where}: the weight {quote(name)} is on meta, so it has no values to "
                    "compute with.",
                    "Give it some with load_state_dict(..., assign=True), or fill the archive "
                    "first.",
                )


def blank_weights(
    checked: Checked, placement: Placement, weights: Mapping[str, Any]
) -> BlankWeights | None:
    """Find the blanks among `weights`, which are by their saved names, if there are any."""
    names = [name for name, value in weights.items() if getattr(value, "is_meta", False)]
    return BlankWeights(checked, placement, names) if names else None


def marking_unset(convert: Convert) -> Convert:
    """Wrap ``to_empty``'s function to keep the values that there are, and mark the rest."""

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        result = convert(tensor)
        if result is tensor or result.is_meta or not is_ordinary(result):
            return result
        if tensor.is_meta:
            whole_storage(result).fill_(_UNSET)
            return result
        return result.copy_(tensor)

    return converted


def _is_unset(tensor: Any) -> bool:
    """Whether nothing has written to the start of a tensor since it was marked."""
    if not is_ordinary(tensor) or tensor.is_meta or not tensor.numel():
        return False
    start = tensor.storage_offset() * tensor.itemsize
    count = min(tensor.nbytes if tensor.is_contiguous() else tensor.itemsize, _SAMPLED_BYTES)
    memory = whole_storage(tensor)
    return bool((memory[start : start + count] == _UNSET).all())
