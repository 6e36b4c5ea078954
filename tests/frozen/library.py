"""The classes and operators that the frozen archives name. Add to it, and change nothing."""

import dataclasses
import enum
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Labelled:
    """Its context is a tuple, which torch's own tree spec turns into a list."""

    value: torch.Tensor
    label: tuple


pytree.register_pytree_node(
    Labelled,
    lambda item: ([item.value], item.label),
    lambda values, label: Labelled(*values, label),
    serialized_type_name="frozen.Labelled",
    flatten_with_keys_fn=lambda item: ([(pytree.GetAttrKey("value"), item.value)], item.label),
)


class Scaled(torch.Tensor):
    """A wrapper subclass that stands for ``inner * scale``."""

    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, size, stride):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return Scaled(op(args[0].inner), args[0].scale)
        args = pytree.tree_map_only(Scaled, lambda tensor: tensor.inner * tensor.scale, args)
        return op(*args, **(kwargs or {}))


def _local_class():
    class Gain(torch.nn.Parameter):
        """No pickle can name this class."""

    return Gain


Gain = _local_class()

_LIBRARY = torch.library.Library("frozen", "DEF")


def _define(schema, kernel):
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"frozen::{name}", kernel, lib=_LIBRARY)


_define("lookup(Tensor x, Dict(int, float) table) -> Tensor", lambda x, table: x + table[2])
_define("affine(Tensor x, (int, float) pair) -> Tensor", lambda x, pair: x * pair[0] + pair[1])
_define("total(Tensor x, int[][] rows) -> Tensor", lambda x, rows: x + sum(map(sum, rows)))
_define("laid_out(Tensor x, Layout layout) -> Tensor", lambda x, layout: x + 1)
_define("flagged(Tensor x) -> (Tensor, bool)", lambda x: (x + 1, True))
_define("halves(Tensor x) -> (Tensor, Tensor[])", lambda x: (x + 1, [x * 2, x * 3]))


@dataclasses.dataclass
class Answer(dict):
    """Like a transformers ``ModelOutput``: a dict of those of its fields that are set."""

    best: torch.Tensor = None
    spare: torch.Tensor = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


pytree.register_pytree_node(
    Answer,
    lambda answer: (list(answer.values()), list(answer)),
    lambda values, keys: Answer(**dict(zip(keys, values, strict=True))),
    serialized_type_name="frozen.Answer",
    flatten_with_keys_fn=lambda a: ([(pytree.MappingKey(k), v) for k, v in a.items()], list(a)),
)


class Backwards:
    """It gives its tensors in another order than it pickles them in."""

    def __init__(self, second, first):
        self.first, self.second = first, second


pytree.register_pytree_node(
    Backwards,
    lambda item: ([item.second, item.first], None),
    lambda values, _: Backwards(*values),
    serialized_type_name="frozen.Backwards",
    flatten_with_keys_fn=lambda item: (
        [(pytree.GetAttrKey(name), getattr(item, name)) for name in ("second", "first")],
        None,
    ),
)
torch.fx._pytree.register_pytree_flatten_spec(Backwards, lambda item, _: [item.second, item.first])
