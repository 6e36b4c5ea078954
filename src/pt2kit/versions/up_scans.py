"""The upgrade step for 2.6's scans, which took an axis and a direction as arguments."""

from __future__ import annotations

from pt2kit.versions import graphs as g
from pt2kit.versions.graphs import Json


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
        self._names = g.Names(graph)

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
