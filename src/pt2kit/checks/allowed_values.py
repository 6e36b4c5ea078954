"""Which stored values may be built, and which may be printed into generated code."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Final

from pt2kit.checks.context import Context
from pt2kit.errors import quote
from pt2kit.schema.dtypes import DTYPE_BY_NAME, LAYOUTS, MEMORY_FORMATS
from pt2kit.schema.program import Tagged
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import (
    Fake,
    Global,
    Object,
    ScriptObject,
    Tensor,
    Value,
    Wrapper,
    children,
    walk,
)
from pt2kit.syntax.escaping import is_field, is_plain_text
from pt2kit.syntax.pickle_calls import FROM_TYPE, PLAIN_TENSOR, TORCHBIND, rebuilder
from pt2kit.syntax.subclass_pickles import is_state


def _globals(module: str, names: str) -> list[Global]:
    return [Global(module, name) for name in names.split()]


_QSCHEMES = "per_tensor_affine per_channel_affine per_channel_affine_float_qparams"
#: Constants of torch's, which are never called.
TORCH_CONSTANTS: Final = frozenset(
    Global("torch", name)
    for name in (*DTYPE_BY_NAME, *LAYOUTS.values(), *MEMORY_FORMATS.values(), *_QSCHEMES.split())
)
#: Plain data types. They may be named, as a defaultdict names its factory, and constructed.
DATA_TYPES: Final = frozenset(
    [
        *_globals("builtins", "bool int float complex str list tuple dict set frozenset slice"),
        *_globals("collections", "OrderedDict defaultdict deque"),
        *_globals("torch", "Size device"),
    ]
)
TREE_SPEC: Final = Global("pt2kit", "tree_spec")
#: What pickles call to make tensors and plain objects. `objects.decode` has its own of each.
RECIPES: Final = frozenset(
    [
        *map(rebuilder, ("parameter", "sparse_tensor", "nested_tensor", "wrapper_subclass")),
        rebuilder("device_tensor_from_cpu_tensor"),
        FROM_TYPE,
        TREE_SPEC,
        Global("torch.serialization", "_get_layout"),
        Global("torch", "Tensor.to_mkldnn"),
        Global("copyreg", "_reconstructor"),
        Global("numpy", "dtype"),
        Global("numpy.core.multiarray", "scalar"),
        Global("numpy._core.multiarray", "scalar"),
    ]
)
#: Named, never called.
MARKERS: Final = frozenset(
    [PLAIN_TENSOR, *_globals("builtins", "object Ellipsis"), Global("collections", "namedtuple")]
)
_STR: Final = Global("builtins", "str")
BUILT_IN: Final = TORCH_CONSTANTS | DATA_TYPES | RECIPES | MARKERS

NOT_DATA: Final = (
    "is not a tensor, plain data, or a type that this process has registered with torch"
)
_PRINTED: Final = "would print quotes, brackets or operators from this file into generated code"


def check_tagged(context: Context, tagged: Tagged, place: str) -> Value:
    value = from_tagged(tagged, context.limits, context.where(place))
    check_value(context, value, place)
    return value


def check_value(context: Context, value: Value, place: str) -> None:
    if type(value) is Tensor and value.is_plain:
        _check_tensor(context, value, place)
        return
    calls: Counter[Global] = Counter()  # Of recipes whose names the walk has yet to meet.
    for part in walk(value):
        if isinstance(part, Tensor):
            _check_tensor(context, part, place)
        elif isinstance(part, Object):
            calls.update(_check_call(context, part, place))
        elif isinstance(part, Global) and part in RECIPES:
            calls[part] -= 1
            if calls[part] < 0:  # It would be torch's own function, not our version.
                context.require_trust(str(part), NOT_DATA, place)
        elif isinstance(part, Global):
            check_global(context, part, place)
        elif isinstance(part, (Fake, Wrapper)):
            context.tensor_meta(part.meta, place)
            if isinstance(part, Wrapper) and not all(map(is_field, part.parts)):
                context.fail(place, "an inner tensor must be named by an identifier")
            if isinstance(part, Wrapper) and not is_state(part.attributes):
                context.fail(place, "the attributes of a tensor subclass must be a dict")
        elif isinstance(part, ScriptObject):
            if not (part.class_name.startswith(TORCHBIND) and part.class_name.isprintable()):
                context.fail(place, f"{quote(part.class_name)} is not a torchbind class")
            context.usage.classes.setdefault(part.class_name, place)


def _check_call(context: Context, call: Object, place: str) -> list[Global]:
    """Return the names that it calls."""
    if call.factory == _STR and len(call.args) > 1:
        context.require_trust(str(_STR), "would import a codec by name", place)
    if call.factory == FROM_TYPE and call.args and isinstance(call.args[0], Global):
        return [FROM_TYPE, call.args[0]]
    return [call.factory]


def check_global(context: Context, name: Global, place: str) -> None:
    """Only torch can say whether a class is registered, but some names never are."""
    if name in BUILT_IN:
        return
    if not (name.module and name.name and str(name).isprintable()):
        context.fail(place, f"{quote(str(name))} is not the name of a class or a function")
    # A pickle reaches each part of a dotted name through one more nested call.
    context.limits.enforce("nesting", name.name.count("."), context.where(place))
    package, first = name.module.partition(".")[0], name.name.lstrip("_")[:1]
    is_function = package in ("torch", "numpy") and first.islower()
    is_structseq = name.module == "torch.return_types"
    is_scalar = name.module == "numpy" and name.name.startswith(("float", "int", "uint", "bool"))
    if package in sys.stdlib_module_names or (is_function and not (is_structseq or is_scalar)):
        context.require_trust(str(name), NOT_DATA, place)
    context.usage.classes.setdefault(str(name), place)


def _check_tensor(context: Context, tensor: Tensor, place: str) -> None:
    sizes, strides = tensor.sizes, tensor.strides
    numbers = (*sizes, *strides, tensor.offset)
    if len(sizes) != len(strides) or len(sizes) > 64 or min(numbers) < 0 or max(numbers) >> 62:
        context.fail(place, f"sizes {quote(sizes)} and strides {quote(strides)} are impossible")
    declared = tensor.dtype.itemsize
    for size in sizes:
        declared *= size or 1
    extent = tensor.extent
    if max(declared, extent) > context.limits.tensor_bytes:
        context.limits.enforce("tensor_bytes", max(declared, extent), context.where(place))
    if tensor.device.type != "cpu" or tensor.device.index:
        context.device(tensor.device, place)
    if tensor.requires_grad and not tensor.dtype.is_differentiable:
        context.fail(place, "only a floating-point tensor can require a gradient")
    if tensor.storage is not None and extent > tensor.storage.data.size:
        member = getattr(tensor.storage.data, "name", "its storage")
        context.fail(
            place, f"needs {extent:,} bytes, but {member} has {tensor.storage.data.size:,}"
        )


def check_inline_tagged(context: Context, tagged: Tagged, place: str) -> None:
    check_inline(context, check_tagged(context, tagged, place), place)


def check_inline(context: Context, value: Value, place: str) -> None:
    """For a node's argument, which FX prints with ``repr``."""
    for part in walk(value):
        if (name := _class_name(part)) and getattr(part, "factory", None) not in DATA_TYPES:
            _require_plain(context, name, children(part), place)


def check_keys(context: Context, keys: Value, place: str) -> None:
    """For the way to an input, which torch also repeats inside a quoted message.

    There even Python's escapes fail. `InertText` can protect a ``str``, but nothing that holds one.
    """
    for part in walk(keys):
        if isinstance(part, bytes):
            _require_plain(context, "builtins.bytes", part, place)
        elif name := _class_name(part):
            _require_plain(context, name, children(part), place)


def _class_name(value: Value) -> str | None:
    if isinstance(value, Object):
        return str(value.factory)
    if isinstance(value, (Tensor, Wrapper)):
        return None if value.cls is None else str(value.cls)
    return value.class_name if isinstance(value, ScriptObject) else None


def _require_plain(context: Context, name: str, value: Value, place: str) -> None:
    """Python's own types escape the text in them, but a class's ``__repr__`` need not."""
    for part in walk(value):
        text = part.decode("latin1") if isinstance(part, bytes) else part
        if isinstance(text, str) and not is_plain_text(text):
            context.require_trust(name, _PRINTED, place)
