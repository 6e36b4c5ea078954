"""Guards: conditions on a program's inputs, such as ``L['x'].size()[0] % 4 == 0``.

A guard's tree keeps the parser's ``int``, ``float``, ``unary``, ``**``, ``if`` and ``chain``.
It adds ``constant(name)``, ``apply(function, *args)``, and ``input(path, leaf)`` with
``size(input, dim)``, ``stride(input, dim)`` and ``storage_offset(input)``. `leaf` counts the
flattened inputs; it is None below a container whose keys only its own class knows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Final, NoReturn

from pt2kit.errors import LimitError, quote
from pt2kit.limits import Limits
from pt2kit.schema.values import walk
from pt2kit.syntax.escaping import inert, is_field
from pt2kit.syntax.expressions import COMPARISONS, MAX_BITS, Expr, parse, refuse
from pt2kit.syntax.treespec import Tree, has_fields

#: A step is ``("index", key)`` or ``("attr", name)``.
InputPath = tuple[tuple[str, Any], ...]


def _is_dense(*sizes_then_strides: int) -> int:
    rank = len(sizes_then_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_then_strides[rank:], sizes_then_strides, strict=False)):
        if size != 1 and stride != expected:
            return int(rank == 1 and size == 0)
        expected *= size
    return 1


_MATH = "floor ceil trunc sqrt isnan isinf log log2 exp cos cosh sin sinh tan tanh asin acos atan"
FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    **{function.__name__: function for function in (min, max, abs, round, int, float)},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_not": operator.not_,
    "torch.sym_sqrt": math.sqrt,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_ite": lambda test, then, otherwise: then if test else otherwise,
    "cast_symbool_to_symint_guardless": int,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
}
_CONSTANTS: Final = {"True": True, "False": False, "inf": math.inf, "math.inf": math.inf}
_ASSOCIATIVE: Final = ("+", "*", "&", "|", "^", "and", "or")
#: A chain of more terms than the first is cut into groups of the second.
_LONG_CHAIN = 32
_GROUP = 8
#: What makes a large number of small ones.
_GROWING: Final = ("**", "<<", "round")
#: Of a power or a shift in a call, whose inputs may be far larger than a load allows for.
_MAX_BITS_IN_CALL: Final = 1 << 22
_UNARY: Final[dict[str, Callable[[Any], Any]]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "not": operator.not_,
}
BINARY: Final[dict[str, Callable[[Any, Any], Any]]] = {
    symbol: getattr(operator, name)
    for symbol, name in zip(
        (*COMPARISONS, "+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^"),
        "eq ne lt le gt ge add sub mul truediv floordiv mod lshift rshift and_ or_ xor".split(),  # noqa: SIM905
        strict=True,
    )
}


def parse_guards(
    texts: Iterable[str], parameters: Sequence[tuple[str, Tree]], limits: Limits, where: str
) -> list[Expr]:
    """Parse guards on the `parameters` that `treespec.parameters_of` gives."""
    reader = _Reader(parameters, where)
    guards = []
    for text in texts:
        reader.text = text
        guards.append(reader.read(parse(text, limits, where)))
        limits.enforce("nesting", _depth(regrouped(guards[-1])), where)
        if not any(token in text for token in _GROWING):
            continue
        from pt2kit.syntax.guard_bounds import is_small

        if not is_small(guards[-1]):
            raise LimitError(
                f"{where}: the expression {quote(text)} is past the fixed limit on expression size "
                f"({MAX_BITS} bits).",
                "Export the program again.",
            )
    return guards


def regrouped(tree: Expr) -> Expr:
    """Put brackets in long sums and products, which Python's own parser nests term by term."""
    if tree.op == "input":
        return tree
    args = tuple(regrouped(arg) if isinstance(arg, Expr) else arg for arg in tree.args)
    symbols = set(args[1::2]) if tree.op == "chain" and len(args) > 2 * _LONG_CHAIN else None
    if symbols and symbols <= {"+", "-"} and "-" in symbols:
        pairs = zip(("+", *args[1::2]), args[::2], strict=True)
        return _grouped("+", [t if sign == "+" else Expr("unary", ("-", t)) for sign, t in pairs])
    if symbols and len(symbols) == 1 and args[1] in _ASSOCIATIVE:
        return _grouped(args[1], args[::2])
    return Expr(tree.op, args)


def _grouped(symbol: str, terms: Sequence[Expr]) -> Expr:
    if len(terms) > _GROUP:
        groups = [_grouped(symbol, terms[at : at + _GROUP]) for at in range(0, len(terms), _GROUP)]
        return _grouped(symbol, groups)
    parts = tuple(part for term in terms for part in (symbol, term))[1:]
    return Expr("chain", parts) if parts[1:] else terms[0]


def _depth(tree: Expr) -> int:
    """Count the levels of Python's own tree, which torch then walks by recursion."""
    inner = [_depth(arg) for arg in tree.args if isinstance(arg, Expr)]
    is_nested = tree.op == "chain" and tree.args[1] not in ("and", "or", *COMPARISONS)
    return max(inner) + (len(inner) - 1 if is_nested else 1) if inner else 0


