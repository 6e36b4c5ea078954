"""Giving a loaded program our ``module()``, while it stays an instance of torch's own class."""

from __future__ import annotations

import weakref
from typing import Any, Final

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.call_guard import CallGuard
from pt2kit.fx.unlift.module import unlift

#: With the second, a copy or a pickle leaves both out, so no copy runs its original.
_ADDED: Final = ("module", "__reduce_ex__")


def add_module_method(program: ExportedProgram, as_loaded: AsLoaded, guard: CallGuard) -> None:
    methods = _Methods(program, as_loaded, guard)
    vars(program).update(module=methods.module, __reduce_ex__=methods.reduce)


class _Methods:
    """The added methods, which hold the program's attributes rather than the program.

    In ``load(f).module()`` the program is gone before the call. Its end also breaks the cycle
    through its attributes, so the weights never wait for the garbage collector.
    """

    def __init__(self, program: ExportedProgram, as_loaded: AsLoaded, guard: CallGuard) -> None:
        attributes = self._attributes = vars(program)
        self._as_loaded = as_loaded
        self._guard = guard
        self._end = weakref.ref(program, lambda _: [attributes.pop(n, None) for n in _ADDED])

    def module(self, check_guards: bool = True) -> fx.GraphModule:
        """A graph module that holds the weights, as ``ExportedProgram.module`` describes."""
        program = object.__new__(ExportedProgram)
        vars(program).update(self._state())
        module = unlift(program, self._as_loaded, check_guards)
        self._guard.install(module, self._examples(program))
        return module

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (ExportedProgram,), self._state()

    def _examples(self, program: ExportedProgram) -> list[Any]:
        """List the example values of the inputs, but for unread ones, which stay unmade."""
        nodes = program.graph.find_nodes(op="placeholder")
        specs = program.graph_signature.input_specs
        return [
            None if self._as_loaded.is_unread(node) else node.meta.get("val")
            for node, spec in zip(nodes, specs, strict=False)
            if spec.kind is InputKind.USER_INPUT
        ]

    def _state(self) -> dict[str, Any]:
        return {
            name: value for name, value in self._attributes.copy().items() if name not in _ADDED
        }
