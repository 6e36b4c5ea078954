"""Sending torch's own save, load and packaging calls to pt2kit."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Final

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.compat import running_release
from pt2kit.compat.entry_points import HOMES, Call, rebind, when_imported
from pt2kit.errors import Pt2Error
from pt2kit.locks import ForkSafeLock

_LOAD_OPTIONS: Final = (
    *("model", "map_location", "mmap", "prefetch", "verify", "sha256", "signature"),
    *("trust", "limits", "progress", "ignore_machine"),
)
_LOADERS: Final = ("load", "load_pt2", "aoti_load_package", "load_package")
_LOCK: Final = ForkSafeLock()
#: Those in force, the newest last.
_PATCHES: Final[list[TorchPatch]] = []
#: By name: torch's call, and the one that takes its place.
_SWAPS: Final[dict[str, tuple[Call, Call]]] = {}


class TorchPatch:
    """What `patch_torch` returns. It is in force until `undo`, or the end of its ``with`` block."""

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

    Args:
        load_options: For every load: `model`, `map_location`, `mmap`, `prefetch`, `verify`,
            `sha256`, `signature`, `trust`, `limits`, `progress` and `ignore_machine`.
    """
    if unknown := [name for name in load_options if name not in _LOAD_OPTIONS]:
        known = ", ".join(_LOAD_OPTIONS)
        raise TypeError(f"patch_torch() has no option {unknown[0]!r}. It takes {known}")
    patch = TorchPatch(load_options)
    with _LOCK():
        _PATCHES.append(patch)
    for home in HOMES:
        when_imported(home, _swap_calls)
    return patch


def _swap_calls(home: ModuleType) -> None:
    with _LOCK():
        for name in HOMES[home.__name__] if _PATCHES else ():
            if name not in _SWAPS and (torchs := getattr(home, name, None)):
                _SWAPS[name] = torchs, _replacement(name, torchs)
                rebind(name, *_SWAPS[name])


def _replacement(name: str, torchs: Call) -> Call:
    @functools.wraps(torchs)
    def call(*args: Any, **kwargs: Any) -> Any:
        newest = _PATCHES[-1:]
        if not newest:  # Someone has kept this function past its patch.
            return torchs(*args, **kwargs)
        given = inspect.signature(torchs).bind(*args, **kwargs).arguments
        try:
            if name in _LOADERS:
                return _load(name, given, newest[0]._load_options)
            return _save(name, given)
        except Pt2Error as error:
            # Some callers swallow it and try another format, which would hide the cause.
            hint = " Such options go to pt2kit.patch_torch()." * bool(error.remedy.options)
            message = "pt2kit refused torch's %s(): %s%s"
            logging.getLogger("pt2kit").error(message, name, error, hint * (name in _LOADERS))
            raise

    return call


def _ours(name: str) -> Call:
    return getattr(importlib.import_module("pt2kit"), name)


def _load(name: str, given: dict[str, Any], load_options: Mapping[str, Any]) -> Any:
    options = dict(load_options)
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
