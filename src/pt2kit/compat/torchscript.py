"""TorchScript's graphs and attributes, and the parts of the tracer that converting them needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private


@needs_private
def native_module(module: Any) -> Any:
    """The object behind a loaded module, which has its attributes and methods."""
    return module._c


@needs_private
def members_of(native: Any, kind: str) -> dict[str, Any]:
    """A module's own ``children``, ``parameters``, ``buffers`` or ``attributes``."""
    return dict(torch._C._jit_debug_module_iterators(native)[f"named_{kind}"])


@needs_private
def methods_of(native: Any) -> dict[str, Any]:
    return {name: native._get_method(name) for name in native._method_names()}


@needs_private
def hooks_of(native: Any) -> tuple[list[Any], list[Any]]:
    """The hooks that run before a module's ``forward``, and those that run after it."""
    return native._get_forward_pre_hooks(), native._get_forward_hooks()


@needs_private
def schema_of(operator: Any) -> Any:
    return operator._schema


@needs_private
def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


@needs_private
def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


@needs_private
def higher_order(name: str) -> Any:
    """The operator itself. ``torch.cond`` and its like would pass their functions to dynamo."""
    import_module(f"torch._higher_order_ops.{name}")
    return getattr(torch.ops.higher_order, name)


@needs_private
def assume(condition: Any) -> None:
    torch._check(condition)


@needs_private
def fail_unless(condition: torch.Tensor, message: str) -> None:
    """Add a check to the graph. Unlike `assume`, it tells the tracer nothing."""
    torch.ops.aten._assert_async.msg(condition, message)


@needs_private
def is_check(node: torch.fx.Node) -> bool:
    """Whether export has added this node for an assumption. Its second argument is a message."""
    return node.target is torch.ops.aten._assert_scalar.default


def size_oblivious(is_on: bool) -> Any:
    return import_module("torch.fx.experimental._config").patch(backed_size_oblivious=is_on)


@needs_private
def tracing_mode() -> Any:
    """The fake mode of the export that is running."""
    return torch._guards.detect_fake_mode()


@contextmanager
def unrecorded(mode: Any) -> Iterator[None]:
    """Compute on fake tensors and add nothing to the graph."""
    proxies = import_module("torch.fx.experimental.proxy_tensor")
    mode.epoch += 1  # A fake tensor remembers the symbol that ``item`` gave in one epoch.
    try:
        with proxies.disable_proxy_modes_tracing(), mode.shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        mode.epoch += 1


@needs_private
def fail_unless_same_dtype(tensor: torch.Tensor) -> None:
    """Add a check to the graph that the tensor has the dtype that it has now."""
    torch.ops.aten._assert_tensor_metadata.default(tensor, dtype=tensor.dtype)
