"""The one module class. It owns the weights, the state and the checks, whatever runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.tracing_state import (
    is_traced,
    keeping_constants,
    leave_uncompiled,
    outside_jit_trace,
    run_at_trace_time,
)
from pt2kit.errors import ModeError
from pt2kit.gc_pause import paused_gc
from pt2kit.runtime.base import Convert, Runtime
from pt2kit.runtime.family import Family, substitute
from pt2kit.runtime.holders import WeightHolder, family_of, fill_holders
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.runtime.state import ModuleState, SessionState, holding
from pt2kit.runtime.weight_slots import WeightSlots

M = TypeVar("M", bound="ProgramModule")
_ALONE = contextlib.nullcontext()


class ProgramModule(WeightHolder):
    """Runs a program or a build as a ``torch.nn.Module``, on any runtime.

    **Inputs.** ``inspect.signature(module.forward)`` shows the parameters, and all must be given.
    Those that were exported by keyword are keyword-only. A namedtuple or a dataclass may be any
    with the same fields. Sizes, ranges and guards are checked, and the program keeps the default
    dtype of its export. For what the trace did not see, these rules hold:

    - An input with other strides or another offset is copied if the graph relies on them, and what
      the program writes is copied back. Export drops a ``contiguous()`` that does nothing to the
      sample, so a write to its result is a write to the input.
    - Another kind of dtype, such as ``uint8`` for ``float32``, is refused. Another width is
      promoted as in eager code, unless the graph names the old dtype, reads its bits or holds one
      of its limits. The same goes for ``to(dtype)``.
    - Two inputs in one memory are refused if one would miss a write to the other. Two that were one
      tensor at export must be equal, though torch's own archives do not record that.

    **Runtimes.** ``fast`` and ``aoti`` have no backward. ``aoti`` also refuses other dtypes, a
    ``to`` that changes anything, tracing and ``vmap``, and is a graph break for ``torch.compile``.
    ``cpp`` calls operators below Python, so a ``TorchFunctionMode`` does not see them, and it
    refuses a tensor with its own ``__torch_function__``. There, a frozen torchao weight becomes
    buffers such as ``weight.qdata``.

    **State.** A result never lies in the state's memory. Backward works within one call, and raises
    if it reaches state that an earlier call computed, unless you ``detach_()`` that first. To
    compile a stateful module as one graph, call it under ``torch.no_grad()``.

    **Weights.** ``load_state_dict``, an assignment, ``register_buffer`` and ``register_parameter``
    change a weight for every program and session that was loaded with this one. They change state
    only in this session, though a parameter from a state dict reaches all. An assignment that would
    untie weights or split a view off the state is refused, so use ``copy_``. ``to`` applies to all
    those modules too. It moves constants and the devices in the graph, casts no constant, and for
    ``meta`` discards the saved state.

    **Hooks.** Those on the module run as usual, and a new session has none. Submodules only hold
    weights, so they cannot be called or replaced, and refuse forward and backward hooks, ``prune``
    and the old ``weight_norm`` and ``spectral_norm``. State dict hooks work, and so does
    ``parametrize``, for the one program on which it is registered.

    **Copies.** A pickle or a deep copy has its own weights and current state, and modules that are
    copied in one call still share theirs. Through ``torch.multiprocessing`` a worker gets the
    weights in shared memory, and its own state.
    """

    #: No weight can have this name, since `safe_path` changes all of its form.
    __pt2kit_state__: ModuleState

    @property
    def runtime(self) -> str:
        """The name of what runs it, such as ``python``, ``fast`` or ``aoti``."""
        return self.__pt2kit_state__.runtime.name

    @property
    def extra_files(self) -> Mapping[str, Any]:
        """The archive's extra files as it was loaded. Each look-up decodes and checks one anew."""
        return self.__pt2kit_state__.extra_files

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Check `args` and `kwargs`, and run the model on them."""
        signature = self.__pt2kit_state__.signature
        if is_traced():
            results = _traced(self, args, kwargs)
        else:
            results = call_flat(self, signature.check(args, kwargs))
        return signature.out_spec.unflatten(results)

    def train(self: M, mode: bool = True) -> M:
        """Set ``training`` to `mode`, which changes no result. It starts as True.

        A dropout or a batch norm that was exported in the other mode raises a `ModeError`.
        """
        runtime = state_of_module(self).runtime
        wanted = "train" if mode else "eval"
        if isinstance(mode, bool) and (node := runtime.mode_conflicts.get(wanted)):
            other = "eval" if mode else "train"
            raise ModeError(
                f"{runtime.where}: {node} was exported in {other} mode, and stays in it.",
                f"Call {wanted}() on the model, and export it again.",
            )
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"runtime={self.runtime!r}"

    def _apply(self: M, fn: Convert, recurse: bool = True) -> M:
        if state_of_module(self).still_blank:
            from pt2kit.objects.blank_weights import marking_unset

            fn = marking_unset(fn)
        with family_of(self).paused(), ordinary_tensors(), torch.no_grad():
            family_of(self).convert(fn)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load `state_dict` as torch does with `strict` and `assign`, between stateful calls."""
        with family_of(self).paused():
            try:
                return super().load_state_dict(state_dict, strict, assign)
            finally:
                state_of_module(self).before_assigning = None

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, metadata: Any, *args: Any
    ) -> None:
        own = state_of_module(self)
        keys = [prefix + path for path in own.slots.paths]
        if metadata.get("assign_to_params_buffers"):
            weights = own.weights()
            family_of(self).check_replacements(zip(weights, map(state_dict.get, keys), strict=True))
            own.before_assigning = weights
        own.loading_slots = [slot for slot in own.state_slots if keys[slot] in state_dict]
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def __copy__(self: M) -> M:
        own = state_of_module(self)
        return copy_module(self, {}, own.runtime, own.session)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        own = state_of_module(self)
        values = {}
        if own.session is not None:
            values = {slot: own.session.pickled(key) for slot, key in own.state_slots.items()}
        with holding([own.session]):
            twin = own.slots.copy_with(self, values)
            if own.runtime.has_hidden_state:
                twin.__pt2kit_state__ = dataclasses.replace(own, runtime=own.runtime.fork())
        return _blank, (type(self).__base__, own.signature), vars(twin)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        family_of(self).add(state_of_module(self))
        lock_compiled_calls(self)


