"""Upgrade steps for operators whose name or calling convention changed."""

from __future__ import annotations

from typing import Final

from pt2kit.errors import UnsupportedError
from pt2kit.schema.arguments import ATEN, HIGHER_ORDER
from pt2kit.versions import json_graph as g
from pt2kit.versions.json_graph import Json

_DEFINING_MODULES: Final = (
    "torch._higher_order_ops.",
    "torch._prims.rng_prims.",
    "torch._export.wrappers.",
)
#: Operators whose results are never nested.
_FLAT: Final = ("cond", "map_impl", "while_loop", "scan", "associative_scan", "invoke_subgraph")
_ALWAYS_TUPLES: Final = ("cond", "wrap_with_set_grad_enabled", "wrap_with_autocast")


def target_names(program: Json) -> None:
    for node in g.nodes(program):
        node["target"] = _modern_name(node["target"])
        for item in node["inputs"]:
            if operator := item["arg"].get("as_operator"):
                prefix = "" if operator.startswith("torch.") else "torch.ops."
                item["arg"]["as_operator"] = _modern_name(prefix + operator)


def _modern_name(target: str) -> str:
    module, _, name = target.rpartition(".")
    if module == "torch.ops" or target.startswith(_DEFINING_MODULES):
        return HIGHER_ORDER + name
    if module.startswith("torch.fx.experimental.") and name == "sym_sqrt":
        return "torch._sym_sqrt"
    return f"#{target[1:]}" if target.startswith("$") else target


def cpu_attention(program: Json) -> None:
    """The CPU kernel of flash attention became an operator of its own, with two results."""
    for graph in g.graphs(program):
        used = None
        for node in graph["nodes"]:
            if node["target"] != f"{ATEN}_scaled_dot_product_flash_attention.default":
                continue
            results = [output["as_tensor"]["name"] for output in node["outputs"][:2]]
            if graph["tensor_values"][results[0]]["device"]["type"] != "cpu":
                continue
            if used is None:
                uses = [graph["outputs"], *(other["inputs"] for other in graph["nodes"])]
                used = {item[key] for item, key in g.references(uses)}
            dropped = {item[key] for item, key in g.references(node["outputs"][2:])}
            if dropped & used:
                raise UnsupportedError(
                    f"{g.label_of_json_node(node)}: the program uses results that this operator "
                    "no longer gives on the CPU.",
                    "Export it again with a later torch.",
                )
            node["target"] = f"{ATEN}_scaled_dot_product_flash_attention_for_cpu.default"
            node["inputs"] = [i for i in node["inputs"] if i["name"] != "return_debug_mask"]
            node["outputs"] = node["outputs"][:2]
            for name in dropped:
                for table in g.VALUE_TABLES:
                    graph[table].pop(name, None)


def map_operands(program: Json) -> None:
    """``(body, count, *operands)`` becomes ``(body, [mapped], [others])``."""
    for _, node in g.calls_to(program, "map_impl"):
        body, count, *operands = (item["arg"] for item in node["inputs"])
        if "as_int" in count:
            mapped, others = operands[: count["as_int"]], operands[count["as_int"] :]
            node["inputs"] = [
                g.positional(arg) for arg in (body, g.gather(mapped), g.gather(others))
            ]


def loop_extras(program: Json) -> None:
    for _, node in g.calls_to(program, "while_loop"):
        if len(node["inputs"]) == 3:
            node["inputs"].append(g.positional(g.gather([])))


def empty_operands(program: Json) -> None:
    """Up to 2.3 every empty list is one of booleans."""
    for _, node in g.calls_to(program, *_FLAT):
        for item in node["inputs"]:
            if item["arg"] == {"as_bools": []}:
                item["arg"] = g.gather([])


def tuple_results(program: Json) -> None:
    """Operators that once gave a bare tensor now give a tuple of one."""
    for graph in g.graphs(program):
        bare = [
            node
            for node in graph["nodes"]
            if g.higher_order_name(node) in _ALWAYS_TUPLES
            and [g.variant_of(output) for output in node["outputs"]] == ["as_tensor"]
        ]
        if not bare:
            continue
        names, renamed = g.fresh_names(graph), {}
        for node in bare:
            # The node keeps its name, so the element needs another.
            node["name"] = node["outputs"][0]["as_tensor"]["name"]
            node["is_hop_single_tensor_return"] = False
            renamed[node["name"]] = names.fresh("getitem")
            for subgraph in g.subgraphs(node):
                subgraph["is_single_tensor_return"] = False
        g.rename_values(program, graph, renamed)


