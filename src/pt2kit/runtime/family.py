"""The modules that were loaded together, in all their sessions. They have one set of weights."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from pt2kit.compat.eager import apply_to_weights, storage_identity
from pt2kit.errors import UnsupportedError, quote
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.views import (
    Cloner,
    View,
    inner_tensors,
    is_ordinary,
    like,
    view_key,
    whole_storage,
)
from pt2kit.runtime.state import SessionState, StateUser, holding

Convert = Callable[[torch.Tensor], torch.Tensor]


class FamilyMember(StateUser):
    """The part of a module that its family works on."""

    _family: Family
    #: The weights from before, while ``load_state_dict`` assigns others. It shares them itself.
    _before_assigning: list[Any] | None = None


class Family:
    """Whatever replaces a weight goes through here, so that what was shared stays shared.

    With `are_runners`, ``load_constants`` changes one program, as with torch's own runners.
    """

    def __init__(self, *, are_runners: bool = False) -> None:
        self._are_runners = are_runners
        self._members, self._lock = weakref.WeakSet[FamilyMember](), ForkSafeLock()
        self._owned = weakref.WeakSet[torch.UntypedStorage]()

    def __reduce__(self) -> tuple[Any, ...]:
        # Each module that is unpickled with it joins it.
        return functools.partial(Family, are_runners=self._are_runners), ()

    def add(self, module: FamilyMember) -> None:
        with self._lock():
            self._members.add(module)
        if module._state is not None:
            module._state.add(module)

    def members(self) -> list[FamilyMember]:
        with self._lock():
            return list(self._members)

    def sharers(self, module: FamilyMember) -> list[FamilyMember]:
        """The modules that ``load_constants`` of this one reaches."""
        members = self.members()
        return [m for m in members if m._slots is module._slots] if self._are_runners else members

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Inside it no stateful module runs, in any session. Take it before any runtime's turn."""
        return holding(module._state for module in self.members())

    def state_of(self, module: FamilyMember) -> dict[int, Any]:
        """By slot, the values that this module or another may write to."""
        values = module._slots.read(module) if module._state_slots else []
        return {slot: values[slot] for slot in module._state_slots}

    @contextlib.contextmanager
    def assigning(self, module: FamilyMember, slot: int, value: Any) -> Iterator[None]:
        """Around an assignment to one module. State reaches its session, and a weight them all."""
        members = self.members()
        if any(member._before_assigning is not None for member in members):
            yield
            return
        state = module._state if slot in module._state_slots else None
        with holding(member._state for member in ([module] if state else members)):
            _refuse_untying(module, slot, value)
            _check_dtype(members, module._slots.held(module, slot), value)
            if state is not None and state.overlaps:
                _refuse_parting(module, state, slot, value)
            yield
            kind = module._slots.weights[slot].kind
            for other in state.users() if state else members:
                _give(other, module._slots.numbers[slot], value, kind)

    def share_parameters(self, module: FamilyMember, slots: Collection[int]) -> None:
        """Give every session the values of this module's state in `slots`, if they are parameters.

        Any other state belongs to one session, and goes only to those that have it on ``meta``.
        """
        values = self.state_of(module)
        given = {module._state_slots[slot]: values[slot] for slot in slots}
        kinds = {module._state_slots[slot]: module._slots.weights[slot].kind for slot in slots}
        for state in {member._state for member in self.members()} - {module._state}:
            if state is None:
                continue
            clone, filled = Cloner(), {}
            for key, own in state.values().items():
                if not isinstance(own, torch.Tensor) or given.get(key) is None:
                    continue
                if own.is_meta:
                    filled[key] = clone(given[key])
                elif kinds[key] == "parameter":
                    own.copy_(given[key])
            state.replace(filled)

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
        with self._lock():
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
            module._runtime.check_memory_format(convert)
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


def number_weights(
    modules: Iterable[FamilyMember], numbers: dict[object, int], *, is_alone: bool
) -> None:
    """Note which weights of new modules are one. `numbers` has those of their earlier relatives."""
    # Within one program, equal views are one object already, and that is quicker to tell.
    identify: Callable[[Any], object] = id if is_alone else view_key
    for module in modules:
        module._slots.numbers = [
            numbers.setdefault(object() if value is None else identify(value), len(numbers))
            for value in module._slots.read(module)
        ]


def _check_dtype(members: list[FamilyMember], old: Any, new: Any) -> None:
    """A weight of another dtype is a cast, which the graph must be able to follow."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old.dtype != new.dtype:
        for module in members:
            module._runtime.check_dtypes(lambda dtype: new.dtype if dtype == old.dtype else dtype)


def _refuse_untying(module: FamilyMember, slot: int, value: Any) -> None:
    """Export feeds all uses of tied weights from one of them, so the graph cannot untie them."""
    slots = module._slots
    for other, number in enumerate(slots.numbers):
        if number != slots.numbers[slot] or other == slot:
            continue
        if view_key(slots.held(module, other)) != view_key(value):
            raise UnsupportedError(
                f"{module._runtime.where}: {quote(slots.weights[slot].name)} is tied to "
                f"{quote(slots.weights[other].name)}, and the graph cannot untie them.",
                "Change both with copy_ or load_state_dict.",
            )


def _refuse_parting(module: FamilyMember, state: SessionState, slot: int, value: Any) -> None:
    """The views that are the same elements go with an assignment. Any other would stay behind."""
    number = module._slots.numbers[slot]
    moved = {
        key: value
        for user in state.users()
        for at, key in user._state_slots.items()
        if user._slots.numbers[at] == number
    }
    state.refuse_parted(state.values() | moved, module._runtime.where)


def _give(module: StateUser, number: int, value: Any, kind: str) -> None:
    """Put `value`, a weight of that `kind`, wherever the module has the weight `number`."""
    slots = module._slots
    for slot in (slot for slot, own in enumerate(slots.numbers) if own == number):
        own = slots.held(module, slot)
        if own is None:
            continue
        is_as_it_is = slots.weights[slot].kind == kind or not isinstance(value, torch.Tensor)
        slots.write(module, {slot: value if is_as_it_is else like(own, value.detach())})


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
        for module in members:
            for slot, value in module._family.state_of(module).items():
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
        view = view._replace(dtype=dtype, is_parameter=False, requires_grad=False)
        return self._done.setdefault((key, view), (memory, view.on(memory)))[1]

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
