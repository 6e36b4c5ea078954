"""An open archive's builds, as runners. Whatever can refuse a build comes before its code loads."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive import paths
from pt2kit.archive.builds import Build, read_build
from pt2kit.archive.builds.build import OBJECT_STEM, OBJECTS_CONFIG, storage_of
from pt2kit.archive.builds.interface import interface_of
from pt2kit.archive.builds.weights import borrow_weights, lacks_weights
from pt2kit.checks import Checked, check_model
from pt2kit.compat import inductor
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.container import Buffer, Payload, read_all
from pt2kit.errors import (
    CorruptArchiveError,
    InputError,
    NotRegisteredError,
    Pt2Error,
    UnsupportedError,
    UntrustedError,
    quote,
    warn,
)
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.loading import Loading, RunnerOptions
from pt2kit.objects.memory import Memory
from pt2kit.runtime.aoti import cache, host
from pt2kit.runtime.aoti.call import CompiledCall, inferred_call
from pt2kit.runtime.aoti.runner import CompiledModel, CompiledWeights
from pt2kit.runtime.inputs import can_check
from pt2kit.schema.model import Model
from pt2kit.schema.program import Device, Program
from pt2kit.schema.values import Storage

#: Parameters that the runners of one archive have in common, by their payload.
Shared = dict[tuple[Payload, torch.device], torch.UntypedStorage]

_COMPILE = "Compile the program again on this machine, or run it with pt2kit.load_module."
_HELD_WHOLE = 16 << 20


def open_build(
    build: Build, where: str, options: RunnerOptions, decoder: ValueDecoder, shared: Shared
) -> CompiledModel:
    """Raises `UnsupportedError` if the build cannot run here."""

    def check(signature: Program) -> Checked:
        return check_model(Model("", signature, where=where), decoder.limits, decoder.trust)

    device = _device(build, where, options, decoder)
    if device.type != "cpu":
        options = dataclasses.replace(options, device_index=device.index)
    checked = check(build.interface.signature) if build.interface else None
    if checked is not None and not can_check(checked):
        raise UnsupportedError(
            f"{where}: has guards on a container of a class that only torch's own module can look "
            "into. Run the program with pt2kit.load_module, or export it with plainer inputs."
        )
    with ordinary_tensors():
        weights = _read_weights(build, device, decoder, shared)
    loader = _load_code(build, where, options)
    constants = CompiledWeights(loader, build, device)
    try:
        constants.load(weights, is_full=False, in_place=True, may_move=False)
    except InputError as error:
        raise CorruptArchiveError(f"{where}: its weights do not fit its code. {error}") from error
    if checked is not None:
        return CompiledModel(
            loader, CompiledCall(checked, build, decoder, device, loader.boxed_run), constants
        )
    specs = loader.get_call_spec()
    call = inferred_call(build, specs, check, decoder, device, loader.boxed_run, where)
    return CompiledModel(loader, call, constants)


def _device(
    build: Build, where: str, options: RunnerOptions, decoder: ValueDecoder
) -> torch.device:
    def refuse(reason: str) -> NoReturn:
        raise UnsupportedError(f"{where}: {reason}. {_COMPILE}")

    if reason := host.misfit(build, options.device_index):
        refuse(reason)
    kind = build.origin.device or "cpu"
    placed = decoder.placement(Device(kind, None if kind == "cpu" else 0))
    if placed.type != kind:
        refuse(f"was compiled for {kind}, and map_location asks for {placed}")
    if kind == "cpu":
        return CPU
    if options.device_index >= 0:
        return torch.device(kind, options.device_index)
    if placed.index and (reason := host.misfit(build, placed.index)):
        refuse(reason)
    return torch.device(kind, placed.index or torch.accelerator.current_device_index())


def _read_weights(
    build: Build, device: torch.device, decoder: ValueDecoder, shared: Shared
) -> dict[str, torch.Tensor]:
    places = {
        storage_of(weight): CPU if weight.device.type == "cpu" else device
        for weight in build.weights.values()
    }
    common = _unwritten(build)
    found = {
        s: shared[s.data, to] for s, to in places.items() if s in common and (s.data, to) in shared
    }
    decoder.memory.expect(storage for storage in places if storage not in found)
    decoder.memory.read(s for s, to in places.items() if to == CPU and s not in found)
    for storage, to in places.items():
        if storage not in found:
            found[storage] = decoder.memory.storage(storage, to)
        if storage in common:
            shared[storage.data, to] = found[storage]
    tensors = {}
    for fqn, weight in build.weights.items():
        memory = found[storage_of(weight)]
        empty = torch.empty(0, dtype=torch_dtype(weight.dtype), device=memory.device)
        tensors[fqn] = empty.set_(memory, weight.offset, weight.sizes, weight.strides)
    return tensors


def _unwritten(build: Build) -> set[Storage | None]:
    """The storages that may serve several runners."""
    # Pickled weights lie in one member only if they were one storage.
    is_safe = build.interface.keeps_parameters if build.interface else not build.shares_weights
    if build.code is None or not is_safe:
        return set()
    parameters = {constant.fqn for constant in build.code.constants if constant.is_parameter}
    others = {weight.storage for fqn, weight in build.weights.items() if fqn not in parameters}
    return {weight.storage for weight in build.weights.values()} - others


def _load_code(build: Build, where: str, options: RunnerOptions) -> Any:
    files = {name: _held(payload) for name, payload in build.files.items()}
    if build.objects:
        names = {argument: f"{OBJECT_STEM}{n}" for n, argument in enumerate(build.objects)}
        files |= {names[argument]: _held(file) for argument, file in build.objects.items()}
        files[OBJECTS_CONFIG] = Buffer(json.dumps(names).encode())
    files = dict(sorted(files.items(), key=lambda item: (item[0] == build.library, item[0])))

    def load(path: str) -> Any:
        try:
            return inductor.package_loader(path, cache.MODEL, *dataclasses.astuple(options))
        except RuntimeError as error:
            if inductor.wants_zip(error) and not path.endswith(".pt2"):
                return None
            raise UnsupportedError(
                f"{where}: torch {torch.__version__} cannot load it ({quote(str(error), 600)}). "
                "If it uses custom operators or torchbind classes, load their library first. "
                f"Otherwise: {_COMPILE}"
            ) from error

    # torch compiles a package of sources where it finds them, which must not be in the cache.
    loader = None if build.library is None else load(cache.extract(files))
    return loader or load(cache.extract_zipped(files))


def _held(payload: Payload) -> Payload:
    """The cache goes through a file twice, and the archive may be far away."""
    return Buffer(read_all(payload)) if payload.size <= _HELD_WHOLE else payload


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
    where = reader.directory.where(paths.BUILDS + name)
    with paused_gc():
        build = read_build(reader, name)
        if name in reader.model_names and (build.interface is None or lacks_weights(build)):
            _learn_from_program(build, loading, name)
        if build.interface is not None:
            loading.check_opsets(build.interface.signature.opset_version, where)
        decoder = ValueDecoder(
            loading.memory, loading.placement, loading.trust, reader.limits, _no_fake
        )
        runner = open_build(build, where, options, decoder, {} if shared is None else shared)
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
        if build.code is not None and (interface := interface_of(model, build.code)):
            build.interface = build.interface or interface
            borrow_weights(build, model)


def _no_fake(_: object) -> NoReturn:
    raise UnsupportedError("A compiled model cannot take a fake tensor. Export it with real ones.")
