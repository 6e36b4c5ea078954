"""``node.meta`` dicts that fill themselves, all at once, when any of them is first touched."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Filler:
    """Runs `fill` once. Other threads wait for it, and it may touch the dicts itself."""

    def __init__(self, fill: Callable[[], None]) -> None:
        self._fill: Callable[[], None] | None = fill
        self._lock = threading.RLock()
        self._is_running = False
        self._waiting: list[LazyMeta] = []

    def new_meta(self) -> dict[str, Any]:
        # C code that asks a dict's size directly must not take it for empty.
        meta = LazyMeta(val=None)
        meta.filler = self
        self._waiting.append(meta)
        return meta

    def run(self) -> None:
        with self._lock:
            if self._fill is None or self._is_running:
                return
            self._is_running = True
            try:
                self._fill()
            finally:
                self._is_running = False
            for meta in self._waiting:
                meta.__class__ = Meta  # type: ignore[assignment]
            self._fill, self._waiting = None, []


class Meta(dict[str, Any]):
    """A dict in all but name, which copies and pickles as a plain one."""

    __slots__ = ("filler",)
    filler: Filler
    __copy__ = dict.copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class LazyMeta(Meta):
    __slots__ = ()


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
    if callable(getattr(Meta, _name)) and _name not in _NOT_ABOUT_ITEMS:
        setattr(LazyMeta, _name, _after_filling(_name))
