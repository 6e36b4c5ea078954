"""What the page says of a whole program when it opens."""

from __future__ import annotations

from pt2kit.checks import Checked
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.sizes import symbols_in
from pt2kit.tools.display import bytes_text, printable, range_text
from pt2kit.tools.inspect.summary import parameter_count, stored_bytes, summarise_weights
from pt2kit.tools.listing.shapes import Shapes


def facts_of(checked: Checked) -> list[tuple[str, str]]:
    count = parameter_count(checked.model, summarise_weights(checked))
    return [("Parameters", f"{count:,}"), ("Weights", bytes_text(stored_bytes(checked.model)))]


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
