"""A checked program to an ``ExportedProgram``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs

from pt2kit.checks import Checked
from pt2kit.checks.signature import CallTrees, Input, Output
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.graphs import assemble_program, find_verifier, generate_code, set_guards
from pt2kit.errors import CorruptArchiveError, NotRegisteredError, Pt2Error, quote
from pt2kit.fx.decode.example_values import ExampleDecoder
from pt2kit.fx.decode.graph import GraphDecoder
from pt2kit.fx.decode.metadata import Filler, MetadataDecoder
from pt2kit.fx.decode.sample_inputs import decode_samples
from pt2kit.fx.guard_code import guard_code
from pt2kit.fx.origins import SAVES
from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.call_guard import CallGuard
from pt2kit.fx.unlift.program import add_module_method
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.blank_weights import blank_weights
from pt2kit.objects.decode.arguments import Operators
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.devices import torch_dtype
from pt2kit.objects.loading import Loading, decode_weights, placed_storages
from pt2kit.objects.ranks import settle_ranks
from pt2kit.plans.default_dtype import default_uses, with_explicit_dtypes
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import HIGHER_ORDER, value_name, variant
from pt2kit.schema.program import DIM_NAMES, RANKS, SHARED_BLANK, Argument
from pt2kit.syntax.escaping import inert, safe_module_path, safe_path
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


def decode_program(checked: Checked, loading: Loading) -> ExportedProgram:
    with ordinary_tensors(), blaming_older_torch(checked.model.program, torch.__version__):
        return _Decoder(checked, loading).program()


def decode_function(
    checked: Checked, operators: Operators, with_effects: Callable[..., Any]
) -> Callable[..., Any]:
    """The graph as FX's generated code, with every weight among its arguments.

    Its nodes get no metadata, which a call never reads and a tracer makes anew.
    `with_effects` takes the place of the operator of that name, since no tracer passes tokens.
    """
    names = {given.position: given.name for given in checked.user_inputs}
    graph = GraphDecoder(checked.graph, operators, Filler(lambda: None), names)
    effects = operators.operators.get(f"{HIGHER_ORDER}with_effects")
    for module in graph.module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            if node.target is effects:
                node.target = with_effects
        generate_code(module)
    return graph.module.forward


def load_programs(loading: Loading, names: list[str]) -> dict[str, ExportedProgram]:
    with loading.refusing_all(names):
        programs = {name: loading.program(name) for name in names}
        loading.register_operators(programs.values())
        loading.reader.join(programs, {})
        settle_ranks(loading.reader, programs, {}, loading.map_location)
        loading.expect_devices(programs.values())
        for checked in programs.values():
            loading.check_use(checked)
        if len(programs) > 1:  # Progress needs the total before the first program is read.
            for checked in programs.values():
                placed = placed_storages(checked.model, loading.placement)
                loading.memory.expect(storage for storage, _ in placed)
        decoded = {name: decode_program(checked, loading) for name, checked in programs.items()}
    loading.memory.finish()
    return decoded


class _Decoder:
    def __init__(self, checked: Checked, loading: Loading) -> None:
        uses = default_uses(checked)
        if any(torch_dtype(use.default) != torch.get_default_dtype() for use in uses):
            checked = with_explicit_dtypes(checked)
            uses = []
        self.checked = checked
        self.model = checked.model
        self.where = checked.model.where
        self.stored = checked.model.program
        self.examples = ExampleDecoder(checked, loading.placement)
        self.decoder = loading.decoder(self.examples.tensor)
        self.metadata = MetadataDecoder(self.decoder, self.model.module_paths(), self.where)
        self.verifiers = [self.verifier(name) for name in self.stored.verifiers or ["ATEN"]]
        operators = Operators(checked, self.decoder)  # Before any weight, in case one is missing.
        self.weights = decode_weights(self.model, self.decoder)
        tables = {**self.weights.constants, **self.weights.state}
        by_name = {name: tables[safe_path(name)] for name in checked.weight_inputs}
        blanks = blank_weights(checked, loading.placement, by_name)
        self.guard = CallGuard(checked, operators.operators, blanks, uses[0] if uses else None)
        names = {given.position: given.name for given in checked.user_inputs}
        with paused_gc():
            self.graph = GraphDecoder(checked.graph, operators, Filler(self.fill), names)

    def range_constraints(self) -> dict[Any, Any]:
        return self.examples.symbols.range_constraints()

    def program(self) -> ExportedProgram:
        checked = self.checked
        module = self.stored.graph_module
        entries = zip(module.module_call_graph, checked.calls, strict=True)
        calls = [self.call_entry(entry, call) for entry, call in entries]
        self.examples.guards = guard_code(checked, calls[0].signature.in_spec)
        self.graph.module.meta = self.graph_metadata()
        self.decode_exact_metadata(self.graph)
        guards = self.examples.guards
        filler = self.graph.filler
        self.as_loaded = AsLoaded(checked, self.graph.graph, guards, self.range_constraints, filler)
        with paused_gc():
            signature = specs.ExportGraphSignature(
                list(map(self.input_spec, checked.inputs)),
                list(map(self.output_spec, checked.outputs)),
            )
        parts = {
            "graph_signature": signature,
            "state_dict": self.weights.state,
            "constants": self.weights.constants,
            "range_constraints": self.as_loaded.ranges,
            "module_call_graph": calls,
            "example_inputs": decode_samples(checked, calls[0].signature.in_spec, self.decoder),
            "verifiers": self.verifiers,
        }
        program = assemble_program(self.graph.module, parts)
        SAVES[program] = self.model.save
        set_guards(program, guards)
        add_module_method(program, self.as_loaded, self.guard)
        if any(verifier.dialect not in ("ATEN", "TRAINING") for verifier in self.verifiers):
            with self.translating("fails its own verifier"):
                program.validate()
        # The nodes keep this object alive until they are filled, and it needs no weight then.
        self.decoder.forget_tensors()
        del self.weights
        self.model.forget_values()
        return program

    def fill(self) -> None:
        with (
            ordinary_tensors(),
            paused_gc(),
            self.translating("has impossible example values"),
        ):
            self.examples.start_over()
            self.graph.fill(self.examples, self.metadata)
            self.as_loaded.forget()

    @contextlib.contextmanager
    def translating(self, problem: str) -> Any:
        try:
            yield
        except (Pt2Error, MemoryError):
            raise
        except Exception as error:
            raise CorruptArchiveError(
                f"{self.where}: {problem} ({type(error).__name__}: {quote(str(error), 300)}).",
                "Export the program again.",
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
                f"{self.where}: the dialect {quote(dialect)} is not registered.",
                "Import the package that defines its verifier first.",
            )
        return verifier

    def graph_metadata(self) -> dict[str, Any]:
        module = self.stored.graph_module
        notes = self.stored.notes or schema.ProgramNotes()
        custom = {"custom": module.metadata.get("custom", "")}
        meta = self.metadata(custom, {k: v for k, v in notes.values.items() if k == "custom"})
        namedtuples = module.treespec_namedtuple_fields.items()
        meta["treespec_namedtuple_fields"] = {
            name: entry.field_names for name, entry in namedtuples
        }
        if notes.dim_names:
            meta[DIM_NAMES] = dict(notes.dim_names)
        if SHARED_BLANK in notes.values:
            meta[SHARED_BLANK] = notes.values[SHARED_BLANK]
        if notes.ranks is not None:
            meta[RANKS] = msgspec.to_builtins(notes.ranks)
        return meta

    def argument_spec(self, arg: Argument, name: str = "") -> Any:
        key, value = variant(arg)
        if key == "as_custom_obj":
            return specs.CustomObjArgument(value.name, value.class_fqn)
        if (found := value_name(arg)) is not None:
            return _ARGUMENTS.get(key, specs.TensorArgument)(found)
        return specs.ConstantArgument(name, inert(self.graph.argument(arg)))

    def input_spec(self, given: Input) -> specs.InputSpec:
        is_token = given.kind == "token"
        name = given.name
        arg = specs.TokenArgument(name) if is_token else self.argument_spec(given.arg, name)
        target = given.target and safe_path(given.target)
        return specs.InputSpec(_INPUT_KINDS[given.kind], arg, target, given.persistent)

    def output_spec(self, output: Output) -> specs.OutputSpec:
        arg = self.argument_spec(output.arg)
        target = output.target
        arg = specs.TokenArgument(arg.name) if output.kind == "token" else arg
        target = safe_path(target) if target and "user_input" not in output.kind else target
        return specs.OutputSpec(specs.OutputKind[output.kind.upper()], arg, target)

    def call_entry(self, entry: schema.CallEntry, call: CallTrees | None) -> ModuleCallEntry:
        stored = entry.signature
        signature = None
        if stored is not None and call is not None:
            signature = ModuleCallSignature(
                list(map(self.argument_spec, stored.inputs)),
                list(map(self.argument_spec, stored.outputs)),
                *(decode_tree(tree, self.decoder, self.model) for tree in call),
                stored.forward_arg_names or None,
            )
        # torch finds a signature by a node's module stack, and any other entry by attribute names.
        path = self.metadata.path(entry.fqn) if signature else safe_module_path(entry.fqn)
        return ModuleCallEntry(path, signature)
