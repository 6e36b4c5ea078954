"""Runs the passes on a checked program, and says what the result takes for granted of a call."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.passes.activations import recognise_activations
from pt2kit.passes.attention import fuse_attention
from pt2kit.passes.channels import restore_by_kernel, upsample_with_channels_last
from pt2kit.passes.heads import fuse_head_views
from pt2kit.passes.in_place import work_in_place
from pt2kit.passes.layers import fuse_group_norms, fuse_layers
from pt2kit.passes.layouts import answers_by_layout, free_layouts, was_contiguous
from pt2kit.passes.needless_writes import drop_needless_writes
from pt2kit.passes.no_ops import drop_leftovers, drop_no_ops
from pt2kit.passes.norms import fuse_norms
from pt2kit.passes.products import recognise_products
from pt2kit.passes.regions import inline_regions, is_idle
from pt2kit.passes.repeats import drop_repeats
from pt2kit.passes.rewriter import Rewriter
from pt2kit.passes.rotary import fuse_rotary
from pt2kit.passes.stored_weights import fuse_stored_weights
from pt2kit.passes.tables import keep_tables
from pt2kit.passes.windows import fuse_pooling
from pt2kit.schema.arguments import ATEN, HIGHER_ORDER, names_made, value_names, value_tables
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import STRIDED
from pt2kit.schema.program import Device, Graph, Node, TensorMeta

_LOG: Final = logging.getLogger("pt2kit")
Pass = Callable[[Rewriter], None]
#: In order. The first three make the facts on which the others rely.
PASSES: Final[tuple[Pass, ...]] = (
    inline_regions,
    drop_needless_writes,
    free_layouts,
    drop_no_ops,
    drop_repeats,
    recognise_products,
    recognise_activations,
    fuse_norms,
    fuse_rotary,
    fuse_attention,
    fuse_pooling,
    fuse_layers,
    fuse_group_norms,
    fuse_stored_weights,
    drop_leftovers,
    upsample_with_channels_last,
    fuse_head_views,
    keep_tables,
    work_in_place,
    restore_by_kernel,
)
#: Any other function of Python's may set a mode, or be given tensors.
_FUNCTIONS: Final = r"torch\.ops\.|(_operator|math|builtins)\.|torch\.(_?sym_|fx\.experimental\.)"
#: After these, a tensor is no longer as it is described, or has a tangent.
_UNDESCRIBED: Final = (
    r"torch\.ops\.aten\.((t|transpose|(un)?squeeze|swap\w+|as_strided|resize\w*|set)_"
    r"|set_data|_make_dual|_unpack_dual|_fw_primal|\w+\.(\w+_)?out)\b"
)


class Optimized(msgspec.Struct):
    """A program for calls that record no gradients, on inputs as they were exported."""

    checked: Checked
    #: By the id of a node, the nodes of the given program that it stands for.
    sources: dict[int, list[Node]]
    #: Below this, a dynamic size may make tensors that are not as they are described.
    least_size: int = 0
    #: Whether all that it runs is ATen's, so that nothing in it needs autograd.
    is_plain_aten: bool = False
    #: Whether an input that was traced contiguous must be so, since its layout can show in values.
    needs_layouts: bool = False


def optimize(checked: Checked, devices: DeviceMap, passes: Sequence[Pass] = PASSES) -> Optimized:
    """Rewrite a program that is to run on `devices`. One that is not understood stays as it is."""
    try:
        if _is_understood(checked):
            optimized = _optimized(checked, devices, passes)
            given = (one.description for one in checked.user_inputs)
            tensors = (meta for meta in given if isinstance(meta, TensorMeta))
            if not optimized.needs_layouts or all(map(was_contiguous, tensors)):
                return optimized
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        # The checks do not hold an operator's arguments to its schema. Whatever runs it does.
        _LOG.warning("pt2kit: %s: the passes failed on it.", checked.model.where, exc_info=True)
    return Optimized(checked, {id(n): [n] for graph in checked.graphs() for n in graph.nodes})


def _optimized(checked: Checked, devices: DeviceMap, passes: Sequence[Pass]) -> Optimized:
    def has_kernels(device: Device) -> bool:
        return devices(device).type == "cpu"

    root = GraphEditor(_without_submodule_calls(checked))
    optimized = Optimized(checked, {}, least_size=1, is_plain_aten=True)
    waiting = [root]
    for editor in waiting:
        graph = Rewriter(editor, has_kernels)
        for rewrite in passes:
            if rewrite is free_layouts and answers_by_layout(graph):
                optimized.needs_layouts = True
            if rewrite is drop_no_ops and any(_varies_below_two(graph)):
                optimized.least_size = 2
            if editor is root or rewrite is not keep_tables:
                rewrite(graph)
        for call in graph.all_calls():
            optimized.sources[id(call.node)] = call.sources
            optimized.is_plain_aten &= not call.is_foreign
            if _has_plain_subgraphs(call.node):
                waiting += [one for one in editor.subgraphs(call.node) if one not in waiting]
    optimized.checked = root.finished()
    return optimized


def _is_understood(checked: Checked) -> bool:
    for target in checked.usage.targets:
        if not re.match(_FUNCTIONS, target) or re.match(_UNDESCRIBED, target):
            return False
    return all(map(_is_described, checked.graphs()))


def _is_described(graph: Graph) -> bool:
    """Tell whether each tensor is known to be a strided one, and only operators make tensors."""
    tensors = graph.tensor_values
    if any(meta.layout != STRIDED for meta in tensors.values()):
        return False
    named = [arg for arg in graph.inputs if "as_tensor" in arg]
    described = set().union(*value_tables(graph).values())
    for node in graph.nodes:
        if node.target.startswith(ATEN):
            named += node.outputs
        elif node.target.startswith("torch.ops."):
            named += [arg for arg in node.outputs if "as_tensor" in arg or "as_tensors" in arg]
        elif any(name in tensors for name in names_made(node)):
            return False
    return described.issuperset(value_names(named))


def _without_submodule_calls(checked: Checked) -> Checked:
    """Drop the signatures of the calls, which would keep the values that they name."""
    program = checked.model.program
    module = replace(program.graph_module, module_call_graph=[])
    model = replace(checked.model, program=replace(program, graph_module=module))
    return replace(checked, model=model)


def _varies_below_two(graph: Rewriter) -> Iterator[bool]:
    """Tell of each suspect whether its result is described only for sizes of 2 and more."""
    for call in graph.calls("squeeze", "slice", "chunk", "split", even_pinned=True):
        sizes = graph.sizes(call.args["self"])
        dims = call.args.get("dim", list(range(len(sizes))) if call.op == "squeeze" else 0)
        for dim in dims if isinstance(dims, list) else [dims]:
            if sizes and isinstance(dim, int) and isinstance(sizes[dim], str):
                taken = graph.sizes(call.result)[dim] if call.op == "slice" else 2
                yield isinstance(taken, int) and taken > 1


def _has_plain_subgraphs(node: Node) -> bool:
    """Tell whether a node runs subgraphs, and under no mode of its own."""
    region = subgraph_call(node) if node.target.startswith(HIGHER_ORDER) else None
    return region is not None and (region.name != "wrap_with_autocast" or is_idle(region))
