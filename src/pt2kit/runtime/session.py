"""The modules of an archive with one state between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from pt2kit.compat.eager import is_autograd_view, ordinary_tensors
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.objects.views import Cloner, Role, View, is_ordinary, memory_of, whole_storage
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.module import ProgramModule, copy_module, state_of_module
from pt2kit.runtime.state import SessionState, StateKey, holding


class Session(Mapping[str, ProgramModule]):
    """Maps names to modules that share one state. `load_modules` returns one.

    Sessions have the same weights and their own state, so they run side by side. Calls that use one
    session's state take turns, and `fork`, `reset`, `to`, an assignment and a copy wait for a
    running one. On a build, each session loads the code again at its first call. To put a session
    in a parent module, use ``torch.nn.ModuleDict(session)``.
    """

    def __init__(self, saved: dict[str, ProgramModule], start: Session | None = None) -> None:
        #: These never run, so they keep the saved values. They follow ``to`` like the others.
        self._saved = saved
        self._modules: dict[str, ProgramModule] = {}
        #: By their saved state, the models whose runtime holds some of it.
        self._hidden: dict[SessionState | None, list[str]] = {}
        clone = Cloner()
        states = {name: state_of_module(module) for name, module in (start or saved).items()}
        twins = {one.session: one.session.twin() for one in states.values() if one.session}
        with holding(twins), ordinary_tensors():
            for name, state in states.items():
                if start is not None:
                    _refuse_unreachable_state(state.runtime)
                values = {slot: clone(value) for slot, value in state.state_values().items()}
                twin = state.session and twins[state.session]
                self._modules[name] = copy_module(saved[name], values, state.runtime.fork(), twin)
                if state.runtime.has_hidden_state:
                    self._hidden.setdefault(state_of_module(saved[name]).session, []).append(name)

    @property
    def extra_files(self) -> Mapping[str, Any]:
        """The extra files of the archive as it was loaded: text, bytes or JSON values."""
        return next(iter(self.values())).extra_files

    def new_session(self) -> Session:
        """Return a session on the same weights, whose state starts from the saved values."""
        return Session(self._saved)

    def fork(self) -> Session:
        """Return a session on the same weights, with a copy of the current state.

        A build that has state inside its code cannot be forked once it has run.
        """
        return Session(self._saved, self)

    def reset(self) -> None:
        """Give this session's state the saved values again, in place."""
        reset_models(self, self)

    def to(self, *args: Any, **kwargs: Any) -> Session:
        """Move or cast the modules of every session. `args` and `kwargs` are those of torch's."""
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


def _refuse_unreachable_state(runtime: Runtime) -> None:
    if runtime.hides_weights and getattr(runtime, "has_run", False):
        raise UnsupportedError(
            f"{runtime.where}: its code holds buffers or objects that its calls may have changed, "
            "and that a fork cannot take over.",
            Remedy("Load its program with {runtime}.", runtime="python"),
        )


def first_session(loaded: dict[str, ProgramModule]) -> Session:
    """A session on newly loaded modules, which from now on keep the saved values."""
    session = Session(loaded)
    for name, module in session.items():  # Whatever is already prepared goes to the one that runs.
        own = state_of_module(module)
        saved = state_of_module(loaded[name])
        own.runtime, saved.runtime = saved.runtime, own.runtime
    return session


def reset_models(session: Session, names: Iterable[str]) -> None:
    """Reset only the state that these models are connected to."""
    saved = session._saved
    origins = {
        state_of_module(session[name]).session: state_of_module(saved[name]).session
        for name in names
    }
    with holding(origins), ordinary_tensors(), torch.no_grad():
        for state, origin in origins.items():
            if state is not None and origin is not None:
                _restore_state(state, origin.values())
            for name in session._hidden.get(origin, ()):
                state_of_module(session[name]).runtime = state_of_module(saved[name]).runtime.fork()


def _restore_state(state: SessionState, saved: Mapping[StateKey, Any]) -> None:
    values = state.values()
    done: set[int] = set()
    stale = {key for key, value in values.items() if not _restore(value, saved[key], done)}
    for group in state.overlaps:  # Views of one storage get their new memory together.
        if not stale.isdisjoint(group) or state.is_parted(group, values):
            stale.update(group)
    clone = Cloner()
    state.replace({key: clone(saved[key]) for key in stale})


def _restore(tensor: Any, saved: Any, done: set[int]) -> bool:
    """Restore in place, so that addresses stay, if that can be. `done` has the storages so far."""
    if not (is_ordinary(tensor) and is_ordinary(saved)):
        return False
    if View.of(tensor) != View.of(saved) or Role.of(tensor) != Role.of(saved):
        return False
    memory = whole_storage(tensor)
    values = whole_storage(saved)
    if memory.shape != values.shape or is_autograd_view(tensor):
        return False
    if done.isdisjoint(key := memory_of(tensor)):
        memory.copy_(values)
        done |= key
    torch.autograd.graph.increment_version(tensor)  # A backward may need the old values.
    if not tensor.is_leaf:
        tensor.detach_()  # A call with gradients on has marked it.
    return True
