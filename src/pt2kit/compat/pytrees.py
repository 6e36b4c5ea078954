"""torch's tree specs, and its registry of container types."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.compat.capabilities import PrivateModule, needs_private, private_imports

with private_imports():
    from torch.fx import _pytree as fx_pytree
    from torch.utils import _pytree

#: For its functions and classes, which have been stable. Its registries are read only here.
pytree: Any = PrivateModule(_pytree)


@needs_private
def tree_children(spec: Any) -> list[Any]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs


@needs_private
def leaf_spec() -> Any:
    return _pytree.tree_structure(0)


@needs_private
def container_types() -> list[Any]:
    """List the registered container types, newest first."""
    return list(_pytree.SUPPORTED_NODES)[::-1]


@needs_private
def container_functions(cls: Any) -> Any:
    """What flattens and unflattens a type, or None if it is not registered."""
    return _pytree.SUPPORTED_NODES.get(cls)


@needs_private
def containers_by_saved_name() -> Mapping[str, Any]:
    return _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


@needs_private
def serialized_type(cls: Any) -> Any:
    """How a container type is saved, or None if it has no name to be saved under."""
    found = _pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    is_named = found and found.serialized_type_name != _pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    return found if is_named else None


@needs_private
def container_type(value: Any) -> Any:
    """The type under which torch flattens `value`. FX's frozen lists and dicts count as plain."""
    kind = _pytree._get_node_type(value)
    frozen = torch.fx.immutable_collections
    return {frozen.immutable_list: list, frozen.immutable_dict: dict}.get(kind, kind)


@needs_private
def is_namedtuple_spec(spec: Any) -> bool:
    return spec.type is collections.namedtuple or _pytree.is_namedtuple_class(spec.type)


@needs_private
def register_container(
    cls: type, flatten_with_keys: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    def flatten(value: Any) -> tuple[list[Any], Any]:
        pairs, context = flatten_with_keys(value)
        return [item for _, item in pairs], context

    _pytree._private_register_pytree_node(
        cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys
    )
    fx_pytree.register_pytree_flatten_spec(cls, lambda value, _: flatten(value)[0])


@needs_private
def deregister_container(cls: type) -> None:
    """Forget a container type. torch's function fails for the second that has no saved name."""
    fx_pytree._deregister_pytree_flatten_spec(cls)
    with _pytree._NODE_REGISTRY_LOCK:
        del _pytree.SUPPORTED_NODES[cls], _pytree.SUPPORTED_SERIALIZED_TYPES[cls]


class ModulePrototype:
    """What torch compares classes by, and copies from, in the tree spec of a module input."""

    def __init__(self, cls: type, sample: torch.nn.Module | None = None) -> None:
        self._proto_cls = cls
        self.sample = sample

    def __call__(self) -> torch.nn.Module | None:
        return self.sample

    def __eq__(self, other: object) -> bool:
        return getattr(other, "_proto_cls", None) is self._proto_cls

    def __hash__(self) -> int:
        return hash(self._proto_cls)


@needs_private
def input_tree(module: torch.fx.GraphModule) -> Any:
    """Get the tree spec of ``(args, kwargs)`` from what ``ExportedProgram.module()`` returns."""
    return module._in_spec


@needs_private
def flat_inputs(module: torch.fx.GraphModule, args: Any, kwargs: Any) -> list[Any]:
    """Flatten a call as the generated code does, so a dict's keys may come in any order."""
    return fx_pytree.tree_flatten_spec((args, kwargs), input_tree(module))
