"""Finding which weights of a load are state, and which modules that connects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pt2kit.archive.sharing import connected
from pt2kit.objects.views import memory_of
from pt2kit.runtime.state import ModuleState, SessionState, StateKey


def link_states(modules: Mapping[str, ModuleState]) -> None:
    """Find the state of new modules, and give those that it connects one `SessionState`."""
    held = _state_by_slot(modules)
    keys: dict[int, StateKey] = {}
    in_memory: defaultdict[int, dict[StateKey, None]] = defaultdict(dict)
    links: list[list[str | int]] = []
    for name, module in modules.items():
        slots = {}
        for slot, value in held[name].items():
            key = StateKey(name, module.slots.weights[slot].name)
            # A build has None for a weight that only its library holds.
            slots[slot] = key if value is None else keys.setdefault(id(value), key)
            for memory in memory_of(value):
                in_memory[memory][slots[slot]] = None
                links.append([name, memory])
        module.state_slots = slots
        if slots or module.runtime.has_hidden_state:
            links.append([name])
    for group in connected(links):
        users = [modules[name] for name in group if isinstance(name, str)]
        views = (in_memory[memory] for memory in group if isinstance(memory, int))
        size = len({key for user in users for key in user.state_slots.values()})
        session = SessionState(size, overlaps=[list(found) for found in views if len(found) > 1])
        for user in users:
            user.session = session
            session.add(user)


def _state_by_slot(modules: Mapping[str, ModuleState]) -> dict[str, dict[int, Any]]:
    """Each module's weights that it writes to, and those in the memory of any such."""
    tables = {name: module.weights() for name, module in modules.items()}
    written = {
        (name, slot)
        for name, module in modules.items()
        for slot, weight in enumerate(module.slots.weights)
        if weight.name in module.runtime.written
    }
    memory = memory_of(*(tables[name][slot] for name, slot in written))
    return {
        name: {
            slot: value
            for slot, value in enumerate(values)
            if (name, slot) in written or not memory.isdisjoint(memory_of(value))
        }
        for name, values in tables.items()
    }
