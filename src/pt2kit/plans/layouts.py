"""The memory layouts that a graph needs of its inputs.

Tracing drops a ``contiguous()`` that had nothing to do, turns ``reshape`` into ``view`` where it
can, and writes strides and offsets into the graph. The result holds only for inputs that lie in
memory as the samples did. Any other is copied into that layout, and copied back if it is written.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from pt2kit.checks import Checked
from pt2kit.schema.arguments import ATEN, graphs_in, leaves_of, subgraphs_of, value_name
from pt2kit.schema.dtypes import STRIDED
from pt2kit.schema.program import Argument, Graph, Node, SymInt, TensorMeta
from pt2kit.schema.values import is_contiguous, overlaps
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import linear_form, normal_form
from pt2kit.versions.aten import aliasing_of

_BY_ADDRESS: Final = re.compile(
    r"as_strided\w*|_reshape_alias\w*|resize_\w*|set_?|(sym_)?(stride|storage_offset|is_contiguous)"
)
#: Views that can fail, and the kernels that a decomposition calls with a layout of its choice.
_BY_STRIDES: Final = re.compile(
    r"view(_as|_as_complex)?(_copy)?|(native|mkldnn|cudnn|miopen)_\w+|_(?!_|assert|to_copy)\w+"
)
#: Their results are copies that lie in their storage as the first argument does.
_KEEP_OFFSET: Final = re.compile(r"\w+_scatter|copy")
_OPERATORS: Final = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%"}


class Reliance(enum.IntEnum):
    """How much a graph takes for granted of a tensor's layout."""

    NONE = 0
    STRIDES = 1  #: It may fail with other strides.
    ADDRESSES = 2  #: It may read the wrong elements with other strides.
    OFFSET = 3  #: The same, and with another storage offset.


class Layout(NamedTuple):
    """Of one input. The expressions are as in guards, on the sizes of the inputs."""

    leaf: int
    label: str
    #: None for a contiguous tensor.
    strides: list[Expr] | None
    #: None if any will do.
    offset: Expr | None


def is_plain(meta: TensorMeta) -> bool:
    """Whether the sample is known to have been contiguous, and first in its storage."""
    sizes, strides = _examples(meta.sizes), _examples(meta.strides)
    if sizes is None or strides is None or meta.storage_offset.as_int != 0:
        return False
    return is_contiguous(sizes, strides)


def updates_inputs(checked: Checked) -> bool:
    """Whether writes to the caller's tensors were turned into results, which are copied in last."""
    return any(output.kind == "user_input_mutation" for output in checked.outputs)


def required_layouts(checked: Checked) -> list[Layout]:
    """One for each input whose layout the graph relies on."""
    reliances = reliance_by_input(checked.graph)
    layouts = []
    for leaf, given in enumerate(checked.user_inputs):
        meta, reliance = given.description, reliances[given.position]
        if not isinstance(meta, TensorMeta) or meta.layout != STRIDED or not reliance:
            continue
        sizes, strides = _examples(meta.sizes), _examples(meta.strides)
        is_known = sizes is not None and strides is not None
        if is_known and reliance == Reliance.STRIDES and overlaps(sizes or [], strides or []):
            continue  # No copy has the layout of an expanded tensor, and none gives a wrong answer.
        writer = _ExpressionWriter(checked, leaf, meta)
        is_dense = is_known and is_contiguous(sizes or [], strides or [])
        layouts.append(
            Layout(
                leaf,
                given.label,
                strides=None if is_dense else writer.strides(),
                offset=writer.offset() if reliance == Reliance.OFFSET else None,
            )
        )
    return layouts


def reliance_by_input(graph: Graph) -> list[Reliance]:
    """One for each input. Most operators hand an operand's layout on to their results."""
    by_value: dict[str | None, Reliance] = {}
    for node in reversed(graph.nodes):
        passed_on = max(
            (by_value.get(name, Reliance.NONE) for name in _names_in(node.outputs)),
            default=Reliance.NONE,
        )
        if passed_on == Reliance.OFFSET and not _keeps_offset(node):
            passed_on = Reliance.ADDRESSES
        if reliance := max(passed_on, _reliance_of(node)):
            for name in _names_in(named.arg for named in node.inputs):
                by_value[name] = max(reliance, by_value.get(name, Reliance.NONE))
    return [by_value.get(value_name(arg), Reliance.NONE) for arg in graph.inputs]


def _names_in(args: Iterable[Argument]) -> list[str]:
    """Of the tensors alone, since a size says nothing of a layout."""
    leaves = (leaf for arg in args for leaf in leaves_of(arg))
    return [leaf["as_tensor"].name for leaf in leaves if "as_tensor" in leaf]


