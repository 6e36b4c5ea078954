"""Inputs that were one tensor when the program was exported.

Tracing cannot tell them apart, so the graph reads one of them wherever the model read either.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from pt2kit.checks import Checked
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.tracing_state import is_traced
from pt2kit.errors import InputError


def find_same_inputs(program: ExportedProgram) -> list[list[int]]:
    """Pairs of leaves: one that the graph ignores, and the one that it reads in its place."""
    samples = pytree.tree_leaves(program.example_inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    nodes = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    if len(samples) != len(nodes):
        return []
    tensors = [leaf for leaf, sample in enumerate(samples) if isinstance(sample, torch.Tensor)]
    read = {id(samples[leaf]): leaf for leaf in tensors if nodes[leaf].users}
    ignored = (leaf for leaf in tensors if not nodes[leaf].users and id(samples[leaf]) in read)
    return [[leaf, read[id(samples[leaf])]] for leaf in ignored]


def require_same_inputs(checked: Checked, leaves: Sequence[Any]) -> None:
    for ignored, read in checked.same_inputs:
        first = leaves[ignored]
        second = leaves[read]
        if first is second or is_traced() or first.is_meta or torch.equal(first, second):
            continue
        raise InputError(
            f"{checked.user_inputs[ignored].label} must equal {checked.user_inputs[read].label}, "
            "since they were one tensor when the program was exported.",
            "Export it again with a tensor of its own for each input.",
        )
