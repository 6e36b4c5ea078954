"""From an open archive to modules, each on its runtime. All but ours are imported when chosen."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final

import torch
from msgspec.structs import replace

from pt2kit.archive.lookalikes import check_share_state
from pt2kit.archive.reader import Wanted
from pt2kit.checks.program import Checked
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.inductor import has_native_runtime
from pt2kit.errors import NotRegisteredError, UnsupportedError, UntrustedError, quote, warn
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.blank_weights import blank_weights
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import CPU, Placement
from pt2kit.objects.loading import Loading, RunnerOptions, decode_weights, placed_storages
from pt2kit.objects.ranks import settle_ranks
from pt2kit.runtime.family import Family, number_weights
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.runtime.module import ProgramModule, lock_compiled_calls, new_module
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.runtime.state import link_states
from pt2kit.runtime.weight_slots import Slot, WeightSlots
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.model import Model
from pt2kit.schema.values import Tensor, Value, Wrapper, tensors_in
from pt2kit.syntax.escaping import safe_path
from pt2kit.versions.newer import blaming_older_torch

if TYPE_CHECKING:
    from pt2kit.runtime.aoti.runner import CompiledModel

#: Each value of ``runtime``, to what it can run.
RUNTIMES: Final[dict[str, Wanted]] = {
    "python": "program",
    "aoti": "build",
    "auto": "either",
    "cpp": "program",
    "native": "program",
}
#: A build may well run where its program cannot be loaded.
_NOT_LOADABLE: Final = (NotRegisteredError, UnsupportedError, UntrustedError)


def wanted_by(runtime: str) -> Wanted:
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        raise ValueError(f"runtime must be one of {tuple(RUNTIMES)}, not {quote(runtime)}")
    return RUNTIMES[runtime]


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
        for checked in loader.programs.values() if names[1:] and not loader.builds else ():
            loading.memory.expect(s for s, _ in placed_storages(checked.model, loading.placement))
        modules = loader.modules(names)
    loading.memory.finish()
    return modules


class Runners(Mapping[str, "CompiledModel"]):
    """Each is loaded when it is first taken out, with those that share its state.

    Until all are, the archive stays open.
    """

    def __init__(self, loading: Loading, names: list[str], options: RunnerOptions) -> None:
        self._names, self._loaded, self._lock = names, dict[str, Any](), threading.Lock()
        fresh, family = loading.with_new_memory(), Family(are_runners=True)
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
    """Its modules have one memory, so that what was one storage when saved is one again."""

    def __init__(
        self,
        loading: Loading,
        names: list[str],
        runtime: str,
        options: RunnerOptions,
        family: Family,
    ) -> None:
        reader = loading.reader
        self.loading, self.runtime, self.options, self.family = loading, runtime, options, family
        self._is_alone = len(names) == 1
        self._numbers: dict[object, int] = {}
        has_code = RUNTIMES[runtime] != "program"
        self.builds = {n: reader.build(n) for n in names if has_code and n in reader.build_files}
        self.programs: dict[str, Checked] = {}
        has_program = set(reader.program_names)
        for name in (name for name in names if name in has_program):
            with contextlib.suppress(*(_NOT_LOADABLE if name in self.builds else ())):
                self.programs[name] = reader.program(name, samples=False)
        reader.join(self.programs, self.builds)
        settle_ranks(reader, self.programs, self.builds, loading.map_location)
        loading.expect_devices(self.programs.values())
        self.decoder = loading.decoder(lambda _: torch.empty(0, device="meta"))
        self._decoders = {CPU: self.decoder}
        self._records: dict[object, Tensor] = {}

    def modules(self, names: list[str]) -> dict[str, ProgramModule]:
        """Those that share state must be made in one call."""
        modules = {name: self._module(name) for name in names}
        number_weights(modules.values(), self._numbers, is_alone=self._is_alone)
        link_states(modules)
        for module in modules.values():
            lock_compiled_calls(module)
        return modules

    def _module(self, name: str) -> ProgramModule:
        signature = self.builds[name].signature if name in self.builds else None
        if (described := signature or self.programs.get(name)) is not None:
            self.loading.check_use(described)
        if name in self.builds:
            has_other_way = self.runtime == "auto" and name in self.loading.reader.program_names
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
        kind, trust, model = GraphRuntime, self.loading.reader.trust, checked.model
        if self.runtime == "native" and has_native_runtime():
            from pt2kit.runtime.native import NativeRuntime

            kind = NativeRuntime
        elif self.runtime in ("cpp", "native"):
            from pt2kit.runtime.cpp import CppRuntime
            from pt2kit.runtime.cpp_library import runner_class

            kind = CppRuntime
            runner_class()  # Compiling takes too long to pause the garbage collector for.
        slots = WeightSlots(_weights_of(checked))
        # A graph may name a constant that is not among its inputs.
        unlisted = [
            name
            for name, value in model.constants.items()
            if name not in checked.weight_inputs and not isinstance(value, Tensor | Wrapper)
        ]
        self.decoder.make_fake = _fake_maker(checked, self.loading)
        constants, objects = (
            {key: self.decoder(table[key], f"{model.where}: {quote(key)}") for key in keys}
            for table, keys in ((model.constants, unlisted), (model.objects, model.objects))
        )
        bare = Model(model.name, model.program, where=model.where, writes=model.writes)
        live = replace(checked, model=replace(bare, constants=constants, objects=objects))
        # Before any weight is read, in case an operator is missing.
        with paused_gc():
            runtime = kind(live, [w.name for w in slots.weights], self.loading.placement, trust)
        signature = ModuleSignature(replace(checked, model=bare), trust)
        values = self._values(model, slots.weights, self.decoder, runtime.is_differentiable)
        module = new_module(ProgramModule, signature, runtime, slots, values, self.family)
        by_name = {weight.name: value for weight, value in zip(slots.weights, values, strict=True)}
        if blanks := blank_weights(checked, self.loading.placement, by_name):
            module._blanks = blanks
            module._still_blank = blanks.names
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
        """A build takes its weights on its own device, and those of the CPU there."""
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
            """Equal views become one object, so that the modules have their weights in common."""
            if not has_gradients or wanted[name].kind == "tensor_constant":
                value = _without_gradient(value)
            if not (isinstance(value, Tensor) and value.is_plain and value.storage):
                return value
            key = value.view, value.device, value.is_parameter, value.requires_grad
            return value if value.attributes else self._records.setdefault(key, value)

        with paused_gc():
            state, constants = (
                {name: record(name, value) for name, value in table.items() if name in wanted}
                for table in (model.state, model.constants)
            )
        live = decode_weights(replace(model, state=state, constants=constants), decoder)
        tables = {**live.constants, **live.state}
        return [tables[safe_path(weight.name)] for weight in weights]


def _weights_of(checked: Checked) -> list[Slot]:
    """Those that the graph takes, and then the constants that it does not."""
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
    """Tracing can leave a fake tensor among the constants."""

    @functools.cache
    def examples() -> Any:
        from pt2kit.fx.decode.example_values import ExampleDecoder

        return ExampleDecoder(checked, loading.placement)

    return lambda meta: examples().tensor(meta)
