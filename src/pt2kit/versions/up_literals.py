"""The tensors that torch 2.1 kept inside its graphs become inputs, as in later releases."""

from __future__ import annotations

import base64
import io
from typing import Final

from pt2kit.container import open_container
from pt2kit.errors import UnsupportedError
from pt2kit.limits import Limits
from pt2kit.schema.codes import STRIDED
from pt2kit.schema.values import Storage, Tensor
from pt2kit.syntax.pickle_reader import read_pickle
from pt2kit.versions import graphs as g
from pt2kit.versions.graphs import Json

_WHERE: Final = "a literal tensor"


def lift_literals(program: Json, limits: Limits) -> dict[str, bytes]:
    """Make the literal tensors of every graph inputs, and return their pickles by name."""
    module, blobs = program["graph_module"], dict[str, bytes]()
    names = g.Names({"nodes": []}, (n for x in g.graphs(program) for n in x["tensor_values"]))
    lifted = _lift(module["graph"], names, blobs, limits)
    specs = module["signature"]["input_specs"]
    at = next((i for i, spec in enumerate(specs) if "user_input" in spec), len(specs))
    module["graph"]["inputs"][at:at] = map(g.tensor, lifted)
    module["graph"]["tensor_values"].update(lifted)
    specs[at:at] = [
        {"tensor_constant": {"arg": {"name": name}, "tensor_constant_name": name[2:]}}
        for name in lifted
    ]
    return {name[2:]: blob for name, blob in blobs.items()}


def _lift(graph: Json, names: g.Names, blobs: dict[str, bytes], limits: Limits) -> Json:
    """Describe the literals that `graph` and its subgraphs need, by their new names."""
    needed, renamed = {}, {}
    for old, text in graph.pop("constants", {}).items():
        name = renamed[old] = names.fresh("c_lifted_tensor")
        blobs[name] = base64.b64decode(text, validate=True)
        needed[name] = _describe(blobs[name], limits)
    for node in graph["nodes"]:
        for item, key in g.references(node["inputs"]) if renamed else ():
            item[key] = renamed.get(item[key], item[key])
        inner = {}
        for subgraph in g.subgraphs(node):
            inner.update(_lift(subgraph, names, blobs, limits))
        if inner:
            _pass_in(node, inner)
            needed.update(inner)
    return needed


def _describe(blob: bytes, limits: Limits) -> Json:
    """The graph has no description of a literal, so one is read from its pickle."""
    with open_container(io.BytesIO(blob), limits=limits) as container:
        parts = {name.partition("/")[2]: member for name, member in container.members.items()}
        limits.enforce("json_bytes", parts["data.pkl"].size, _WHERE)
        data = parts["data.pkl"].read()
        value = read_pickle(data, lambda key: Storage(parts[f"data/{key}"]), limits, _WHERE)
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
            f"{g.describe(node)} has a literal tensor in its body, and takes no extra inputs. "
            "Export the program again with a later torch."
        )
    extras = node["inputs"][-1]
    extras["arg"] = g.gather([*g.spread(extras["arg"]), *map(g.tensor, literals)])
    for subgraph in g.subgraphs(node):
        subgraph["inputs"] += map(g.tensor, literals)
        subgraph["tensor_values"].update(literals)
