"""dtypes, layouts and devices, between torch's objects and their stored forms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, TypeAlias

import torch

from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.schema.devices import DeviceMap, DeviceRule
from pt2kit.schema.dtypes import DTYPE_BY_NAME, LAYOUTS, MEMORY_FORMATS, DType, device_text
from pt2kit.schema.program import Device

MapLocation: TypeAlias = str | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None

LAYOUT_CODES: Final = {getattr(torch, name): code for code, name in LAYOUTS.items()}
MEMORY_FORMAT_CODES: Final = {getattr(torch, name): code for code, name in MEMORY_FORMATS.items()}
_DTYPES: Final = {
    getattr(torch, name): dtype for name, dtype in DTYPE_BY_NAME.items() if hasattr(torch, name)
}
CPU: Final = torch.device("cpu")
META: Final = torch.device("meta")


def stored_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{dtype} is newer than this pt2kit.", "Upgrade pt2kit.")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if found is None:
        raise UnsupportedError(
            f"torch {torch.__version__} has no dtype {dtype.name}.", "Upgrade torch."
        )
    return found


def stored_device(device: torch.device) -> Device:
    return Device(device.type, device.index)


class Placement:
    """A ``map_location``, as a function from the saved device to the one to use."""

    def __init__(self, map_location: MapLocation = None) -> None:
        self.map = DeviceMap(_rule_of(map_location))
        self._devices: dict[Device, torch.device] = {}

    def __call__(self, saved: Device) -> torch.device:
        if saved not in self._devices:
            self._devices[saved] = _torch_device(self.map(saved))
        return self._devices[saved]

    def so_far(self) -> Placement:
        """The devices that have been chosen, without the rule, which may not pickle."""
        fixed = Placement()
        fixed.map = self.map.fixed()
        return fixed

    def moved(
        self, move: Callable[[torch.device], torch.device], kinds: Collection[str]
    ) -> Placement:
        """With `move` applied to the saved devices of these `kinds`, or to all if there is none."""
        fixed = Placement()
        fixed.map = self.map.moved(lambda device: stored_device(move(_torch_device(device))), kinds)
        return self if fixed.map.chosen == self.map.chosen else fixed


def _rule_of(map_location: MapLocation) -> DeviceRule:
    if map_location is None:
        return None
    if isinstance(map_location, (str, torch.device)):
        return _given_device(map_location)
    if isinstance(map_location, Mapping):
        pairs = map_location.items()
        return {str(old): _given_device(new) for old, new in pairs if new is not None}
    if not callable(map_location):
        raise TypeError(
            f"map_location must be a device, a dict or a function, not {quote(map_location)}"
        )

    def ask(tag: str) -> Device | None:
        storage = map_location(torch.UntypedStorage(0), tag)
        return None if storage is None else stored_device(storage.device)

    return ask


def _given_device(device: str | torch.device) -> Device:
    try:
        return stored_device(torch.device(device))
    except RuntimeError as error:
        raise ValueError(f"map_location: {quote(device)} is not a device") from error


def _torch_device(device: Device) -> torch.device:
    try:
        return torch.device(text := device_text(device))
    except RuntimeError:
        raise UnsupportedError(
            f"The program was saved for the device {quote(text)}, unknown to this torch.",
            Remedy("Import its package, or pass {map_location}.", map_location="cpu"),
        ) from None