def state_of_module(module: ProgramModule) -> ModuleState:
    return module.__pt2kit_state__


@paused_gc()
def new_module(
    base: type[M],
    signature: ModuleSignature,
    runtime: Runtime,
    slots: WeightSlots,
    values: list[Any],
    family: Family,
) -> M:
    module = _blank(base, signature)
    torch.nn.Module.__init__(module)
    own = ModuleState(
        reference=weakref.ref(module), signature=signature, runtime=runtime, slots=slots
    )
    module.__pt2kit_state__ = own
    fill_holders(module, slots, values, family)
    module.register_load_state_dict_post_hook(_after_loading)
    family.add(own)
    return module


def copy_module(
    module: M, values: Mapping[int, Any], runtime: Runtime, session: SessionState | None
) -> M:
    """Another module of the same family, which has the same weights but for `values`."""
    own = state_of_module(module)
    twin = own.slots.copy_with(module, values)
    twin.__pt2kit_state__ = dataclasses.replace(
        own, reference=weakref.ref(twin), runtime=runtime, session=session
    )
    family_of(module).add(twin.__pt2kit_state__)
    return twin


def lock_compiled_calls(module: ProgramModule) -> None:
    """Make the call around ``forward`` hold the state's lock, which a compiled one cannot.

    With collectives an overlap is refused, since the ranks could let different calls go first.
    """
    own = state_of_module(module)
    if own.session is not None and own.signature.guard is None:
        leave_uncompiled(_call_in_turn)
        own_class: Any = type(module)
        own_class.__call__ = _call_in_turn


def _call_in_turn(module: ProgramModule, /, *args: Any, **kwargs: Any) -> Any:
    session = module.__pt2kit_state__.session
    if session is None or torch.compiler.is_dynamo_compiling():
        return torch.nn.Module.__call__(module, *args, **kwargs)
    with session.lock():
        return torch.nn.Module.__call__(module, *args, **kwargs)


def _blank(base: type[M], signature: ModuleSignature) -> M:
    """Make an empty module of a new class, whose ``forward`` shows the program's parameters.

    That also has a code object of its own, since dynamo compiles each only so many times.
    """
    code = ProgramModule.forward.__code__.replace()
    forward: Any = types.FunctionType(code, globals(), "forward")
    forward.__signature__ = signature.for_inspection()
    members = {"forward": forward, "__module__": base.__module__, "__doc__": base.__doc__}
    return object.__new__(type(base.__name__, (base,), members))


