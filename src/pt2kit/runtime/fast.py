"""The runtime for inference: a program after its passes, on our kernels if they can be built."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.compat.eager import is_plain_tensor, is_under_a_mode
from pt2kit.errors import UnsupportedError
from pt2kit.objects.decode.arguments import Operators
from pt2kit.passes.pipeline import optimize
from pt2kit.passes.rewriter import FUSED
from pt2kit.plans.default_dtype import exported_nodes
from pt2kit.plans.encoding import Code, RoutineWriter
from pt2kit.plans.fast_code import ExpectedTensor, expected_tensors, lower_fast
from pt2kit.plans.lowering import inline_objects
from pt2kit.plans.schedule import first_registers
from pt2kit.runtime.cpp import CppRuntime
from pt2kit.runtime.cpp_library import native_classes
from pt2kit.runtime.direct import DirectCall, direct_call
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.runtime.interpreter import NeedsGraphModule, Routine, Watch
from pt2kit.runtime.weight_slots import WeightSlots
from pt2kit.schema.program import Node

_LOG: Final = logging.getLogger("pt2kit")
#: From the weights and the leaves to the results, or to None if the call is not as expected.
_Attempt = Callable[[list[Any], list[Any]], "list[Any] | None"]


@functools.cache
def _has_library() -> bool:
    try:
        native_classes()
    except UnsupportedError as error:
        _LOG.warning(
            "pt2kit: The fast runtime runs on torch's operators, without its kernels. %s", error
        )
        return False
    return bool(native_classes().FastRunner.has_kernels())


class FastRuntime(CppRuntime):
    """Runs the optimized graph. A call that its passes did not foresee runs the exported one."""

    name = "fast"

    @classmethod
    def load_library(cls) -> None:
        _has_library()

    def _prepare(self) -> Callable[..., Any]:
        self.is_differentiable = False
        self.optimized = optimize(self._checked, self._operators.decoder.placement.map)
        self._runner: Any = None
        self._direct: DirectCall | None = None
        self._ordinary: dict[type, GraphRuntime] = {}
        #: None where it runs in C++.
        self._attempt: _Attempt | None = None
        if _has_library():
            try:
                self._find_inputs()
                code = lower_fast(
                    self._checked, self.optimized, self._operators.decoder.placement.map
                )
                self._runner = self._link(native_classes().FastRunner, code)
                return self._runner.run
            except UnsupportedError as error:
                _LOG.info("pt2kit: The fast runtime steps through it in Python. %s", error.problem)
        self.runs_in_cpp = False
        self._attempt = self._in_python(watch=None)
        return self._attempt

    def adopt(self, weights: list[Any]) -> None:
        if self._runner is not None:
            taken = [weights[slot] for slot in self._taken]
            self._runner.narrow([one if is_plain_tensor(one) else None for one in taken])

    def try_directly(
        self, slots: WeightSlots, module: torch.nn.Module, leaves: list[Any], has_state: bool
    ) -> Any:
        if self._direct is None:
            is_possible = self._runner is not None and self._maps_tensors()
            direct = is_possible and direct_call(self._runner, slots, self._taken, has_state)
            self._direct = direct or (lambda module, leaves: False)
        results = self._direct(module, leaves)
        if results is True:
            try:
                native_classes().FastRunner.throw_direct_failure()
            except RuntimeError as error:
                self._raise_explained(error, leaves)
        return results

    def _maps_tensors(self) -> bool:
        """Tell whether it takes and gives only tensors, and needs nothing done to its inputs."""
        checked = self._checked
        args = checked.graph.inputs + checked.graph.outputs
        is_plain = self.optimized.is_plain_aten and self._layouts.has_plain_samples
        return is_plain and not checked.written_leaves and all("as_tensor" in arg for arg in args)

    @property
    def can_be_watched(self) -> bool:
        try:
            Routine(self._checked.graph, self._operators)
        except NeedsGraphModule:
            return False
        return True

    def watched(self, watch: Watch) -> GraphRuntime:
        exported = {id(node): sources for node, sources in self.steps()}

        def watch_step(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
            if not (sources := exported.get(id(node))):
                return function
            if len(sources[-1].outputs) == len(node.outputs):
                return watch(sources[-1], function)
            unused = (None,) * (len(sources[-1].outputs) - 1)
            whole = watch(sources[-1], lambda *args, **kwargs: (function(*args, **kwargs), *unused))
            return lambda *args, **kwargs: whole(*args, **kwargs)[0]

        return self.with_watched_steps(watch_step)

    def steps(self) -> list[tuple[Node, list[Node]]]:
        exported = exported_nodes(self._checked.graph, self._exported.graph)
        steps = []
        for node in (node for graph in self.optimized.checked.graphs() for node in graph.nodes):
            sources = self.optimized.sources.get(id(node), [])
            is_exported = bool(sources) and id(sources[-1]) in exported
            found = [exported[id(one)] for one in sources if is_exported and id(one) in exported]
            steps.append((node, found))
        return steps

    def with_watched_steps(self, watch: Watch) -> GraphRuntime:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._attempt = self._in_python(watch)
        return twin

    def _compute(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        kind = GraphRuntime
        results = None
        if self._attempt is not None:
            results = self._attempt(weights, leaves)
        elif self._overriding(values := self._values(weights, leaves)) is None:
            kind = CppRuntime
            results, _ = self._run(values)
        if results is not None:
            return results
        if kind not in self._ordinary:
            _LOG.info(
                "pt2kit: %s: a call runs without passes, since it is under a mode, has a dynamic "
                "size below %d, or has a tensor of another kind or layout than was exported.",
                self.where,
                self.optimized.least_size,
            )
            self._ordinary[kind] = kind(self._exported, self._weights, self._placement, self._trust)
        with torch.no_grad():
            return self._ordinary[kind](weights, leaves)

    def _in_python(self, watch: Watch | None) -> _Attempt:
        from pt2kit.runtime.fused import fused_steps

        steps = fused_steps()
        if _has_library():
            steps |= {name: _kernel(name) for name in steps if name != f"{FUSED}kept"}
        checked = self.optimized.checked
        try:
            routine = Routine(
                checked.graph, Operators(checked, self._operators.decoder, steps), watch
            )
        except NeedsGraphModule:
            return lambda weights, leaves: None
        devices = self._operators.decoder.placement.map
        expected = expected_tensors(self._checked, self.optimized, devices)
        slots = {name: slot for slot, name in enumerate(self._weights)}
        taken = [slots[name] for name in checked.weight_inputs]
        objects = [None] * len(inline_objects(self._checked))
        wiring = self._wiring

        def attempt(weights: list[Any], leaves: list[Any]) -> list[Any] | None:
            values = [weights[slot] for slot in taken] + objects + leaves
            if is_under_a_mode() or not all(_fits(values[one.place], one) for one in expected):
                return None
            with torch.no_grad():
                return wiring.call(routine, torch.Tensor.copy_, weights, leaves)

        return attempt


def _fits(value: Any, expected: ExpectedTensor) -> bool:
    if not is_plain_tensor(value) or value.dtype != getattr(torch, expected.dtype):
        return False
    device, _ = expected.device
    if device not in (value.device.type, str(value.device)) or value.dim() != len(expected.sizes):
        return False
    if expected.must_be_contiguous and not value.is_contiguous():
        return False
    sizes = zip(value.shape, expected.sizes, strict=True)
    return all(size == wanted if wanted >= 0 else size >= -1 - wanted for size, wanted in sizes)


def _kernel(name: str) -> Callable[..., Any]:
    """Make a function that runs one fused step in C++."""

    @functools.cache
    def runner(count: int) -> Any:
        writer = RoutineWriter(Code(), count)
        writer.close((writer.builtin(name, *first_registers(count)),))
        return native_classes().Runner(writer.code.encoded(), [], 1)

    return lambda *args: runner(len(args)).run(list(args))[0][0]
