"""The one module class. It owns the weights, the state and the checks, whatever runs it."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import torch

from pt2kit.compat.eager import ordinary_tensors, shallow_copy
from pt2kit.compat.tracing_state import (
    is_traced,
    keeping_constants,
    leave_uncompiled,
    outside_jit_trace,
)
from pt2kit.errors import ModeError
from pt2kit.objects.blank_weights import BlankWeights, marking_unset
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.family import Convert, Family, FamilyMember
from pt2kit.runtime.history import cut_after_tracing, forget_cuts, run_on_state
from pt2kit.runtime.holders import WeightHolder, fill_holders
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.runtime.state import holding
from pt2kit.runtime.weight_slots import WeightSlots

M = TypeVar("M", bound="ProgramModule")
_ALONE = contextlib.nullcontext()


class ProgramModule(WeightHolder, FamilyMember):
    """What `pt2kit.load_module` returns. Weights are looked up on each call, as in any module."""

    _signature: ModuleSignature
    #: The slots of state that a state dict has values for, while it is being loaded.
    _loading_state: Collection[int] = ()
    #: The weights that it was loaded without, if any.
    _blanks: BlankWeights | None = None
    #: The names of those that no call has yet seen with values.
    _still_blank: Collection[str] = ()

    @property
    def runtime(self) -> str:
        """What runs it: ``python``, ``cpp``, ``aoti`` or ``native``."""
        return self._runtime.name

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        if is_traced():
            results = _traced(self, args, kwargs)
        else:
            results = _call(self, signature.check(args, kwargs))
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
        with self._family.paused(), ordinary_tensors(), torch.no_grad():
            self._family.convert(marking_unset(fn) if self._still_blank else fn)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's, between the calls of the stateful modules of every session."""
        with self._family.paused():
            try:
                return super().load_state_dict(state_dict, strict, assign)
            finally:
                self._before_assigning = None

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: Any, *args: Any
    ) -> None:
        if metadata.get("assign_to_params_buffers"):
            _check_assigned_dtypes(self, state_dict, prefix)
            self._before_assigning = self._slots.read(self)
        paths = self._slots.paths
        self._loading_state = [at for at in self._state_slots if prefix + paths[at] in state_dict]
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def __copy__(self: M) -> M:
        self._family.add(twin := shallow_copy(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self._state
        with holding([state]):
            values = {at: state.pickled(key) for at, key in self._state_slots.items() if state}
            own = vars(self._slots.copy_with(self, values))
            if self._runtime.has_hidden_state:
                own["_runtime"] = self._runtime.fork()
        return _blank, (type(self).__base__, self._signature), own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._family.add(self)
        lock_compiled_calls(self)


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
    module._signature, module._runtime = signature, runtime
    module._slots, module._family = slots, family
    fill_holders(module, list(values))
    module.register_load_state_dict_post_hook(_after_loading)
    family.add(module)
    return module


def lock_compiled_calls(module: ProgramModule) -> None:
    """A compiled ``forward`` cannot hold the lock of a state, so the call around it does.

    With collectives an overlap is refused, since the ranks could let different calls go first.
    """
    if module._state is not None and module._signature.guard is None:
        leave_uncompiled(_call_in_turn)
        own_class: Any = type(module)
        own_class.__call__ = _call_in_turn


def _call_in_turn(module: ProgramModule, /, *args: Any, **kwargs: Any) -> Any:
    state = module._state
    if state is None or torch.compiler.is_dynamo_compiling():
        return torch.nn.Module.__call__(module, *args, **kwargs)
    with state.lock():
        return torch.nn.Module.__call__(module, *args, **kwargs)


def _blank(base: type[M], signature: ModuleSignature) -> M:
    """Each program gets a class, whose ``forward`` shows its parameters.

    That also has a code object of its own, since dynamo compiles each only so many times.
    """
    code = ProgramModule.forward.__code__.replace()
    forward: Any = types.FunctionType(code, globals(), "forward")
    forward.__signature__ = signature.for_inspection()
    members = {"forward": forward, "__module__": base.__module__, "__doc__": base.__doc__}
    return object.__new__(type(base.__name__, (base,), members))


def _blank_weights(module: ProgramModule) -> dict[str, Any]:
    names = set(module._still_blank)
    pairs = zip(module._slots.weights, module._slots.read(module), strict=True)
    return {weight.name: value for weight, value in pairs if weight.name in names}


def _check_assigned_dtypes(module: ProgramModule, state: Mapping[str, Any], prefix: str) -> None:
    """``assign=True`` casts a module as ``to(dtype)`` does."""
    changes = {}
    for path, old in zip(module._slots.paths, module._slots.read(module), strict=True):
        new = state.get(prefix + path)
        if isinstance(new, torch.Tensor) and new.dtype != getattr(old, "dtype", new.dtype):
            changes[old.dtype] = new.dtype
    if changes:
        for member in module._family.members():
            member._runtime.check_dtypes(lambda dtype: changes.get(dtype, dtype))


def _call(module: ProgramModule, leaves: list[Any]) -> list[Any]:
    """From checked inputs to flat results."""
    guard, state, blanks = module._signature.guard, module._state, module._blanks
    if blanks is not None and module._still_blank:
        module._still_blank = blanks.still_blank(_blank_weights(module))
    among_ranks = (
        _ALONE if guard is None else guard.call(lambda: module._slots.read(module) + leaves)
    )
    # A reset may replace the runtime, so that is looked up once the state is ours.
    with among_ranks, _ALONE if state is None else state.lock(), module._runtime.turn():
        weights = module._slots.read(module)
        if state is None:
            results = module._runtime.run(weights, leaves)
        else:
            results = run_on_state(module, state, weights, leaves)
    if blanks is not None and module._still_blank:
        blanks.check(_blank_weights(module), results)
    return results


def _traced(module: ProgramModule, args: Any, kwargs: Any) -> list[Any]:
    if torch.compiler.is_dynamo_compiling():
        return _compiled(module, module._signature.check(args, kwargs))
    weights = module._slots.read(module)
    with outside_jit_trace():
        leaves = module._signature.check(args, kwargs)
    with keeping_constants(weights):
        return module._runtime.traced(weights, leaves)


def _compiled(module: ProgramModule, leaves: list[Any]) -> list[Any]:
    """The call as dynamo sees it."""
    runtime, state = module._runtime, module._state
    if not runtime.can_be_traced:
        reason = (
            f"the {runtime.name} runtime cannot be compiled; use runtime='python' for one graph"
        )
        return torch.compiler.disable(_call, reason=reason)(module, leaves)
    weights = module._slots.read(module)
    results = runtime.traced(weights, leaves)
    if state is None or torch.compiler.is_exporting():
        return results
    own = [weights[slot] for slot in module._state_slots]
    tensors = [value for value in own if isinstance(value, torch.Tensor)]
    # The memory of a result is not known yet. The compiler drops a copy that is not needed.
    results = [one.clone() if isinstance(one, torch.Tensor) else one for one in results]
    has_history = any(t.requires_grad and not isinstance(t, torch.nn.Parameter) for t in tensors)
    if has_history and torch.is_grad_enabled():
        reason = "the autograd history of the state is cut here; for one graph, use no_grad"
        torch.compiler.disable(cut_after_tracing, reason=reason)(module, state, leaves)
    return results


def _after_loading(module: ProgramModule, incompatible: Any) -> None:
    before, module._before_assigning = module._before_assigning, None
    loaded, module._loading_state = module._loading_state, ()
    with ordinary_tensors(), torch.no_grad():
        if before is not None:
            _share_assigned(module, before)
        if loaded:
            forget_cuts(module._slots.held(module, slot) for slot in loaded)
            module._family.share_parameters(module, loaded)
    module._family.follow()


def _share_assigned(module: ProgramModule, values: list[Any]) -> None:
    """``assign=True`` has put new tensors into one module, and the others need them too."""
    family, new = module._family, []
    for slot, (old, given) in enumerate(zip(values, module._slots.read(module), strict=True)):
        if old is None or given is old:
            continue
        if slot in module._state_slots and not old.is_meta:  # Other weights may be views of it.
            module._slots.write(module, {slot: old.copy_(given)})
            continue
        new.append((old, given))
        if old.is_meta and not given.is_meta:
            family.move_graphs(functools.partial(_off_meta, given.device))
    family.substitute(new, family.members())


def _off_meta(to: torch.device, device: torch.device) -> torch.device:
    return to if device.type == "meta" else device
