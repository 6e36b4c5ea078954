"""The modules of an archive with one state between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import quote
from pt2kit.objects.views import Cloner, View, is_ordinary, memory_of, whole_storage
from pt2kit.runtime.family import state_among, written_memory
from pt2kit.runtime.module import ProgramModule


class Session(Mapping[str, ProgramModule]):
    """What `pt2kit.load_modules` returns: modules by name, which share their state.

    Sessions have the same weights and their own state, so each may run in a thread of its own.
    """

    def __init__(self, saved: dict[str, ProgramModule]) -> None:
        #: These never run, so they keep the saved values. They follow ``to`` like the others.
        self._saved = saved
        self._modules: dict[str, ProgramModule] = {}
        with ordinary_tensors():
            clone = Cloner()
            for (name, module), state in zip(saved.items(), self._saved_state(), strict=True):
                own = module._slots.copy_with(module, {at: clone(v) for at, v in state.items()})
                own._runtime, self._modules[name] = module._runtime.fork(), own
                own._family.add(own)

    def new_session(self) -> Session:
        """The same weights with a state of their own, which starts from the saved values."""
        return Session(self._saved)

    def reset(self) -> None:
        """Give this session's state the saved values again. No call of it may be running."""
        clone, done = Cloner(), set[int]()
        with ordinary_tensors(), torch.no_grad():
            for (name, module), state in zip(self.items(), self._saved_state(), strict=True):
                values = module._slots.read(module)
                stale = {at: v for at, v in state.items() if not _restore(values[at], v, done)}
                module._slots.write(module, {at: clone(value) for at, value in stale.items()})
                if module._runtime.has_hidden_state:
                    module._runtime = self._saved[name]._runtime.fork()

    def to(self, *args: Any, **kwargs: Any) -> Session:
        """``torch.nn.Module.to`` for every module of every session, since their weights are one."""
        next(iter(self.values())).to(*args, **kwargs)
        return self

    def _saved_state(self) -> list[dict[int, Any]]:
        return state_among(self._saved.values(), written_memory(self._saved.values()))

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


def _restore(tensor: Any, saved: Any, done: set[int]) -> bool:
    """In place if that can be, so that addresses stay. `done` has the storages restored so far."""
    if not (is_ordinary(tensor) and is_ordinary(saved)) or View.of(tensor) != View.of(saved):
        return False
    memory, values = whole_storage(tensor), whole_storage(saved)
    if memory.shape != values.shape:
        return False
    if done.isdisjoint(key := memory_of(tensor)):
        memory.copy_(values)
        done |= key
    if not tensor.is_leaf:
        tensor.detach_()  # Calls with gradients on have left their history on it.
    return True
