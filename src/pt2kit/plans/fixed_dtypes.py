"""Finds what ties a graph to a dtype that it was traced with.

Tracing turns ``x.to(weight.dtype)`` and ``torch.finfo(x.dtype).min`` into constants. With tensors
of another dtype, the eager model would use other constants and the graph would not.
"""

from __future__ import annotations

import math
import re
from typing import Final

from pt2kit.checks import Checked
from pt2kit.schema.arguments import (
    ATEN,
    arguments_of,
    label_of_node,
    leaves_of,
    tensors_among,
    value_name,
    variant,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DType
from pt2kit.schema.program import Graph, Node, TensorMeta

#: The bits of the exponent and of the mantissa.
_FLOAT_BITS: Final = {
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "float32": (8, 23),
    "float64": (11, 52),
    "complex32": (5, 10),
    "complex64": (8, 23),
    "complex128": (11, 52),
}
#: What export calls a tensor that ``forward`` makes from Python numbers.
_LITERAL: Final = r"(^|\.)_?(lifted_tensor|tensor_constant)"
#: What such a tensor goes through first. One that the model only holds has such a name too.
_COPIES: Final = (f"{ATEN}lift_fresh", f"{ATEN}clone.")
_BIT_VIEWS: Final = (f"{ATEN}view.dtype", f"{ATEN}view_copy.dtype")


def what_fixes(checked: Checked, dtype: DType) -> str | None:
    """Find a node that holds only while the tensors traced as `dtype` have it, and say why."""
    literals = {
        given.name
        for name, given in checked.weight_inputs.items()
        if re.search(_LITERAL, name)
        and isinstance(given.description, TensorMeta)
        and given.description.dtype == dtype.code
    }
    for graph in checked.graphs():
        for node in graph.nodes:
            if reason := _reason(node, graph, dtype, literals):
                return f"{label_of_node(node)} {reason}"
    return None


def _reason(node: Node, graph: Graph, dtype: DType, literals: set[str]) -> str | None:
    if node.target in _BIT_VIEWS:
        viewed = tensors_among(arguments_of(node), graph)
        if any(meta.dtype == dtype.code for meta in viewed):
            return f"reads the bits of a {dtype.name} tensor"
    # Narrower integers lose nothing by a cast to the widest, in which torch keeps all indices.
    is_lossless = dtype.name == "int64"
    for named in node.inputs:
        for leaf in leaves_of(named.arg):
            key, value = variant(leaf)
            if key == "as_scalar_type" and DTYPE_BY_CODE[value] == dtype and not is_lossless:
                return f"names {dtype.name}"
            if value_name(leaf) in literals and node.target.startswith(_COPIES) and not is_lossless:
                return f"takes a constant of {dtype.name}"
            is_operand = key in ("as_int", "as_float") and named.name not in ("start", "end")
            if is_operand and _is_limit(float(value) if key == "as_float" else value, dtype):
                return f"takes {value}, a limit of {dtype.name}"
    return None


def _is_limit(number: float, dtype: DType) -> bool:
    """Whether `number` is one of ``finfo`` or ``iinfo``, or was plainly worked out from one."""
    if dtype.kind in ("int", "uint"):
        count = 1 << (8 * dtype.itemsize - (dtype.kind == "int"))
        return number in (count - 1, -count)
    if dtype.name not in _FLOAT_BITS or not math.isfinite(number) or not number:
        return False
    exponent, mantissa = _FLOAT_BITS[dtype.name]
    bias = 2 ** (exponent - 1) - 1
    eps = 2.0**-mantissa
    limits = [eps, 2.0 ** (1 - bias), 2.0**bias * (2 - eps)]  # eps, tiny and max.
    size = abs(number)
    if size in (*limits, 1 - eps, 1 + eps):
        return True
    if mantissa < 23:  # The multiples of its eps are everyday numbers.
        return size == limits[-1] / 2
    derived = [function(limit) for limit in limits for function in (math.sqrt, math.log)]
    ratios = [ratio for limit in limits for ratio in (size / limit, limit / size)]
    is_multiple = any(1 <= ratio <= 100 and math.isclose(ratio, round(ratio)) for ratio in ratios)
    return is_multiple or any(math.isclose(size, abs(value)) for value in derived)
