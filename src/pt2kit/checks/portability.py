"""Nodes that mean something only in the process that traced them."""

from __future__ import annotations

from typing import Final

from pt2kit.checks.program import Checked
from pt2kit.errors import UnsupportedError
from pt2kit.schema.arguments import HIGHER_ORDER, graphs_in, label_of_node
from pt2kit.schema.program import Node

_TRITON: Final = f"{HIGHER_ORDER}triton_kernel_wrapper_"
_STREAMS: Final = "torch.ops.streams."
#: By the start of a target: what its arguments are indices of, and the remedy.
_INDEXED: Final = {
    _TRITON: (
        "a Triton kernel",
        "Wrap the kernel with torch.library.triton_op and export again, or compile the program.",
    ),
    f"{HIGHER_ORDER}inductor_compiled_code": ("compiled code", "Export the uncompiled model."),
    _STREAMS: ("a stream or an event", "Export the model without its streams."),
}


def refuse_process_indices(checked: Checked) -> None:
    """In another process such an index finds nothing or, worse, something else."""
    if not any(target.startswith(tuple(_INDEXED)) for target in checked.usage.targets):
        return
    for node in (node for graph in graphs_in(checked.graph) for node in graph.nodes):
        for start, (thing, remedy) in _INDEXED.items():
            if node.target.startswith(start) and _has_index(node):
                raise UnsupportedError(
                    f"{checked.model.where}: {label_of_node(node)} names {thing} by its index in "
                    "a table of the process that traced it, and another process has another table.",
                    remedy,
                )


def _has_index(node: Node) -> bool:
    if node.target.startswith(_TRITON):  # Stock torch writes the name of a compiled kernel instead.
        return any(named.name in ("", "kernel_idx") for named in node.inputs)
    return not node.target.startswith(f"{_STREAMS}synchronize_device.")
