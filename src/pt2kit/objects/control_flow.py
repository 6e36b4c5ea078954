"""Higher-order operators as plain Python over subgraphs that are plain functions.

torch's own versions trace their subgraphs to differentiate them, which needs FX and dynamo.
Run eagerly, these are differentiated like any other code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from pt2kit.checks.subgraphs import FORMS, PLAIN_CALLS, subgraph_call
from pt2kit.schema.arguments import HIGHER_ORDER, subgraphs_of
from pt2kit.schema.program import Node

_Subgraph = Callable[..., Any]


def _cond(test: Any, if_true: _Subgraph, if_false: _Subgraph, operands: Sequence[Any]) -> Any:
    return if_true(*operands) if test else if_false(*operands)


def _switch(index: Any, branches: Sequence[_Subgraph], operands: Sequence[Any]) -> Any:
    position = int(index)
    if not 0 <= position < len(branches):
        raise ValueError(f"switch has {len(branches)} branches, and none at {position}")
    return branches[position](*operands)


def _while_loop(
    test: _Subgraph, body: _Subgraph, carried: Sequence[Any], others: Sequence[Any]
) -> Any:
    state = None
    while test(*(state or carried), *others):
        state = body(*(state or carried), *others)
    if state is None:  # Results never alias the operands.
        return tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in carried)
    return tuple(state)


def _stacked(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    columns = zip(*rows, strict=True)
    return tuple(None if column[0] is None else torch.stack(column) for column in columns)


def _slices(tensors: Sequence[torch.Tensor], name: str) -> list[tuple[torch.Tensor, ...]]:
    if not len(tensors[0]):
        raise RuntimeError(f"{name} needs at least one element along its first dimension")
    return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))


def _map(body: _Subgraph, mapped: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
    return _stacked([body(*row, *others) for row in _slices(mapped, "map")])


def _scan(
    body: _Subgraph, carried: Sequence[Any], scanned: Sequence[torch.Tensor], others: Sequence[Any]
) -> Any:
    rows = []
    count = len(carried)
    for row in _slices(scanned, "scan"):
        results = body(*carried, *row, *others)
        carried = results[:count]
        rows.append(results[count:])
    return (*carried, *_stacked(rows))


def _with_grad_mode(is_enabled: bool, body: _Subgraph, *operands: Any) -> Any:
    with torch.set_grad_enabled(is_enabled):
        return body(*operands)


def _with_autocast(
    device: str, dtype: Any, is_enabled: bool, cache: Any, body: _Subgraph, *operands: Any
) -> Any:
    with torch.autocast(device, dtype, is_enabled, cache):
        return body(*operands)


def _invoke(body: _Subgraph, /, *operands: Any, **advice: Any) -> Any:
    return body(*operands)


def _invoke_subgraph(body: _Subgraph, identifier: Any, *operands: Any) -> Any:
    is_packed = len(operands) == 1 and isinstance(operands[0], (list, tuple))
    return body(*(operands[0] if is_packed else operands))


def _with_hints(
    body: _Subgraph, args: Sequence[Any], kwargs: dict[str, Any], hints: Any = None
) -> Any:
    return body(*args, *kwargs.values())


def _call_method(target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, torch.ScriptObject):
        return torch.ops.higher_order.call_torchbind(target, method, *args, **kwargs)
    return getattr(target, method)(*args, **kwargs)


def with_effects(token: Any, op: _Subgraph, /, *args: Any, **kwargs: Any) -> Any:
    """Call `op`, and hand the token on. Running nodes in order is all that a token asks for."""
    is_method = getattr(op, "__name__", "") == "call_torchbind"
    result = (_call_method if is_method else op)(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


#: Each takes the arguments of torch's operator of that name.
IN_PYTHON: Final[dict[str, _Subgraph]] = {
    **dict.fromkeys(PLAIN_CALLS, _invoke),
    "invoke_subgraph": _invoke_subgraph,
    "hints_wrapper": _with_hints,
    "cond": _cond,
    "switch": _switch,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
    "call_torchbind": _call_method,
    "with_effects": with_effects,
}


def in_python(node: Node) -> _Subgraph | None:
    """Find the plain function for a higher-order node, if it has one for these arguments."""
    name = node.target.removeprefix(HIGHER_ORDER)
    if name in FORMS:
        is_known = subgraph_call(node) is not None
    else:
        is_known = next(subgraphs_of(node), None) is None
    return IN_PYTHON.get(name) if is_known else None
