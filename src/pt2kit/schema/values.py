"""Inert descriptions of Python values: weights, sample inputs and the objects around them.

Holding one runs nothing and reads no tensor data. Records compare by identity, which is how
aliasing is expressed: views name one `Storage`, and tied weights are one `Tensor`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Any, Final, NamedTuple

import msgspec

from pt2kit.container import Payload
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DType
from pt2kit.schema.program import Device, TensorMeta

#: None, bool, int, float, str, bytes, a record below, or a tuple, list or dict of values.
Value = Any


class Global(msgspec.Struct, frozen=True):
    """A class, function or enum member, by its module and qualified name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Object(msgspec.Struct, eq=False):
    """``factory(*args)``, or ``factory.__new__(factory, *args)``, then filled as pickle would."""

    factory: Global
    args: tuple[Value, ...] = ()
    uses_new: bool = False
    state: Value = None
    items: list[Value] = []
    entries: list[tuple[Value, Value]] = []


class ScriptObject(msgspec.Struct, eq=False):
    """A torchbind object."""

    class_name: str
    state: Value = None


class Storage(msgspec.Struct, eq=False):
    data: Payload


class Tensor(msgspec.Struct, eq=False):
    """A strided view of a storage. It has no storage if it has no data, as on ``meta``."""

    storage: Storage | None
    dtype: DType
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    device: Device = Device("cpu")
    requires_grad: bool = False
    is_parameter: bool = False
    conj: bool = False
    neg: bool = False
    quantizer: Value = None  #: The scheme and its parameters.
    cls: Global | None = None  #: A subclass that adds no storage of its own.
    attributes: Value = None

    @property
    def is_plain(self) -> bool:
        """Whether a dtype, a shape and raw bytes say all there is to say."""
        return not (self.conj or self.neg or self.quantizer or self.cls or self.attributes)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def extent(self) -> int:
        """The bytes that the storage must have."""
        if 0 in self.sizes:
            return 0
        count = self.offset + span_of(self.sizes, self.strides)
        return -(-count * self.dtype.itemsize // _PACKED.get(self.dtype.name, 1))

    @property
    def view(self) -> tuple[object, ...]:
        """Equal for tensors that are the same elements of the same storage, as tied ones are."""
        pairs = zip(self.sizes, self.strides, strict=False)
        strides = tuple([stride for size, stride in pairs if size > 1])
        return self.storage, self.dtype, self.sizes, strides, self.offset

    @property
    def nbytes(self) -> int:
        """Of its elements, whatever its strides are."""
        return self.numel * self.dtype.itemsize


class Fake(msgspec.Struct, eq=False):
    """A fake tensor: a description that was saved without data on purpose."""

    meta: TensorMeta
    is_parameter: bool = False


class Wrapper(msgspec.Struct, eq=False):
    """A tensor subclass, as ``__tensor_flatten__`` takes it apart."""

    cls: Global
    parts: dict[str, Value]
    context: Value
    meta: TensorMeta
    is_parameter: bool = False
    #: Its state as pickle has it, with None for each of `parts`. Stock torch loads it from that.
    attributes: Value = None


_PACKED: Final = {"quint4x2": 2, "quint2x4": 4}
ORDERED_DICT: Final = Global("collections", "OrderedDict")


def children(value: Value) -> list[Value]:
    """The values directly inside `value`."""
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, Object):
        return [value.factory, value.args, value.state, value.items, value.entries]
    if isinstance(value, Tensor):
        return [] if value.is_plain else [value.cls, value.quantizer, value.attributes]
    if isinstance(value, Wrapper):
        return [value.cls, value.parts, value.context, value.attributes]
    if isinstance(value, ScriptObject):
        return [value.state]
    return []


def walk(value: Value) -> Iterator[Value]:
    """`value` and everything inside it, parents first."""
    stack = [value]
    while stack:
        value = stack.pop()
        yield value
        stack.extend(reversed(children(value)))


def tensors_in(value: Value) -> list[Tensor]:
    if type(value) is Tensor and value.is_plain:
        return [value]
    return [item for item in walk(value) if type(item) is Tensor]


def entries_of(value: Value) -> list[tuple[Value, Value]] | None:
    """The items of a dict or of any dict subclass, else None."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, Object) and (value.entries or value.factory == ORDERED_DICT):
        return value.entries
    return None


def lacks_data(tensor: Tensor) -> bool:
    """Whether the tensor was fake when stock torch saved it."""
    return tensor.storage is None and tensor.device.type != "meta"


def is_importable(name: Global) -> bool:
    return "<" not in name.name


class Axis(NamedTuple):
    size: int
    stride: int


def axes_of(sizes: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    """The same walk in the fewest axes: none of size 1, and neighbours joined where they can be."""
    axes: list[Axis] = []
    for size, stride in zip(sizes, strides, strict=True):
        if axes and axes[-1].stride == size * stride:
            axes[-1] = Axis(axes[-1].size * size, stride)
        elif size != 1:
            axes.append(Axis(size, stride))
    return axes


def is_contiguous(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in sizes or [axis.stride for axis in axes_of(sizes, strides)] in ([], [1])


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in sizes[dim + 1 :]) for dim in range(len(sizes)))


def overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may lie at one address, as in an expanded tensor."""
    span = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1:
            if stride < span:
                return 0 not in sizes
            span += (size - 1) * stride
    return False


def identity_of(value: Value) -> object:
    """Equal for the names of one tied weight."""
    return value.view if isinstance(value, Tensor) and value.storage is not None else id(value)


def type_of(value: Value) -> tuple[str, tuple[int | None, ...]] | None:
    """The dtype and sizes of any kind of tensor, with None for a symbolic size."""
    if isinstance(value, Tensor):
        return value.dtype.name, value.sizes
    if isinstance(value, (Fake, Wrapper)):
        return DTYPE_BY_CODE[value.meta.dtype].name, tuple(n.as_int for n in value.meta.sizes)
    return None


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of a storage from a view's first to its last."""
    return sum(map(mul, sizes, strides)) - sum(strides) + 1


def part_name(name: str, number: int) -> str:
    """What the compiler calls an inner tensor of a subclass, which it takes apart."""
    owner, dot, leaf = name.rpartition(".")
    return f"{owner}{dot}parametrizations.{leaf}.original{number}"


def plain_parts(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    """A weight as compiled code has it: itself, or the inner tensors of a subclass."""

    def leaves(whole: Value) -> list[Value]:
        is_whole = isinstance(whole, Wrapper)
        return (
            [leaf for part in whole.parts.values() for leaf in leaves(part)]
            if is_whole
            else [whole]
        )

    if not isinstance(value, Wrapper):
        return iter([(name, value)])
    return ((part_name(name, number), part) for number, part in enumerate(leaves(value)))
