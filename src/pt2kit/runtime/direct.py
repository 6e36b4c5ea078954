"""A call that goes from a module's own tables straight to ``cpp/src/python/direct.cpp``."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pt2kit.compat.eager import tensor_entry_points
from pt2kit.runtime.weight_slots import WeightSlots

#: From a module and its leaves to the results. False asks for the ordinary route, and True says
#: that the call has failed.
DirectCall = Callable[[torch.nn.Module, list[Any]], Any]
_FUNCTION = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object
)


class DirectPlan(NamedTuple):
    code_address: int
    wrap_address: int
    address_name: str
    tensor_type: type
    parameter_type: type
    #: Each lookup finds one more object, after the module itself.
    keys: tuple[str, ...]
    #: The object that each key is an item of, or the complement of one that it is an attribute of.
    sources: bytes
    #: The objects that the code takes.
    weights: bytes
    has_state: bool


def direct_call(
    runner: Any, slots: WeightSlots, taken: Sequence[int], has_state: bool
) -> DirectCall | None:
    """Make the call for a runner that takes these slots. The caller keeps `runner` alive."""
    if (entry_points := tensor_entry_points()) is None:
        return None
    wrap_address, address_name = entry_points
    lookups: dict[tuple[int, str], int] = {}
    weights = array("i")
    for slot in taken:
        found = 0
        for table, name in slots.way_to(slot):
            found = lookups.setdefault((~found, table), len(lookups) + 1)
            found = lookups.setdefault((found, name), len(lookups) + 1)
        weights.append(found)
    function_address, code_address = runner.addresses()
    plan = DirectPlan(
        code_address=code_address,
        wrap_address=wrap_address,
        address_name=address_name,
        tensor_type=torch.Tensor,
        parameter_type=torch.nn.Parameter,
        keys=tuple(key for _, key in lookups),
        sources=array("i", [source for source, _ in lookups]).tobytes(),
        weights=weights.tobytes(),
        has_state=has_state,
    )
    return functools.partial(_FUNCTION(function_address), plan)
