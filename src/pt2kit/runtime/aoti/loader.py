"""A build of an open archive as a module. Whatever can refuse it comes before its code loads."""

from __future__ import annotations

import dataclasses
import itertools
import json
import mmap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from pt2kit.archive.builds.build import (
    NUMBERED_WEIGHT,
    OBJECT_STEM,
    OBJECTS_CONFIG,
    PACKAGE_AGAIN,
    CheckedBuild,
    check_build,
    storage_of,
)
from pt2kit.archive.builds.generated_cpp import CompiledWeight
from pt2kit.archive.builds.interface import interface_of, may_be_compiled_from
from pt2kit.archive.builds.weights import borrow_weights, library_weights
from pt2kit.archive.sharing import Programs, plain_weights, state_of
from pt2kit.checks.program import Checked
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.container import Buffer, Member, Payload, read_all, same_bytes
from pt2kit.container.bulk import read_into
from pt2kit.errors import CorruptArchiveError, InputError, UnsupportedError, quote, warn
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.loading import Loading, RunnerOptions
from pt2kit.objects.views import memory_of, view_key
from pt2kit.runtime.aoti.baked_weights import BakedWeights, WeightSource, sources_in
from pt2kit.runtime.aoti.cache import Library
from pt2kit.runtime.aoti.call import Obstacle, how_to_call
from pt2kit.runtime.aoti.compiled_runtime import (
    COMPILE_AGAIN,
    BuildFacts,
    CompiledRuntime,
    StoredProgram,
)
from pt2kit.runtime.aoti.host import device_for
from pt2kit.runtime.aoti.pairing import Pairing
from pt2kit.runtime.aoti.runner import CompiledModel
from pt2kit.runtime.base import RUN_IN_PYTHON
from pt2kit.runtime.family import Family
from pt2kit.runtime.module import new_module
from pt2kit.runtime.module_signature import without_values
from pt2kit.runtime.weight_slots import Slot, WeightSlots
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import Tensor, Value, Wrapper, plain_parts, tensors_in

_HELD_WHOLE = 16 << 20


