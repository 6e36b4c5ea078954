"""Operators whose fake implementations would fix a length, and their stand-ins for a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from pt2kit.compat.torchscript import schema_of

_NAMESPACE: Final = "pt2kit_script"


def _recurrent(x: Tensor, hidden: Any, *settings: Any) -> tuple[Tensor, ...]:
    *_, is_bidirectional, is_batch_first = settings
    states = hidden if isinstance(hidden, list) else [hidden]
    width = states[0].size(2) * (2 if is_bidirectional else 1)
    if is_batch_first:  # The result is a view of one that has time first.
        output = x.new_empty(x.size(1), x.size(0), width).transpose(0, 1)
    else:
        output = x.new_empty(*x.shape[:-1], width)
    return (output, *(state.new_empty(state.shape) for state in states))


def _recurrent_packed(data: Tensor, _: Tensor, hidden: Any, *settings: Any) -> tuple[Tensor, ...]:
    return _recurrent(data, hidden, *settings, False)


def _packed(x: Tensor, lengths: Tensor, is_batch_first: bool) -> tuple[Tensor, Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    return x.new_empty(new_size(min=1), *x.shape[2:]), lengths.new_empty(new_size(min=1))


def _padded(
    data: Tensor, batch_sizes: Tensor, is_batch_first: bool, _: Any, total: Any
) -> tuple[Tensor, Tensor]:
    batch = torch.library.get_ctx().new_dynamic_size(min=1)
    padded = data.new_empty(total, batch, *data.shape[1:])
    return padded.transpose(0, 1) if is_batch_first else padded, batch_sizes.new_empty(batch)


_FAKES: Final[dict[tuple[str, str], Callable[..., Any]]] = {
    **{(name, "input"): _recurrent for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    **{(name, "data"): _recurrent_packed for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    ("_pack_padded_sequence", "default"): _packed,
    ("_pad_packed_sequence", "default"): _padded,
}


@functools.cache
def stand_ins() -> dict[Any, Any]:
    """The stand-in of each such operator. They are registered on first use."""
    found = {}
    for (name, overload), fake in _FAKES.items():
        real = getattr(getattr(torch.ops.aten, name), overload)
        signature = "(" + str(schema_of(real)).partition("(")[2]
        own = f"{name.lstrip('_')}_{overload}"
        torch.library.define(f"{_NAMESPACE}::{own}", signature.replace("int total", "SymInt total"))
        torch.library.register_fake(f"{_NAMESPACE}::{own}", fake)
        found[real] = getattr(getattr(torch.ops, _NAMESPACE), own).default
    return found


def real_operator(target: Any) -> Any:
    """The operator that `target` stands in for, or else `target`."""
    return next((real for real, own in stand_ins().items() if own is target), target)
