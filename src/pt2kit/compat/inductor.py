"""The compiler, its package loader, and the native runtime."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.compat import import_module

_IN_LIBRARY = "aot_inductor.package_constants_in_so"
_DISK_FORMAT = "aot_inductor.package_constants_on_disk_format"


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


class LoadedCode:
    """torch's ``AOTIModelPackageLoader``, which checks nothing."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.run = loader, loader.boxed_run
        self.metadata, self.weight_names = loader.get_metadata, loader.get_constant_fqns
        #: The tree specs of the inputs and of the outputs.
        self.call_specs = loader.get_call_spec

    def use_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """The code reads the tensors themselves, which the caller must keep alive."""
        into_spare_set, requires_all, is_user_managed = False, False, True
        self.loader.load_constants(tensors, into_spare_set, requires_all, is_user_managed)


def load_code(
    path: str, model: str, single_threaded: bool, runners: int, device: int, affinity: bool
) -> LoadedCode | None:
    """None if `path` is a folder and this torch, being older than 2.13, takes only a zip file."""
    arguments = (path, model, single_threaded, runners, device, *([True] if affinity else []))
    try:
        return LoadedCode(torch._C._aoti.AOTIModelPackageLoader(*arguments))
    except TypeError:
        if not affinity:
            raise
        raise ValueError(f"torch {torch.__version__} has no use_stream_affinity") from None
    except RuntimeError as error:
        if os.path.isdir(path) and "Failed to initialize zip archive" in str(error):
            return None
        raise


def has_native_runtime() -> bool:
    """Other releases have only its stub."""
    return hasattr(getattr(getattr(torch._C, "_nativert", None), "PyModelRunner", None), "run")


def load_native(path: str, model: str) -> Callable[..., Any]:
    """A function of flat inputs. It returns None for no result, and a single one bare."""
    return torch._C._nativert.PyModelRunner(path, model).run_with_flat_inputs_and_outputs
