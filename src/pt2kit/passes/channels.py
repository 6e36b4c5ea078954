"""Makes it cheap for images to have their channels last, in a graph that has convolutions."""

from __future__ import annotations

from typing import Final

from pt2kit.passes.layouts import format_of, has_channels_last, memory_format
from pt2kit.passes.rewriter import FUSED, PERMUTES, RESHAPES, Rewriter
from pt2kit.schema.arguments import ATEN
from pt2kit.schema.program import traced_values
from pt2kit.schema.values import contiguous_strides

_UPSAMPLING: Final = tuple(f"upsample_{kind}2d" for kind in ("bilinear", "bicubic", "nearest"))


def upsample_with_channels_last(graph: Rewriter) -> None:
    """Copy tokens that are viewed as an image, before torch enlarges them.

    With a batch of 1, torch does not see that their channels come last, and moves them to the front
    of its larger result. A convolution would then move them back.
    """
    if not has_channels_last(graph):
        return
    for call in graph.calls(*_UPSAMPLING):
        name = "input" if "input" in call.args else "self"
        x = call.args[name]
        if graph.source(x, *RESHAPES, *PERMUTES) and format_of(graph.tensor(x)) == "channels_last":
            layout = memory_format("channels_last")
            copy = graph.emit(call, "clone.default", graph.tensor(x), self=x, memory_format=layout)
            args = {named.name: named.arg for named in call.node.inputs}
            graph.rewrite(call, call.node.target.removeprefix(ATEN), **args | {name: copy})


def restore_by_kernel(graph: Rewriter) -> None:
    """Move channels back to the front by our kernel. It comes last, as its step may be an alias.

    The step also restores the strides of sizes of 1, by which torch's convolutions choose a layout.
    """
    if not has_channels_last(graph):
        return
    for call in graph.calls("contiguous", even_pinned=True):
        meta = graph.tensor(call.result)
        sizes = traced_values(meta.sizes) or []
        is_row_major = contiguous_strides(sizes) == tuple(traced_values(meta.strides) or [])
        if len(sizes) > 2 and is_row_major and graph.suits_kernels(call.result):
            graph.rewrite(call, f"{FUSED}contiguous", x=call.args["self"])