def result_flags(program: Json) -> None:
    """A tuple of results is written element by element, with a flag for a bare tensor."""
    for node in g.nodes(program):
        if (operator := g.higher_order_name(node)) is None:
            continue
        variants = [g.variant_of(output) for output in node["outputs"]]
        unflagged = node.get("is_hop_single_tensor_return") is None
        if unflagged:
            node["is_hop_single_tensor_return"] = variants == ["as_tensor"]
        if variants == ["as_tensors"] and (unflagged or operator in _FLAT):
            node["outputs"] = g.spread(node["outputs"][0])


def subgraph_operands(program: Json) -> None:
    """`invoke_subgraph` took its operands as one list until 2.8."""
    for _, node in g.calls_to(program, "invoke_subgraph"):
        if len(node["inputs"]) == 3 and g.variant_of(node["inputs"][2]["arg"]).endswith("s"):
            node["inputs"][2:] = map(g.positional, g.spread(node["inputs"][2]["arg"]))


def scan_axes(program: Json) -> None:
    """Scans now run forwards along axis 0. Anything else is done by nodes around them."""
    for graph in g.graphs(program):
        if any(
            g.higher_order_name(node) in ("scan", "associative_scan") for node in graph["nodes"]
        ):
            _Rewriter(graph).run()


class _Rewriter:
    def __init__(self, graph: Json) -> None:
        self._graph = graph
        self._metas: Json = graph["tensor_values"]
        self._names = g.fresh_names(graph)

    def run(self) -> None:
        old, self._graph["nodes"] = self._graph["nodes"], []
        for node in old:
            args = [item["arg"] for item in node["inputs"]]
            match g.higher_order_name(node), args:
                case "scan", [body, init, xs, {"as_int": axis}, {"as_bool": reverse}, extras]:
                    inputs = self._enter(node, xs, axis, reverse)
                    node["inputs"] = [g.positional(arg) for arg in (body, init, inputs, extras)]
                    # Results were always stacked along axis 0, after the carried values.
                    self._leave(node, node["outputs"][len(g.spread(init)) :], 0, reverse)
                case "associative_scan", [body, xs, {"as_int": axis}]:
                    inputs = self._enter(node, xs, axis, False)
                    node["inputs"] = [g.positional(arg) for arg in (body, inputs, g.gather([]))]
                    self._leave(node, node["outputs"], axis, False)
                case _:
                    self._graph["nodes"].append(node)

    def _enter(self, node: Json, xs: Json, axis: int, reverse: bool) -> Json:
        names = [item["as_tensor"]["name"] for item in g.spread(xs)]
        for index, name in enumerate(names):
            if axis:
                names[index] = self._like(name, "movedim", axis)
                self._move(node, name, names[index], axis, 0)
            if reverse:
                source, names[index] = names[index], self._like(names[index], "flip")
                self._flip(node, source, names[index])
        return g.gather([g.tensor(name) for name in names])

    def _leave(self, node: Json, outputs: list[Json], axis: int, reverse: bool) -> None:
        """Add the node, then undo `_enter` so that the old names keep their meaning."""
        self._graph["nodes"].append(node)
        for output in outputs if axis or reverse else ():
            name = output["as_tensor"]["name"]
            inner = output["as_tensor"]["name"] = self._like(name, "getitem", axis)
            if reverse:
                self._flip(node, inner, name)
            else:
                self._move(node, inner, name, 0, axis)

    def _like(self, name: str, stem: str, front: int = 0) -> str:
        """A new value described as `name` is, but with the axis `front` first."""
        meta = dict(self._metas[name])
        for field in ("sizes", "strides"):
            entries = list(meta[field])
            meta[field] = [entries.pop(front), *entries]
        fresh = self._names.fresh(stem)
        self._metas[fresh] = meta
        return fresh

    def _move(self, like: Json, source: str, result: str, start: int, end: int) -> None:
        inputs = {"source": {"as_int": start}, "destination": {"as_int": end}}
        self._add("movedim.int", like, source, result, inputs)

    def _flip(self, like: Json, source: str, result: str) -> None:
        self._add("flip.default", like, source, result, {"dims": {"as_ints": [0]}})

    def _add(self, operator: str, like: Json, source: str, result: str, inputs: Json) -> None:
        inputs = {"self": g.tensor(source), **inputs}
        node = g.make_node(f"torch.ops.aten.{operator}", inputs, [g.tensor(result)], like)
        self._graph["nodes"].append(node)
