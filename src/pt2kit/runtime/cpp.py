"""A checked program as a plan that our C++ library runs, without the GIL."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.checks.allowed_operators import trust_name
from pt2kit.compat.eager import has_script_class, overrides_functions
from pt2kit.errors import UnsupportedError, quote
from pt2kit.plans.lowering import inline_objects, lower_program
from pt2kit.runtime.base import RUN_IN_PYTHON
from pt2kit.runtime.cpp_library import native_classes
from pt2kit.runtime.graph_runtime import GraphRuntime

#: The checks have held the program to the caller's limit, and lowering it to Python's stack.
_NESTING: Final = 1 << 20


class CppRuntime(GraphRuntime):
    """Runs the graph in C++. torch's tracers see it as FX, as with the Python runtime."""

    name = "cpp"
    runs_in_cpp = True

    @classmethod
    def load_library(cls) -> None:
        native_classes()

    def _prepare(self) -> Callable[..., Any]:
        code = lower_program(self._checked, self._operators.decoder.placement.map)
        self._find_inputs()
        return self._link(native_classes().Runner, code).run

    def _find_inputs(self) -> None:
        checked = self._checked
        inline = inline_objects(checked)
        slots = {name: slot for slot, name in enumerate(self._weights)}
        self._taken = [slots[name] for name in checked.weight_inputs]
        self._objects = [checked.model.table(table)[name] for table, name in inline]
        self._labels = [*checked.weight_inputs, *(name for _, name in inline)]
        leaves = list(enumerate(checked.user_inputs, len(self._labels)))
        self._constants = [place for place, given in leaves if given.kind == "constant_input"]
        self._labels += [given.label for given in checked.user_inputs]
        for (_, name), value in zip(inline, self._objects, strict=True):
            if not isinstance(value, torch.ScriptObject | torch.Tensor):
                self._refuse_object(name)
        for given in checked.inputs:
            if (found := given.arg.get("as_custom_obj")) and not has_script_class(found.class_fqn):
                self._refuse_object(given.label)

    def _link(self, runner_class: Any, code: bytes) -> Any:
        trusted = [trust_name(name) for name in self._checked.usage.targets]  # The checks passed.
        try:
            return runner_class(code, trusted, _NESTING)
        except RuntimeError as error:
            raise UnsupportedError(f"{self.where}: {error}", RUN_IN_PYTHON) from None

    def _refuse_object(self, name: str) -> None:
        problem = f"{quote(name)}: the C++ runtime takes only objects of a loaded torchbind class."
        raise UnsupportedError(f"{self.where}: {problem}", RUN_IN_PYTHON)

    def _compute(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        values = self._values(weights, leaves)
        if (label := self._overriding(values)) is not None:
            self.refuse(f"call the __torch_function__ of {quote(label)}")
        return self._run(values)[0]

    def _values(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        values = [weights[slot] for slot in self._taken] + self._objects + leaves
        for place in self._constants:  # The code has their values, which may be of any class.
            values[place] = None
        return values

    def _overriding(self, values: list[Any]) -> str | None:
        """Name a value whose class wants to see each call from Python."""
        if not torch.overrides.has_torch_function(values):
            return None
        pairs = zip(self._labels, values, strict=True)
        return next((label for label, value in pairs if overrides_functions(value)), None)
