"""Gives convolutions and max pooling in one or two dimensions to kernels that put channels last.

The input must have a batch dimension, and the window must be constant. Padding with zeros before a
convolution becomes its own. Transposed convolutions and pooling with ``ceil_mode`` are left.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from pt2kit.passes.rewriter import FUSED, Call, Rewriter

CONVOLUTIONS: Final = ("conv1d", "conv2d", "convolution")


class Sliding(NamedTuple):
    """How a window slides along one axis."""

    taps: int
    stride: int
    before: int
    after: int
    dilation: int


def fuse_pooling(graph: Rewriter) -> None:
    for call in graph.calls("max_pool2d", "max_pool2d_with_indices"):
        args = call.args
        x = args["self"]
        if not graph.suits_kernels(x) or len(graph.sizes(x)) != 4 or args.get("ceil_mode"):
            continue
        taps = args["kernel_size"]
        if windows := _windows(2, taps, args.get("stride") or taps, args):
            graph.rewrite(call, f"{FUSED}max_pool", x=x, windows=list(map(list, windows)))


def convolution_arguments(graph: Rewriter, call: Call) -> dict[str, Any] | None:
    """Return what the fused step takes before its epilogue, if it can do this convolution."""
    args = call.args
    x = args["input"]
    sizes = graph.sizes(args["weight"])
    groups = args.get("groups", 1)
    if args.get("transposed") or len(sizes) not in (3, 4) or len(graph.sizes(x)) != len(sizes):
        return None
    outputs, inputs, *taps = sizes
    windows = _windows(len(taps), taps, args.get("stride", 1), args)
    if windows is None or not isinstance(groups, int) or not isinstance(outputs, int):
        return None
    is_depthwise = groups == outputs and inputs == 1
    if groups > 1 and not is_depthwise and outputs < 4 * groups:
        return None  # It would leave most of each vector idle.
    if (pad := graph.source(x, "pad", "constant_pad_nd")) and _pads_with_zeros(pad, len(taps)):
        x = pad.args["self"]
        amounts = pad.args["pad"]
        for axis in range(len(amounts) // 2):
            window = windows[-1 - axis]
            windows[-1 - axis] = window._replace(
                before=window.before + amounts[2 * axis], after=window.after + amounts[2 * axis + 1]
            )
    return {
        "x": x,
        "weight": args["weight"],
        "scales": None,
        "zero_points": None,
        "windows": list(map(list, windows)),
        "groups": groups,
    }


def _pads_with_zeros(pad: Call, axes: int) -> bool:
    amounts = pad.args["pad"]
    is_zero = pad.args.get("mode", "constant") == "constant" and pad.args.get("value", 0) == 0
    is_small = all(type(amount) is int and 0 <= amount < 1 << 16 for amount in amounts)
    return is_zero and is_small and len(amounts) <= 2 * axes


def _windows(axes: int, taps: Any, stride: Any, args: dict[str, Any]) -> list[Sliding] | None:
    padding = args.get("padding", 0)
    is_same = padding == "same"
    settings = []
    for given in (
        taps,
        stride,
        0 if padding in ("same", "valid") else padding,
        args.get("dilation", 1),
    ):
        numbers = given if isinstance(given, list) else [given]
        if not all(type(number) is int and 0 <= number < 1 << 16 for number in numbers):
            return None
        settings.append(numbers * axes if len(numbers) == 1 else numbers)
    if any(len(numbers) != axes for numbers in settings):
        return None
    windows = []
    for count, step, pad, dilation in zip(*settings, strict=True):
        total = dilation * (count - 1) if is_same else 2 * pad
        windows.append(Sliding(count, step, total // 2, total - total // 2, dilation))
    return windows
