"""A stored tree to torch's ``TreeSpec``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pt2kit.compat.pytrees import (
    ModulePrototype,
    container_types,
    containers_by_saved_name,
    leaf_spec,
    pytree,
    serialized_type,
)
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.objects.classes import (
    find_module_class,
    global_of,
    subclasses_of,
    weight_names,
)
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.stand_ins import saved_name, stand_in
from pt2kit.syntax.treespec import DEFAULTDICT, NAMEDTUPLE, Tree


def decode_tree(tree: Tree, decoder: ValueDecoder, where: str) -> Any:
    if tree.kind == "leaf":
        return leaf_spec()
    children = [decode_tree(child, decoder, where) for child in tree.children]
    if tree.kind == "namedtuple":
        cls = _find_namedtuple(tree) or stand_in(tree)
        # torch flattens a registered namedtuple under its own class or under `namedtuple`.
        probe = pytree.tree_structure(tuple.__new__(cls, range(len(children))))
        return pytree.TreeSpec(probe.type, probe.context, children)
    cls = find_container(tree.type)
    if cls is None and (module_class := find_module_class(tree)) is not None:
        context: Any = [weight_names(tree), ModulePrototype(module_class)]
        return pytree.TreeSpec(module_class, context, children)
    registered = serialized_type(cls)
    if tree.type in ("builtins.dict", "collections.OrderedDict"):
        context = decoder(list(tree.keys or ()), where)
    elif tree.type == DEFAULTDICT:
        context = decoder([tree.context[0], list(tree.keys or ())], where)
    elif registered and registered.from_dumpable_context and not tree.is_ours:
        try:
            context = registered.from_dumpable_context(tree.dumped)
        except Exception as error:
            raise CorruptArchiveError(
                f"{where}: {quote(tree.type)} cannot read its saved context ({error!r}).",
                "Use the version of its package that saved the program.",
            ) from error
    else:
        context = decoder(tree.context, where)
    return pytree.TreeSpec(cls or stand_in(tree), context, children)


def find_container(name: str) -> Any:
    """The registered type that is saved under `name`, or None."""
    found = containers_by_saved_name().get(name)
    if found is not None and serialized_type(found):
        return found
    classes = (cls for cls in container_types() if isinstance(cls, type))
    return next((c for c in classes if str(global_of(c)) == name and not saved_name(c)), None)


def _find_namedtuple(tree: Tree) -> Any:
    """The application's class, if it still has the fields that were saved."""
    name = tree.context if tree.type == NAMEDTUPLE else tree.type
    named = (c for c in subclasses_of(tuple) if str(global_of(c)) == name and not saved_name(c))
    registered = containers_by_saved_name().get(name)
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
        for cls in containers_by_saved_name().values()
        if pytree.is_namedtuple_class(cls) and not saved_name(cls)
        if (cls.__name__, tuple(cls._fields)) == (name, tree.keys)
    }
    return found.pop() if len(found) == 1 else None
