"""Live Python objects to inert values. Tensor data is referred to, not copied."""

from __future__ import annotations

import copyreg
import enum
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from pt2kit.checks.allowed_values import BUILT_IN, TREE_SPEC
from pt2kit.compat.eager import (
    nested_parts,
    real_object,
    script_class_name,
    sparse_coo_parts,
    storage_identity,
)
from pt2kit.compat.pytrees import pytree, tree_children
from pt2kit.compat.tracing import FakeTensor
from pt2kit.errors import UnsupportedError, quote
from pt2kit.objects.classes import find_imported, global_of, is_permitted
from pt2kit.objects.devices import stored_device, stored_dtype
from pt2kit.objects.live import LiveStorage, Watch, payload_of
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import (
    Fake,
    Global,
    Object,
    ScriptObject,
    Storage,
    Tensor,
    Value,
    Wrapper,
    is_importable,
    tensors_in,
    walk,
)
from pt2kit.syntax.escaping import InertText
from pt2kit.syntax.pickle_calls import FROM_TYPE, rebuilder
from pt2kit.syntax.subclass_pickles import EMPTY_WRAPPER, entries_in, is_state, map_state

_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.qscheme)
_BASES = (bool, int, float, str, bytes)


class ValueEncoder:
    """One for each save, so that an object or a storage met twice is described once."""

    def __init__(
        self,
        tensor_meta: Callable[[torch.Tensor], TensorMeta],
        storages: dict[Any, Any] | None = None,
        *,
        is_for_pickle: bool = False,
    ) -> None:
        """Make an encoder. One for a pickle gives an enum by value, as a name takes ``getattr``.

        The tensors of all encoders that are given one `storages` must not change until they are
        written. Without it they may, as a sample input does that is a reused buffer.
        """
        self.tensor_meta = tensor_meta
        self._is_for_pickle = is_for_pickle
        self._records: dict[int, tuple[Any, Value]] = {}
        #: Storages and torchbind objects, which several programs may have in common.
        self._storages = {} if storages is None else storages
        if storages is not None and not is_for_pickle and Watch not in storages:
            storages[Watch] = Watch()
        self._open: set[int] = set()
        self._where = "A tensor"

    def __call__(self, thing: Any, where: str) -> Value:
        self._where = where or self._where
        try:
            return self.value(thing)
        except (MemoryError, RecursionError):
            raise
        except Exception as error:  # The application's classes may raise anything.
            raise UnsupportedError(
                f"{where}: cannot save {quote(type(thing).__name__)}: {error}.",
                "Replace it with tensors or plain data.",
            ) from error

    def data(self, thing: Any, where: str) -> Value:
        """A value that has no tensor data and that loads without trust."""
        value = self(thing, where)
        if not is_plain_data(value):
            raise UnsupportedError(
                f"{where}: {quote(thing)} is not plain data.",
                "Use numbers, strings, containers, enums, dtypes or devices.",
            )
        return value

    def value(self, thing: Any) -> Value:
        kind = type(thing)
        if thing is None or kind in _BASES:
            return thing
        if id(thing) in self._records:
            return self._records[id(thing)][1]
        if id(thing) in self._open:
            raise ValueError("it contains itself")
        self._open.add(id(thing))
        try:
            if kind in (list, tuple):
                return kind(map(self.value, thing))
            if kind is dict:
                return {self.value(key): self.value(item) for key, item in thing.items()}
            record = self.tensor(thing) if isinstance(thing, torch.Tensor) else self.object(thing)
        finally:
            self._open.remove(id(thing))
        self._records[id(thing)] = thing, record  # Kept alive, so that its id stays its own.
        return record

    def object(self, thing: Any) -> Value:
        numpy = sys.modules.get("numpy")
        if isinstance(thing, _TORCH_CONSTANTS):
            return Global("torch", str(thing).removeprefix("torch."))
        if isinstance(thing, torch.layout):
            return Object(Global("torch.serialization", "_get_layout"), (str(thing),))
        if isinstance(thing, enum.Enum):
            cls = global_of(type(thing))
            is_by_value = self._is_for_pickle and type(thing.value) in _BASES
            if (thing.name or "").isidentifier() and not is_by_value:
                return Global(cls.module, f"{cls.name}.{thing.name}")
            return Object(cls, (self.value(thing.value),))
        if numpy is not None and isinstance(thing, (numpy.number, numpy.bool_)):
            return Object(global_of(type(thing)), (self.value(thing.item()),))
        if isinstance(thing, InertText):
            return "".join(thing)
        if isinstance(thing, (type, types.FunctionType, types.BuiltinFunctionType)):
            return _name_of(thing)
        if isinstance(thing, (set, frozenset)):
            return Object(global_of(type(thing)), (sorted(map(self.value, thing), key=repr),))
        if isinstance(thing, pytree.TreeSpec):
            parts = (thing.type, thing.context, tree_children(thing))
            return Object(TREE_SPEC, self.value(parts))
        if isinstance(thing := real_object(thing), torch.ScriptObject):
            return self.script_object(thing)
        return self.reduced(thing)

    def script_object(self, thing: torch.ScriptObject) -> ScriptObject:
        if (key := ("object", id(thing))) in self._storages:
            return self._storages[key][1]
        name = script_class_name(thing)
        try:
            state, _ = thing.__getstate__()
        except RuntimeError as error:
            raise TypeError(f"the class {name} has no def_pickle") from error
        self._storages[key] = thing, ScriptObject(name, self.value(state))
        return self._storages[key][1]

    def reduced(self, thing: Any) -> Value:
        reducer = copyreg.dispatch_table.get(type(thing))
        recipe: Any = reducer(thing) if reducer else thing.__reduce_ex__(2)
        if isinstance(recipe, str):
            return Global(type(thing).__module__, recipe)
        padded: list[Any] = [*recipe, None, None, None, None]
        factory, args, state, items, entries, setter = padded[:6]
        if setter is not None:
            raise TypeError("it is restored by a function of its own")
        uses_new = factory is copyreg.__newobj__  # type: ignore[attr-defined]
        if uses_new:
            factory, *args = args
        return Object(
            _name_of(factory),
            self.value(tuple(args)),
            uses_new,
            self.value(state),
            [self.value(item) for item in items or ()],
            [(self.value(key), self.value(item)) for key, item in entries or ()],
        )

    def tensor(self, tensor: torch.Tensor) -> Value:
        kind = type(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            if isinstance(tensor, FakeTensor):
                return Fake(self.tensor_meta(tensor), is_parameter)
            if hasattr(kind, "__tensor_flatten__"):
                return self.wrapper(tensor, is_parameter)
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return self.reduced(tensor)
        if tensor.layout is not torch.strided or tensor.is_nested:
            made = self.unstrided(tensor.detach(), tensor.requires_grad)
            args: tuple[Value, ...] = (made, tensor.requires_grad, {})
            return Object(rebuilder("parameter"), args) if is_parameter else made
        record = self.view(tensor, is_parameter)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            record.cls = global_of(kind)
            record.attributes = self.value(vars(tensor)) or None
        return record

    def wrapper(self, tensor: torch.Tensor, is_parameter: bool) -> Wrapper:
        names, context = tensor.__tensor_flatten__()
        parts = {name: self.value(getattr(tensor, name)) for name in names}
        cls = global_of(type(tensor))
        meta = self.tensor_meta(tensor)
        record = Wrapper(cls, parts, self.value(context), meta, is_parameter)
        if tensors_in(parts):  # An example value has only fakes, and is never pickled.
            with suppress(UnsupportedError):
                record.attributes = self.attributes(tensor, record)
        return record

    def attributes(self, tensor: torch.Tensor, record: Wrapper) -> Value:
        """Encode `Wrapper.attributes`, unless they would ask more of a loader than the rest."""
        try:
            rebuild, (make_empty, _, _, state) = tensor.__reduce_ex__(2)
            is_usual = (global_of(rebuild), global_of(make_empty)) == (FROM_TYPE, EMPTY_WRAPPER)
        except Exception:  # The application's classes may raise anything.
            return None
        if not (is_usual and is_state(state) and record.parts.keys() <= entries_in(state).keys()):
            return None
        encoder = ValueEncoder(self.tensor_meta, self._storages, is_for_pickle=True)
        encoder._open = self._open
        encoder._where = self._where
        found = encoder(map_state(state, lambda k, v: None if k in record.parts else v), "")
        known = {part for part in walk(record) if isinstance(part, Global)}
        names = {part for part in walk(found) if isinstance(part, Global)} - known
        is_whole = not any(isinstance(part, Fake) for part in walk(found))
        is_loadable = is_whole and all(map(is_importable, names)) and is_plain_data([*names])
        return found if is_loadable else None

    def view(self, tensor: torch.Tensor, is_parameter: bool) -> Tensor:
        storage = None
        if not tensor.is_meta:
            identity = storage_identity(tensor.untyped_storage())
            if identity not in self._storages:
                self._storages[identity] = Storage(payload_of(tensor, self._where))
            storage = self._storages[identity]
            if Watch in self._storages and isinstance(storage.data, LiveStorage):
                self._storages[Watch].add(tensor, storage.data)
        return Tensor(
            storage,
            stored_dtype(tensor.dtype),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.storage_offset(),
            stored_device(tensor.device),
            tensor.requires_grad,
            is_parameter,
            tensor.is_conj(),
            tensor.is_neg(),
            self.value(_quantizer(tensor)) if tensor.is_quantized else None,
        )

    def unstrided(self, tensor: torch.Tensor, requires_grad: bool) -> Object:
        if tensor.is_nested:
            return Object(rebuilder("nested_tensor"), self.value(nested_parts(tensor)))
        if tensor.is_mkldnn:
            return Object(Global("torch", "Tensor.to_mkldnn"), (self.value(tensor.to_dense()),))
        parts: tuple[Any, ...]
        if tensor.is_sparse:
            parts = (*sparse_coo_parts(tensor), tensor.shape, tensor.is_coalesced())
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape)
        else:
            parts = (tensor.ccol_indices(), tensor.row_indices(), tensor.values(), tensor.shape)
        return Object(rebuilder("sparse_tensor"), self.value((tensor.layout, parts)))


def is_plain_data(value: Value) -> bool:
    for part in walk(value):
        if isinstance(part, (Tensor, Fake, Wrapper, ScriptObject)):
            return False
        if (
            isinstance(part, Global)
            and part not in BUILT_IN
            and not is_permitted(find_imported(part))
        ):
            return False
    return True


def _name_of(thing: Any) -> Global:
    owner = getattr(thing, "__self__", None)
    if isinstance(owner, type):
        return Global(owner.__module__, f"{owner.__qualname__}.{thing.__name__}")
    if thing.__name__ == "<lambda>" or not thing.__module__:
        raise TypeError(f"{quote(thing)} has no name to be found by")
    return global_of(thing)


def _quantizer(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return torch.per_tensor_affine, tensor.q_scale(), tensor.q_zero_point()
    scales = tensor.q_per_channel_scales()
    zero_points = tensor.q_per_channel_zero_points()
    return torch.per_channel_affine, scales, zero_points, tensor.q_per_channel_axis()
