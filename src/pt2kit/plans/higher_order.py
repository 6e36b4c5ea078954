"""Higher-order operators as the control flow of a plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final

from pt2kit.checks.subgraphs import PLAIN_CALLS, SubgraphCall
from pt2kit.plans.encoding import RoutineWriter, Unplannable
from pt2kit.plans.operators import Operator, OperatorWriter
from pt2kit.plans.schedule import Register, first_registers
from pt2kit.schema.arguments import ATEN, HIGHER_ORDER
from pt2kit.schema.program import POSITIONAL, Argument, Node

NO_SUCH_OPERATOR: Final = "does not have this higher-order operator, or not with such arguments"
#: The views of a base that ``auto_functionalized_v2`` describes, with their keywords.
_VIEWS: Final = {
    "as_strided.default": ("size", "stride", "storage_offset"),
    "slice.Tensor": ("slice_dim", "slice_start", "slice_end"),
}


def add_subgraph_call(
    writer: OperatorWriter,
    call: SubgraphCall,
    settings: list[Any],
    bodies: tuple[int, ...],
    value_of: Callable[[Argument], Any],
) -> Register:
    """Add the steps of `call`, given the values of its settings and the routines of its graphs."""
    carried = list(map(value_of, call.carried))
    sliced = list(map(value_of, call.sliced))
    shared = list(map(value_of, call.shared))
    builtin = partial(writer.builtin, bodies=bodies)
    match call.name:
        case "cond":
            return builtin("cond", *settings, shared)
        case "switch":
            (index,) = settings
            if "as_tensor" in call.settings[0].arg:
                index = writer.operator(Operator(f"{ATEN}item.default"), [index], {})
            return _switch(writer, writer.builtin("trunc", index), bodies, shared)
        case "while_loop":
            return builtin("while_loop", carried, shared)
        case "map_impl" | "scan":
            return builtin("scan", carried, sliced, shared)
        case "wrap_with_set_grad_enabled":
            return builtin("grad_mode", *settings, *shared)
        case "wrap_with_autocast":
            return builtin("autocast", *settings, *shared)
    if call.name in PLAIN_CALLS:
        return builtin("invoke", *shared)
    raise Unplannable(NO_SUCH_OPERATOR)


def _switch(
    writer: OperatorWriter, index: Register, bodies: tuple[int, ...], operands: list[Any]
) -> Register:
    """Run one of the `bodies`, which a tree of ``cond`` finds by halving their range."""

    def chooser(choices: range) -> int:
        """Add a routine that takes the index and then the operands, and return its number."""
        inner = RoutineWriter(writer.code, 1 + len(operands))
        inner.node = writer.node
        own_index, *own = first_registers(inner.input_count)
        if len(choices) == 1:
            return inner.close(inner.builtin("invoke", *own, bodies=(bodies[choices.start],)))
        middle = len(choices) // 2
        halves = (chooser(choices[:middle]), chooser(choices[middle:]))
        is_low = inner.builtin("lt", own_index, choices[middle])
        return inner.close(inner.builtin("cond", is_low, [own_index, *own], bodies=halves))

    is_in_range = writer.builtin(
        "and", writer.builtin("ge", index, 0), writer.builtin("lt", index, len(bodies))
    )
    writer.builtin(
        "require", is_in_range, f"switch has {len(bodies)} branches, and none at ", index
    )
    return writer.builtin("invoke", index, *operands, bodies=(chooser(range(len(bodies))),))


def add_operator_call(writer: OperatorWriter, node: Node, values: list[Any]) -> Register:
    """Add the steps of a higher-order operator that calls an operator or a method."""
    args = []
    kwargs = {}
    for named, value in zip(node.inputs, values, strict=True):
        if named.name and named.kind != POSITIONAL:
            kwargs[named.name] = value
        else:
            args.append(value)
    return _add(writer, node.target.removeprefix(HIGHER_ORDER), args, kwargs)


def _add(writer: OperatorWriter, name: str, args: list[Any], kwargs: dict[str, Any]) -> Register:
    builtin = writer.builtin
    match name, *args:
        case "with_effects", token, Operator(target) as operator, *rest:
            # Running the steps in order is all that a token asks for.
            if target == f"{HIGHER_ORDER}call_torchbind":
                return builtin("splice", token, _add(writer, "call_torchbind", rest, kwargs))
            return builtin("splice", token, writer.operator(operator, rest, kwargs))
        case "auto_functionalized", Operator() as operator:
            return writer.operator(operator, [], kwargs, is_functional=True)
        case "auto_functionalized_v2", Operator() as operator:
            return _functionalized_on_bases(writer, operator, kwargs)
        case "call_torchbind", _, str(), *_ if not kwargs:
            return builtin("method", *args)
    raise Unplannable(NO_SUCH_OPERATOR)


def _functionalized_on_bases(
    writer: OperatorWriter, operator: Operator, kwargs: dict[str, Any]
) -> Register:
    """Call an operator on views of copies of its bases, and return the copies after its results."""

    def view(stem: str) -> Register | None:
        if (index := kwargs.pop(f"{stem}_base_index")) is None:
            return None
        if type(index) is not int or not 0 <= index < len(bases):
            raise Unplannable("cannot find the tensor that a functionalized operator writes to")
        kwargs.pop(f"{stem}_alias", None)
        for name, parts in _VIEWS.items():
            if f"{stem}_{parts[0]}" in kwargs:
                args = [bases[index], *(kwargs.pop(f"{stem}_{part}", None) for part in parts)]
                return writer.operator(Operator(ATEN + name), args, {})
        return bases[index]

    if type(given := kwargs.pop("_all_bases", None)) is not list:
        raise Unplannable("needs the list of the tensors that a functionalized operator writes to")
    bases = [writer.builtin("clone_layout", base) for base in given]
    for key in [key for key in kwargs if key.startswith("_") and key.endswith("_length")]:
        stem = key.removesuffix("_length")
        length = kwargs.pop(key)
        stems = [f"{stem}_{at}" for at in range(len(kwargs)) if f"{stem}_{at}_base_index" in kwargs]
        kwargs[stem[1:]] = None if length is None else [view(one) for one in stems]
    for key in [key for key in kwargs if key.startswith("_") and key.endswith("_base_index")]:
        stem = key.removesuffix("_base_index")
        kwargs[stem[1:]] = view(stem)
    return writer.builtin("splice", writer.operator(operator, [], kwargs), tuple(bases))
