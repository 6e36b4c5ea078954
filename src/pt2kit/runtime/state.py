"""What a loaded module consists of, and what keeps the modules that share state in step."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import UnsupportedError, quote
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.views import Cloner, memory_of, pickled_views
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.runtime.weight_slots import WeightSlots

if TYPE_CHECKING:
    from pt2kit.objects.blank_weights import BlankWeights


class StateKey(msgspec.Struct, frozen=True):
    """Stands for a part of the state in every session, by the first weight that had it at load."""

    model: str
    name: str


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ModuleState:
    """All that a loaded module has beside its weights, and the way to those.

    It refers to the module weakly, so that dropping that frees the weights at once. Reach the
    weights of a module that you do not hold only while `alive` yields its state.
    """

    reference: weakref.ref[torch.nn.Module]
    signature: ModuleSignature
    runtime: Runtime
    slots: WeightSlots
    extra_files: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: None if no call of this module or of another changes anything that it reads.
    session: SessionState | None = None
    #: The slots that hold state. Those with one key hold one object.
    state_slots: Mapping[int, StateKey] = dataclasses.field(default_factory=dict)
    #: The weights that it was loaded without, if any.
    blanks: BlankWeights | None = None
    #: The names of those that no call has yet seen with values.
    still_blank: Collection[str] = ()
    #: The slots of state that a state dict has values for, while it is being loaded.
    loading_slots: Collection[int] = ()
    #: The weights from before, while ``load_state_dict`` assigns others. It shares them itself.
    before_assigning: list[Any] | None = None

    @property
    def module(self) -> torch.nn.Module:
        module = self.reference()
        assert module is not None  # The caller holds it, or `alive` does.
        return module

    def weights(self) -> list[Any]:
        return self.slots.read(self.module)

    def named_weights(self) -> dict[str, Any]:
        """The weights by their saved names."""
        names = (slot.name for slot in self.slots.weights)
        return dict(zip(names, self.weights(), strict=True))

    def held(self, slot: int) -> Any:
        return self.slots.held(self.module, slot)

    def write(self, values: Mapping[int, Any]) -> None:
        self.slots.write(self.module, values)

    def state_values(self) -> dict[int, Any]:
        """The weights that this module or another may write to, by slot."""
        weights = self.weights() if self.state_slots else []
        return {slot: weights[slot] for slot in self.state_slots}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reference": self.module}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, reference=weakref.ref(fields["reference"]))


def alive(states: Iterable[ModuleState | None]) -> Iterator[ModuleState]:
    """Yield those whose module has not been dropped, and hold each module meanwhile."""
    for state in states:
        module = None if state is None else state.reference()
        if state is not None and module is not None:
            yield state


class SessionState:
    """One session's state of the modules that it connects. A call of any of them holds `lock`."""

    def __init__(self, size: int, overlaps: Sequence[Sequence[StateKey]]) -> None:
        #: How many objects it consists of.
        self._size = size
        #: The groups of those that lie in one storage.
        self.overlaps = overlaps
        self.lock = ForkSafeLock()
        self._snapshot = _Snapshot(self)
        self._users: list[weakref.ref[ModuleState]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionState, (self._size, self.overlaps)  # Each module that is unpickled joins it.

    def twin(self) -> SessionState:
        """The same for another session, with no modules yet."""
        return SessionState(self._size, self.overlaps)

    def add(self, user: ModuleState) -> None:
        self._users.append(weakref.ref(user))

    def users(self) -> Iterator[ModuleState]:
        return alive(reference() for reference in self._users)

    def values(self) -> dict[StateKey, Any]:
        """The objects of the state, but for those that only dropped modules had."""
        found: dict[StateKey, Any] = {}
        for user in self.users():
            if len(found) == self._size:
                break
            for slot, value in user.state_values().items():
                found[user.state_slots[slot]] = value
        return found

    def pickled(self, key: StateKey) -> Any:
        """What unpickles as a copy of one of the `values`, all taken between the same two calls."""
        return _PickledItem(self._snapshot, key)

    def replace(
        self, values: Mapping[StateKey, Any], *, only: Mapping[StateKey, Any] | None = None
    ) -> None:
        """Give every module these values, or `only` those that still have the given objects."""
        if not values:
            return
        for user in self.users():
            for slot, key in user.state_slots.items():
                if key in values and (only is None or user.held(slot) is only[key]):
                    user.write({slot: values[key]})

    def is_parted(self, group: Sequence[StateKey], values: Mapping[StateKey, Any]) -> bool:
        """Whether `values` has one of the `overlaps` in several storages."""
        memories = [memory_of(values[key]) for key in group if key in values]
        return bool(memories) and not set.intersection(*memories)

    def refuse_parted(self, values: Mapping[StateKey, Any], where: str) -> None:
        for group in self.overlaps:
            if self.is_parted(group, values):
                raise UnsupportedError(
                    f"{where}: {quote([key.name for key in group], 400)} are views of one state, "
                    "so none of them can have other memory than the rest.",
                    "Change the values in place, with copy_.",
                )


class _Snapshot:
    """Unpickles as the values that a state had between two calls, by their keys.

    A pickler reduces an object once, so the modules that it copies get one state again.
    """

    def __init__(self, session: SessionState) -> None:
        self._session = weakref.ref(session)

    def __reduce__(self) -> tuple[Any, ...]:
        session = self._session()
        assert session is not None  # The module that is being copied has it.
        clone = Cloner()
        with session.lock(), ordinary_tensors():
            values = {key: clone(value) for key, value in session.values().items()}
        return dict, (pickled_views(values),)


class _PickledItem:
    def __init__(self, snapshot: _Snapshot, key: StateKey) -> None:
        self._snapshot = snapshot
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._snapshot, self._key)


@contextlib.contextmanager
def holding(sessions: Iterable[SessionState | None]) -> Iterator[None]:
    """Wait for the calls on these states, and keep the next ones waiting."""
    with contextlib.ExitStack() as locks:
        # In one order, so that two threads cannot wait for each other.
        for session in sorted(set(filter(None, sessions)), key=id):
            locks.enter_context(session.lock())
        yield
