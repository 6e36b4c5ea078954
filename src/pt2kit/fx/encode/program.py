"""An ``ExportedProgram`` to a checked program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch.export import ExportedProgram
from torch.export import graph_signature as specs

from pt2kit.checks.collectives import COLLECTIVES, group_arguments
from pt2kit.checks.program import Checked, check_model
from pt2kit.compat.dispatcher import OpOverload, aten_opset_version
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.generated_code import text_of
from pt2kit.compat.graphs import guards_of
from pt2kit.compat.process_groups import has_process_group, is_dtensor
from pt2kit.compat.tracing import named_dimensions, oblivious_sizes
from pt2kit.errors import UnsupportedError, quote
from pt2kit.fx.encode.example_values import ExampleEncoder, stored_range
from pt2kit.fx.encode.graph import Encoding, GraphEncoder
from pt2kit.fx.encode.sample_inputs import encode_samples
from pt2kit.fx.origins import SAVES
from pt2kit.limits import TRUST_ALL, UNLIMITED
from pt2kit.objects.encode.containers import TreeEncoder
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.origins import device_type_among, record_origins
from pt2kit.objects.ranks import dtensors_of, record_ranks
from pt2kit.objects.same_inputs import find_same_inputs
from pt2kit.schema import program as schema
from pt2kit.schema.manifest import Feature
from pt2kit.schema.model import Model
from pt2kit.schema.model import strip as strip_model
from pt2kit.schema.program import (
    DIM_NAMES,
    OBLIVIOUS_SIZES,
    RANKS,
    SAME_INPUTS,
    SHARED_BLANK,
    Argument,
    Name,
)

_INPUTS: dict[str, tuple[str, Any]] = {
    "PARAMETER": ("parameter", schema.ParameterValue),
    "CONSTANT_TENSOR": ("tensor_constant", schema.ConstantTensorInput),
}
_OUTPUTS: dict[str, Any] = {
    "BUFFER_MUTATION": schema.BufferOutput,
    "PARAMETER_MUTATION": schema.ParameterValue,
    "GRADIENT_TO_PARAMETER": schema.ParameterValue,
    "USER_INPUT_MUTATION": schema.UserInputOutput,
    "GRADIENT_TO_USER_INPUT": schema.UserInputOutput,
}


class ProgramEncoder:
    """Encodes all the programs of one archive, so that a shared storage is known as one."""

    def __init__(self) -> None:
        self._storages: dict[Any, Any] = {}

    def value_encoder(self) -> ValueEncoder:
        """Make an encoder for the archive's other weights."""
        return ValueEncoder(ExampleEncoder().tensor, self._storages)

    def encode(
        self,
        name: str,
        program: ExportedProgram,
        opset_version: Mapping[str, int] | None = None,
        strip: bool = False,
        is_of_rank: bool = False,
    ) -> Checked:
        """Encode and check a program. `is_of_rank` records the rank even if nothing needs it."""
        with ordinary_tensors():
            encoder = _Encoder(program, self._storages)
            try:
                model = encoder.model(name, opset_version or {})
            except UnsupportedError as error:
                if not any(map(is_dtensor, program.state_dict.values())):
                    raise
                remedy = "Save it with pt2kit.distributed.save, which stores no DTensor."
                raise UnsupportedError(error.problem, remedy) from error
            if ranks := encoder.ranks(model, is_of_rank):
                model.program.notes = model.program.notes or schema.ProgramNotes()
                model.program.notes.ranks = ranks
        model.save = SAVES.get(program)
        if strip:
            strip_model(model)
        schemas = {target.name: target.schema for target in encoder.encoding.targets.values()}
        checked = check_model(model, UNLIMITED, TRUST_ALL, schemas)
        # A loaded program has no source to look at, and keeps the assertion that it came with.
        if "torch.ops.torchvision.nms.default" in checked.usage.targets and program not in SAVES:
            from pt2kit.fx.kept_boxes import with_any_box_count

            checked = with_any_box_count(program, checked)
        usage = checked.usage
        record_origins(checked.model.program, usage.targets, device_type_among(usage.devices))
        if checked.ranks is not None and not is_of_rank:
            from pt2kit.tools.ranks.versions import renewed_version

            checked.ranks.version = renewed_version(checked, checked.ranks)
        return checked


