"""A program on DTensors as one on this rank's plain shards, with its collectives spelled out.

That form needs none of torch's private classes to load, follows dynamic sizes, and runs on every
runtime and on any group of the right size.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from msgspec import to_builtins
from msgspec.structs import replace
from torch.export import ExportedProgram

from pt2kit.compat.process_groups import is_composite, is_dtensor, local_shard
from pt2kit.errors import UnsupportedError, quote
from pt2kit.objects.ranks import dtensors_of, record_ranks
from pt2kit.schema.program import RANKS
from pt2kit.schema.values import part_name

_PLAIN_ENDS = "Let the model take and return plain tensors, as use_local_output=True does."


def on_local_shards(program: ExportedProgram, where: str) -> ExportedProgram:
    """The weights keep their names and their memory. `program` is left as it is."""
    dtensors = dtensors_of(program)
    if not dtensors and not any(map(_is_sharded, _nodes(program))):
        return program
    signature = program.graph_signature
    ends = {*signature.user_inputs, *signature.user_outputs}
    for node in (node for node in program.graph.nodes if node.name in ends and _is_sharded(node)):
        raise UnsupportedError(f"{where}: {quote(node.name)} is a DTensor.", _PLAIN_ENDS)
    try:
        lowered = program.run_decompositions(_decompositions(program))
    except Exception as error:
        reason = quote(str(error).partition("\n")[0], 300)
        raise UnsupportedError(
            f"{where}: torch cannot turn its DTensors into local shards "
            f"({type(error).__name__}: {reason}).",
            "Save each rank's program with pt2kit.save, which keeps them.",
        ) from error
    plain = {name: t for name, t in dtensors.items() if not _is_subclass(local_shard(t))}
    _restore_names(lowered, {part_name(name, 0): name for name in plain})
    ranks = replace(record_ranks((), plain), is_lowered=True)
    lowered.graph_module.meta[RANKS] = to_builtins(ranks)
    _freeze(lowered.state_dict)
    return lowered


def _freeze(state: dict[str, Any]) -> None:
    """The gradients of the bare collectives are not those of the DTensors."""
    parameters = {
        n: weight for n, weight in state.items() if isinstance(weight, torch.nn.Parameter)
    }
    frozen = {
        id(w): torch.nn.Parameter(w.detach(), requires_grad=False) for w in parameters.values()
    }
    state.update({name: frozen[id(weight)] for name, weight in parameters.items()})


def _nodes(program: ExportedProgram) -> Iterator[Any]:
    modules = program.graph_module.modules()
    return (n for one in modules if isinstance(one, torch.fx.GraphModule) for n in one.graph.nodes)


def _is_sharded(node: Any) -> bool:
    return is_dtensor(node.meta.get("val"))


def _is_subclass(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _decompositions(program: ExportedProgram) -> dict[Any, Any]:
    """DTensor needs composite operators taken apart. Others, such as attention, stay fused."""
    nodes = list(_nodes(program))
    sharded = {node.target for node in nodes if any(map(_is_sharded, node.all_input_nodes))}
    kept = {node.target for node in nodes} - sharded
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if op not in kept and is_composite(op)}


def _restore_names(program: ExportedProgram, names: dict[str, str]) -> None:
    """torch makes each shard the first part of a parametrization."""
    signature = program.graph_signature
    for spec in (*signature.input_specs, *signature.output_specs):
        spec.target = names.get(spec.target, spec.target)
    order = {spec.target: at for at, spec in enumerate(signature.input_specs)}
    for table in (program.state_dict, program.constants):
        renamed = {names.get(name, name): value for name, value in table.items()}
        table.clear()
        table.update(sorted(renamed.items(), key=lambda item: order.get(item[0], len(order))))
