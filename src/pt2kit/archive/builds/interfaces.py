"""A build's inputs and outputs as a program with no nodes, which the usual checks can take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from pt2kit.archive.builds.records import Interface
from pt2kit.archive.builds.source import Input, Source
from pt2kit.archive.model import Model, lifted_target
from pt2kit.schema import program as schema
from pt2kit.schema.codes import DTYPE_BY_CODE
from pt2kit.schema.unions import NONE, arm, leaves_of, value_name
from pt2kit.schema.values import Tensor, Value

_NUMBERS = ("as_int", "as_float", "as_bool", "as_sym_int", "as_sym_float", "as_sym_bool")


def interface_of(model: Model, source: Source) -> Interface | None:
    """None if the code was plainly compiled from some other program."""
    module = model.program.graph_module
    graph, specs = module.graph, module.signature
    inputs = [
        (spec, arg)
        for spec, arg in zip(specs.input_specs, graph.inputs, strict=True)
        if arm(spec)[0] in ("user_input", "constant_input")
    ]
    outputs = [spec["user_output"].arg for spec in specs.output_specs if "user_output" in spec]
    tensors = [graph.tensor_values[a["as_tensor"].name] for _, a in inputs if "as_tensor" in a]
    if len(outputs) != source.output_count or not (
        source.inputs is None
        or (len(tensors) == len(source.inputs) and all(map(_agrees, tensors, source.inputs)))
    ):
        return None
    interface = Interface(_signature(model.program, inputs, len(outputs)))
    interface.numbers = [place for place, arg in enumerate(outputs) if arm(arg)[0] in _NUMBERS]
    _relate_weights(interface, model, {constant.fqn for constant in source.constants})
    return interface


def bare_signature(
    graph: schema.Graph, specs: list[schema.InputSpec], output_count: int
) -> schema.Signature:
    """Give `graph` that many outputs, which stand for the code's, and return its signature."""
    graph.outputs.extend([NONE] * output_count)
    return schema.Signature(specs, [{"user_output": schema.UserValue(a)} for a in graph.outputs])


def _agrees(meta: schema.TensorMeta, compiled: Input) -> bool:
    if DTYPE_BY_CODE[meta.dtype] != compiled.dtype or len(meta.sizes) != compiled.rank:
        return False
    if compiled.device not in ("", meta.device.type):
        return False
    for dim, (size, stride) in enumerate(zip(meta.sizes, meta.strides, strict=False)):
        # The compiler may fix what the program leaves open, but not the reverse.
        if size.as_int not in (None, compiled.sizes.get(dim)):
            return False
        if size.as_int not in (0, 1) and stride.as_int not in (None, compiled.strides.get(dim)):
            return False
    return True


def _signature(
    program: schema.Program,
    inputs: list[tuple[schema.InputSpec, schema.Argument]],
    output_count: int,
) -> schema.Program:
    module, names = program.graph_module, {value_name(arg) for _, arg in inputs}
    tables: dict[str, Any] = {
        table: {name: meta for name, meta in getattr(module.graph, table).items() if name in names}
        for table in ("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values")
    }
    graph = schema.Graph(
        [arg for _, arg in inputs],
        [],
        [],
        is_single_tensor_return=False,
        custom_obj_values={},
        **tables,
    )
    signature = bare_signature(graph, [spec for spec, _ in inputs], output_count)
    call = module.module_call_graph[0].signature
    assert call is not None  # The model has passed the checks.
    calls = [schema.CallEntry("", replace(call, inputs=[], outputs=[]))]
    bare = schema.GraphModule(graph, signature, calls, {}, module.treespec_namedtuple_fields)
    return replace(program, graph_module=bare, notes=program.notes and _call_notes(program.notes))


def _call_notes(notes: schema.ProgramNotes) -> schema.ProgramNotes:
    return replace(notes, values={})


def _relate_weights(interface: Interface, model: Model, known: set[str]) -> None:
    weights = {**model.state, **model.constants}
    by_view = {_view(weights[name]): name for name in weights if name in known}
    used = {_view(weights[name]) for name in _used_weights(model)}
    for name, value in weights.items():
        if name in known:
            continue
        if _view(value) in by_view:
            interface.aliases[name] = by_view[_view(value)]
        elif _view(value) not in used:
            interface.unused.append(name)
        else:
            interface.inside.append(name)
    stated = {interface.aliases.get(name, name) for name in model.state}
    interface.optional = sorted(known - stated)
    interface.inside = [name for name in interface.inside if name in model.state]


def _view(value: Value) -> object:
    """The compiler takes weights that agree in this for one."""
    if isinstance(value, Tensor) and value.storage is not None:
        return value.storage, value.dtype, value.sizes, value.strides, value.offset
    return id(value)


def _used_weights(model: Model) -> Iterator[str]:
    module = model.program.graph_module
    arguments = [named.arg for node in module.graph.nodes for named in node.inputs]
    read = {value_name(leaf) for arg in arguments + module.graph.outputs for leaf in leaves_of(arg)}
    for kind, body in map(arm, module.signature.input_specs):
        if (target := lifted_target(kind, body)) is not None and body.arg.name in read:
            yield target
