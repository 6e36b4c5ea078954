"""Taking a graph's arguments and results apart, putting lists together, and naming nodes."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

from pt2kit.errors import quote
from pt2kit.schema.program import (
    Argument,
    Description,
    Graph,
    JsonFloat,
    Name,
    Node,
    Subgraph,
    TensorMeta,
)

NONE: Final[Argument] = {"as_none": True}
ATEN: Final = "torch.ops.aten."
HIGHER_ORDER: Final = "torch.ops.higher_order."
ASSERT_SCALAR: Final = f"{ATEN}_assert_scalar.default"

#: The variant of a list, to the variant of each of its items.
ITEM_VARIANTS: Final = {
    "as_tensors": "as_tensor",
    "as_ints": "as_int",
    "as_floats": "as_float",
    "as_strings": "as_string",
    "as_bools": "as_bool",
    "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float",
    "as_sym_bools": "as_sym_bool",
    "as_nested_tensors": "as_tensors",
    "as_float_lists": "as_floats",
}
_LIST_VARIANTS: Final = {item: whole for whole, item in ITEM_VARIANTS.items()}
SYMBOLIC_VARIANTS: Final = {
    "as_sym_int": "as_int",
    "as_sym_float": "as_float",
    "as_sym_bool": "as_bool",
}
#: The commonest variants that name no value.
_NAMELESS: Final = frozenset(
    f"as_{kind}"
    for kind in (
        *("none", "int", "ints", "float", "bool", "string"),
        *("scalar_type", "device", "layout", "memory_format"),
    )
)
OUR_VARIANTS: Final = frozenset(
    {
        "as_list",
        "as_tuple",
        "as_dict",
        "as_slice",
        "as_value",
        "as_node",
        "as_object",
        "as_named_constant",
    }
)


def variant(union: Mapping[str, Any]) -> tuple[str, Any]:
    """The key and value of a union. Raises ValueError unless it has exactly one."""
    (item,) = union.items()
    return item


def argument(key: str, value: Any) -> Argument:
    return {key: value}  # type: ignore[misc]


def json_float(number: float) -> JsonFloat:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def value_name(arg: Argument) -> str | None:
    """The name of the one graph value that `arg` stands for, if it does."""
    key, value = variant(arg)
    if key in ("as_tensor", "as_custom_obj", "as_named_constant"):
        return value.name
    if key in SYMBOLIC_VARIANTS:
        return value.get("as_name")
    if key == "as_optional_tensor":
        return value_name(value)
    return None


def items_of(arg: Argument) -> list[Argument] | None:
    """The items of any kind of list or tuple, else None."""
    key, value = variant(arg)
    if key in ITEM_VARIANTS:
        return [argument(ITEM_VARIANTS[key], item) for item in value]
    if key in ("as_list", "as_tuple", "as_optional_tensors"):
        return value
    if key == "as_int_lists":
        return [{"as_tuple": [{"as_int": number} for number in row]} for row in value]
    return None


def parts_of(arg: Argument) -> list[Argument]:
    """The arguments directly inside `arg`."""
    items = items_of(arg)
    if items is not None:
        return items
    key, value = variant(arg)
    if key == "as_string_to_argument":
        return list(value.values())
    if key == "as_dict":
        return [part for pair in value for part in pair]
    if key == "as_slice":
        return list(value)
    if key == "as_node":
        return [value.value]
    return []


def leaves_of(arg: Argument) -> Iterator[Argument]:
    """The arguments inside `arg` that have no parts, in order."""
    parts = parts_of(arg)
    if not parts:
        yield arg
    for part in parts:
        yield from leaves_of(part)


def leaves_in(args: Iterable[Argument]) -> Iterator[Argument]:
    for arg in args:
        yield from leaves_of(arg)


def value_names(args: Iterable[Argument]) -> list[str]:
    """List the values that `args` name, at any depth and in order."""
    names = []
    for arg in args:
        if "as_tensor" in arg:  # Most are, and loads come through here.
            names.append(arg["as_tensor"].name)
        elif "as_sym_ints" in arg:
            names += [item["as_name"] for item in arg["as_sym_ints"] if "as_name" in item]
        elif _NAMELESS.isdisjoint(arg):
            names.extend(filter(None, map(value_name, leaves_of(arg))))
    return names


def arguments_of(node: Node) -> list[Argument]:
    return [named.arg for named in node.inputs]


def names_taken(node: Node) -> list[str]:
    return value_names([named.arg for named in node.inputs])


def names_made(node: Node) -> list[str]:
    return value_names(node.outputs)


def names_used(graph: Graph) -> set[str]:
    """Collect the values that a node of `graph` takes, or that it returns."""
    args = [named.arg for node in graph.nodes for named in node.inputs]
    return set(value_names(args + graph.outputs))


@functools.lru_cache(maxsize=1024)
def aten_name(target: str) -> str:
    """Return the name of an ATen operator without its overload, and "" for any other target."""
    return target.removeprefix(ATEN).partition(".")[0] if target.startswith(ATEN) else ""


def with_leaves(arg: Argument, function: Callable[[Argument], Argument]) -> Argument:
    """Return `arg` with what `function` gives for each leaf, which must be of the same variant."""
    parts = parts_of(arg)
    if not parts:
        return function(arg)
    new = [with_leaves(part, function) for part in parts]
    if all(map(operator.is_, new, parts)):
        return arg
    key, value = variant(arg)
    if key in ITEM_VARIANTS:
        return pack_list(new)
    if key == "as_string_to_argument":
        return argument(key, dict(zip(value, new, strict=True)))
    if key == "as_dict":
        return argument(key, list(zip(new[::2], new[1::2], strict=True)))
    if key == "as_node":  # It no longer equals that node.
        return new[0]
    return argument(key, type(value)(new))


def pack_list(items: list[Argument]) -> Argument:
    """A list in the variant that torch has for such items, or else in ours."""
    pairs = [variant(item) for item in items]
    keys = {key for key, _ in pairs}
    if len(keys) == 1 and (only := pairs[0][0]) in _LIST_VARIANTS:
        return argument(_LIST_VARIANTS[only], [value for _, value in pairs])
    for symbolic, plain in SYMBOLIC_VARIANTS.items():
        if keys == {symbolic, plain}:
            mixed = [value if key == symbolic else {key: value} for key, value in pairs]
            return argument(_LIST_VARIANTS[symbolic], mixed)
    if keys and keys <= {"as_tensor", "as_none"}:
        return argument("as_optional_tensors", items)
    return {"as_list": items}


def as_names(items: list[Argument]) -> Argument | None:
    """A list of any named values and None. torch finds "tensors" by name, whatever they are."""
    names = [value_name(item) for item in items]
    if any(name is None and item != NONE for name, item in zip(names, items, strict=True)):
        return None
    return pack_list([NONE if name is None else {"as_tensor": Name(name)} for name in names])


def result_of(node: Node) -> Argument:
    """A node's result as one argument, whose leaves name the values that it defines."""
    outputs = node.outputs
    if len(outputs) != 1:
        return {"as_tuple": outputs} if outputs else NONE
    (only,) = outputs
    if node.is_hop_single_tensor_return is False and node.target.startswith(HIGHER_ORDER):
        name = value_name(only)
        # torch also writes False for a bare number; the value then bears the node's name.
        is_method = node.target == f"{HIGHER_ORDER}call_torchbind"
        is_bare = name == node.name or (is_method and "as_tensor" not in only)
        if name is not None and not is_bare:
            return {"as_tuple": outputs}
    return only


