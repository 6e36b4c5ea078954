"""The modules that were loaded together, in all their sessions. They have one set of weights."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from pt2kit.compat.eager import apply_to_weights
from pt2kit.errors import UnsupportedError, quote
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.views import Cloner, inner_tensors, is_ordinary, like, view_key
from pt2kit.runtime.base import Convert
from pt2kit.runtime.state import ModuleState, SessionState, alive, holding


class Family:
    """Makes every replacement of a weight, so that what was shared stays shared.

    With `are_runners`, ``load_constants`` changes one program, as with torch's own runners.
    """

    def __init__(self, *, are_runners: bool = False) -> None:
        self._are_runners = are_runners
        self._lock = ForkSafeLock()
        self._members = weakref.WeakSet[ModuleState]()
        self._owned = weakref.WeakSet[torch.UntypedStorage]()

    def __reduce__(self) -> tuple[Any, ...]:
        # Each module that is unpickled with it joins it.
        return functools.partial(Family, are_runners=self._are_runners), ()

    def add(self, member: ModuleState) -> None:
        with self._lock():
            self._members.add(member)
        if member.session is not None:
            member.session.add(member)

    def members(self) -> Iterator[ModuleState]:
        with self._lock():
            return alive(list(self._members))

    def siblings(self, member: ModuleState) -> Iterator[ModuleState]:
        """The same program in all its sessions."""
        return (other for other in self.members() if other.slots is member.slots)

    def sharers(self, member: ModuleState) -> Iterator[ModuleState]:
        """The modules that ``load_constants`` of this one reaches."""
        return self.siblings(member) if self._are_runners else self.members()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Keep every stateful module waiting, in any session. Take it before any runtime's turn."""
        return holding(member.session for member in self.members())

    @contextlib.contextmanager
    def assigning(self, member: ModuleState, slot: int, value: Any) -> Iterator[None]:
        """Pass on the assignment made inside it: state to its session, and a weight to them all."""
        if any(other.before_assigning is not None for other in self.members()):
            yield
            return
        session = member.session if slot in member.state_slots else None
        with session.lock() if session else self.paused():
            _refuse_untying(member, slot, value)
            self.check_replacements([(member.held(slot), value)])
            if session is not None and session.overlaps:
                _refuse_parting(member, session, slot, value)
            yield
            others = session.users() if session else self.members()
            for other in others:
                _give(other, member.slots.numbers[slot], value, member.slots.weights[slot].kind)

    def check_replacements(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Refuse to replace weights by others whose dtype the graphs could not follow."""
        casts = {
            old.dtype: new.dtype
            for old, new in pairs
            if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
            if old.dtype != new.dtype
        }
        if casts:
            for member in self.members():
                member.runtime.check_dtypes(lambda dtype: casts.get(dtype, dtype))

    def share_parameters(self, member: ModuleState, slots: Collection[int]) -> None:
        """Give every session the values of this module's state in `slots`, if they are parameters.

        Any other state belongs to one session, and goes only to those that have it on ``meta``.
        """
        values = member.state_values()
        slot_of = {member.state_slots[slot]: slot for slot in slots if values[slot] is not None}
        sessions = {other.session for other in self.members()} - {member.session}
        for session in filter(None, sessions):
            clone = Cloner()
            filled = {}
            for key, own in session.values().items():
                if not isinstance(own, torch.Tensor) or key not in slot_of:
                    continue
                if own.is_meta:
                    filled[key] = clone(values[slot_of[key]])
                elif member.slots.weights[slot_of[key]].kind == "parameter":
                    own.copy_(values[slot_of[key]])
            session.replace(filled)

    def follow(self) -> None:
        """Tell every runtime that weights have changed."""
        for member in self.members():
            with member.runtime.turn():
                member.runtime.follow(member.weights())

    def own(self, values: Iterable[Any]) -> None:
        """Note memory that was made for these modules, and that no caller has lent."""
        parts = (part for value in values for part in inner_tensors(value) if is_ordinary(part))
        with self._lock():
            self._owned.update(part.untyped_storage() for part in parts)

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether its memory was noted with `own`, and no other process sees it."""
        is_shared = tensor.is_cpu and tensor.is_shared()
        return not is_shared and tensor.untyped_storage() in self._owned

    def move_graphs(self, move: Callable[[torch.device], torch.device]) -> None:
        members = list(self.members())
        moved = {runtime: runtime.moved(move) for runtime in {one.runtime for one in members}}
        for member in members:
            member.runtime = moved[member.runtime]

    def convert(self, convert: Convert) -> None:
        """Do ``to`` or one of its relatives. A constant changes its device, and never its dtype."""
        from pt2kit.runtime.converting import Converter, probe

        for member in self.members():
            member.runtime.check_dtypes(lambda dtype: probe(convert, dtype).dtype)
            member.runtime.check_memory_format(convert)
        converter = Converter(convert, self.members())
        constants = {member: converter.constants_of(member) for member in self.members()}
        self.move_graphs(lambda device: probe(convert, device=device).device)
        for member in alive(constants):
            apply_to_weights(member.module, converter)
            member.write(constants[member])


def substitute(pairs: Iterable[tuple[Any, Any]], members: Iterable[ModuleState]) -> None:
    """Give `members` the second of a pair wherever they have the first, or the same view."""
    by_view = {view_key(old): (old, new) for old, new in pairs}
    if not by_view:
        return
    for member in members:
        for slot, own in enumerate(member.weights()):
            if own is not None and (pair := by_view.get(view_key(own))):
                old, new = pair
                member.write({slot: new if own is old else like(own, new.detach())})


def number_weights(
    members: Mapping[str, ModuleState], numbers: dict[object, int], *, is_alone: bool
) -> None:
    """Note which weights of new modules are one. `numbers` has those of their earlier relatives."""
    # Within one program, equal views are one object already, and that is quicker to tell.
    identify: Callable[[Any], object] = id if is_alone else view_key
    for member in members.values():
        member.slots.numbers = [
            numbers.setdefault(object() if value is None else identify(value), len(numbers))
            for value in member.weights()
        ]


def _refuse_untying(member: ModuleState, slot: int, value: Any) -> None:
    """Refuse to part tied weights, since export feeds all their uses from one of them."""
    slots = member.slots
    for other, number in enumerate(slots.numbers):
        if number != slots.numbers[slot] or other == slot:
            continue
        if view_key(member.held(other)) != view_key(value):
            raise UnsupportedError(
                f"{member.runtime.where}: {quote(slots.weights[slot].name)} is tied to "
                f"{quote(slots.weights[other].name)}, and the graph cannot untie them.",
                "Change both with copy_ or load_state_dict.",
            )


def _refuse_parting(member: ModuleState, session: SessionState, slot: int, value: Any) -> None:
    """Refuse to leave a view behind. Only those of the same elements go with an assignment."""
    number = member.slots.numbers[slot]
    moved = {
        key: value
        for user in session.users()
        for at, key in user.state_slots.items()
        if user.slots.numbers[at] == number
    }
    session.refuse_parted(session.values() | moved, member.runtime.where)


def _give(member: ModuleState, number: int, value: Any, kind: str) -> None:
    """Put `value`, a weight of that `kind`, wherever the module has the weight `number`."""
    for slot, own_number in enumerate(member.slots.numbers):
        if own_number != number or (own := member.held(slot)) is None:
            continue
        is_as_it_is = member.slots.weights[slot].kind == kind or not isinstance(value, torch.Tensor)
        member.write({slot: value if is_as_it_is else like(own, value.detach())})
