"""dtypes, layouts and devices, between torch's objects and their stored forms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, TypeAlias

import torch

from pt2kit.errors import Remedy, UnsupportedError, quote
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
        if isinstance(map_location, (str, torch.device)):
            map_location = _parse_device(map_location)
        elif not (
            map_location is None or isinstance(map_location, Mapping) or callable(map_location)
        ):
            raise TypeError(
                f"map_location must be a device, a dict or a function, not {quote(map_location)}"
            )
        self._rule = map_location
        self._devices: dict[Device, torch.device] = {}
        self._moved_kinds: dict[str, str] = {}

    def __call__(self, saved: Device) -> torch.device:
        if saved not in self._devices:
            self._devices[saved] = self._choose(device_text(saved))
        return self._devices[saved]

    def so_far(self) -> Placement:
        """The devices that have been chosen, without the rule, which may not pickle."""
        fixed = Placement()
        fixed._devices, fixed._moved_kinds = dict(self._devices), self._moved_kinds
        return fixed

    def moved(
        self, move: Callable[[torch.device], torch.device], kinds: Collection[str]
    ) -> Placement:
        """With `move` applied to the saved devices of these `kinds`, or to all if there is none."""
        fixed = Placement()
        for saved, device in self._devices.items():
            fixed._devices[saved] = move(device) if not kinds or saved.type in kinds else device
        fixed._moved_kinds = {
            saved.type: device.type
            for saved, device in fixed._devices.items()
            if saved.type in kinds and device.type != "meta"
        }
        return self if fixed._devices == self._devices else fixed

    def autocast_kind(self, saved: str) -> str:
        """An autocast region follows a module that ``to`` has moved."""
        return self._moved_kinds.get(saved, saved)

    def _choose(self, location: str) -> torch.device:
        rule = self._rule
        if location == "meta":
            return META  # It has no data to move.
        if isinstance(rule, torch.device):
            return rule
        if isinstance(rule, Mapping):
            moved = {str(old): new for old, new in rule.items()}.get(location)
            if moved is not None:
                return _parse_device(moved)
        elif callable(rule) and (storage := rule(torch.UntypedStorage(0), location)) is not None:
            return storage.device
        try:
            return torch.device(location)
        except RuntimeError:
            raise UnsupportedError(
                f"The program was saved for the device {quote(location)}, unknown to this torch.",
                Remedy("Import its package, or pass {map_location}.", map_location="cpu"),
            ) from None


def _parse_device(device: str | torch.device) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"map_location: {quote(device)} is not a device") from error