def result_items(result: Argument) -> list[tuple[int | str, Argument]] | None:
    """What ``getitem`` can take out of a result, by index or key. None for a single value."""
    items = items_of(result)
    if items is not None:
        return list(enumerate(items))
    by_key = result.get("as_string_to_argument")
    return None if by_key is None else list(by_key.items())


def is_unused(name: str) -> bool:
    """Whether this is how a writer names a result for which the graph had no node."""
    return "_unused_" in name and re.search(r"_unused(_[0-9]+)+$", name) is not None


def inherited(metadata: Mapping[str, str]) -> dict[str, str]:
    """What a node that torch's JSON leaves out is assumed to share with the one it serves."""
    return {key: text for key, text in metadata.items() if key != "custom"}


def subgraphs_of(node: Node) -> Iterator[Subgraph]:
    for named in node.inputs:
        for leaf in leaves_of(named.arg):
            if "as_graph" in leaf:
                yield leaf["as_graph"]


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """Yield `graph`, and then every graph inside it, depth first."""
    yield graph
    for node in graph.nodes:
        if not node.target.startswith(ATEN):
            for subgraph in subgraphs_of(node):
                yield from graphs_in(subgraph.graph)


def node_label(name: str | int | None, target: str) -> str:
    """How every message names a node: by its name, or else by its position if that is known."""
    call = quote(target)[1:-1]
    return f"a call to {call}" if name is None else f"node {quote(name)} ({call})"


def label_of_node(node: Node, position: int | None = None) -> str:
    """Name a node for a message. Before torch 2.10 only its first result has a name."""
    first = node.outputs[0].get("as_tensor") if node.outputs else None
    return node_label(node.name or (first.name if first else position), node.target)


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts = Counter[str]()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def names_in(graph: Graph) -> set[str]:
    """Collect the names of the graph's values and nodes."""
    names = {node.name or "" for node in graph.nodes}
    names.update(value_names(graph.inputs))
    for node in graph.nodes:
        names.update(names_made(node))
    if graph.notes is not None:
        names.update(graph.notes.attribute_names)
        names.update(pick.name for picks in graph.notes.picks.values() for pick in picks)
    return names


def value_tables(graph: Graph) -> dict[str, dict[str, Any]]:
    """Return the graph's descriptions, by the variant that names such values."""
    return {
        "as_tensor": graph.tensor_values,
        "as_sym_int": graph.sym_int_values,
        "as_sym_float": graph.sym_float_values,
        "as_sym_bool": graph.sym_bool_values,
    }


def description_of(arg: Argument, graph: Graph) -> Description | None:
    key = "as_tensor" if "as_optional_tensor" in arg else variant(arg)[0]
    return value_tables(graph).get(key, {}).get(value_name(arg) or "")


def tensors_among(args: Iterable[Argument], graph: Graph) -> list[TensorMeta]:
    """The descriptions of the tensors inside `args`."""
    return [graph.tensor_values[name] for name in value_names(args) if name in graph.tensor_values]
