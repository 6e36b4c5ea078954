"""Removing what a program reveals about its author: stack traces and sample values."""

from __future__ import annotations

from msgspec.structs import replace

from pt2kit.archive.model import Model
from pt2kit.schema.codes import DTYPE_BY_CODE, DTYPE_BY_NAME
from pt2kit.schema.program import Device
from pt2kit.schema.unions import graphs_in
from pt2kit.schema.values import Object, Tensor, Value, Wrapper, tensors_in

_META = Device("meta")


def strip(model: Model) -> None:
    """Change `model` in place.

    The samples keep their structure, as tensors on ``meta``: without samples, stock torch
    stops enforcing a program's guards.
    """
    for graph in graphs_in(model.program.graph_module.graph):
        for node in graph.nodes:
            node.metadata.pop("stack_trace", None)
        if graph.notes is not None:
            for metadata in (*graph.notes.metadata.values(), *graph.notes.values.values()):
                metadata.pop("stack_trace", None)
    model.samples = _without_data(model.samples)


def _without_data(value: Value) -> Value:
    if isinstance(value, (tuple, list)):
        return type(value)(map(_without_data, value))
    if isinstance(value, dict):
        return {key: _without_data(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        dtype = DTYPE_BY_NAME["uint8"] if value.quantizer else value.dtype
        return Tensor(None, dtype, value.sizes, value.strides, 0, _META, value.requires_grad)
    if isinstance(value, Wrapper):
        sizes = tuple(size.as_int or 0 for size in value.meta.sizes)
        return Tensor(None, DTYPE_BY_CODE[value.meta.dtype], sizes, (0,) * len(sizes), 0, _META)
    if not isinstance(value, Object):
        return value
    if "_rebuild" in value.factory.name and (parts := tensors_in(value)):
        return _without_data(parts[-1])  # A sparse or nested tensor. Any leaf keeps its place.
    return replace(
        value,
        args=_without_data(value.args),
        state=_without_data(value.state),
        items=_without_data(value.items),
        entries=[(key, _without_data(item)) for key, item in value.entries],
    )
