"""Sending torch's own save, load and packaging calls to pt2kit."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import logging
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Final

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.compat import running_release
from pt2kit.compat.entry_points import HOMES, Call, as_torchs_contents, rebind, when_imported
from pt2kit.errors import Pt2Error
from pt2kit.locks import ForkSafeLock

_PLACES: Final = ("device", "map_location")
_LOADERS: Final = ("load", "load_pt2", "aoti_load_package", "load_package")
_LOCK: Final = ForkSafeLock()
#: Those in force, the newest last.
_PATCHES: Final[list[TorchPatch]] = []
#: By name: torch's call, and the one that takes its place.
_SWAPS: Final[dict[str, tuple[Call, Call]]] = {}


class TorchPatch:
    """Keeps `patch_torch` in force until `undo`, or the end of its ``with`` block."""

    def __init__(self, load_options: Mapping[str, Any]) -> None:
        self._load_options = load_options

    def undo(self) -> None:
        """Give torch its own calls back, unless another patch is still in force."""
        with _LOCK():
            if self in _PATCHES:
                _PATCHES.remove(self)
            while _SWAPS and not _PATCHES:
                name, (torchs, ours) = _SWAPS.popitem()
                rebind(name, ours, torchs)

    def __enter__(self) -> TorchPatch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torch(**load_options: Any) -> TorchPatch:
    """Make torch's calls that save, load and package be pt2kit's, in every thread.

    Those are the [calls that save, load and package](migrating.md) in ``torch.export`` and
    ``torch._inductor``, also in a module that is imported later or has run ``from torch.export
    import load``. A function that was kept under another name or inside an object is not reached,
    so patch before you import a library that does that.

    The calls keep torch's conventions: a load takes only the model named ``model`` unless you name
    another, and a compiled package has no program. A program that torch could not read back is an
    error. Each refusal is also logged to the logger ``pt2kit``, since some callers swallow errors.

    Args:
        load_options: For every load: `model`, `device`, `map_location`, `mmap`, `prefetch`,
            `verify`, `sha256`, `signature`, `trust`, `limits`, `progress`, `ignore_machine`,
            `storage_options` and `cache_dir`. The options of several patches add up, and the newest
            wins. A `sha256` holds for every file that any thread loads meanwhile.
    """
    _check_options(load_options)
    patch = TorchPatch(load_options)
    with _LOCK():
        _PATCHES.append(patch)
    for home in HOMES:
        when_imported(home, _swap_calls)
    return patch


def _option_names() -> list[str]:
    """List the options of the loaders that torch's own calls lack."""
    from pt2kit.objects.loading import LoadOptions

    names = [name for name in LoadOptions.__struct_fields__ if name != "expected_opset_version"]
    return ["model", *names, "ignore_machine"]


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse wrong options now, rather than at the first load, deep inside some library."""
    known = _option_names()
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"patch_torch() has no option {unknown[0]!r}. It takes {', '.join(known)}")
    # A loader checks its arguments before it looks at the file.
    with contextlib.suppress(Pt2Error):
        _ours("load_pt2")(io.BytesIO(), **options)


def _swap_calls(home: ModuleType) -> None:
    with _LOCK():
        if not _PATCHES:
            return
        for name in HOMES[home.__name__]:
            if name not in _SWAPS and (torchs := getattr(home, name, None)):
                _SWAPS[name] = torchs, _replacement(name, torchs)
                rebind(name, *_SWAPS[name])


def _replacement(name: str, torchs: Call) -> Call:
    @functools.wraps(torchs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (patches := _PATCHES.copy()):  # Someone has kept this function past its patch.
            return torchs(*args, **kwargs)
        given = inspect.signature(torchs).bind(*args, **kwargs).arguments
        try:
            if name not in _LOADERS:
                return _save(name, given)
            loaded = _load(name, given, _options_in_force(patches))
            return as_torchs_contents(loaded, torchs) if name == "load_pt2" else loaded
        except Pt2Error as error:
            if name in _LOADERS and not error.remedy.options.keys().isdisjoint(_option_names()):
                error.args = (f"{error} Such options go to pt2kit.patch_torch().",)
            # Some callers swallow it and try another format, which would hide the cause.
            logging.getLogger("pt2kit").error("pt2kit refused torch's %s(): %s", name, error)
            raise

    return call


def _options_in_force(patches: list[TorchPatch]) -> dict[str, Any]:
    """Merge the options, so that an inner patch keeps the digest and limits of an outer one."""
    options: dict[str, Any] = {}
    for patch in patches:
        if not patch._load_options.keys().isdisjoint(_PLACES):
            options = {name: value for name, value in options.items() if name not in _PLACES}
        options.update(patch._load_options)
    return options


def _ours(name: str) -> Call:
    return getattr(importlib.import_module("pt2kit"), name)


def _load(name: str, given: dict[str, Any], options: dict[str, Any]) -> Any:
    if name == "load":
        options.pop("ignore_machine", None)
        given["extra_files"] = given.get("extra_files") or None  # torch fills no empty dict.
    if "model_name" in given:
        options["model"] = given.pop("model_name")
    if name != "load_pt2":
        options.setdefault("model", DEFAULT_MODEL)
    return _ours(name)(**given, **options)


def _save(name: str, given: dict[str, Any]) -> Any:
    if name == "aoti_compile_and_package":
        given["include_program"] = False
    file = _ours(name)(**given, target=running_release().name)
    return os.fspath(file) if isinstance(file, os.PathLike) else file
