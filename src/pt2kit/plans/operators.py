"""A call of an operator as a step. The C++ side binds its arguments, since it has the schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from pt2kit.checks.allowed_operators import SAFE_BUILTINS, split_operator, trust_name
from pt2kit.errors import quote
from pt2kit.plans.encoding import EncodedCall, Function, RoutineWriter, Unplannable, torch_constant
from pt2kit.plans.schedule import Register

#: What TorchScript's interpreter has in place of operators, by name and count of arguments.
_FACTS: Final = {
    **{(f"prim::{name}", 1): name for name in ("device", "layout", "dtype")},
    **{
        (f"aten::{prefix}{name}", count): builtin
        for prefix in ("", "sym_")
        for name, count, builtin in (
            *((name, 1, name) for name in ("dim", "numel", "storage_offset")),
            *((name, 1, f"{name}s") for name in ("size", "stride")),
            *((name, 2, name) for name in ("size", "stride", "is_contiguous")),
        )
    },
}


class Operator(NamedTuple):
    target: str


class OperatorWriter(RoutineWriter):
    def operator(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_functional: bool = False,
    ) -> Register:
        name, parts = trust_name(operator.target), split_operator(operator.target)
        operands = [*args, *kwargs.values()]
        if name in SAFE_BUILTINS:
            if name.endswith("is_contiguous") and len(operands) == 1:
                operands.append(torch_constant("contiguous_format"))
            is_in_order = list(kwargs).index("self") == 0 if "self" in kwargs else True
            if is_in_order and (name, len(operands)) in _FACTS:
                return self.builtin(_FACTS[name, len(operands)], *operands)
        if name in SAFE_BUILTINS or parts is None or parts[2] is None:
            raise Unplannable(f"does not have {quote(name)}")
        overload, names = "" if parts[2] == "default" else parts[2], (*[""] * len(args), *kwargs)
        return self.add_step(
            EncodedCall(Function(name, overload, names, is_functional), (), self.node), operands
        )
