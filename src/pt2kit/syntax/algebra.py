"""The little algebra on size expressions that needs no sympy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Final, NamedTuple

from pt2kit.syntax.parser import Expr
from pt2kit.syntax.sizes import CONSTANTS, LEAVES, integer

_COMMUTATIVE: Final = frozenset({"Add", "Mul", "Max", "Min", "And", "Or", "Xor"})
_INFIX: Final = {"Add": " + ", "Mul": "*", "FloorDiv": "//", "Pow": "**"}


class Linear(NamedTuple):
    """``scale * symbol + shift``: all that a ``Dim`` derived from another can be."""

    symbol: str
    scale: int
    shift: int

    def solve(self, value: int) -> int | None:
        """The value of the symbol for which the expression is `value`, if there is one."""
        root, remainder = divmod(value - self.shift, self.scale)
        return None if remainder else root


def normal_form(tree: Expr, renames: Mapping[str, str] | None = None) -> Expr:
    """One tree for the spellings of an expression: flat, sorted, and with no assumptions."""
    op, args = tree
    if op == "Symbol":
        return Expr(op, (renames.get(args[0], args[0]) if renames else args[0], ()))
    if op == "Float":
        return Expr(op, (repr(float(args[0])), 53))
    if op in LEAVES:
        return tree
    operands = [normal_form(arg, renames) for arg in args]
    if op not in _COMMUTATIVE:
        return Expr(op, tuple(operands))
    flat = [part for arg in operands for part in (arg.args if arg.op == op else (arg,))]
    if op in ("Add", "Mul"):
        numbers = [arg.args[0] for arg in flat if arg.op == "Integer"]
        number, neutral = (sum(numbers), 0) if op == "Add" else (math.prod(numbers), 1)
        flat = [arg for arg in flat if arg.op != "Integer"]
        if number != neutral or not flat:
            flat.append(integer(number))
    return flat[0] if len(flat) == 1 else Expr(op, tuple(sorted(flat, key=repr)))


def linear_form(tree: Expr) -> Linear | None:
    tree, shift, scale = normal_form(tree), 0, 1
    if tree.op == "Add" and len(tree.args) == 2 and tree.args[0].op == "Integer":
        shift, tree = tree.args[0].args[0], tree.args[1]
    if tree.op == "Mul" and len(tree.args) == 2 and tree.args[0].op == "Integer":
        scale, tree = tree.args[0].args[0], tree.args[1]
    return Linear(tree.args[0], scale, shift) if tree.op == "Symbol" and scale else None


def to_infix(tree: Expr, names: Mapping[str, str] | None = None) -> str:
    """The expression for people to read, with `names` in place of its symbols."""
    op, args = tree
    if op == "Symbol":
        return names.get(args[0], args[0]) if names else args[0]
    if op == "Rational":
        return f"({args[0]}/{args[1]})"
    if op in LEAVES:
        return op if op in CONSTANTS else str(args[0])
    if op not in _INFIX:
        return f"{op}({', '.join(to_infix(arg, names) for arg in args)})"
    if op == "Add":
        args = tuple(sorted(args, key=lambda arg: arg.op == "Integer"))
    parts = [
        f"({to_infix(arg, names)})" if _needs_brackets(arg, op) else to_infix(arg, names)
        for arg in args
    ]
    text, *rest = parts
    for arg, part in zip(args[1:], rest, strict=True):
        # Rounding down is not symmetric, so "+ -1//3" is not "- 1//3".
        is_subtracted = op == "Add" and part.startswith("-") and arg.op != "FloorDiv"
        text += f" - {part[1:]}" if is_subtracted else _INFIX[op] + part
    return text


def _needs_brackets(arg: Expr, outer: str) -> bool:
    if outer == "Pow" and arg.op in ("Integer", "Float"):
        return str(arg.args[0]).startswith("-")
    return arg.op in _INFIX and outer != "Add"
