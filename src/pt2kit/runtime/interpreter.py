"""A checked graph as a flat list of calls over numbered slots.

No code is generated. Compiling it would take longer than the first answer does, and a loop
over prepared calls is as fast as FX's code, which looks up each operator by name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem, itemgetter
from typing import Any

from pt2kit.compat.dispatcher import fastest_call
from pt2kit.errors import UnsupportedError
from pt2kit.objects.control_flow import IMPLEMENTATIONS
from pt2kit.objects.decode.arguments import ArgumentDecoder, Operators
from pt2kit.schema.arguments import HIGHER_ORDER, result_items, result_of, subgraphs_of, value_name
from pt2kit.schema.program import Argument, Graph, Node, NodeReference, Subgraph

#: The function, what picks its arguments from the slots, its result's slot, the slots to clear.
_Step = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, list[int]]
#: Given a node and the function that computes it, it returns the function to call in its place.
Watch = Callable[[Node, Callable[..., Any]], Callable[..., Any]]
_CONTAINERS = (list, tuple, dict, slice)


class NeedsGraphModule(UnsupportedError):
    """The program uses something that only torch's own module can run."""


class _Slot(int):
    """Among a call's arguments, the slot of a value rather than a number."""

    __slots__ = ()


class Routine:
    """A graph as a function from its inputs to its outputs. Calls share no state."""

    def __init__(self, graph: Graph, calls: Operators, watch: Watch | None = None) -> None:
        planner = _Planner(graph, calls, watch)
        self._steps, self._result = planner.steps, planner.result
        self._input_count = len(graph.inputs)
        self._rest = planner.slots[self._input_count :]

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != self._input_count:
            raise TypeError(f"a subgraph takes {self._input_count} inputs, not {len(inputs)}")
        slots = [*inputs, *self._rest]
        for function, pick, result, dead in self._steps:
            slots[result] = function(*pick(slots))
            for slot in dead:
                slots[slot] = None
        return slots[self._result]


class _Planner(ArgumentDecoder):
    def __init__(self, graph: Graph, calls: Operators, watch: Watch | None) -> None:
        super().__init__(calls)
        self.watch = watch
        self.functions = {name: fastest_call(op) for name, op in calls.operators.items()}
        self.subgraphs: dict[str, Routine] = {}
        #: What each slot holds when a call starts: a constant, or nothing yet.
        self.slots: list[Any] = [None] * len(graph.inputs)
        self.steps: list[_Step] = []
        #: Each slot to the `dead` list of the last step that touches it.
        self.last_use: dict[int, list[int]] = {}
        self.values.update((value_name(arg) or "", _Slot(i)) for i, arg in enumerate(graph.inputs))
        for node in graph.nodes:
            self.plan(node)
        outputs = tuple(self.argument(arg) for arg in graph.outputs)
        self.result = self.slot_for(outputs[0] if graph.is_single_tensor_return else outputs)
        for _, _, slot, _ in self.steps:
            if slot != self.result:
                self.last_use[slot].append(slot)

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

    def plan(self, node: Node) -> None:
        function, outputs = self.functions[node.target], node.outputs
        is_higher_order = node.target.startswith(HIGHER_ORDER)
        if is_higher_order:
            function = self.higher_order(node, function)
        if self.watch is not None:
            function = self.watch(node, function)
        args, kwargs = self.call_arguments(node)
        if kwargs and _has_slot(kwargs):
            function, args = partial(_call_with_keywords, function), (kwargs, *args)
        elif kwargs:
            function = partial(function, **kwargs)
        slot = self.add_step(function, args)
        tensor = outputs[0].get("as_tensor") if len(outputs) == 1 else None
        if tensor is not None and not is_higher_order:
            self.values[tensor.name] = _Slot(slot)
        else:
            self.unpack(result_of(node), slot)

    def higher_order(self, node: Node, function: Any) -> Any:
        ours, count = IMPLEMENTATIONS.get(node.target, (None, -1))
        takes_keywords = node.target.endswith(("with_effects", "call_torchbind", "hints_wrapper"))
        has_known_form = takes_keywords or self.calls.binding(node).is_direct
        has_subgraph = next(subgraphs_of(node), None) is not None
        wraps_subgraph = has_subgraph and node.target.endswith("with_effects")
        if count in (None, len(node.inputs)) and has_known_form and not wraps_subgraph:
            return ours
        if has_subgraph:
            raise NeedsGraphModule(node.target)
        return function

    def unpack(self, result: Argument, slot: int) -> None:
        if (name := value_name(result)) is not None:
            self.values[name] = _Slot(slot)
        for key, item in result_items(result) or ():
            if "as_none" not in item:
                self.unpack(item, self.add_step(getitem, (_Slot(slot), key)))

    def add_step(self, function: Callable[..., Any], args: Sequence[Any]) -> int:
        places = [int(arg) if type(arg) is _Slot else self.slot_for(arg) for arg in args]
        result, last_use = len(self.slots), self.last_use
        self.slots.append(None)
        dead = last_use[result] = []
        for place in places:
            last_use[place] = dead
        pick: Callable[[list[Any]], Sequence[Any]]
        if len(places) > 1:
            pick = itemgetter(*places)
        else:  # Given one index, itemgetter would return no sequence.
            pick = itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
        self.steps.append((function, pick, result, dead))
        return result

    def slot_for(self, arg: Any) -> int:
        kind = type(arg)
        if kind is _Slot:
            return int(arg)
        if kind in _CONTAINERS and _has_slot(arg):
            return self.add_step(_PACKERS[kind], _parts(arg))
        self.slots.append(arg)
        return len(self.slots) - 1


def _parts(container: Any) -> Sequence[Any]:
    if type(container) is dict:
        return [part for item in container.items() for part in item]
    is_slice = type(container) is slice
    return (container.start, container.stop, container.step) if is_slice else container


def _has_slot(container: Any) -> bool:
    for part in _parts(container):
        if type(part) is _Slot or (type(part) in _CONTAINERS and _has_slot(part)):
            return True
    return False


def _call_with_keywords(function: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
    return function(*args, **kwargs)


_PACKERS: dict[type, Callable[..., Any]] = {
    list: lambda *items: list(items),
    tuple: lambda *items: items,
    dict: lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    slice: slice,
}
