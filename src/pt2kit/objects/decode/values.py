"""Inert values to live objects, calling nothing but our own recipes and permitted classes."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.checks.allowed_values import DATA_TYPES, MARKERS, RECIPES, TORCH_CONSTANTS
from pt2kit.compat.eager import (
    as_subclass,
    empty_quantized,
    empty_wrapper,
    has_script_class,
    nested_from_parts,
    set_view_flags,
)
from pt2kit.compat.pytrees import leaf_spec, pytree
from pt2kit.container import Member
from pt2kit.errors import (
    CorruptArchiveError,
    NotRegisteredError,
    Pt2Error,
    Remedy,
    UnsupportedError,
    quote,
    warn,
)
from pt2kit.limits import Limits, Trust
from pt2kit.objects.classes import global_of, resolve
from pt2kit.objects.devices import CPU, LAYOUT_CODES, META, Placement, stored_device, torch_dtype
from pt2kit.objects.memory import Memory
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import Device, Tagged, TensorMeta
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import (
    Fake,
    Global,
    Object,
    ScriptObject,
    Tensor,
    Value,
    Wrapper,
    lacks_data,
)
from pt2kit.syntax.pickle_calls import FROM_TYPE

_UNFLATTEN = ".__tensor_unflatten__"


class ValueDecoder:
    """One for each program, so that a record met twice becomes one object."""

    def __init__(
        self,
        memory: Memory,
        placement: Placement,
        trust: Trust,
        limits: Limits,
        make_fake: Callable[[TensorMeta], torch.Tensor],
    ) -> None:
        self.memory, self.placement, self.make_fake = memory, placement, make_fake
        self.trust, self.limits = trust, limits
        self.where = ""
        self._made: dict[Value, Any] = {}

    def __call__(self, value: Value, where: str) -> Any:
        self.where = where
        try:
            return self.value(value)
        except (Pt2Error, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The application's classes may raise anything.
            raise CorruptArchiveError(
                f"{where}: cannot be rebuilt ({type(error).__name__}: {quote(str(error), 300)}).",
                "Check the versions of the packages that it uses, or save the program again.",
            ) from error

    def tagged(self, tagged: Tagged, where: str) -> Any:
        return self(from_tagged(tagged, self.limits, where), where)

    def forget_tensors(self) -> None:
        self._made.clear()
        self.memory = Memory()

    def value(self, value: Value) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return kind(map(self.value, value))
        if kind is dict:
            return {self.value(key): self.value(item) for key, item in value.items()}
        if kind not in _MAKERS:
            return value
        if value not in self._made:
            self._made[value] = _MAKERS[kind](self, value)
        return self._made[value]

    def with_data(self, value: Value) -> Any:
        """Objects need their state even when the weights are left on ``meta``."""
        decoder = copy.copy(self)
        decoder.placement = _NeverMeta(self.placement)
        return decoder.value(value)

    def name(self, name: Global) -> Any:
        return resolve(name, self.trust, self.where)

    def tensor(self, record: Tensor) -> torch.Tensor:
        tensor = self.view(record)
        if record.cls is not None:
            tensor = as_subclass(self.tensor_class(record.cls), tensor, record.requires_grad)
            if record.is_parameter and not isinstance(tensor, torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, record.requires_grad)
            _set_tensor_state(tensor, self.value(record.attributes or {}))
            return tensor
        if record.is_parameter:
            tensor = as_subclass(torch.nn.Parameter, tensor, record.requires_grad)
        elif record.requires_grad:
            tensor.requires_grad_()
        if record.attributes:
            self.add_attributes(tensor, record.attributes)
        return tensor

    def view(self, record: Tensor) -> torch.Tensor:
        dtype, device = torch_dtype(record.dtype), self.placement(record.device)
        is_quantized = record.quantizer and record.storage is not None
        if is_quantized and device == META:
            device = CPU  # torch has no quantized tensors on meta.
        if device == META:
            storage = torch.UntypedStorage(record.extent, device=META)
        elif lacks_data(record) or record.storage is None:
            raise CorruptArchiveError(
                f"{self.where}: its payload is empty. The model was probably exported with fake "
                "weights.",
                'Pass map_location="meta" to load it without data.',
            )
        else:
            storage = self.memory.storage(record.storage, device)
            if isinstance(data := record.storage.data, Member) and data.parent is not None:
                data.parent.check()
        if is_quantized:
            tensor = self.quantized(record, storage.device)
        else:
            tensor = torch.empty(0, dtype=dtype, device=storage.device)
        tensor.set_(storage, record.offset, record.sizes, record.strides)
        if record.conj or record.neg:
            set_view_flags(tensor, record.conj, record.neg)
        return tensor

    def quantized(self, record: Tensor, device: torch.device) -> torch.Tensor:
        dtype, quantizer = torch_dtype(record.dtype), self.with_data(record.quantizer)
        try:
            return empty_quantized(dtype, record.sizes, quantizer, device)
        except NotImplementedError as error:
            raise UnsupportedError(
                f"{self.where}: is a {dtype} tensor, which torch cannot put on {device}.",
                Remedy("Pass {map_location}.", map_location="cpu"),
            ) from error

    def add_attributes(self, tensor: torch.Tensor, attributes: Value) -> None:
        """What Python code hung on a plain tensor. The program never reads it."""
        try:
            _set_tensor_state(tensor, self.value(attributes))
        except NotRegisteredError as error:
            warn(f"The Python attributes of a tensor are left out. {error.problem}", error.remedy)

    def tensor_class(self, name: Global) -> Any:
        cls = self.name(name)
        if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
            raise TypeError(f"{name} is not a tensor class")
        return cls

    def fake(self, record: Fake) -> torch.Tensor:
        tensor = self.make_fake(record.meta)
        return torch.nn.Parameter(tensor, tensor.requires_grad) if record.is_parameter else tensor

    def wrapper(self, record: Wrapper) -> torch.Tensor:
        meta = record.meta
        if all(number.as_expr is None for number in (*meta.sizes, *meta.strides)):
            sizes = torch.Size([size.as_int for size in meta.sizes])
            strides = tuple(step.as_int for step in meta.strides)
        else:
            outer = self.make_fake(meta)
            sizes, strides = outer.shape, outer.stride()
        parts, context = self.value(record.parts), self.with_data(record.context)
        tensor = self.tensor_class(record.cls).__tensor_unflatten__(parts, context, sizes, strides)
        if record.is_parameter:
            return torch.nn.Parameter(tensor, meta.requires_grad)
        return tensor.requires_grad_(meta.requires_grad) if tensor.is_leaf else tensor

    def script_object(self, record: ScriptObject) -> torch.ScriptObject:
        if not has_script_class(record.class_name):
            raise NotRegisteredError(
                f"{self.where}: the torchbind class {quote(record.class_name)} is not registered.",
                "Load its library with torch.ops.load_library first.",
            )
        made = torch.ScriptObject.__new__(torch.ScriptObject)
        made.__setstate__((self.with_data(record.state), record.class_name))
        return made

    def object(self, record: Object) -> Any:
        factory = record.factory
        if factory == FROM_TYPE:
            inner, cls, args, state = record.args
            tensor = self.object(Object(inner, args))
            if type(tensor) is not self.tensor_class(cls):
                tensor = tensor.as_subclass(self.tensor_class(cls))
            return _set_tensor_state(tensor, self.value(state))
        if factory in RECIPES:
            return _REBUILDERS[factory.name](self, *record.args)
        if factory.name.endswith(_UNFLATTEN):
            cls = self.tensor_class(Global(factory.module, factory.name.removesuffix(_UNFLATTEN)))
            return cls.__tensor_unflatten__(*self.value(record.args))
        cls, args = self.name(factory), self.with_data(record.args)
        is_tensor_class = isinstance(cls, type) and issubclass(cls, torch.Tensor)
        takes_tensor = factory in DATA_TYPES and any(isinstance(a, torch.Tensor) for a in args)
        if factory in MARKERS or factory in TORCH_CONSTANTS or takes_tensor or is_tensor_class:
            self.trust.require(str(factory), "cannot be called like this", self.where)
        if isinstance(cls, enum.EnumMeta):
            return _enum_member(cls, args, record)
        made = cls.__new__(cls, *args) if record.uses_new else cls(*args)
        for item in self.value(record.items):
            made.append(item)
        for key, item in self.value(record.entries):
            made[key] = item
        if record.state is not None:
            _set_state(made, self.with_data(record.state))
        return made


def decoder_without_data(placement: Placement, trust: Trust, limits: Limits) -> ValueDecoder:
    """For a program's arguments and containers, which hold no tensor. It keeps no weight alive."""
    return ValueDecoder(Memory(), placement, trust, limits, _no_tensor)


