"""The checks on a call's inputs as code, for callers that have no Python."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Final

from pt2kit.checks import Checked
from pt2kit.errors import quote
from pt2kit.plans.encoding import Code, RoutineWriter, Unplannable
from pt2kit.plans.expectations import Expectations, located_guards, lost_input
from pt2kit.plans.lowering import GraphWriter, refusing
from pt2kit.plans.schedule import Register
from pt2kit.schema.arguments import variant
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.program import Argument
from pt2kit.syntax import guards
from pt2kit.syntax.expressions import COMPARISONS, Expr

_UNARY: Final = {"-": "neg", "+": "pos", "~": "invert", "not": "not"}
_BINARY: Final = {
    symbol: function.__name__.rstrip("_") for symbol, function in guards.BINARY.items()
}
#: The functions of guards whose builtins have other names than the last part of their own.
_FUNCTIONS: Final = {
    **dict.fromkeys(("int", "torch.sym_int", "cast_symbool_to_symint_guardless"), "trunc"),
    "IsNonOverlappingAndDenseIndicator": "is_dense",
}


def lower_checks(checked: Checked, expected: Expectations) -> bytes:
    """The code takes the leaves, and fails unless the program can take them."""
    where, labels = checked.model.where, expected.labels
    writer = GraphWriter(Code(), len(labels), checked, DeviceMap(), {})
    call = writer.builtin
    for leaf, rank, fixed in expected.tensors:
        tensor, label = Register(leaf), labels[leaf]
        call("require", call("is_tensor", tensor), label, " must be a tensor, not ", tensor)
        found = call("dim", tensor)
        call(
            "require", call("eq", found, rank), label, f" must have {rank} dimensions, not ", found
        )
        for dim, size in fixed:
            found = call("size", tensor, dim)
            problem = f"{label}.shape[{dim}] must be {size}, not "
            call("require", call("eq", found, size), problem, found)
    for leaf, arg in expected.constants:
        with refusing(where, f"the input {quote(labels[leaf])}"):
            given, constant = Register(leaf), writer.argument(arg)
            is_nan = type(constant) is float and math.isnan(constant)
            is_same = call("isnan", given) if is_nan else call("eq", given, constant)
            problem = f"{labels[leaf]} must be {constant_text(arg)}, not "
            call("require", is_same, problem, given)
    with refusing(where, "the ranges of its sizes"):
        _check_dynamic(writer, expected)
    with refusing(where, "a guard"):
        if (lost := lost_input(located := located_guards(checked))) is not None:
            raise Unplannable(f"cannot find {quote(lost)} without the class of its container")
        ranks = {leaf: rank for leaf, rank, _ in expected.tensors}
        for guard in located:
            _check_guard(writer, guard, expected, ranks)
    writer.close(())
    return writer.code.encoded()


def constant_text(arg: Argument) -> str:
    key, value = variant(arg)
    return "None" if key == "as_none" else quote(value)


def _check_dynamic(writer: RoutineWriter, expected: Expectations) -> None:
    call, seen = writer.builtin, dict[object, tuple[Register, str, Register]]()
    for size in expected.dynamic:
        value, label, name = Register(size.leaf), size.label, size.name
        if size.dim is None:
            call("require", call("is_int", value), label, " must be an int, not ", value)
        else:
            value = call("size", value, size.dim)
        for test, bound, word in (("ge", size.low, "least"), ("le", size.high, "most")):
            if bound is not None and abs(bound) < 1 << 63:
                rest = f", but {name} must be at {word} {bound}"
                call("require", call(test, value, bound), f"{label} is ", value, rest)
        root = value
        if size.line is not None and size.line[1:] != (1, 0):
            shifted = call("sub", value, size.line.shift)
            fits = call("eq", call("mod", shifted, size.line.scale), 0)
            call("require", fits, f"{label} is ", value, f", which is not of the form {name}")
            root = call("floordiv", shifted, size.line.scale)
        first, other, other_value = seen.setdefault(size.key, (root, f"{label} ({name})", value))
        if first is not root:
            parts = f"{label} ({name}) is ", value, f", which does not fit {other} being "
            call("require", call("eq", root, first), *parts, other_value)


def _check_guard(
    writer: RoutineWriter, guard: Expr, expected: Expectations, ranks: Mapping[int, int]
) -> None:
    text, subjects = expected.wording(guard)
    parts: list[Any] = []
    for name, (leaf, dim) in subjects.items():
        if dim is not None and dim < ranks.get(leaf, 0):
            parts += [", ", f"{name} is ", writer.builtin("size", Register(leaf), dim)]
        elif leaf not in ranks:
            parts += [", ", f"{name} is ", Register(leaf)]
    holds = _evaluate(writer, guard, {leaf: Register(leaf) for leaf in _leaves_in(guard)})
    rest = [", but ", *parts[1:]] if parts else [", which is false"]
    writer.builtin("require", holds, "The program assumes ", text, *rest)


def _leaves_in(*trees: Expr) -> list[int]:
    return sorted({node.args[1] for tree in trees for node in guards.inputs_in(tree)})


def _evaluate(writer: RoutineWriter, tree: Expr, leaves: Mapping[int, Register]) -> Any:
    """As `guards.evaluate`, with steps in place of values."""

    def value_of(inner: Expr) -> Any:
        return _evaluate(writer, inner, leaves)

    (op, args), call = tree, writer.builtin
    if op in ("int", "float", "constant"):
        return guards.evaluate(tree, ())
    if op == "input":
        return leaves[args[1]]
    if op in ("size", "stride", "storage_offset"):
        return call(op, value_of(args[0]), *args[1:])
    if op == "apply":
        name = _FUNCTIONS.get(args[0]) or args[0].rpartition(".")[2].rpartition("sym_")[2]
        return call(
            "round_to_digits" if name == "round" and args[2:] else name, *map(value_of, args[1:])
        )
    if op == "unary":
        operand = value_of(args[1])
        # The least integer fits in 64 bits only with its sign.
        return (
            -operand if args[0] == "-" and type(operand) is int else call(_UNARY[args[0]], operand)
        )
    if op == "**":
        return call("pow", *map(value_of, args))
    if op == "if":
        return _choose(writer, value_of(args[0]), args[1], args[2], leaves)
    value, holds = value_of(args[0]), None
    for symbol, operand in zip(args[1::2], args[2::2], strict=True):
        if symbol in ("and", "or"):
            if_true, if_false = (operand, None) if symbol == "and" else (None, operand)
            value = _choose(writer, value, if_true, if_false, leaves)
        elif symbol in COMPARISONS:
            test = call(_BINARY[symbol], value, value := value_of(operand))
            holds = test if holds is None else call("and", holds, test)
        else:
            value = call(_BINARY[symbol], value, value_of(operand))
    return value if holds is None else holds


def _choose(
    writer: RoutineWriter,
    test: Any,
    if_true: Expr | None,
    if_false: Expr | None,
    leaves: Mapping[int, Register],
) -> Register:
    """Only the chosen branch is worked out. None stands for `test` itself."""
    used = _leaves_in(*(branch for branch in (if_true, if_false) if branch is not None))
    inner_leaves, bodies = {leaf: Register(at) for at, leaf in enumerate(used, 1)}, []
    for branch in (if_true, if_false):
        inner = RoutineWriter(writer.code, 1 + len(used))
        result = Register(0) if branch is None else _evaluate(inner, branch, inner_leaves)
        bodies.append(inner.close(result))
    operands = [test, *(leaves[leaf] for leaf in used)]
    return writer.builtin("cond", test, operands, bodies=tuple(bodies))
