"""An open archive's builds, as runners. Whatever can refuse a build comes before its code loads."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.build import (
    OBJECT_STEM,
    OBJECTS_CONFIG,
    PACKAGE_AGAIN,
    Build,
    CheckedBuild,
    check_build,
    storage_of,
)
from pt2kit.archive.builds.interface import interface_of
from pt2kit.archive.builds.weights import borrow_weights
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.inductor import LoadedCode, load_code
from pt2kit.container import Buffer, Payload, read_all
from pt2kit.errors import (
    CorruptArchiveError,
    InputError,
    NotRegisteredError,
    UnsupportedError,
    UntrustedError,
    quote,
)
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.loading import Loading, RunnerOptions
from pt2kit.runtime.aoti import cache, host
from pt2kit.runtime.aoti.call import CompiledCall, inferred_call
from pt2kit.runtime.aoti.runner import CompiledModel, CompiledWeights
from pt2kit.runtime.inputs import can_check
from pt2kit.schema.program import Device
from pt2kit.schema.values import Storage

#: Parameters that the runners of one archive have in common, by their payload.
_Shared = dict[tuple[Payload, torch.device], torch.UntypedStorage]

_COMPILE = "Compile the program again on this machine, or run it with pt2kit.load_module."
_HELD_WHOLE = 16 << 20


_DEFAULT_OPTIONS = RunnerOptions()


class Runners(Mapping[str, CompiledModel]):
    """Each is loaded when it is first taken out. Until all are, the archive stays open."""

    def __init__(self, loading: Loading, names: list[str], options: RunnerOptions) -> None:
        self._loading, self._names, self._options = loading.with_new_memory(), names, options
        self._loaded: dict[str, CompiledModel] = {}
        self._shared: _Shared = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> CompiledModel:
        if name not in self._names:
            raise KeyError(name)
        with self._lock:
            if name not in self._loaded:
                loading = self._loading.with_new_memory()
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


def load_runner(
    loading: Loading,
    name: str,
    options: RunnerOptions = _DEFAULT_OPTIONS,
    shared: _Shared | None = None,
) -> CompiledModel:
    """Raises `UnsupportedError` if the build cannot run here."""
    with paused_gc():
        build = _with_facts_of_program(loading.reader.build(name), loading, name)
        if build.signature is not None:
            loading.with_expected_opsets(build.signature)
        runner = _open(build, options, loading.decoder(_no_fake), {} if shared is None else shared)
    loading.memory.finish()
    return runner


def _with_facts_of_program(build: CheckedBuild, loading: Loading, name: str) -> CheckedBuild:
    """Stock torch records nothing of a build's guards, but may have stored its program."""
    reader = loading.reader
    if name in reader.program_names and (build.interface is None or build.lacks_weights):
        # The build may well run where the program cannot be loaded.
        with contextlib.suppress(NotRegisteredError, UnsupportedError, UntrustedError):
            checked = loading.program(name, samples=False)
            if build.code is not None and (interface := interface_of(checked, build.code)):
                build.interface = build.interface or interface
                borrow_weights(build, checked.model)
                return check_build(build, build.where, reader.limits, reader.trust)
    return build


def _open(
    build: CheckedBuild, options: RunnerOptions, decoder: ValueDecoder, shared: _Shared
) -> CompiledModel:
    device = _device(build, options, decoder)
    if device.type != "cpu":
        options = dataclasses.replace(options, device_index=device.index)
    if build.signature is not None and not can_check(build.signature):
        raise UnsupportedError(
            f"{build.where}: has guards on a container that only torch's own module can look into.",
            "Run the program with pt2kit.load_module, or export it with plainer inputs.",
        )
    with ordinary_tensors():
        tensors = _read_weights(build, device, decoder, shared)
    code = _load_code(build, options)
    weights = CompiledWeights(code, build, device)
    try:
        weights.load(tensors, is_full=False, in_place=True, may_move=False)
    except InputError as error:
        problem = f"{build.where}: its weights do not fit its code. {error.problem}"
        raise CorruptArchiveError(problem, PACKAGE_AGAIN) from error
    if build.signature is None:
        call = inferred_call(build, code.call_specs(), decoder, device, code.run)
    else:
        call = CompiledCall(build.signature, build, decoder, device, code.run)
    return CompiledModel(code, call, weights)


def _device(build: CheckedBuild, options: RunnerOptions, decoder: ValueDecoder) -> torch.device:
    def refuse(reason: str) -> NoReturn:
        raise UnsupportedError(f"{build.where}: {reason}.", _COMPILE)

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
    build: Build, device: torch.device, decoder: ValueDecoder, shared: _Shared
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


def _load_code(build: CheckedBuild, options: RunnerOptions) -> LoadedCode:
    files = {name: _held(payload) for name, payload in build.files.items()}
    if build.objects:
        names = {argument: f"{OBJECT_STEM}{n}" for n, argument in enumerate(build.objects)}
        files |= {names[argument]: _held(file) for argument, file in build.objects.items()}
        files[OBJECTS_CONFIG] = Buffer(json.dumps(names).encode())
    files = dict(sorted(files.items(), key=lambda item: (item[0] == build.library, item[0])))

    def load(path: str) -> Any:
        try:
            return load_code(path, cache.MODEL, *dataclasses.astuple(options))
        except RuntimeError as error:
            raise UnsupportedError(
                f"{build.where}: torch {torch.__version__} cannot load it "
                f"({quote(str(error), 600)}).",
                "If it uses custom operators or torchbind classes, load their library first. "
                f"Otherwise: {_COMPILE}",
            ) from error

    # torch compiles a package of sources where it finds them, which must not be in the cache.
    code = None if build.library is None else load(cache.extract(files))
    return code or load(cache.extract_zipped(files))


def _held(payload: Payload) -> Payload:
    """The cache goes through a file twice, and the archive may be far away."""
    return Buffer(read_all(payload)) if payload.size <= _HELD_WHOLE else payload


def _no_fake(_: object) -> NoReturn:
    raise UnsupportedError(
        "A compiled model cannot take a fake tensor.", "Export it with real ones."
    )
