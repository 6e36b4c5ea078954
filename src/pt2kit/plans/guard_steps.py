"""Conditions on a call's inputs as the steps of a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final

from pt2kit.plans.encoding import RoutineWriter
from pt2kit.plans.schedule import Register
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


def are_apart(writer: RoutineWriter, leaves: Sequence[Register], leaf: int) -> Register:
    """Add the test that one leaf shares no memory with the others."""
    return writer.builtin("are_apart", leaves[leaf], *leaves[:leaf], *leaves[leaf + 1 :])


def require_apart(writer: RoutineWriter, holds: Register, label: str) -> None:
    problem = " shares memory with another input, and the program writes to it as if it did not"
    writer.builtin("require", holds, label, problem)


def leaves_read(*trees: Expr) -> list[int]:
    return sorted({node.args[1] for tree in trees for node in guards.inputs_in(tree)})


def add_guard(writer: RoutineWriter, tree: Expr, leaves: Mapping[int, Register]) -> Any:
    """Add the steps that work out `tree`, as `guards.evaluate` does, and return its value."""

    def value_of(inner: Expr) -> Any:
        return add_guard(writer, inner, leaves)

    op, args = tree
    call = writer.builtin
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
    value = value_of(args[0])
    holds = None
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
    """Add a choice that works out only the chosen branch. None stands for `test` itself."""
    used = leaves_read(*(branch for branch in (if_true, if_false) if branch is not None))
    inner_leaves = {leaf: Register(at) for at, leaf in enumerate(used, 1)}
    bodies = []
    for branch in (if_true, if_false):
        inner = RoutineWriter(writer.code, 1 + len(used))
        result = Register(0) if branch is None else add_guard(inner, branch, inner_leaves)
        bodies.append(inner.close(result))
    operands = [test, *(leaves[leaf] for leaf in used)]
    return writer.builtin("cond", test, operands, bodies=tuple(bodies))
