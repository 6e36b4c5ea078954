"""From an open archive to modules, each on its runtime, which is imported when it is chosen."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final

import torch
from msgspec.structs import replace

from pt2kit.archive.sharing import check_share_state
from pt2kit.checks.program import Checked
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import NotRegisteredError, UnsupportedError, UntrustedError, quote, warn
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import CPU, Placement
from pt2kit.objects.loading import Loading, RunnerOptions, decode_weights, placed_storages
from pt2kit.objects.operators import is_registered
from pt2kit.objects.ranks import settle_ranks
from pt2kit.runtime.extra_files import ExtraFiles
from pt2kit.runtime.family import Family, number_weights
from pt2kit.runtime.module import ProgramModule, lock_compiled_calls, new_module, state_of_module
from pt2kit.runtime.module_signature import ModuleSignature, without_values
from pt2kit.runtime.registry import runtime_choice
from pt2kit.runtime.weight_slots import Slot, WeightSlots
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.model import Model
from pt2kit.schema.values import Tensor, Value, Wrapper, tensors_in
from pt2kit.syntax.escaping import safe_path
from pt2kit.versions.newer import blaming_older_torch

if TYPE_CHECKING:
    from pt2kit.runtime.aoti.runner import CompiledModel

#: A build may well run where its program cannot be loaded.
_NOT_LOADABLE: Final = (NotRegisteredError, UnsupportedError, UntrustedError)


def modules_of(
    loading: Loading,
    names: list[str],
    runtime: str,
    options: RunnerOptions,
    adapt: Callable[[Checked], None] = lambda _: None,
    *,
    share_state: bool | None = False,
) -> dict[str, Any]:
    """A module for each of `names`. `pt2kit.load_modules` describes `share_state`.

    `adapt` may change each program in place, before anything is made of it.
    """
    check_share_state(share_state)
    with loading.refusing_all(names):
        loader = _Loader(loading, names, runtime, options, Family())
        if share_state is not False:
            loading.keep_state_shared(loader.programs, loader.builds, may_join=bool(share_state))
        for checked in loader.programs.values():
            adapt(checked)
        # Progress needs the total before the first program is read.
        if len(names) > 1 and not loader.builds:
            for checked in loader.programs.values():
                placed = placed_storages(checked.model, loading.placement)
                loading.memory.expect(storage for storage, _ in placed)
        modules = loader.modules(names)
    loading.memory.finish()
    return modules


class Runners(Mapping[str, "CompiledModel"]):
    """The builds of an archive, each loaded when it is first taken out.

    Those that share its state load with it. Until all have, the archive stays open.
    """

    def __init__(self, loading: Loading, names: list[str], options: RunnerOptions) -> None:
        self._names = names
        self._loaded = dict[str, Any]()
        self._lock = threading.Lock()
        fresh = loading.with_new_memory()
        family = Family(are_runners=True)
        self._loader: Any = functools.cache(
            functools.partial(_Loader, fresh, names, "aoti", options, family)
        )

    def __getitem__(self, name: str) -> CompiledModel:
        if name not in self._names:
            raise KeyError(name)
        with self._lock:
            if name not in self._loaded:
                loader = self._loader()
                groups = loader.loading.reader.sharing_groups() if self._names[1:] else []
                group = next((group for group in groups if name in group), [name])
                self._loaded |= loader.modules([one for one in self._names if one in group])
                loader.loading.memory.finish()
                if len(self._loaded) == len(self._names):
                    loader.loading.reader.container.close()
                    self._loader = None
            return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<runners {self._names}, of which {len(self._loaded)} loaded>"


class _Loader:
    """Makes modules on one memory, so that what was one storage when saved is one again."""

    def __init__(
        self,
        loading: Loading,
        names: list[str],
        runtime: str,
        options: RunnerOptions,
        family: Family,
    ) -> None:
        reader = loading.reader
        self.loading = loading
        self.choice = runtime_choice(runtime)
        self.options = options
        self.family = family
        self._is_alone = len(names) == 1
        self._numbers: dict[object, int] = {}
        compiled = reader.build_files if self.choice.runs_builds else ()
        self.builds = {name: reader.build(name) for name in names if name in compiled}
        self.programs: dict[str, Checked] = {}
        has_program = set(reader.program_names)
        for name in (name for name in names if name in has_program):
            with contextlib.suppress(*(_NOT_LOADABLE if name in self.builds else ())):
                self.programs[name] = reader.program(name, samples=False)
        takes_forms = bool(self.builds) or self.choice.graph_class().runs_in_cpp
        loading.register_operators(self.programs.values(), takes_forms)
        reader.join(self.programs, self.builds)
        settle_ranks(reader, self.programs, self.builds, loading.map_location)
        loading.expect_devices(self.programs.values())
        self.decoder = loading.decoder(lambda _: torch.empty(0, device="meta"))
        self._decoders = {CPU: self.decoder}
        self._records: dict[object, Tensor] = {}
        self._extra_files = ExtraFiles(reader, mmap=loading.options.mmap)

    def modules(self, names: list[str]) -> dict[str, ProgramModule]:
        """Make the modules. Those that share state must be made in one call."""
        modules = {name: self._module(name) for name in names}
        states = {name: state_of_module(module) for name, module in modules.items()}
        for state in states.values():
            state.extra_files = self._extra_files
        number_weights(states, self._numbers, is_alone=self._is_alone)
        if any(one.runtime.written or one.runtime.has_hidden_state for one in states.values()):
            from pt2kit.runtime.linking import link_states

            link_states(states)
            for module in modules.values():
                lock_compiled_calls(module)
        return modules

    def _module(self, name: str) -> ProgramModule:
        signature = self.builds[name].signature if name in self.builds else None
        if (described := signature or self.programs.get(name)) is not None:
            self.loading.check_use(described)
        if name in self.builds:
            has_program = name in self.loading.reader.program_names
            has_other_way = has_program and self.choice.runs == "either"
            try:
                return self._compiled(name, has_other_way)
            except UnsupportedError as error:
                if not has_other_way:
                    raise
                problem = (
                    f"The program runs in Python, as its compiled code cannot. {error.problem}"
                )
                warn(problem, error.remedy)
        checked = self.programs.get(name) or self.loading.reader.program(name, samples=False)
        with ordinary_tensors(), blaming_older_torch(checked.model.program, torch.__version__):
            return self._from_graph(self.loading.with_expected_opsets(checked))

    def _from_graph(self, checked: Checked) -> ProgramModule:
        kind = self.choice.graph_class()
        kind.load_library()
        trust = self.loading.reader.trust
        if kind.runs_in_cpp:
            from pt2kit.plans.without_python import without_python

            # Only the operator itself has its backward.
            has_gradients = kind.name == "cpp" and not self.loading.runs_as_planned
            checked = without_python(checked, trust, lambda op: has_gradients and is_registered(op))
        model = checked.model
        slots = WeightSlots(_weights_of(checked))
        self.decoder.make_fake = _fake_maker(checked, self.loading)

        def decoded(name: str, value: Value) -> Any:
            return self.decoder(value, f"{model.where}: {quote(name)}")

        # A graph may name a constant that is not among its inputs.
        constants = {
            name: decoded(name, value)
            for name, value in model.constants.items()
            if name not in checked.weight_inputs and not isinstance(value, Tensor | Wrapper)
        }
        objects = {name: decoded(name, value) for name, value in model.objects.items()}
        bare = without_values(checked)
        live = replace(bare, model=replace(bare.model, constants=constants, objects=objects))
        # Before any weight is read, in case an operator is missing.
        with paused_gc():
            runtime = kind(live, [w.name for w in slots.weights], self.loading.placement, trust)
        signature = ModuleSignature(bare, trust)
        values = self._values(model, slots.weights, self.decoder, runtime.is_differentiable)
        runtime.adopt(values)
        module = new_module(ProgramModule, signature, runtime, slots, values, self.family)
        if any(getattr(value, "is_meta", False) for value in values):
            from pt2kit.objects.blank_weights import blank_weights

            state = state_of_module(module)
            state.blanks = blank_weights(checked, self.loading.placement, state.named_weights())
            state.still_blank = state.blanks.names if state.blanks else ()
        return module

    def _compiled(self, name: str, has_other_way: bool) -> ProgramModule:
        from pt2kit.runtime.aoti.loader import BuildLoader

        loader = BuildLoader(self.loading, name, self.programs, self.builds, self.options)
        loader.check_state(has_other_way)
        known: dict[Slot, Any] = {}
        decoder = self._decoder_for(loader.device)
        if (checked := loader.program) is not None:
            decoder.make_fake = _fake_maker(checked, self.loading)
            weights = [w for w in _weights_of(checked) if w.kind != "custom_obj"]
            with contextlib.suppress(*_NOT_LOADABLE), ordinary_tensors():
                values = self._values(loader.on_own_weights(checked.model), weights, decoder, False)
                known = dict(zip(weights, values, strict=True))
        return loader.module(known, decoder, self.family, needs_weights=has_other_way)

    def _decoder_for(self, device: torch.device) -> ValueDecoder:
        """A decoder for a build, which takes its weights on its own device or on the CPU."""
        if device not in self._decoders:
            values = (v for checked in self.programs.values() for v in checked.model.entries())
            saved = {tensor.device for _, _, value in values for tensor in tensors_in(value)}
            loading = copy.copy(self.loading)
            loading.placement = Placement(
                {device_text(one): device for one in saved if one.type == device.type}
            )
            self._decoders[device] = loading.decoder(self.decoder.make_fake)
        return self._decoders[device]

    def _values(
        self, model: Model, weights: list[Slot], decoder: ValueDecoder, has_gradients: bool
    ) -> list[Any]:
        wanted = {weight.name: weight for weight in weights}

        def record(name: str, value: Value) -> Value:
            """Make one object of equal views, so that the modules have their weights in common."""
            if not has_gradients or wanted[name].kind == "tensor_constant":
                value = _without_gradient(value)
            if not (isinstance(value, Tensor) and value.is_plain and value.storage):
                return value
            key = value.view, value.device, value.is_parameter, value.requires_grad
            return value if value.attributes else self._records.setdefault(key, value)

        with paused_gc():
            state = {n: record(n, value) for n, value in model.state.items() if n in wanted}
            constants = {n: record(n, value) for n, value in model.constants.items() if n in wanted}
        live = decode_weights(replace(model, state=state, constants=constants), decoder)
        tables = {**live.constants, **live.state}
        return [tables[safe_path(weight.name)] for weight in weights]


def _weights_of(checked: Checked) -> list[Slot]:
    """The weights that the graph takes, and then the constants that it does not."""
    taken = checked.weight_inputs
    weights = [
        Slot(name, given.kind, given.persistent is not False) for name, given in taken.items()
    ]
    return weights + [
        Slot(name, "tensor_constant" if isinstance(value, Tensor | Wrapper) else "custom_obj")
        for name, value in checked.model.constants.items()
        if name not in taken
    ]


def _without_gradient(value: Value) -> Value:
    if isinstance(value, Tensor) and value.requires_grad:
        return replace(value, requires_grad=False)
    if isinstance(value, Wrapper) and value.meta.requires_grad:
        return replace(value, meta=replace(value.meta, requires_grad=False))
    return value


def _fake_maker(checked: Checked, loading: Loading) -> Any:
    """A maker of the fake tensors that tracing can leave among the constants."""

    @functools.cache
    def examples() -> Any:
        from pt2kit.fx.decode.example_values import ExampleDecoder

        return ExampleDecoder(checked, loading.placement)

    return lambda meta: examples().tensor(meta)
