"""The modules that were loaded together, in all their sessions. They have one set of weights."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pt2kit.compat.eager import apply_to_weights, storage_identity
from pt2kit.errors import UnsupportedError
from pt2kit.objects.views import (
    View,
    inner_tensors,
    is_ordinary,
    like,
    memory_of,
    view_key,
    whole_storage,
)
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.weight_slots import WeightSlots

Convert = Callable[[torch.Tensor], torch.Tensor]


class FamilyMember(torch.nn.Module):
    """The part of a module that its family works on."""

    _slots: WeightSlots
    _runtime: Runtime
    _family: Family


class Family:
    """Whatever replaces a weight goes through here, so that what was shared stays shared."""

    def __init__(self) -> None:
        self._members, self._lock = weakref.WeakSet[FamilyMember](), threading.Lock()
        self._owned = weakref.WeakSet[torch.UntypedStorage]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Family, ()  # Each module that is unpickled with it joins it.

    def add(self, module: FamilyMember) -> None:
        with self._lock:
            self._members.add(module)

    def members(self) -> list[FamilyMember]:
        with self._lock:
            return list(self._members)

    def state_of(self, module: FamilyMember) -> dict[int, Any]:
        """By slot, the values that this module or another may write to."""
        return state_among([module], written_memory(self.members()))[0]

    def substitute(self, pairs: Iterable[tuple[Any, Any]], modules: Iterable[FamilyMember]) -> None:
        """Where `modules` have the first of a pair, or the same view, give them the second."""
        new = {view_key(pair[0]): pair for pair in pairs}
        for module in modules if new else ():
            values = {}
            for slot, own in enumerate(module._slots.read(module)):
                if own is not None and (pair := new.get(view_key(own))):
                    values[slot] = pair[1] if own is pair[0] else like(own, pair[1].detach())
            module._slots.write(module, values)

    def follow(self) -> None:
        """Tell every runtime that weights have changed."""
        for module in self.members():
            with module._runtime.turn():
                module._runtime.follow(module._slots.read(module))

    def own(self, values: Iterable[Any]) -> None:
        """Note memory that was made for these modules, and that no caller has lent."""
        parts = (part for value in values for part in inner_tensors(value) if is_ordinary(part))
        with self._lock:
            self._owned.update(part.untyped_storage() for part in parts)

    def owns(self, tensor: torch.Tensor) -> bool:
        """False too once it has gone to memory that other processes see."""
        is_shared = tensor.is_cpu and tensor.is_shared()
        return not is_shared and tensor.untyped_storage() in self._owned

    def move_graphs(self, move: Callable[[torch.device], torch.device]) -> None:
        members = self.members()
        runtimes = {id(module._runtime): module._runtime for module in members}
        moved = {key: runtime.moved(move) for key, runtime in runtimes.items()}
        for module in members:
            module._runtime = moved[id(module._runtime)]

    def convert(self, convert: Convert) -> None:
        """``to`` and its relatives. A constant changes its device, and never its dtype."""
        members = self.members()
        for module in members:
            module._runtime.check_dtypes(lambda dtype: _probe(convert, dtype).dtype)
        converter = _Converter(convert, members)
        constants = [
            {
                slot: converter(value, is_cast=False)
                for slot, value in enumerate(module._slots.read(module))
                if module._slots.weights[slot].is_constant and isinstance(value, torch.Tensor)
            }
            for module in members
        ]
        self.move_graphs(lambda device: _probe(convert, device=device).device)
        for module, values in zip(members, constants, strict=True):
            apply_to_weights(module, converter)
            module._slots.write(module, values)


def written_memory(modules: Iterable[FamilyMember]) -> set[int]:
    memory: set[int] = set()
    for module in modules:
        if written := module._runtime.written:
            pairs = zip(module._slots.weights, module._slots.read(module), strict=True)
            memory.update(*(memory_of(value) for weight, value in pairs if weight.name in written))
    return memory


def state_among(modules: Iterable[FamilyMember], memory: set[int]) -> list[dict[int, Any]]:
    """For each module, by slot, the values that lie in `memory`."""
    tables = (module._slots.read(module) if memory else () for module in modules)
    return [{at: v for at, v in enumerate(values) if memory & memory_of(v)} for values in tables]


def _probe(convert: Convert, dtype: Any = torch.float32, device: Any = "cpu") -> torch.Tensor:
    return convert(torch.empty(0, dtype=dtype, device=device))


class _Converter:
    """Converts each view once, and state as whole storages, so that its views stay views."""

    def __init__(self, convert: Convert, members: list[FamilyMember]) -> None:
        self._convert = convert
        self._views: dict[int, set[View]] = {}
        #: The storages of state that the eager model has as a parameter or a buffer.
        self._cast: set[int] = set()
        #: Each with its original, so that no other takes the identity of that.
        self._done: dict[object, tuple[Any, torch.Tensor]] = {}
        for module, state in zip(
            members, state_among(members, written_memory(members)), strict=True
        ):
            for slot, value in state.items():
                if is_ordinary(value):
                    key = storage_identity(value.untyped_storage())
                    self._views.setdefault(key, set()).add(View.of(value))
                    self._cast.update(() if module._slots.weights[slot].is_constant else [key])

    def __call__(self, tensor: torch.Tensor, is_cast: bool = True) -> torch.Tensor:
        if not is_ordinary(tensor):
            return self._once((id(tensor), is_cast), tensor, is_cast)
        key, view = storage_identity(tensor.untyped_storage()), View.of(tensor)
        is_cast, views = is_cast or key in self._cast, self._views.get(key, ())
        if len({other[:5] for other in views}) < 2:
            return self._once((key, view[:5], is_cast), tensor, is_cast)
        dtypes = {other.dtype for other in views}
        if is_cast and len(dtypes) > 1 and any(_probe(self._convert, d).dtype != d for d in dtypes):
            problem = f"The state is one storage viewed as {sorted(map(str, dtypes))}."
            raise UnsupportedError(problem, "Cast the model before exporting it.")
        whole = whole_storage(tensor, tensor.dtype if len(dtypes) == 1 else torch.uint8)
        memory = self._once(key, whole, is_cast)
        if storage_identity(memory.untyped_storage()) == key:
            return tensor
        dtype = memory.dtype if len(dtypes) == 1 else view.dtype
        return view._replace(dtype=dtype, is_parameter=False, requires_grad=False).on(memory)

    def _once(self, key: object, tensor: torch.Tensor, is_cast: bool) -> torch.Tensor:
        if key not in self._done:
            original = tensor.untyped_storage() if is_ordinary(tensor) else tensor
            self._done[key] = original, self._convert(tensor) if is_cast else self._moved(tensor)
        return self._done[key][1]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        device = _probe(self._convert, device=tensor.device).device
        if tensor.is_meta and device != tensor.device:
            raise UnsupportedError(
                "The program has constants, which were left on meta and are in no state dict.",
                "Load it without map_location='meta'.",
            )
        return tensor.to(device)
