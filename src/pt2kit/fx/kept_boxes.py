"""torchvision tells export that ``nms`` keeps two boxes or more. This takes that claim back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Final

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram

from pt2kit.checks import Checked, check_model
from pt2kit.checks.editing import GraphEditor
from pt2kit.errors import UnsupportedError
from pt2kit.fx.size_decisions import check_no_decisions
from pt2kit.limits import TRUST_ALL
from pt2kit.objects.operators import operator_name
from pt2kit.schema.arguments import arguments_of, aten_name, label_of_node, tensors_among
from pt2kit.schema.program import Graph, Node, SymBool, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import evaluate_size, integer, symbols_in

NMS: Final = "torch.ops.torchvision.nms.default"
_REMEDY: Final = (
    "Before the export, call torch.library.register_fake('torchvision::nms', lambda boxes, *_: "
    "boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long), "
    "allow_override=True). Export then names any code that depends on the count."
)
#: They give less than they are asked for if there is too little.
_CLAMPING: Final = ("slice", "slice_copy", "diag", "diagonal", "diagonal_copy")


def with_any_box_count(program: ExportedProgram, checked: Checked) -> Checked:
    """Let each ``nms`` keep one box or none, or raise if the trace may have relied on more."""
    calls = [(node, g) for g in checked.graphs() for node in g.nodes if node.target == NMS]
    results = (meta for node, graph in calls for meta in tensors_among(node.outputs, graph))
    counts = {checked.size_of(meta.sizes[0]) for meta in results}
    counts &= {size for size, low, _ in checked.ranges if low == 2}
    if not counts:
        return checked
    try:
        if program.dialect != "TRAINING":
            raise ValueError("it has been decomposed since")
        for graph in checked.graphs():
            for node in graph.nodes:
                _check_sizes(checked, graph, node, counts)
        nodes = list(_in_order(program.graph_module))
        check_no_decisions(nodes, [operator_name(node.target) for node in nodes].index(NMS))
    except ValueError as error:
        raise UnsupportedError(
            f"{checked.model.where}: {label_of_node(calls[0][0])}: it was traced as if nms kept at "
            f"least two boxes, so it fails on fewer. That cannot be corrected safely: {error}.",
            _REMEDY,
        ) from None
    root = GraphEditor(checked)
    for editor in root.with_subgraphs():
        _drop_assertions(editor, counts)
    model = root.finished().model
    ranges = {
        key: replace(bounds, min_val=0) if checked.sizes[key] in counts else bounds
        for key, bounds in model.program.range_constraints.items()
    }
    model = replace(model, program=replace(model.program, range_constraints=ranges))
    return check_model(model, checked.limits, TRUST_ALL, checked.schemas)


def _in_order(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """Yield the calls, with those of each subgraph in place of the node that runs it."""
    for node in module.graph.nodes:
        if node.op == "call_function" and all(n.op != "get_attr" for n in node.all_input_nodes):
            yield node
        elif node.op == "get_attr":
            inner = getattr(module, node.target, None)
            yield from _in_order(inner) if isinstance(inner, torch.fx.GraphModule) else ()


def _check_sizes(checked: Checked, graph: Graph, node: Node, counts: set[Expr]) -> None:
    """Raise ValueError if a node's results have other sizes than are stored, for a small count."""

    def varying(metas: list[TensorMeta]) -> list[Expr]:
        sizes = (checked.size_of(size) for meta in metas[:1] for size in meta.sizes)
        return [size for size in sizes if symbols_in(size)]

    taken = varying(tensors_among(arguments_of(node), graph))
    made = varying(tensors_among(node.outputs, graph))
    if {symbol for size in taken for symbol in symbols_in(size)}.isdisjoint(
        symbol for count in counts for symbol in symbols_in(count)
    ):
        return
    name = aten_name(node.target)
    is_wrong = name in _CLAMPING and len(made) < len(taken)
    if name.startswith("squeeze"):
        sizes = tensors_among(arguments_of(node), graph)[0].sizes
        given = node.inputs[1].arg if node.inputs[1:] else {}
        dims = [given["as_int"]] if "as_int" in given else given.get("as_ints", range(len(sizes)))
        is_wrong = any(sizes[dim].as_int is None for dim in dims)
    for size in made:
        with contextlib.suppress(LookupError, ArithmeticError):
            is_wrong |= evaluate_size(size, dict.fromkeys(counts, 0)) < 0
    if is_wrong:
        raise ValueError(f"{label_of_node(node)} would give other sizes than were traced")


def _drop_assertions(editor: GraphEditor, counts: set[Expr]) -> None:
    for node in editor.nodes():
        if aten_name(node.target) == "_assert_scalar":
            for name in editor.taken_by(node):
                stored = editor.description(name)
                if isinstance(stored, SymBool) and stored.as_expr:
                    claim = editor.checked.sizes[stored.as_expr.expr_str]
                    if claim in (Expr("GreaterThan", (one, integer(2))) for one in counts):
                        editor.remove(node)
                        if (producer := editor.producer(name)) and not editor.is_used(name):
                            editor.remove(producer)
