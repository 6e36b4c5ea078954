"""Compiled code as a runtime. It reads the module's own tensors, and follows when they change."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.generated_cpp import CompiledWeight
from pt2kit.compat.eager import ordinary_tensors, write_count
from pt2kit.compat.inductor import LoadedCode
from pt2kit.errors import InputError, UnsupportedError, quote
from pt2kit.objects.devices import CPU, torch_dtype
from pt2kit.objects.views import inner_tensors, is_ordinary
from pt2kit.runtime.aoti.cache import Library
from pt2kit.runtime.aoti.call import CallByType, CompiledCall
from pt2kit.runtime.aoti.tensor_layout import has_strides, restrided
from pt2kit.runtime.base import Runtime
from pt2kit.schema.values import overlaps

COMPILE_AGAIN = (
    "Compile the model with pt2kit.aoti_compile_and_package, which leaves every weight out."
)


@dataclasses.dataclass(frozen=True)
class BuildFacts:
    """What the copies of a compiled module have in common."""

    where: str
    library: Library
    device: torch.device
    call: CompiledCall | CallByType
    #: The weights of the code, with the layout that it takes each in, if that is known.
    expected: dict[str, CompiledWeight | None]
    #: For each, the module's slot that holds it, and which inner tensor it is of a subclass.
    sources: dict[str, tuple[int, int | None]]
    #: Those that the library has values of its own for.
    built_in: frozenset[str]
    #: The places of the outputs that are Python numbers.
    numbers: frozenset[int]
    #: The names of the module's weights that the code writes to.
    written: frozenset[str]
    mode_conflicts: Mapping[str, str]
    has_hidden_state: bool


class CompiledRuntime(Runtime):
    """torch's own copying of a weight goes by the size of its storage, and so can write past the
    room for it. The code therefore only ever gets tensors that are checked and held here.
    """

    name = "aoti"

    def __init__(self, facts: BuildFacts, code: LoadedCode | None = None) -> None:
        self.facts, self.where, self.has_hidden_state = facts, facts.where, facts.has_hidden_state
        self._code, self._lock = code, threading.Lock()
        self._held: dict[str, torch.Tensor] = {}
        #: Each weight's address and count of writes, when the code last had its values.
        self._seen: list[Any] = [None] * len(facts.sources)
        self._marked: list[Any] = []  # Kept alive, so that no other tensor gets such an address.

    @property
    def code(self) -> LoadedCode:
        """Each copy has its own, since loaded code has one set of weights."""
        with self._lock:
            self._code = self._code or self.facts.library.load()
        return self._code

    def __call__(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        tensors = self.tensors(weights)
        if self._code is None or _marks(tensors) != self._seen:
            self.bind(weights)
        outputs = self.facts.call((self._code or self.code).run, leaves)
        if numbers := self.facts.numbers:
            return [out.item() if at in numbers else out for at, out in enumerate(outputs)]
        return outputs

    def tensors(self, weights: list[Any]) -> list[Any]:
        """In the order of `BuildFacts.sources`. None stands for one that only the library has."""
        return [
            weights[slot] if part is None else list(inner_tensors(weights[slot]))[part]
            for slot, part in self.facts.sources.values()
        ]

    def missing(self, weights: list[Any]) -> list[str]:
        """The code would crash without these."""
        pairs = zip(self.facts.sources, self.tensors(weights), strict=True)
        return [fqn for fqn, tensor in pairs if tensor is None and fqn not in self.facts.built_in]

    def require(self, weights: list[Any]) -> None:
        if missing := self.missing(weights):
            problem = f"The package has no values for {quote(sorted(missing), 400)}."
            raise UnsupportedError(problem, "Pass them to load_constants first.")

    def start(self, weights: list[Any], bound: Collection[int]) -> None:
        """Leave the library its own values until the module's change, but for the `bound` slots."""
        self._marked = self.tensors(weights)
        marks = zip(self.facts.sources.items(), _marks(self._marked), strict=True)
        self._seen = [
            mark if fqn in self.facts.built_in and slot not in bound else None
            for (fqn, (slot, _)), mark in marks
        ]
        if not self.missing(weights):
            self.bind(weights)
        else:
            self._seen.append(None)  # So that no call finds all in order.

    def bind(self, weights: list[Any]) -> None:
        self.require(weights)
        code, tensors = self.code, self.tensors(weights)
        with self._lock, ordinary_tensors():
            marks = _marks(tensors)
            ready = {
                fqn: self._bound(fqn, tensor)
                for fqn, tensor, mark, seen in zip(
                    self.facts.sources, tensors, marks, self._seen, strict=False
                )
                if mark != seen and tensor is not None
            }
            if ready:
                code.use_weights(ready)
            self._held.update(ready)
            self._seen, self._marked = marks, tensors

    def _bound(self, fqn: str, tensor: torch.Tensor) -> torch.Tensor:
        expected = self.facts.expected[fqn]
        is_shared = fqn in self.facts.written or (expected and has_strides_of(tensor, expected))
        # `data` has a count of writes of its own, which the code's own writes then go to.
        return self.fitted(fqn, tensor, in_place=bool(is_shared)).data

    def fitted(
        self, fqn: str, tensor: torch.Tensor, in_place: bool, may_move: bool = False
    ) -> torch.Tensor:
        """The tensor itself or a copy, in the layout that the code takes."""
        expected = self.facts.expected[fqn]
        if expected is None or expected.dtype is None:
            problem = f"The layout in which the compiled code takes {quote(fqn)} is not known"
            raise UnsupportedError(f"{problem}, so it cannot be replaced.", COMPILE_AGAIN)
        if not is_ordinary(tensor):
            refuse_weight(fqn, f"must be a plain dense tensor, not a {type(tensor).__name__}")
        dtype, strides = torch_dtype(expected.dtype), expected.strides
        device = self.device_of(expected)
        if (tensor.dtype, tuple(tensor.shape)) != (dtype, expected.sizes):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            refuse_weight(fqn, f"must be {dtype} {list(expected.sizes)}, not {found}")
        if tensor.device != device and not (may_move and tensor.is_cpu):
            refuse_weight(fqn, f"must be on {device}, not on {tensor.device}")
        if (in_place or overlaps(expected.sizes, strides)) and not has_strides(tensor, strides):
            refuse_weight(
                fqn, f"must have the strides {list(strides)}, not {list(tensor.stride())}"
            )
        return tensor.detach() if in_place else restrided(tensor, strides, device)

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


def has_strides_of(tensor: torch.Tensor, expected: CompiledWeight) -> bool:
    fits = is_ordinary(tensor) and tensor.dim() == len(expected.strides)
    return fits and has_strides(tensor, expected.strides)


def _marks(tensors: list[Any]) -> list[Any]:
    try:
        return list(
            zip(map(torch.Tensor.data_ptr, tensors), map(write_count, tensors), strict=True)
        )
    except (TypeError, RuntimeError):  # One is absent, or is an inference tensor, with no count.
        return [
            t if t is None else (t.data_ptr(), t.is_inference() or write_count(t)) for t in tensors
        ]


def refuse_weight(name: str, problem: str) -> NoReturn:
    raise InputError(f"The weight {quote(name)} {problem}. No weight was replaced.")
