"""Spells out the default dtype that a program was exported under.

``torch.zeros(3)`` and ``indices / 2`` name no dtype, so they would take the default of whichever
process runs them. The graph records the dtype of each result, which tells what the default was.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, NamedTuple

from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.schema.arguments import (
    ATEN,
    Names,
    graphs_in,
    label_of_node,
    names_in,
    tensors_among,
    variant,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME, DType
from pt2kit.schema.program import (
    KEYWORD,
    POSITIONAL,
    Argument,
    DTypeCode,
    Graph,
    Name,
    NamedArgument,
    Node,
    Subgraph,
    SymInt,
    TensorMeta,
)

_CAST: Final = f"{ATEN}_to_copy.default"
_FROM_NUMBER: Final = f"{ATEN}scalar_tensor.default"
_WHERE: Final = f"{ATEN}where."
_ZERO: Final = SymInt(as_int=0)
#: Each dtype that a default can give a result, to that default.
_DEFAULTS: Final = {
    DTYPE_BY_NAME[result].code: DTYPE_BY_NAME[default]
    for result, default in (
        *((name, name) for name in ("float16", "bfloat16", "float32", "float64")),
        ("complex32", "float16"),
        ("complex64", "float32"),
        ("complex128", "float64"),
    )
}
_INTEGRAL: Final = frozenset(
    code for code, dtype in DTYPE_BY_CODE.items() if dtype.kind in ("bool", "int", "uint")
)
#: They make floats of integers, but not in the default dtype.
_INDEPENDENT: Final = (f"{ATEN}float_power.", f"{ATEN}bincount.")
#: Factories that may take tensors, whose dtypes they ignore.
_SPACED: Final = (f"{ATEN}linspace.", f"{ATEN}logspace.")


class DefaultUse(NamedTuple):
    """A node whose result has the dtype that it has because of the default."""

    node: Node
    result: TensorMeta

    @property
    def default(self) -> DType:
        return _DEFAULTS[self.result.dtype]


def default_uses(checked: Checked) -> list[DefaultUse]:
    has_subgraphs = "as_graph" in checked.usage.variants
    graphs = graphs_in(checked.graph) if has_subgraphs else [checked.graph]
    return [use for graph in graphs for use in _uses_in(graph)]


def with_explicit_dtypes(checked: Checked) -> Checked:
    """A program that computes the same under any default dtype. Nodes keep their names."""
    uses = default_uses(checked)
    if not uses:
        return checked
    program, usage = checked.model.program, checked.usage
    graph = _Rewriter(checked.graph, {id(use.node): use for use in uses}).rewritten()
    added = {
        node.target: label_of_node(node)
        for inner in graphs_in(graph)
        for node in inner.nodes
        if node.target not in usage.targets
    }
    program = replace(program, graph_module=replace(program.graph_module, graph=graph))
    return replace(
        checked,
        model=replace(checked.model, program=program),
        usage=replace(usage, targets=usage.targets | added),
    )


def exported_nodes(explicit: Graph, exported: Graph) -> dict[int, Node]:
    """By the id of each node of `explicit` but the added casts, the one that it was made from."""
    # A copy of a node keeps the very list of its outputs.
    originals = {id(node.outputs): node for graph in graphs_in(exported) for node in graph.nodes}
    nodes = (node for graph in graphs_in(explicit) for node in graph.nodes)
    return {
        id(node): originals[id(node.outputs)] for node in nodes if id(node.outputs) in originals
    }


def _uses_in(graph: Graph) -> Iterator[DefaultUse]:
    metas = graph.tensor_values
    for node in graph.nodes:
        # Nearly every node starts with a float tensor, and each load passes through here.
        first = node.inputs[0].arg.get("as_tensor") if node.inputs else None
        meta = None if first is None else metas.get(first.name)
        if meta is not None and meta.dtype not in _INTEGRAL and not node.target.startswith(_SPACED):
            continue
        if not node.target.startswith(ATEN) or node.target.startswith(_INDEPENDENT):
            continue
        results = tensors_among(node.outputs, graph)
        args = [named.arg for named in node.inputs]
        if not results or results[0].dtype not in _DEFAULTS:
            continue
        if any("as_scalar_type" in arg for arg in args):
            continue
        is_promotion = all(operand.dtype in _INTEGRAL for operand in tensors_among(args, graph))
        if is_promotion or node.target.startswith(_SPACED):
            yield DefaultUse(node, results[0])


class _Rewriter:
    """Copies one graph, with a dtype for each factory and a cast for each promoted operand."""

    def __init__(self, graph: Graph, uses: dict[int, DefaultUse]) -> None:
        self._original = graph
        self._uses = uses
        self._graph = replace(graph, nodes=[], tensor_values=dict(graph.tensor_values))
        self._names: Names | None = None

    def rewritten(self) -> Graph:
        for node in self._original.nodes:
            if id(node) in self._uses:
                node = self._explicit(self._uses[id(node)])
            elif not node.target.startswith(ATEN):
                node = replace(node, inputs=[self._inside(named) for named in node.inputs])
            self._graph.nodes.append(node)
        return self._graph

    def _inside(self, named: NamedArgument) -> NamedArgument:
        if (subgraph := named.arg.get("as_graph")) is None:
            return named
        graph = _Rewriter(subgraph.graph, self._uses).rewritten()
        return replace(named, arg={"as_graph": Subgraph(subgraph.name, graph)})

    def _explicit(self, use: DefaultUse) -> Node:
        node = use.node
        if node.target.startswith(_WHERE):
            inputs = [
                named if named.name == "condition" else self._cast(named, use, use.result.dtype)
                for named in node.inputs
            ]
            return replace(node, target=f"{_WHERE}self", inputs=inputs)
        # Arithmetic on sizes alone has a number as its ``self``.
        operands = [named for named in node.inputs if "as_tensor" in named.arg]
        operands += [named for named in node.inputs if named.name == "self"]
        if not operands or node.target.startswith(_SPACED):
            others = [named for named in node.inputs if named.name != "dtype"]
            return replace(node, inputs=[*others, _dtype_argument(use.result.dtype)])
        # The other operands are promoted to the first.
        cast = self._cast(operands[0], use, use.default.code)
        return replace(node, inputs=[cast if n is operands[0] else n for n in node.inputs])

    def _cast(self, named: NamedArgument, use: DefaultUse, dtype: DTypeCode) -> NamedArgument:
        """Add a node that gives the tensor or the number `named` as a tensor of `dtype`."""
        key, value = variant(named.arg)
        if key == "as_tensor":
            target = _CAST
            meta = replace(self._graph.tensor_values[value.name], dtype=dtype)
            inputs = [NamedArgument("self", named.arg, POSITIONAL), _dtype_argument(dtype)]
        else:
            target = _FROM_NUMBER
            meta = replace(use.result, dtype=dtype, sizes=(), strides=(), storage_offset=_ZERO)
            device = NamedArgument("device", {"as_device": meta.device}, KEYWORD)
            inputs = [NamedArgument("s", named.arg, POSITIONAL), _dtype_argument(dtype), device]
        self._names = self._names or Names(names_in(self._original))
        name = self._names.fresh("in_default_dtype")
        result: Argument = {"as_tensor": Name(name)}
        self._graph.tensor_values[name] = meta
        self._graph.nodes.append(Node(target, inputs, [result], use.node.metadata, name=name))
        return replace(named, arg=result)


def _dtype_argument(dtype: DTypeCode) -> NamedArgument:
    return NamedArgument("dtype", {"as_scalar_type": dtype}, KEYWORD)
