"""The fused steps in torch's operators, which run them where there is no C++ compiler."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional

from pt2kit.passes.rewriter import FUSED
from pt2kit.passes.stored_weights import LEAST_MAGNITUDE, LEVELS
from pt2kit.passes.windows import Sliding
from pt2kit.schema.values import contiguous_strides

_ACTIVATIONS: Final[dict[str, Callable[[Tensor, float, float], Tensor]]] = {
    "none": lambda x, *_: x,
    "clamp": torch.clamp_,
    "leaky": lambda x, slope, _: functional.leaky_relu_(x, slope),
    "silu": lambda x, *_: functional.silu(x, inplace=True),
    "hardswish": lambda x, *_: functional.hardswish(x, inplace=True),
    "gelu": lambda x, *_: functional.gelu(x),
    "gelu_tanh": lambda x, *_: functional.gelu(x, approximate="tanh"),
}
_MOST_TABLE_BYTES: Final = 4 << 20
_MOST_TABLES: Final = 64


def fused_steps() -> dict[str, Callable[..., Any]]:
    """Return the functions for one program, by their targets."""
    steps: dict[str, Callable[..., Any]] = {"kept": _Tables()}
    for step in (linear, convolution, max_pool, group_norm, contiguous, attention, norm, rotary):
        steps[step.__name__] = step
    return {FUSED + name: step for name, step in steps.items()}


def _floats(codes: Tensor, scales: Tensor | None, zero_points: Tensor | None) -> Tensor:
    if zero_points is not None:
        codes = codes - zero_points
    if codes.dtype == torch.uint8:
        codes = torch.cat([codes & 15, codes >> 4], -1).float() - 8
    return codes.float() if scales is None else codes * scales


def linear(
    x: Tensor, codes: Tensor, scales: Any, zeros: Any, rounds: bool, head_size: int, *epilogue: Any
) -> Tensor:
    weight = _floats(codes, scales, zeros).flatten(1)
    scale, shift, *rest = epilogue
    if rounds:
        step = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE) * (1 / LEVELS)
        x = (x / step).round_().mul_(step)
    if scale is None:
        y = _finish(functional.linear(x, weight, shift), (-1,), None, None, *rest)
    else:
        y = _finish(functional.linear(x, weight), (-1,), scale, shift, *rest)
    return y.unflatten(-1, (-1, head_size)).transpose(1, 2) if head_size else y


def convolution(
    x: Tensor, codes: Tensor, scales: Any, zeros: Any, windows: Any, groups: int, *epilogue: Any
) -> Tensor:
    axes = [Sliding(*window) for window in windows]
    weight = _floats(codes, scales, zeros).reshape(len(codes), -1, *(axis.taps for axis in axes))
    if any(axis.before != axis.after for axis in axes):
        x = functional.pad(x, [pad for axis in axes[::-1] for pad in (axis.before, axis.after)])
        axes = [axis._replace(before=0) for axis in axes]
    _, stride, padding, _, dilation = zip(*axes, strict=True)
    if len(axes) == 1:
        y = functional.conv1d(x, weight, None, stride, padding, dilation, groups)
        return _finish(y, (-1, 1), *epilogue)
    x = x.contiguous(memory_format=torch.channels_last)
    y = functional.conv2d(x, weight, None, stride, padding, dilation, groups)
    return _finish(y, (-1, 1, 1), *epilogue)


def _finish(
    y: Tensor,
    channels: tuple[int, ...],
    scale: Tensor | None,
    shift: Tensor | None,
    addend: Tensor | None,
    factor: Tensor | None,
    activation: str,
    first: float,
    second: float,
) -> Tensor:
    if scale is not None:
        y.mul_(scale.view(channels))
    if shift is not None:
        y.add_(shift.view(channels))
    if addend is not None:
        y.add_(addend)
    y = _ACTIVATIONS[activation](y, first, second)
    return y if factor is None else y.mul_(factor)


def max_pool(x: Tensor, windows: Any) -> Tensor:
    taps, stride, padding, _, dilation = zip(*windows, strict=True)
    return functional.max_pool2d(x, taps, stride, padding, dilation)


def group_norm(x: Tensor, groups: int, epsilon: float, *epilogue: Any) -> Tensor:
    y = torch.group_norm(x.contiguous(), groups, eps=epsilon)
    return _finish(y, (-1, *[1] * (x.dim() - 2)), *epilogue)


def contiguous(x: Tensor) -> Tensor:
    return x.contiguous().as_strided(x.shape, contiguous_strides(x.shape))


def attention(*args: Any) -> Tensor:
    *operands, joins_heads = args
    y = _attend(*operands)
    return y.transpose(1, 2).flatten(2) if joins_heads else y


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scale: float,
    is_causal: bool,
    fill: float | None,
    zeroes_masked_rows: bool,
) -> Tensor:
    repeats = query.shape[-3] // max(1, key.shape[-3])
    if zeroes_masked_rows and fill is None:
        mask = None if mask is None else mask[(None,) * (query.dim() - mask.dim())]
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": repeats > 1}
        return functional.scaled_dot_product_attention(query, key, value, mask, **options)
    if repeats > 1:
        key = key.repeat_interleave(repeats, -3)
        value = value.repeat_interleave(repeats, -3)
    scores = (query * scale) @ key.mT
    if mask is not None:
        scores = scores + mask if fill is None else scores.where(mask, fill)
    weights = scores.softmax(-1)
    if zeroes_masked_rows:
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return weights @ value


def norm(x: Tensor, width: int, weight: Any, bias: Any, epsilon: float, centers: bool) -> Tensor:
    rows = x.reshape(-1, width)
    weight = None if weight is None else weight.flatten()
    bias = None if bias is None else bias.flatten()
    if centers:
        return functional.layer_norm(rows, (width,), weight, bias, epsilon).view(x.shape)
    y = functional.rms_norm(rows, (width,), weight, epsilon)
    return (y if bias is None else y.add_(bias)).view(x.shape)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos).addcmul_(torch.cat((-second, first), -1), sin)


class _Tables:
    """The results of a body for the latest sizes, which hold while its weights keep their bytes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._weights: list[Tensor] = []
        self._entries = OrderedDict[tuple[int, ...], Any]()

    def __call__(self, body: Callable[..., Any], *inputs: Any) -> Any:
        sizes = tuple(one for one in inputs if not isinstance(one, Tensor))
        weights = [one for one in inputs if isinstance(one, Tensor)]
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if len(weights) != len(self._weights) or not all(map(_is_same, weights, self._weights)):
                self._weights = [weight.clone() for weight in weights]
                self._entries.clear()
            if sizes in self._entries:
                self._entries.move_to_end(sizes)
                return self._entries[sizes]
            copies = iter(self._weights)  # A result may be a view of a weight.
            results = body(*(next(copies) if isinstance(one, Tensor) else one for one in inputs))
            self._entries[sizes] = results
            while len(self._entries) > _MOST_TABLES or self._bytes() > _MOST_TABLE_BYTES:
                self._entries.popitem(last=False)
            return results

    def _bytes(self) -> int:
        return sum(
            one.untyped_storage().nbytes() for entry in self._entries.values() for one in entry
        )


def _is_same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(
        a.reshape(-1).contiguous().view(torch.uint8), b.reshape(-1).view(torch.uint8)
    )
