"""Moving and casting the weights of several modules, so that what was shared stays shared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from msgspec.structs import replace

from pt2kit.compat.eager import storage_identity
from pt2kit.errors import UnsupportedError
from pt2kit.objects.views import View, is_ordinary, whole_storage
from pt2kit.runtime.base import Convert
from pt2kit.runtime.state import ModuleState


def probe(convert: Convert, dtype: Any = torch.float32, device: Any = "cpu") -> torch.Tensor:
    """What `convert` makes of an empty tensor."""
    return convert(torch.empty(0, dtype=dtype, device=device))


class Converter:
    """Converts each view once, and state as whole storages, so that its views stay views."""

    def __init__(self, convert: Convert, members: Iterable[ModuleState]) -> None:
        self._convert = convert
        self._views: defaultdict[int, set[View]] = defaultdict(set)
        #: The storages of state that the eager model has as a parameter or a buffer.
        self._cast: set[int] = set()
        self._done: dict[object, torch.Tensor] = {}
        #: Kept so that nothing else takes the identity of one.
        self._originals: list[Any] = []
        for member in members:
            for slot, value in member.state_values().items():
                if is_ordinary(value):
                    key = storage_identity(value.untyped_storage())
                    self._views[key].add(View.of(value))
                    if not member.slots.weights[slot].is_constant:
                        self._cast.add(key)

    def constants_of(self, member: ModuleState) -> dict[int, torch.Tensor]:
        """The module's constants by slot, moved and not cast."""
        return {
            slot: self(value, is_cast=False)
            for slot, value in enumerate(member.weights())
            if member.slots.weights[slot].is_constant and isinstance(value, torch.Tensor)
        }

    def __call__(self, tensor: torch.Tensor, is_cast: bool = True) -> torch.Tensor:
        if not is_ordinary(tensor):
            return self._once((id(tensor), is_cast), tensor, is_cast)
        key = storage_identity(tensor.untyped_storage())
        view = View.of(tensor)
        is_cast = is_cast or key in self._cast
        if len(self._views[key]) < 2:
            return self._once((key, view, is_cast), tensor, is_cast)
        dtypes = {other.dtype for other in self._views[key]}
        if is_cast and len(dtypes) > 1 and any(probe(self._convert, d).dtype != d for d in dtypes):
            problem = f"The state is one storage viewed as {sorted(map(str, dtypes))}."
            raise UnsupportedError(problem, "Cast the model before exporting it.")
        whole = whole_storage(tensor, tensor.dtype if len(dtypes) == 1 else torch.uint8)
        memory = self._once(key, whole, is_cast)
        if storage_identity(memory.untyped_storage()) == key:
            return tensor
        if len(dtypes) == 1:
            view = replace(view, dtype=memory.dtype)
        return self._done.setdefault((key, view), view.on(memory))

    def _once(self, key: object, tensor: torch.Tensor, is_cast: bool) -> torch.Tensor:
        if key not in self._done:
            self._originals.append(tensor.untyped_storage() if is_ordinary(tensor) else tensor)
            self._done[key] = self._convert(tensor) if is_cast else self._moved(tensor)
        return self._done[key]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        device = probe(self._convert, device=tensor.device).device
        if tensor.is_meta and device != tensor.device:
            raise UnsupportedError(
                "The program has constants, which were left on meta and are in no state dict.",
                "Load it without map_location='meta'.",
            )
        return tensor.to(device)
