"""Giving a loaded program our ``module()``, while it stays an instance of torch's own class."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Final

from torch import fx
from torch.export import ExportedProgram

from pt2kit.compat.tracing_state import is_traced
from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.module import unlift
from pt2kit.objects.ranks import require_own_rank
from pt2kit.schema.program import Ranks

#: With the second, a copy or a pickle leaves both out, so no copy runs its original.
_ADDED: Final = ("module", "__reduce_ex__")


def add_module_method(
    program: ExportedProgram, as_loaded: AsLoaded, ranks: Ranks | None, where: str
) -> None:
    methods = _Methods(program, as_loaded, ranks, where)
    vars(program).update(module=methods.module, __reduce_ex__=methods.reduce)


def _check_rank(ranks: Ranks, where: str, *_: object) -> None:
    if not is_traced():
        require_own_rank(ranks, where)


class _Methods:
    """They hold the program's attributes rather than the program.

    In ``load(f).module()`` the program is gone before the call. Its end also breaks the cycle
    through its attributes, so the weights never wait for the garbage collector.
    """

    def __init__(
        self, program: ExportedProgram, as_loaded: AsLoaded, ranks: Ranks | None, where: str
    ) -> None:
        self._ranks, self._where = ranks, where
        attributes = self._attributes = vars(program)
        self._as_loaded = as_loaded
        self._end = weakref.ref(program, lambda _: [attributes.pop(n, None) for n in _ADDED])

    def module(self, check_guards: bool = True) -> fx.GraphModule:
        """A graph module that holds the weights, as ``ExportedProgram.module`` describes."""
        program = object.__new__(ExportedProgram)
        vars(program).update(self._state())
        module = unlift(program, self._as_loaded, check_guards)
        module = program.module(check_guards) if module is None else module
        if self._ranks is not None:  # The groups may be made later, or in another process.
            module.register_forward_pre_hook(partial(_check_rank, self._ranks, self._where))
        return module

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (ExportedProgram,), self._state()

    def _state(self) -> dict[str, Any]:
        return {
            name: value for name, value in self._attributes.copy().items() if name not in _ADDED
        }