def call_flat(
    module: ProgramModule, leaves: list[Any], watched: Runtime | None = None
) -> list[Any]:
    """Run a module from checked inputs to flat results. Every call that is not traced comes here.

    `watched` takes the place of its runtime, for a call that takes strict turns with another. The
    two may then use the same process groups.
    """
    own = module.__pt2kit_state__
    guard = own.signature.guard
    if guard is None and watched is None and not own.still_blank:
        results = _try_directly(module, leaves)
        if results is not False:
            return results
    if own.blanks is not None and own.still_blank:
        own.still_blank = own.blanks.still_blank(_blank_weights(own))
        # A call with inputs on meta only works out shapes.
        on_meta = [leaf.is_meta for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if on_meta and not any(on_meta):
            own.blanks.require_values(_blank_weights(own))
    among_ranks: contextlib.AbstractContextManager[None] = _ALONE
    if guard is not None:
        among_ranks = guard.call(lambda: own.weights() + leaves, is_alone=watched is None)
    with among_ranks, _ALONE if own.session is None else own.session.lock():
        runtime = watched or own.runtime  # Only now, since a reset may replace it.
        with runtime.turn():
            weights = own.slots.read(module)  # A replica of DataParallel has other weights.
            if own.session is None:
                results = runtime.run(weights, leaves)
            else:
                from pt2kit.runtime.history import run_on_state

                results = run_on_state(own, own.session, runtime, weights, leaves)
    if own.blanks is not None and own.still_blank:
        own.blanks.check(_blank_weights(own), results)
    return results


def _try_directly(module: ProgramModule, leaves: list[Any]) -> Any:
    own = module.__pt2kit_state__
    if own.session is None:
        return own.runtime.try_directly(own.slots, module, leaves, False)
    if own.session.overlaps:  # Those need checks in Python.
        return False
    with own.session.lock():
        return own.runtime.try_directly(own.slots, module, leaves, True)


def _blank_weights(own: ModuleState) -> dict[str, Any]:
    weights = own.named_weights()
    return {name: weights[name] for name in own.still_blank}


def _traced(module: ProgramModule, args: Any, kwargs: Any) -> list[Any]:
    own = module.__pt2kit_state__
    if torch.compiler.is_dynamo_compiling():
        return _compiled(module, own.signature.check(args, kwargs))
    weights = own.slots.read(module)
    with outside_jit_trace():
        leaves = own.signature.check(args, kwargs)
    with keeping_constants(weights):
        return own.runtime.traced(weights, leaves)


@run_at_trace_time
def _is_exporting() -> bool:
    """Ask torch itself. Some releases of dynamo answer True in its place for any compile."""
    return torch.compiler.is_exporting()


def _compiled(module: ProgramModule, leaves: list[Any]) -> list[Any]:
    """The call as dynamo sees it."""
    own = module.__pt2kit_state__
    if not own.runtime.can_be_traced:
        name = own.runtime.name
        reason = f"the {name} runtime cannot be compiled; use runtime='python' for one graph"
        return torch.compiler.disable(call_flat, reason=reason)(module, leaves)
    weights = own.slots.read(module)
    results = own.runtime.traced(weights, leaves)
    if own.session is None or _is_exporting():
        return results
    state = [weights[slot] for slot in own.state_slots]
    tensors = [value for value in state if isinstance(value, torch.Tensor)]
    # The memory of a result is not known yet. The compiler drops a copy that is not needed.
    results = [one.clone() if isinstance(one, torch.Tensor) else one for one in results]
    buffers = [tensor for tensor in tensors if not isinstance(tensor, torch.nn.Parameter)]
    # Some releases of dynamo see the history that a write has given a tensor only on a new one.
    if torch.is_grad_enabled() and any(tensor.clone().requires_grad for tensor in buffers):
        from pt2kit.runtime.history import cut_after_tracing

        reason = "the autograd history of the state is cut here; for one graph, use no_grad"
        torch.compiler.disable(cut_after_tracing, reason=reason)(own, own.session, leaves)
    return results


def _after_loading(module: ProgramModule, incompatible: Any) -> None:
    own = state_of_module(module)
    family = family_of(module)
    before = own.before_assigning
    own.before_assigning = None
    with ordinary_tensors(), torch.no_grad():
        if before is not None:
            _share_assigned(own, family, before)
        if own.loading_slots:
            from pt2kit.runtime.history import forget_cuts

            forget_cuts(map(own.held, own.loading_slots))
            family.share_parameters(own, own.loading_slots)
            own.loading_slots = ()
    family.follow()


def _share_assigned(own: ModuleState, family: Family, before: list[Any]) -> None:
    """Give the other modules the new tensors that ``assign=True`` has put into one."""
    pairs = []
    for slot, (old, given) in enumerate(zip(before, own.weights(), strict=True)):
        if old is None or given is old:
            continue
        if slot in own.state_slots and not old.is_meta:  # Other weights may be views of it.
            own.write({slot: old.copy_(given)})
            continue
        pairs.append((old, given))
        if old.is_meta and not given.is_meta:
            family.move_graphs(functools.partial(_off_meta, given.device))
    substitute(pairs, family.members())


def _off_meta(to: torch.device, device: torch.device) -> torch.device:
    return to if device.type == "meta" else device