def _no_tensor(meta: TensorMeta) -> torch.Tensor:
    raise ValueError("a tensor cannot stand here")


def _enum_member(cls: enum.EnumMeta, args: tuple[Any, ...], record: Object) -> Any:
    """Members belong to the whole process, and a call with more arguments would make a class."""
    if len(args) != 1 or record.uses_new or record.items or record.entries or record.state:
        raise TypeError("an enum's member can only be looked up by its value")
    return cls(args[0])


_MAKERS: dict[type, Callable[[ValueDecoder, Any], Any]] = {
    Tensor: ValueDecoder.tensor,
    Global: ValueDecoder.name,
    Object: ValueDecoder.object,
    Fake: ValueDecoder.fake,
    Wrapper: ValueDecoder.wrapper,
    ScriptObject: ValueDecoder.script_object,
}


class _NeverMeta(Placement):
    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def __call__(self, saved: Device) -> torch.device:
        device = self.placement(saved)
        return CPU if device == META and saved.type != "meta" else device


def _set_state(target: Any, state: Any) -> None:
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    else:
        _set_attributes(target, state, object)


def _set_tensor_state(tensor: torch.Tensor, state: Any) -> torch.Tensor:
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


def _parameter(decoder: ValueDecoder, data: Value, requires_grad: bool, *_: Value) -> torch.Tensor:
    return torch.nn.Parameter(decoder.value(data), requires_grad)


