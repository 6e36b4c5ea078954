"""Stored sample inputs to the leaves of the input tree, without needing the containers' classes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.checks.signature import Input
from pt2kit.compat.pytrees import ModulePrototype, container_functions, pytree, tree_children
from pt2kit.errors import CorruptArchiveError, NotRegisteredError, UntrustedError, quote, warn
from pt2kit.objects.classes import find_module_class, stored_weight, weight_names, weights_only
from pt2kit.objects.decode.arguments import constant_input
from pt2kit.objects.decode.containers import find_container
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import META, torch_dtype
from pt2kit.schema.arguments import variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import SymInt, TensorMeta
from pt2kit.schema.values import Object, Value, entries_of, tensors_in
from pt2kit.syntax.escaping import inert, is_plain_text, needs_escape
from pt2kit.syntax.treespec import Tree, trees_in


def decode_samples(checked: Checked, in_spec: Any, decoder: ValueDecoder) -> Any:
    """``(args, kwargs)``, or None if there are none and nothing depends on them."""
    samples, where = checked.model.samples, f"{checked.model.where}: the sample inputs"
    leaves = None if samples is None else _in_recorded_order(checked, decoder, where)
    if samples is not None and leaves is None:
        try:
            leaves = _leaves(samples, checked.call.inputs, decoder, where)
        except (UntrustedError, NotRegisteredError) as error:
            warn(f"The sample inputs are left out. {error.problem}", error.remedy)
    if leaves is None:
        if not (checked.guards or any(map(find_module_class, trees_in(checked.call.inputs)))):
            return None
        # torch handles both only if there are samples, of which it reads just the structure.
        leaves = list(map(_placeholder, checked.user_inputs))
    try:
        return _assemble(in_spec, iter(leaves))
    except Exception as error:  # The application's containers may raise anything.
        raise CorruptArchiveError(
            f"{where}: do not fit the program's inputs ({error!r}).", "Save the program again."
        ) from error


def _in_recorded_order(checked: Checked, decoder: ValueDecoder, where: str) -> list[Any] | None:
    """The leaves without building their containers, if the manifest says which tensor is which."""
    notes, inputs = checked.model.program.notes, checked.user_inputs
    if notes is None or len(notes.sample_order) != len(inputs) or not inputs:
        return None
    tensors, leaves = tensors_in(checked.model.samples), []
    for place, given in zip(notes.sample_order, inputs, strict=True):
        if not isinstance(meta := given.description, TensorMeta):
            leaves.append(
                _placeholder(given) if meta else constant_input(given.arg, decoder, where)
            )
        elif 0 <= place < len(tensors) and len(tensors[place].sizes) == len(meta.sizes):
            leaves.append(decoder(tensors[place], where))
        else:
            return None
    return leaves


def _leaves(value: Value, tree: Tree, decoder: ValueDecoder, where: str) -> list[Any]:
    if tree.kind == "leaf":
        leaf = decoder(value, where)
        if pytree.tree_structure(leaf).is_leaf():
            return [leaf]
    elif (parts := _parts(value, tree)) is not None:
        pairs = zip(parts, tree.children, strict=True)
        return [leaf for part, child in pairs for leaf in _leaves(part, child, decoder, where)]
    elif not tree.leaf_count:
        return []
    elif find_container(tree.type) is None and len(tensors := tensors_in(value)) == tree.leaf_count:
        if len({(tensor.dtype, tensor.sizes) for tensor in tensors}) < len(tensors):
            problem = f"{where}: the tensors of the {quote(tree.type)} may be in another order."
            warn(problem, "Import and register that class first.")
        return decoder(tensors, where)
    elif len(leaves := pytree.tree_leaves(decoder(value, where))) == tree.leaf_count:
        return leaves
    raise CorruptArchiveError(
        f"{where}: do not fit the program's inputs.", "Save the program again."
    )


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
    elif (names := weight_names(tree)) is not None:
        weights = [stored_weight(value, name) for name in names]
        parts = None if any(weight is None for weight in weights) else weights
    return list(parts) if parts is not None and len(parts) == len(tree.children) else None


def _named_parts(value: Value, tree: Tree) -> list[tuple[Value, Value]] | None:
    if tree.kind == "mapping":
        return entries_of(value)
    if tree.kind == "dataclass" and isinstance(value, Object):
        groups = value.state if isinstance(value.state, tuple) else (value.state,)
        if all(group is None or isinstance(group, dict) for group in groups):
            return [entry for group in groups if group for entry in group.items()]
    return None


def _example_size(size: SymInt) -> int:
    hint = size.as_expr.hint.as_int if size.as_expr and size.as_expr.hint else size.as_int
    return 2 if hint is None else max(hint, 0)


def _assemble(spec: Any, leaves: Iterator[Any]) -> Any:
    if spec.is_leaf():
        return next(leaves)
    children = [_assemble(child, leaves) for child in tree_children(spec)]
    match spec.context:
        case [names, ModulePrototype() as prototype]:
            prototype.sample = weights_only(spec.type, names, children)
            return prototype.sample
    node = container_functions(spec.type)
    container = node.unflatten_fn(children, _inert_context(spec.context))
    if spec.type not in (tuple, list, dict) and node.flatten_with_keys_fn and spec.num_leaves:
        for key, _ in node.flatten_with_keys_fn(container)[0]:
            _check_step(key)
    return container


def _check_step(key: Any) -> None:
    """A container's own code spells the way to its items, and ``module()`` pastes that too."""
    text = str(key)
    if isinstance(key, (pytree.MappingKey, pytree.SequenceKey)):
        is_inert = not needs_escape(text.replace("'", ""))
    else:
        is_inert = is_plain_text(re.sub(r"\['?([^]]*?)'?\]", r"\1", text))
    if not is_inert:
        raise ValueError(f"{quote(text)} cannot lead to an input")


def _inert_context(context: Any) -> Any:
    """``module()`` pastes the keys of the sample inputs into code."""
    if type(context) is list:
        return [_inert_context(item) for item in context]
    if type(context) is dict:
        return {inert(key): _inert_context(item) for key, item in context.items()}
    return inert(context)


def _placeholder(given: Input) -> Any:
    if isinstance(meta := given.description, TensorMeta):
        dtype = torch_dtype(DTYPE_BY_CODE[meta.dtype])
        return torch.empty([_example_size(size) for size in meta.sizes], dtype=dtype, device=META)
    if isinstance(meta, SymInt):
        return _example_size(meta)
    kind, literal = variant(given.arg)
    if given.kind != "constant_input" or kind in ("as_none", "as_value"):
        return None
    return float(literal) if kind == "as_float" else literal
