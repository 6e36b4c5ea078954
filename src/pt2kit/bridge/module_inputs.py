"""Modules among a program's inputs, which torch treats as containers of their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch

from pt2kit.bridge.classes import global_of, subclasses_of
from pt2kit.schema.values import Object, Value, entries_of
from pt2kit.syntax.treespec import Tree


def is_module_class(cls: Any) -> TypeGuard[type[torch.nn.Module]]:
    return isinstance(cls, type) and issubclass(cls, torch.nn.Module)


def weight_names(tree: Tree) -> list[str] | None:
    """The names of the tree's children, if it has the form in which torch saves a module."""
    match tree.kind, tree.context:
        case "other", [list(names), None] if len(names) == len(tree.children):
            return names if all(type(name) is str for name in names) else None
    return None


def find_module_class(tree: Tree) -> type[torch.nn.Module] | None:
    if weight_names(tree) is None:
        return None
    classes = (torch.nn.Module, *subclasses_of(torch.nn.Module))
    return next((cls for cls in classes if str(global_of(cls)) == tree.type), None)


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def stored_weight(module: Value, path: str) -> Value:
    """The weight at `path` in a pickled module, or None."""
    found = module
    for name in path.split("."):
        state = found.state if isinstance(found, Object) and isinstance(found.state, dict) else {}
        tables = (state.get(table) for table in ("_parameters", "_buffers", "_modules"))
        entries = (entry for table in tables for entry in entries_of(table) or ())
        found = next((item for key, item in entries if key == name), None)
    return found


def weights_only(
    cls: type[torch.nn.Module], names: Sequence[str], weights: Sequence[torch.Tensor]
) -> torch.nn.Module:
    """An instance that holds the weights and nothing else, made without running its class."""
    root = object.__new__(cls)
    vars(root).update(vars(torch.nn.Module()))
    for path, weight in zip(names, weights, strict=True):
        *parents, name = path.split(".")
        owner: Any = root
        for parent in parents:
            owner = owner._modules.setdefault(parent, torch.nn.Module())
        is_parameter = isinstance(weight, torch.nn.Parameter)
        (owner._parameters if is_parameter else owner._buffers)[name] = weight
    return root
