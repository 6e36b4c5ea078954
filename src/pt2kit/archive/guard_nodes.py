"""Moves the checks on a program's inputs into its graph, for targets that would skip them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from pt2kit.errors import quote
from pt2kit.limits import Limits
from pt2kit.schema.program import POSITIONAL, NamedTupleFields
from pt2kit.syntax.expressions import COMPARISONS, Expr
from pt2kit.syntax.guards import guard_text, parse_guard
from pt2kit.syntax.sizes import integer, normal_form, parse_size, symbols_in, to_srepr
from pt2kit.syntax.treespec import parameters_of, parse_tree
from pt2kit.versions import json_graph as g
from pt2kit.versions.downgrade.refusals import Problem, refusal
from pt2kit.versions.json_graph import Json
from pt2kit.versions.releases import Release, nearest_release


def assert_guards(program: Json, release: Release, limits: Limits) -> None:
    module = program["graph_module"]
    graph, specs = module["graph"], module["signature"]["input_specs"]
    inputs = [
        arg
        for arg, spec in zip(graph["inputs"], specs, strict=True)
        if "user_input" in spec or "constant_input" in spec
    ]
    constants = [spec["constant_input"]["name"] for spec in specs if "constant_input" in spec]
    assertions = _Assertions(graph, inputs, g.Names(graph, constants), limits)
    for guard in (*_implied(program, inputs, release, limits), *_written(program, limits)):
        text = guard_text(guard)
        try:
            assertions.add(guard, text)
        except _NoAssertionError:
            what = "guards, and this one cannot become an assertion in the graph"
            raise refusal(release, Problem(f"guard {quote(text)}", what, (2, 9))) from None
    program["guards_code"] = []
    if assertions.nodes:
        graph["nodes"] = [*assertions.nodes, *graph["nodes"]]
        (graph.get("notes") or {}).pop("order", None)  # It no longer lists every node.


def _written(program: Json, limits: Limits) -> list[Expr]:
    if not program.get("guards_code"):
        return []
    module = program["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    fields = module.get("treespec_namedtuple_fields", {})
    namedtuples = {name: NamedTupleFields(**entry) for name, entry in fields.items()}
    tree = parse_tree(signature["in_spec"], namedtuples, limits, "in_spec")
    parameters = parameters_of(tree, signature.get("forward_arg_names"))
    return [parse_guard(text, parameters, limits, "guards_code") for text in program["guards_code"]]


def _implied(program: Json, inputs: list[Json], release: Release, limits: Limits) -> Iterator[Expr]:
    """The range and equality checks that later releases make and the target omits.

    Integer inputs are checked since 2.8, and sizes with several symbols since 2.9.
    """
    if nearest_release(program["torch_version"]).number <= release.number:
        return  # The torch that exported the program checked no more than the target does.
    sources = _sources(program["graph_module"]["graph"], inputs, limits)
    ranges = {
        normal_form(parse_size(key, limits, "range_constraints")): bounds
        for key, bounds in program["range_constraints"].items()
    }
    for size, (first, *others) in sources.items():
        has_integer = any(source.op == "input" for source in (first, *others))
        if (has_integer and release.number < (2, 8)) or len(symbols_in(size)) > 1:
            yield from (Expr("chain", (other, "==", first)) for other in others)
            low, high = (ranges.get(size, {}).get(side) for side in ("min_val", "max_val"))
            if low is not None and low > 2:  # No release enforces a lower one.
                yield Expr("chain", (first, ">=", Expr("int", (low,))))
            if high is not None:
                yield Expr("chain", (first, "<=", Expr("int", (high,))))


def _sources(graph: Json, inputs: list[Json], limits: Limits) -> dict[Expr, list[Expr]]:
    """Each symbolic size among the inputs, with the guard trees of the places that have it."""
    found: dict[Expr, list[Expr]] = {}
    for leaf, arg in enumerate(inputs):
        places = []
        for item, key in g.references(arg):
            source = Expr("input", ((("index", item[key]),), leaf))
            if "as_sym_int" in arg:
                places.append((source, graph["sym_int_values"][item[key]]))
            elif "as_tensor" in arg:
                sizes = enumerate(graph["tensor_values"][item[key]]["sizes"])
                places += [(Expr("size", (source, dim)), size) for dim, size in sizes]
        for source, size in places:
            if size.get("as_expr"):
                tree = parse_size(size["as_expr"]["expr_str"], limits, "an input's size")
                found.setdefault(normal_form(tree), []).append(source)
    return found


_ASSERT: Final = "torch.ops.aten._assert_scalar.default"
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


class _NoAssertionError(Exception):
    """The guard uses something that an old release has no node for."""


class _Operand(NamedTuple):
    arg: Json
    kind: str  #: ``int``, ``float`` or ``bool``.
    size: Expr  #: What the graph records as its value.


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
    """Collects the nodes for one graph. `inputs` are its flattened user inputs."""

    def __init__(self, graph: Json, inputs: Sequence[Json], names: g.Names, limits: Limits) -> None:
        self.nodes: list[Json] = []
        self._graph, self._inputs, self._names, self._limits = graph, inputs, names, limits
        self._terms: dict[tuple[str, str], _Operand] = {}
        checks = (node["inputs"] for node in graph["nodes"] if node["target"] == _ASSERT)
        self._messages = {item["arg"].get("as_string") for inputs in checks for item in inputs}
        stack = next((n["metadata"].get("nn_module_stack") for n in graph["nodes"]), None)
        self._root = {"metadata": {"nn_module_stack": stack.partition(";")[0]} if stack else {}}

    def add(self, guard: Expr, text: str) -> None:
        message = f"Guard failed: {text}"
        if message not in self._messages:  # The program may have been converted before.
            self._messages.add(message)
            inputs = {"self": self._truth(guard).arg, "assert_msg": {"as_string": message}}
            self._append(_ASSERT, inputs, [])

    def _append(self, target: str, inputs: Json, outputs: list[Json]) -> None:
        node = g.make_node(target, inputs, outputs, self._root)
        for item in node["inputs"]:
            item["kind"] = POSITIONAL
        self.nodes.append(node)

    def _emit(self, target: str, inputs: Json, kind: str, size: Expr) -> _Operand:
        key = target, repr(inputs)
        if key not in self._terms:
            name = self._names.fresh("guard")
            value = {"as_expr": {"expr_str": to_srepr(size), "hint": None}}
            is_static = size.op == "Integer"
            self._graph[f"sym_{kind}_values"][name] = (
                {"as_int": size.args[0]} if is_static else value
            )
            self._append(target, inputs, [{f"as_sym_{kind}": {"as_name": name}}])
            self._terms[key] = _Operand({f"as_sym_{kind}": {"as_name": name}}, kind, size)
        return self._terms[key]

    def _call(self, target: str, operands: Sequence[_Operand], kind: str, size: Expr) -> _Operand:
        names = "btf" if target == "torch.sym_ite" else "ab"
        inputs = {name: term.arg for name, term in zip(names, operands, strict=False)}
        return self._emit(target, inputs, kind, size)

    def _recorded(self, value: Json) -> Expr:
        if "as_int" in value:
            return integer(value["as_int"])
        return parse_size(value["as_expr"]["expr_str"], self._limits, "an input's size")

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
            return self._query(op, self._argument(args[0]), args[1:])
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

    def _argument(self, tree: Expr) -> Json:
        if tree.args[1] is None:
            raise _NoAssertionError
        return self._inputs[tree.args[1]]

    def _input(self, tree: Expr) -> _Operand:
        ((variant, value),) = self._argument(tree).items()
        if variant != "as_sym_int":
            return _literal(value if variant in ("as_int", "as_float", "as_bool") else None)
        size = self._recorded(self._graph["sym_int_values"][value["as_name"]])
        return _Operand({variant: dict(value)}, "int", size)

    def _query(self, query: str, arg: Json, dims: Sequence[int]) -> _Operand:
        operator, field = _QUERIES[query]
        try:
            value = self._graph["tensor_values"][arg["as_tensor"]["name"]][field]
            value = value[dims[0]] if dims else value
        except LookupError:
            raise _NoAssertionError from None
        inputs = {"self": g.tensor(arg["as_tensor"]["name"])}
        inputs.update(("dim", {"as_int": dim}) for dim in dims)
        return self._emit(f"torch.ops.aten.{operator}", inputs, "int", self._recorded(value))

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
