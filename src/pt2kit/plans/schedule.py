"""A graph as a flat list of steps over numbered slots, each freed after its last use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from pt2kit.schema.arguments import HIGHER_ORDER, result_items, result_of, value_name
from pt2kit.schema.program import Argument, Graph, Node

#: The function, the places of its operands, and the slots to clear afterwards.
Step = tuple[Any, list[int], list[int]]
_CONTAINERS = (list, tuple, dict, slice)


class Register(int):
    """Among a call's arguments, the slot of a value rather than a number."""

    __slots__ = ()


class Schedule(ABC):
    """The inputs fill the first slots, and each step fills the next.

    A place is a slot or, counting down from -1, a constant.
    """

    #: What makes each kind of container from its parts, and what takes an item out of one.
    packers: Mapping[type, Any]
    getitem: Any

    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        #: The function of each, and the places of its operands.
        self.steps: list[tuple[Any, list[int]]] = []
        #: What stands for each value of the graph.
        self.values: dict[str, Any] = {}

    @abstractmethod
    def constant(self, value: Any) -> int:
        """Its place."""

    def add_step(self, function: Any, args: Sequence[Any]) -> Register:
        places = [int(arg) if type(arg) is Register else self.place_of(arg) for arg in args]
        self.steps.append((function, places))
        return Register(self.input_count + len(self.steps) - 1)

    def place_of(self, arg: Any) -> int:
        kind = type(arg)
        if kind is Register:
            return int(arg)
        if kind in _CONTAINERS and has_register(arg):
            return int(self.add_step(self.packers[kind], contents_of(arg)))
        return self.constant(arg)

    def finished(self, result: int) -> list[Step]:
        """The steps, each with the slots that it is the last to touch. `result` outlives them."""
        steps: list[Step] = [(function, places, []) for function, places in self.steps]
        last_use = {}
        for slot, (_, places, dead) in enumerate(steps, self.input_count):
            last_use[slot] = dead
            for place in places:
                last_use[place] = dead
        for slot in range(self.input_count, self.input_count + len(steps)):
            if slot != result:
                last_use[slot].append(slot)
        return steps


class GraphSchedule(Schedule):
    @abstractmethod
    def argument(self, arg: Argument) -> Any: ...

    @abstractmethod
    def add_call(self, node: Node) -> Register:
        """Add the steps of a node, and return the slot of its whole result."""

    def add_graph(self, graph: Graph, inputs: Sequence[Any]) -> Any:
        """Add the steps of every node, and return what stands for the graph's result."""
        values = self.values
        values.update(zip((value_name(arg) or "" for arg in graph.inputs), inputs, strict=True))
        for node in graph.nodes:
            slot, outputs = self.add_call(node), node.outputs
            tensor = outputs[0].get("as_tensor") if len(outputs) == 1 else None
            if tensor is not None and not node.target.startswith(HIGHER_ORDER):
                values[tensor.name] = slot
            else:
                self._unpack(result_of(node), slot)
        results = tuple(self.argument(arg) for arg in graph.outputs)
        return results[0] if graph.is_single_tensor_return else results

    def _unpack(self, result: Argument, slot: Register) -> None:
        if (name := value_name(result)) is not None:
            self.values[name] = slot
        for key, item in result_items(result) or ():
            if "as_none" not in item:
                self._unpack(item, self.add_step(self.getitem, (slot, key)))


def first_registers(count: int) -> list[Register]:
    return list(map(Register, range(count)))


def contents_of(container: Any) -> Sequence[Any]:
    if type(container) is dict:
        return [part for item in container.items() for part in item]
    is_slice = type(container) is slice
    return (container.start, container.stop, container.step) if is_slice else container


def has_register(container: Any) -> bool:
    for part in contents_of(container):
        if type(part) is Register or (type(part) in _CONTAINERS and has_register(part)):
            return True
    return False
