"""Size trees to sympy expressions, by one table lookup for each node, and back to text."""

from __future__ import annotations

import math
from typing import Any

from pt2kit.bridge import compat
from pt2kit.checks import Checked
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.schema.program import Range
from pt2kit.syntax.algebra import to_infix
from pt2kit.syntax.parser import Expr
from pt2kit.syntax.sizes import nodes_in, symbol_prefix


class Symbols:
    """One program's expressions. A symbol has the same assumptions wherever it stands."""

    def __init__(self, checked: Checked) -> None:
        self.checked, self.sympy = checked, compat.module("sympy")
        self.functions = compat.sympy_functions()
        self._assumptions: dict[str, Any] = {}
        self._built: dict[Expr, Any] = {}
        # Range keys are infix text and carry none, so those of the graph's values prevail.
        keys = checked.model.program.range_constraints
        for text in sorted(checked.sizes, key=lambda text: text in keys or "Symbol" not in text):
            for node in nodes_in(checked.sizes[text]):
                if node.op == "Symbol":
                    self._assumptions.setdefault(*node.args)

    @property
    def names(self) -> list[str]:
        return list(self._assumptions)

    def symbol(self, name: str) -> Any:
        return self.expression(Expr("Symbol", (name, ())))

    def expression(self, tree: Expr) -> Any:
        try:
            return self._build(tree)
        except UnsupportedError:
            raise
        except Exception as error:  # sympy refuses nonsense in many ways.
            raise CorruptArchiveError(
                f"{self.checked.model.where}: the size {to_infix(tree)} makes no sense "
                f"({type(error).__name__}). Export the program again."
            ) from error

    def bounds(self, low: int | None, high: int | None, is_integer: bool = True) -> Any:
        infinity = compat.int_infinity() if is_integer else self.sympy.oo
        number = self.sympy.Integer if is_integer else self.sympy.Float
        return compat.value_range(
            -infinity if low is None else number(low), infinity if high is None else number(high)
        )

    def range_constraints(self) -> dict[Any, Any]:
        return {
            self.expression(size): self.bounds(low, high, not is_float(size))
            for size, low, high in self.checked.ranges
        }

    def _build(self, tree: Expr) -> Any:
        if tree not in self._built:
            self._built[tree] = self._node(*tree)
        return self._built[tree]

    def _node(self, op: str, args: tuple[Any, ...]) -> Any:
        sympy = self.sympy
        if op == "Symbol":
            return sympy.Symbol(args[0], **dict(self._assumptions[args[0]]))
        if op == "Float":
            return sympy.Float(args[0], precision=args[1])
        if op in ("Integer", "Rational"):
            return getattr(sympy, op)(*args)
        if not args:
            return compat.int_infinity() if op == "int_oo" else getattr(sympy, op)
        operands = [self._build(arg) for arg in args]
        if op == "ExprCondPair":
            return tuple(operands)
        if op == "Pow" and operands[1].free_symbols:
            op = "PowByNatural"  # It stays bounded for a huge example value.
        function = getattr(self.functions, op, None) if op not in _SYMPY_ONLY else None
        function = function or getattr(sympy, op, None)
        if function is None:
            raise UnsupportedError(f"This torch has no size function {op}. Upgrade torch.")
        return function(*operands)


_SYMPY_ONLY = frozenset({"Add", "Mul", "Pow"})


def is_float(size: Expr) -> bool:
    return size.op == "Symbol" and symbol_prefix(size.args[0]) in ("zf", "zuf")


def expression_text(expr: Any) -> str:
    return compat.module("sympy").srepr(expr)


def stored_range(bounds: Any) -> Range:
    """Whole bounds, or None where there is none. A fractional bound is rounded outward."""
    numbers: list[int | None] = []
    for bound, outward in ((bounds.lower, math.floor), (bounds.upper, math.ceil)):
        if getattr(bound, "is_Integer", False) and bound.is_finite and hasattr(bound, "p"):
            numbers.append(int(bound))
        else:
            numbers.append(outward(float(bound)) if math.isfinite(float(bound)) else None)
    return Range(*numbers)
