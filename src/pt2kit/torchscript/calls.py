"""The caller's calls of a script: which of their sizes are dynamic, and calls at other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.errors import InputError, Remedy, quote
from pt2kit.replay.examples import Example, listed_examples, of_model

InputsArgument: TypeAlias = Sequence[Any] | Mapping[str, Sequence[Any]]
DynamicArgument: TypeAlias = Mapping[str, int | Sequence[int]] | None


class DynamicSize(NamedTuple):
    #: The position among the flat inputs, and the dimension. That of an integer is None.
    leaf: int
    dim: int | None


class ScriptCall(NamedTuple):
    method: str
    leaves: list[Any]
    #: Whether the caller gave it. The script may refuse any other.
    is_given: bool = False


def listed_calls(inputs: InputsArgument) -> list[Example]:
    """The calls in order, each with its method as ``model``."""
    if isinstance(inputs, Mapping):
        return [of_model(one, name) for name in inputs for one in listed_calls(inputs[name])]
    kinds = (tuple, Mapping, Example)
    if not (
        isinstance(inputs, list | tuple) and inputs and all(isinstance(c, kinds) for c in inputs)
    ):
        raise TypeError(
            "inputs must be a list of calls, each a tuple of arguments, a dict of keywords or a "
            "pt2kit.Example. One call with one input is inputs=[(x,)]"
        )
    return [of_model(one, one.model or "forward") for one in listed_examples(inputs)]


class MethodCalls:
    """The calls of one method. The program takes the arguments that any of them gives."""

    def __init__(self, schema: Any, examples: list[Example]) -> None:
        self.method = schema.name
        self.parameters = {one.name: one for one in schema.arguments[1:]}
        given = list(map(self._bound, examples))
        self.names = [name for name in self.parameters if any(name in one for one in given)]
        pairs = zip(self.parameters.values(), self.names, strict=False)
        #: How many come by position. Those after one that is left out need their names.
        self.positional = sum(one.name == name and not one.kwarg_only for one, name in pairs)
        trees = [{name: self.completed(one)[name] for name in self.names} for one in given]
        leaves, self._structure = pytree.tree_flatten_with_path(trees[0])
        self.labels = [path[0].key + pytree.keystr(path[1:]) for path, _ in leaves]
        self.calls = [ScriptCall(self.method, pytree.tree_leaves(one), True) for one in trees]
        if any(pytree.tree_structure(tree) != self._structure for tree in trees):
            raise self._unlike("the lengths or keys of their containers")
        self.dynamic = list(self._differences())

    def _bound(self, example: Example) -> dict[str, Any]:
        given = dict(zip(self.parameters, example.args, strict=False)) | dict(example.kwargs or {})
        required = {name for name, one in self.parameters.items() if not one.has_default_value()}
        count = len(example.args) + len(example.kwargs or {})
        if len(given) != count or not required <= given.keys() <= self.parameters.keys():
            raise InputError(
                f"A call does not fit the method {quote(self.method)}.",
                f"It takes {quote(list(self.parameters), 400)}.",
            )
        is_float = {name for name, one in self.parameters.items() if one.type.kind() == "FloatType"}
        return {key: float(value) if key in is_float else value for key, value in given.items()}

    def completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument of the method, in order."""
        return {name: given.get(name, one.default_value) for name, one in self.parameters.items()}

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(pytree.tree_unflatten(leaves, self._structure).items())
        return tuple(value for _, value in items[: self.positional]), dict(items[self.positional :])

    def _unlike(self, what: str) -> InputError:
        return InputError(
            f"The calls of {quote(self.method)} differ in {what}.",
            "Only sizes and integers may differ. Convert the file once for each kind of call.",
        )

    def _differences(self) -> Iterator[DynamicSize]:
        for leaf, values in enumerate(zip(*(call.leaves for call in self.calls), strict=True)):
            if all(isinstance(value, torch.Tensor) for value in values):
                if len({(value.dim(), value.dtype) for value in values}) > 1:
                    raise self._unlike(f"the rank or the dtype of {self.labels[leaf]}")
                columns = enumerate(zip(*(value.shape for value in values), strict=True))
                yield from (DynamicSize(leaf, dim) for dim, sizes in columns if len(set(sizes)) > 1)
            elif len({(type(value), repr(value)) for value in values}) > 1:
                if any(type(value) is not int for value in values):
                    raise self._unlike(self.labels[leaf])
                yield DynamicSize(leaf, None)

    def make_dynamic(self, label: str, dims: int | Sequence[int]) -> None:
        leaf = self.labels.index(label)
        value = self.calls[0].leaves[leaf]
        rank = value.dim() if isinstance(value, torch.Tensor) else 0
        listed = [dims] if isinstance(dims, int) else list(dims)
        if type(value) is int and not listed:
            wanted = [DynamicSize(leaf, None)]
        elif listed and all(type(dim) is int and -rank <= dim < rank for dim in listed):
            wanted = [DynamicSize(leaf, dim % rank) for dim in listed]
        else:
            raise InputError(
                f"The input {label} has {rank} dimensions, so {quote(dims)} cannot be dynamic.",
                Remedy("Correct {dynamic}.", dynamic=None),
            )
        self.dynamic += [size for size in dict.fromkeys(wanted) if size not in self.dynamic]

    def describe(self, size: DynamicSize) -> str:
        return self.labels[size.leaf] + ("" if size.dim is None else f".shape[{size.dim}]")

    def sample(self) -> ScriptCall:
        """The call to trace. A size of 1 would be taken for one that broadcasts."""
        call = max(self.calls, key=lambda one: sorted(size_in(one.leaves, s) for s in self.dynamic))
        short = [s for s in self.dynamic if s.dim is not None and size_in(call.leaves, s) < 2]
        return _resized(call, dict.fromkeys(short, 2))

    def groups(self) -> dict[tuple[int, ...], list[DynamicSize]]:
        """The dynamic sizes that are equal in every call, by their values."""
        groups: dict[tuple[int, ...], list[DynamicSize]] = {}
        for size in self.dynamic:
            groups.setdefault(tuple(size_in(c.leaves, size) for c in self.calls), []).append(size)
        return groups

    def with_sizes(self, group: Sequence[DynamicSize], number: int) -> ScriptCall:
        return _resized(self.sample(), dict.fromkeys(group, number))

    def at_other_sizes(self) -> Iterator[ScriptCall]:
        """Vary each group of sizes, and then all of them at once."""
        sample = self.sample()
        for given, group in self.groups().items():
            for number in sorted({1, 2, max(given) + 1, 2 * max(given) + 1} - set(given)):
                yield self.with_sizes(group, number)
        if self.dynamic:
            yield _resized(
                sample, {size: 2 * size_in(sample.leaves, size) for size in self.dynamic}
            )


def size_in(leaves: Sequence[Any], size: DynamicSize) -> Any:
    return leaves[size.leaf] if size.dim is None else leaves[size.leaf].size(size.dim)


def _resized(call: ScriptCall, sizes: Mapping[DynamicSize, int]) -> ScriptCall:
    """A copy of a call. Its values are repeated or cut, so that tokens and masks stay valid."""
    # Each gets its own memory, or a trace would take one tensor that is given twice for one input.
    leaves = pytree.tree_map_only(torch.Tensor, lambda one: one.detach().clone(), call.leaves)
    for (leaf, dim), number in sizes.items():
        value = leaves[leaf]
        if dim is None:
            leaves[leaf] = number
        elif value.size(dim):
            indices = torch.arange(number, device=value.device) % value.size(dim)
            leaves[leaf] = value.index_select(dim, indices)
        else:
            leaves[leaf] = value.new_zeros(*value.shape[:dim], number, *value.shape[dim + 1 :])
    return ScriptCall(call.method, leaves)
