"""The class of a loaded program."""

from __future__ import annotations

from typing import Any

import torch

from pt2kit.compat.unlifting import ProgramWithLazyRanges
from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.module import unlift


class ExportedProgram(ProgramWithLazyRanges):
    """torch's own in all but the speed of `module`. It copies and pickles as torch's own."""

    _as_loaded: AsLoaded | None = None

    def remember(self, as_loaded: AsLoaded) -> None:
        self._as_loaded = as_loaded

    def module(self, check_guards: bool = True) -> torch.fx.GraphModule:
        module = None if self._as_loaded is None else unlift(self, self._as_loaded, check_guards)
        return super().module(check_guards) if module is None else module

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.plain_state().items() if name != "_as_loaded"}
        return object.__new__, (torch.export.ExportedProgram,), state