class _Encoder:
    def __init__(self, program: ExportedProgram, storages: dict[Any, Any]) -> None:
        self.program = program
        self.examples = ExampleEncoder()
        self.encoder = ValueEncoder(self.examples.tensor, storages)
        self.encoding = Encoding(self.encoder, self.examples)
        self.graph = GraphEncoder(program.graph_module, self.encoding)
        self.trees = TreeEncoder(self.encoder)
        self.nodes = {node.name: node for node in self.graph.nodes}

    def model(self, name: str, opset_version: Mapping[str, int]) -> Model:
        program = self.program
        encoder = self.encoder
        model = Model(name, self.stored_program(opset_version), where=f"Program {quote(name)}")
        model.state = {key: encoder(t, f"Weight {key!r}") for key, t in program.state_dict.items()}
        model.constants = {
            key: encoder(c, f"Constant {key!r}") for key, c in program.constants.items()
        }
        model.objects = self.encoding.objects
        if program.example_inputs is not None:
            # Samples never alias the weights.
            apart = ValueEncoder(self.examples.tensor, is_for_pickle=True)
            model.samples, is_typed, order = encode_samples(program.example_inputs, apart)
            if order:
                model.program.notes = model.program.notes or schema.ProgramNotes()
                model.program.notes.sample_order = order
            if model.program.guards_code and not is_typed:
                model.needs.append(Feature("untyped_guards"))
        return model

    def ranks(self, model: Model, is_of_rank: bool) -> schema.Ranks | None:
        """Record the rank. A loaded program keeps its own, wherever it is saved."""
        program = self.program
        dtensors = dtensors_of(self.program)
        talks = any(t.name.startswith(COLLECTIVES) for t in self.encoding.targets.values())
        known = program.graph_module.meta.get(RANKS)
        if not (dtensors or talks or is_of_rank or known):
            return None
        kept = None if known is None else msgspec.convert(known, schema.Ranks)
        if not has_process_group():
            return kept
        names = {
            named.arg["as_string"] for named in group_arguments(model.program.graph_module.graph)
        }
        own = record_ranks(sorted(names), dtensors if kept is None else {})
        if kept is not None and (kept.rank, kept.world_size) == (own.rank, own.world_size):
            kept.groups = own.groups | kept.groups  # Decomposing may have added collectives.
        return kept or own

    def stored_program(self, opset_version: Mapping[str, int]) -> schema.Program:
        program = self.program
        meta = self.program.graph_module.meta
        graph = self.graph.encode()
        self.verify()
        calls = [self.call_entry(entry) for entry in program.module_call_graph]
        custom = {"custom": meta["custom"]} if "custom" in meta else {}
        metadata, exact = self.encoding.metadata(custom, "")
        notes = schema.ProgramNotes(
            self.dim_names(), dict(exact), self.trees.exact, self.trees.fields
        )
        if (shape_env := self.examples.shape_env) and (names := oblivious_sizes(shape_env)):
            notes.values[OBLIVIOUS_SIZES] = names
        if SHARED_BLANK in meta:
            notes.values[SHARED_BLANK] = meta[SHARED_BLANK]
        signature = self.signature(graph)
        if pairs := find_same_inputs(program):
            notes.values[SAME_INPUTS] = pairs
        return schema.Program(
            schema.GraphModule(graph, signature, calls, metadata, self.trees.namedtuples),
            {"aten": aten_opset_version(), **opset_version},
            {str(key): stored_range(bounds) for key, bounds in program.range_constraints.items()},
            schema.SchemaVersion(*schema.SCHEMA_VERSION),
            [verifier.dialect for verifier in program.verifiers],
            str(torch.__version__),
            guards_of(program),
            None if notes == schema.ProgramNotes() else notes,
        )

    def verify(self) -> None:
        """What torch's verifiers would refuse on loading. Our checks cover the rest of theirs."""
        dialects = {verifier.dialect for verifier in self.program.verifiers}
        mutates = any(
            isinstance(target.op, OpOverload) and target.schema.is_mutable
            for target in self.encoding.targets.values()
        )
        if not dialects <= {"TRAINING", "ATEN"} or ("ATEN" in dialects and mutates):
            try:
                self.program.validate()
            except Exception as error:
                raise UnsupportedError(
                    f"The program fails its own verifier: {error}.", "Fix that and save again."
                ) from error

    def dim_names(self) -> dict[str, str]:
        names = dict(self.program.graph_module.meta.get(DIM_NAMES, {}))
        if self.examples.shape_env is not None:
            for size, name in named_dimensions(self.examples.shape_env):
                if size.free_symbols:
                    names.setdefault(str(size), name)
        return names

    def signature(self, graph: schema.Graph) -> schema.Signature:
        signature = self.program.graph_signature
        for kind, listed, found in (
            ("inputs", signature.input_specs, graph.inputs),
            ("outputs", signature.output_specs, graph.outputs),
        ):
            if len(listed) != len(found):
                raise UnsupportedError(
                    f"The graph has {len(found)} {kind}, but its signature lists {len(listed)}.",
                    "A pass that changes them must update the signature.",
                )
        names = graph.notes.input_names if graph.notes else {}
        inputs = [
            _input_spec(spec, arg, names.get(index))
            for index, (spec, arg) in enumerate(
                zip(signature.input_specs, graph.inputs, strict=True)
            )
        ]
        if graph.notes is not None:
            graph.notes.input_names = {}  # The signature has them.
            graph.notes = None if graph.notes == schema.Notes() else graph.notes
        return schema.Signature(
            inputs, list(map(_output_spec, signature.output_specs, graph.outputs))
        )

    def call_entry(self, entry: Any) -> schema.CallEntry:
        call = entry.signature
        path = text_of(entry.fqn)
        if call is None:
            return schema.CallEntry(path)
        signature = schema.CallSignature(
            [self.call_argument(arg, entry.fqn) for arg in call.inputs],
            [self.call_argument(arg, entry.fqn) for arg in call.outputs],
            self.trees.text(call.in_spec),
            self.trees.text(call.out_spec, is_output=True),
            call.forward_arg_names or None,
        )
        return schema.CallEntry(path, signature)

    def call_argument(self, arg: Any, fqn: str) -> Argument:
        if isinstance(arg, specs.ConstantArgument):
            return self.graph.constant(arg.value)
        if self.nodes.get(arg.name) not in self.graph.references:
            raise UnsupportedError(
                f"The signature of {quote(fqn)} names {quote(arg.name)}, which is no node of the "
                "graph.",
                "A pass that removes or renames a node must update module_call_graph.",
            )
        return self.graph.output_value(self.nodes[arg.name])


def _input_spec(spec: Any, arg: Argument, constant_name: str | None) -> Any:
    kind = spec.kind.name
    name = Name(spec.arg.name)
    if constant_name is not None:
        return {"constant_input": schema.ConstantInput(constant_name, arg)}
    if kind == "USER_INPUT":
        return {"user_input": schema.UserValue(arg)}
    if kind == "BUFFER":
        return {"buffer": schema.BufferInput(name, spec.target, bool(spec.persistent))}
    if kind == "CUSTOM_OBJ":
        custom = schema.CustomObject(spec.arg.name, spec.arg.class_fqn)
        return {"custom_obj": schema.CustomObjectInput(custom, spec.target)}
    if kind == "TOKEN":
        return {"token": schema.TensorValue(name)}
    variant, record = _INPUTS[kind]
    return {variant: record(name, spec.target)}


def _output_spec(spec: Any, arg: Argument) -> Any:
    kind = spec.kind.name
    if kind == "USER_OUTPUT":
        return {"user_output": schema.UserValue(arg)}
    name = arg.get("as_tensor") or Name(spec.arg.name)
    return {
        kind.lower(): _OUTPUTS[kind](name, spec.target)
        if kind in _OUTPUTS
        else schema.TensorValue(name)
    }
