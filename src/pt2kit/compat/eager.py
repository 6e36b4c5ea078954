"""Real tensors, torchbind and opaque objects, and the insides of a module."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private, shortcut_for, torch_changed

M = TypeVar("M", bound=torch.nn.Module)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Make and inspect real tensors, whatever modes the caller is in."""
    with _without_dispatch_modes(), _without_function_modes(), torch.inference_mode(False):
        yield


@needs_private
def _without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    if not _has_dispatch_modes():
        return contextlib.nullcontext()
    return import_module("torch.utils._python_dispatch")._disable_current_modes()


@shortcut_for(lambda: True)
def _has_dispatch_modes() -> bool:
    count = torch._C._len_torch_dispatch_stack()
    return bool(count or torch._ops._len_torch_dispatch_stack_pre_dispatch())


@needs_private
def _without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction() if _has_function_modes() else contextlib.nullcontext()


@shortcut_for(lambda: True)
def _has_function_modes() -> bool:
    return torch._C._is_torch_function_mode_enabled()


@shortcut_for(lambda tensor: tensor.untyped_storage().data_ptr())
def storage_address(tensor: torch.Tensor) -> int:
    """Get the address of its storage. Unlike ``data_ptr``, it leaves a lazy clone shared."""
    return torch._C._data_address(tensor)


def is_fake(value: object) -> bool:
    """Tell a fake tensor without importing its class, which takes long."""
    return isinstance(value, torch.Tensor) and hasattr(value, "fake_mode")


@needs_private
def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is one of the wrappers that exist inside ``vmap`` or ``jvp``."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@needs_private
def is_autograd_view(tensor: torch.Tensor) -> bool:
    """Whether a write to it adds to the history of another tensor."""
    return tensor._is_view()


@needs_private
def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


@needs_private
def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(tensor)


@needs_private
def set_view_flags(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


@needs_private
def as_subclass(cls: type, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


@needs_private
def empty_wrapper(cls: type, sizes: Sequence[int], **options: Any) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(cls, sizes, **options)


@needs_private
def empty_quantized(
    dtype: torch.dtype, sizes: Sequence[int], quantizer: Sequence[Any], device: torch.device
) -> torch.Tensor:
    if quantizer[0] == torch.per_tensor_affine:
        _, scale, zero_point = quantizer
        return torch._empty_affine_quantized(
            [0], scale=scale, zero_point=zero_point, dtype=dtype, device=device
        )
    _, scales, zero_points, axis = quantizer
    if not len(scales) == len(zero_points) == sizes[axis]:
        raise ValueError("there is not one scale for each channel")
    return torch._empty_per_channel_affine_quantized(
        [0] * len(sizes),
        scales=scales.to(device),
        zero_points=zero_points.to(device),
        axis=axis,
        dtype=dtype,
        device=device,
    )


@needs_private
def sparse_coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


@needs_private
def nested_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (
        tensor.values(),
        tensor._nested_tensor_size(),
        tensor._nested_tensor_strides(),
        tensor._nested_tensor_storage_offsets(),
    )


@needs_private
def nested_from_parts(*parts: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(*parts)


@needs_private
def script_class_name(obj: torch.ScriptObject) -> str:
    return obj._type().qualified_name()


def real_object(obj: Any) -> Any:
    """The object behind the fake that tracing leaves in its place."""
    return obj.real_obj if type(obj).__name__ == "FakeScriptObject" else obj


@needs_private
def has_script_class(name: str) -> bool:
    try:
        torch._C._get_custom_class_python_wrapper(*name.split(".")[-2:])
    except RuntimeError:
        return False
    return True


def is_opaque_type(cls: type) -> bool:
    registry = sys.modules.get("torch._library.opaque_object")
    return bool(getattr(registry, "is_opaque_type", lambda _: False)(cls))


def opaque_types() -> list[type]:
    return list(getattr(sys.modules.get("torch._library.opaque_object"), "_OPAQUE_TYPES", ()))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory may not be what it appears to hold."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def submodules_of(module: torch.nn.Module) -> dict[str, Any]:
    try:  # Each call of a module comes here for each of its layers, so it has no decorator.
        return module._modules
    except AttributeError as error:
        raise torch_changed(error) from error


def weight_table(kind: str) -> str:
    """The name of the dict in which a module holds a weight of this kind."""
    tables = {"parameter": "_parameters", "buffer": "_buffers", "module": "_modules"}
    return tables.get(kind, "__dict__")


@needs_private
def attach(
    module: torch.nn.Module, name: str, value: Any, kind: str, persistent: bool = True
) -> None:
    """Put a weight on a module unchecked."""
    if not persistent:
        module._non_persistent_buffers_set.add(name)
    getattr(module, weight_table(kind))[name] = value


def shallow_copy(module: M) -> M:
    """Copy a module into tables and hooks of its own, which hold what the original's do."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict | set) else value
    vars(twin).pop("_compiled_call_impl", None)  # It would call the original.
    return twin


@needs_private
def apply_to_weights(module: torch.nn.Module, function: Any) -> None:
    torch.nn.Module._apply(module, function)


write_count = operator.attrgetter("_version")


@needs_private
def overrides_functions(value: Any) -> bool:
    """Whether it is a tensor whose class sees each call from Python before the dispatcher does."""
    if not isinstance(value, torch.Tensor) or type(value) is torch.Tensor:
        return False
    return type(value).__torch_function__ is not torch._C._disabled_torch_function_impl


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a strided tensor of no special class, without a tangent or a lazy sign."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    if value.is_nested or value.is_conj() or value.is_neg():
        return False
    return torch.autograd.forward_ad.unpack_dual(value).tangent is None


@needs_private
def is_under_a_mode() -> bool:
    """Whether autocast or a dispatch mode is on in this thread."""
    return torch._C._is_any_autocast_enabled() or _has_dispatch_modes()


def _no_entry_points() -> tuple[int, str] | None:
    return None


@shortcut_for(_no_entry_points)
def tensor_entry_points() -> tuple[int, str] | None:
    """Find the C++ function that gives a tensor to Python, and the attribute with its address."""
    import ctypes

    wrap = ctypes.PyDLL(torch._C.__file__)["_Z16THPVariable_WrapRKN2at10TensorBaseE"]
    return ctypes.cast(wrap, ctypes.c_void_p).value or 0, torch.Tensor._cdata.__name__
