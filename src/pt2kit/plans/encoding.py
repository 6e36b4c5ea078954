"""The stored form of a plan, which is MessagePack. ``cpp/src`` reads it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Raw

from pt2kit.errors import quote
from pt2kit.plans.schedule import Register, Schedule, contents_of
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_NAME, LAYOUTS, MEMORY_FORMATS, device_text
from pt2kit.schema.program import Device
from pt2kit.schema.values import Global, Value

PLAN_VERSION: Final = 1
#: In a stored plan, the device that whoever opens it may choose.
CHOSEN_LATER: Final = Device("<chosen later>")
_TAGS: Final = {
    **dict.fromkeys(DTYPE_BY_NAME, "dtype"),
    **dict.fromkeys(LAYOUTS.values(), "layout"),
    **dict.fromkeys(MEMORY_FORMATS.values(), "memory_format"),
}
#: The steps that only put values together or take them apart.
_PACKING: Final = frozenset({"list", "tuple", "getitem"})

encode = msgspec.msgpack.encode


class Unplannable(Exception):
    """Says what the C++ runtime lacks, in words that follow its name. The caller adds the place."""


def tag(name: str, body: Any) -> Raw:
    return Raw(encode({name: body}))


def torch_constant(name: str) -> Raw:
    """A dtype, a layout or a memory format."""
    return tag(_TAGS[name], name)


def device_fields(saved: Device, devices: DeviceMap) -> tuple[str, bool]:
    """Return the name of a device, and whether the option ``device`` takes its place."""
    placed = devices(saved)
    return (device_text(saved), True) if placed == CHOSEN_LATER else (device_text(placed), False)


def constant_form(value: Value) -> Any:
    """What `encode` takes for a constant, which may hold tags."""
    kind = type(value)
    if kind is int and not -(1 << 63) <= value < 1 << 63:
        raise Unplannable(f"has no integers of more than 64 bits, such as {quote(value)}")
    if value is None or kind in (bool, int, float, str, bytes, Raw):
        return value
    if kind is dict and any(type(key) not in (int, str) for key in value):
        raise Unplannable("has dicts only with strings or integers as keys")
    if kind in (list, tuple, dict):
        items = [constant_form(item) for item in contents_of(value)]
        return items if kind is list else {kind.__name__: items}
    if kind is Global and value.module == "torch" and value.name in _TAGS:
        return torch_constant(value.name)
    name = getattr(value, "factory", value if kind is Global else kind.__name__)
    raise Unplannable(f"has no value of the kind {quote(str(name))}")


class Function(NamedTuple):
    """An operator such as ``aten::add``, or a builtin of the C++ side, whose name has no colons."""

    name: str
    overload: str = ""
    #: Of an operator: the parameter that each operand is for, or "" for the next by position.
    arguments: tuple[str, ...] = ()
    #: Whether it gets copies of what it writes to, and returns them after its results.
    is_functional: bool = False


class EncodedCall(NamedTuple):
    function: Function
    #: The numbers of the routines that it calls.
    bodies: tuple[int, ...] = ()
    #: For messages.
    node: str = ""


class Code:
    """Routines with their functions and constants. The last routine is the one that is called."""

    def __init__(self, droppable: Collection[str] = ()) -> None:
        #: The functions, by name, whose steps are left out if nothing needs their results.
        self.droppable = _PACKING.union(droppable)
        self.functions: dict[Function, int] = {}
        self.constants: dict[bytes, int] = {}
        self.routines: list[object] = []

    def encoded(self) -> bytes:
        return encode([list(self.functions), list(map(Raw, self.constants)), self.routines])


class RoutineWriter(Schedule):
    getitem = EncodedCall(Function("getitem"))
    packers = {kind: EncodedCall(Function(kind.__name__)) for kind in (list, tuple, dict)}

    def __init__(self, code: Code, input_count: int) -> None:
        super().__init__(input_count)
        self.code = code
        #: The node that the next steps are for.
        self.node = ""

    def constant(self, value: Any) -> int:
        constants = self.code.constants
        return ~constants.setdefault(encode(constant_form(value)), len(constants))

    def builtin(self, name: str, *args: Any, bodies: tuple[int, ...] = ()) -> Register:
        return self.add_step(EncodedCall(Function(name), bodies, self.node), args)

    def close(self, result: Any) -> int:
        """Add the routine to the code, and return its number."""
        place = self._drop_unused(self.place_of(result))
        functions = self.code.functions
        steps = [
            (functions.setdefault(function, len(functions)), operands, dead, bodies, node)
            for (function, bodies, node), operands, dead in self.finished(place)
        ]
        self.code.routines.append((self.input_count, steps, place))
        return len(self.code.routines) - 1

    def _drop_unused(self, result: int) -> int:
        """Drop the `droppable` steps that nothing needs, and return the new place of `result`."""
        needed = {result}
        for slot, (call, operands) in reversed(list(enumerate(self.steps, self.input_count))):
            function = call.function
            is_droppable = function.name in self.code.droppable and "out" not in function.arguments
            if slot in needed or not is_droppable:
                needed.update(operands, [slot])
        kept = sorted(slot for slot in needed if slot >= self.input_count)
        moved = {slot: new for new, slot in enumerate(kept, self.input_count)}
        steps = (self.steps[slot - self.input_count] for slot in kept)
        self.steps = [(call, [moved.get(n, n) for n in places]) for call, places in steps]
        return moved.get(result, result)
