"""Module paths that keep their exact text in metadata and stay harmless in generated code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex

from pt2kit.syntax.names import safe_path


class _GuardedPath(str):
    """torch makes attribute names by splitting and formatting a path, which give the safe form."""

    __slots__ = ()

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return str(self).split(sep, maxsplit)

    def __str__(self) -> str:
        return safe_path("".join(self))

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
    is_repeated = any("@" in path and safe_path(path) != path for path in paths)
    return functools.cache(safe_path if is_repeated else _exact_path)


def _exact_path(path: str) -> str:
    return path if safe_path(path) == path else _GuardedPath(path)


def text_of(path: str) -> str:
    return "".join(path) if type(path) is _GuardedPath else path
