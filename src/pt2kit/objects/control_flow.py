"""Higher-order operators as plain Python over subgraphs that are plain functions.

torch's own versions trace their subgraphs to differentiate them, which needs FX and dynamo.
Run eagerly, these are differentiated like any other code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from pt2kit.schema.arguments import HIGHER_ORDER

_Subgraph = Callable[..., Any]


def _cond(test: Any, if_true: _Subgraph, if_false: _Subgraph, operands: Sequence[Any]) -> Any:
    return if_true(*operands) if test else if_false(*operands)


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
    rows, count = [], len(carried)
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


def _invoke_subgraph(body: _Subgraph, identifier: Any, *operands: Any) -> Any:
    is_packed = len(operands) == 1 and isinstance(operands[0], (list, tuple))
    return body(*(operands[0] if is_packed else operands))


def _with_hints(body: _Subgraph, args: Sequence[Any], kwargs: dict[str, Any], hints: Any) -> Any:
    return body(*args, *kwargs.values())


def _call_method(target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, torch.ScriptObject):
        return torch.ops.higher_order.call_torchbind(target, method, *args, **kwargs)
    return getattr(target, method)(*args, **kwargs)


def with_effects(token: Any, op: _Subgraph, /, *args: Any, **kwargs: Any) -> Any:
    """Running nodes in order is all that a token asks for."""
    is_method = getattr(op, "__name__", "") == "call_torchbind"
    result = (_call_method if is_method else op)(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


#: Each with the number of its inputs, where a newer torch might add some.
_BY_NAME: Final[dict[str, tuple[_Subgraph, int | None]]] = {
    "cond": (_cond, 4),
    "while_loop": (_while_loop, 4),
    "map_impl": (_map, 3),
    "scan": (_scan, 4),
    "hints_wrapper": (_with_hints, 4),
    "wrap_with_set_grad_enabled": (_with_grad_mode, None),
    "wrap_with_autocast": (_with_autocast, None),
    "invoke_subgraph": (_invoke_subgraph, None),
    "call_torchbind": (_call_method, None),
    "with_effects": (with_effects, None),
}
IMPLEMENTATIONS: Final = {HIGHER_ORDER + name: entry for name, entry in _BY_NAME.items()}
