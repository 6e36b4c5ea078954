"""A checked graph as a flat list of calls over numbered slots.

No code is generated. Compiling it would take longer than the first answer does, and a loop
over prepared calls is as fast as FX's code, which looks up each operator by name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem, itemgetter
from typing import Any

from pt2kit.compat.dispatcher import fastest_call
from pt2kit.errors import UnsupportedError
from pt2kit.objects.control_flow import in_python
from pt2kit.objects.decode.arguments import ArgumentDecoder, Operators
from pt2kit.plans.schedule import GraphSchedule, Register, first_registers, has_register
from pt2kit.schema.arguments import HIGHER_ORDER, subgraphs_of
from pt2kit.schema.program import Graph, Node, NodeReference, Subgraph

#: The function, what picks its arguments from the slots, its result's slot, the slots to clear.
_Step = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, list[int]]
#: Given a node and the function that computes it, it returns the function to call in its place.
Watch = Callable[[Node, Callable[..., Any]], Callable[..., Any]]


class NeedsGraphModule(UnsupportedError):
    """The program uses something that only torch's own module can run."""


class Routine:
    """A graph as a function from its inputs to its outputs. Calls share no state."""

    def __init__(self, graph: Graph, calls: Operators, watch: Watch | None = None) -> None:
        count = len(graph.inputs)
        self._input_count = count
        planner = _Planner(count, calls, watch)
        self._result = planner.place_of(planner.add_graph(graph, first_registers(count)))
        self._steps: list[_Step] = [
            (function, _picker(places), result, dead)
            for result, (function, places, dead) in enumerate(planner.finished(self._result), count)
        ]
        # The place of a constant is negative, and so counts from the end.
        self._rest = [None] * len(self._steps) + planner.constants[::-1]

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != self._input_count:
            raise TypeError(f"a subgraph takes {self._input_count} inputs, not {len(inputs)}")
        slots = [*inputs, *self._rest]
        for function, pick, result, dead in self._steps:
            slots[result] = function(*pick(slots))
            for slot in dead:
                slots[slot] = None
        return slots[self._result]


class _Planner(ArgumentDecoder, GraphSchedule):
    getitem = staticmethod(getitem)
    packers: Mapping[type, Callable[..., Any]] = {
        list: lambda *items: list(items),
        tuple: lambda *items: items,
        dict: lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
        slice: slice,
    }

    def __init__(self, input_count: int, calls: Operators, watch: Watch | None) -> None:
        ArgumentDecoder.__init__(self, calls)
        GraphSchedule.__init__(self, input_count)
        self.watch = watch
        self.functions = {name: fastest_call(op) for name, op in calls.operators.items()}
        self.subgraphs: dict[str, Routine] = {}
        self.constants: list[Any] = []

    def constant(self, value: Any) -> int:
        self.constants.append(value)
        return -len(self.constants)

    def missing(self, name: str) -> Any:
        raise KeyError(name)  # The checks have seen every name defined.

    def subgraph(self, subgraph: Subgraph) -> Routine:
        if subgraph.name not in self.subgraphs:
            self.subgraphs[subgraph.name] = Routine(subgraph.graph, self.calls, self.watch)
        return self.subgraphs[subgraph.name]

    def attribute(self, name: str, value: Any) -> Any:
        return value

    def whole_node(self, reference: NodeReference) -> Any:
        return self.argument(reference.value)

    def add_call(self, node: Node) -> Register:
        function = self.functions[node.target]
        if node.target.startswith(HIGHER_ORDER):
            function = self.higher_order(node, function)
        if self.watch is not None:
            function = self.watch(node, function)
        args, kwargs = self.call_arguments(node)
        if kwargs and has_register(kwargs):
            function = partial(_call_with_keywords, function)
            args = (kwargs, *args)
        elif kwargs:
            function = partial(function, **kwargs)
        return self.add_step(function, args)

    def higher_order(self, node: Node, function: Any) -> Any:
        if (ours := in_python(node)) is not None:
            return ours
        if next(subgraphs_of(node), None) is not None:
            raise NeedsGraphModule(node.target)
        return function


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    # Given one index, itemgetter would return no sequence.
    return itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


def _call_with_keywords(function: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
    return function(*args, **kwargs)
