"""torch's ``TreeSpec`` to and from its stored form."""

from __future__ import annotations

import collections
import enum
import json
from collections.abc import Iterable
from typing import Any

from pt2kit.archive.extras import is_json
from pt2kit.archive.needs import is_importable
from pt2kit.bridge import compat
from pt2kit.bridge.build import Builder
from pt2kit.bridge.classes import global_of, subclasses_of
from pt2kit.bridge.compat import pytree
from pt2kit.bridge.describe import Describer
from pt2kit.bridge.module_inputs import find_module_class, is_module_class, weight_names
from pt2kit.bridge.stand_ins import saved_name, stand_in
from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote
from pt2kit.schema.program import NamedTupleFields
from pt2kit.schema.tagged import to_tagged
from pt2kit.syntax.treespec import DEFAULTDICT, NAMEDTUPLE, OUR_KEY, PROTOCOL, Tree

_INEXACT = object()


class TreeEncoder:
    def __init__(self, describe: Describer) -> None:
        self.describe = describe
        self.namedtuples: dict[str, NamedTupleFields] = {}
        #: For `ProgramNotes.trees`.
        self.exact: dict[str, str] = {}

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
            return {"type": None, "context": None, "children_spec": []}
        if compat.is_namedtuple_spec(spec):
            name, dumped, context = self.namedtuple(spec)
        else:
            name, dumped, context = *self.container(spec, lenient), spec.context
        children = [self.node(child, lenient) for child in compat.tree_children(spec)]
        if dumped is not _INEXACT:
            return {"type": name, "context": dumped, "children_spec": children}
        where = f"The container {name} among the inputs or outputs"
        try:
            tagged = to_tagged(self.describe(context, where))
        except ValueError as error:
            raise UnsupportedError(f"{where}: {error}. Make it a leaf of the container.") from error
        return {"type": name, "context": None, "children_spec": children, OUR_KEY: tagged}

    def namedtuple(self, spec: Any) -> tuple[str, Any, str]:
        cls = spec.context
        registered = compat.serialized_type(cls)
        known = saved_name(cls) or (registered and registered.serialized_type_name)
        name, fields = known or str(global_of(cls)), NamedTupleFields(list(cls._fields))
        while self.namedtuples.setdefault(name, fields) != fields:
            name, known = f"{name}_", None
        is_own_type = registered is not None and spec.type is cls and known
        return name if is_own_type else NAMEDTUPLE, name if known else _INEXACT, name

    def container(self, spec: Any, lenient: bool) -> tuple[str, Any]:
        """The type's name, and its context in torch's form if that is exact."""
        cls, context = spec.type, spec.context
        registered = compat.serialized_type(cls)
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


def build_spec(tree: Tree, builder: Builder, where: str) -> Any:
    if tree.kind == "leaf":
        return compat.leaf_spec()
    children = [build_spec(child, builder, where) for child in tree.children]
    if tree.kind == "namedtuple":
        cls = _find_namedtuple(tree) or stand_in(tree)
        # torch flattens a registered namedtuple under its own class or under `namedtuple`.
        probe = pytree.tree_structure(tuple.__new__(cls, range(len(children))))
        return pytree.TreeSpec(probe.type, probe.context, children)
    cls = find_container(tree.type)
    if cls is None and (module_class := find_module_class(tree)) is not None:
        context: Any = [weight_names(tree), compat.ModulePrototype(module_class)]
        return pytree.TreeSpec(module_class, context, children)
    registered = compat.serialized_type(cls)
    if tree.type in ("builtins.dict", "collections.OrderedDict"):
        context = builder(list(tree.keys or ()), where)
    elif tree.type == DEFAULTDICT:
        context = builder([tree.context[0], list(tree.keys or ())], where)
    elif registered and registered.from_dumpable_context and not tree.is_ours:
        try:
            context = registered.from_dumpable_context(tree.dumped)
        except Exception as error:
            raise CorruptArchiveError(
                f"{where}: {quote(tree.type)} cannot read its saved context ({error!r}). "
                "Use the version of its package that saved the program."
            ) from error
    else:
        context = builder(tree.context, where)
    return pytree.TreeSpec(cls or stand_in(tree), context, children)


def find_container(name: str) -> Any:
    """The registered type that is saved under `name`, or None."""
    found = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    if found is not None and compat.serialized_type(found):
        return found
    classes = (cls for cls in reversed(list(pytree.SUPPORTED_NODES)) if isinstance(cls, type))
    return next((c for c in classes if str(global_of(c)) == name and not saved_name(c)), None)


def _find_namedtuple(tree: Tree) -> Any:
    """The application's class, if it still has the fields that were saved."""
    name = tree.context if tree.type == NAMEDTUPLE else tree.type
    named = (c for c in subclasses_of(tuple) if str(global_of(c)) == name and not saved_name(c))
    registered = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    candidates: Iterable[Any] = [registered] if registered else named
    for cls in candidates:
        fields = tuple(cls._fields) if pytree.is_namedtuple_class(cls) else None
        if fields is not None and len(fields) == len(tree.children) and tree.keys in (None, fields):
            return cls
    return _find_by_class_name(name, tree)


def _find_by_class_name(name: str, tree: Tree) -> Any:
    """Up to torch 2.3 no module was saved. One registered class of that name may still fit."""
    found = {
        cls
        for cls in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.values()
        if pytree.is_namedtuple_class(cls) and not saved_name(cls)
        if (cls.__name__, tuple(cls._fields)) == (name, tree.keys)
    }
    return found.pop() if len(found) == 1 else None
