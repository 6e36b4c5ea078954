"""Which weights a program may write to. Where that cannot be told, the answer is that it may."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final

from pt2kit.checks.allowed_operators import SAFE_BUILTINS, split_operator, trust_name
from pt2kit.checks.signature import Input, Output
from pt2kit.schema.arguments import (
    ATEN,
    HIGHER_ORDER,
    items_of,
    leaves_of,
    subgraphs_of,
    value_name,
)
from pt2kit.schema.model import Model
from pt2kit.schema.program import Argument, Graph, Node
from pt2kit.schema.values import tensors_in
from pt2kit.versions.aten import Aliasing, aliasing_of, aliasing_of_schema

#: These may return an argument, or a view of one, though their schemas do not say so.
_UNDECLARED_VIEWS: Final = re.compile(
    r"(\w+_)?dropout|type_as|atleast_\dd|broadcast_tensors|meshgrid|cartesian_prod|set_"
    r"|_unsafe_view|unsafe_(chunk|split\w*)|sum_to_size|to_dense|conj_physical|data"
)
#: torch's own operators for quantised weights, which are not in the table of ATen's.
_READ_ONLY: Final = (
    "torch.ops.export.access_subclass_inner_tensor.",
    "torch.ops.quantized_decomposed.dequantize_",
    "torch.ops.quantized_decomposed.quantize_",
)
#: The last operands of these are the inputs of their subgraphs.
_PASS_OPERANDS: Final = re.compile(
    "cond|while_loop|map_impl|scan|invoke_subgraph|wrap_with_(set_grad_enabled|autocast)"
)


def written_weights(
    model: Model, inputs: list[Input], outputs: list[Output], schemas: Mapping[str, Any]
) -> frozenset[str]:
    if model.writes is not None:
        return frozenset(model.writes)
    flow = _Flow(model.program.graph_module.graph, schemas)
    written = [inputs[position] for position in flow.written]
    written += [output.updates for output in outputs if output.updates is not None]
    names, weights = {given.target for given in written if given.target}, model.weights()
    storages = {tensor.storage for name in names for tensor in tensors_in(weights.get(name))} - {
        None
    }
    for name, value in weights.items() if storages else ():
        if any(tensor.storage in storages for tensor in tensors_in(value)):
            names.add(name)
    return frozenset(names)


class _Flow:
    """Follows the inputs of one graph, by position, through its views to its writes."""

    def __init__(self, graph: Graph, schemas: Mapping[str, Any]) -> None:
        self._schemas = schemas
        #: For each value, the inputs whose memory it may share.
        self._origins = {value_name(arg): {at} for at, arg in enumerate(graph.inputs)}
        self._origins.pop(None, None)
        self.written: set[int] = set()
        for node in graph.nodes:
            writes, returns = self._effects(node)
            self.written |= self._origins_of(writes)
            if shared := self._origins_of(returns):
                results = (leaf for output in node.outputs for leaf in leaves_of(output))
                self._origins.update((name, shared) for name in map(value_name, results) if name)
        self.returned = self._origins_of(graph.outputs)

    def _origins_of(self, args: Iterable[Argument]) -> set[int]:
        names = (value_name(leaf) for arg in args for leaf in leaves_of(arg))
        return {origin for name in names for origin in self._origins.get(name, ())}

    def _effects(self, node: Node) -> tuple[list[Argument], list[Argument]]:
        """The arguments that a node may write to, and those that its results may share."""
        args = [named.arg for named in node.inputs]
        if node.target.startswith(HIGHER_ORDER):
            return self._higher_order_effects(node, args)
        if not node.target.startswith(("torch.ops.", "#")):
            return [], args  # A Python function, such as getitem.
        if node.target.startswith(_READ_ONLY):
            return [], args
        schema = self._schemas.get(node.target)
        known = aliasing_of(node.target) if schema is None else aliasing_of_schema(schema)
        if known is None:
            return ([], []) if trust_name(node.target) in SAFE_BUILTINS else (args, args)
        by_name = {named.name: named.arg for named in node.inputs}
        if node.target.startswith(ATEN):
            known = _corrected(known, node.target, by_name)
        writes, returns = ([by_name[n] for n in names if n in by_name] for names in known)
        return writes + _objects(args), returns

    def _higher_order_effects(
        self, node: Node, args: list[Argument]
    ) -> tuple[list[Argument], list[Argument]]:
        name, subgraphs = node.target.removeprefix(HIGHER_ORDER), list(subgraphs_of(node))
        if not subgraphs:
            is_functional = name.startswith("auto_functionalized")
            return args if "mutation" in name else _objects(args), [] if is_functional else args
        leaves = [leaf for arg in args for leaf in leaves_of(arg) if items_of(leaf) != []]
        writes, returns = [], []
        for subgraph in subgraphs:
            flow, count = _Flow(subgraph.graph, self._schemas), len(subgraph.graph.inputs)
            if _PASS_OPERANDS.fullmatch(name) and count <= len(leaves):
                writes += [leaves[position - count] for position in flow.written]
                returns += [leaves[position - count] for position in flow.returned]
            else:
                writes += leaves if flow.written else ()
                returns += leaves if flow.returned else ()
        return writes, returns + (leaves if name == "while_loop" else [])  # It may not run at all.


def _objects(args: list[Argument]) -> list[Argument]:
    """Any call may change a torchbind object."""
    return [leaf for arg in args for leaf in leaves_of(arg) if "as_custom_obj" in leaf]


def _corrected(declared: Aliasing, target: str, args: Mapping[str, Argument]) -> Aliasing:
    """What an ATen operator does, where its schema says less or more."""
    name = (split_operator(target) or ("", ""))[1]
    writes, returns = declared
    if "running_mean" in args and not name.endswith(("functional", "backward")):
        is_training = args.get("training", args.get("use_input_stats"))
        if is_training is not None or "_stats" in name:
            writes = tuple(written for written in writes if "running" not in written)
            writes += () if is_training == {"as_bool": False} else ("running_mean", "running_var")
    has_one_operand = name == "einsum" and len(args.get("tensors", {}).get("as_tensors", ())) == 1
    if has_one_operand or _UNDECLARED_VIEWS.fullmatch(name):
        returns = tuple(key for key in args if key != "other")
    return Aliasing(writes, returns)


def written_positions(model: Model, outputs: list[Output], schemas: Mapping[str, Any]) -> set[int]:
    """The inputs of the graph that it may write to, or that an output is copied into."""
    updated = {output.updates.position for output in outputs if output.updates is not None}
    return _Flow(model.program.graph_module.graph, schemas).written | updated
