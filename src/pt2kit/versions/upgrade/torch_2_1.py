"""Upgrade steps for schema 1, which only torch 2.1 wrote."""

from __future__ import annotations

import base64
import io
import re
from typing import Final

from pt2kit.container import open_container
from pt2kit.errors import UnsupportedError
from pt2kit.limits import Limits
from pt2kit.schema.arguments import Names
from pt2kit.schema.dtypes import STRIDED
from pt2kit.schema.values import Storage, Tensor
from pt2kit.syntax.pickle_reader import read_pickle
from pt2kit.versions import json_graph as g
from pt2kit.versions.json_graph import Json

_OLD_SYMBOL: Final = re.compile(r"\bs\d+\b")
_NEXT_MODULE: Final = re.compile(r";(?=\w+:\()")


def plain_values(program: Json) -> None:
    """Unwrap tensor descriptions, and give hints and symbolic booleans their later form."""
    program.pop("example_inputs", None)  # Declared, but never filled.
    for graph in g.graphs(program):
        graph["tensor_values"] = {k: v["meta"] for k, v in graph["tensor_values"].items()}
        for item in g.objects([graph["tensor_values"], graph["sym_int_values"]]):
            if "expr_str" in item and isinstance(item.get("hint"), int):
                item["hint"] = {"as_int": item["hint"]}
        for value in graph["sym_bool_values"].values():
            if "as_expr" in value:
                value["as_expr"] = {"expr_str": value["as_expr"], "hint": None}


def signature_specs(program: Json) -> None:
    """Turn the signature's maps into one spec for each input and output."""
    module = program["graph_module"]
    old, graph = module["signature"], module["graph"]
    mutations = len(old["buffers_to_mutate"])
    results = mutations + len(old["user_outputs"])
    outputs = graph["outputs"]
    module["signature"] = {
        "input_specs": [_input_spec(arg, old) for arg in graph["inputs"]],
        "output_specs": [
            *(
                _named("buffer_mutation", arg, old["buffers_to_mutate"])
                for arg in outputs[:mutations]
            ),
            *({"user_output": {"arg": arg}} for arg in outputs[mutations:results]),
            *(_gradient_spec(arg, old["backward_signature"]) for arg in outputs[results:]),
        ],
    }


def _named(variant: str, arg: Json, owners: Json) -> Json:
    name = arg["as_tensor"]["name"]
    field = variant.removeprefix("gradient_to_").removesuffix("_mutation")
    return {variant: {"arg": {"name": name}, f"{field}_name": owners[name]}}


def _input_spec(arg: Json, old: Json) -> Json:
    for variant in ("parameter", "buffer"):
        if arg.get("as_tensor", {}).get("name") in old[f"inputs_to_{variant}s"]:
            return _named(variant, arg, old[f"inputs_to_{variant}s"])
    return {"user_input": {"arg": arg}}


def _gradient_spec(arg: Json, backward: Json) -> Json:
    is_parameter = arg["as_tensor"]["name"] in backward["gradients_to_parameters"]
    kind = "parameter" if is_parameter else "user_input"
    return _named(f"gradient_to_{kind}", arg, backward[f"gradients_to_{kind}s"])


def equal_dimensions(program: Json) -> None:
    """Give input dimensions that were declared equal one symbol, as later releases do."""
    graph, ranges = program["graph_module"]["graph"], program["range_constraints"]
    groups: dict[str, list[str]] = {}
    for pair in program.pop("equality_constraints", ()):
        sizes = [graph["tensor_values"][name]["sizes"][axis] for name, axis in pair]
        symbols = [size.get("as_expr", {}).get("expr_str", "") for size in sizes]
        if all(_OLD_SYMBOL.fullmatch(symbol) for symbol in symbols):
            small, large = sorted((groups.setdefault(s, [s]) for s in symbols), key=len)
            if small is not large:
                large += small
                groups.update(dict.fromkeys(small, large))
    merged = {symbol: group[0] for symbol, group in groups.items() if symbol != group[0]}
    for symbol, kept in merged.items():
        if bounds := ranges.pop(symbol, None):
            shared = ranges.setdefault(kept, bounds)
            shared["min_val"] = max(shared["min_val"], bounds["min_val"])
            shared["max_val"] = min(shared["max_val"], bounds["max_val"])
    for item in g.objects(graph) if merged else ():
        if isinstance(item.get("expr_str"), str):
            item["expr_str"] = _OLD_SYMBOL.sub(lambda m: merged.get(m[0], m[0]), item["expr_str"])


