"""What the page says of a whole program when it opens."""

from __future__ import annotations

import math

from pt2kit.checks import Checked
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import identity_of, tensors_in, type_of
from pt2kit.syntax.sizes import symbols_in
from pt2kit.tools.display import bytes_text, printable, range_text
from pt2kit.tools.listing.shapes import Shapes


def facts_of(checked: Checked) -> list[tuple[str, str]]:
    """As `inspect` counts: tied parameters once, and each storage once."""
    model = checked.model
    kinds = {name: given.kind for name, given in checked.weight_inputs.items()}
    parameters = {
        identity_of(value): type_of(value)
        for name, value in model.state.items()
        if kinds.get(name) == "parameter"
        or (name not in kinds and getattr(value, "is_parameter", False))
    }
    count = sum(math.prod(n or 0 for n in found[1]) for found in parameters.values() if found)
    storages = {tensor.storage for _, _, value in model.entries() for tensor in tensors_in(value)}
    size = sum(storage.data.size for storage in storages if storage is not None)
    return [("Parameters", f"{count:,}"), ("Weights", bytes_text(size))]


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
