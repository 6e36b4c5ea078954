"""Whether torch is tracing a call, and how to behave then. It imports no tracer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from pt2kit.compat.capabilities import needs_private, shortcut_for
from pt2kit.compat.eager import ordinary_tensors

F = TypeVar("F", bound=Callable[..., Any])


def is_traced() -> bool:
    """Whether this thread is in ``compile``, ``export``, ``jit.trace``, ``vmap`` or the like."""
    return torch.compiler.is_dynamo_compiling() or _is_traced_in_eager_mode()


def _is_traced_publicly() -> bool:
    """Ask the public API, which misses transforms. Most graphs run under those all the same."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


@shortcut_for(_is_traced_publicly)
def _is_traced_in_eager_mode() -> bool:
    modes = torch._C._TorchDispatchModeKey
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(modes.FAKE) is not None
        or torch._C._get_dispatch_mode(modes.PROXY) is not None
    )


def run_at_trace_time(function: F) -> F:
    """Have dynamo call a function rather than trace it. torch's decorator imports dynamo."""
    marked: Any = function
    marked._dynamo_marked_constant = True
    return function


@shortcut_for(lambda function: None)  # dynamo then breaks the graph at whatever it cannot trace.
def leave_uncompiled(function: Callable[..., Any]) -> None:
    """Have dynamo run a function as Python and compile what it calls, unless it is tracing."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Suspend ``jit.trace``, which makes tensors of sizes and warns of each comparison."""
    state = _swap_tracing_state(None)
    try:
        yield
    finally:
        _swap_tracing_state(state)


@needs_private
def _swap_tracing_state(new: Any) -> Any:
    old = torch._C._get_tracing_state()
    torch._C._set_tracing_state(new)
    return old


@needs_private
def _has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextlib.contextmanager
def keeping_constants(values: Iterable[Any]) -> Iterator[None]:
    """Restore real tensors of one element, which tracing with fakes really updates."""
    is_fake = _has_fake_mode()
    with ordinary_tensors():
        real = (value for value in values if is_fake and type(value) is torch.Tensor)
        saved = [(tensor.data, tensor.data.clone()) for tensor in real if tensor.numel() == 1]
    try:
        yield
    finally:
        with ordinary_tensors():
            for tensor, value in saved:
                tensor.copy_(value)