def module_stacks(program: Json) -> None:
    """``key:(path,class)`` becomes ``key,path,class``. A path stays 2.1's source expression."""
    for node in g.nodes(program):
        metadata = node["metadata"]
        if "source_fn" in metadata:
            metadata["source_fn_stack"] = metadata.pop("source_fn")
        if text := metadata.get("nn_module_stack"):
            entries = (entry.removesuffix(")") for entry in _NEXT_MODULE.split(text))
            metadata["nn_module_stack"] = ";".join(e.replace(":(", ",", 1) for e in entries)


def lift_literals(program: Json, limits: Limits, where: str) -> dict[str, bytes]:
    """Make the literal tensors of every graph inputs, and return their pickles by name."""
    module, blobs = program["graph_module"], dict[str, bytes]()
    names = Names(name for graph in g.graphs(program) for name in graph["tensor_values"])
    lifted = _lift(module["graph"], names, blobs, limits, where)
    specs = module["signature"]["input_specs"]
    at = next((i for i, spec in enumerate(specs) if "user_input" in spec), len(specs))
    module["graph"]["inputs"][at:at] = map(g.tensor, lifted)
    module["graph"]["tensor_values"].update(lifted)
    specs[at:at] = [
        {"tensor_constant": {"arg": {"name": name}, "tensor_constant_name": name[2:]}}
        for name in lifted
    ]
    return {name[2:]: blob for name, blob in blobs.items()}


def _lift(graph: Json, names: Names, blobs: dict[str, bytes], limits: Limits, where: str) -> Json:
    """Describe the literals that `graph` and its subgraphs need, by their new names."""
    needed, renamed = {}, {}
    for old, text in graph.pop("constants", {}).items():
        name = renamed[old] = names.fresh("c_lifted_tensor")
        blobs[name] = base64.b64decode(text, validate=True)
        needed[name] = _describe_literal(blobs[name], limits, f"{where}: a literal tensor")
    for node in graph["nodes"]:
        for item, key in g.references(node["inputs"]) if renamed else ():
            item[key] = renamed.get(item[key], item[key])
        inner = {}
        for subgraph in g.subgraphs(node):
            inner.update(_lift(subgraph, names, blobs, limits, where))
        if inner:
            _pass_in(node, inner)
            needed.update(inner)
    return needed


def _describe_literal(blob: bytes, limits: Limits, where: str) -> Json:
    """The graph has no description of a literal, so one is read from its pickle."""
    with open_container(io.BytesIO(blob), limits=limits) as container:
        parts = {name.partition("/")[2]: member for name, member in container.members.items()}
        limits.enforce("json_bytes", parts["data.pkl"].size, where)
        data = parts["data.pkl"].read()
        value = read_pickle(data, lambda key: Storage(parts[f"data/{key}"]), limits, where)
    if not isinstance(value, Tensor):
        raise ValueError("a literal is not a tensor")
    return {
        "dtype": value.dtype.code,
        "sizes": [{"as_int": size} for size in value.sizes],
        "requires_grad": value.requires_grad,
        "device": {"type": value.device.type, "index": value.device.index},
        "strides": [{"as_int": stride} for stride in value.strides],
        "storage_offset": {"as_int": value.offset},
        "layout": STRIDED,
    }


def _pass_in(node: Json, literals: Json) -> None:
    """Hand literals to the subgraphs of a node. Both operators end with a list of extras."""
    if g.higher_order_name(node) not in ("cond", "map_impl") or len(node["inputs"]) > 4:
        raise UnsupportedError(
            f"{g.label_of_json_node(node)} has a literal tensor in its body, and takes no extra "
            "inputs.",
            "Export the program again with a later torch.",
        )
    extras = node["inputs"][-1]
    extras["arg"] = g.gather([*g.spread(extras["arg"]), *map(g.tensor, literals)])
    for subgraph in g.subgraphs(node):
        subgraph["inputs"] += map(g.tensor, literals)
        subgraph["tensor_values"].update(literals)