def _layout(_: ValueDecoder, name: str) -> torch.layout:
    return {str(layout): layout for layout in LAYOUT_CODES}[name]


def _sparse(decoder: ValueDecoder, layout: Value, parts: Value) -> torch.Tensor:
    layout, parts = decoder.value((layout, parts))
    # Kernels trust the indices, so they are checked wherever there are any.
    checked = not parts[0].is_meta
    if layout == torch.sparse_coo:
        coalesced = parts[3] if len(parts) > 3 else None
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=checked, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=checked)


def _nested(decoder: ValueDecoder, *parts: Value) -> torch.Tensor:
    values, sizes, strides, offsets = decoder.with_data(parts)
    ends = offsets + ((sizes - 1).clamp(min=0) * strides).sum(-1) + (sizes.prod(-1) > 0)
    if any((part < 0).any() for part in (sizes, strides, offsets)) or (ends > values.numel()).any():
        raise ValueError("a nested tensor reaches outside its data")
    return nested_from_parts(values, sizes, strides, offsets)


def _wrapper(decoder: ValueDecoder, cls: Global, *fields: Value) -> torch.Tensor:
    dtype, sizes, strides, offset, layout, device, requires_grad = decoder.value(fields)
    return empty_wrapper(
        decoder.tensor_class(cls),
        sizes,
        strides=strides,
        storage_offset=offset,
        dtype=dtype,
        layout=layout,
        device=decoder.placement(stored_device(torch.device(device))),
        requires_grad=requires_grad,
    )


def _from_cpu(decoder: ValueDecoder, *fields: Value) -> torch.Tensor:
    data, dtype, device, requires_grad = decoder.value(fields)
    moved = data.to(decoder.placement(stored_device(torch.device(device))), dtype)
    return moved.requires_grad_(requires_grad)


def _mkldnn(decoder: ValueDecoder, dense: Value) -> torch.Tensor:
    tensor = decoder.value(dense)
    return tensor if tensor.is_meta else torch.Tensor.to_mkldnn(tensor)


def _old_style_object(decoder: ValueDecoder, cls: Global, base: Global, state: Value) -> Any:
    args = () if state is None else state if base.name == "tuple" else (state,)
    return decoder.value(Object(cls, args, uses_new=True))


def _numpy_scalar(decoder: ValueDecoder, dtype: Value, data: bytes) -> Any:
    import numpy

    if (code := decoder.value(dtype)) not in [known.numpy for known in DTYPE_BY_NAME.values()]:
        raise ValueError(f"{quote(code)} is not the dtype of a number")
    return numpy.frombuffer(data, f"<{code}").item()


def _tree_spec(decoder: ValueDecoder, *fields: Value) -> Any:
    cls, context, children = decoder.value(fields)
    if cls is not None and cls not in pytree.SUPPORTED_NODES:  # The first call would fail on it.
        raise NotRegisteredError(
            f"{decoder.where}: {global_of(cls)} is not registered with torch.utils._pytree.",
            "Register it first as it was for the export, such as with register_constant.",
        )
    return leaf_spec() if cls is None else pytree.TreeSpec(cls, context, children)


#: By the last part of each name in `checks.allowed_values.RECIPES`.
_REBUILDERS: Final[dict[str, Callable[..., Any]]] = {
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
