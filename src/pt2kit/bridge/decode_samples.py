"""Stored sample inputs to the leaves of the input tree, without needing the containers' classes."""

from __future__ import annotations

from typing import Any

import torch

from pt2kit.bridge import compat
from pt2kit.bridge.build import Builder
from pt2kit.bridge.compat import pytree
from pt2kit.bridge.devices import META, torch_dtype
from pt2kit.bridge.trees import find_container
from pt2kit.checks import Checked
from pt2kit.errors import CorruptArchiveError
from pt2kit.schema.codes import DTYPE_BY_CODE
from pt2kit.schema.program import Argument, SymInt
from pt2kit.schema.unions import value_name
from pt2kit.schema.values import Object, Value, entries_of, tensors_in
from pt2kit.syntax.names import inert
from pt2kit.syntax.treespec import Tree


def decode_samples(checked: Checked, in_spec: Any, builder: Builder) -> Any:
    """``(args, kwargs)``, or None if there are none and nothing depends on them."""
    samples, where = checked.model.samples, f"{checked.model.where}: the sample inputs"
    if samples is not None:
        leaves = _leaves(samples, checked.call.inputs, builder, where)
    elif checked.guards:
        # torch enforces guards only if there are samples, of which it reads just the structure.
        leaves = [_stand_in(arg, checked) for arg in checked.user_inputs]
    else:
        return None
    try:
        return _with_inert_keys(in_spec).unflatten(leaves)
    except Exception as error:  # The application's containers may raise anything.
        raise CorruptArchiveError(
            f"{where}: do not fit the program's inputs ({error!r}). Save the program again."
        ) from error


def _leaves(value: Value, tree: Tree, builder: Builder, where: str) -> list[Any]:
    if tree.kind == "leaf":
        leaf = builder(value, where)
        if pytree.tree_structure(leaf).is_leaf():
            return [leaf]
    elif (parts := _parts(value, tree)) is not None:
        pairs = zip(parts, tree.children, strict=True)
        return [leaf for part, child in pairs for leaf in _leaves(part, child, builder, where)]
    elif not tree.leaf_count:
        return []
    elif find_container(tree.type) is None and len(tensors := tensors_in(value)) == tree.leaf_count:
        return builder(tensors, where)
    elif len(leaves := pytree.tree_leaves(builder(value, where))) == tree.leaf_count:
        return leaves
    raise CorruptArchiveError(f"{where}: do not fit the program's inputs. Save the program again.")


def _parts(value: Value, tree: Tree) -> list[Value] | None:
    """The children of a container in the tree's order, if its pickled form shows them."""
    parts: Any = None
    if isinstance(value, (tuple, list)):
        parts = value
    elif tree.keys is not None and (entries := _named_parts(value, tree)) is not None:
        by_key = {key: item for key, item in entries if not isinstance(key, (list, dict))}
        is_named = all(key in by_key for key in tree.keys)
        parts = [by_key[key] for key in tree.keys] if is_named else [item for _, item in entries]
    elif isinstance(value, Object) and tree.kind in ("namedtuple", "sequence"):
        parts = value.args if tree.kind == "namedtuple" else value.items
    return list(parts) if parts is not None and len(parts) == len(tree.children) else None


def _named_parts(value: Value, tree: Tree) -> list[tuple[Value, Value]] | None:
    if tree.kind == "mapping":
        return entries_of(value)
    if tree.kind == "dataclass" and isinstance(value, Object):
        groups = value.state if isinstance(value.state, tuple) else (value.state,)
        if all(group is None or isinstance(group, dict) for group in groups):
            return [entry for group in groups if group for entry in group.items()]
    return None


def _stand_in(arg: Argument, checked: Checked) -> Any:
    graph, name = checked.model.program.graph_module.graph, value_name(arg) or ""
    if (meta := graph.tensor_values.get(name)) is not None:
        dtype = torch_dtype(DTYPE_BY_CODE[meta.dtype])
        return torch.empty([_example_size(size) for size in meta.sizes], dtype=dtype, device=META)
    if name in graph.sym_int_values:
        return _example_size(graph.sym_int_values[name])
    literal = next((value for key, value in arg.items() if key != "as_none"), None)
    return (
        float(literal)
        if "as_float" in arg
        else literal
        if not name and "as_value" not in arg
        else None
    )  # type: ignore[arg-type]


def _example_size(size: SymInt) -> int:
    hint = size.as_expr.hint.as_int if size.as_expr and size.as_expr.hint else size.as_int
    return 2 if hint is None else max(hint, 0)


def _with_inert_keys(spec: Any) -> Any:
    """``module()`` pastes the keys of the sample inputs into code."""
    if spec.is_leaf():
        return spec
    children = [_with_inert_keys(child) for child in compat.tree_children(spec)]
    return pytree.TreeSpec(spec.type, _inert_context(spec.context), children)


def _inert_context(context: Any) -> Any:
    if type(context) is list:
        return [_inert_context(item) for item in context]
    if type(context) is dict:
        return {inert(key): _inert_context(item) for key, item in context.items()}
    return inert(context)
