"""The memory layouts that a graph needs of its inputs.

Tracing drops a ``contiguous()`` that had nothing to do, turns ``reshape`` into ``view`` where it
can, and writes strides and offsets into the graph. The result holds only for inputs that lie in
memory as the samples did. Any other is copied into that layout, and copied back if it is written.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, NamedTuple

from pt2kit.checks import Checked
from pt2kit.checks.effects import Reliance, keeps_offset, reliance_of
from pt2kit.schema.arguments import arguments_of, leaves_in, value_name
from pt2kit.schema.dtypes import STRIDED
from pt2kit.schema.program import Argument, Graph, SymInt, TensorMeta, traced_values
from pt2kit.schema.values import is_contiguous, overlaps
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import linear_form, normal_form

_OPERATORS: Final = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%"}


class Layout(NamedTuple):
    """What one input must have. The expressions are as in guards, on the sizes of the inputs."""

    leaf: int
    label: str
    #: None for a contiguous tensor.
    strides: list[Expr] | None
    #: None if any will do.
    offset: Expr | None


def required_layouts(checked: Checked) -> list[Layout]:
    """List a layout for each input whose layout the graph relies on."""
    reliances = reliance_by_input(checked.graph)
    layouts = []
    for leaf, given in enumerate(checked.user_inputs):
        meta = given.description
        reliance = reliances[given.position]
        if not isinstance(meta, TensorMeta) or meta.layout != STRIDED or not reliance:
            continue
        sizes = traced_values(meta.sizes)
        strides = traced_values(meta.strides)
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
    """Find the reliance on each input. Most operators hand a layout on to their results."""
    by_value: dict[str | None, Reliance] = {}
    for node in reversed(graph.nodes):
        passed_on = max(
            (by_value.get(name, Reliance.NONE) for name in _tensor_names(node.outputs)),
            default=Reliance.NONE,
        )
        if passed_on == Reliance.OFFSET and not keeps_offset(node.target):
            passed_on = Reliance.ADDRESSES
        if reliance := max(passed_on, reliance_of(node)):
            for name in _tensor_names(arguments_of(node)):
                by_value[name] = max(reliance, by_value.get(name, Reliance.NONE))
    return [by_value.get(value_name(arg), Reliance.NONE) for arg in graph.inputs]


def _tensor_names(args: Iterable[Argument]) -> list[str]:
    """List the tensors alone, since a size says nothing of a layout."""
    return [leaf["as_tensor"].name for leaf in leaves_in(args) if "as_tensor" in leaf]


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
        """Spell each stride. One that no size decides is read by the graph, and leaves no gaps."""
        recorded = self._meta.strides
        examples = traced_values(recorded) or range(len(recorded), 0, -1)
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
        """Spell `tree` in the sizes of a call, or return None if those do not decide it."""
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
