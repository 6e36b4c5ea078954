"""Upgrade steps for schema 1, which only torch 2.1 wrote."""

from __future__ import annotations

import re
from typing import Final

from pt2kit.versions import graphs as g
from pt2kit.versions.graphs import Json

_SYMBOL: Final = re.compile(r"\bs\d+\b")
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


def _named(arm: str, arg: Json, owners: Json) -> Json:
    name = arg["as_tensor"]["name"]
    field = arm.removeprefix("gradient_to_").removesuffix("_mutation")
    return {arm: {"arg": {"name": name}, f"{field}_name": owners[name]}}


def _input_spec(arg: Json, old: Json) -> Json:
    for arm in ("parameter", "buffer"):
        if arg.get("as_tensor", {}).get("name") in old[f"inputs_to_{arm}s"]:
            return _named(arm, arg, old[f"inputs_to_{arm}s"])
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
        if all(_SYMBOL.fullmatch(symbol) for symbol in symbols):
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
            item["expr_str"] = _SYMBOL.sub(lambda m: merged.get(m[0], m[0]), item["expr_str"])


def module_stacks(program: Json) -> None:
    """``key:(path,class)`` becomes ``key,path,class``. A path stays 2.1's source expression."""
    for node in g.nodes(program):
        metadata = node["metadata"]
        if "source_fn" in metadata:
            metadata["source_fn_stack"] = metadata.pop("source_fn")
        if text := metadata.get("nn_module_stack"):
            entries = (entry.removesuffix(")") for entry in _NEXT_MODULE.split(text))
            metadata["nn_module_stack"] = ";".join(e.replace(":(", ",", 1) for e in entries)
