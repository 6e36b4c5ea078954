"""Reading exported programs, and running them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.export import ExportedProgram

from pt2kit.container import File
from pt2kit.errors import UnsupportedError, quote
from pt2kit.fx.decode.program import decode_program
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress
from pt2kit.objects.decode.values import placed_storages
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading, RunnerOptions, TrustArgument
from pt2kit.runtime.module import direct_module


@dataclasses.dataclass
class PT2ArchiveContents:
    exported_programs: dict[str, ExportedProgram]
    aoti_runners: Mapping[str, Any]
    extra_files: dict[str, Any]


def load(
    f: File,
    *,
    extra_files: MutableMapping[str, Any] | None = None,
    expected_opset_version: Mapping[str, int] | None = None,
    model: str | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> ExportedProgram:
    """Load one program, as ``torch.export.load`` does, from an archive of any torch release.

    Args:
        f: A path, a binary file or an fsspec URL.
        extra_files: A dict that receives every extra file of the archive.
        expected_opset_version: Versions that the program must have been saved with.
        model: Which program, if the archive has several.
        map_location: As in ``torch.load``. With ``"meta"`` no weight is read.
        mmap: Make the weights copy-on-write views of the file, which nothing may then
            overwrite in place.
        prefetch: With `mmap`, first pull the weights into the page cache in large reads.
        verify: Check the CRC of every member that is read.
        trust: True, or the names of operators and classes to allow that are refused by default.
        limits: Caps on what the archive may ask for.
        progress: Called with the bytes of tensor data read so far and the total.
    """
    if extra_files is not None and not isinstance(extra_files, MutableMapping):
        raise TypeError(f"extra_files must be a dict to fill, not {quote(extra_files)}")
    loading = Loading(
        f,
        expected_opset_version=expected_opset_version,
        map_location=map_location,
        mmap=mmap,
        prefetch=prefetch,
        verify=verify,
        trust=trust,
        limits=limits,
        progress=progress,
    )
    with loading.reader as reader:
        (program,) = _programs(loading, [reader.choose(model)]).values()
        if extra_files is not None:
            extra_files.update(reader.extra_files())
    return program


def load_pt2(
    f: File,
    *,
    expected_opset_version: Mapping[str, int] | None = None,
    run_single_threaded: bool = False,
    num_runners: int = 1,
    device_index: int = -1,
    load_weights_from_disk: bool = False,
    use_stream_affinity: bool = False,
    model: str | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> PT2ArchiveContents:
    """Load all that an archive holds, or with `model` only that one.

    A build's code is loaded when it is taken out of ``aoti_runners``. It gets its weights wherever
    they lie, so `load_weights_from_disk` changes nothing. `load` and `aoti_load_package` describe
    the other options.
    """
    options = RunnerOptions(run_single_threaded, num_runners, device_index, use_stream_affinity)
    loading = Loading(
        f,
        expected_opset_version=expected_opset_version,
        map_location=map_location,
        mmap=mmap,
        prefetch=prefetch,
        verify=verify,
        trust=trust,
        limits=limits,
        progress=progress,
    )
    with contextlib.ExitStack() as opened:
        reader = opened.enter_context(loading.reader)
        names, builds = reader.model_names, list(reader.builds)
        if model is not None:
            builds = [name for name in builds if name == model]
            names = [] if builds and model not in names else [reader.choose(model)]
        contents = PT2ArchiveContents(_programs(loading, names), {}, reader.extra_files())
        if builds:
            from pt2kit.runtime.aoti.loader import Runners

            contents.aoti_runners = Runners(loading, builds, options)
            opened.pop_all()
    return contents


def _programs(loading: Loading, names: list[str]) -> dict[str, ExportedProgram]:
    memory, placement = loading.memory, loading.placement
    with paused_gc():
        models = {name: loading.checked(name) for name in names}
        # Progress needs the total before the first program is read.
        for checked in models.values() if len(models) > 1 else ():
            memory.expect((storage for storage, _ in placed_storages(checked.model, placement)))
        programs = {
            name: decode_program(checked, memory, placement) for name, checked in models.items()
        }
    memory.finish()
    return programs


_RUNTIMES = ("python", "aoti", "auto", "native")


def load_module(
    f: File,
    runtime: str = "python",
    *,
    expected_opset_version: Mapping[str, int] | None = None,
    model: str | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> torch.nn.Module:
    """A module that behaves like ``load(f).module()`` and is ready much sooner.

    Args:
        runtime: ``"python"``; ``"aoti"`` for the archive's compiled code; ``"auto"`` for that
            where it can run here, and otherwise the program, with a warning that says why; or
            ``"native"`` for the C++ interpreter of torch 2.9 to 2.11. The module's ``runtime``
            attribute says which one runs it.

    `load` describes the other options.
    """
    if runtime not in _RUNTIMES:
        raise ValueError(f"runtime must be one of {_RUNTIMES}, not {quote(runtime)}")
    loading = Loading(
        f,
        expected_opset_version=expected_opset_version,
        map_location=map_location,
        mmap=mmap,
        prefetch=prefetch,
        verify=verify,
        trust=trust,
        limits=limits,
        progress=progress,
    )
    with loading.reader as reader:
        if runtime == "native":
            return _native_module(loading, model)
        if runtime == "aoti" or (runtime == "auto" and reader.builds):
            from pt2kit.runtime.aoti.loader import fitting_runner, load_runner

            runner = (load_runner if runtime == "aoti" else fitting_runner)(loading, model)
            if runner is not None:
                return runner
        return python_module(loading, reader.choose(model))


def _native_module(loading: Loading, model: str | None) -> torch.nn.Module:
    from pt2kit.runtime.native import REMEDY, NativeGraph, require_native_runtime

    require_native_runtime()
    checked = loading.checked(loading.reader.choose(model), samples=False)
    module = direct_module(checked, loading.memory, loading.placement, NativeGraph)
    if module is None:
        raise UnsupportedError(
            f"{checked.model.where}: has fake weights, or guards on a container of a custom class, "
            f"which only torch's own module can run. {REMEDY}"
        )
    vars(module)["runtime"] = "native"
    loading.memory.finish()
    return module


def python_module(loading: Loading, name: str) -> torch.nn.Module:
    with paused_gc():
        module = direct_module(
            loading.checked(name, samples=False), loading.memory, loading.placement
        )
        if module is None:
            from pt2kit.fx.decode.program import decode_program

            module = decode_program(
                loading.checked(name), loading.memory, loading.placement
            ).module()
            vars(module).setdefault("runtime", "python")
    loading.memory.finish()
    return module
