"""Exchanging weights of a program for others, in its tables, its signature and its inputs."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from pt2kit.checks import Checked, check_model
from pt2kit.checks.editing import GraphEditor
from pt2kit.limits import TRUST_ALL
from pt2kit.schema.arguments import variant
from pt2kit.schema.program import Argument, InputSpec, SymInt, TensorMeta
from pt2kit.schema.values import Tensor, Value


class WeightExchange:
    """The caller edits the graph, so that it uses the new inputs and none of the old."""

    def __init__(self, checked: Checked) -> None:
        self.checked = checked
        self.editor = GraphEditor(checked)
        self._tensors: dict[str, Mapping[str, Tensor]] = {}
        self._inputs: dict[str, list[Argument]] = {}

    def exchange(self, old: str, new: Mapping[str, Tensor]) -> list[Argument]:
        """Put weights in the place of one. Return the inputs that they become, if it was one."""
        self._tensors[old] = new
        given = self.checked.weight_inputs.get(old)
        if given is None or not isinstance(given.description, TensorMeta):
            return []
        self._inputs[old] = [
            self.editor.new_value(given.name, _described(tensor, given.description))
            for tensor in new.values()
        ]
        return self._inputs[old]

    def finished(self) -> Checked:
        model = self.editor.finished().model
        module = model.program.graph_module
        graph = module.graph
        inputs: list[Argument] = []
        specs: list[InputSpec] = []
        gone = set()
        for given, spec in zip(self.checked.inputs, module.signature.input_specs, strict=True):
            if given.target not in self._inputs:
                inputs.append(graph.inputs[given.position])
                specs.append(spec)
                continue
            kind, body = variant(spec)
            for name, arg in zip(
                self._tensors[given.target], self._inputs[given.target], strict=True
            ):
                inputs.append(arg)
                specs.append({kind: replace(body, arg=arg["as_tensor"], **{f"{kind}_name": name})})  # type: ignore[misc]
            gone.add(given.name)
            del graph.tensor_values[given.name]
        graph.inputs = inputs
        if graph.notes is not None:
            metadata = {name: one for name, one in graph.notes.metadata.items() if name not in gone}
            values = {name: one for name, one in graph.notes.values.items() if name not in gone}
            graph.notes = replace(graph.notes, metadata=metadata, values=values)
        module.signature = replace(module.signature, input_specs=specs)
        model.state = self._exchanged(model.state)
        model.constants = self._exchanged(model.constants)
        return check_model(model, self.checked.limits, TRUST_ALL, self.checked.schemas)

    def _exchanged(self, table: dict[str, Value]) -> dict[str, Value]:
        entries = (self._tensors.get(name, {name: value}).items() for name, value in table.items())
        return dict(entry for own in entries for entry in own)


def _described(tensor: Tensor, like: TensorMeta) -> TensorMeta:
    return replace(
        like,
        dtype=tensor.dtype.code,
        sizes=tuple(SymInt(as_int=size) for size in tensor.sizes),
        strides=tuple(SymInt(as_int=stride) for stride in tensor.strides),
        storage_offset=SymInt(as_int=0),
        requires_grad=tensor.requires_grad,
    )
