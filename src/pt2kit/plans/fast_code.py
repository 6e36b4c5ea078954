"""An optimized program as the code of the fast runtime, with what it expects of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from pt2kit.checks import Checked
from pt2kit.passes.layouts import was_contiguous
from pt2kit.passes.pipeline import Optimized
from pt2kit.passes.rewriter import FLOAT32, FUSED
from pt2kit.plans.encoding import Code, device_fields, encode
from pt2kit.plans.layouts import Layout
from pt2kit.plans.lowering import GraphWriter, inline_objects, lower_graph
from pt2kit.plans.schedule import Register
from pt2kit.schema.arguments import ATEN, arguments_of, value_name, value_names
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import Node, TensorMeta

#: It changes with any change to what the passes make. C++ and `verify` pass over another one's.
FAST_PLAN_VERSION: Final = 2


class ExpectedTensor(NamedTuple):
    #: Among the inputs of the code.
    place: int
    dtype: str
    #: As from `device_fields`.
    device: tuple[str, bool]
    #: For a dynamic size, minus one more than the least that it may be.
    sizes: list[int]
    must_be_contiguous: bool


class _FastWriter(GraphWriter):
    def _add_call(self, node: Node) -> Register:
        if not node.target.startswith(FUSED):
            return super()._add_call(node)
        args = arguments_of(node)
        bodies = tuple(self._body(arg["as_graph"]) for arg in args if "as_graph" in arg)
        operands = [self.argument(arg) for arg in args if "as_graph" not in arg]
        return self.builtin(node.target, *operands, bodies=bodies)


def lower_fast(
    checked: Checked, optimized: Optimized, devices: DeviceMap, layouts: Sequence[Layout] = ()
) -> bytes:
    """Make code that takes what that of `lower_program` does. `optimized` is made of `checked`."""
    graph = optimized.checked.graph
    code = lower_graph(checked, graph, devices, layouts, Code(), _FastWriter)
    places = _places(checked)
    written = [
        checked.weight_inputs[name].name for name in checked.written & checked.weight_inputs.keys()
    ]
    written += [checked.user_inputs[leaf].name for leaf in checked.written_leaves]
    return encode(
        [
            code,
            expected_tensors(checked, optimized, devices),
            sorted(places[name] for name in written),
            [places[name] for name in _linear_weights(optimized.checked) if name not in written],
            optimized.is_plain_aten,
        ]
    )


def expected_tensors(
    checked: Checked, optimized: Optimized, devices: DeviceMap
) -> list[ExpectedTensor]:
    places = _places(checked)
    expected = []
    for given in checked.inputs:
        meta = given.description
        if isinstance(meta, TensorMeta) and given.name in places:
            dynamic = -1 - optimized.least_size
            sizes = [dynamic if size.as_int is None else size.as_int for size in meta.sizes]
            dtype = DTYPE_BY_CODE[meta.dtype].name
            device = device_fields(meta.device, devices)
            is_strict = optimized.needs_layouts and was_contiguous(meta)
            expected.append(ExpectedTensor(places[given.name], dtype, device, sizes, is_strict))
    return expected


def _places(checked: Checked) -> dict[str, int]:
    weights = checked.weight_inputs.values()
    first_leaf = len(weights) + len(inline_objects(checked))
    places = {given.name: place for place, given in enumerate(weights)}
    return places | {given.name: at for at, given in enumerate(checked.user_inputs, first_leaf)}


def _linear_weights(checked: Checked) -> list[str]:
    """List the weights that linear layers take, and that nothing but an embedding reads besides."""
    linear = set[str]()
    other = set(value_names(checked.graph.outputs))
    for node in checked.graph.nodes:
        args = {named.name: named.arg for named in node.inputs}
        if node.target == f"{FUSED}linear":
            name = value_name(args.pop("weight")) or ""
            (linear if checked.graph.tensor_values[name].dtype == FLOAT32 else other).add(name)
        elif node.target == f"{ATEN}embedding.default":
            del args["weight"]
        other.update(value_names(args.values()))
    weights = (given.name for given in checked.weight_inputs.values())
    return [name for name in weights if name in linear and name not in other]
