"""Live tensors as views of their storages, so that copies can share memory as the originals do."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import torch

from pt2kit.compat.eager import has_own_dispatch, is_fake, set_view_flags, storage_identity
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
    """Under the names that the compiler gives them."""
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
    """`new` as a parameter, if `old` is one."""
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(new, old.requires_grad) if is_parameter else new


def memory_of(value: Any) -> set[int]:
    """Two values have a number in common if a write to one may show in the other."""
    return {
        storage_identity(part.untyped_storage()) if is_ordinary(part) else id(part)
        for part in inner_tensors(value)
        if part is not None
    }


class View(NamedTuple):
    """All of an ordinary tensor but its storage."""

    dtype: torch.dtype
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    flags: tuple[bool, bool]
    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        flags, is_parameter = (
            (tensor.is_conj(), tensor.is_neg()),
            isinstance(tensor, torch.nn.Parameter),
        )
        return cls(
            tensor.dtype, *layout, flags, is_parameter, tensor.requires_grad and tensor.is_leaf
        )

    def on(self, memory: torch.Tensor) -> torch.Tensor:
        """The same view of the storage of `memory`."""
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        tensor.set_(memory.untyped_storage(), self.offset, self.sizes, self.strides)
        if any(self.flags):
            set_view_flags(tensor, *self.flags)
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


def view_key(value: Any) -> object:
    """Equal for values that are the same elements of the same memory."""
    return tuple(
        (storage_identity(part.untyped_storage()), View.of(part)[:5])
        if is_ordinary(part)
        else id(part)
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
        return View.of(part).on(self._storages[key])


class _PickledStorage:
    """A storage that no one else has. A pickler reduces it once for all its views."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._memory = whole_storage(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Tensor.detach, (self._memory,)

    def by_value(self) -> tuple[Any, ...]:
        """For multiprocessing, which would share a tensor's memory with the other process."""
        return _memory_from, (self._memory.cpu().numpy(), self._memory.device)


def _memory_from(array: Any, device: torch.device) -> torch.Tensor:
    return torch.tensor(array, device=device)


ForkingPickler.register(_PickledStorage, _PickledStorage.by_value)


class _PickledView(NamedTuple):
    view: View
    storage: _PickledStorage

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return View.on, (self.view, self.storage)


def pickled_views(copies: Mapping[K, Any]) -> dict[K, Any]:
    """What unpickles as the results of a `Cloner`. Plain pickle would part views of one storage."""
    storages: dict[int, _PickledStorage] = {}
    wrapped = dict(copies)
    for key, value in copies.items():
        if is_ordinary(value):
            identity = storage_identity(value.untyped_storage())
            storage = storages.setdefault(identity, _PickledStorage(value))
            wrapped[key] = _PickledView(View.of(value), storage)
    return wrapped
