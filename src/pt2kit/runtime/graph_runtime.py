"""The Python runtime, which is also the base of the others that run a program's graph."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.compat.eager import is_fake
from pt2kit.compat.tracing_state import run_at_trace_time
from pt2kit.errors import UnsupportedError
from pt2kit.limits import Trust
from pt2kit.objects.control_flow import with_effects
from pt2kit.objects.decode.arguments import Operators
from pt2kit.objects.decode.values import decoder_without_data
from pt2kit.objects.devices import META, Placement
from pt2kit.objects.input_dtypes import DtypeChecker
from pt2kit.objects.input_layouts import InputLayouts
from pt2kit.objects.operators import operator_schema
from pt2kit.objects.preconditions import preconditions_of
from pt2kit.plans.default_dtype import exported_nodes, with_explicit_dtypes
from pt2kit.plans.wiring import Wiring
from pt2kit.runtime.base import Convert, Runtime
from pt2kit.runtime.inputs import input_error_for
from pt2kit.runtime.interpreter import NeedsGraphModule, Routine, Watch
from pt2kit.schema.program import Graph, Node, TensorMeta


class GraphRuntime(Runtime):
    """Runs a program's graph. A subclass runs it another way by overriding `_prepare`.

    `checked` has no weights, and its objects are live. `weights` names those of each call.
    """

    name = "python"
    runs_in_cpp = False

    @classmethod
    def load_library(cls) -> None:
        """Do the slow work that all programs need, before the garbage collector is paused."""

    def __init__(
        self, checked: Checked, weights: Sequence[str], placement: Placement, trust: Trust
    ) -> None:
        self._exported = checked
        checked = with_explicit_dtypes(checked)
        self._checked = checked
        self.where = checked.model.where
        self._weights = weights
        self._trust = trust
        self._is_lowered = checked.ranks is not None and checked.ranks.is_lowered
        self.is_differentiable = not self._is_lowered
        self._operators = Operators(checked, decoder_without_data(placement, trust, checked.limits))
        self.has_hidden_state = bool(checked.model.objects or checked.model.constants)
        self._wiring = Wiring(checked, weights)
        self._layouts = InputLayouts(checked, self._operators.operators)
        #: It gets the graph as FX when something first traces it.
        self._fx = _LazyGraph(checked, self._operators, self._layouts)
        self._run = self._prepare()
        for meta in self._input_tensors():
            placement(meta.device)
        self._placement = placement.so_far()
        self._operators.decoder.placement = self._placement

    def _prepare(self) -> Callable[..., Any]:
        try:
            return Routine(self._checked.graph, self._operators)
        except NeedsGraphModule:
            self._fx.make()
            return self._fx.functions[0]

    @property
    def graph(self) -> Graph:
        return self._exported.graph

    @property
    def can_be_watched(self) -> bool:
        return isinstance(self._run, Routine)

    def watched(self, watch: Watch) -> GraphRuntime:
        """The same, with each node of `graph` called through `watch`."""
        exported = exported_nodes(self._checked.graph, self._exported.graph)

        def watch_exported(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
            return watch(exported[id(node)], function) if id(node) in exported else function

        return self.with_watched_steps(watch_exported)

    @property
    def can_be_timed(self) -> bool:
        return self.runs_in_cpp or self.can_be_watched

    def steps(self) -> list[tuple[Node, list[Node]]]:
        """List the nodes that it runs, each with the exported ones that it stands for."""
        return [(node, [node]) for graph in self._checked.graphs() for node in graph.nodes]

    def with_watched_steps(self, watch: Watch) -> GraphRuntime:
        """The same, with each of the `steps` called through `watch`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._run = Routine(self._checked.graph, self._operators, watch)
        return twin

    def __call__(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        conformed = self._layouts.conformed(leaves)
        try:
            if self._is_lowered:
                with torch.no_grad():
                    results = self._compute(weights, conformed)
            else:
                results = self._compute(weights, conformed)
        except RuntimeError as error:
            self._raise_explained(error, leaves)
        if conformed is leaves:
            return results
        return self._layouts.write_back(leaves, conformed, results)

    def _raise_explained(self, error: RuntimeError, leaves: list[Any]) -> NoReturn:
        if (explained := input_error_for(error, self._exported, leaves)) is None:
            raise error
        raise explained from error

    def traced(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        self._fx.make()
        conformed = self._layouts.with_copies(leaves)
        with torch.no_grad() if self._is_lowered else contextlib.nullcontext():
            results = self._wiring.call(self._fx.functions[0], _copy, weights, conformed)
        return self._layouts.write_back(leaves, conformed, results)

    def refuse_backward(self) -> NoReturn:
        if not self._is_lowered:
            super().refuse_backward()
        problem = f"{self.where}: a rank's program on plain shards cannot compute gradients."
        raise UnsupportedError(problem, "Train the model itself, on its DTensors.")

    def _compute(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        return self._wiring.call(self._run, _copy, weights, leaves)

    @cached_property
    def written(self) -> Collection[str]:
        operators = self._operators.operators.items()
        schemas = {name: operator_schema(operator) for name, operator in operators}
        return replace(self._checked, schemas=schemas).written

    @cached_property
    def mode_conflicts(self) -> Mapping[str, str]:
        from pt2kit.checks.modes import mode_conflicts

        return mode_conflicts(self._checked.graph)

    def fork(self) -> Runtime:
        if not self.has_hidden_state:
            return self
        model = self._exported.model
        values = (*model.objects.values(), *model.constants.values())
        fakes = {id(value): value for value in values if is_fake(value)}  # They cannot be copied.
        objects, constants = copy.deepcopy((model.objects, model.constants), fakes)
        model = replace(model, objects=objects, constants=constants)
        checked = replace(self._exported, model=model)
        return type(self)(checked, self._weights, self._placement, self._trust)

    def moved(self, move: Callable[[torch.device], torch.device]) -> Runtime:
        """Move the graph, but for devices that no input or weight was on, as in ``x.cpu()``."""
        if self._checked.is_traced_on_meta and (conditions := preconditions_of(self._exported)):
            conditions.require_sound_on({move(META).type})
        kinds = {meta.device.type for meta in self._input_tensors()}
        placement = self._placement.moved(move, kinds)
        if placement is self._placement:
            return self
        return type(self)(self._exported, self._weights, placement, self._trust)

    def check_dtypes(self, cast: Callable[[torch.dtype], torch.dtype]) -> None:
        DtypeChecker(self._exported).check_cast(cast)

    def check_memory_format(self, convert: Convert) -> None:
        self._layouts.check_memory_format(convert)

    def _input_tensors(self) -> list[TensorMeta]:
        described = (given.description for given in self._checked.inputs)
        return [meta for meta in described if isinstance(meta, TensorMeta)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._exported, self._weights, self._placement, self._trust)


def _copy(target: Any, source: Any) -> None:
    target.copy_(source)


class _LazyGraph:
    def __init__(self, checked: Checked, operators: Operators, layouts: InputLayouts) -> None:
        functions: list[Callable[..., Any]] = []
        self.functions = functions

        def make() -> None:
            if not functions:
                from pt2kit.fx.decode.program import decode_function

                layouts.prepare()
                functions.append(decode_function(checked, operators, with_effects))

        self.make = run_at_trace_time(make)
