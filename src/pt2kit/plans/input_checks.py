"""The checks on a call's inputs as code, for callers that have no Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from pt2kit.checks import Checked
from pt2kit.errors import quote
from pt2kit.plans.encoding import Code, RoutineWriter, Unplannable, torch_constant
from pt2kit.plans.expectations import Expectations, located_guards, lost_input
from pt2kit.plans.fixed_dtypes import what_fixes
from pt2kit.plans.guard_steps import add_guard, are_apart, leaves_read, require_apart
from pt2kit.plans.lowering import GraphWriter, refusing
from pt2kit.plans.operators import Operator
from pt2kit.plans.schedule import Register, first_registers
from pt2kit.schema.arguments import ATEN, variant
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import Argument, TensorMeta
from pt2kit.syntax.expressions import Expr


def lower_checks(checked: Checked, expected: Expectations, sizes_only: bool = False) -> bytes:
    """Make code that takes the leaves, and fails unless the program can take them.

    With `sizes_only` it leaves out dtypes and how tensors are shared, as the first plans did.
    """
    where = checked.model.where
    labels = expected.labels
    writer = GraphWriter(Code(), len(labels), checked, DeviceMap(), {})
    call = writer.builtin
    for leaf, rank, fixed in expected.tensors:
        tensor = Register(leaf)
        label = labels[leaf]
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
            given = Register(leaf)
            constant = writer.argument(arg)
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
    if not sizes_only:
        _check_tensors(writer, checked)
    writer.close(())
    return writer.code.encoded()


def constant_text(arg: Argument) -> str:
    key, value = variant(arg)
    return "None" if key == "as_none" else quote(value)


def _check_tensors(writer: GraphWriter, checked: Checked) -> None:
    """Add what holds of this graph alone. The runtime refuses another kind of dtype by itself."""
    leaves = first_registers(len(checked.user_inputs))
    reason_for = functools.cache(functools.partial(what_fixes, checked))
    for tensor, given in zip(leaves, checked.user_inputs, strict=True):
        if not isinstance(given.description, TensorMeta):
            continue
        dtype = DTYPE_BY_CODE[given.description.dtype]
        if reason := reason_for(dtype):
            holds = writer.builtin(
                "eq", writer.builtin("dtype", tensor), torch_constant(dtype.name)
            )
            writer.builtin("require", holds, f"{given.label} must be {dtype.name}, since {reason}")
    for ignored, read in checked.same_inputs:
        holds = writer.operator(
            Operator(f"{ATEN}equal.default"), [leaves[ignored], leaves[read]], {}
        )
        labels = [checked.user_inputs[leaf].label for leaf in (ignored, read)]
        problem = f"{labels[0]} must equal {labels[1]}, since they were one tensor at export"
        writer.builtin("require", holds, problem)
    if checked.updates_inputs:
        for leaf in checked.written_leaves:
            require_apart(writer, are_apart(writer, leaves, leaf), checked.user_inputs[leaf].label)


def _check_dynamic(writer: RoutineWriter, expected: Expectations) -> None:
    call = writer.builtin
    seen = dict[object, tuple[Register, str, Register]]()
    for size in expected.dynamic:
        value = Register(size.leaf)
        label = size.label
        name = size.name
        if size.dim is None:
            call("require", call("is_int", value), label, " must be an int, not ", value)
        else:
            value = call("size", value, size.dim)
        for test, bound, word in (("ge", size.low, "least"), ("le", size.high, "most")):
            if bound is not None and abs(bound) < 1 << 63:
                rest = f", but {name} must be at {word} {bound}"
                call("require", call(test, value, bound), f"{label} is ", value, rest)
        root = value
        if size.line is not None and size.is_derived:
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
    holds = add_guard(writer, guard, {leaf: Register(leaf) for leaf in leaves_read(guard)})
    rest = [", but ", *parts[1:]] if parts else [", which is false"]
    writer.builtin("require", holds, "The program assumes ", text, *rest)
