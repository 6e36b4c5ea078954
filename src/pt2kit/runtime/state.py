"""Which weights of a load are state, and what keeps the modules that share some in step."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pt2kit.archive.sharing import connected
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import UnsupportedError, quote
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.views import Cloner, memory_of, pickled_views
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.weight_slots import WeightSlots


class StateKey(NamedTuple):
    """Stands for a part of the state in every session, by the first weight that had it at load."""

    model: str
    name: str


class StateUser(torch.nn.Module):
    """The part of a module that its state works on."""

    _slots: WeightSlots
    _runtime: Runtime
    #: None if no call of this module or of another changes anything that it reads.
    _state: SessionState | None = None
    #: The slots that hold state. Those with one key hold one object.
    _state_slots: Mapping[int, StateKey] = {}


class SessionState:
    """One session's state of the modules that it connects. A call of any of them holds `lock`."""

    def __init__(self, size: int, overlaps: Sequence[Sequence[StateKey]]) -> None:
        #: How many objects it consists of.
        self._size = size
        #: The groups of those that lie in one storage.
        self.overlaps = overlaps
        self.lock = ForkSafeLock()
        self._snapshot = _Snapshot(self)
        self._users: list[weakref.ref[StateUser]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionState, (self._size, self.overlaps)  # Each module that is unpickled joins it.

    def twin(self) -> SessionState:
        """The same for another session, with no modules yet."""
        return SessionState(self._size, self.overlaps)

    def add(self, module: StateUser) -> None:
        self._users.append(weakref.ref(module))

    def users(self) -> Iterator[StateUser]:
        return (module for reference in self._users if (module := reference()) is not None)

    def values(self) -> dict[StateKey, Any]:
        """Each object once. Those that only dropped modules had are left out."""
        found: dict[StateKey, Any] = {}
        for module in self.users():
            if len(found) == self._size:
                break
            weights = module._slots.read(module)
            found.update((key, weights[slot]) for slot, key in module._state_slots.items())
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
        for module in self.users():
            own = {
                slot: values[key]
                for slot, key in module._state_slots.items()
                if key in values and (only is None or module._slots.held(module, slot) is only[key])
            }
            module._slots.write(module, own)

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
    """It unpickles as the values that a state had between two calls, by their keys.

    A pickler reduces an object once, so the modules that it copies get one state again.
    """

    def __init__(self, state: SessionState) -> None:
        self._state = weakref.ref(state)

    def __reduce__(self) -> tuple[Any, ...]:
        state, clone = self._state(), Cloner()
        assert state is not None  # The module that is being copied has it.
        with state.lock(), ordinary_tensors():
            values = {key: clone(value) for key, value in state.values().items()}
        return dict, (pickled_views(values),)


class _PickledItem(NamedTuple):
    snapshot: _Snapshot
    key: StateKey

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, (self.snapshot, self.key)


@contextlib.contextmanager
def holding(states: Iterable[SessionState | None]) -> Iterator[None]:
    """Wait for the calls on these states, and keep the next ones waiting."""
    with contextlib.ExitStack() as locks:
        # In one order, so that two threads cannot wait for each other.
        for state in sorted({state for state in states if state is not None}, key=id):
            locks.enter_context(state.lock())
        yield


def link_states(modules: Mapping[str, StateUser]) -> None:
    """Find the state of new modules, and give those that it connects one `SessionState`."""
    if not any(one._runtime.written or one._runtime.has_hidden_state for one in modules.values()):
        return
    held = _state_by_slot(modules)
    keys: dict[int, StateKey] = {}
    in_memory: defaultdict[int, dict[StateKey, None]] = defaultdict(dict)
    links: list[list[str | int]] = []
    for name, module in modules.items():
        module._state_slots = slots = {}
        for slot, value in held[name].items():
            key = StateKey(name, module._slots.weights[slot].name)
            # A build has None for a weight that only its library holds.
            slots[slot] = key if value is None else keys.setdefault(id(value), key)
            for memory in memory_of(value):
                in_memory[memory][slots[slot]] = None
                links.append([name, memory])
        if slots or module._runtime.has_hidden_state:
            links.append([name])
    for group in connected(links):
        users = [modules[name] for name in group if isinstance(name, str)]
        views = (in_memory[memory] for memory in group if isinstance(memory, int))
        size = len({key for module in users for key in module._state_slots.values()})
        state = SessionState(size, overlaps=[list(found) for found in views if len(found) > 1])
        for module in users:
            module._state = state
            state.add(module)


def _state_by_slot(modules: Mapping[str, StateUser]) -> dict[str, dict[int, Any]]:
    """For each module, the weights that it writes to and those in the memory of any such."""
    tables = {name: module._slots.read(module) for name, module in modules.items()}
    written = {
        (name, slot)
        for name, module in modules.items()
        for slot, weight in enumerate(module._slots.weights)
        if weight.name in module._runtime.written
    }
    memory = {part for name, slot in written for part in memory_of(tables[name][slot])}
    return {
        name: {
            slot: value
            for slot, value in enumerate(values)
            if (name, slot) in written or not memory.isdisjoint(memory_of(value))
        }
        for name, values in tables.items()
    }
