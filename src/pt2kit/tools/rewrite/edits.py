"""The changes that `convert` can make to programs. Each leaves them to be checked again."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.checks.unused import unused_weights
from pt2kit.schema.arguments import arguments_of, graphs_in, leaves_in
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.program import Device, Graph, TensorMeta
from pt2kit.schema.tagged import from_tagged, to_tagged
from pt2kit.schema.values import Fake, Object, Tensor, Value, Wrapper, walk
from pt2kit.syntax.subclass_pickles import device_object, pickled_state


def drop_unused_weights(checked: Checked) -> None:
    model, graph, unused = checked.model, checked.graph, unused_weights(checked)
    kept = [given.position for given in checked.inputs if given.target not in unused]
    signature = model.program.graph_module.signature
    signature.input_specs = [signature.input_specs[position] for position in kept]
    graph.inputs = [graph.inputs[position] for position in kept]
    tables: list[dict[str, Value]] = [graph.tensor_values, graph.custom_obj_values]
    tables += [graph.notes.metadata, graph.notes.values] if graph.notes else []
    for given in (given for given in checked.inputs if given.target in unused):
        for table in tables:
            table.pop(given.name, None)
    for name in unused:
        model.state.pop(name, None)
        model.constants.pop(name, None)
    model.writes = model.writes and [name for name in model.writes if name not in unused]


def move_programs(programs: Iterable[Checked], devices: DeviceMap) -> None:
    values: list[Value] = []
    for checked in programs:
        values += [checked.model.samples, *(value for _, _, value in checked.model.entries())]
        forms = notes.forms if (notes := checked.model.program.notes) else []
        for graph in (*graphs_in(checked.graph), *(g for f in forms for g in (f.call, f.body))):
            _move_graph(graph, checked, devices)
    _move_values(values, devices)


def _move_graph(graph: Graph, checked: Checked, devices: DeviceMap) -> None:
    graph.tensor_values = {name: _moved(m, devices) for name, m in graph.tensor_values.items()}
    for node in graph.nodes:
        node.inputs = devices.with_texts(node).inputs
        for leaf in leaves_in(arguments_of(node)):
            if "as_device" in leaf:
                leaf["as_device"] = devices(leaf["as_device"])
    if graph.notes is None:
        return
    for exact in graph.notes.values.values():
        if "val" in exact:
            example = from_tagged(exact["val"], checked.limits, checked.model.where)
            _move_values(example, devices)
            exact["val"] = to_tagged(example)


def _moved(meta: TensorMeta, devices: DeviceMap) -> TensorMeta:
    return replace(meta, device=devices(meta.device))


def _move_values(values: Value, devices: DeviceMap) -> None:
    # Each record once, or a tied weight would swap two devices and swap them back.
    for record in {id(part): part for part in walk(values)}.values():
        if isinstance(record, Tensor):
            record.device = devices(record.device)
        elif isinstance(record, (Fake, Wrapper)):
            record.meta = _moved(record.meta, devices)
        elif pickled_state(record) is not None:
            match record.args:
                case (empty, cls, (*head, Object(_, (str(kind), *index)), last), state):
                    device = device_object(devices(Device(kind, *index[:1])))
                    record.args = empty, cls, (*head, device, last), state
