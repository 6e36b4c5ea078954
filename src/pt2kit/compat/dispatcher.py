"""Operators and their registries."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private, private_imports, shortcut_for

with private_imports():
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload


@needs_private
def aten_opset_version() -> int:
    return torch._C._get_max_operator_version()


@needs_private
def find_overload(namespace: str, name: str, overload: str) -> Any:
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    is_packet = isinstance(packet, torch._ops.OpOverloadPacket)
    found = getattr(packet, overload, None) if is_packet else None
    return found if isinstance(found, OpOverload) else None


@needs_private
def find_higher_order(name: str) -> Any:
    for home in ("", "._higher_order_ops.wrap", "._higher_order_ops.effects", "._dynamo"):
        import_module(f"torch{home}")  # Some exist only once their module has been imported.
        if (found := torch._ops._higher_order_ops.get(name)) is not None:
            return found
    return None


def register_lazy_operators(namespace: str) -> None:
    """Import the part of torch that defines a namespace, if torch has one for it."""
    home = {
        "export": "torch.export.custom_ops",
        "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
        "prims": "torch._inductor.inductor_prims",
    }.get(namespace)
    if home is not None:
        with contextlib.suppress(ImportError):
            import_module(home)


@needs_private
def is_in_dispatcher(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


@needs_private
def operator_schema_of(op: Any) -> Any:
    return op._schema


@shortcut_for(lambda op: op)
def fastest_call(op: Any) -> Callable[..., Any]:
    """Get the operator without its Python frame, where that only passes the call on."""
    return op._op if type(op) is OpOverload else op


def torch_extension_handlers() -> Mapping[type, Any]:
    """Get the handlers that torch's serializer has, if someone has imported it."""
    serializer = sys.modules.get("torch._export.serde.serialize")
    return getattr(serializer, "_serialization_registry", {})
