"""torch's ``TreeSpec`` to its stored form."""

from __future__ import annotations

import collections
import enum
import json
from typing import Any

from pt2kit.compat.pytrees import is_namedtuple_spec, serialized_type, tree_children
from pt2kit.errors import UnsupportedError
from pt2kit.objects.classes import (
    global_of,
    is_module_class,
)
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.stand_ins import field_names, saved_name
from pt2kit.schema.json_io import is_json
from pt2kit.schema.program import NamedTupleFields
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import is_importable
from pt2kit.syntax.treespec import LEAF_JSON, NAMEDTUPLE, OUR_KEY, PROTOCOL

_INEXACT = object()


class TreeEncoder:
    def __init__(self, encoder: ValueEncoder) -> None:
        self.encoder = encoder
        self.namedtuples: dict[str, NamedTupleFields] = {}
        #: For `ProgramNotes.trees`.
        self.exact: dict[str, str] = {}
        #: For `ProgramNotes.fields`.
        self.fields: dict[str, list[str]] = {}

    def text(self, spec: Any, *, is_output: bool = False) -> str:
        """A type's own unflatten takes a list for a tuple, so outputs can stay in torch's form."""
        exact = json.dumps([PROTOCOL, self.node(spec, lenient=False)])
        if not is_output or f'"{OUR_KEY}"' not in exact:
            return exact
        stock = json.dumps([PROTOCOL, self.node(spec, lenient=True)])
        if f'"{OUR_KEY}"' in stock or self.exact.setdefault(stock, exact) != exact:
            return exact
        return stock

    def node(self, spec: Any, lenient: bool) -> dict[str, Any]:
        if spec.is_leaf():
            return LEAF_JSON
        if is_namedtuple_spec(spec):
            name, dumped, context = self.namedtuple(spec)
        else:
            name, dumped, context = *self.container(spec, lenient), spec.context
            if fields := field_names(spec.type):
                self.fields[name] = fields
        children = [self.node(child, lenient) for child in tree_children(spec)]
        if dumped is not _INEXACT:
            return {"type": name, "context": dumped, "children_spec": children}
        where = f"The container {name} among the inputs or outputs"
        try:
            tagged = to_tagged(self.encoder(context, where))
        except ValueError as error:
            raise UnsupportedError(
                f"{where}: {error}.", "Make it a leaf of the container."
            ) from error
        return {"type": name, "context": None, "children_spec": children, OUR_KEY: tagged}

    def namedtuple(self, spec: Any) -> tuple[str, Any, str]:
        cls = spec.context
        registered = serialized_type(cls)
        known = saved_name(cls) or (registered and registered.serialized_type_name)
        name, fields = known or str(global_of(cls)), NamedTupleFields(list(cls._fields))
        while self.namedtuples.setdefault(name, fields) != fields:
            name, known = f"{name}_", None
        is_own_type = registered is not None and spec.type is cls and known
        return name if is_own_type else NAMEDTUPLE, name if known else _INEXACT, name

    def container(self, spec: Any, lenient: bool) -> tuple[str, Any]:
        """The type's name, and its context in torch's form if that is exact."""
        cls, context = spec.type, spec.context
        registered = serialized_type(cls)
        if is_module_class(cls):
            return str(global_of(cls)), json.dumps([context[0], None])
        name = saved_name(cls) or (registered and registered.serialized_type_name)
        if not name:
            return str(global_of(cls)), _INEXACT
        if cls is collections.defaultdict:
            factory, keys = context
            if not (
                isinstance(factory, type) and is_json(keys) and is_importable(global_of(factory))
            ):
                return name, _INEXACT
        if registered and registered.to_dumpable_context is not None:
            return name, registered.to_dumpable_context(context)
        try:
            is_own = not name.startswith(("builtins.", "collections."))
            return name, json.dumps(_plain(context, lenient and is_own), allow_nan=False)
        except (TypeError, ValueError):
            return name, _INEXACT


def _plain(context: Any, lenient: bool) -> Any:
    """`context` as JSON that torch reads back as it was. Raises TypeError if there is none."""
    if isinstance(context, enum.Enum) and is_importable(cls := global_of(type(context))):
        return {"__enum__": True, "fqn": f"{cls.module}:{cls.name}", "name": context.name}
    if isinstance(context, list) or (lenient and isinstance(context, tuple)):
        return [_plain(item, lenient) for item in context]
    if type(context) is dict and all(type(key) is str for key in context):
        return {key: _plain(item, lenient) for key, item in context.items()}
    if isinstance(context, str) and not isinstance(context, enum.Enum):
        return context
    if not is_json(context):
        raise TypeError
    return context
