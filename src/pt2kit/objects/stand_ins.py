"""Stand-ins for the container types that this process lacks.

torch finds container types in one registry for the process. A stand-in is not registered there
under the saved name, which the real class may yet claim, and is taken out once nothing uses it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from pt2kit.compat.pytrees import (
    container_functions,
    deregister_container,
    pytree,
    register_container,
)
from pt2kit.locks import ForkSafeLock
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree

#: Held from when a class is looked up until a tree spec or an instance shows that it is in use.
_LOCK = ForkSafeLock()
#: How many stand-ins may gather before the unused ones are looked for, which scans the heap.
_SPARE = 64
#: Stock torch does not record the unset fields of a ``ModelOutput``.
_USUAL_FIELDS = (
    *("loss", "logits", "pooler_output", "last_hidden_state", "past_key_values"),
    *("hidden_states", "attentions", "cross_attentions", "encoder_last_hidden_state"),
    *("encoder_hidden_states", "encoder_attentions", "decoder_hidden_states", "decoder_attentions"),
)


def saved_name(cls: Any) -> str | None:
    """The name that `cls` stands in for, if it is a stand-in."""
    name = getattr(cls, "__saved_name__", None)  # dynamo cannot trace ``vars`` of a class.
    is_own = name and isinstance(cls, type) and not hasattr(cls.__mro__[1], "__saved_name__")
    return name if is_own else None


def field_names(cls: Any) -> list[str]:
    """Of a mapping that has fields and holds only those that are set, as a ``ModelOutput`` does."""
    if not (isinstance(cls, type) and issubclass(cls, dict)):
        return []
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._field_names) if issubclass(cls, _Record) else []


def spec_with_stand_in(
    tree: Tree, known_fields: Mapping[str, Sequence[str]], context: Any, children: list[Any]
) -> Any:
    with _LOCK():
        return pytree.TreeSpec(stand_in(tree, known_fields), context, children)


def stand_in(tree: Tree, known_fields: Mapping[str, Sequence[str]]) -> type:
    name = tree.context if tree.type == NAMEDTUPLE else tree.type
    fields: tuple[str, ...] = ()
    if tree.kind == "namedtuple":
        fields = tree.keys or tuple(f"item{index}" for index in range(len(tree.children)))
    elif tree.kind == "dataclass":
        fields = (*tree.context[0], *tree.context[1])
    cls = _CLASSES.get(name, tree.kind, fields)
    if issubclass(cls, _Record):
        usual = _USUAL_FIELDS if name.startswith("transformers.") else ()
        cls._field_names = tuple(dict.fromkeys((*known_fields.get(name, usual), *cls._field_names)))
    return cls


class _Classes:
    """One class for each saved type, for as long as it is in use."""

    def __init__(self) -> None:
        self._by_key = weakref.WeakValueDictionary[tuple[Any, ...], type]()
        #: Those that torch's registry keeps alive, which is all but the namedtuples.
        self._registered: dict[type, tuple[Any, ...]] = {}
        self._room = _SPARE

    def get(self, name: str, kind: str, fields: tuple[str, ...]) -> type:
        key = (name, kind, frozenset(fields) if kind == "dataclass" else fields)
        with _LOCK():
            if (cls := self._by_key.get(key)) is None:
                if len(self._registered) >= self._room:
                    self._release_unused()
                cls = self._by_key[key] = _new_class(name, kind, fields)
                if kind != "namedtuple":
                    self._registered[cls] = key
            return cls

    def _release_unused(self) -> None:
        gc.collect()
        # The first scan is cheap, and leaves the second few classes to look for.
        for cls in _unused(_without_spec(list(self._registered))):
            del self._by_key[self._registered.pop(cls)]
            deregister_container(cls)
        self._room = 2 * len(self._registered) + _SPARE


_CLASSES = _Classes()


def _without_spec(classes: list[type], holders: list[Any] | None = None) -> list[type]:
    holders = gc.get_referrers(pytree.TreeSpec) if holders is None else holders
    specs = (holder for holder in holders if type(holder) is pytree.TreeSpec)
    used = {id(getattr(spec, "type", None)) for spec in specs}
    return [cls for cls in classes if id(cls) not in used]


def _unused(classes: list[type]) -> list[type]:
    """Those with no tree spec and no instance. It is one scan, since either can make the other."""
    holders = gc.get_referrers(pytree.TreeSpec, *classes)
    seen, with_instances = set(map(id, holders)), {id(type(holder)) for holder in holders}
    # gc.freeze() hides the users of a class from the scan, but then it hides the class too.
    visible = [cls for cls in classes if id(cls.__mro__) in seen]
    return [cls for cls in _without_spec(visible, holders) if id(cls) not in with_instances]


def _new_class(name: str, kind: str, fields: tuple[str, ...]) -> type:
    cls: Any = _MAKERS[kind](fields)
    cls.__reduce__ = functools.partialmethod(_pickled, name, kind, fields)
    cls.__saved_name__ = name
    module, _, short = name.rpartition(".")
    if all(part.isidentifier() for part in name.replace("<locals>", "_").split(".")):
        cls.__module__, cls.__name__, cls.__qualname__ = module or __name__, short, short
    return cls


def _pickled(value: Any, name: str, kind: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    """No process can import a stand-in, so the other one makes its own."""
    if kind == "namedtuple":
        return _unpickled, (name, kind, fields, tuple(value), None, ())
    children, context = container_functions(type(value)).flatten_fn(value)
    return _unpickled, (name, kind, fields, children, context, field_names(type(value)))


def _unpickled(
    name: str, kind: str, fields: tuple[str, ...], children: Any, context: Any, unset: Sequence[str]
) -> Any:
    with _LOCK():
        cls: Any = _CLASSES.get(name, kind, fields)
        if unset:
            cls._field_names = tuple(dict.fromkeys((*unset, *cls._field_names)))
        if kind == "namedtuple":
            return cls(*children)
        return container_functions(cls).unflatten_fn(children, context)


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

    register_container(cls, flatten, unflatten)
    return cls


class _Record(collections.OrderedDict[str, Any]):
    """Like a transformers ``ModelOutput``: its items answer to key, attribute and position."""

    _field_names: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self._field_names:
            raise AttributeError(name)
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, (int, slice)) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def _mapping(_: Sequence[str]) -> type:
    cls = type("StandIn", (_Record,), {})
    register_container(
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
    register_container(
        cls,
        lambda value: (
            [(pytree.SequenceKey(i), item) for i, item in enumerate(value)],
            value.context,
        ),
        cls,
    )
    return cls


_MAKERS = {"namedtuple": _namedtuple, "dataclass": _dataclass, "mapping": _mapping, "other": _other}
