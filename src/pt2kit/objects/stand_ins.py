"""Stand-ins for the container types that this process lacks, and `NamedTupleAdapter`.

torch finds container types in one registry for the process, so a stand-in lives as long as the
process does. It is not registered under the saved name, which the real class may yet claim.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import FlatArgsAdapter

from pt2kit.compat.pytrees import (
    container_functions,
    is_namedtuple_spec,
    pytree,
    register_container,
    tree_children,
)
from pt2kit.errors import Pt2Error
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree

_CLASSES: dict[tuple[Any, ...], type] = {}
_SAVED_NAMES: dict[type, str] = {}
_LOCK = threading.Lock()
#: Stock torch does not record the unset fields of a ``ModelOutput``.
_USUAL_FIELDS = (
    *("loss", "logits", "pooler_output", "last_hidden_state", "past_key_values"),
    *("hidden_states", "attentions", "cross_attentions", "encoder_last_hidden_state"),
    *("encoder_hidden_states", "encoder_attentions", "decoder_hidden_states", "decoder_attentions"),
)


def saved_name(cls: Any) -> str | None:
    """The name that `cls` stands in for, if it is a stand-in."""
    return _SAVED_NAMES.get(cls) if isinstance(cls, type) else None


def field_names(cls: Any) -> list[str]:
    """Of a mapping that has fields and holds only those that are set, as a ``ModelOutput`` does."""
    if not (isinstance(cls, type) and issubclass(cls, dict)):
        return []
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._field_names) if issubclass(cls, _Record) else []


def stand_in(tree: Tree, known_fields: Mapping[str, Sequence[str]]) -> type:
    name = tree.context if tree.type == NAMEDTUPLE else tree.type
    fields: tuple[str, ...] = ()
    if tree.kind == "namedtuple":
        fields = tree.keys or tuple(f"item{index}" for index in range(len(tree.children)))
    elif tree.kind == "dataclass":
        fields = (*tree.context[0], *tree.context[1])
    cls = _class_for(name, tree.kind, fields)
    if issubclass(cls, _Record):
        usual = _USUAL_FIELDS if name.startswith("transformers.") else ()
        cls._field_names = tuple(dict.fromkeys((*known_fields.get(name, usual), *cls._field_names)))
    return cls


def _class_for(name: str, kind: str, fields: tuple[str, ...]) -> type:
    key = (name, kind, frozenset(fields) if kind == "dataclass" else fields)
    with _LOCK:
        if key not in _CLASSES:
            cls = _CLASSES[key] = _MAKERS[kind](fields)
            cls.__reduce__ = functools.partialmethod(_pickled, name, kind, fields)  # type: ignore[assignment, method-assign]
            module, _, short = name.rpartition(".")
            if all(part.isidentifier() for part in name.replace("<locals>", "_").split(".")):
                cls.__module__, cls.__name__, cls.__qualname__ = module or __name__, short, short
            _SAVED_NAMES[cls] = name
        return _CLASSES[key]


def _pickled(value: Any, name: str, kind: str, fields: tuple[str, ...]) -> tuple[Any, ...]:
    """No process can import a stand-in, so the other one makes its own."""
    if kind == "namedtuple":
        return _unpickled, (name, kind, fields, tuple(value), None, ())
    children, context = container_functions(type(value)).flatten_fn(value)
    return _unpickled, (name, kind, fields, children, context, field_names(type(value)))


def _unpickled(
    name: str, kind: str, fields: tuple[str, ...], children: Any, context: Any, unset: Sequence[str]
) -> Any:
    cls: Any = _class_for(name, kind, fields)
    if unset:
        cls._field_names = tuple(dict.fromkeys((*unset, *cls._field_names)))
    return (
        cls(*children)
        if kind == "namedtuple"
        else container_functions(cls).unflatten_fn(children, context)
    )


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


class NamedTupleAdapter(FlatArgsAdapter):
    """For ``torch.export.unflatten(program, NamedTupleAdapter())``.

    Namedtuples are matched by field name. A field that the program does not know is dropped,
    and one that it needs and does not get is named in a `Pt2Error`.
    """

    def adapt(
        self,
        target_spec: Any,
        input_spec: Any,
        input_args: list[Any],
        metadata: dict[str, Any] | None = None,
        obj: Any = None,
    ) -> list[Any]:
        return _select(target_spec, input_spec, list(input_args), "inputs")


def _labels(spec: Any) -> list[Any]:
    if is_namedtuple_spec(spec):
        return list(spec.context._fields)
    is_mapping = isinstance(spec.type, type) and issubclass(spec.type, dict)
    has_keys = is_mapping and len(spec.context) == spec.num_children
    return list(spec.context) if has_keys else list(range(spec.num_children))


def _select(wanted: Any, given: Any, leaves: list[Any], path: str) -> list[Any]:
    if wanted.is_leaf() and given.is_leaf():
        return leaves
    are_namedtuples = is_namedtuple_spec(wanted) and is_namedtuple_spec(given)
    if not are_namedtuples and (wanted.type, wanted.num_children) != (
        given.type,
        given.num_children,
    ):
        problem = f"{path}: the program takes {wanted}, but was given {given}."
        raise Pt2Error(problem, "Pass inputs of the same structure.")
    parts, start = {}, 0
    for label, child in zip(_labels(given), tree_children(given), strict=True):
        parts[label] = child, leaves[start : start + child.num_leaves]
        start += child.num_leaves
    selected = []
    for label, child in zip(_labels(wanted), tree_children(wanted), strict=True):
        if label not in parts:
            raise Pt2Error(
                f"{path}: the program needs the field {label!r}, but was given only {list(parts)}.",
                "Add it.",
            )
        step = f".{label}" if are_namedtuples else f"[{label!r}]"
        selected += _select(child, *parts[label], path + step)
    return selected
