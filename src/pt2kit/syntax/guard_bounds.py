"""How large a guard's numbers can get, worked out without computing them.

Python takes minutes over ``9**9**9``, and torch runs a program's guards as Python.
"""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from pt2kit.syntax.expressions import COMPARISONS, MAX_BITS, SMALL_INPUT_BITS, Expr

_ANY_FLOAT: Final = 1 << 1024
_TO_WHOLE: Final = ("floor", "ceil", "trunc", "int", "sym_int")
_TO_ANY_FLOAT: Final = ("exp", "cosh", "sinh", "tan")
_TO_FLOAT: Final = ("float", "sym_float", "sqrt", "sym_sqrt", "_sym_sqrt")


class _Bound(NamedTuple):
    #: No magnitude is larger.
    most: int
    #: Whether it is surely an integer, or surely a float. It may be neither.
    is_whole: bool = True
    is_float: bool = False


def is_small(guard: Expr) -> bool:
    """Whether all its numbers stay within `MAX_BITS`, at least for small inputs."""
    try:
        _bound(guard)
    except OverflowError:
        return False
    return True


def _bound(tree: Expr) -> _Bound:
    op, args = tree
    if op == "int":
        return _Bound(args[0])
    if op == "float":
        number = float(args[0])
        return _floating(math.ceil(number) if math.isfinite(number) else _ANY_FLOAT)
    if op == "constant":  # No integer comes of an infinity.
        return _Bound(1)
    if op == "chain":
        left = _bound(args[0])
        for symbol, operand in zip(args[1::2], args[2::2], strict=True):
            left = _combined(left, symbol, operand)
            _require(left.most.bit_length())
        return left
    if op == "**":
        return _power(_bound(args[0]), args[1])
    if op == "unary":
        operand = _bound(args[1])
        return _Bound(1) if args[0] == "not" else operand._replace(most=operand.most + 1)
    if op == "if":
        return _either([_bound(arg) for arg in args])
    if op == "apply":
        return _applied(args[0].rpartition(".")[2], [_bound(arg) for arg in args[1:]])
    return _Bound(1 << SMALL_INPUT_BITS)


def _combined(left: _Bound, symbol: str, operand: Expr) -> _Bound:
    right = _bound(operand)
    if symbol in COMPARISONS:
        return _Bound(1)
    if symbol in ("and", "or"):
        return _either([left, right])
    if symbol == "<<":
        _require(right.most)
        return _Bound(left.most << right.most)
    if symbol == "*":
        most = left.most * right.most
    elif symbol in ("/", "//"):
        is_shrinking = right.is_whole or (operand.op == "float" and float(operand.args[0]) >= 1)
        most = left.most if is_shrinking else _ANY_FLOAT
    elif symbol == "%":
        most = right.most
    else:
        most = left.most + right.most
    if symbol == "/" or left.is_float or right.is_float:
        return _floating(most)
    return _Bound(most, is_whole=left.is_whole and right.is_whole)


def _power(base: _Bound, operand: Expr) -> _Bound:
    exponent = _bound(operand)
    bits = base.most.bit_length() * exponent.most
    # A fraction grows under a negative exponent.
    may_invert = not base.is_whole and operand.op not in ("int", "float")
    if base.is_float or exponent.is_float:
        return _floating(_ANY_FLOAT if may_invert else 1 << min(bits, 1024))
    _require(bits)
    most = max(base.most**exponent.most, _ANY_FLOAT if may_invert else 1)
    return _Bound(most, is_whole=base.is_whole and operand.op == "int")


def _applied(function: str, operands: list[_Bound]) -> _Bound:
    given = _either(operands)
    if function == "round" and len(operands) > 1:  # It takes 10 to the power of the digits.
        _require(operands[1].most)
    elif function == "round" or function in _TO_WHOLE:
        return _Bound(given.most)
    if function in _TO_ANY_FLOAT:
        return _floating(_ANY_FLOAT)
    if function in ("log", "log2"):
        return _floating(_ANY_FLOAT if len(operands) > 1 else max(given.most.bit_length(), 1075))
    if function in _TO_FLOAT:
        return _floating(given.most)
    # Rounding to digits can double a number, and an angle is below 4.
    is_picked = function.removeprefix("sym_") in ("min", "max", "abs", "ite")
    return given if is_picked else _Bound(max(2 * given.most, 4), is_whole=False)


def _either(bounds: list[_Bound]) -> _Bound:
    return _Bound(
        max((bound.most for bound in bounds), default=0),
        is_whole=all(bound.is_whole for bound in bounds),
        is_float=all(bound.is_float for bound in bounds),
    )


def _floating(most: int) -> _Bound:
    return _Bound(min(most, _ANY_FLOAT), is_whole=False, is_float=True)


def _require(bits: int) -> None:
    if bits > MAX_BITS:
        raise OverflowError
