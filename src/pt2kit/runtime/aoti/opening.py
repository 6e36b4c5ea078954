"""From a build's records to a runner. Whatever can refuse it comes before its code is loaded."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds import Build
from pt2kit.archive.builds.records import OBJECT_STEM, OBJECTS_CONFIG, storage_of
from pt2kit.archive.model import Model
from pt2kit.bridge import compat, compat_aoti
from pt2kit.bridge.build import Builder
from pt2kit.bridge.devices import CPU, torch_dtype
from pt2kit.checks import Checked, check_model
from pt2kit.container import Buffer, Payload, read_all
from pt2kit.errors import CorruptArchiveError, InputError, UnsupportedError, quote
from pt2kit.runtime.aoti import cache, host
from pt2kit.runtime.aoti.calls import Call, inferred_call
from pt2kit.runtime.aoti.constants import Constants
from pt2kit.runtime.aoti.options import RunnerOptions
from pt2kit.runtime.aoti.runner import CompiledModel
from pt2kit.runtime.inputs import can_check
from pt2kit.schema.program import Device, Program
from pt2kit.schema.values import Storage

#: Parameters that the runners of one archive have in common, by their payload.
Shared = dict[tuple[Payload, torch.device], torch.UntypedStorage]

_COMPILE = "Compile the program again on this machine, or run it with pt2kit.load_module."
_HELD_WHOLE = 16 << 20


def open_build(
    build: Build, where: str, options: RunnerOptions, builder: Builder, shared: Shared
) -> CompiledModel:
    """Raises `UnsupportedError` if the build cannot run here."""

    def check(signature: Program) -> Checked:
        return check_model(Model("", signature, where=where), builder.limits, builder.trust)

    device = _device(build, where, options, builder)
    if device.type != "cpu":
        options = dataclasses.replace(options, device_index=device.index)
    checked = check(build.interface.signature) if build.interface else None
    if checked is not None and not can_check(checked):
        raise UnsupportedError(
            f"{where}: has guards on a container of a class that only torch's own module can look "
            "into. Run the program with pt2kit.load_module, or export it with plainer inputs."
        )
    with compat.ordinary_tensors():
        weights = _read_weights(build, device, builder, shared)
    loader = _load_code(build, where, options)
    constants = Constants(loader, build, device)
    try:
        constants.load(weights, is_full=False, in_place=True, may_move=False)
    except InputError as error:
        raise CorruptArchiveError(f"{where}: its weights do not fit its code. {error}") from error
    if checked is not None:
        return CompiledModel(
            loader, Call(checked, build, builder, device, loader.boxed_run), constants
        )
    specs = loader.get_call_spec()
    call = inferred_call(build, specs, check, builder, device, loader.boxed_run, where)
    return CompiledModel(loader, call, constants)


def _device(build: Build, where: str, options: RunnerOptions, builder: Builder) -> torch.device:
    def refuse(reason: str) -> NoReturn:
        raise UnsupportedError(f"{where}: {reason}. {_COMPILE}")

    if reason := host.misfit(build, options.device_index):
        refuse(reason)
    kind = build.origin.device or "cpu"
    placed = builder.placement(Device(kind, None if kind == "cpu" else 0))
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
    build: Build, device: torch.device, builder: Builder, shared: Shared
) -> dict[str, torch.Tensor]:
    places = {
        storage_of(weight): CPU if weight.device.type == "cpu" else device
        for weight in build.weights.values()
    }
    common = _unwritten(build)
    found = {
        s: shared[s.data, to] for s, to in places.items() if s in common and (s.data, to) in shared
    }
    builder.memory.expect(storage for storage in places if storage not in found)
    builder.memory.read(s for s, to in places.items() if to == CPU and s not in found)
    for storage, to in places.items():
        if storage not in found:
            found[storage] = builder.memory.storage(storage, to)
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
    if build.source is None or not is_safe:
        return set()
    parameters = {constant.fqn for constant in build.source.constants if constant.is_parameter}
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
            return compat_aoti.package_loader(path, cache.MODEL, *dataclasses.astuple(options))
        except RuntimeError as error:
            if compat_aoti.wants_zip(error) and not path.endswith(".pt2"):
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
