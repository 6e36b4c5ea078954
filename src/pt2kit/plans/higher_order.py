"""Higher-order operators as the control flow of a plan."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from pt2kit.plans.encoding import Unplannable
from pt2kit.plans.operators import Operator, OperatorWriter
from pt2kit.plans.schedule import Register
from pt2kit.schema.arguments import ATEN, HIGHER_ORDER
from pt2kit.schema.program import POSITIONAL, Node

#: The views of a base that ``auto_functionalized_v2`` describes, with their keywords.
_VIEWS: Final = {
    "as_strided.default": ("size", "stride", "storage_offset"),
    "slice.Tensor": ("slice_dim", "slice_start", "slice_end"),
}


class Callee(NamedTuple):
    """Among a node's arguments, a subgraph by the number of its routine."""

    number: int


def add_higher_order(writer: OperatorWriter, node: Node, values: list[Any]) -> Register:
    args, kwargs = [], {}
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
        case "hints_wrapper", Callee(body), [*operands], dict(keywords), *_:
            return builtin("invoke", *operands, *keywords.values(), bodies=(body,))
        case "tag_activation_checkpoint" | "wrap_activation_checkpoint", Callee(body), *operands:
            if kwargs.keys() <= {"use_reentrant", "preserve_rng_state", "determinism_check"}:
                return builtin("invoke", *operands, bodies=(body,))
        case _ if kwargs:
            pass
        case "cond", test, Callee(if_true), Callee(if_false), [*operands]:
            return builtin("cond", test, operands, bodies=(if_true, if_false))
        case "while_loop", Callee(test), Callee(body), [*carried], [*others]:
            return builtin("while_loop", carried, others, bodies=(test, body))
        case "map_impl", Callee(body), [*mapped], [*others]:
            return builtin("scan", [], mapped, others, bodies=(body,))
        case "scan", Callee(body), [*carried], [*scanned], [*others]:
            return builtin("scan", carried, scanned, others, bodies=(body,))
        case "wrap_with_set_grad_enabled", is_enabled, Callee(body), *operands:
            return builtin("grad_mode", is_enabled, *operands, bodies=(body,))
        case "wrap_with_autocast", device, dtype, is_enabled, caches, Callee(body), *operands:
            return builtin("autocast", device, dtype, is_enabled, caches, *operands, bodies=(body,))
        case (
            ("invoke_subgraph", Callee(body), _, [*operands])
            | ("invoke_subgraph", Callee(body), _, *operands)
            | ("wrap", Callee(body), *operands)
        ):
            return builtin("invoke", *operands, bodies=(body,))
        case "call_torchbind", _, str(), *_:
            return builtin("method", *args)
    raise Unplannable("does not have this higher-order operator, or not with such arguments")


def _functionalized_on_bases(
    writer: OperatorWriter, operator: Operator, kwargs: dict[str, Any]
) -> Register:
    """The operator writes to views of copies of its bases, and the copies follow its results."""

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
        stem, length = key.removesuffix("_length"), kwargs.pop(key)
        stems = [f"{stem}_{at}" for at in range(len(kwargs)) if f"{stem}_{at}_base_index" in kwargs]
        kwargs[stem[1:]] = None if length is None else [view(one) for one in stems]
    for key in [key for key in kwargs if key.startswith("_") and key.endswith("_base_index")]:
        stem = key.removesuffix("_base_index")
        kwargs[stem[1:]] = view(stem)
    return writer.builtin("splice", writer.operator(operator, [], kwargs), tuple(bases))
