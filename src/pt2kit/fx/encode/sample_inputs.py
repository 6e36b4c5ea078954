"""Sample inputs to a value that stock torch can unpickle, with no more data than they show."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from pt2kit.compat.pytrees import is_namedtuple_spec, pytree, tree_children
from pt2kit.container import Window
from pt2kit.errors import UnsupportedError
from pt2kit.objects.classes import find_imported
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.schema.values import Global, Storage, Tensor, Value, is_importable, tensors_in, walk

#: A storage is kept whole unless it is this much larger than twice the tensors on it.
_SLACK_BYTES = 4096


def encode_samples(samples: Any, encoder: ValueEncoder) -> tuple[Value, bool, list[int]]:
    """The samples, whether their containers kept their types, and `ProgramNotes.sample_order`."""
    where = "The sample inputs"
    leaves, spec = pytree.tree_flatten(samples)
    described = [encoder(leaf, where) for leaf in leaves]
    for leaf, record in zip(leaves, described, strict=True):
        if isinstance(record, Tensor) and record.cls is None:
            record.attributes = _plain_attributes(leaf, encoder)
    try:
        value, is_typed = encoder(samples, where), True
        names = (part for part in walk(value) if isinstance(part, Global))
        if not all(is_importable(name) and find_imported(name) is not None for name in names):
            raise UnsupportedError
    except UnsupportedError:
        value, is_typed = _in_plain_containers(spec, iter(described)), False
    _trim(value, {id(r): leaf for r, leaf in zip(described, leaves, strict=True)}, encoder)
    # Without its class, nothing else tells in which order such a container gives its tensors.
    if not (is_typed and any(map(_is_opaque, _specs_in(spec)))):
        return value, is_typed, []
    places = {id(tensor): place for place, tensor in enumerate(tensors_in(value))}
    return value, is_typed, [places.get(id(record), -1) for record in described]


def _specs_in(spec: Any) -> Iterator[Any]:
    yield spec
    for child in tree_children(spec):
        yield from _specs_in(child)


def _is_opaque(spec: Any) -> bool:
    if spec.is_leaf() or is_namedtuple_spec(spec) or dataclasses.is_dataclass(spec.type):
        return False
    return spec.type.__module__ not in ("builtins", "collections") and spec.num_leaves > 1


def _plain_attributes(tensor: torch.Tensor, encoder: ValueEncoder) -> Value:
    """Those that load without trust. The program cannot depend on any of them."""
    kept = {}
    for name, attribute in vars(tensor).items():
        try:
            kept[name] = encoder.data(attribute, name)
        except UnsupportedError:
            continue
    return kept or None


def _in_plain_containers(spec: Any, leaves: Iterator[Value]) -> Value:
    if spec.is_leaf():
        return next(leaves)
    children = [_in_plain_containers(child, leaves) for child in tree_children(spec)]
    if spec.type is dict and all(type(key) in (str, int) for key in spec.context):
        return dict(zip(spec.context, children, strict=True))
    return children if spec.type is list else tuple(children)


def _trim(value: Value, originals: dict[int, Any], encoder: ValueEncoder) -> None:
    """Cut big storages down to the span in use. If that is mostly gaps, copy the tensors."""
    views: dict[Storage, list[Tensor]] = {}
    for tensor in dict.fromkeys(tensors_in(value)):
        if tensor.storage is not None:
            views.setdefault(tensor.storage, []).append(tensor)
    for storage, tensors in views.items():
        allowed = _SLACK_BYTES + 2 * sum(t.nbytes for t in tensors)
        if storage.data.size <= allowed:
            continue
        start = min(t.offset * t.dtype.itemsize for t in tensors) // 16 * 16
        size = max(max(t.extent for t in tensors) - start, 0)
        if size <= allowed or any(id(t) not in originals for t in tensors):
            span = Storage(Window(storage.data, min(start, storage.data.size), size))
            for tensor in tensors:
                tensor.storage, tensor.offset = span, tensor.offset - start // tensor.dtype.itemsize
            continue
        for tensor in tensors:
            dense = encoder.view(originals[id(tensor)].detach().clone(), False)
            tensor.storage, tensor.strides, tensor.offset = dense.storage, dense.strides, 0
            tensor.conj, tensor.neg = dense.conj, dense.neg
