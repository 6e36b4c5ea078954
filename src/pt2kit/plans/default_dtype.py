"""Spells out the default dtype that a program was exported under.

``torch.zeros(3)`` and ``indices / 2`` name no dtype, so they would take the default of whichever
process runs them. The graph records the dtype of each result, which tells what the default was.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.schema.arguments import (
    ATEN,
    arguments_of,
    graphs_in,
    leaves_of,
    tensors_among,
    value_name,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME, DType
from pt2kit.schema.program import (
    KEYWORD,
    POSITIONAL,
    DTypeCode,
    Graph,
    NamedArgument,
    Node,
    SymInt,
    TensorMeta,
)

if TYPE_CHECKING:
    from pt2kit.checks.editing import GraphEditor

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
#: Arguments that may give a result its dtype, and that the graph does not describe as tensors.
_OWN_DTYPES: Final = ("as_scalar_type", "as_named_constant", "as_object", "as_value")
#: Factories that may take tensors, whose dtypes they ignore.
_SPACED: Final = (f"{ATEN}linspace.", f"{ATEN}logspace.")


class DefaultUse(msgspec.Struct):
    """A node whose result has the dtype that it has because of the default."""

    node: Node
    result: TensorMeta

    @property
    def default(self) -> DType:
        return _DEFAULTS[self.result.dtype]


def default_uses(checked: Checked) -> list[DefaultUse]:
    return [use for graph in checked.graphs() for use in _uses_among(graph.nodes, graph)]


def with_explicit_dtypes(checked: Checked) -> Checked:
    """Make a program that computes the same under any default dtype. Nodes keep their names."""
    if not default_uses(checked):
        return checked
    from pt2kit.checks.editing import GraphEditor

    root = GraphEditor(checked)
    for editor in root.with_subgraphs():
        for use in list(_uses_among(editor.nodes(), editor.graph)):
            _make_explicit(editor, use)
    return root.finished()


def exported_nodes(explicit: Graph, exported: Graph) -> dict[int, Node]:
    """Map the id of each node of `explicit`, but for the added casts, to its original."""
    # A copy of a node keeps the very list of its outputs.
    originals = {id(node.outputs): node for graph in graphs_in(exported) for node in graph.nodes}
    nodes = (node for graph in graphs_in(explicit) for node in graph.nodes)
    return {
        id(node): originals[id(node.outputs)] for node in nodes if id(node.outputs) in originals
    }


def _uses_among(nodes: list[Node], graph: Graph) -> Iterator[DefaultUse]:
    metas = graph.tensor_values
    for node in nodes:
        # Nearly every node starts with a float tensor, and each load passes through here.
        arg = node.inputs[0].arg if node.inputs else {}
        first = arg.get("as_tensor") or next(iter(arg.get("as_tensors", ())), None)
        meta = None if first is None else metas.get(first.name)
        if meta is not None and meta.dtype not in _INTEGRAL and not node.target.startswith(_SPACED):
            continue
        results = tensors_among(node.outputs, graph)
        if not results or results[0].dtype not in _DEFAULTS:
            continue
        if not node.target.startswith(ATEN) or node.target.startswith(_INDEPENDENT):
            continue
        args = arguments_of(node)
        if any(key in leaf for arg in args for leaf in leaves_of(arg) for key in _OWN_DTYPES):
            continue
        is_promotion = all(operand.dtype in _INTEGRAL for operand in tensors_among(args, graph))
        if is_promotion or node.target.startswith(_SPACED):
            yield DefaultUse(node, results[0])


def _make_explicit(editor: GraphEditor, use: DefaultUse) -> None:
    """Give a factory its dtype, or cast the operand that would have been promoted."""
    node = use.node
    if node.target.startswith(_WHERE):
        inputs = [
            named if named.name == "condition" else _cast(editor, named, use, use.result.dtype)
            for named in node.inputs
        ]
        editor.change(node, inputs, target=f"{_WHERE}self")
        return
    # Arithmetic on sizes alone has a number as its ``self``.
    operands = [named for named in node.inputs if "as_tensor" in named.arg]
    operands += [named for named in node.inputs if named.name == "self"]
    if not operands or node.target.startswith(_SPACED):
        others = [named for named in node.inputs if named.name != "dtype"]
        editor.change(node, [*others, _dtype_argument(use.result.dtype)])
    else:  # The other operands are promoted to the first.
        cast = _cast(editor, operands[0], use, use.default.code)
        editor.change(node, [cast if named is operands[0] else named for named in node.inputs])


def _cast(
    editor: GraphEditor, named: NamedArgument, use: DefaultUse, dtype: DTypeCode
) -> NamedArgument:
    """Add a node that gives the tensor or the number `named` as a tensor of `dtype`."""
    given = editor.description(value_name(named.arg) or "")
    if isinstance(given, TensorMeta):
        target = _CAST
        meta = replace(given, dtype=dtype)
        inputs = [NamedArgument("self", named.arg, POSITIONAL), _dtype_argument(dtype)]
    else:
        target = _FROM_NUMBER
        meta = replace(use.result, dtype=dtype, sizes=(), strides=(), storage_offset=_ZERO)
        device = NamedArgument("device", {"as_device": meta.device}, KEYWORD)
        inputs = [NamedArgument("s", named.arg, POSITIONAL), _dtype_argument(dtype), device]
    result = editor.new_value("in_default_dtype", meta)
    cast = Node(target, inputs, [result], use.node.metadata, name=value_name(result))
    editor.insert(cast, before=use.node)
    return replace(named, arg=result)


def _dtype_argument(dtype: DTypeCode) -> NamedArgument:
    return NamedArgument("dtype", {"as_scalar_type": dtype}, KEYWORD)
