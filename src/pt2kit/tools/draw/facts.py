"""What the page says of a whole program when it opens, and of the weights in each module."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import accumulate

from pt2kit.checks import Checked
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import identity_of
from pt2kit.syntax.sizes import symbols_in
from pt2kit.tools.display import bytes_text, printable, range_text
from pt2kit.tools.draw.boxes import Box, SceneValue
from pt2kit.tools.inspect.summary import WeightInfo, stored_bytes, summarise_weights
from pt2kit.tools.listing.shapes import Shapes


class WeightSizes:
    """The weights that each module owns, with tied ones counted once."""

    def __init__(self, checked: Checked) -> None:
        self._model = checked.model
        values = checked.model.weights()
        self._owned = defaultdict[str, dict[object, WeightInfo]](dict)
        for weight in summarise_weights(checked):
            value = values.get(weight.name, values.get(f"{weight.name}_{weight.dtype}"))
            parts = printable(weight.name).split(".")
            for path in ("", *accumulate(parts, lambda path, part: f"{path}.{part}")):
                self._owned[path][identity_of(value)] = weight
        self._totals: dict[frozenset[str], dict[str, tuple[int, int]]] = {}

    def facts(self) -> list[tuple[str, str]]:
        rows = {"Parameters": "0"} | dict(self._rows(frozenset({""})))
        return [*rows.items(), ("Weights", bytes_text(stored_bytes(self._model)))]

    def show(self, box: Box, values: list[SceneValue]) -> frozenset[str]:
        """Write the sizes in each module and group. Return the paths that `box` counts for."""
        paths = frozenset[str]().union(*(self.show(child, values) for child in box.children))
        if box.module and box.cls:
            paths = frozenset({box.module})
        elif not box.children:
            taken = (values[n] for _, term in box.args for n in term if isinstance(n, int))
            return frozenset(value.name for value in taken if value.is_weight)
        if not box.facts and box.kind != "checks":
            box.details += self._rows(paths)
            for kind, (count, size) in self._total(paths).items():
                what = f"{_short(count)} parameters, " if kind == "parameter" else f"{kind}s "
                box.lines.append(what + bytes_text(size))
        if box.kind == "layers":
            layers = (one for one in box.children if one.kind == "group" and one.module)
            counts = {layer.title: self._count(layer.module) for layer in layers}
            if max(counts.values()) > min(counts.values()):
                largest = max(counts, key=counts.__getitem__)
                box.lines.append(f"largest: {largest}, {_short(counts[largest])}")
        return paths

    def _count(self, path: str) -> int:
        return self._total(frozenset({path})).get("parameter", (0, 0))[0]

    def _rows(self, paths: frozenset[str]) -> list[tuple[str, str]]:
        totals = self._total(paths).items()
        return [(f"{kind.title()}s", f"{n:,} in {bytes_text(size)}") for kind, (n, size) in totals]

    def _total(self, paths: frozenset[str]) -> dict[str, tuple[int, int]]:
        """Count the elements and the bytes of each kind of weight."""
        if paths not in self._totals:
            weights = {key: one for path in paths for key, one in self._owned[path].items()}
            total = self._totals[paths] = {}
            for kind in ("parameter", "buffer", "constant"):
                if own := [w for w in weights.values() if w.kind == kind and w.shape is not None]:
                    count = sum(math.prod(weight.shape or ()) for weight in own)
                    total[kind] = count, sum(weight.bytes for weight in own)
        return self._totals[paths]


def _short(count: int) -> str:
    """Such as ``1.77M``."""
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= 0.9995 * size:
            return f"{float(f'{count / size:.3g}'):g}{unit}"
    return str(count)


def ranges_of(shapes: Shapes) -> list[tuple[str, str]]:
    """The dynamic sizes of the inputs."""
    checked = shapes.checked
    metas = (given.description for given in checked.user_inputs)
    numbers = (
        n for meta in metas for n in (meta.sizes if isinstance(meta, TensorMeta) else [meta])
    )
    sizes = (checked.sizes[n.as_expr.expr_str] for n in numbers if n is not None and n.as_expr)
    symbols = {symbol for size in sizes for symbol in symbols_in(size)}
    return [
        (printable(shapes.expression(size)), range_text(low, high))
        for size, low, high in checked.ranges
        if not symbols.isdisjoint(symbols_in(size))
    ]