def input_text(node: Expr) -> str:
    """An input as torch spells it, which it replaces by matching the text."""
    steps = (f".{key}" if kind == "attr" else f"[{inert(key)!r}]" for kind, key in node.args[0])
    return "L" + "".join(steps)


def guard_text(tree: Expr, spell: Callable[[Expr], str | None] = lambda _: None) -> str:
    """Print a guard. `spell` may give other text for any of its nodes."""

    def show(node: Expr) -> str:
        op, args = node
        if (text := spell(node)) is not None:
            return text
        if op in ("int", "float", "constant"):
            return str(args[0])
        if op == "input":
            return input_text(node)
        if op in ("size", "stride", "storage_offset"):
            return f"{show(args[0])}.{op}()" + "".join(f"[{dim}]" for dim in args[1:])
        if op == "apply":
            return f"{args[0]}({', '.join(map(show, args[1:]))})"
        if op == "unary":
            return f"{'not ' if args[0] == 'not' else args[0]}{operand(args[1])}"
        if op == "if":
            return f"{operand(args[1])} if {operand(args[0])} else {operand(args[2])}"
        parts = (args[0], op, args[1]) if op == "**" else args
        return " ".join(part if isinstance(part, str) else operand(part) for part in parts)

    def operand(node: Expr) -> str:
        return f"({show(node)})" if node.op in ("chain", "unary", "if", "**") else show(node)

    return show(tree)


def inputs_in(tree: Expr) -> list[Expr]:
    if tree.op == "input":
        return [tree]
    return [found for arg in tree.args if isinstance(arg, Expr) for found in inputs_in(arg)]


def with_leaves(tree: Expr, leaf_of: Callable[[InputPath], int | None]) -> Expr:
    """Fill in each leaf that is not known, by asking `leaf_of`."""
    if tree.op == "input":
        return (
            tree
            if tree.args[1] is not None
            else Expr("input", (tree.args[0], leaf_of(tree.args[0])))
        )
    return Expr(
        tree.op, tuple(with_leaves(a, leaf_of) if isinstance(a, Expr) else a for a in tree.args)
    )


def paths_in(tree: Tree, path: InputPath = ()) -> Iterator[InputPath]:
    """The way to each leaf, by position where the keys are not known."""
    if tree.kind == "leaf":
        yield path
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from paths_in(child, (*path, ("attr" if has_fields(tree) else "index", key)))


def below_parameter(path: InputPath, name: str) -> InputPath | None:
    """The rest of `path`, if it starts at this parameter, even as an item of ``*args``."""
    first, *others = (key for _, key in path[:2])
    if first == name:
        return path[1:]
    return path[2:] if others and name in (f"{first}_{others[0]}", others[0]) else None


def is_literal_step(step: tuple[str, Any]) -> bool:
    return is_field(step[1]) if step[0] == "attr" else type(step[1]) in (int, str)


def evaluate(tree: Expr, leaves: Sequence[Any]) -> Any:
    """The value of a guard for the flattened inputs."""
    op, args = tree
    if op == "chain":
        return _evaluate_chain(args, leaves)
    if op in ("size", "stride", "storage_offset"):
        return getattr(leaves[args[0].args[1]], op)(*args[1:])
    if op == "input":
        return leaves[args[1]]
    if op == "int":
        return args[0]
    if op in ("float", "constant"):
        return float(args[0]) if op == "float" else _CONSTANTS[args[0]]
    if op == "apply":
        return FUNCTIONS[args[0]](*(evaluate(arg, leaves) for arg in args[1:]))
    if op == "unary":
        return _UNARY[args[0]](evaluate(args[1], leaves))
    if op == "if":
        return evaluate(args[1] if evaluate(args[0], leaves) else args[2], leaves)
    base = evaluate(args[0], leaves)
    exponent = evaluate(args[1], leaves)
    if isinstance(base, int) and abs(base) > 1:
        _refuse_huge(base.bit_length() * exponent)
    return base**exponent


def _refuse_huge(bits: Any) -> None:
    """Refuse too many bits. A tracer's symbolic size passes, since a test would add a guard."""
    if isinstance(bits, int) and bits > _MAX_BITS_IN_CALL:
        raise OverflowError


def _evaluate_chain(args: tuple[Any, ...], leaves: Sequence[Any]) -> Any:
    value = evaluate(args[0], leaves)
    for symbol, operand in zip(args[1::2], args[2::2], strict=True):
        if symbol in ("and", "or"):
            if bool(value) == (symbol == "or"):
                return value
            value = evaluate(operand, leaves)
        elif symbol in COMPARISONS:
            right = evaluate(operand, leaves)
            if not BINARY[symbol](value, right):
                return False
            value = right
        elif symbol == "<<":
            _refuse_huge(count := evaluate(operand, leaves))
            value = value << count
        else:
            value = BINARY[symbol](value, evaluate(operand, leaves))
    return True if args[1] in COMPARISONS else value


