"""An open archive's builds, as runners."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from typing import NoReturn

from pt2kit.api.options import Loading
from pt2kit.archive import paths
from pt2kit.archive.builds import Build, read_build
from pt2kit.archive.builds.gathering import borrow_weights, lacks_weights
from pt2kit.archive.builds.interfaces import interface_of
from pt2kit.bridge.build import Builder
from pt2kit.bridge.memory import Memory
from pt2kit.collector import paused_collector
from pt2kit.errors import (
    NotRegisteredError,
    Pt2Error,
    UnsupportedError,
    UntrustedError,
    quote,
    warn,
)
from pt2kit.runtime.aoti.opening import Shared, open_build
from pt2kit.runtime.aoti.options import RunnerOptions
from pt2kit.runtime.aoti.runner import CompiledModel

_DEFAULT_OPTIONS = RunnerOptions()


class Runners(Mapping[str, CompiledModel]):
    """Each is loaded when it is first taken out. Until all are, the archive stays open."""

    def __init__(self, loading: Loading, names: list[str], options: RunnerOptions) -> None:
        self._loading, self._names, self._options = _with_new_memory(loading), names, options
        self._loaded: dict[str, CompiledModel] = {}
        self._shared: Shared = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> CompiledModel:
        if name not in self._names:
            raise KeyError(name)
        with self._lock:
            if name not in self._loaded:
                loading = _with_new_memory(self._loading)
                self._loaded[name] = load_runner(loading, name, self._options, self._shared)
                if len(self._loaded) == len(self._names):
                    loading.reader.container.close()
                    self._shared.clear()
            return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<runners {self._names}, of which {len(self._loaded)} loaded>"


def _with_new_memory(loading: Loading) -> Loading:
    """So that a runner never sees what a program or another runner has written."""
    fresh = copy.copy(loading)
    old = loading.memory
    fresh.memory = Memory(mmap=old.mmap, prefetch=old.prefetch, progress=old.progress)
    return fresh


def load_runner(
    loading: Loading,
    model: str | None,
    options: RunnerOptions = _DEFAULT_OPTIONS,
    shared: Shared | None = None,
) -> CompiledModel:
    reader = loading.reader
    name = _choose_build(loading, model)
    where = reader.index.where(paths.BUILDS + name)
    with paused_collector():
        build = read_build(reader, name)
        if name in reader.model_names and (build.interface is None or lacks_weights(build)):
            _learn_from_program(build, loading, name)
        if build.interface is not None:
            loading.check_opsets(build.interface.signature.opset_version, where)
        builder = Builder(loading.memory, loading.placement, loading.trust, reader.limits, _no_fake)
        runner = open_build(build, where, options, builder, {} if shared is None else shared)
    loading.memory.finish()
    return runner


def fitting_runner(loading: Loading, model: str | None) -> CompiledModel | None:
    """None if it is the program that should run."""
    reader = loading.reader
    if not reader.model_names or (model in list(reader.builds) and model not in reader.model_names):
        return load_runner(loading, model)
    name = reader.choose(model)
    if name not in reader.builds:
        return None
    try:
        runner = load_runner(_with_new_memory(loading), name)
        runner.require_weights()
    except UnsupportedError as error:
        warn(f"The program runs in Python, as its compiled code cannot. {error}")
        return None
    return runner


def _choose_build(loading: Loading, model: str | None) -> str:
    names = list(loading.reader.builds)
    if model is not None and not isinstance(model, str):
        raise TypeError(f"model must be the name of a compiled model, not {quote(model)}")
    name = model if model is not None else names[0] if len(names) == 1 else paths.DEFAULT_MODEL
    if name in names:
        return name
    if not names:
        problem = "holds no compiled code. Make some with pt2kit.aoti_compile_and_package."
    else:
        asked = "several compiled models" if model is None else f"no compiled model {quote(model)}"
        problem = f"holds {asked}. Pass model= with one of {quote(names, 1000)}."
    raise Pt2Error(f"{loading.reader.label}: {problem}")


def _learn_from_program(build: Build, loading: Loading, name: str) -> None:
    """Stock torch records nothing of a build's guards, but may have stored its program."""
    # The build may well run where the program cannot be loaded.
    with contextlib.suppress(NotRegisteredError, UnsupportedError, UntrustedError):
        model = loading.checked(name, samples=False).model
        if build.source is not None and (interface := interface_of(model, build.source)):
            build.interface = build.interface or interface
            borrow_weights(build, model)


def _no_fake(_: object) -> NoReturn:
    raise UnsupportedError("A compiled model cannot take a fake tensor. Export it with real ones.")
