"""The compiler and its package loader."""

from __future__ import annotations

import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private
from pt2kit.compat.eager import ordinary_tensors

_IN_LIBRARY = "aot_inductor.package_constants_in_so"
_DISK_FORMAT = "aot_inductor.package_constants_on_disk_format"


@needs_private
def weight_options(given: Mapping[str, Any], share_weights: bool) -> dict[str, Any]:
    """The compiler's options that keep weights out of the library, unless `given` decides it."""
    if any(key.startswith("aot_inductor.package_constants") for key in given):
        return {}
    config = import_module("torch._inductor.config").aot_inductor
    if given.get("aot_inductor.force_mmap_weights", config.force_mmap_weights):
        return {}  # They are appended to the library, and the compiler refuses a blob too.
    if hasattr(config, _DISK_FORMAT.split(".")[1]):
        return {_IN_LIBRARY: False, _DISK_FORMAT: "binary_blob"}
    # Torch 2.9 has no blob, so its loaders find weights only inside the library.
    outside = {_IN_LIBRARY: False, "aot_inductor.package_constants_on_disk": True}
    return outside if share_weights else {}


@needs_private
def compile_to_files(module: torch.fx.GraphModule, samples: Any, options: dict[str, Any]) -> Any:
    return import_module("torch._inductor").aot_compile(module, *samples, options=options)


#: By kind of device, empty tensors that loaders no longer use and that torch never frees.
_SPARE_HANDLES: defaultdict[str, list[torch.Tensor]] = defaultdict(list)


class LoadedCode:
    """Runs a build through torch's ``AOTIModelPackageLoader``, which checks nothing.

    Most releases never let go of a tensor that they are handed as a weight. Each weight therefore
    has one handle: a tensor that is pointed at the values, and emptied when the loader dies.
    """

    @needs_private
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._run = loader.boxed_run
        self.metadata = loader.get_metadata
        self.weight_names = loader.get_constant_fqns
        #: The tree specs of the inputs and of the outputs.
        self.call_specs = loader.get_call_spec
        self.has_run = False
        self._is_lent = False
        self._handles: dict[str, torch.Tensor] = {}
        #: The weights whose handles the loader has.
        self.handed_over: set[str] = set()
        #: Gets the memory that is replaced next, and then the list for the time after.
        self._replaced: list[Any] = []
        weakref.finalize(loader, _release, self._handles).atexit = False

    def keep_alive(self, needed: object) -> None:
        """Hold on to `needed` for as long as the loader lives."""
        weakref.finalize(self._loader, id, needed).atexit = False

    def lend(self) -> Any:
        """The loader itself, which may outlive this, and may be run or given other weights."""
        self.has_run = True
        self._is_lent = True
        return self._loader

    def run(self, inputs: list[torch.Tensor]) -> list[Any]:
        # Memory that another thread replaces during this call lives until it returns.
        self.has_run = True
        _kept = self._replaced
        return self._run(inputs)

    def use_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Make the code read the memory of these tensors, which is kept alive."""
        replaced = self._replaced
        for name, tensor in tensors.items():
            if name not in self._handles:
                self._handles[name] = _new_handle(tensor.device)
            replaced.append(self._handles[name].data)
            self._handles[name].data = tensor
        new = tensors.keys() if self._is_lent else tensors.keys() - self.handed_over
        # Even with no tensor, this has the code look up addresses and fold constants again.
        self._load({name: self._handles[name] for name in new}, is_user_managed=True)
        self.handed_over.update(new)
        self._replaced = []
        replaced.append(self._replaced)

    def copy_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy the whole storage of each tensor, unchecked, into the code's own memory."""
        self._load(tensors, is_user_managed=False)
        self.handed_over.difference_update(tensors)

    def _load(self, tensors: Mapping[str, torch.Tensor], is_user_managed: bool) -> None:
        into_spare_set = False
        requires_all = False
        self._loader.load_constants(tensors, into_spare_set, requires_all, is_user_managed)


def _new_handle(device: torch.device) -> torch.Tensor:
    try:
        return _SPARE_HANDLES[device.type].pop()
    except IndexError:
        return torch.empty(0, device=device)


def _release(handles: Mapping[str, torch.Tensor]) -> None:
    with ordinary_tensors():
        for handle in handles.values():
            _SPARE_HANDLES[handle.device.type].append(handle.set_())


@needs_private
def load_code(
    path: str, model: str, single_threaded: bool, runners: int, device: int, affinity: bool
) -> LoadedCode | None:
    """Load a package. Returns None for a folder if torch takes only a zip file, as before 2.13."""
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
