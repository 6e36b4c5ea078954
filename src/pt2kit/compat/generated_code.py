"""Text that keeps its value in metadata, and is harmless where torch pastes it into code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex

from pt2kit.syntax.escaping import InertText, safe_module_path


class _GuardedPath(str):
    """A module path that keeps its exact text in metadata, and is harmless in generated code.

    torch makes attribute names by splitting and formatting a path, which give the safe form.
    """

    __slots__ = ()

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return str(self).split(sep, maxsplit)

    def __str__(self) -> str:
        return safe_module_path("".join(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)

    def __getitem__(self, index: Any) -> str:
        return str(self)[index]

    def replace(self, old: str, new: str, count: SupportsIndex = -1) -> str:
        return str(self).replace(old, new, count)


def path_reader(paths: Collection[str]) -> Callable[[str], str]:
    """How to load the module paths of a program that lists `paths`.

    ``unflatten`` matches the calls of a preserved module by names that it has formatted and
    names that it has not. If those differed it would drop a call, so they are all renamed.
    """
    is_repeated = any("@" in path and safe_module_path(path) != path for path in paths)
    return functools.cache(safe_module_path if is_repeated else _exact_path)


def _exact_path(path: str) -> str:
    return path if safe_module_path(path) == path else _GuardedPath(path)


def text_of(path: str) -> str:
    return "".join(path) if type(path) is _GuardedPath else path


#: Text without these could call nothing, even if some release of torch pasted the plain form.
_BRACKETS = frozenset("()[]{}")


class TextMeta(dict[str, Any]):
    """The metadata of a constant string input that has quotes or backslashes in it.

    torch uses the example value twice. ``module()`` pastes ``meta["val"]`` between quotes, so that
    must be `InertText`. The older check, which ``unflatten`` uses, wants the argument to have the
    very type of ``meta.get("val")``, so that must be a ``str``.
    """

    def get(self, key: str, default: Any = None, /) -> Any:
        value = super().get(key, default)
        return str(value) if type(value) is InertText and _BRACKETS.isdisjoint(value) else value

    def copy(self) -> TextMeta:
        return TextMeta(self)
