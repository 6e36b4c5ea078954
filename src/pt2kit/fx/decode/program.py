"""A checked model to an ``ExportedProgram``."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs

from pt2kit.checks import Checked
from pt2kit.checks.signature import CallTrees
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.tracing import assemble_program, find_verifier
from pt2kit.errors import CorruptArchiveError, NotRegisteredError, Pt2Error, quote
from pt2kit.fx.codegen_quirks import guard_code
from pt2kit.fx.decode.example_values import ExampleDecoder
from pt2kit.fx.decode.graph import GraphDecoder
from pt2kit.fx.decode.metadata import Filler, MetadataDecoder
from pt2kit.fx.decode.sample_inputs import decode_samples
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.decode.arguments import Operators
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import ValueDecoder, decode_weights
from pt2kit.objects.devices import Placement
from pt2kit.objects.memory import Memory
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import value_name, variant
from pt2kit.schema.model import lifted_target
from pt2kit.schema.program import DIM_NAMES
from pt2kit.syntax.escaping import inert, safe_path
from pt2kit.versions.newer import blaming_older_torch

_ARGUMENTS = {
    "as_tensor": specs.TensorArgument,
    "as_sym_int": specs.SymIntArgument,
    "as_sym_float": specs.SymFloatArgument,
    "as_sym_bool": specs.SymBoolArgument,
}
_INPUT_KINDS = {
    **{kind.name.lower(): kind for kind in specs.InputKind},
    "tensor_constant": specs.InputKind.CONSTANT_TENSOR,
    "constant_input": specs.InputKind.USER_INPUT,
}


def decode_program(checked: Checked, memory: Memory, placement: Placement) -> ExportedProgram:
    with ordinary_tensors(), blaming_older_torch(checked.model.program, torch.__version__):
        return _Decoder(checked, memory, placement).program()


class _Decoder:
    def __init__(self, checked: Checked, memory: Memory, placement: Placement) -> None:
        self.checked, self.model, self.where = checked, checked.model, checked.model.where
        self.stored = checked.model.program
        self.examples = ExampleDecoder(checked, placement)
        self.decoder = ValueDecoder(
            memory, placement, checked.trust, checked.limits, self.examples.tensor
        )
        self.metadata = MetadataDecoder(self.decoder, self.model.module_paths(), self.where)
        module = self.stored.graph_module
        names = {
            i: spec["constant_input"].name
            for i, spec in enumerate(module.signature.input_specs)
            if "constant_input" in spec
        }
        self.verifiers = [self.verifier(name) for name in self.stored.verifiers or ["ATEN"]]
        calls = Operators(
            checked, self.decoder
        )  # Before any weight is read, in case one is missing.
        self.weights = decode_weights(self.model, self.decoder)
        self.graph = GraphDecoder(module.graph, calls, Filler(self.fill), names)

    def program(self) -> ExportedProgram:
        checked, module = self.checked, self.stored.graph_module
        entries = zip(module.module_call_graph, checked.calls, strict=True)
        calls = [self.call_entry(entry, call) for entry, call in entries]
        self.graph.module.meta = self.graph_metadata()
        self.decode_exact_metadata(self.graph)
        program = assemble_program(
            self.graph.module,
            guard_code(checked),
            graph_signature=specs.ExportGraphSignature(
                list(map(self.input_spec, module.signature.input_specs)),
                list(map(self.output_spec, module.signature.output_specs)),
            ),
            state_dict=self.weights.state,
            constants=self.weights.constants,
            range_constraints=self.examples.symbols.range_constraints() if checked.ranges else {},
            module_call_graph=calls,
            example_inputs=decode_samples(checked, calls[0].signature.in_spec, self.decoder),
            verifiers=self.verifiers,
        )
        if any(verifier.dialect not in ("ATEN", "TRAINING") for verifier in self.verifiers):
            with self.translating("fails its own verifier"):
                program.validate()
        # The nodes keep this object alive until they are filled, and it needs no weight then.
        self.decoder.forget_tensors()
        del self.weights
        return program

    def fill(self) -> None:
        with (
            ordinary_tensors(),
            paused_gc(),
            self.translating("has impossible example values"),
        ):
            self.graph.fill(self.examples, self.metadata)

    @contextlib.contextmanager
    def translating(self, problem: str) -> Any:
        try:
            yield
        except (Pt2Error, MemoryError):
            raise
        except Exception as error:
            raise CorruptArchiveError(
                f"{self.where}: {problem} ({type(error).__name__}: {quote(str(error), 300)}). "
                "Export the program again."
            ) from error

    def decode_exact_metadata(self, graph: GraphDecoder) -> None:
        """A class that metadata needs and this process lacks is reported now, not on first use."""
        for exact in graph.notes.values.values():
            with self.translating("has damaged metadata"):
                self.metadata({}, exact)
        for subgraph in graph.subgraphs.values():
            self.decode_exact_metadata(subgraph)

    def verifier(self, dialect: str) -> Any:
        verifier = find_verifier(dialect)
        if verifier is None:
            raise NotRegisteredError(
                f"{self.where}: the dialect {quote(dialect)} is not registered. "
                "Import the package that defines its verifier first."
            )
        return verifier

    def graph_metadata(self) -> dict[str, Any]:
        module, notes = self.stored.graph_module, self.stored.notes or schema.ProgramNotes()
        custom = {"custom": module.metadata.get("custom", "")}
        meta = self.metadata(custom, {k: v for k, v in notes.values.items() if k == "custom"})
        namedtuples = module.treespec_namedtuple_fields.items()
        meta["treespec_namedtuple_fields"] = {
            name: entry.field_names for name, entry in namedtuples
        }
        if notes.dim_names:
            meta[DIM_NAMES] = dict(notes.dim_names)
        return meta

    def argument_spec(self, arg: Any, name: str = "") -> Any:
        if isinstance(arg, schema.Name):
            return specs.TensorArgument(arg.name)
        key, value = (
            ("as_custom_obj", arg) if isinstance(arg, schema.CustomObject) else variant(arg)
        )
        if key == "as_custom_obj":
            return specs.CustomObjArgument(value.name, value.class_fqn)
        if (found := value_name(arg)) is not None:
            return _ARGUMENTS.get(key, specs.TensorArgument)(found)
        return specs.ConstantArgument(name, inert(self.graph.argument(arg)))

    def input_spec(self, spec: schema.InputSpec) -> specs.InputSpec:
        key, body = variant(spec)
        kind = _INPUT_KINDS[key]
        if key == "constant_input":
            return specs.InputSpec(kind, self.argument_spec(body.value, body.name), None)
        if key == "token":
            return specs.InputSpec(kind, specs.TokenArgument(body.arg.name), None)
        target = lifted_target(key, body)
        persistent = getattr(body, "persistent", None)
        return specs.InputSpec(
            kind, self.argument_spec(body.arg), target and safe_path(target), persistent
        )

    def output_spec(self, spec: schema.OutputSpec) -> specs.OutputSpec:
        key, body = variant(spec)
        arg = specs.TokenArgument(body.arg.name) if key == "token" else self.argument_spec(body.arg)
        target = getattr(body, "user_input_name", None)
        if path := getattr(body, "buffer_name", None) or getattr(body, "parameter_name", None):
            target = safe_path(path)
        return specs.OutputSpec(specs.OutputKind[key.upper()], arg, target)

    def call_entry(self, entry: schema.CallEntry, call: CallTrees | None) -> ModuleCallEntry:
        stored, signature = entry.signature, None
        if stored is not None and call is not None:
            signature = ModuleCallSignature(
                list(map(self.argument_spec, stored.inputs)),
                list(map(self.argument_spec, stored.outputs)),
                *(decode_tree(tree, self.decoder, self.where) for tree in call),
                stored.forward_arg_names or None,
            )
        # torch finds a signature by a node's module stack, and any other entry by attribute names.
        path = self.metadata.path(entry.fqn) if signature else safe_path(entry.fqn)
        return ModuleCallEntry(path, signature)
