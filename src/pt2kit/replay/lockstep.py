"""Two programs that run side by side, so that no value has to be kept until the other has it.

The interpreter's calls nest, in subgraphs and in autocast regions, so one side runs in a thread.
The two take strict turns, each with its own random numbers.
"""

from __future__ import annotations

import queue
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pt2kit.checks.effects import is_in_place
from pt2kit.passes.rewriter import FUSED
from pt2kit.replay.distance import Distance, Tolerances, distance, has_nan
from pt2kit.replay.plain_values import is_measurable
from pt2kit.replay.player import Answer, Player
from pt2kit.replay.randomness import Generators
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.schema.arguments import ATEN, names_made, result_items, result_of, value_name
from pt2kit.schema.examples import RecordedCall
from pt2kit.schema.program import Argument, Node
from pt2kit.tools.diff.counterparts import (
    Counterparts,
    Dataflow,
    Point,
    nodes_in_order,
)
from pt2kit.tools.precision.record import read_record

#: It returns the tensor that the program is to go on with.
_Visit = Callable[[Point, torch.Tensor], torch.Tensor]
_UNFILLED = (f"{ATEN}empty", f"{ATEN}new_empty")


class WatchedModel:
    """A model of a player. Unless it runs on the interpreter, only its outputs can be seen."""

    def __init__(self, player: Player, name: str, on_node: Callable[[], object]) -> None:
        self.player = player
        self.name = name
        self._on_node = on_node
        runtime = player.states[name].runtime
        self.flow: Dataflow | None = None
        #: Why it has no `flow`, if so.
        self.hindrance = ""
        if not (isinstance(runtime, GraphRuntime) and runtime.can_be_watched):
            is_python = type(runtime) is GraphRuntime
            self.hindrance = (
                "runs through FX" if is_python else f"runs on the {runtime.name} runtime"
            )
        elif any("dual_level" in node.target for node in nodes_in_order(runtime.graph)):
            self.hindrance = "uses forward-mode AD, which two threads cannot do at once"
        else:
            self.flow = Dataflow(player.reader.program(name, samples=False))
        record = read_record(self.flow.checked.model) if self.flow else None
        stored = record.weights.items() if record else ()
        self._parts = {name: one.names(name) for name, one in stored}
        self._wholes = {part: name for name, parts in self._parts.items() for part in parts}
        #: Of the last call.
        self.first_nan: Point | None = None

    def whole_name(self, weight: str) -> str:
        """Name the weight that this one holds the codes or the scales of, or else itself."""
        return self._wholes.get(weight, weight)

    def saved_parts(self, whole: str) -> list[Any]:
        return [self.player.saved(self.name, part) for part in self._parts.get(whole, [whole])]

    def fusion_note(self, point: Point) -> str | None:
        """Say which nodes the step that makes `point` stands for, if it is a fused one."""
        runtime = self.player.states[self.name].runtime
        if not isinstance(runtime, GraphRuntime):
            return None
        for node, sources in runtime.steps():
            is_fused = len(sources) > 1 and node.target.startswith(FUSED)
            if is_fused and point.ref.name in names_made(sources[-1]):
                names = ", ".join(names_made(source)[0] for source in sources)
                return f"{point.ref.name} comes from the step {node.target}, which does {names}."
        return None

    def play(self, call: RecordedCall, visit: _Visit = lambda _, tensor: tensor) -> Answer:
        """Make a call, in which `visit` gets each tensor the first time that its node runs."""
        runtime = self.player.states[self.name].runtime
        self.first_nan = None
        if self.flow is None or not isinstance(runtime, GraphRuntime):
            return self.player.play(call)
        points = self.flow.by_place
        seen = set[Point]()
        unfilled = weakref.WeakSet[torch.UntypedStorage]()
        positions = {id(node): n for n, node in enumerate(nodes_in_order(runtime.graph))}

        def watch(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
            def look(name: str, value: Any) -> Any:
                point = points.get((positions[id(node)], name))
                if point is None or not is_measurable(value):
                    return value
                if node.target.startswith(_UNFILLED):
                    unfilled.add(value.untyped_storage())
                if value.untyped_storage() in unfilled:
                    return value
                if self.first_nan is None and has_nan(value):
                    self.first_nan = point
                if point in seen:
                    return value
                seen.add(point)
                self._on_node()
                return visit(point, value)

            return lambda *args, **kwargs: _mapped(result_of(node), function(*args, **kwargs), look)

        return self.player.play(call, runtime.watched(watch))


def _mapped(result: Argument, value: Any, function: Callable[[str, Any], Any]) -> Any:
    if (name := value_name(result)) is not None:
        return function(name, value)
    for key, item in result_items(result) or ():
        if "as_none" not in item and (new := _mapped(item, value[key], function)) is not value[key]:
            parts = dict(value) if isinstance(value, dict) else list(value)
            parts[key] = new  # type: ignore[index]
            value = tuple(parts) if isinstance(value, tuple) else parts
    return value


class _Stopped(BaseException):
    """Ends the leader's call, past every handler of errors."""


class _Leader:
    """A call that runs only as far as it is asked to. `wanted` are the values that it stops at."""

    def __init__(
        self, model: WatchedModel, call: RecordedCall, wanted: set[Point], generators: Generators
    ) -> None:
        self._generators = generators
        self._states = generators.states()
        self._go = queue.SimpleQueue[bool]()
        self._stops = queue.SimpleQueue[Any]()
        #: Where it stands, and once it has ended, its answer.
        self.at: tuple[Point, torch.Tensor] | None = None
        self.answer: Answer | None = None

        def wait() -> None:
            if not self._go.get():
                raise _Stopped

        def visit(point: Point, tensor: torch.Tensor) -> torch.Tensor:
            if point in wanted:
                self._stops.put((point, tensor))
                wait()
            return tensor

        def run() -> None:
            try:
                wait()
                self._stops.put(model.play(call, visit))
            except BaseException as error:
                self._stops.put(error)

        self._thread = threading.Thread(target=run, name="pt2kit-compare", daemon=True)
        self._thread.start()

    def advance(self) -> None:
        own = self._generators.states()
        self.at = None
        self._generators.restore(self._states)
        self._go.put(True)
        stop = self._stops.get()
        self._states = self._generators.states()
        self._generators.restore(own)
        if isinstance(stop, BaseException):
            raise stop
        if isinstance(stop, Answer):
            self.answer = stop
        else:
            self.at = stop

    def close(self) -> None:
        self._go.put(False)
        self._thread.join()


def run_in_step(
    models: tuple[WatchedModel, WatchedModel],
    calls: tuple[RecordedCall, RecordedCall],
    pairs: Iterable[Counterparts],
    tolerances: Tolerances,
    *,
    is_isolated: bool = False,
) -> tuple[Answer, Answer, dict[Counterparts, Distance]]:
    """Both answers, and the distance of each pair that both sides reached.

    If `is_isolated`, the second side goes on with the values of the first, so that each distance
    is only what its own node adds.
    """
    by_second = defaultdict[Point, list[Counterparts]](list)
    last_use = dict[Point, int]()
    for pair in sorted(pairs, key=lambda pair: (pair.b.order, pair.a.order)):
        by_second[pair.b].append(pair)
        last_use[pair.a] = pair.b.order
    held: dict[Point, torch.Tensor] = {}
    distances: dict[Counterparts, Distance] = {}

    def fetch(wanted: Point, now: int) -> torch.Tensor | None:
        """The first side's value, or None if it lies in a branch that was not taken."""
        while leader.answer is None and (leader.at is None or leader.at[0].order < wanted.order):
            if leader.at is not None and last_use[leader.at[0]] >= now:
                held[leader.at[0]] = leader.at[1].clone()
            leader.advance()
        return leader.at[1] if leader.at and leader.at[0] is wanted else held.get(wanted)

    def visit(point: Point, tensor: torch.Tensor) -> torch.Tensor:
        for passed in [early for early in held if last_use[early] < point.order]:
            del held[passed]
        for pair in by_second.get(point, ()):
            if (first := fetch(pair.a, point.order)) is None:
                continue
            taken = (getattr(torch, n) for n in pair.a.dtypes_taken + pair.b.dtypes_taken)
            found = distance(first, tensor, tolerances, may_cast=True, made_from=taken)
            is_unlike = found.largest and found.place is None
            if is_isolated and not found.beyond and pair.is_exact_cast:
                distances[pair] = Distance()  # What shows is the rounding of its input.
            elif pair.is_sure or not is_unlike:
                distances[pair] = found
            if is_isolated and found.largest and not is_unlike:
                is_kept = is_in_place(point.step.node.target)
                tensor = (tensor if is_kept else torch.empty_like(tensor)).copy_(first)
        return tensor

    generators = Generators(models[0].player.devices | models[1].player.devices)
    with generators.borrowed():
        leader = _Leader(models[0], calls[0], set(last_use), generators)
        try:
            second = models[1].play(calls[1], visit)
            while leader.answer is None:
                leader.advance()
        finally:
            leader.close()
    return leader.answer, second, distances
