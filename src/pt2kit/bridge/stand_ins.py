"""Inert containers for the types that a program names and this process lacks.

torch finds container types in one registry for the process, so a stand-in lives as long as the
process does. It is not registered under the saved name, which the real class may yet claim.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

from pt2kit.bridge import compat
from pt2kit.bridge.compat import pytree
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree

_CLASSES: dict[tuple[Any, ...], type] = {}
_SAVED_NAMES: dict[type, str] = {}
_LOCK = threading.Lock()


def saved_name(cls: Any) -> str | None:
    """The name that `cls` stands in for, if it is a stand-in."""
    return _SAVED_NAMES.get(cls) if isinstance(cls, type) else None


def stand_in(tree: Tree) -> type:
    name = tree.context if tree.type == NAMEDTUPLE else tree.type
    fields: tuple[str, ...] = ()
    if tree.kind == "namedtuple":
        fields = tree.keys or tuple(f"item{index}" for index in range(len(tree.children)))
    elif tree.kind == "dataclass":
        fields = (*tree.context[0], *tree.context[1])
    key = (name, tree.kind, frozenset(fields) if tree.kind == "dataclass" else fields)
    with _LOCK:
        if key not in _CLASSES:
            cls = _CLASSES[key] = _MAKERS[tree.kind](fields)
            module, _, short = name.rpartition(".")
            if all(part.isidentifier() for part in name.replace("<locals>", "_").split(".")):
                cls.__module__, cls.__name__, cls.__qualname__ = module or __name__, short, short
            _SAVED_NAMES[cls] = name
        return _CLASSES[key]


class _SameFields(type):
    """torch compares namedtuple classes, so this lets a caller bring their own."""

    def __eq__(cls, other: object) -> bool:
        return pytree.is_namedtuple_class(other) and other._fields == cls._fields  # type: ignore[attr-defined]

    __hash__ = type.__hash__


def _namedtuple(fields: Sequence[str]) -> type:
    base = collections.namedtuple("StandIn", fields, rename=True)  # type: ignore[misc]
    return _SameFields("StandIn", (base,), {"__slots__": ()})


def _dataclass(fields: Sequence[str]) -> type:
    cls = dataclasses.make_dataclass("StandIn", [(name, Any, None) for name in fields])

    def flatten(value: Any) -> tuple[list[Any], Any]:
        present = [name for name in fields if getattr(value, name) is not None]
        pairs = [(pytree.GetAttrKey(name), getattr(value, name)) for name in present]
        return pairs, [present, [name for name in fields if name not in present]]

    def unflatten(values: Any, context: Any) -> Any:
        return cls(**dict(zip(context[0], values, strict=True)))

    compat.register_container(cls, flatten, unflatten)
    return cls


class _Record(collections.OrderedDict[str, Any]):
    """Like a transformers ``ModelOutput``: its items answer to key, attribute and position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, (int, slice)) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def _mapping(_: Sequence[str]) -> type:
    cls = type("StandIn", (_Record,), {})
    compat.register_container(
        cls,
        lambda value: ([(pytree.MappingKey(k), item) for k, item in value.items()], list(value)),
        lambda values, keys: cls(zip(keys, values, strict=True)),
    )
    return cls


class _Items(list[Any]):
    """The items of a container that is otherwise unknown."""

    def __init__(self, items: Any = (), context: Any = None) -> None:
        super().__init__(items)
        self.context = context


def _other(_: Sequence[str]) -> type:
    cls = type("StandIn", (_Items,), {})
    compat.register_container(
        cls,
        lambda value: (
            [(pytree.SequenceKey(i), item) for i, item in enumerate(value)],
            value.context,
        ),
        cls,
    )
    return cls


_MAKERS = {"namedtuple": _namedtuple, "dataclass": _dataclass, "mapping": _mapping, "other": _other}
