"""What a module asks of whatever runs it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch

from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.runtime.weight_slots import WeightSlots

RUN_IN_PYTHON = Remedy("Run it with {runtime}.", runtime="python")
_ANY_TIME = contextlib.nullcontext()
Convert = Callable[[torch.Tensor], torch.Tensor]


class Runtime(ABC):
    """A function from a module's weights and flat inputs to its flat outputs. It owns neither."""

    name: str
    #: What messages call the program.
    where: str
    is_differentiable = False
    #: Whether it changes something that the module cannot reach, so that a copy needs its own.
    has_hidden_state = False
    #: Whether some of that may be weights, whose values then cannot be compared.
    hides_weights = False
    #: Where it runs, if that is one device whatever the program says.
    device: torch.device | None = None

    @abstractmethod
    def __call__(self, weights: list[Any], leaves: list[Any]) -> list[Any]: ...

    def try_directly(
        self, slots: WeightSlots, module: torch.nn.Module, leaves: list[Any], has_state: bool
    ) -> Any:
        """Make a whole call of a module, if there is a short way. Else give False."""
        return False

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """What a call holds from reading the weights until it has its results."""
        return _ANY_TIME

    def run(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        """Make the call. If it has no backward, mark the results so that one raises."""
        results = self(weights, leaves)
        if self.is_differentiable or not torch.is_grad_enabled():
            return results
        source = next((s for s in (*leaves, *weights) if getattr(s, "requires_grad", False)), None)
        if source is None:
            return results
        return [_NoBackward.apply(self, source, r) if _is_inexact(r) else r for r in results]

    @property
    @abstractmethod
    def written(self) -> Collection[str]:
        """The weights that a call may write to."""

    @property
    @abstractmethod
    def mode_conflicts(self) -> Mapping[str, str]:
        """A node that contradicts ``train``, and one that contradicts ``eval``, by those keys."""

    @abstractmethod
    def fork(self) -> Runtime:
        """A runtime for a copy of the module, which may run at the same time with other weights."""

    @abstractmethod
    def moved(self, move: Callable[[torch.device], torch.device]) -> Runtime:
        """The same on other devices."""

    def check_dtypes(self, cast: Callable[[torch.dtype], torch.dtype]) -> None:  # noqa: B027
        """Refuse a change of the weights' dtypes that it could not follow."""

    def check_memory_format(self, convert: Convert) -> None:  # noqa: B027
        """Refuse a change of the weights' strides that it could not follow."""

    def adopt(self, weights: list[Any]) -> None:  # noqa: B027
        """See newly loaded weights, before anyone else has them."""

    def follow(self, weights: list[Any]) -> None:  # noqa: B027
        """Take changed weights, and let go of the old ones now rather than at the next call."""

    @property
    def can_be_traced(self) -> bool:
        return type(self).traced is not Runtime.traced

    def traced(self, weights: list[Any], leaves: list[Any]) -> list[Any]:
        """The call as operators that torch's tracers and transforms can see."""
        self.refuse("be traced, exported or transformed")

    def refuse(self, action: str) -> NoReturn:
        problem = f"{self.where}: a module on the {self.name} runtime cannot {action}."
        raise UnsupportedError(problem, RUN_IN_PYTHON)

    def refuse_backward(self) -> NoReturn:
        self.refuse("compute gradients")

    def __deepcopy__(self, memo: Any) -> Runtime:
        return self.fork()


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runtime: Runtime, source: torch.Tensor, result: torch.Tensor) -> Any:
        ctx.runtime = runtime
        return result.clone() if result.is_inference() else result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.runtime.refuse_backward()
