"""Any result as dense tensors and plain data, which can be stored and compared without trust."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pt2kit.compat.eager import is_fake, is_transformed
from pt2kit.errors import UnsupportedError
from pt2kit.objects.views import is_ordinary

_DATA = (bool, int, float, complex, str, bytes, type(None))


def is_measurable(value: Any) -> bool:
    """Whether it is a tensor whose elements torch can subtract."""
    is_plain = is_ordinary(value) and not is_transformed(value)
    return is_plain and not value.is_meta and not _is_packed(value.dtype)


def plain_values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of `value`, each with a name. They may be views of it."""
    if not isinstance(value, torch.Tensor):
        is_object = isinstance(value, torch.ScriptObject) or "0x" in repr(value)
        yield (
            name,
            value if type(value) in _DATA else type(value).__name__ if is_object else repr(value),
        )
    elif hasattr(type(value), "__tensor_flatten__"):
        for attribute in value.__tensor_flatten__()[0]:
            yield from plain_values(f"{name}.{attribute}", getattr(value, attribute))
    elif value.is_meta or is_fake(value):
        raise UnsupportedError(
            f"{name} has no data, so it cannot be recorded or compared.",
            "Give the model real weights and a real device.",
        )
    elif value.is_nested:
        for position, part in enumerate(value.unbind()):
            yield from plain_values(f"{name}[{position}]", part)
    elif value.is_quantized:
        yield name, value.dequantize()
    elif _is_packed(value.dtype):
        yield name, value.view(torch.uint8 if value.element_size() == 1 else torch.int16)
    else:
        yield name, value.detach().to_dense().as_subclass(torch.Tensor)


def snapshot(value: Any) -> Any:
    """A plain value on the CPU, apart from the state and inputs that later calls may change."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)


def _is_packed(dtype: torch.dtype) -> bool:
    return str(dtype).startswith(("torch.bits", "torch.float4"))
