"""Moves the checks on a program's inputs into its graph, for targets that would skip them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.program import Checked
from pt2kit.checks.signature import Input
from pt2kit.errors import quote
from pt2kit.plans.expectations import Dynamic, Expectations
from pt2kit.schema.arguments import (
    ASSERT_SCALAR,
    ATEN,
    argument,
    variant,
)
from pt2kit.schema.program import (
    POSITIONAL,
    Argument,
    NamedArgument,
    Node,
    Program,
    SymBool,
    SymExpr,
    SymFloat,
    SymInt,
)
from pt2kit.syntax.expressions import COMPARISONS, Expr
from pt2kit.syntax.guards import guard_text, regrouped
from pt2kit.syntax.sizes import (
    integer,
    symbols_in,
    to_srepr,
)
from pt2kit.versions.features import refusal
from pt2kit.versions.releases import SINCE, Release, nearest_release

#: A Python operator, to its name in `operator` and its sympy class.
_OPERATORS: Final = {
    "==": ("eq", "Equality"),
    "!=": ("ne", "Unequality"),
    "<": ("lt", "StrictLessThan"),
    "<=": ("le", "LessThan"),
    ">": ("gt", "StrictGreaterThan"),
    ">=": ("ge", "GreaterThan"),
    "+": ("add", "Add"),
    "-": ("sub", "Add"),
    "*": ("mul", "Mul"),
    "/": ("truediv", "FloatTrueDiv"),
    "//": ("floordiv", "FloorDiv"),
    "%": ("mod", "PythonMod"),
    "**": ("pow", "Pow"),
}
_QUERIES: Final = {
    "size": ("sym_size.int", "sizes"),
    "stride": ("sym_stride.int", "strides"),
    "storage_offset": ("sym_storage_offset.default", "storage_offset"),
}
_NUMBERS: Final[dict[str, Any]] = {"int": SymInt, "float": SymFloat, "bool": SymBool}


class _NoAssertionError(Exception):
    """The guard uses something that an old release has no node for."""


class _Operand(NamedTuple):
    arg: Argument
    kind: str  #: ``int``, ``float`` or ``bool``.
    size: Expr  #: What the graph records as its value.


def with_guard_nodes(checked: Checked, release: Release) -> Program:
    """The program with nodes in place of its guards, for a release that has none."""
    editor = GraphEditor(checked)
    assertions = _Assertions(checked, editor)
    for guard in (*_implied(checked, release), *checked.guards):
        text = guard_text(guard)
        try:
            assertions.add(regrouped(guard), text)
        except _NoAssertionError:
            problem = "cannot read guards, and this one cannot become an assertion in the graph"
            raise refusal(
                f"guard {quote(text)}: torch {release.name} {problem}.", SINCE["guards"]
            ) from None
    return replace(editor.finished().model.program, guards_code=[])


def _implied(checked: Checked, release: Release) -> Iterator[Expr]:
    """The range and equality checks that later releases make and the target omits."""
    if not release.is_older_than(nearest_release(checked.model.program.torch_version)):
        return  # The torch that exported the program checked no more than the target does.
    groups: dict[Expr, list[Dynamic]] = {}
    for size in Expectations(checked, as_torch=True).dynamic:
        groups.setdefault(size.size, []).append(size)
    for first, *others in groups.values():
        has_integer = any(size.dim is None for size in (first, *others))
        skips_integers = has_integer and not release.has("checks on integer inputs")
        if not skips_integers and len(symbols_in(first.size)) < 2:
            continue
        place = _place_of(first, checked)
        for other in others:
            yield Expr("chain", (_place_of(other, checked), "==", place))
        for symbol, bound in ((">=", first.low), ("<=", first.high)):
            if bound is not None:
                yield Expr("chain", (place, symbol, Expr("int", (bound,))))


def _place_of(size: Dynamic, checked: Checked) -> Expr:
    path = (("index", checked.user_inputs[size.leaf].name),)
    source = Expr("input", (path, size.leaf))
    return source if size.dim is None else Expr("size", (source, size.dim))


def _literal(value: object) -> _Operand:
    if isinstance(value, bool):
        return _Operand({"as_bool": value}, "bool", Expr(str(value).lower(), ()))
    if isinstance(value, int):
        return _Operand({"as_int": value}, "int", integer(value))
    if isinstance(value, float) and value - value == 0:
        return _Operand({"as_float": value}, "float", Expr("Float", (repr(value), 53)))
    raise _NoAssertionError


def _as_float(term: _Operand) -> Expr:
    return term.size if term.kind == "float" else Expr("ToFloat", (term.size,))


class _Assertions:
    """Compiles guards into nodes that every target runs."""

    def __init__(self, checked: Checked, editor: GraphEditor) -> None:
        graph = checked.graph
        self._checked = checked
        self._editor = editor
        self._first = next(iter(editor.nodes()), None)
        self._terms: dict[tuple[str, str], _Operand] = {}
        checks = (node.inputs for node in graph.nodes if node.target == ASSERT_SCALAR)
        self._messages = {named.arg.get("as_string") for inputs in checks for named in inputs}
        stack = graph.nodes[0].metadata.get("nn_module_stack") if graph.nodes else None
        self._metadata = {"nn_module_stack": stack.partition(";")[0]} if stack else {}

    def add(self, guard: Expr, text: str) -> None:
        message = f"Guard failed: {text}"
        if message not in self._messages:  # The program may have been converted before.
            self._messages.add(message)
            inputs: dict[str, Any] = {
                "self": self._truth(guard).arg,
                "assert_msg": {"as_string": message},
            }
            self._append(ASSERT_SCALAR, inputs, [])

    def _append(self, target: str, inputs: Mapping[str, Argument], outputs: list[Argument]) -> None:
        named = [NamedArgument(name, arg, POSITIONAL) for name, arg in inputs.items()]
        self._editor.insert(Node(target, named, outputs, self._metadata), before=self._first)

    def _emit(self, target: str, inputs: Mapping[str, Argument], kind: str, size: Expr) -> _Operand:
        key = target, repr(inputs)
        if key not in self._terms:
            is_static = size.op == "Integer"
            value = (
                SymInt(as_int=size.args[0])
                if is_static
                else _NUMBERS[kind](SymExpr(to_srepr(size)))
            )
            result = self._editor.new_value("guard", value)
            self._terms[key] = _Operand(result, kind, size)
            self._append(target, inputs, [result])
        return self._terms[key]

    def _call(self, target: str, operands: Sequence[_Operand], kind: str, size: Expr) -> _Operand:
        names = "btf" if target == "torch.sym_ite" else "ab"
        inputs = {name: term.arg for name, term in zip(names, operands, strict=False)}
        return self._emit(target, inputs, kind, size)

    def _truth(self, tree: Expr) -> _Operand:
        term = self._term(tree)
        return term if term.kind == "bool" else self._binary(term, "!=", _literal(0))

    def _term(self, tree: Expr) -> _Operand:
        op, args = tree
        if op in ("int", "float"):
            return _literal(float(args[0]) if op == "float" else args[0])
        if op == "constant":
            return _literal({"True": True, "False": False}.get(args[0]))
        if op == "input":
            return self._input(tree)
        if op in _QUERIES:
            return self._query(op, self._given(args[0]), args[1:])
        if op == "chain":
            return self._chain(args[::2], args[1::2])
        if op == "**":
            return self._binary(self._term(args[0]), op, self._term(args[1]))
        if op == "apply":
            return self._apply(args[0], args[1:])
        if op == "unary" and args[0] == "not":
            return self._apply("torch.sym_not", args[1:])
        if op == "unary" and args[0] in "+-":
            return self._binary(_literal(0), args[0], self._term(args[1]))
        raise _NoAssertionError

    def _input(self, tree: Expr) -> _Operand:
        given = self._given(tree)
        if isinstance(given.description, SymInt):
            return _Operand(given.arg, "int", self._checked.size_of(given.description))
        key, value = variant(given.arg)
        return _literal(value if key in ("as_int", "as_float", "as_bool") else None)

    def _given(self, tree: Expr) -> Input:
        if tree.args[1] is None:
            raise _NoAssertionError
        return self._checked.user_inputs[tree.args[1]]

    def _query(self, query: str, given: Input, dims: Sequence[int]) -> _Operand:
        operator, field = _QUERIES[query]
        try:
            number = getattr(given.description, field)
            number = number[dims[0]] if dims else number
        except (AttributeError, IndexError):
            raise _NoAssertionError from None
        inputs = {"self": given.arg} | ({"dim": argument("as_int", dims[0])} if dims else {})
        return self._emit(ATEN + operator, inputs, "int", self._checked.size_of(number))

    def _chain(self, operands: Sequence[Expr], symbols: Sequence[str]) -> _Operand:
        if symbols[0] in ("and", "or"):
            return self._join(symbols[0], [self._term(operand) for operand in operands])
        terms = [self._term(operand) for operand in operands]
        if symbols[0] in COMPARISONS:
            return self._join("and", list(map(self._binary, terms, symbols, terms[1:])))
        result = terms[0]
        for symbol, term in zip(symbols, terms[1:], strict=True):
            result = self._binary(result, symbol, term)
        return result

    def _join(self, word: str, terms: list[_Operand]) -> _Operand:
        def join(left: _Operand, right: _Operand) -> _Operand:
            # 2.6 has no node for "and", nor 2.7 for "or". Both have a choice.
            operands = (left, right, left) if word == "and" else (left, left, right)
            size = Expr(word.title(), (left.size, right.size))
            return self._call("torch.sym_ite", operands, "bool", size)

        if any(term.kind != "bool" for term in terms):
            raise _NoAssertionError
        return functools.reduce(join, terms)

    def _binary(self, left: _Operand, symbol: str, right: _Operand) -> _Operand:
        kinds = {left.kind, right.kind}
        if symbol in "&|" and kinds == {"bool"}:
            return self._join("and" if symbol == "&" else "or", [left, right])
        if symbol in ("==", "!=") and left.kind == "bool" and right.arg.get("as_int") in (0, 1):
            # Decomposing a program turns each of its guards into `(guard) == 1`.
            is_same = (symbol == "==") == (right.arg["as_int"] == 1)
            return left if is_same else self._negated(left)
        kind = "float" if symbol == "/" or "float" in kinds else "int"
        if symbol not in _OPERATORS or "bool" in kinds or (symbol, kind) == ("%", "float"):
            raise _NoAssertionError
        if (symbol, kind) == ("**", "int") and right.arg.get("as_int", -1) < 0:
            raise _NoAssertionError  # Python decides by the sign whether this gives a float.
        name, function = _OPERATORS[symbol]
        function = "FloatPow" if (symbol, kind) == ("**", "float") else function
        a, b = (_as_float(term) if kind == "float" else term.size for term in (left, right))
        size = Expr(function, (a, Expr("Mul", (integer(-1), b)) if symbol == "-" else b))
        if (symbol, kind) == ("//", "float"):
            size = Expr("ToFloat", (Expr("FloorToInt", (Expr("FloatTrueDiv", (a, b)),)),))
        kind = "bool" if symbol in COMPARISONS else kind
        return self._call(f"_operator.{name}", (left, right), kind, size)

    def _apply(self, function: str, operands: Sequence[Expr]) -> _Operand:
        name = function.rpartition(".")[2].lstrip("_").removeprefix("sym_")
        if name == "not" and len(operands) == 1:
            return self._negated(self._truth(operands[0]))
        terms = [self._term(operand) for operand in operands]
        if not terms or any(term.kind == "bool" for term in terms):
            raise _NoAssertionError
        if name in ("min", "max"):
            return functools.reduce(functools.partial(self._extreme, name), terms)
        if len(terms) > 1:
            raise _NoAssertionError
        return self._convert(name, terms[0])

    def _negated(self, test: _Operand) -> _Operand:
        return self._call("torch.sym_not", [test], "bool", Expr("Not", (test.size,)))

    def _extreme(self, name: str, left: _Operand, right: _Operand) -> _Operand:
        kind = "float" if "float" in (left.kind, right.kind) else "int"
        size = Expr(name.title(), (left.size, right.size))
        return self._call(f"torch.sym_{name}", (left, right), kind, size)

    def _convert(self, name: str, term: _Operand) -> _Operand:
        """Old targets have no node for `abs`, `floor` or `ceil`, so these are spelled out."""
        zero = _literal(0)
        if name == "float":
            return self._call("torch.sym_float", [term], "float", _as_float(term))
        if name == "sqrt":
            size = Expr("FloatPow", (_as_float(term), _literal(0.5).size))
            return self._call("torch._sym_sqrt", [term], "float", size)
        if name == "abs":
            return self._extreme("max", term, self._binary(zero, "-", term))
        if name not in ("int", "trunc", "floor", "ceil"):
            raise _NoAssertionError
        if term.kind == "int":
            return term
        if name == "ceil":
            return self._binary(zero, "-", self._convert("floor", self._binary(zero, "-", term)))
        term = self._binary(term, "//", _literal(1.0)) if name == "floor" else term
        return self._call("torch.sym_int", [term], "int", Expr("TruncToInt", (term.size,)))
