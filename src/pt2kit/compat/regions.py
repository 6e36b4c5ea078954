"""Running grad-mode and autocast regions without importing dynamo, which takes a second or more.

torch's operators for them import it only to keep it out of the region.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.compat.unlifting import is_dynamo_imported

_REGIONS: Final = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def spare_dynamo(module: torch.fx.GraphModule, in_python: Callable[[str], Any]) -> None:
    """Have the module call what `in_python` gives for the name of each such operator.

    It lasts until something else imports dynamo, or the module's code is generated again.
    """
    cls = type(module)  # Each graph module has a class of its own, which holds its code.
    if not is_dynamo_imported() and set(_REGIONS) & set(cls.forward.__code__.co_names):
        cls.forward = _Forward(cls.forward, {name: in_python(name) for name in _REGIONS})


class _Forward:
    """The generated function, and a twin of it that finds plain Python for those operators."""

    def __init__(self, generated: types.FunctionType, plain: dict[str, Any]) -> None:
        operators = _Overlay(torch.ops, higher_order=_Overlay(torch.ops.higher_order, **plain))
        scope = {**generated.__globals__, "torch": _Overlay(torch, ops=operators)}
        self.generated = generated
        self.twin = types.FunctionType(generated.__code__, scope, None, generated.__defaults__)

    def __get__(self, module: Any, cls: type[Any]) -> Any:
        if is_dynamo_imported():
            cls.forward = self.generated
        elif module is not None:
            return types.MethodType(self.twin, module)
        return self.generated.__get__(module, cls)


class _Overlay:
    def __init__(self, below: object, /, **replaced: object) -> None:
        vars(self).update(replaced, _below=below)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(self._below, name))
