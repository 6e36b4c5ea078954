"""A checked program to the code that the C++ runtime executes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, Final

from pt2kit.checks import Checked
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.plans.encoding import (
    CHOSEN_LATER,
    Code,
    RoutineWriter,
    Unplannable,
    constant_form,
    device_fields,
    tag,
    torch_constant,
)
from pt2kit.plans.guard_steps import add_guard, are_apart, require_apart
from pt2kit.plans.higher_order import NO_SUCH_OPERATOR, add_operator_call, add_subgraph_call
from pt2kit.plans.layouts import Layout
from pt2kit.plans.operators import Operator, OperatorWriter
from pt2kit.plans.schedule import GraphSchedule, Register, first_registers
from pt2kit.plans.unused_nodes import without_unused_nodes
from pt2kit.plans.wiring import Wiring
from pt2kit.schema.arguments import (
    HIGHER_ORDER,
    SYMBOLIC_VARIANTS,
    arguments_of,
    items_of,
    label_of_node,
    leaves_in,
    leaves_of,
    value_name,
    variant,
)
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_CODE, LAYOUTS, MEMORY_FORMATS
from pt2kit.schema.manifest import Table
from pt2kit.schema.program import FORM_OF, Argument, Graph, NamedArgument, Node, Subgraph
from pt2kit.schema.tagged import from_tagged

_IN_PYTHON: Final = Remedy("Run it with {runtime}.", runtime="python")
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge xor invert"
_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan log2"
#: A graph's plain functions, to the builtins that compute them.
_BUILTINS: Final = {
    **{f"_operator.{name}": name for name in f"{_ARITHMETIC} lshift rshift getitem".split()},
    **{f"_operator.{name}_": name for name in ("and", "or", "not")},
    **{f"math.{name}": name for name in ("ceil", "floor", "trunc")},
    **{f"builtins.{name}": name for name in ("round", "abs", "min", "max")},
    **{f"torch.sym_{name}": name for name in ("float", "ite", "not", "sqrt")},
    **{f"torch._sym_{name}": name for name in _MATH.split()},
    **{f"torch.sym_{name}": f"sym_{name}" for name in ("max", "min")},
    "torch.sym_int": "trunc",
    "torch.fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless": "trunc",
}
#: The constants that reach the caller as what they were. A dtype would be a number.
_RETURNABLE: Final = frozenset(
    f"as_{kind}" for kind in ("none", "int", "float", "bool", "string", "complex")
)
#: A record of those plans, which must never change. `checks.effects` decides for today's.
_DROPPED_FROM_FIRST_PLANS: Final = """add alias arange cat clone contiguous cos eq expand ge gt le
    linear lt matmul mul ne permute reshape select sin slice squeeze sub tanh to transpose
    unsqueeze view where"""


@contextmanager
def refusing(where: str, place: str) -> Iterator[None]:
    try:
        yield
    except Unplannable as error:
        raise _refusal(where, place, error) from None


def _refusal(where: str, place: str, error: Unplannable) -> UnsupportedError:
    return UnsupportedError(f"{where}: {place}: the C++ runtime {error}.", _IN_PYTHON)


def inline_objects(checked: Checked) -> list[tuple[Table, str]]:
    """List what the graph's own nodes take from the model's tables, though it is no input."""
    unlisted = checked.model.constants.keys() - checked.weight_inputs.keys()
    if not (checked.model.objects or unlisted):
        return []
    found: dict[tuple[Table, str], None] = {}
    for node in checked.graph.nodes:
        for leaf in leaves_in(arguments_of(node)):
            if "as_object" in leaf:
                found["objects", leaf["as_object"].key] = None
            elif "as_custom_obj" in leaf and leaf["as_custom_obj"].name in unlisted:
                found["constants", leaf["as_custom_obj"].name] = None
    return list(found)


def lower_program(checked: Checked, devices: DeviceMap, layouts: Sequence[Layout] = ()) -> bytes:
    """Make code that takes the weights that are inputs, the `inline_objects`, and then the leaves.

    It brings the leaves to these `layouts` first, and leaves out the nodes that nothing needs.
    """
    graph = without_unused_nodes(checked).graph
    return lower_graph(checked, graph, devices, layouts, Code())


def lower_as_traced(checked: Checked, devices: DeviceMap) -> bytes:
    """Make the code byte for byte as the first stored plans have it, for `verify`."""
    droppable = [f"aten::{name}" for name in _DROPPED_FROM_FIRST_PLANS.split()]
    return lower_graph(checked, checked.graph, devices, (), Code(droppable))


def lower_graph(
    checked: Checked,
    graph: Graph,
    devices: DeviceMap,
    layouts: Sequence[Layout],
    code: Code,
    writer: type[GraphWriter] | None = None,
) -> bytes:
    """Make the code of a program from `graph`, which computes what its own does."""
    refuse_process_indices(checked)
    weights = list(checked.weight_inputs)
    inline = inline_objects(checked)
    slots = first_registers(len(weights) + len(inline) + len(checked.user_inputs))
    objects = dict(zip(inline, slots[len(weights) :], strict=False))
    main = (writer or GraphWriter)(code, len(slots), checked, devices, objects)
    wiring = Wiring(checked, weights)
    for output in wiring.returned:
        with refusing(checked.model.where, output.label):
            for leaf in leaves_of(output.arg):
                kind, value = variant(leaf)
                if kind not in _RETURNABLE and (
                    kind == "as_named_constant" or value_name(leaf) is None
                ):
                    raise Unplannable(f"cannot return the constant {quote(value)}")
                constant_form(value if kind == "as_int" else None)

    def update(target: Register, source: Register) -> None:
        main.node = ""
        main.operator(Operator("torch.ops.aten.copy_.default"), [target, source], {})

    leaves = slots[len(weights) + len(inline) :]
    with refusing(checked.model.where, "its outputs"):
        written = checked.written_leaves if layouts else []
        conformed = _conformed(main, leaves, layouts)
        for place in written:
            was_apart = are_apart(main, leaves, place)
            is_kept = main.builtin("eq", was_apart, are_apart(main, conformed, place))
            require_apart(main, is_kept, checked.user_inputs[place].label)
        results = wiring.call(
            lambda *inputs: main.add_graph(graph, inputs),
            update,
            slots[: len(weights)],
            conformed,
        )
        main.node = ""
        for place in written:
            if conformed[place] != leaves[place]:
                main.builtin("write_back", leaves[place], conformed[place])
        main.close(tuple(results))
    return main.code.encoded()


def _conformed(
    writer: RoutineWriter, leaves: list[Register], layouts: Sequence[Layout]
) -> list[Register]:
    conformed = list(leaves)
    places = dict(enumerate(leaves))
    for layout in layouts:
        strides = layout.strides and [add_guard(writer, one, places) for one in layout.strides]
        offset = layout.offset and add_guard(writer, layout.offset, places)
        tensor = leaves[layout.leaf]
        conformed[layout.leaf] = writer.builtin("in_layout", tensor, strides, offset, layout.label)
    return conformed


class GraphWriter(OperatorWriter, GraphSchedule):
    def __init__(
        self,
        code: Code,
        input_count: int,
        checked: Checked,
        devices: DeviceMap,
        objects: Mapping[tuple[Table, str], Register],
    ) -> None:
        super().__init__(code, input_count)
        self._checked = checked
        self._devices = devices
        self._objects = objects
        #: The number of the routine of each subgraph, by its name.
        self._bodies: dict[str, int] = {}

    def add_call(self, node: Node) -> Register:
        self.node = node.name or (node.outputs and value_name(node.outputs[0])) or ""
        try:
            return self._add_call(node)
        except Unplannable as error:
            raise _refusal(self._checked.model.where, label_of_node(node), error) from None

    def _add_call(self, node: Node) -> Register:
        is_higher_order = node.target.startswith(HIGHER_ORDER)
        if is_higher_order and (call := subgraph_call(node)):
            settings = [self._named_argument(node, named) for named in call.settings]
            bodies = tuple(map(self._body, call.graphs))
            if (operator := node.metadata.get(FORM_OF)) is not None and call.name == "wrap":
                operands = map(self.argument, call.shared)
                return self.builtin("operator_form", operator, *operands, bodies=bodies)
            return add_subgraph_call(self, call, settings, bodies, self.argument)
        values = [self._named_argument(node, named) for named in node.inputs]
        if is_higher_order:
            return add_operator_call(self, node, values)
        if node.target.startswith("torch.ops."):
            by_name = {named.name: value for named, value in zip(node.inputs, values, strict=True)}
            if len(by_name) != len(values) or "" in by_name:
                raise Unplannable("needs one name for each argument of an operator")
            return self.operator(Operator(node.target), [], by_name)
        if any("as_tensor" in named.arg for named in node.inputs):
            raise Unplannable("has no Python functions of tensors")
        if node.target == "torch.sym_sum":
            terms = values[0] if len(values) == 1 and type(values[0]) in (list, tuple) else values
            return reduce(partial(self.builtin, "add"), terms, self.builtin("pos", 0))
        if node.target not in _BUILTINS:
            raise Unplannable("does not have this Python function")
        match _BUILTINS[node.target], *values:
            case "round", number, None:
                return self.builtin("round", number)
            case "round", _, int(digits) if digits < 0:
                raise Unplannable("cannot round to a negative number of digits")
            case "round", number, digits:
                return self.builtin("round_to_digits", number, digits)
        return self.builtin(_BUILTINS[node.target], *values)

    def _named_argument(self, node: Node, named: NamedArgument) -> Any:
        if "as_string" not in named.arg:
            return self.argument(named.arg)
        saved = named.arg["as_string"]
        placed = self._devices.text(node, named)
        follows = placed == CHOSEN_LATER.type != saved
        return tag("device", (saved, True)) if follows else placed

    def argument(self, arg: Argument) -> Any:
        key, value = variant(arg)
        if (name := value_name(arg)) is not None:
            return self.values[name] if name in self.values else self._object("constants", name)
        if (items := items_of(arg)) is not None:
            return (tuple if key == "as_tuple" else list)(map(self.argument, items))
        if key in SYMBOLIC_VARIANTS or key == "as_optional_tensor":
            return self.argument(value)
        match key:
            case "as_int" | "as_bool" | "as_string":
                return value
            case "as_none":
                return None
            case "as_float":
                return float(value)
            case "as_complex":
                return tag("complex", (float(value.real), float(value.imag)))
            case "as_scalar_type":
                return torch_constant(DTYPE_BY_CODE[value].name)
            case "as_layout":
                return torch_constant(LAYOUTS[value])
            case "as_memory_format":
                return torch_constant(MEMORY_FORMATS[value])
            case "as_device":
                return tag("device", device_fields(value, self._devices))
            case "as_string_to_argument":
                return {name: self.argument(item) for name, item in value.items()}
            case "as_dict":
                pairs = [(self.argument(name), self.argument(item)) for name, item in value]
                if all(type(name) in (int, str) for name, _ in pairs):
                    return dict(pairs)
            case "as_value":
                return from_tagged(value, self._checked.limits, self._checked.model.where)
            case "as_node":
                return self.argument(value.value)
            case "as_object":
                return self._object("objects", value.key)
            case "as_operator":
                return Operator(value)
            case "as_graph":
                raise Unplannable(NO_SUCH_OPERATOR)
        raise Unplannable(f"has no such {key.removeprefix('as_')} as an argument")

    def _object(self, table: Table, name: str) -> Register:
        if (table, name) not in self._objects:
            raise Unplannable(f"cannot reach the object {quote(name)} from a subgraph")
        return self._objects[table, name]

    def _body(self, subgraph: Subgraph) -> int:
        if subgraph.name not in self._bodies:
            count = len(subgraph.graph.inputs)
            inner = type(self)(self.code, count, self._checked, self._devices, {})
            result = inner.add_graph(subgraph.graph, first_registers(count))
            self._bodies[subgraph.name] = inner.close(result)
        return self._bodies[subgraph.name]
