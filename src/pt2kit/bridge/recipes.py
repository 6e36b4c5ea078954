"""Our versions of the calls that torch's pickles make. Each checks what torch's would trust."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import torch

from pt2kit.bridge import compat
from pt2kit.bridge.devices import LAYOUT_CODES, stored_device
from pt2kit.schema.values import Global, Object, Value

if TYPE_CHECKING:
    from pt2kit.bridge.build import Builder

_NUMPY_FORMATS: Final = dict(
    zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), "?bhiqBHIQefd", strict=True)  # noqa: SIM905
)


def set_state(target: Any, state: Any) -> None:
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        _set_attributes(target, state, object)


def set_tensor_state(tensor: torch.Tensor, state: Any) -> torch.Tensor:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
    else:
        _set_attributes(tensor, state, torch.Tensor)
    return tensor


def _set_attributes(target: Any, state: Any, base: type) -> None:
    """An attribute never hides one of `base`, whose methods torch goes on to call."""
    for group in state if isinstance(state, tuple) else (state,):  # The dict, then the slots.
        for name, value in (group or {}).items():
            if not hasattr(base, name) and not (name.startswith("__") and name.endswith("__")):
                object.__setattr__(target, name, value)


def _parameter(builder: Builder, data: Value, requires_grad: bool, *_: Value) -> torch.Tensor:
    return torch.nn.Parameter(builder.value(data), requires_grad)


def _layout(_: Builder, name: str) -> torch.layout:
    return {str(layout): layout for layout in LAYOUT_CODES}[name]


def _sparse(builder: Builder, layout: Value, parts: Value) -> torch.Tensor:
    layout, parts = builder.value((layout, parts))
    # Kernels trust the indices, so they are checked wherever there are any.
    checked = not parts[0].is_meta
    if layout == torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=checked, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=checked)


def _nested(builder: Builder, *parts: Value) -> torch.Tensor:
    values, sizes, strides, offsets = builder.with_data(parts)
    ends = offsets + ((sizes - 1).clamp(min=0) * strides).sum(-1) + (sizes.prod(-1) > 0)
    if any((part < 0).any() for part in (sizes, strides, offsets)) or (ends > values.numel()).any():
        raise ValueError("a nested tensor reaches outside its data")
    return compat.nested_from_parts(values, sizes, strides, offsets)


def _wrapper(builder: Builder, cls: Global, *fields: Value) -> torch.Tensor:
    dtype, sizes, strides, offset, layout, device, requires_grad = builder.value(fields)
    return compat.empty_wrapper(
        builder.tensor_class(cls),
        sizes,
        strides=strides,
        storage_offset=offset,
        dtype=dtype,
        layout=layout,
        device=builder.placement(stored_device(torch.device(device))),
        requires_grad=requires_grad,
    )


def _from_cpu(builder: Builder, *fields: Value) -> torch.Tensor:
    data, dtype, device, requires_grad = builder.value(fields)
    moved = data.to(builder.placement(stored_device(torch.device(device))), dtype)
    return moved.requires_grad_(requires_grad)


def _mkldnn(builder: Builder, dense: Value) -> torch.Tensor:
    tensor = builder.value(dense)
    return tensor if tensor.is_meta else torch.Tensor.to_mkldnn(tensor)


def _old_style_object(builder: Builder, cls: Global, base: Global, state: Value) -> Any:
    args = () if state is None else state if base.name == "tuple" else (state,)
    return builder.value(Object(cls, args, uses_new=True))


def _numpy_scalar(builder: Builder, dtype: Value, data: bytes) -> Any:
    (number,) = struct.unpack("<" + _NUMPY_FORMATS[builder.value(dtype)], data)
    return number


def _tree_spec(builder: Builder, *fields: Value) -> Any:
    cls, context, children = builder.value(fields)
    return compat.leaf_spec() if cls is None else compat.pytree.TreeSpec(cls, context, children)


#: By the last part of each name in `checks.values.RECIPES`.
RECIPES: Final[dict[str, Callable[..., Any]]] = {
    "_rebuild_parameter": _parameter,
    "_rebuild_sparse_tensor": _sparse,
    "_rebuild_nested_tensor": _nested,
    "_rebuild_wrapper_subclass": _wrapper,
    "_rebuild_device_tensor_from_cpu_tensor": _from_cpu,
    "_get_layout": _layout,
    "Tensor.to_mkldnn": _mkldnn,
    "_reconstructor": _old_style_object,
    "tree_spec": _tree_spec,
    "dtype": lambda _, code, *rest: code,
    "scalar": _numpy_scalar,
}
