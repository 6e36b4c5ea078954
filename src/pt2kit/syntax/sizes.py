"""Size expressions, in sympy's ``srepr`` form or the older infix one, as one kind of tree.

A node's `op` is the name of a sympy or torch class. The leaves are ``Integer(value)``,
``Rational(p, q)``, ``Float(text, precision)``, ``Symbol(name, assumptions)`` and the constants.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Final, NamedTuple, NoReturn

from pt2kit.errors import LimitError, quote
from pt2kit.limits import Limits
from pt2kit.syntax.expressions import MAX_BITS, SMALL_INPUT_BITS, Expr, parse, refuse

_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan exp log asinh log2"
#: Function to the number of its arguments, or None for any number.
_FUNCTIONS: Final[dict[str, int | None]] = {
    name: count
    for count, names in (
        (None, "Add Mul Max Min And Or Xor Piecewise IsNonOverlappingAndDenseIndicator"),
        (1, "Not Abs floor ceiling CeilToInt FloorToInt TruncToFloat TruncToInt RoundToInt"),
        (1, "ToFloat Identity " + " ".join(f"OpaqueUnaryFn_{name}" for name in _MATH.split())),
        (2, "Pow PowByNatural FloatPow FloorDiv CleanDiv CeilDiv Mod PythonMod LShift RShift"),
        (2, "FloatTrueDiv IntTrueDiv RoundDecimal ExprCondPair"),
        (2, "Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan"),
        (2, "BitwiseFn_bitwise_and BitwiseFn_bitwise_or BitwiseFn_bitwise_xor"),
        (3, "ModularIndexing Where ITE"),
    )
    for name in names.split()
}
_CONSTANTS: Final = ("true", "false", "oo", "int_oo", "nan")
LEAVES: Final = frozenset({"Integer", "Rational", "Float", "Symbol", *_CONSTANTS})

_ALIASES: Final = {"Eq": "Equality", "Ne": "Unequality", "True": "true", "False": "false"}
_OPERATORS: Final = {
    "//": "FloorDiv",
    "%": "Mod",
    "<<": "LShift",
    ">>": "RShift",
    "&": "And",
    "|": "Or",
    "^": "Xor",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
}
_ASSUMPTIONS: Final = frozenset(
    {"integer", "real", "positive", "nonnegative", "negative", "nonpositive", "finite", "nonzero"}
)
_SYMBOL: Final = re.compile(r"([A-Za-z_]{1,16})([0-9]{1,9})")
_FLOAT: Final = r"[-+]?([0-9]{1,400}\.?[0-9]{0,400})(e[-+]?[0-9]{1,3})?"
#: sympy multiplies out products, so they need a bound as powers do.
_MAX_TERMS: Final = 10_000
_STEEP: Final = frozenset(f"OpaqueUnaryFn_{name}" for name in ("exp", "cosh", "sinh", "tan"))
_COMMUTATIVE: Final = frozenset({"Add", "Mul", "Max", "Min", "And", "Or", "Xor"})
_INFIX: Final = {"Add": " + ", "Mul": "*", "FloorDiv": "//", "Pow": "**"}
_EVALUATORS: Final[dict[str, Callable[[list[int]], int]]] = {
    "Add": sum,
    "Mul": math.prod,
    "Max": max,
    "Min": min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda pair: pair[0] // pair[1]),
    **dict.fromkeys(("Mod", "PythonMod"), lambda pair: pair[0] % pair[1]),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda pair: pair[0] ** range(64)[pair[1]]),
}


def integer(value: int) -> Expr:
    return Expr("Integer", (value,))


def parse_size(text: str, limits: Limits, where: str) -> Expr:
    tree = _Reader(text, limits, where).read(parse(text, limits, where), 0)
    if not _is_small(tree):
        raise LimitError(
            f"{where}: the expression {quote(text)} is past the fixed limit on expression size "
            f"({MAX_BITS} bits, {_MAX_TERMS} terms).",
            "Export the program again.",
        )
    return tree


def nodes_in(tree: Expr) -> Iterator[Expr]:
    yield tree
    if tree.op not in LEAVES:
        for arg in tree.args:
            yield from nodes_in(arg)


def symbols_in(tree: Expr) -> list[str]:
    """List the names of the symbols, in order of first appearance."""
    return list(dict.fromkeys(node.args[0] for node in nodes_in(tree) if node.op == "Symbol"))


def symbol_prefix(name: str) -> str:
    return name.rstrip("0123456789")


def is_unbacked(name: str) -> bool:
    """Whether the symbol has no example value: it depends on data, or is a ShapesSpec's."""
    return symbol_prefix(name) in ("u", "zuf")


