"""The short way from a file to answers."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from pt2kit.api.options import Loading, Progress, TrustArgument
from pt2kit.bridge.devices import MapLocation
from pt2kit.collector import paused_collector
from pt2kit.container import File
from pt2kit.errors import quote
from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.runtime.direct import direct_module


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

    `load` describes the options. The module's ``runtime`` attribute says how it runs.
    """
    if runtime != "python":
        raise ValueError(f'runtime must be "python", not {quote(runtime)}')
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
        return python_module(loading, reader.choose(model))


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
