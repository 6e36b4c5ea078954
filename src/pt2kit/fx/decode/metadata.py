"""Stored metadata to ``node.meta``. Every node's is filled when any of them is first touched."""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.checks.allowed_operators import split_operator
from pt2kit.compat.dispatcher import find_higher_order, find_overload
from pt2kit.compat.generated_code import path_reader
from pt2kit.compat.graphs import node_source
from pt2kit.errors import warn
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.classes import find_imported
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.schema.program import Tagged
from pt2kit.schema.values import Global
from pt2kit.syntax.module_stack import awkward_paths, read_stack

#: FX looks for these while it generates code, and no archive has them.
_READ_BY_CODEGEN = ("is_wrapped", "boxed_arg_indices")


class Filler:
    """Runs `fill` until it has once finished, since Ctrl-C or a fork may cut it short.

    Other threads wait for it, and it may touch the dicts itself.
    """

    def __init__(self, fill: Callable[[], None]) -> None:
        self._fill: Callable[[], None] | None = fill
        self._lock = ForkSafeLock()
        self._running_in: int | None = None
        self._waiting: list[LazyMeta] = []
        self._followers: weakref.WeakSet[Filler] = weakref.WeakSet()

    def follow(self, leader: Filler) -> None:
        """Run as part of `leader`, before anyone can edit what that has filled in."""
        with leader._lock():
            self._lock = leader._lock
            leader._followers.add(self)
            if leader._fill is None:
                self.run()

    def new_meta(self) -> dict[str, Any]:
        # C code that asks a dict's size directly must not take it for empty.
        meta = LazyMeta(val=None)
        meta.filler = self
        self._waiting.append(meta)
        return meta

    def run(self) -> None:
        with self._lock():
            if self._fill is None or self._running_in == os.getpid():
                return
            try:
                self._running_in = os.getpid()
                self._fill()
                for follower in list(self._followers):
                    follower.run()
            finally:
                self._running_in = None
            self._fill = None
            waiting = self._waiting
            self._waiting = []
            for meta in waiting:
                meta.__class__ = Meta  # type: ignore[assignment]


class Meta(dict[str, Any]):
    """A dict in all but name, which copies and pickles as a plain one."""

    __slots__ = ("filler",)
    filler: Filler
    __copy__ = dict.copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class LazyMeta(Meta):
    __slots__ = ()

    def get(self, key: str, default: Any = None, /) -> Any:
        if key not in _READ_BY_CODEGEN:
            self.filler.run()
        return dict.get(self, key, default)


def _after_filling(name: str) -> Callable[..., Any]:
    method = getattr(Meta, name)

    def call(self: LazyMeta, /, *args: Any, **kwargs: Any) -> Any:
        for meta in (self, *args):
            if type(meta) is LazyMeta:
                meta.filler.run()
        return method(self, *args, **kwargs)

    return call


_NOT_ABOUT_ITEMS = {"__new__", "__init__", "__getattribute__", "__class_getitem__", "fromkeys"}
for _name in ("__copy__", *vars(dict)):
    if callable(getattr(Meta, _name)) and _name not in (*_NOT_ABOUT_ITEMS, "get"):
        setattr(LazyMeta, _name, _after_filling(_name))


class MetadataDecoder:
    def __init__(self, decoder: ValueDecoder, module_paths: set[str], where: str) -> None:
        self.decoder = decoder
        self.where = where
        self.awkward = awkward_paths(module_paths)
        self.path = path_reader(module_paths)
        self._parsed: dict[tuple[str, str], Any] = {}

    def __call__(self, text: Mapping[str, str], exact: Mapping[str, Tagged]) -> dict[str, Any]:
        meta: dict[str, Any] = {}
        for key, entry in text.items():
            if not entry:
                continue
            if key == "stack_trace":
                meta[key] = entry
            elif key == "torch_fn":
                meta[key] = tuple(entry.split(";"))
            elif key == "custom":
                meta[key] = json.loads(entry)
            elif key in ("nn_module_stack", "source_fn_stack", "from_node"):
                if (key, entry) not in self._parsed:
                    self._parsed[key, entry] = getattr(self, f"_{key}")(entry)
                if (parsed := self._parsed[key, entry]) is not None:
                    meta[key] = parsed.copy()
        for key, tagged in exact.items():
            if key == "nn_module_stack":
                stack = self.decoder.tagged(tagged, self.where).items()
                meta[key] = {str(name): (self.path(path), str(cls)) for name, (path, cls) in stack}
            elif key in ("custom", "quantization_tag"):
                meta[key] = self.decoder.tagged(tagged, self.where)
        return meta

    def _nn_module_stack(self, text: str) -> dict[str, tuple[str, str]]:
        return {key: (self.path(path), cls) for key, path, cls in read_stack(text, self.awkward)}

    def _source_fn_stack(self, text: str) -> list[tuple[str, Any]]:
        pairs = (entry.partition(",") for entry in text.split(";"))
        return [(name, _torch_object(target) or target) for name, _, target in pairs]

    def _from_node(self, text: str) -> list[Any] | None:
        try:
            plain = json.loads(text)
            if _generations(plain) > self.decoder.limits.nesting:
                raise ValueError  # torch copies it by recursion.
            return plain and [node_source(item) for item in plain if item is not None]
        except (ValueError, TypeError, AttributeError, AssertionError, RecursionError):
            warn(f"{self.where}: a node's from_node is damaged or too deep, and is left out.")
            return None


def _generations(sources: Any) -> int:
    return max((1 + _generations(one.get("from_node")) for one in sources or () if one), default=0)


def _torch_object(name: str) -> Any:
    """Quantizers match on these objects. They are only found here, never imported or called."""
    if (parts := split_operator(name)) is not None:
        if parts[0] == "higher_order":
            return find_higher_order(parts[1])
        overload = find_overload(parts[0], parts[1], parts[2] or "default")
        return overload if overload is None or parts[2] else overload.overloadpacket
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] in ("torch", "_operator", "math") and module in sys.modules:
        found = find_imported(Global(module, attribute))
        return found if callable(found) and not isinstance(found, torch.Tensor) else None
    return None
