"""Every workaround for text that torch pastes into generated code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex

from pt2kit.checks import Checked
from pt2kit.compat import running_release
from pt2kit.compat.pytrees import tree_children
from pt2kit.errors import quote, warn
from pt2kit.objects.decode.containers import guards_by_leaf, leaf_paths
from pt2kit.objects.stand_ins import saved_name
from pt2kit.syntax.escaping import InertText, safe_module_path
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import (
    InputPath,
    below_parameter,
    guard_text,
    input_text,
    is_literal_step,
    paths_in,
    regrouped,
)
from pt2kit.syntax.treespec import trees_in

_BUILT_IN = ("builtins.", "collections.")


def guard_code(checked: Checked, in_spec: Any) -> list[str]:
    """A program's guards as the text that the running torch turns into checks.

    torch finds an input by matching the way to it as text, so that must be spelled as the
    containers of this process spell it. A stand-in may do so otherwise than the real class.
    """
    if not checked.guards:
        return []
    specs = [spec for group in tree_children(in_spec) for spec in tree_children(group)]
    paths: list[tuple[str, InputPath | None]] = []
    for (name, tree), spec in zip(checked.parameters, specs, strict=True):
        is_plain = all(t.kind == "leaf" or t.type.startswith(_BUILT_IN) for t in trees_in(tree))
        paths += [(name, path) for path in (paths_in(tree) if is_plain else leaf_paths(tree, spec))]
    sees_through_stars = running_release().has("guards through *args")

    def respelled(node: Expr) -> str | None:
        """For torch 2.9, ``L['args'][0]`` and ``L['flat_args'][0]`` also become ``L['args_0']``."""
        if node.op == "input" and node.args[1] is None and _has_stand_in(in_spec):
            problem = f"module() will fail at the guard on {quote(input_text(node))}"
            warn(f"{checked.model.where}: {problem}.", "Import and register its class first.")
        if node.op != "input" or node.args[1] is None:
            return None
        (name, path), written = paths[node.args[1]], node.args[0]
        rest = below_parameter(written, name)
        if path is None or not all(map(is_literal_step, path)):
            return None
        if (sees_through_stars or written[0][1] == name) and rest in (None, path):
            return None
        return input_text(Expr("input", ((("index", name), *path),)))

    return [guard_text(regrouped(guard), respelled) for guard in guards_by_leaf(checked, in_spec)]


def _has_stand_in(spec: Any) -> bool:
    return bool(saved_name(spec.type)) or any(map(_has_stand_in, tree_children(spec)))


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
