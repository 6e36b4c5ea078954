"""The modules that hold a program's weights: what is assigned to one reaches all that share it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Final, NoReturn

import msgspec
import torch

from pt2kit.compat.eager import submodules_of, weight_table
from pt2kit.errors import UnsupportedError, quote
from pt2kit.runtime.family import Family
from pt2kit.runtime.weight_slots import WeightSlots

#: The attribute that has a holder's `Place`. `safe_path` gives no weight a name of this form.
_PLACE: Final = "__pt2kit_place__"


class Place(msgspec.Struct, frozen=True):
    """Where a holder lies. Sessions have a holder in common unless it has state."""

    family: Family
    slots: WeightSlots
    number: int


class WeightHolder(torch.nn.Module):
    """A loaded module or one of its submodules."""

    def __setattr__(self, name: str, value: Any) -> None:
        place: Place | None = vars(self).get(_PLACE)
        if place is None or not place.slots.has_name(place.number, name):
            return super().__setattr__(name, value)
        with _assigning(self, name, value):
            return super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        with _assigning(self, name, tensor):
            super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: Any) -> None:
        with _assigning(self, name, param):
            super().register_parameter(name, param)

    def add_module(self, name: str, module: Any) -> None:
        with _assigning(self, name, module):
            super().add_module(name, module)


class Submodule(WeightHolder):
    """A holder of weights that is never called, since the graph does its work."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(
            self, "it cannot be called", "Call the whole module, or export this part by itself."
        )

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(
            self,
            "a hook on it would never run",
            "Register it on the whole module, or on the model before that is exported.",
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_backward_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook

    def register_parameter(self, name: str, param: Any) -> None:
        """Register it, unless pruning or an old norm is at work, which would end in a hook."""
        place: Place = vars(self)[_PLACE]
        stem, _, ending = name.rpartition("_")
        table = getattr(self, weight_table("parameter"))
        is_new = not place.slots.has_name(place.number, name)
        is_norm = ending == "v" and stem not in table and f"{stem}_g" in table
        if is_new and place.slots.has_name(place.number, stem) and (ending == "orig" or is_norm):
            if is_norm:
                del table[f"{stem}_g"]
            table.setdefault(stem, param)
            _refuse(
                self,
                f"the hook that is to compute {quote(stem)} would never run",
                "Use torch.nn.utils.parametrize, or do it to the model before it is exported.",
            )
        super().register_parameter(name, param)


def _refuse(holder: Submodule, consequence: str, remedy: str) -> NoReturn:
    place: Place = vars(holder)[_PLACE]
    path = quote(place.slots.path_of(place.number))
    raise UnsupportedError(f"The submodule {path} only holds weights, so {consequence}.", remedy)


def fill_holders(root: WeightHolder, slots: WeightSlots, values: list[Any], family: Family) -> None:
    """Give a new module its submodules and weights."""
    for number, holder in enumerate(slots.fill(root, values, Submodule)):
        vars(holder)[_PLACE] = Place(family, slots, number)


def family_of(holder: WeightHolder) -> Family:
    return vars(holder)[_PLACE].family


@contextlib.contextmanager
def _assigning(holder: WeightHolder, name: str, value: Any) -> Iterator[None]:
    """Surround torch's own assignment, which checks the value and changes only `holder`."""
    place: Place | None = vars(holder).get(_PLACE)
    if place is None or not place.slots.has_name(place.number, name):
        yield
        return
    slots = place.slots
    slot = slots.slot_at(place.number, name)
    for member in place.family.members():
        if member.slots is not slots or slots.owner(member.module, place.number) is not holder:
            continue
        if slot is None and value is not submodules_of(holder).get(name):
            raise UnsupportedError(
                f"{member.runtime.where}: the graph does the work of the submodule {quote(name)}, "
                "so another in its place would never be called.",
                "Assign its weights, or replace it in the model before that is exported.",
            )
        if slot is not None and not _is_derived(holder, name, value, slots.weights[slot].kind):
            with place.family.assigning(member, slot, value):
                yield
            return
    yield  # Also for a copy that belongs to no module, such as a replica of ``DataParallel``.


def _is_derived(holder: WeightHolder, name: str, value: Any, kind: str) -> bool:
    """Whether a parametrization, or a hook of the whole module, now computes this weight."""
    if isinstance(getattr(type(holder), name, None), property):
        return True
    is_removed = kind == "parameter" and name not in getattr(holder, weight_table(kind))
    return is_removed and not isinstance(value, torch.nn.Parameter)
