"""The short way from a file to answers."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from pt2kit.api.options import Loading, Progress, TrustArgument
from pt2kit.bridge.devices import MapLocation
from pt2kit.collector import paused_collector
from pt2kit.container import File
from pt2kit.errors import UnsupportedError, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.runtime.direct import direct_module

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
            from pt2kit.api.runners import fitting_runner, load_runner

            runner = (load_runner if runtime == "aoti" else fitting_runner)(loading, model)
            if runner is not None:
                return runner
        return python_module(loading, reader.choose(model))


def _native_module(loading: Loading, model: str | None) -> torch.nn.Module:
    from pt2kit.runtime.native.flat import REMEDY
    from pt2kit.runtime.native.graph import NativeGraph, require_native_runtime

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
    with paused_collector():
        module = direct_module(
            loading.checked(name, samples=False), loading.memory, loading.placement
        )
        if module is None:
            from pt2kit.bridge.decode_program import decode_program

            module = decode_program(
                loading.checked(name), loading.memory, loading.placement
            ).module()
            vars(module).setdefault("runtime", "python")
    loading.memory.finish()
    return module
