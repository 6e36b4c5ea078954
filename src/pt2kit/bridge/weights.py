"""A checked model's weights and constants as live objects, for any way of running it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from pt2kit.archive.model import Model
from pt2kit.bridge.build import Builder
from pt2kit.bridge.devices import CPU, META, Placement
from pt2kit.errors import quote, warn
from pt2kit.schema.values import Storage, Value, tensors_in
from pt2kit.syntax.names import safe_path


class Weights(NamedTuple):
    """Keyed by `safe_path` of the saved names."""

    state: dict[str, Any]
    constants: dict[str, Any]


def placed_storages(model: Model, placement: Placement) -> list[tuple[Storage, torch.device]]:
    """Each storage whose data is needed, and the device that it goes to."""
    values: Iterable[Value] = (*(value for _, _, value in model.entries()), model.samples)
    return [
        (tensor.storage, device)
        for value in values
        for tensor in tensors_in(value)
        if tensor.storage is not None and (device := placement(tensor.device)) != META
    ]


def build_weights(model: Model, builder: Builder) -> Weights:
    placed = placed_storages(model, builder.placement)
    builder.memory.expect(storage for storage, _ in placed)
    builder.memory.read(storage for storage, device in placed if device == CPU)
    weights = Weights({}, {})
    renamed = {}
    for built, stored in zip(weights, (model.state, model.constants), strict=True):
        for name, value in stored.items():
            path = safe_path(name)
            built[path] = builder(value, f"{model.where}: weight {name!r}")
            if path != name:
                renamed[name] = path
    if renamed:
        warn(
            f"{model.where}: torch cannot put some names in generated code, so they are loaded "
            f"under others: {quote(renamed, 400)}."
        )
    return weights
