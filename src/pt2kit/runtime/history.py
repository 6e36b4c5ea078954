"""Autograd history ends with each call. State that had some is left with a node that says so."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import torch

from pt2kit.compat.eager import is_autograd_view
from pt2kit.errors import UnsupportedError, quote
from pt2kit.objects.views import is_ordinary, like, memory_of, whole_storage
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.state import ModuleState, SessionState, StateKey


class _Ends(msgspec.Struct):
    """What a cut is made of. In a record, autograd does not take the tensors for inputs."""

    where: str
    tensors: Mapping[StateKey, torch.Tensor]
    #: The sources that the next cut of this state has too.
    lasting: Sequence[torch.Tensor] = ()


class _Cut(torch.autograd.Function):
    """Takes the place of the history of tensors, and leaves their values and versions alone.

    Its inputs are sources that the history led to. ``torch.autograd.grad`` would otherwise see no
    way from here to them, skip this node, and return a part of their gradient.
    """

    @staticmethod
    def forward(ctx: Any, ends: _Ends, *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.where = ends.where
        ctx.names = [key.name for key in ends.tensors]
        ctx.lasting_sources = ends.lasting
        return tuple(ends.tensors.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, ...]:
        for name, gradient in zip(ctx.names, gradients, strict=True):
            # Zeros arrive when the call has overwritten the state, and nothing is lost then.
            if gradient is not None and (gradient.is_meta or gradient.any()):
                raise UnsupportedError(
                    f"{ctx.where}: backward has reached the state {quote(name)} that a finished "
                    "call left, whose history is not kept.",
                    "Call detach_() on that state before a call to treat it as a constant. To "
                    "differentiate through several calls, use pt2kit.load(f).module().",
                )
        return (None,) * len(ctx.needs_input_grad)


def run_on_state(
    module: ModuleState,
    session: SessionState,
    runtime: Runtime,
    weights: list[Any],
    leaves: list[Any],
) -> list[Any]:
    """Make a call that leaves no history on the state, and whose results the next cannot change."""
    own = {key: weights[slot] for slot, key in module.state_slots.items()}
    values = own
    if session.overlaps:
        values = session.values() | own
        session.refuse_parted(values, runtime.where)
        if runtime.is_differentiable:
            _count_writes(values, _written_by(module), session)
    nodes = _nodes_of(values)
    used = own
    given = weights
    before = nodes
    if session.overlaps and runtime.is_differentiable and _has_gradients(weights, leaves):
        used = own | _as_true_views(own, session, runtime.where)
        given = [*weights]
        for slot, key in module.state_slots.items():
            given[slot] = used[key]
        before = _nodes_of(used)
    try:
        return _apart_from(used.values(), runtime.run(given, leaves))
    finally:
        changed = {key for key, value in used.items() if _node_of(value) is not before[key]}
        if not runtime.is_differentiable and _has_gradients(weights, leaves):
            changed = _written_by(module)
        if changed:
            _cut(session, values, changed, nodes, _Call(runtime.where, weights, leaves))


def cut_after_tracing(module: ModuleState, session: SessionState, leaves: list[Any]) -> None:
    """End the history of the state after a call that ``torch.compile`` has made."""
    with session.lock():
        values = session.values()
        changed = {key for key, value in values.items() if _is_foreign(_node_of(value))}
        call = _Call(module.runtime.where, module.weights(), leaves)
        _cut(session, values, changed, dict.fromkeys(values), call)
        # Some releases of dynamo see that a buffer needs a gradient only once its table changes.
        values = session.values()
        session.replace({key: values[key].detach() for key in changed})
        session.replace({key: values[key] for key in changed})


def forget_cuts(values: Iterable[Any]) -> None:
    """Take the cuts off state that has been given new values."""
    for value in values:
        if _node_of(value) is not None and not _is_foreign(value.grad_fn):
            value.detach_()


class _Call(msgspec.Struct):
    where: str
    weights: list[Any]
    leaves: list[Any]


def _cut(
    session: SessionState,
    values: Mapping[StateKey, Any],
    changed: set[StateKey],
    earlier: Mapping[StateKey, Any],
    call: _Call,
) -> None:
    """End the history of the `changed` values, which had the nodes `earlier` before the call."""
    reached = changed.union(*(group for group in session.overlaps if not changed.isdisjoint(group)))
    tensors = {key: values[key] for key in reached if _can_have_history(values.get(key))}
    if not tensors:
        return
    # A view would pass the cut on to its base, and a tensor with a past is the caller's.
    detached = {
        key: like(tensor, tensor.detach())
        for key, tensor in tensors.items()
        if is_autograd_view(tensor) or _is_foreign(earlier[key])
    }
    session.replace(detached, only=tensors)
    cuts = {node for node in earlier.values() if node is not None and not _is_foreign(node)}
    inputs = list(filter(_requires_grad, call.leaves))
    # To keep the inputs of every call would be to grow again. Those of the first are the prompt.
    lasting = [source for node in cuts for source in node.lasting_sources] if cuts else [*inputs]
    lasting += filter(_is_trained, call.weights)
    lasting = list({id(source): source for source in lasting}.values())
    _apply_cut(_Ends(call.where, tensors | detached, lasting), [*lasting, *inputs])


def _apply_cut(ends: _Ends, sources: Iterable[torch.Tensor]) -> None:
    ours = {id(tensor) for tensor in ends.tensors.values()}
    with torch.inference_mode(False), torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)  # There may be no other source.
        _Cut.apply(ends, anchor, *(source for source in sources if id(source) not in ours))


def _written_by(module: ModuleState) -> set[StateKey]:
    weights = module.slots.weights
    written = module.runtime.written
    return {key for slot, key in module.state_slots.items() if weights[slot].name in written}


def _count_writes(
    values: Mapping[StateKey, Any], written: set[StateKey], session: SessionState
) -> None:
    """Count a write on every view of its memory, so that a backward that needs one raises."""
    for group in session.overlaps:
        if not written.isdisjoint(group):
            views = [values[key] for key in group if isinstance(values.get(key), torch.Tensor)]
            torch.autograd.graph.increment_version(views)


def _as_true_views(
    own: Mapping[StateKey, Any], session: SessionState, where: str
) -> dict[StateKey, torch.Tensor]:
    """Tensors on one storage as views of one base, so that autograd sees a write through each."""
    views = {}
    for group in session.overlaps:
        tensors = {key: own[key] for key in group if key in own}
        if len(tensors) < 2 or not _can_be_views(list(tensors.values())):
            continue
        key, first = next(iter(tensors.items()))
        base = first.detach()  # It counts writes together with that tensor.
        base.data = whole_storage(first, first.dtype)
        if marked := [tensor for tensor in tensors.values() if tensor.requires_grad]:
            _apply_cut(_Ends(where, {key: base}), marked)
        for key, tensor in tensors.items():
            views[key] = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return views


def _can_be_views(tensors: Sequence[Any]) -> bool:
    return all(
        is_ordinary(tensor)
        and _can_have_history(tensor)
        and tensor.dtype == tensors[0].dtype
        and not (tensor.is_conj() or tensor.is_neg() or _is_foreign(tensor.grad_fn))
        for tensor in tensors
    )


def _apart_from(state: Iterable[Any], results: list[Any]) -> list[Any]:
    """The results, with a copy in the place of each that lies in the memory of `state`."""
    memory = memory_of(*state)
    return [
        result.clone()
        if isinstance(result, torch.Tensor) and not memory.isdisjoint(memory_of(result))
        else result
        for result in results
    ]


def _node_of(value: Any) -> Any:
    return value.grad_fn if isinstance(value, torch.Tensor) else None


def _nodes_of(values: Mapping[StateKey, Any]) -> dict[StateKey, Any]:
    return {key: _node_of(value) for key, value in values.items()}


def _is_foreign(node: Any) -> bool:
    """Whether it is real history, and no cut."""
    return node is not None and not hasattr(node, "lasting_sources")


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_trained(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.requires_grad and value.is_leaf


def _has_gradients(weights: list[Any], leaves: list[Any]) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, (*leaves, *weights)))


def _can_have_history(value: Any) -> bool:
    """Whether a write can give it history. A trained parameter always stays a leaf."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return False
    is_inexact = value.is_floating_point() or value.is_complex()
    return is_inexact and not (value.is_leaf and value.requires_grad)
