"""Walking and editing a program's graphs as plain JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

from pt2kit.schema.arguments import HIGHER_ORDER, Names, node_label

Json = dict[str, Any]

VALUE_TABLES: Final = (
    "tensor_values",
    "sym_int_values",
    "sym_bool_values",
    "sym_float_values",
    "custom_obj_values",
)


def subgraphs(node: Json) -> list[Json]:
    arguments = (item["arg"] for item in node["inputs"])
    return [arg["as_graph"]["graph"] for arg in arguments if arg.get("as_graph")]


def graphs_by_depth(program: Json) -> Iterator[tuple[int, Json]]:
    """Every graph with its depth, each before those inside it."""
    pending = [(0, program["graph_module"]["graph"])]
    while pending:
        depth, graph = pending.pop()
        yield depth, graph
        pending += [(depth + 1, inner) for node in graph["nodes"] for inner in subgraphs(node)]


def graphs(program: Json) -> Iterator[Json]:
    return (graph for _, graph in graphs_by_depth(program))


def nodes(program: Json) -> Iterator[Json]:
    return (node for graph in graphs(program) for node in graph["nodes"])


def higher_order_name(node: Json) -> str | None:
    target: str = node["target"]
    return target.removeprefix(HIGHER_ORDER) if target.startswith(HIGHER_ORDER) else None


def calls_to(program: Json, *operators: str) -> Iterator[tuple[Json, Json]]:
    """The nodes that call one of these higher-order operators, each after its graph."""
    for graph in graphs(program):
        yield from ((graph, n) for n in graph["nodes"] if higher_order_name(n) in operators)


def objects(root: Any, *, skip: tuple[str, ...] = ()) -> Iterator[Json]:
    """Every JSON object under `root`, except below the keys in `skip`. Each may be edited."""
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += [item for key, item in value.items() if key not in skip]
        elif isinstance(value, (list, tuple)):
            pending += value


def variant_of(union: Json) -> str:
    (variant,) = union
    return variant


def tensor(name: str) -> Json:
    return {"as_tensor": {"name": name}}


def positional(arg: Json) -> Json:
    """An argument of a higher-order operator."""
    return {"name": "", "arg": arg}


def gather(items: list[Json]) -> Json:
    """One list argument from several single ones."""
    if all("as_tensor" in item for item in items):
        return {"as_tensors": [item["as_tensor"] for item in items]}
    if all("as_sym_int" in item or "as_int" in item for item in items):
        return {"as_sym_ints": [item.get("as_sym_int", item) for item in items]}
    return {"as_list": items}


def spread(arg: Json) -> list[Json]:
    """The inverse of `gather`."""
    ((variant, items),) = arg.items()
    if variant == "as_list":
        return list(items)
    return [item if _is_literal(item) else {variant.removesuffix("s"): item} for item in items]


def _is_literal(item: object) -> bool:
    return isinstance(item, dict) and "as_int" in item


def make_node(target: str, inputs: Mapping[str, Json], outputs: list[Json], like: Json) -> Json:
    """A new node that belongs to the same module as the node `like`."""
    stack = like.get("metadata", {}).get("nn_module_stack")
    return {
        "target": target,
        "inputs": [{"name": name, "arg": arg} for name, arg in inputs.items()],
        "outputs": outputs,
        "metadata": {} if stack is None else {"nn_module_stack": stack},
    }


def references(root: Any) -> Iterator[tuple[Json, str]]:
    """Each (object, key) under `root` that names a value of this graph, not of a subgraph."""
    for item in objects(root, skip=("as_graph", "as_value")):
        if "as_name" in item:
            yield item, "as_name"
        elif item.keys() <= {"name", "class_fqn"} and item:
            yield item, "name"


def rename_values(program: Json, graph: Json, names: Mapping[str, str]) -> None:
    """Give values of `graph` other names, wherever they are made, used or described."""
    module = program["graph_module"]
    places = [graph["inputs"], graph["outputs"]]
    places += [[node["inputs"], node["outputs"]] for node in graph["nodes"]]
    if graph is module["graph"]:
        places += [module["signature"], module["module_call_graph"]]
    found = {id(item): (item, key) for item, key in references(places)}  # Objects may be shared.
    for item, key in found.values():
        item[key] = names.get(item[key], item[key])
    for table in VALUE_TABLES:
        graph[table] = {names.get(name, name): meta for name, meta in graph[table].items()}


def fresh_names(graph: Json, also_taken: Iterable[str] = ()) -> Names:
    values = (name for table in VALUE_TABLES for name in graph.get(table, ()))
    return Names([*values, *also_taken, *(node.get("name") or "" for node in graph["nodes"])])


def label_of_json_node(node: Json) -> str:
    named = (item[key] for item, key in references(node["outputs"][:1]))
    return node_label(node.get("name") or next(named, None), node["target"])