def _operator_name(node: Node) -> str:
    return node.target.removeprefix(ATEN).partition(".")[0]


def _reliance_of(node: Node) -> Reliance:
    if node.target.startswith(ATEN):
        if _BY_ADDRESS.fullmatch(_operator_name(node)):
            return Reliance.OFFSET
        return Reliance.STRIDES if _BY_STRIDES.fullmatch(_operator_name(node)) else Reliance.NONE
    if subgraphs := list(subgraphs_of(node)):
        graphs = (graph for subgraph in subgraphs for graph in graphs_in(subgraph.graph))
        inner = [_reliance_of(one) for graph in graphs for one in graph.nodes if _is_leaf(one)]
        return max(inner, default=Reliance.NONE)
    if any(named.name.endswith("_storage_offset") for named in node.inputs):
        return Reliance.OFFSET  # A functionalized operator that writes to a view.
    # A custom kernel may count on a contiguous() that tracing dropped.
    return Reliance.STRIDES if node.target.startswith("torch.ops.") else Reliance.NONE


def _is_leaf(node: Node) -> bool:
    return next(subgraphs_of(node), None) is None


def _keeps_offset(node: Node) -> bool:
    aliasing = aliasing_of(node.target)
    if aliasing is None or aliasing.returns:
        return True
    return _KEEP_OFFSET.fullmatch(_operator_name(node)) is not None


def _examples(numbers: Sequence[SymInt]) -> list[int] | None:
    """Their values in the trace, if all were recorded."""
    values = []
    for number in numbers:
        hint = number.as_expr.hint if number.as_expr else None
        value = number.as_int if hint is None else hint.as_int
        if value is None:
            return None
        values.append(value)
    return values


def _number(value: int) -> Expr:
    return Expr("int", (value,))


def _chain(first: Expr, symbol: str, second: Expr) -> Expr:
    return Expr("chain", (first, symbol, second))


def _size(leaf: int, dim: int) -> Expr:
    return Expr("size", (Expr("input", ((), leaf)), dim))


class _ExpressionWriter:
    """Spells one input's recorded strides and offset in terms of the sizes of a call."""

    def __init__(self, checked: Checked, leaf: int, meta: TensorMeta) -> None:
        self._checked = checked
        self._leaf = leaf
        self._meta = meta
        self._known: dict[Expr, Expr] = {}
        for place, given in enumerate(checked.user_inputs):
            if isinstance(given.description, TensorMeta):
                for dim, size in enumerate(given.description.sizes):
                    self._bind(self._tree(size), _size(place, dim))

    def strides(self) -> list[Expr]:
        """A stride that no size decides is read by the graph itself, so it leaves no gaps."""
        recorded = self._meta.strides
        examples = _examples(recorded) or range(len(recorded), 0, -1)
        strides: dict[int, Expr] = {}
        gapless = _number(1)
        for dim in sorted(range(len(recorded)), key=examples.__getitem__):
            tree = self._tree(recorded[dim])
            strides[dim] = self._spelled(tree) or gapless
            self._known.setdefault(tree, strides[dim])
            gapless = _chain(strides[dim], "*", _size(self._leaf, dim))
        return [strides[dim] for dim in range(len(recorded))]

    def offset(self) -> Expr | None:
        return self._spelled(self._tree(self._meta.storage_offset))

    def _tree(self, number: SymInt) -> Expr:
        return normal_form(self._checked.size_of(number))

    def _bind(self, tree: Expr, size: Expr) -> None:
        if tree.op == "Integer":
            return
        self._known.setdefault(tree, size)
        if line := linear_form(tree):
            root = _chain(_chain(size, "-", _number(line.shift)), "//", _number(line.scale))
            self._known.setdefault(Expr("Symbol", (line.symbol, ())), root)

    def _spelled(self, tree: Expr) -> Expr | None:
        """None if the sizes do not decide it."""
        if tree.op == "Integer":
            return _number(tree.args[0])
        if tree in self._known or tree.op not in (*_OPERATORS, "Max", "Min", "Pow"):
            return self._known.get(tree)
        operands = [operand for arg in tree.args if (operand := self._spelled(arg))]
        if len(operands) < len(tree.args):
            return None
        if tree.op in ("Max", "Min"):
            return Expr("apply", (tree.op.lower(), *operands))
        result, *others = operands
        for other in others:
            is_power = tree.op == "Pow"
            result = (
                Expr("**", (result, other))
                if is_power
                else _chain(result, _OPERATORS[tree.op], other)
            )
        return result
