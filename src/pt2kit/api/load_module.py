"""The short way from a file to answers."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from pt2kit.container import File
from pt2kit.errors import quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading
from pt2kit.runtime.choose import RUNTIMES, module_of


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
    if runtime not in RUNTIMES:
        raise ValueError(f"runtime must be one of {tuple(RUNTIMES)}, not {quote(runtime)}")
    loading = Loading(
        f, map_location, mmap, prefetch, verify, trust, limits, progress, expected_opset_version
    )
    with loading.reader:
        return module_of(loading, runtime, model)
