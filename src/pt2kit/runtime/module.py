"""The one module class. It owns the weights, the state and the checks, whatever runs it."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch

from pt2kit.compat.eager import ordinary_tensors, shallow_copy
from pt2kit.compat.tracing_state import is_traced, keeping_constants, outside_jit_trace
from pt2kit.errors import InputError, ModeError, quote
from pt2kit.objects.views import PickledView, is_ordinary
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.family import Convert, Family, FamilyMember
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.runtime.weight_slots import WeightSlots

M = TypeVar("M", bound="ProgramModule")
_ALONE = contextlib.nullcontext()


class ProgramModule(FamilyMember):
    """What `pt2kit.load_module` returns. Weights are looked up on each call, as in any module."""

    _signature: ModuleSignature
    #: The weights, and those of them that are state, while a state dict is being assigned.
    _before_assigning: tuple[list[Any], dict[int, Any]] | None = None
    #: The weights that it reads, and its results, that were on ``meta`` when it was loaded.
    _slots_on_meta: Collection[int] = ()
    _results_on_meta: Collection[int] = ()

    @property
    def runtime(self) -> str:
        """What runs it: ``python``, ``cpp``, ``aoti`` or ``native``."""
        return self._runtime.name

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        signature, runtime = self._signature, self._runtime
        if is_traced():
            results = _traced(signature, runtime, self._slots.read(self), args, kwargs)
        else:
            leaves = signature.check(args, kwargs)
            guard = signature.guard
            among_ranks = (
                _ALONE if guard is None else guard.call(lambda: self._slots.read(self) + leaves)
            )
            with among_ranks, runtime.turn():
                results = runtime.run(weights := self._slots.read(self), leaves)
            if self._slots_on_meta:
                _refuse_made_up(self, weights, results)
        return signature.out_spec.unflatten(results)

    def train(self: M, mode: bool = True) -> M:
        """It changes no result, so it refuses a mode that the graph was not exported in."""
        wanted, other = ("train", "eval") if mode else ("eval", "train")
        if isinstance(mode, bool) and (node := self._runtime.mode_conflicts.get(wanted)):
            raise ModeError(
                f"{self._runtime.where}: {node} was exported in {other} mode, and stays in it.",
                f"Call {wanted}() on the model, and export it again.",
            )
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"runtime={self.runtime!r}"

    def _apply(self: M, fn: Convert, recurse: bool = True) -> M:
        with ordinary_tensors(), torch.no_grad():
            self._family.convert(fn)
        return self

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: Any, *args: Any
    ) -> None:
        if metadata.get("assign_to_params_buffers"):
            self._before_assigning = self._slots.read(self), self._family.state_of(self)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def __copy__(self: M) -> M:
        self._family.add(twin := shallow_copy(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self._family.state_of(self).items()
        views = {slot: PickledView(value) for slot, value in state if is_ordinary(value)}
        own = vars(self._slots.copy_with(self, views))
        return _blank, (type(self).__base__, self._signature), own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._family.add(self)


def new_module(
    base: type[M],
    signature: ModuleSignature,
    runtime: Runtime,
    slots: WeightSlots,
    values: Iterable[Any],
    family: Family,
) -> M:
    module = _blank(base, signature)
    torch.nn.Module.__init__(module)
    slots.fill(module, values)
    module._signature, module._runtime = signature, runtime
    module._slots, module._family = slots, family
    module.register_load_state_dict_post_hook(_after_loading)
    family.add(module)
    return module


def _blank(base: type[M], signature: ModuleSignature) -> M:
    """Each program gets a class, whose ``forward`` shows its parameters.

    That also has a code object of its own, since dynamo compiles each only so many times.
    """
    code = ProgramModule.forward.__code__.replace()
    forward: Any = types.FunctionType(code, globals(), "forward")
    forward.__signature__ = signature.for_inspection()
    members = {"forward": forward, "__module__": base.__module__, "__doc__": base.__doc__}
    return object.__new__(type(base.__name__, (base,), members))


def _refuse_made_up(module: ProgramModule, weights: list[Any], results: list[Any]) -> None:
    """Some of torch's kernels take a weight on ``meta``, and return whatever was in memory."""
    empty = next((slot for slot in module._slots_on_meta if weights[slot].is_meta), None)
    if empty is not None and not all(results[at].is_meta for at in module._results_on_meta):
        raise InputError(
            f"{module._runtime.where}: the weight {quote(module._slots.weights[empty].name)} is on "
            "meta, so it has no values to compute with.",
            "Give it some with load_state_dict(..., assign=True), or fill the archive first.",
        )


def _traced(
    signature: ModuleSignature, runtime: Runtime, weights: list[Any], args: Any, kwargs: Any
) -> list[Any]:
    if torch.compiler.is_dynamo_compiling():
        return runtime.traced(weights, signature.check(args, kwargs))
    with outside_jit_trace():
        leaves = signature.check(args, kwargs)
    with keeping_constants(weights):
        return runtime.traced(weights, leaves)


def _after_loading(module: ProgramModule, incompatible: Any) -> None:
    before, module._before_assigning = module._before_assigning, None
    if before is not None:
        _share_assigned(module, *before)
    module._family.follow()


def _share_assigned(module: ProgramModule, values: list[Any], state: dict[int, Any]) -> None:
    """``assign=True`` has put new tensors into one module, and the others need them too."""
    family, new = module._family, []
    for slot, (old, given) in enumerate(zip(values, module._slots.read(module), strict=True)):
        if old is None or given is old:
            continue
        if slot in state and not old.is_meta:  # Other weights may be views of it.
            with torch.no_grad():
                module._slots.write(module, {slot: old.copy_(given)})
            continue
        new.append((old, given))
        if old.is_meta and not given.is_meta:
            family.move_graphs(functools.partial(_off_meta, given.device))
    family.substitute(new, family.members())


def _off_meta(to: torch.device, device: torch.device) -> torch.device:
    return to if device.type == "meta" else device
