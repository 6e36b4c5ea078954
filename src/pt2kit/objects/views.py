"""Live tensors as views of their storages, so that copies can share memory as the originals do."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import msgspec
import torch

from pt2kit.compat.eager import (
    has_own_dispatch,
    is_fake,
    ordinary_tensors,
    set_view_flags,
    storage_identity,
)
from pt2kit.schema.values import part_name

K = TypeVar("K")


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor whose sizes and strides lead to its values."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return not has_own_dispatch(value) and not value.is_quantized


def inner_tensors(value: Any) -> Iterator[Any]:
    """What a tensor subclass is made of, in order. Anything else is its own one part."""
    if not hasattr(type(value), "__tensor_flatten__"):
        yield value
        return
    for attribute in value.__tensor_flatten__()[0]:
        yield from inner_tensors(getattr(value, attribute))


def named_inner_tensors(name: str, value: Any) -> dict[str, Any]:
    """The `inner_tensors` under the names that the compiler gives them."""
    if not hasattr(type(value), "__tensor_flatten__"):
        return {name: value}
    return {part_name(name, number): part for number, part in enumerate(inner_tensors(value))}


def map_inner_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    if not hasattr(type(value), "__tensor_flatten__"):
        return function(value)
    attributes, context = value.__tensor_flatten__()
    parts = {name: map_inner_tensors(getattr(value, name), function) for name in attributes}
    if all(part is getattr(value, name) for name, part in parts.items()):
        return value
    return like(
        value, type(value).__tensor_unflatten__(parts, context, value.shape, value.stride())
    )


def like(old: Any, new: torch.Tensor) -> torch.Tensor:
    """Make a parameter of `new` if `old` is one."""
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


def memory_of(*values: Any) -> set[int]:
    """Numbers for their memory. Two values have one in common if a write may show in both."""
    return {
        storage_identity(part.untyped_storage()) if is_ordinary(part) else id(part)
        for value in values
        for part in inner_tensors(value)
        if part is not None
    }


class View(msgspec.Struct, frozen=True):
    """Which elements of its storage an ordinary tensor is."""

    dtype: torch.dtype
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        return cls(
            dtype=tensor.dtype,
            offset=int(tensor.storage_offset()),
            sizes=tuple(tensor.shape),
            strides=tensor.stride(),
            is_conj=tensor.is_conj(),
            is_neg=tensor.is_neg(),
        )

    def on(self, memory: torch.Tensor, role: Role | None = None) -> torch.Tensor:
        """The same view of the storage of `memory`."""
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        tensor.set_(memory.untyped_storage(), self.offset, self.sizes, self.strides)
        if self.is_conj or self.is_neg:
            set_view_flags(tensor, self.is_conj, self.is_neg)
        if role is None:
            return tensor
        if role.is_parameter:
            return torch.nn.Parameter(tensor, role.requires_grad)
        return tensor.requires_grad_(role.requires_grad)


class Role(msgspec.Struct, frozen=True):
    """What a tensor is to autograd, apart from any history."""

    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Role:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return cls(is_parameter, tensor.requires_grad and tensor.is_leaf)


def view_key(value: Any) -> object:
    """A key that is equal for values that are the same elements of the same memory."""
    return tuple(
        (storage_identity(part.untyped_storage()), View.of(part)) if is_ordinary(part) else id(part)
        for part in inner_tensors(value)
    )


def whole_storage(tensor: torch.Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


class Cloner:
    """Copies values so that those which shared memory still do, and with nothing else."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.Tensor] = {}
        self._memo: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._memo:
            self._memo[id(value)] = map_inner_tensors(value, self._part)
        return self._memo[id(value)]

    def _part(self, part: Any) -> Any:
        if not is_ordinary(part):
            return part if is_fake(part) else copy.deepcopy(part, self._memo)
        key = storage_identity(part.untyped_storage())
        if key not in self._storages:
            self._storages[key] = whole_storage(part).clone()
        return View.of(part).on(self._storages[key], Role.of(part))


class _PickledStorage:
    """A storage that no one else has. A pickler reduces it once for all its views."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._memory = whole_storage(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Tensor.detach, (self._memory,)

    def by_value(self) -> tuple[Any, ...]:
        """Reduce it for multiprocessing, which would share a tensor's memory with the worker."""
        return _memory_from, (self._memory.cpu().numpy(), self._memory.device)


def _memory_from(array: Any, device: torch.device) -> torch.Tensor:
    return torch.tensor(array, device=device)


ForkingPickler.register(_PickledStorage, _PickledStorage.by_value)


class _PickledView:
    def __init__(self, tensor: torch.Tensor, storage: _PickledStorage) -> None:
        self._tensor = tensor
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        return _ordinary_view, (View.of(self._tensor), self._storage, Role.of(self._tensor))


def _ordinary_view(view: View, memory: torch.Tensor, role: Role) -> torch.Tensor:
    with ordinary_tensors():  # A copy that is made in inference mode is also written outside it.
        return view.on(memory, role)


def pickled_views(copies: Mapping[K, Any]) -> dict[K, Any]:
    """What unpickles as the results of a `Cloner`. Plain pickle would part views of one storage."""
    storages: dict[int, _PickledStorage] = {}
    wrapped = dict(copies)
    for key, value in copies.items():
        if is_ordinary(value):
            identity = storage_identity(value.untyped_storage())
            storage = storages.setdefault(identity, _PickledStorage(value))
            wrapped[key] = _PickledView(value, storage)
    return wrapped
