"""torch's default random generators, borrowed for calls that must be repeatable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from pt2kit.locks import ForkSafeLock

#: The generators are the whole process's, so two borrowers would spoil each other's numbers.
_lock = ForkSafeLock()


class Generators:
    """That of the CPU, and those of the `devices` that have one."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        modules = {device: getattr(torch, device.type, None) for device in devices}
        self._modules = {
            device: module for device, module in modules.items() if hasattr(module, "get_rng_state")
        }

    def states(self) -> list[torch.Tensor]:
        others = (module.get_rng_state(device) for device, module in self._modules.items())  # type: ignore[union-attr]
        return [torch.get_rng_state(), *others]

    def restore(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for (device, module), state in zip(self._modules.items(), states[1:], strict=True):
            module.set_rng_state(state, device)  # type: ignore[union-attr]

    def seed(self, seed: int) -> None:
        """``torch.manual_seed`` would also seed devices whose state is not put back."""
        generators = (torch.Generator(device) for device in ("cpu", *self._modules))
        self.restore([generator.manual_seed(seed).get_state() for generator in generators])

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        with _lock():
            before = self.states()
            try:
                yield
            finally:
                self.restore(before)