def to_srepr(tree: Expr) -> str:
    op, args = tree
    if op in _CONSTANTS:
        return op
    if op == "Symbol":
        return f"Symbol({', '.join([repr(args[0]), *(f'{k}={v}' for k, v in args[1])])})"
    if op == "Float":
        return f"Float({args[0]!r}, precision={args[1]})"
    return f"{op}({', '.join(map(str if op in LEAVES else to_srepr, args))})"


def _is_small(tree: Expr) -> bool:
    def measure(tree: Expr) -> tuple[int, int]:
        """Bounds on the bits of its numbers and on its terms once multiplied out."""
        if tree.op in ("Integer", "Rational"):
            return max(number.bit_length() for number in tree.args), 1
        if tree.op == "Symbol":
            return SMALL_INPUT_BITS, 1
        if tree.op in LEAVES:
            return (1024 if tree.op == "Float" else 0), 1
        bits, terms = zip(*map(measure, tree.args), strict=True)
        if tree.op == "Add":
            size = max(bits) + len(bits).bit_length(), sum(terms)
        elif tree.op in ("Pow", "PowByNatural", "LShift", "RShift"):
            exponent = tree.args[1]
            power = abs(exponent.args[0]) if exponent.op == "Integer" else 1 << min(bits[1], 20)
            if "Shift" in tree.op:
                size = bits[0] + power, terms[0]
            elif symbols_in(exponent):  # Such a power is not multiplied out.
                size = max(bits[0], 1) * power, terms[0]
            else:
                size = max(bits[0], 1) * power, terms[0] ** min(power, 16)
        elif tree.op == "Mul":
            size = sum(bits), math.prod(sorted(terms)[-64:])  # So many sums are past the bound.
        elif tree.op.startswith("OpaqueUnaryFn_log"):
            size = bits[0].bit_length(), 1
        else:
            size = (1024 if "Float" in tree.op or tree.op in _STEEP else max(bits)), 1
        if size[0] > MAX_BITS or size[1] > _MAX_TERMS:
            raise OverflowError
        return size

    try:
        measure(tree)
    except OverflowError:
        return False
    return True


class _Reader:
    def __init__(self, text: str, limits: Limits, where: str) -> None:
        self.text = text
        self.limits = limits
        self.where = where

    def fail(self, problem: str) -> NoReturn:
        refuse(self.text, problem, self.where)

    def read(self, tree: Expr, depth: int) -> Expr:
        op, args = tree
        if op == "int":
            return integer(args[0])
        if op == "float":
            return self.number(args[0], 53)
        if op == "name":
            name = _ALIASES.get(args[0], args[0])
            return Expr(name, ()) if name in _CONSTANTS else self.symbol(name, None)
        depth += 1
        if op == "call" and args[0].op == "name":
            return self.call(args[0].args[0], args[1:], depth)
        if op == "chain":
            return self.chain(args, depth)
        if op == "**":
            return Expr("Pow", (self.read(args[0], depth), self.read(args[1], depth)))
        if op == "tuple" and len(args) == 2:
            return self.call("ExprCondPair", args, depth)
        if op == "unary":
            operand = self.read(args[1], depth)
            if args[0] == "+":
                return operand
            return _negated(operand) if args[0] == "-" else Expr("Not", (operand,))
        self.fail(f"a size cannot contain {op} syntax")

    def chain(self, args: tuple[Expr | str, ...], depth: int) -> Expr:
        operators = [op for op in args[1::2] if isinstance(op, str)]
        # Each division or comparison wraps all that stands before it.
        depth += sum(op not in ("+", "-", "*", "/", "&", "|") for op in operators)
        self.limits.enforce("nesting", depth, self.where)
        left, *rest = (self.read(arg, depth) for arg in args[::2] if isinstance(arg, Expr))
        function = ""
        operands = [left]
        for operator, right in zip(operators, rest, strict=True):
            if operator in ("+", "-"):
                name = "Add"
                right = right if operator == "+" else _negated(right)
            elif operator in ("*", "/"):
                name = "Mul"
                right = right if operator == "*" else Expr("Pow", (right, integer(-1)))
            else:
                name = _OPERATORS.get(operator) or self.fail(f"a size cannot use {operator}")
            if function and (name != function or _FUNCTIONS[name] is not None):
                operands = [Expr(function, tuple(operands))]
            function = name
            operands.append(right)
        return Expr(function, tuple(operands))

    def call(self, name: str, args: tuple[Expr, ...], depth: int) -> Expr:
        name = _ALIASES.get(name, name)
        if name in ("Symbol", "Float") and args and args[0].op == "str":
            return self.quoted(name, args[0].args[0], args[1:])
        operands = tuple(self.read(arg, depth) for arg in args)
        if name in ("Integer", "Rational"):
            numbers = tuple(arg.args[0] for arg in operands if arg.op == "Integer")
            count = 1 if name == "Integer" else 2
            if len(numbers) != count or len(operands) != count or 0 in numbers[1:]:
                self.fail(f"{name} takes {count} whole number(s)")
            return Expr(name, numbers)
        if name == "sqrt" and len(operands) == 1:
            return Expr("OpaqueUnaryFn_sqrt", operands)
        if name not in _FUNCTIONS:
            self.fail(f"{quote(name)} is not a size function that this pt2kit knows")
        if not operands or _FUNCTIONS[name] not in (None, len(operands)):
            self.fail(f"{name} has the wrong number of arguments")
        return Expr(name, operands)

    def quoted(self, kind: str, text: str, rest: tuple[Expr, ...]) -> Expr:
        if any(arg.op != "keyword" for arg in rest):
            self.fail(f"{kind} takes one string and keywords")
        options: dict[str, Expr] = dict(arg.args for arg in rest)
        if kind == "Float":
            precision = options.pop("precision", Expr("int", (53,)))
            if options or precision.op != "int" or not 1 <= precision.args[0] <= 1024:
                self.fail("Float takes only a precision of up to 1024 bits")
            return self.number(text, precision.args[0])
        truth = (Expr("name", ("True",)), Expr("name", ("False",)))
        if not all(key in _ASSUMPTIONS and value in truth for key, value in options.items()):
            self.fail("a symbol has an unknown assumption")
        return self.symbol(text, tuple((key, value == truth[0]) for key, value in options.items()))

    def number(self, text: str, precision: int) -> Expr:
        if not re.fullmatch(_FLOAT, text):
            self.fail(f"{quote(text)} is not a number")
        return Expr("Float", (text, precision))

    def symbol(self, name: str, assumptions: tuple[tuple[str, bool], ...] | None) -> Expr:
        match = _SYMBOL.fullmatch(name) or self.fail(f"{quote(name)} is not a symbol's name")
        if assumptions is None:
            prefix = match[1]  # Infix text has no assumptions, so the letter must tell.
            kind = "real" if prefix in ("zf", "zuf") else "integer"
            assumptions = (("positive", True), (kind, True)) if prefix == "s" else ((kind, True),)
        return Expr("Symbol", (name, assumptions))