def _dotted(tree: Expr) -> str:
    if tree.op == "attr" and tree.args[0].op == "name":
        return f"{tree.args[0].args[0]}.{tree.args[1]}"
    return tree.args[0] if tree.op == "name" else ""


def _has_list(key: Any) -> bool:
    """Tell whether a key cannot be hashed, as in a damaged tree. No guard can name such."""
    return any(isinstance(part, (list, dict)) for part in walk(key))


class _Reader:
    def __init__(self, parameters: Sequence[tuple[str, Tree]], where: str) -> None:
        self.text = ""
        self.where = where
        names = tuple(name for name, _ in parameters)
        trees = tuple(tree for _, tree in parameters)
        self.call = Tree("mapping", "builtins.dict", trees, names)
        self._children: dict[int, tuple[dict[Any, int], list[int]]] = {}

    def children(self, tree: Tree) -> tuple[dict[Any, int], list[int]]:
        """The position of each key, and the leaves before each child. There may be thousands."""
        if id(tree) not in self._children:
            keys = reversed(list(enumerate(tree.keys or ())))
            positions = {key: at for at, key in keys if not _has_list(key)}
            starts = list(accumulate((child.leaf_count for child in tree.children), initial=0))
            self._children[id(tree)] = positions, starts
        return self._children[id(tree)]

    def fail(self, problem: str) -> NoReturn:
        refuse(self.text, problem, self.where)

    def read(self, tree: Expr) -> Expr:
        op, args = tree
        if op in ("int", "float"):
            return tree
        if op in ("chain", "unary", "if", "**"):
            return Expr(op, tuple(arg if isinstance(arg, str) else self.read(arg) for arg in args))
        if _dotted(tree) in _CONSTANTS:
            return Expr("constant", (_dotted(tree),))
        match tree:
            case (
                "index",
                (("call", (("attr", (base, "size" | "stride" as name)),)), ("int", dim)),
            ):
                return Expr(name, (self.input(base), *dim))
            case ("call", (("attr", (base, "storage_offset")),)):
                return Expr("storage_offset", (self.input(base),))
            case ("call", (function, *operands)):
                if _dotted(function) not in FUNCTIONS:
                    self.fail("it calls a function that a guard may not use")
                return Expr("apply", (_dotted(function), *map(self.read, operands)))
        return self.input(tree)

    def input(self, tree: Expr) -> Expr:
        steps: list[tuple[str, Any]] = []
        while tree.op in ("index", "attr"):
            key = self.key(tree.args[1]) if tree.op == "index" else tree.args[1]
            if tree.op == "attr" and not is_field(key):
                self.fail(f"{quote(key)} is not a field")
            steps.insert(0, (tree.op, key))
            tree = tree.args[0]
        if tree != ("name", ("L",)) or not steps or steps[0][0] != "index":
            self.fail("it refers to something other than an input")
        return Expr("input", (tuple(steps), self.leaf([key for _, key in steps])))

    def key(self, tree: Expr) -> Any:
        match tree:
            case ("int" | "str", (value,)):
                return value
            case ("float", (text,)) if math.isfinite(float(text)):
                return float(text)
            case ("unary", ("-", ("int" | "float", _) as number)):
                return -self.key(Expr(*number))
            case ("name", ("None" | "True" | "False" as name,)):
                return _CONSTANTS.get(name)
            case ("tuple", items):
                return tuple(map(self.key, items))
            case ("call", (("name", ("chr",)), ("int", (code,)))) if code < 0x110000:
                return chr(code)
            case ("chain", parts) if set(parts[1::2]) == {"+"}:
                pieces = [self.key(part) for part in parts[::2]]
                if all(isinstance(piece, str) for piece in pieces):
                    return "".join(pieces)
        self.fail("an input is indexed by something other than a literal")

    def leaf(self, keys: list[Any]) -> int | None:
        names, starts = self.children(self.call)
        if keys[0] not in names and len(keys) > 1:
            if keys[0] == "flat_args" and len(keys) == 2 and keys[1] in range(starts[-1]):
                return int(keys[1])
            # The items of *args are parameters named args_0 and so on; those of **kwargs by key.
            item = f"{keys[0]}_{keys[1]}"
            keys = [item if item in names else keys[1], *keys[2:]]
        if keys[0] not in names:
            self.fail(f"the program has no input {quote(keys[0])}")
        leaf = 0
        tree = self.call
        for key in keys:
            positions, starts = self.children(tree)
            if tree.kind != "leaf" and tree.keys is None:
                return None
            if key in positions:
                position = positions[key]
            elif tree.kind == "namedtuple" and key in range(len(tree.children)):
                position = int(key)
            elif tree.kind == "leaf" or tree.type.startswith(("builtins.", "collections.")):
                self.fail(f"the input has no part {quote(key)}")
            else:
                return None
            leaf += starts[position]
            tree = tree.children[position]
        if tree.kind != "leaf":
            self.fail("it refers to a container, not to one input")
        return leaf
