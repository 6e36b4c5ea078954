"""Compiled code as a runtime. It reads the module's own tensors, and follows when they change."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.build import Interface
from pt2kit.archive.builds.generated_cpp import CompiledWeight
from pt2kit.checks import Checked
from pt2kit.compat.eager import ordinary_tensors, write_count
from pt2kit.compat.inductor import LoadedCode
from pt2kit.errors import InputError, UnsupportedError, quote
from pt2kit.limits import Trust
from pt2kit.objects.devices import CPU, Placement, torch_dtype
from pt2kit.objects.views import inner_tensors, is_ordinary
from pt2kit.runtime.aoti.baked_weights import BakedWeights, WeightSource, has_values
from pt2kit.runtime.aoti.cache import Library
from pt2kit.runtime.aoti.call import CallByType, CompiledCall, Obstacle
from pt2kit.runtime.aoti.tensor_layout import has_strides, overwrite, restrided
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.schema.values import overlaps

COMPILE_AGAIN = (
    "Compile the model with pt2kit.aoti_compile_and_package, which leaves every weight out."
)


@dataclasses.dataclass
class StoredProgram:
    """The program that a build was compiled from, for the calls that the code cannot answer."""

    checked: Checked
    #: The names of the module's first weights, which are the program's.
    weights: list[str]
    placement: Placement
    trust: Trust

    @functools.cached_property
    def _runtime(self) -> GraphRuntime:
        return GraphRuntime(self.checked, self.weights, self.placement, self.trust)

    def __call__(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        with torch.no_grad():
            return self._runtime(weights[: len(self.weights)], leaves)


@dataclasses.dataclass(frozen=True)
class BuildFacts:
    """What the copies of a compiled module have in common."""

    where: str
    library: Library
    device: torch.device
    call: CompiledCall | CallByType
    #: What was recorded of its program, if anything.
    interface: Interface | None
    #: The weights of the code, with the layout that it takes each in, if that is known.
    expected: dict[str, CompiledWeight | None]
    #: For each, where the module holds it.
    sources: dict[str, WeightSource]
    #: Those that are copies of others for another device. Each has the source of its original.
    copies: dict[str, str]
    #: Why some cannot be replaced, each as the end of a sentence about the weight.
    fixed: dict[str, str]
    #: Those that the library has values of its own for.
    built_in: frozenset[str]
    #: The places of the outputs that are Python numbers.
    numbers: frozenset[int]
    #: The names of the module's weights that the code writes to.
    written: frozenset[str]
    mode_conflicts: Mapping[str, str]
    has_hidden_state: bool
    #: Whether a CUDA graph or its like may have recorded the addresses of the weights.
    may_be_captured: bool
    #: How many calls may run at once.
    runner_count: int
    program: StoredProgram | None
    baked: BakedWeights | None
    #: Why no call can go to the code, if that is so.
    obstacle: Obstacle | None


class CompiledRuntime(Runtime):
    """Runs a build on the module's own tensors.

    torch's own copying of a weight goes by the size of its storage, and so can write past the
    room for it. The code therefore only ever gets tensors that are checked and held here.
    """

    name = "aoti"

    def __init__(self, facts: BuildFacts, code: LoadedCode | None = None) -> None:
        self.facts = facts
        self.where = facts.where
        self.has_hidden_state = facts.has_hidden_state
        self.hides_weights = facts.has_hidden_state
        self.device = facts.device
        self._code = code
        self._lock = threading.Lock()
        self._turns: dict[int, list[threading.RLock]] = {}
        self._calls = itertools.count()
        #: What the code reads in place of weights that have other strides or another device.
        self._converted: dict[str, torch.Tensor] = {}
        #: The weights that a CUDA graph may read from the library's memory. That is kept current.
        self._mirrored: set[str] = set()
        #: The values of the weights that the code has made copies or other constants of.
        self._derived_from: dict[str, torch.Tensor] = {}
        #: Each weight's address, layout and count of writes, when the code last had its values.
        self._seen: list[Any] = [None] * len(facts.sources)
        self._marked: list[Any] = []  # Kept alive, so that no other tensor gets such an address.

    @property
    def code(self) -> LoadedCode:
        """The loaded code. Each copy of a module has its own, since it has one set of weights."""
        with self._lock:
            self._code = self._code or self.facts.library.load()
        return self._code

    def turns(self) -> list[threading.RLock]:
        """A lock for each of torch's runners. Whoever holds them all keeps every call waiting."""
        # By process, since a fork leaves behind the threads that hold them.
        if (process := os.getpid()) not in self._turns:
            locks = [threading.RLock() for _ in range(self.facts.runner_count)]
            self._turns.setdefault(process, locks)
        return self._turns[process]

    def turn(self) -> threading.RLock:
        return self.turns()[next(self._calls) % self.facts.runner_count]

    def __call__(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        facts = self.facts
        tensors = self.tensors(weights)
        if self._code is None or _marks(tensors) != self._seen or self._outdated(tensors):
            self._bind(tensors)
        obstacle = facts.obstacle
        if facts.baked is not None and (name := facts.baked.changed(weights)):
            problem = f"the weight {quote(name)} has changed, and the code cannot follow that"
            obstacle = Obstacle(problem, COMPILE_AGAIN)
        return facts.call(self._run, leaves, functools.partial(self._detour, weights), obstacle)

    def _detour(self, weights: list[Any], obstacle: Obstacle, leaves: list[Any]) -> list[Any]:
        if self.facts.program is None:
            raise InputError(f"{self.where}: {obstacle.problem}.", obstacle.remedy)
        return self.facts.program(weights, leaves)

    def _outdated(self, tensors: list[Any]) -> set[str]:
        """The copied or folded weights whose values have changed, as through ``.data``."""
        if not self._derived_from:
            return set()
        own = dict(zip(self.facts.sources, tensors, strict=True))
        old = self._derived_from.copy()
        return {fqn for fqn, values in old.items() if not has_values(own[fqn], values)}

    def _run(self, inputs: list[torch.Tensor]) -> list[Any]:
        outputs = (self._code or self.code).run(inputs)
        if numbers := self.facts.numbers:
            return [out.item() if at in numbers else out for at, out in enumerate(outputs)]
        return outputs

    def tensors(self, weights: list[Any]) -> list[Any]:
        """The tensors of `BuildFacts.sources`, with None for one that only the library has."""
        return [
            weights[slot] if part is None else list(inner_tensors(weights[slot]))[part]
            for slot, part in self.facts.sources.values()
        ]

    def missing(self, tensors: list[Any]) -> list[str]:
        """The weights that have no values anywhere, and without which the code would crash."""
        pairs = zip(self.facts.sources, tensors, strict=True)
        absent = (fqn for fqn, t in pairs if t is None and fqn not in self.facts.built_in)
        return [fqn for fqn in absent if fqn not in self.facts.copies]

    def require(self, tensors: list[Any]) -> None:
        if missing := self.missing(tensors):
            problem = f"The package has no values for {quote(sorted(missing), 400)}."
            raise UnsupportedError(problem, "Pass them to load_constants first.")

    def start(self, weights: list[Any]) -> None:
        """Hand over the weights. The library keeps its own values of those that it cannot take."""
        tensors = self.tensors(weights)
        self._marked = tensors
        kept = self.facts.built_in.intersection(self.facts.fixed)
        marks = zip(self.facts.sources, _marks(tensors), strict=True)
        self._seen = [mark if fqn in kept else None for fqn, mark in marks]
        if not self.missing(tensors):
            self._bind(tensors)
        else:
            self._seen.append(None)  # So that no call finds all in order.

    def follow(self, weights: list[Any]) -> None:
        tensors = self.tensors(weights)
        if self._code is not None and not self.missing(tensors):
            with contextlib.suppress(InputError, UnsupportedError):  # The next call raises it.
                self._bind(tensors)

    def loader(self, weights: list[Any]) -> Any:
        if not self.missing(tensors := self.tensors(weights)):
            self._bind(tensors)
        return self.code.lend()

    @property
    def is_captured(self) -> bool:
        """Whether something may by now depend on the addresses of the weights."""
        return self.facts.may_be_captured and self.has_run

    @property
    def has_run(self) -> bool:
        return self._code is not None and self._code.has_run

    def reads_memory_of(self, fqn: str) -> bool:
        """Whether the code reads the module's tensor, and no copy that stays where it is."""
        is_handed = self._code is not None and fqn in self._code.handed_over
        return is_handed and fqn not in self._converted

    def _bind(self, tensors: list[Any]) -> None:
        self.require(tensors)
        code = self.code
        facts = self.facts
        with self._lock, ordinary_tensors():
            marks = _marks(tensors)
            rows = zip(facts.sources, tensors, marks, self._seen, strict=False)
            outdated = self._outdated(tensors)
            changed = {
                fqn: tensor
                for fqn, tensor, mark, seen in rows
                if tensor is not None and (mark != seen or fqn in outdated)
            }
            for fqn, tensor in changed.items():
                self.check(fqn, tensor, in_place=fqn in facts.written, may_move=fqn in facts.copies)
            if self.is_captured:
                self._mirrored |= (changed.keys() & facts.built_in) - code.handed_over
            for fqn in changed.keys() & self._mirrored:
                code.copy_weights({fqn: self.converted(fqn, changed[fqn])})
            if changed:
                code.use_weights({fqn: self._readable(fqn, t) for fqn, t in changed.items()})
            for fqn, tensor in changed.items():
                self._derived_from.pop(fqn, None)
                if fqn in self._converted or self._layout(fqn).is_folded:
                    self._derived_from[fqn] = tensor.detach().clone()
            self._seen = marks
            self._marked = tensors

    def _readable(self, fqn: str, tensor: torch.Tensor) -> torch.Tensor:
        expected = self._layout(fqn)
        if tensor.device == self.device_of(expected) and has_strides(tensor, expected.strides):
            self._converted.pop(fqn, None)
            return tensor.detach()
        if fqn in self._converted:
            overwrite(self._converted[fqn], tensor)
        else:
            self._converted[fqn] = self.converted(fqn, tensor)
        return self._converted[fqn]

    def converted(self, fqn: str, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a tensor that has passed `check`, in the layout that the code takes."""
        expected = self._layout(fqn)
        return restrided(tensor, expected.strides, self.device_of(expected))

    def check(self, fqn: str, tensor: torch.Tensor, in_place: bool, may_move: bool) -> None:
        """Refuse a tensor that the code cannot take, as it is if `in_place` or else as a copy."""
        expected = self._layout(fqn)
        if not is_ordinary(tensor):
            refuse_weight(fqn, f"must be a plain dense tensor, not a {type(tensor).__name__}")
        assert expected.dtype is not None
        dtype = torch_dtype(expected.dtype)
        strides = expected.strides
        device = self.device_of(expected)
        if (tensor.dtype, tuple(tensor.shape)) != (dtype, expected.sizes):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            refuse_weight(fqn, f"must be {dtype} {list(expected.sizes)}, not {found}")
        if tensor.device != device and (tensor.is_meta or not may_move):
            refuse_weight(fqn, f"must be on {device}, not on {tensor.device}")
        if (in_place or overlaps(expected.sizes, strides)) and not has_strides(tensor, strides):
            refuse_weight(
                fqn, f"must have the strides {list(strides)}, not {list(tensor.stride())}"
            )

    def _layout(self, fqn: str) -> CompiledWeight:
        expected = self.facts.expected[fqn]
        reason = self.facts.fixed.get(fqn)
        if reason or expected is None or expected.dtype is None:
            reason = reason or "is taken by the compiled code in a layout that is not known"
            problem = f"The weight {quote(fqn)} {reason}, so it cannot be replaced."
            raise UnsupportedError(problem, COMPILE_AGAIN)
        return expected

    def device_of(self, weight: CompiledWeight) -> torch.device:
        return CPU if weight.device == "cpu" else self.facts.device

    @property
    def written(self) -> Collection[str]:
        return self.facts.written

    @property
    def mode_conflicts(self) -> Mapping[str, str]:
        return self.facts.mode_conflicts

    def fork(self) -> Runtime:
        return CompiledRuntime(self.facts)

    def moved(self, move: Callable[[torch.device], torch.device]) -> Runtime:
        if move(self.facts.device) != self.facts.device:
            self.refuse(f"move from {self.facts.device}")
        return self

    def check_dtypes(self, cast: Callable[[torch.dtype], torch.dtype]) -> None:
        known = {weight.dtype for weight in self.facts.expected.values() if weight and weight.dtype}
        for dtype in map(torch_dtype, known):
            if cast(dtype) != dtype:
                self.refuse(f"change its weights from {dtype} to {cast(dtype)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRuntime, (self.facts,)


def _marks(tensors: list[Any]) -> list[Any]:
    try:
        addresses = map(torch.Tensor.data_ptr, tensors)
        strides = map(torch.Tensor.stride, tensors)
        counts = map(torch.Tensor.numel, tensors)
        return list(zip(addresses, strides, counts, map(write_count, tensors), strict=True))
    except (TypeError, RuntimeError):  # One is absent, or is an inference tensor, with no count.
        return [None if t is None else _mark(t) for t in tensors]


def _mark(tensor: torch.Tensor) -> tuple[object, ...]:
    writes = tensor.is_inference() or write_count(tensor)
    return tensor.data_ptr(), tensor.stride(), tensor.numel(), writes


def refuse_weight(name: str, problem: str) -> NoReturn:
    raise InputError(f"The weight {quote(name)} {problem}. No weight was replaced.")
