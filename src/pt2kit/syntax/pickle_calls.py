"""The calls by which torch's pickles describe tensors, folded into our records.

A call that is not listed here stays an `Object`. A listed one with the wrong arguments raises
ValueError or TypeError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import msgspec

from pt2kit.schema.devices import parse_device
from pt2kit.schema.dtypes import DTYPE_BY_NAME, DType
from pt2kit.schema.program import Device, TensorMeta
from pt2kit.schema.values import Fake, Global, Object, ScriptObject, Storage, Tensor, Value

TORCHBIND: Final = "__torch__.torch.classes."
SCRIPT_OBJECT: Final = Global("torch", "ScriptObject")
UNTYPED_STORAGE: Final = Global("torch.storage", "UntypedStorage")
PLAIN_TENSOR: Final = Global("torch", "Tensor")
GETATTR: Final = Global("builtins", "getattr")
ENCODE: Final = Global("_codecs", "encode")
FROM_BYTES: Final = Global("torch.storage", "_load_from_bytes")
FROM_TYPE: Final = Global("torch._tensor", "_rebuild_from_type_v2")
MAKE_SUBCLASS: Final = Global("torch", "Tensor._make_subclass")
FAKE_TENSOR: Final = Global("torch._export.serde.serialize", "_reconstruct_fake_tensor")

_STORAGE_DTYPES: Final = {
    **{Global("torch", d.storage): d for d in DTYPE_BY_NAME.values() if d.storage},
    UNTYPED_STORAGE: DTYPE_BY_NAME["uint8"],
}


class StorageUse(msgspec.Struct, eq=False):
    """A storage as a pickle names it, until a tensor takes it."""

    storage: Storage
    dtype: DType
    device: Device
    count: int


def rebuilder(name: str) -> Global:
    return Global("torch._utils", f"_rebuild_{name}")


def storage_use(key: Any, find: Callable[[str], Storage]) -> StorageUse:
    match key:
        case ("storage", Global() as kind, str(name), str(location), int(count), *_):
            if device := parse_device(location):
                return StorageUse(find(name), _STORAGE_DTYPES[kind], device, count)
    raise ValueError("a persistent id does not name a storage")


def construct(cls: Global, args: tuple[Any, ...]) -> Value:
    if cls == SCRIPT_OBJECT:
        return ScriptObject("")
    if cls.module.startswith(TORCHBIND):
        return ScriptObject(str(cls))
    return Object(cls, args, uses_new=True)


def set_state(target: Value, state: Value) -> Value:
    match target, state:
        case ScriptObject(""), (inner, str(class_name)):
            target.class_name, target.state = class_name, inner
        case ((ScriptObject() | Object()), _):
            target.state = state
        case _:
            raise ValueError("state is given to a value that takes none")
    return target


def call(
    function: Global, args: tuple[Any, ...], embedded: Callable[[bytes], Value] | None
) -> Value:
    if function.module == "torch._utils" and function.name in _TENSOR_RECIPES:
        return _TENSOR_RECIPES[function.name](*args)
    if function.module == "torch.jit._pickle" and function.name.startswith(
        ("build_", "restore_type")
    ):
        return args[0]  # TorchScript's type tags, which it restores from the class.
    match args:
        case (Global(module, name), str(attribute)) if function == GETATTR:
            if len(name) + len(attribute) > 1000:
                raise ValueError("a name is too long")
            return Global(module, f"{name}.{attribute}")
        case (str(text), "latin1") if function == ENCODE:
            return text.encode("latin1")
        case () if function == Global("builtins", "bytes"):
            return b""  # Protocol 2 has no opcode for bytes, and spells the empty ones like this.
        case (bytes(data),) if function == FROM_BYTES and embedded is not None:
            return embedded(data)
        case (bytes(meta), bool(is_parameter)) if function == FAKE_TENSOR:
            return Fake(msgspec.json.decode(meta, type=TensorMeta), is_parameter)
        case (Global() as cls, Tensor() as data, bool(requires_grad)) if function == MAKE_SUBCLASS:
            return msgspec.structs.replace(data, cls=cls, requires_grad=requires_grad)
        case (Global() as inner, Global() as cls, tuple(inner_args), state) if (
            function == FROM_TYPE
        ):
            tensor = None if inner == FROM_TYPE else call(inner, inner_args, None)
            if isinstance(tensor, Tensor):
                if isinstance(state, dict) and state.get("requires_grad") is True:
                    tensor.requires_grad = state.pop("requires_grad")
                tensor.cls, tensor.attributes = None if cls == PLAIN_TENSOR else cls, state or None
                return tensor
    return Object(function, args)


def _dtype(name: Any) -> DType:
    if not isinstance(name, Global) or name.module != "torch":
        raise ValueError("a tensor has no dtype")
    return DTYPE_BY_NAME[name.name]


def _numbers(numbers: Any) -> tuple[int, ...]:
    match numbers:
        case Object(Global("torch", "Size"), (inner,)):
            numbers = inner
    if (
        not isinstance(numbers, tuple)
        or len(numbers) > 64
        or any(type(n) is not int for n in numbers)
    ):
        raise ValueError("a tensor's sizes are not whole numbers")
    return numbers


def _tensor(
    use: Any,
    offset: Any,
    sizes: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
) -> Tensor:
    if not isinstance(use, StorageUse) or not isinstance(flags, (dict, type(None))):
        raise ValueError("a tensor has no storage")
    flags = flags or {}
    return Tensor(
        use.storage,
        use.dtype,
        _numbers(sizes),
        _numbers(strides),
        _numbers((offset,))[0],
        use.device,
        bool(requires_grad),
        conj=bool(flags.get("conj")),
        neg=bool(flags.get("neg")),
    )


def _tensor_with_dtype(*args: Any) -> Tensor:
    return msgspec.structs.replace(_tensor(*args[:6], *args[7:]), dtype=_dtype(args[6]))


def _quantized(*args: Any) -> Tensor:
    return msgspec.structs.replace(_tensor(*args[:4], *args[5:]), quantizer=args[4])


def _on_meta(dtype: Any, sizes: Any, strides: Any, requires_grad: Any) -> Tensor:
    shape = _numbers(sizes), _numbers(strides)
    return Tensor(None, _dtype(dtype), *shape, 0, Device("meta"), bool(requires_grad))


def _parameter(data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Value:
    if isinstance(data, Tensor):
        return msgspec.structs.replace(
            data, is_parameter=True, requires_grad=bool(requires_grad), attributes=state or None
        )
    return Object(rebuilder("parameter"), (data, bool(requires_grad), {}))


_TENSOR_RECIPES: Final[dict[str, Callable[..., Value]]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor_with_dtype,
    "_rebuild_qtensor": _quantized,
    "_rebuild_meta_tensor_no_storage": _on_meta,
    "_rebuild_parameter": _parameter,
    "_rebuild_parameter_with_state": _parameter,
}
