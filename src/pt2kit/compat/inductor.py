"""The private torch APIs for compiled code and the native runtime. See `compat` for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit.compat import import_module

_IN_LIBRARY = "aot_inductor.package_constants_in_so"
_DISK_FORMAT = "aot_inductor.package_constants_on_disk_format"


def package_loader(
    path: str, model: str, single_threaded: bool, runners: int, device: int, affinity: bool
) -> Any:
    loader = torch._C._aoti.AOTIModelPackageLoader
    if not affinity:
        return loader(path, model, single_threaded, runners, device)
    try:
        return loader(path, model, single_threaded, runners, device, affinity)
    except TypeError:
        raise ValueError(f"torch {torch.__version__} has no use_stream_affinity") from None


def wants_zip(error: RuntimeError) -> bool:
    """Whether `package_loader` failed for being given a folder, which it takes from torch 2.13."""
    return "Failed to initialize zip archive" in str(error)


def weight_options(given: Mapping[str, Any], share_weights: bool) -> dict[str, Any]:
    """The compiler's options that keep weights out of the library, unless `given` decides it."""
    if any(key.startswith("aot_inductor.package_constants") for key in given):
        return {}
    if hasattr(import_module("torch._inductor.config").aot_inductor, _DISK_FORMAT.split(".")[1]):
        return {_IN_LIBRARY: False, _DISK_FORMAT: "binary_blob"}
    # Torch 2.9 has no blob, so its loaders find weights only inside the library.
    outside = {_IN_LIBRARY: False, "aot_inductor.package_constants_on_disk": True}
    return outside if share_weights else {}


def compile_to_files(module: torch.fx.GraphModule, samples: Any, options: dict[str, Any]) -> Any:
    return import_module("torch._inductor").aot_compile(module, *samples, options=options)


def native_runner_class() -> Any:
    """None where torch has only the stub of its native runtime."""
    runner = getattr(getattr(torch._C, "_nativert", None), "PyModelRunner", None)
    return runner if hasattr(runner, "run") else None