class BuildLoader:
    """Makes a module of one build. Raises `UnsupportedError` if that cannot run here."""

    def __init__(
        self,
        loading: Loading,
        name: str,
        programs: Programs,
        builds: Mapping[str, CheckedBuild],
        options: RunnerOptions,
    ) -> None:
        self._loading = loading
        self._name = name
        self._build = builds[name]
        #: The program of the same name, if the code was plainly compiled from it.
        self.program = self._learn_from(programs[name]) if name in programs else None
        self._is_unrelated = name in programs and bool(self._build.code) and self.program is None
        if self._build.signature is not None:
            loading.with_expected_opsets(self._build.signature)
        self.device = device_for(self._build, options, loading)
        # torch's runners for these two take no index.
        index = -1 if self.device.type in ("cpu", "mps") else self.device.index
        self._options = dataclasses.replace(options, device_index=index)
        self._shared = _shared_weights(name, programs, builds)
        state = state_of(programs, builds) if self.program else []
        #: Each weight of the program that is state, to whether another model has it too.
        self._state = {
            w: bool(one.models[1:]) for one in state for m, w in one.weights if m == name
        }

    def _learn_from(self, checked: Checked) -> Checked | None:
        """Return the program if the code may be its own, and add what the build does not record."""
        build = self._build
        reader = self._loading.reader
        if build.code is None:
            return None
        if not (build.holds_program or may_be_compiled_from(checked, build.code)):
            return None
        if build.interface is None or build.interface.writes is None or build.lacks_weights:
            found = interface_of(checked, build.code)
            known = replace(build.interface or found, writes=found.writes, modes=found.modes)
            build = replace(build, interface=known, weights=dict(build.weights))
            borrow_weights(build, checked.model)
            self._build = check_build(build, build.where, reader.limits, reader.trust)
        return checked

    def check_state(self, has_other_way: bool) -> None:
        """Refuse state that other models have too, and that the code keeps to itself.

        If the program could run instead, also refuse code that is plainly not that program's.
        """
        build = self._build
        known = self._build.interface
        if has_other_way and self._is_unrelated:
            problem = f"{build.where}: has other inputs or outputs than the program of that name."
            raise UnsupportedError(problem, "Give them different names.")
        if self.program is None or build.code is None or known is None:
            return
        reachable = {*(c.fqn for c in build.code.constants), *known.aliases, *known.unused}
        for name, value in self.program.model.weights().items():
            if self._state.get(name) and not reachable >= dict(plain_parts(name, value)).keys():
                problem = f"{build.where}: the code cannot share {quote(name)} with other models."
                if isinstance(value, Tensor | Wrapper):
                    raise UnsupportedError(
                        problem, "Compile it with pt2kit.aoti_compile_and_package."
                    )
                raise UnsupportedError(problem, "" if has_other_way else RUN_IN_PYTHON)

    def on_own_weights(self, model: Model) -> Model:
        """The program with the build's values, so that no weight but state is read twice."""

        def with_own(table: Mapping[str, Value]) -> dict[str, Value]:
            return {
                name: value
                if name in self._state
                else self._own_value(value, plain_parts(name, value))
                for name, value in table.items()
            }

        return replace(model, state=with_own(model.state), constants=with_own(model.constants))

    def _own_value(self, value: Value, parts: Iterator[tuple[str, Value]]) -> Value:
        if isinstance(value, Wrapper):
            inner = {key: self._own_value(part, parts) for key, part in value.parts.items()}
            return replace(value, parts=inner)
        name, _ = next(parts)
        known = self._build.interface
        own = self._build.weights.get(known.aliases.get(name, name) if known else name)
        if not (own and isinstance(value, Tensor) and own.sizes == value.sizes):
            return value
        if own.dtype != value.dtype or own.view == value.view:
            return value
        return replace(value, storage=own.storage, strides=own.strides, offset=own.offset)

    def module(
        self, known: dict[Slot, Any], decoder: ValueDecoder, family: Family, needs_weights: bool
    ) -> CompiledModel:
        """Make the module, of the build's weights and the `known` ones of its program."""
        build = self._build
        reader = self._loading.reader
        library = Library(
            _files_of(build), build.library, self._options, build.where, build.may_hold_weights
        )
        expected = self._expected()
        fixed = _fixed_weights(build)
        sources = _sources_among(known, expected)
        is_needed = bool(expected.keys() - sources.keys() if known else build.written)
        inside = library_weights(build, library.files) if is_needed or fixed or build.copies else {}
        copies = {c: of for c, of in _copies_in(build, inside).items() if c not in sources}
        given = {*sources, *copies}
        with ordinary_tensors():
            own = self._read([fqn for fqn in build.weights if fqn not in given], decoder)
            # The module takes over the state that is in the library, so that a copy can carry on.
            for fqn in inside.keys() - {*given, *own, *fixed}:
                if (layout := expected[fqn]) and layout.is_written:
                    own[fqn] = self._copy_of(inside[fqn])
            program = self._stored_program(known, decoder)
            baked, obstacle = self._pair(known, sources.keys() - fixed.keys(), own, inside, library)
        if obstacle is not None and (needs_weights or program is None):
            raise UnsupportedError(f"{build.where}: {obstacle.problem}.", obstacle.remedy)
        code = library.load()
        if build.code is None:
            expected = {**dict.fromkeys(code.weight_names()), **expected}
        weights = list(known)
        values = list(known.values())
        # What was one tensor is one object in all the builds of a load, as it is in programs.
        members = family.members() if not self._shared.isdisjoint(own) else ()
        earlier = {(view_key(v), type(v)): v for m in members for v in m.weights()}
        rest = expected.keys() - given
        for fqn, weight, value in self._own_weights(rest, expected, own, are_listed=not known):
            sources.setdefault(fqn, WeightSource(len(weights), None))
            weights.append(weight)
            values.append(earlier.get((view_key(value), type(value)), value))
        sources |= {copy: sources[original] for copy, original in copies.items()}
        bare = self.program and without_values(self.program)
        written_inputs = _written_inputs(build, self.program)
        signature, call = how_to_call(
            build,
            bare,
            written_inputs,
            library,
            code.call_specs(),
            self.device,
            reader.limits,
            reader.trust,
        )
        is_inside = build.has_opaque_blob or (
            build.code.has_weights if build.code else not build.weights
        )
        slots = {fqn: sources[fqn].slot for fqn in build.written & sources.keys()}
        written = {weights[at].name for at in slots.values()}
        is_hidden = any(
            values[at] is None and _may_be_state(expected[fqn]) for fqn, at in slots.items()
        )
        facts = BuildFacts(
            where=build.where,
            library=library,
            device=self.device,
            call=call,
            interface=build.interface,
            expected=expected,
            sources=sources,
            copies=copies,
            fixed=fixed,
            built_in=frozenset(expected.keys() - build.weights.keys() if is_inside else ()),
            numbers=frozenset(build.interface.numbers if build.interface else ()),
            written=frozenset(written),
            mode_conflicts=build.interface.modes if build.interface else {},
            has_hidden_state=bool(
                build.objects or (is_inside and (is_hidden or build.code is None))
            ),
            may_be_captured=self._options.run_single_threaded or self.device != CPU,
            runner_count=self._options.num_runners,
            program=program,
            baked=baked,
            obstacle=obstacle,
        )
        keeps_state = build.objects or not facts.built_in.isdisjoint(slots)
        if not known and keeps_state and any(self._state.values()):
            problem = "its library holds state that it can share only through its program"
            raise UnsupportedError(f"{build.where}: {problem}.", "Import what that needs first.")
        runtime = CompiledRuntime(facts, code)
        if needs_weights:
            runtime.require(runtime.tensors(values))
        try:
            runtime.start(values)
        except InputError as error:
            problem = f"{build.where}: its weights do not fit its code. {error.problem}"
            raise CorruptArchiveError(problem, PACKAGE_AGAIN) from error
        module = new_module(CompiledModel, signature, runtime, WeightSlots(weights), values, family)
        tensors = dict(zip(sources, runtime.tensors(values), strict=True))
        # A model that is not loaded yet may come to have the same memory.
        taken = memory_of(*map(tensors.get, self._shared))
        family.own(tensor for tensor in tensors.values() if taken.isdisjoint(memory_of(tensor)))
        if obstacle is not None:
            warn(
                f"{build.where}: {obstacle.problem}, so the program runs in Python.",
                obstacle.remedy,
            )
        return module

    def _stored_program(
        self, known: Mapping[Slot, Any], decoder: ValueDecoder
    ) -> StoredProgram | None:
        """The program to fall back on, if the module holds all that it needs."""
        if self.program is None or self.program.model.objects:
            return None
        names = [slot.name for slot in known]
        if set(names) != {*self.program.weight_inputs, *self.program.model.constants}:
            return None
        for device in self.program.usage.devices:
            decoder.placement(device)
        checked = without_values(self.program)
        trust = self._loading.reader.trust
        return StoredProgram(checked, names, decoder.placement.so_far(), trust)

    def _pair(
        self,
        known: Mapping[Slot, Any],
        taken: set[str],
        own: Mapping[str, torch.Tensor],
        inside: Mapping[str, Tensor],
        library: Library,
    ) -> tuple[BakedWeights | None, Obstacle | None]:
        """What watches the program's weights that the code has not `taken`, and any doubt."""
        if self.program is None or not known:
            return None, None
        pairing = Pairing(self._build, self.program, known, taken)
        kept = (self._copy_of(inside[fqn]) for fqn in inside.keys() - taken)
        doubt = pairing.doubt(itertools.chain(own.values(), kept), library)
        watched = pairing.watched(taken)
        baked = BakedWeights(watched, list(known.values())) if watched else None
        return baked, Obstacle(doubt, COMPILE_AGAIN) if doubt else None

    def _copy_of(self, weight: Tensor) -> torch.Tensor:
        data = bytearray(read_all(storage_of(weight).data)) or bytearray(1)
        device = CPU if weight.device.type == "cpu" else self.device
        memory = torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True)
        return _view(weight, memory.untyped_storage())

    def _expected(self) -> dict[str, CompiledWeight | None]:
        if (code := self._build.code) is not None:
            return {constant.fqn: constant for constant in code.constants}
        return {
            fqn: CompiledWeight(
                fqn, w.dtype, w.sizes, w.strides, w.offset, 0, w.device.type, True, False
            )
            for fqn, w in self._build.weights.items()
        }

    def _own_weights(
        self,
        fqns: set[str],
        expected: Mapping[str, CompiledWeight | None],
        tensors: Mapping[str, torch.Tensor],
        are_listed: bool,
    ) -> list[tuple[str, Slot, Any]]:
        """The weights that no program gives. Beside a program's, no state dict has them."""
        known = self._build.interface
        found = []
        for fqn in (fqn for fqn in expected if fqn in fqns):
            layout = expected[fqn]
            value = tensors.get(fqn)
            kind = "buffer" if layout and layout.is_buffer else "tensor_constant"
            kind = "parameter" if layout is None or layout.is_parameter else kind
            if not are_listed or (known and fqn in known.optional):
                kind = "tensor_constant"
            if kind == "parameter" and value is not None:
                value = torch.nn.Parameter(value, requires_grad=False)
            aliases = known.aliases if known and are_listed else {}
            tied = [alias for alias, original in aliases.items() if original == fqn]
            found += [(fqn, Slot(name, kind), value) for name in (fqn, *tied)]
        return found

    def _read(self, fqns: list[str], decoder: ValueDecoder) -> dict[str, torch.Tensor]:
        weights = {fqn: self._build.weights[fqn] for fqn in fqns}
        memory = decoder.memory
        places = {
            storage_of(w): CPU if w.device.type == "cpu" else self.device for w in weights.values()
        }
        memory.read(places.items())
        return {
            fqn: _view(weight, memory.storage(storage_of(weight), places[storage_of(weight)]))
            for fqn, weight in weights.items()
        }


