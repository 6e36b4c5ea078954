"""The modules of an archive with one state between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pt2kit.compat.eager import is_autograd_view, ordinary_tensors
from pt2kit.errors import quote
from pt2kit.objects.views import Cloner, View, is_ordinary, memory_of, whole_storage
from pt2kit.runtime.module import ProgramModule
from pt2kit.runtime.state import SessionState, StateKey, holding


class Session(Mapping[str, ProgramModule]):
    """What `pt2kit.load_modules` returns: modules by name, which share their state.

    Sessions have the same weights and their own state, so they run side by side. Calls that use
    one session's state take turns.
    """

    def __init__(self, saved: dict[str, ProgramModule]) -> None:
        #: These never run, so they keep the saved values. They follow ``to`` like the others.
        self._saved = saved
        self._modules: dict[str, ProgramModule] = {}
        #: By their saved state, the models whose runtime holds some of it.
        self._hidden: dict[SessionState | None, list[str]] = {}
        clone = Cloner()
        states = {module._state: module._state.twin() for module in saved.values() if module._state}
        with holding(states), ordinary_tensors():
            for name, module in saved.items():
                values = module._family.state_of(module)
                own = module._slots.copy_with(module, {at: clone(v) for at, v in values.items()})
                own._runtime = module._runtime.fork()
                own._state = module._state and states[module._state]
                own._family.add(own)
                self._modules[name] = own
                if module._runtime.has_hidden_state:
                    self._hidden.setdefault(module._state, []).append(name)

    def new_session(self) -> Session:
        """The same weights with a state of their own, which starts from the saved values."""
        return Session(self._saved)

    def reset(self) -> None:
        """Give this session's state the saved values again, once any running call has ended."""
        self._reset(self)

    def _reset(self, names: Iterable[str]) -> None:
        """Only the state that these models are connected to."""
        states = {self[name]._state: self._saved[name]._state for name in names}
        with holding(states), ordinary_tensors(), torch.no_grad():
            for state, saved in states.items():
                if state is not None and saved is not None:
                    _restore_state(state, saved.values())
                for name in self._hidden.get(saved, ()):
                    self[name]._runtime = self._saved[name]._runtime.fork()

    def to(self, *args: Any, **kwargs: Any) -> Session:
        """``torch.nn.Module.to`` for every module of every session, since their weights are one."""
        next(iter(self.values())).to(*args, **kwargs)
        return self

    def __getitem__(self, name: str) -> ProgramModule:
        if name not in self._modules:
            raise KeyError(f"{quote(name)} is none of {list(self)}")
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __repr__(self) -> str:
        return f"<pt2kit.Session { ({name: module.runtime for name, module in self.items()}) }>"


def first_session(loaded: dict[str, ProgramModule]) -> Session:
    session = Session(loaded)
    for name, module in session.items():  # Whatever is already prepared goes to the one that runs.
        module._runtime, loaded[name]._runtime = loaded[name]._runtime, module._runtime
    return session


def _restore_state(state: SessionState, saved: Mapping[StateKey, Any]) -> None:
    values, done = state.values(), set[int]()
    stale = {key for key, value in values.items() if not _restore(value, saved[key], done)}
    for group in state.overlaps:  # Views of one storage get their new memory together.
        if not stale.isdisjoint(group) or state.is_parted(group, values):
            stale.update(group)
    clone = Cloner()
    state.replace({key: clone(saved[key]) for key in stale})


def _restore(tensor: Any, saved: Any, done: set[int]) -> bool:
    """In place if that can be, so that addresses stay. `done` has the storages restored so far."""
    if not (is_ordinary(tensor) and is_ordinary(saved)) or View.of(tensor) != View.of(saved):
        return False
    memory, values = whole_storage(tensor), whole_storage(saved)
    if memory.shape != values.shape or is_autograd_view(tensor):
        return False
    if done.isdisjoint(key := memory_of(tensor)):
        memory.copy_(values)
        done |= key
    torch.autograd.graph.increment_version(tensor)  # A backward may need the old values.
    if not tensor.is_leaf:
        tensor.detach_()  # A call with gradients on has marked it.
    return True
