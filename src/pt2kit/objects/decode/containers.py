"""A stored tree to torch's ``TreeSpec``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.compat.pytrees import (
    ModulePrototype,
    container_types,
    containers_by_saved_name,
    leaf_spec,
    pytree,
    serialized_type,
    tree_children,
)
from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.objects.classes import (
    find_module_class,
    global_of,
    subclasses_of,
    weight_names,
)
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.stand_ins import saved_name, spec_with_stand_in, stand_in
from pt2kit.plans.expectations import located_guards
from pt2kit.schema.model import Model
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import InputPath, is_literal_step
from pt2kit.syntax.treespec import DEFAULTDICT, NAMEDTUPLE, Tree


def decode_tree(tree: Tree, decoder: ValueDecoder, model: Model) -> Any:
    where, fields = model.where, model.program.notes.fields if model.program.notes else {}
    if tree.kind == "leaf":
        return leaf_spec()
    children = [decode_tree(child, decoder, model) for child in tree.children]
    if tree.kind == "namedtuple":
        cls = _find_namedtuple(tree) or stand_in(tree, fields)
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
    if cls is None:
        return spec_with_stand_in(tree, fields, context, children)
    return pytree.TreeSpec(cls, context, children)


def leaf_paths(tree: Tree, spec: Any) -> list[InputPath | None]:
    """The way to each leaf as this process's containers spell it, if a guard could say it."""
    steps = {
        pytree.MappingKey: ("index", "key"),
        pytree.SequenceKey: ("index", "idx"),
        pytree.GetAttrKey: ("attr", "name"),
    }
    try:
        whole = spec.unflatten([torch.empty(0, device="meta") for _ in range(tree.leaf_count)])
        paths = [path for path, _ in pytree.tree_flatten_with_path(whole)[0]]
        found = [
            tuple((steps[type(k)][0], getattr(k, steps[type(k)][1])) for k in path)
            for path in paths
        ]
    except Exception:  # The application's containers may raise anything.
        found = []
    if len(found) != tree.leaf_count:
        return [None] * tree.leaf_count
    return [path if all(map(is_literal_step, path)) else None for path in found]


def guards_by_leaf(checked: Checked, in_spec: Any) -> list[Expr]:
    """The guards, with the leaves found below containers whose keys only their classes know."""
    specs = [spec for group in tree_children(in_spec) for spec in tree_children(group)]
    return located_guards(checked, lambda at: leaf_paths(checked.parameters[at][1], specs[at]))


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