def _view(weight: Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=torch_dtype(weight.dtype), device=storage.device)
    return empty.set_(storage, weight.offset, weight.sizes, weight.strides)


def _may_be_state(layout: CompiledWeight | None) -> bool:
    """Whether a weight may be state. One that freezing has made is not."""
    if layout is None:
        return True
    return layout.is_buffer or layout.is_written or layout.fqn.startswith(NUMBERED_WEIGHT)


def _written_inputs(build: CheckedBuild, program: Checked | None) -> set[int]:
    """The places, among the inputs that are tensors, of those that the code writes to."""
    inputs = (build.code and build.code.inputs) or ()
    has_custom_operators = any(name.endswith(".wrapper.json") for name in build.files)
    # The source is quicker to ask, and shows what torch's operators and CPU kernels write.
    if program is None or (inputs and build.origin.device == "cpu" and not has_custom_operators):
        return {at for at, given in enumerate(inputs) if given.is_written}
    described = enumerate(given.description for given in program.user_inputs)
    leaves = [leaf for leaf, meta in described if isinstance(meta, TensorMeta)]
    return {at for at, leaf in enumerate(leaves) if leaf in program.written_leaves}


def _sources_among(
    known: Mapping[Slot, Any], expected: Mapping[str, CompiledWeight | None]
) -> dict[str, WeightSource]:
    values = list(known.values())
    sources = {}
    for fqn, source in sources_in(known, values).items():
        tensor = source.pick(values)
        layout = expected.get(fqn)
        if layout is None or layout.dtype is None:
            continue
        if (tensor.dtype, tensor.shape) == (torch_dtype(layout.dtype), layout.sizes):
            sources[fqn] = source
    return sources


