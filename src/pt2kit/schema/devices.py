"""Where each saved device goes. ``map_location`` and ``convert(device=...)`` share this rule."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Final

from msgspec.structs import replace

from pt2kit.errors import quote
from pt2kit.schema.arguments import HIGHER_ORDER
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.program import Device, NamedArgument, Node

#: One device for everything, a table by name, or a function of ``torch.load``'s tag.
DeviceRule = Device | Mapping[str, Device] | Callable[[str], Device | None] | None

_DEVICE: Final = re.compile(r"(\w+)(?::([0-9]{1,3}))?")
_AUTOCASTS: Final = (f"{HIGHER_ORDER}wrap_with_autocast", "torch.amp.autocast_mode._enter_autocast")
#: ``torch.load`` names these without their index.
_TAGGED_BY_KIND: Final = ("cpu", "mps")


def parse_device(text: str) -> Device | None:
    match = _DEVICE.fullmatch(text)
    return Device(match[1], None if match[2] is None else int(match[2])) if match else None


def device_for_weights(given: object) -> Device:
    """From the argument ``device``."""
    found = parse_device(str(given))
    if found is None or found.type == "meta" or not found.type.isidentifier():
        raise ValueError(f"device: {quote(given)} is not a device that can hold weights")
    return found


class DeviceMap:
    """Add the devices of every program to `used` before asking where any of them goes."""

    def __init__(self, rule: DeviceRule = None) -> None:
        self._rule = rule
        self.used: set[Device] = set()
        self.chosen: dict[Device, Device] = {}

    def __call__(self, saved: Device) -> Device:
        if saved not in self.chosen:
            # What is on meta has no data to move.
            self.chosen[saved] = saved if saved.type == "meta" else self._target(saved) or saved
        return self.chosen[saved]

    def text(self, node: Node, named: NamedArgument) -> str:
        """A string argument, which may name a device or the kind of an autocast region."""
        text = named.arg["as_string"]
        if node.target in _AUTOCASTS and named is node.inputs[0]:
            # A region for a kind that the program does not use did nothing, and is left so.
            home = self._home(text)
            return text if home is None or self(home).type == "meta" else self(home).type
        if named.name == "device" and (device := parse_device(text)) and self._home(device.type):
            return device_text(self(device))
        return text

    def with_texts(self, node: Node) -> Node:
        inputs = [
            replace(named, arg={"as_string": self.text(node, named)})
            if "as_string" in named.arg
            else named
            for named in node.inputs
        ]
        return replace(node, inputs=inputs)

    def fixed(self) -> DeviceMap:
        """With the choices so far in place of the rule, which may not pickle."""
        return self.moved(lambda device: device, ())

    def moved(self, move: Callable[[Device], Device], kinds: Collection[str]) -> DeviceMap:
        """With `move` applied to the saved devices of these `kinds`, or to all if there is none."""
        other = DeviceMap()
        other.used = set(self.used)
        for saved, device in self.chosen.items():
            other.chosen[saved] = move(device) if not kinds or saved.type in kinds else device
        return other

    def _home(self, kind: str) -> Device | None:
        """The first device of a kind. It is what a node meant that named the kind alone."""
        devices = (device for device in self.used if device.type == kind)
        return min(devices, key=lambda device: (device.index is None, device.index), default=None)

    def _target(self, saved: Device) -> Device | None:
        rule, kind = self._rule, saved.type
        if rule is None:
            return None
        if isinstance(rule, Device):
            # Beside an accelerator, the CPU is used on purpose, as in ``x.cpu()``.
            has_accelerator = any(used.type not in ("cpu", "meta") for used in self.used)
            return None if kind == "cpu" and has_accelerator and rule.type != "meta" else rule
        index = (self._home(kind) or saved).index if saved.index is None else saved.index
        indexed = f"{kind}:{index or 0}"
        if isinstance(rule, Mapping):
            return rule.get(device_text(saved)) or rule.get(indexed) or rule.get(kind)
        return rule(kind if kind in _TAGGED_BY_KIND else indexed)
