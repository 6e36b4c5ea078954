"""Which weights a program may write to. Where that cannot be told, the answer is that it may."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pt2kit.checks.effects import Flow
from pt2kit.checks.signature import Input, Output
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.values import tensors_in


def written_weights(
    model: Model,
    usage: Usage,
    inputs: list[Input],
    outputs: list[Output],
    schemas: Mapping[str, Any],
) -> frozenset[str]:
    """Name the weights that it may write to, and those that share their memory."""
    if model.writes is not None:
        return frozenset(model.writes)
    graph = model.program.graph_module.graph
    written = [output.updates for output in outputs if output.updates is not None]
    flow = Flow(schemas)
    if not flow.only_reads(usage):
        written += [inputs[position] for position in flow.written(graph)]
    if flow.has_foreign_code:
        # A wrong guess would copy the parameters for each session, and caches are no parameters.
        suspects = (inputs[at] for at in Flow(schemas, is_wary=True).written(graph))
        written += [given for given in suspects if given.kind != "parameter"]
    names = {given.target for given in written if given.target}
    if not names:
        return frozenset()
    weights = model.weights()
    storages = {tensor.storage for name in names for tensor in tensors_in(weights.get(name))}
    storages.discard(None)
    for name, value in weights.items():
        if any(tensor.storage in storages for tensor in tensors_in(value)):
            names.add(name)
    return frozenset(names)


def written_positions(model: Model, outputs: list[Output], schemas: Mapping[str, Any]) -> set[int]:
    """Find the inputs of the graph that it may write to, or that an output is copied into."""
    updated = {output.updates.position for output in outputs if output.updates is not None}
    return Flow(schemas).written(model.program.graph_module.graph) | updated