def _shared_weights(name: str, programs: Programs, builds: Mapping[str, CheckedBuild]) -> set[str]:
    """The weights of one model that lie in a storage of another."""
    weights = [(model, *item) for model, build in builds.items() for item in build.weights.items()]
    weights += [(n, *item) for n, c in programs.items() for item in plain_weights(c.model)]
    rows = [(model, fqn, t.storage) for model, fqn, value in weights for t in tensors_in(value)]
    others = {storage for model, _, storage in rows if model != name}
    return {fqn for model, fqn, storage in rows if model == name and storage in others}


def _copies_in(build: CheckedBuild, inside: dict[str, Tensor]) -> dict[str, str]:
    """The true copies. Without a program, only its values tell one from a weight so named."""

    def differ(copy: Tensor | None, original: Tensor | None) -> bool:
        if build.interface or copy is None or original is None:
            return False
        if replace(copy, storage=original.storage).view != original.view:
            return False
        return not same_bytes(storage_of(copy).data, storage_of(original).data)

    get = (inside | build.weights).get
    return {copy: of for copy, of in build.copies.items() if not differ(get(copy), get(of))}


def _fixed_weights(build: CheckedBuild) -> dict[str, str]:
    if build.code is None:
        return {}
    counts = Counter(constant.fqn for constant in build.code.constants)
    if not build.code.takes_weights:
        return dict.fromkeys(counts, "is in code from a torch older than 2.8")
    reason = "is in the compiled code more than once, and torch would reach only one"
    return {fqn: reason for fqn, count in counts.items() if count > 1}


def _files_of(build: CheckedBuild) -> dict[str, Payload]:
    files = {name: _held(payload) for name, payload in build.files.items()}
    if build.objects:
        names = {argument: f"{OBJECT_STEM}{n}" for n, argument in enumerate(build.objects)}
        files |= {names[argument]: _held(file) for argument, file in build.objects.items()}
        files[OBJECTS_CONFIG] = Buffer(json.dumps(names).encode())
    return dict(sorted(files.items(), key=lambda item: (item[0] == build.library, item[0])))


def _held(payload: Payload) -> Payload:
    """Read a file into memory, since the cache goes through it twice and it may be far away."""
    if not isinstance(payload, Member) or not 0 < payload.size <= _HELD_WHOLE:
        return payload
    # Blocks of this size from malloc would leave each loading thread's heap that much bigger.
    memory = mmap.mmap(-1, payload.size)
    read_into([(payload, memoryview(memory))])
    return Buffer(memory)
