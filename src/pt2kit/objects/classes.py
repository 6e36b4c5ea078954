"""The classes that an archive names, among those that the application already has.

A module among a program's inputs is one too: torch treats it as a container of its weights.
"""

from __future__ import annotations

import enum
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch

from pt2kit.checks.allowed_values import BUILT_IN, NOT_DATA
from pt2kit.compat.eager import attach, is_opaque_type, opaque_types, submodules_of
from pt2kit.compat.pytrees import container_functions, container_types, pytree
from pt2kit.errors import NotRegisteredError, Remedy, UnknownClassError, quote
from pt2kit.limits import Trust
from pt2kit.schema.values import Global, Object, Value, entries_of
from pt2kit.syntax.treespec import Tree

_MISSING = object()


def global_of(thing: Any) -> Global:
    return Global(thing.__module__, thing.__qualname__)


def subclasses_of(cls: type) -> Iterator[type]:
    """Newest first, since a class that is defined again replaces the old one."""
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in reversed(subclasses):
        yield subclass
        yield from subclasses_of(subclass)


def find_imported(name: Global) -> Any:
    """What `name` refers to, or None. It imports nothing and runs no module's ``__getattr__``."""
    found: Any = sys.modules.get(name.module, _MISSING)
    for part in name.name.split("."):
        if isinstance(found, enum.EnumMeta) and part in found.__members__:
            found = found[part]
        elif found is not _MISSING:
            found = inspect.getattr_static(found, part, _MISSING)
    return None if found is _MISSING else found


def resolve(name: Global, trust: Trust, where: str) -> Any:
    """What `name` refers to, if an archive may refer to it."""
    found = find_imported(name)
    if found is None:
        found = _find_unreachable(name)
    if found is not None and (name in BUILT_IN or is_permitted(found)):
        return found
    if not trust.allows(str(name)):
        if found is None:
            raise UnknownClassError(
                f"{where}: {quote(str(name))} has not been imported.",
                Remedy(
                    "Import and register it first or, if you trust this file, pass {trust}.",
                    trust={str(name)},
                ),
            )
        trust.require(str(name), NOT_DATA, where)
    try:
        found = importlib.import_module(name.module)
        for part in name.name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise NotRegisteredError(
            f"{where}: cannot import {quote(str(name))} ({error}).",
            "Install the package that has it.",
        ) from error
    return found


def needs_trust(dotted: str) -> bool:
    """Whether `resolve` would refuse this ``module.Name`` here."""
    parts = dotted.split(".")
    for name in (Global(".".join(parts[:at]), ".".join(parts[at:])) for at in range(1, len(parts))):
        if name.module in sys.modules:
            found = find_imported(name)
            if is_permitted(_find_unreachable(name) if found is None else found):
                return False
    return True


def is_permitted(thing: Any) -> bool:
    if isinstance(thing, enum.Enum) or any(thing is safe for safe in _safe_globals()):
        return True
    if not isinstance(thing, type):
        return False
    numpy = sys.modules.get("numpy")
    return (
        issubclass(thing, (enum.Enum, torch.Tensor))
        or container_functions(thing) is not None
        or thing is pytree.ConstantNode
        or pytree.is_namedtuple_class(thing)
        or is_opaque_type(thing)
        or (numpy is not None and issubclass(thing, (numpy.number, numpy.bool_)))
    )


def _safe_globals() -> list[Any]:
    """What the application has declared fit for ``torch.load(weights_only=True)``."""
    entries = torch.serialization.get_safe_globals()
    return [entry[0] if isinstance(entry, tuple) else entry for entry in entries]


def _find_unreachable(name: Global) -> Any:
    """A class that no module lists, such as one defined in a function, or a member of one."""
    owner, _, member = name.name.rpartition(".")
    candidates = (
        *container_types(),
        *reversed(opaque_types()),
        *(cls for base in (enum.Enum, torch.Tensor, tuple) for cls in subclasses_of(base)),
    )
    for cls in candidates:
        if isinstance(cls, type) and cls.__module__ == name.module:
            if cls.__qualname__ == name.name:
                return cls
            if cls.__qualname__ == owner and issubclass(cls, enum.Enum):
                return cls.__members__.get(member)
    return None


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


def module_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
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
            owner = submodules_of(owner).setdefault(parent, torch.nn.Module())
        is_parameter = isinstance(weight, torch.nn.Parameter)
        attach(owner, name, weight, "parameter" if is_parameter else "buffer")
    return root