def _negated(tree: Expr) -> Expr:
    return integer(-tree.args[0]) if tree.op == "Integer" else Expr("Mul", (integer(-1), tree))


class Linear(NamedTuple):
    """The form ``scale * symbol + shift``, which every derived ``Dim`` has."""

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
    flat: list[Expr] = []
    for arg in operands:
        flat += arg.args if arg.op == op else [arg]
    if op in ("Add", "Mul"):
        numbers = [arg.args[0] for arg in flat if arg.op == "Integer"]
        number, neutral = (sum(numbers), 0) if op == "Add" else (math.prod(numbers), 1)
        flat = [arg for arg in flat if arg.op != "Integer"]
        if number != neutral or not flat:
            flat.append(integer(number))
    return flat[0] if len(flat) == 1 else Expr(op, tuple(sorted(flat, key=repr)))


def linear_form(tree: Expr) -> Linear | None:
    tree = normal_form(tree)
    shift = 0
    scale = 1
    if tree.op == "Add" and len(tree.args) == 2 and tree.args[0].op == "Integer":
        shift = tree.args[0].args[0]
        tree = tree.args[1]
    if tree.op == "Mul" and len(tree.args) == 2 and tree.args[0].op == "Integer":
        scale = tree.args[0].args[0]
        tree = tree.args[1]
    return Linear(tree.args[0], scale, shift) if tree.op == "Symbol" and scale else None


def to_infix(tree: Expr, names: Mapping[str, str] | None = None) -> str:
    """The expression for people to read, with `names` in place of its symbols."""
    op, args = tree
    if op == "Symbol":
        return names.get(args[0], args[0]) if names else args[0]
    if op == "Rational":
        return f"({args[0]}/{args[1]})"
    if op in LEAVES:
        return op if op in _CONSTANTS else str(args[0])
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


def evaluate_size(tree: Expr, known: Mapping[Expr, int]) -> int:
    """Compute a size. An unknown symbol, or a function that is not whole, is a LookupError."""
    if tree.op == "Integer":
        return tree.args[0]
    if tree in known:
        return known[tree]
    return _EVALUATORS[tree.op]([evaluate_size(arg, known) for arg in tree.args])


def enforced_minimum(low: int | None) -> int | None:
    """The lower bound that inputs are held to. torch lets a size be 0 or 1 unless it is above 2."""
    return low if low is not None and low > 2 else None
