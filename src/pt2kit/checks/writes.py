"""Which weights a program may write to. Where that cannot be told, the answer is that it may."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from pt2kit.checks.allowed_operators import SAFE_BUILTINS, trust_name
from pt2kit.checks.signature import Input, Output
from pt2kit.schema.arguments import (
    ATEN,
    HIGHER_ORDER,
    items_of,
    leaves_of,
    subgraphs_of,
    value_name,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.model import Model
from pt2kit.schema.program import Argument, Graph, Node, TensorMeta
from pt2kit.schema.values import tensors_in
from pt2kit.versions.aten import Aliasing, aliasing_of, aliasing_of_schema

#: These may return an argument, or a view of one, though their schemas do not say so.
_UNDECLARED_VIEWS: Final = re.compile(
    r"(feature_)?(alpha_)?dropout|type_as|_cast_\w+|_to_cpu|dequantize|to_dense|to_sparse\w*"
    r"|atleast_\dd|broadcast_tensors|meshgrid|cartesian_prod|sum_to_size|conj_physical|data|lift"
    r"|_unsafe_view|unsafe_(chunk|split\w*)|_reshape_from_tensor|(un)?flatten_dense_tensors"
    r"|set_?|align_(as|tensors)|_(add|remove)_batch_dim|_?sparse_\w+_tensor\w*|einsum"
    r"|_saturate_weight_to_fp16|_foobar"
)
#: What these may write to, though their schemas do not say so. What a tensor is set to gets its
#: writes in later calls too, and ``cov`` zeroes a single observation.
_UNDECLARED_WRITES: Final = {
    "set_": ("source",),
    "set_data": ("new_data",),
    "cov": ("self",),
    "_saturate_weight_to_fp16": ("weight",),
}
#: What these write to depends on their arguments.
_NORMS: Final = re.compile(r".*(batch|instance)_norm.*")
#: torch's own operators for quantised weights, which are not in the table of ATen's.
_INNER_TENSOR: Final = "torch.ops.export.access_subclass_inner_tensor."
_QUANTISING: Final = (
    "torch.ops.quantized_decomposed.dequantize_",
    "torch.ops.quantized_decomposed.quantize_",
)
#: The last operands of these are the inputs of their subgraphs.
_PASS_OPERANDS: Final = re.compile(
    "cond|while_loop|map_impl|scan|invoke_subgraph|wrap_with_(set_grad_enabled|autocast)"
)
_LOOPS: Final = re.compile(r"while_loop\w*|\w*scan")
#: These return what they would have written.
_FUNCTIONAL: Final = re.compile(r"auto_functionalized\w*|\w+_functional|print")


class Effects(NamedTuple):
    """The arguments that a node may write to, and those whose memory its results may share."""

    writes: list[Argument]
    returns: list[Argument]


def written_weights(
    model: Model, inputs: list[Input], outputs: list[Output], schemas: Mapping[str, Any]
) -> frozenset[str]:
    if model.writes is not None:
        return frozenset(model.writes)
    graph = model.program.graph_module.graph
    flow = Flow(schemas)
    written = [inputs[position] for position in flow.written(graph)]
    if flow.has_foreign_code:
        # A wrong guess would copy the parameters for each session, and caches are no parameters.
        suspects = (inputs[at] for at in Flow(schemas, is_wary=True).written(graph))
        written += [given for given in suspects if given.kind != "parameter"]
    written += [output.updates for output in outputs if output.updates is not None]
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
    """The inputs of the graph that it may write to, or that an output is copied into."""
    updated = {output.updates.position for output in outputs if output.updates is not None}
    return Flow(schemas).written(model.program.graph_module.graph) | updated


class Flow:
    """Follows memory backwards through a graph's views to its inputs, which it gives by position.

    With `is_wary`, a custom operator may return its first tensor without saying so, and a
    torchbind method may write to its arguments.
    """

    def __init__(self, schemas: Mapping[str, Any], *, is_wary: bool = False) -> None:
        self._is_wary = is_wary
        self._declared = functools.cache(functools.partial(_declared, schemas))
        self._aliasing: dict[str, Aliasing | None] = {}
        #: What each subgraph writes to and returns, by its ``id``.
        self._subgraphs: dict[int, tuple[set[int], set[int]]] = {}
        #: Whether it has met anything of which it could be wary.
        self.has_foreign_code = False

    def written(self, graph: Graph) -> set[int]:
        return self._origins(graph, set(), adds_writes=True)

    def _written_and_returned(self, graph: Graph) -> tuple[set[int], set[int]]:
        if id(graph) not in self._subgraphs:
            returned = self._origins(graph, _names(graph.outputs), adds_writes=False)
            self._subgraphs[id(graph)] = self.written(graph), returned
        return self._subgraphs[id(graph)]

    def _origins(self, graph: Graph, wanted: set[str], *, adds_writes: bool) -> set[int]:
        has_objects = any("as_custom_obj" in arg for arg in graph.inputs)
        for node in reversed(graph.nodes):
            # Every load comes here, so most nodes are passed without a look at their arguments.
            known = self._aliasing_of(node.target)
            may_write = adds_writes and (known is None or bool(known.writes))
            may_return = bool(wanted) and (known is None or bool(known.returns))
            is_wanted = may_return and not wanted.isdisjoint(_names(node.outputs))
            if may_write or is_wanted:
                effects = self.effects(node, graph)
                if adds_writes:
                    wanted |= _names(effects.writes)
                if is_wanted:
                    wanted |= _names(effects.returns)
            if adds_writes and has_objects and not next(subgraphs_of(node), None):
                wanted |= _names(_objects([named.arg for named in node.inputs]))
        if not wanted:
            return set()
        return {at for at, arg in enumerate(graph.inputs) if value_name(arg) in wanted}

    def effects(self, node: Node, graph: Graph) -> Effects:
        """Of one node of `graph`."""
        if node.target.startswith(HIGHER_ORDER):
            return self._higher_order_effects(node, [named.arg for named in node.inputs])
        args = {named.name: named.arg for named in node.inputs}
        known = self._declared(node.target)
        if known is None:
            given = [named.arg for named in node.inputs]
            is_function = not node.target.startswith(("torch.ops.", "#"))  # Such as getitem.
            is_read_only = is_function or node.target.startswith(_INNER_TENSOR)
            return Effects([] if is_read_only else given, given)
        if node.target.startswith(ATEN):
            known = _corrected(known, node, args, graph)
        writes = [args[name] for name in known.writes if name in args]
        returns = [args[name] for name in known.returns if name in args]
        if self._is_wary and _is_custom(node.target):
            returns += _passed_through(node, graph)
        return Effects(writes, returns)

    def _aliasing_of(self, target: str) -> Aliasing | None:
        """The most that any call of an operator does, or None if only the node can tell."""
        if target not in self._aliasing:
            known = self._declared(target) if target.startswith(("torch.ops.", "#")) else None
            name = _name_of(target)
            if _is_custom(target):
                self.has_foreign_code = True
                known = None if self._is_wary else known
            elif name in _UNDECLARED_WRITES:
                known = None
            elif known is not None and _NORMS.fullmatch(name):
                known = known._replace(writes=("any",))
            elif known is not None and _UNDECLARED_VIEWS.fullmatch(name):
                known = known._replace(returns=("any",))
            self._aliasing[target] = known
        return self._aliasing[target]

    def _higher_order_effects(self, node: Node, args: list[Argument]) -> Effects:
        name = node.target.removeprefix(HIGHER_ORDER)
        graphs = [subgraph.graph for subgraph in subgraphs_of(node)]
        if not graphs:
            if _FUNCTIONAL.fullmatch(name):
                return Effects([], [])
            called = [arg["as_operator"] for arg in args if "as_operator" in arg]
            if name == "call_torchbind":
                called = [node.target]
            is_writing = not called or any(map(self._may_write, called))
            return Effects(args if is_writing else [], args)
        leaves = [leaf for arg in args for leaf in leaves_of(arg) if items_of(leaf) != []]
        effects = Effects([], [])
        for graph in graphs:
            count = len(graph.inputs)
            is_mapped = _PASS_OPERANDS.fullmatch(name) and count <= len(leaves)
            for found, positions in zip(effects, self._written_and_returned(graph), strict=True):
                if is_mapped:
                    found += [leaves[position - count] for position in positions]
                elif positions:
                    found += leaves
        if _LOOPS.fullmatch(name):
            if effects.writes:  # What one turn returns, the next may write to.
                effects.writes.extend(effects.returns)
            effects.returns.extend(leaves)  # It may not run at all.
        return effects

    def _may_write(self, target: str) -> bool:
        """For what a higher-order operator calls in the place of a subgraph."""
        if target == f"{HIGHER_ORDER}call_torchbind":
            self.has_foreign_code = True
            return self._is_wary
        known = self._declared(target)
        # A custom operator that writes is wrapped in auto_functionalized instead.
        return known is not None and bool(known.writes)


def _declared(schemas: Mapping[str, Any], target: str) -> Aliasing | None:
    """What the schema of an operator says, if that is known."""
    if target.startswith(_INNER_TENSOR):
        return None
    if target.startswith(_QUANTISING):
        return Aliasing()
    schema = schemas.get(target)
    known = aliasing_of(target) if schema is None else aliasing_of_schema(schema)
    return Aliasing() if known is None and trust_name(target) in SAFE_BUILTINS else known


def _names(args: Iterable[Argument]) -> set[str]:
    names = set()
    for arg in args:
        if "as_tensor" in arg:  # Nearly all are.
            names.add(arg["as_tensor"].name)
        else:
            names.update(filter(None, map(value_name, leaves_of(arg))))
    return names


def _name_of(target: str) -> str:
    """Of an ATen operator."""
    return target.removeprefix(ATEN).partition(".")[0]


def _is_custom(target: str) -> bool:
    is_torchs = target.startswith((ATEN, HIGHER_ORDER, _INNER_TENSOR, *_QUANTISING))
    return target.startswith(("torch.ops.", "#")) and not is_torchs


def _objects(args: list[Argument]) -> list[Argument]:
    """Any call may change a torchbind object."""
    return [leaf for arg in args for leaf in leaves_of(arg) if "as_custom_obj" in leaf]


def _tensors(args: Iterable[Argument], graph: Graph) -> list[tuple[Argument, TensorMeta]]:
    leaves = (leaf for arg in args for leaf in leaves_of(arg))
    described = ((leaf, graph.tensor_values.get(value_name(leaf) or "")) for leaf in leaves)
    return [(leaf, meta) for leaf, meta in described if meta is not None]


def _passed_through(node: Node, graph: Graph) -> list[Argument]:
    """The first tensor that a node takes, if one of its results could be a view of that."""
    for first, meta in _tensors((named.arg for named in node.inputs), graph)[:1]:
        for _, result in _tensors(node.outputs, graph):
            if result.dtype == meta.dtype and _fewest_elements(result) <= _fewest_elements(meta):
                return [first]
    return []


def _fewest_elements(meta: TensorMeta) -> int:
    return math.prod(1 if size.as_int is None else size.as_int for size in meta.sizes)


def _corrected(
    declared: Aliasing, node: Node, args: Mapping[str, Argument], graph: Graph
) -> Aliasing:
    """What an ATen operator does, where its schema says less or more."""
    name = _name_of(node.target)
    writes = declared.writes + _UNDECLARED_WRITES.get(name, ())
    returns = declared.returns
    if "running_mean" in args and not name.endswith(("functional", "backward")):
        is_training = args.get("training", args.get("use_input_stats"))
        if is_training is not None or "_stats" in name:
            writes = tuple(written for written in writes if "running" not in written)
            writes += () if is_training == {"as_bool": False} else ("running_mean", "running_var")
    has_operands = name == "einsum" and len(args.get("tensors", {}).get("as_tensors", ())) > 1
    if _UNDECLARED_VIEWS.fullmatch(name) and not has_operands:
        returns = tuple(key for key in args if key != "other")
    if name in ("to", "type_as") and _converts_integers(node, graph):
        returns = ()
    return Aliasing(writes, returns)


def _converts_integers(node: Node, graph: Graph) -> bool:
    """Such a cast always copies, whatever dtype the module is given later."""
    tensors = _tensors([node.inputs[0].arg, *node.outputs] if node.inputs else [], graph)
    dtypes = [meta.dtype for _, meta in tensors]
    return len(set(dtypes)) > 1 and not DTYPE_BY_CODE[dtypes[0]].is_differentiable
