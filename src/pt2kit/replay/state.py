"""What a call leaves in its model's state: seeing it, recording it briefly, and comparing it.

Most calls write a few elements of a large cache, so a record has only those. It also has the means
of the cache's blocks, which stand for all that the record leaves out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Final, NamedTuple

import torch

from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.objects.views import memory_of, named_inner_tensors
from pt2kit.replay.distance import Distance, Tolerances, distance, type_text, unlike
from pt2kit.replay.plain_values import is_measurable, snapshot
from pt2kit.runtime.state import ModuleState
from pt2kit.schema.examples import StateChange

#: A tensor of at most this many elements is recorded whole.
_SMALL: Final = 1024
#: Of more changed elements than the first, about the second many are recorded.
_MOST_CHANGES: Final = 16384
_SAMPLED: Final = 2048
#: How many blocks have their means recorded, beside all the changes and beside a sample.
_FEW_BLOCKS: Final = 128
_MANY_BLOCKS: Final = 1024
_INTEGERS: Final = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK: Final = 1 << 18
#: The means are doubles, whose last digits depend on the machine.
_MEAN_RTOL: Final = 1e-12


class StateAfter(NamedTuple):
    """A model's weights after a call. The next call changes them."""

    tensors: dict[str, torch.Tensor]
    #: Copies of those that the call changed, as they were before it.
    before: dict[str, torch.Tensor]
    #: Whether compiled code keeps some of its state where it cannot be seen.
    is_hidden: bool

    def earlier(self, name: str) -> torch.Tensor:
        return self.before.get(name, self.tensors[name])


class StateWatch:
    """Tells what a call of `module` has changed. Make it before that call."""

    def __init__(self, module: ModuleState) -> None:
        self._module = module
        written = self._tensors(module.runtime.written)
        self._before = {name: snapshot(tensor) for name, tensor in written.items()}

    def state(self) -> StateAfter:
        tensors = self._tensors(None)
        changed = {
            name: old
            for name, old in self._before.items()
            if old.shape != tensors[name].shape or _changed(old, snapshot(tensors[name])).any()
        }
        return StateAfter(tensors, changed, self._module.runtime.hides_weights)

    def _tensors(self, wanted: Collection[str] | None) -> dict[str, torch.Tensor]:
        parts: dict[str, Any] = {}
        for name, value in self._module.named_weights().items():
            if wanted is None or name in wanted:
                parts |= named_inner_tensors(name, value)
        return {name: part for name, part in parts.items() if is_measurable(part)}


def changes_in(state: StateAfter) -> dict[str, StateChange]:
    """What the call has changed, as live tensors that later calls leave alone."""
    return {name: _change(old, snapshot(state.tensors[name])) for name, old in state.before.items()}


def _change(before: torch.Tensor, after: torch.Tensor) -> StateChange:
    shape = list(after.shape)
    if after.numel() <= _SMALL or before.shape != after.shape:
        return StateChange(shape, after)
    changed = _changed(before, after)
    count = int(changed.count_nonzero())
    if after.numel() <= 3 * min(count, _MOST_CHANGES):  # The positions would cost more.
        return StateChange(shape, after)
    is_sample = count > _MOST_CHANGES
    step = count // _SAMPLED | 1 if is_sample else 1
    positions = changed[::step].nonzero()[:_MOST_CHANGES, 0] * step
    return StateChange(
        shape,
        values=_bits_of(after)[positions].view(-1).view(after.dtype),
        positions=positions,
        means=_block_means(after, _MANY_BLOCKS if is_sample else _FEW_BLOCKS),
        is_sample=is_sample,
    )


def against_record(
    recorded: Mapping[str, StateChange], state: StateAfter, tolerances: Tolerances
) -> Iterator[tuple[str, str, Distance]]:
    """The name, type and distance of each tensor that the record or the call has changed."""
    shapes = {name: change.shape for name, change in recorded.items()}
    twins = _twins(shapes, state)
    for name, change in recorded.items():
        kind = type_text(change.values).partition("[")[0] + str(change.shape)
        if name in twins:
            yield name, kind, _from_change(name, change, twins[name], state, tolerances, kind)
        elif not state.is_hidden:
            yield name, kind, unlike(kind, "nothing")
    for name in _others(state, twins.values()):
        old = state.before[name]
        new = state.tensors[name]
        yield name, type_text(old), distance(old, new, tolerances, may_cast=False)


def between_states(
    a: StateAfter, b: StateAfter, tolerances: Tolerances
) -> Iterator[tuple[str, str, Distance]]:
    """The name, type and distance of each tensor that either side has changed."""

    def shapes(state: StateAfter, names: Collection[str]) -> dict[str, list[int]]:
        return {name: list(state.tensors[name].shape) for name in names}

    in_b = _twins(shapes(a, a.before), b)
    only_b = _others(b, in_b.values())
    in_a = _twins(shapes(b, only_b), a._replace(before={}))
    pairs = [(name, a.tensors[name], b.tensors.get(in_b.get(name, ""))) for name in a.before]
    pairs += [(name, a.tensors.get(in_a.get(name, "")), b.tensors[name]) for name in only_b]
    for name, own, other in pairs:
        if own is not None and other is not None:
            yield name, type_text(own), distance(own, other, tolerances, may_cast=True)
        elif own is not None and not b.is_hidden:
            yield name, type_text(own), unlike(type_text(own), "nothing")
        elif other is not None and not a.is_hidden:
            yield name, type_text(other), unlike("nothing", type_text(other))


def _twins(shapes: Mapping[str, list[int]], state: StateAfter) -> dict[str, str]:
    """What `state` calls each tensor: the same, or so but for a wrapper, or else in order."""

    def is_wrapped(name: str, other: str) -> bool:
        return name.endswith(f".{other}") or other.endswith(f".{name}")

    def has_shape(name: str, other: str) -> bool:
        return other in state.before and list(state.tensors[other].shape) == shapes[name]

    twins = {name: name for name in shapes if name in state.tensors}
    spare = dict.fromkeys(name for name in (*state.before, *state.tensors) if name not in twins)
    tests: list[Callable[[str, str], bool]] = [is_wrapped, has_shape]
    for fits in tests:
        for name in [name for name in shapes if name not in twins]:
            if (twin := next((other for other in spare if fits(name, other)), None)) is not None:
                twins[name] = twin
                del spare[twin]
    return twins


def _others(state: StateAfter, compared: Collection[str]) -> list[str]:
    """The changed tensors that are neither among those `compared` nor their aliases."""
    memory = memory_of(*(state.tensors[name] for name in compared))
    return [name for name in state.before if memory.isdisjoint(memory_of(state.tensors[name]))]


def _from_change(
    name: str, change: StateChange, twin: str, state: StateAfter, tolerances: Tolerances, kind: str
) -> Distance:
    actual = state.tensors[twin]
    if change.positions is None:
        return distance(change.values, actual, tolerances, may_cast=False)
    _check_parts(name, change)
    if type_text(actual) != kind:
        return unlike(kind, type_text(actual))
    actual = snapshot(actual)
    expected = snapshot(actual if change.is_sample else state.earlier(twin))
    _bits_of(expected)[change.positions] = _bits_of(snapshot(change.values))
    found = distance(expected, actual, tolerances, may_cast=False)
    if found.beyond:
        return found
    rtol, atol = tolerances.of(actual.dtype)
    rtol = max(rtol, _MEAN_RTOL)
    allowed = Tolerances(rtol if atol is None else (rtol, atol))
    means = _block_means(actual, len(change.means))
    summary = distance(change.means, means, allowed, may_cast=False)
    if not summary.beyond or summary.place is None:
        return found
    block = f"in the block from element {summary.place[0] * -(-actual.numel() // len(means)):,} on"
    return summary._replace(place=None, actual=f"of mean size {summary.actual} {block}")


def _check_parts(name: str, change: StateChange) -> None:
    positions = change.positions
    means = change.means
    is_sound = (
        positions.dtype == torch.int64
        and positions.shape == change.values.shape == (positions.numel(),)
        and bool(((positions >= 0) & (positions < min(math.prod(change.shape), 1 << 62))).all())
        and means.dtype == torch.float64
        and means.shape in ((_FEW_BLOCKS, 2), (_MANY_BLOCKS, 2))
    )
    if not is_sound:
        raise CorruptArchiveError(
            f"The recorded state of {quote(name)} is malformed.", "Record the examples again."
        )


def _bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A row of integers for each element of a dense tensor, which torch can compare and index."""
    size = min(tensor.element_size(), 8)
    bits = tensor.view(-1).view(_INTEGERS[size])
    return bits.view(tensor.numel(), tensor.element_size() // size)


def _changed(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return (_bits_of(before) != _bits_of(after)).any(dim=1)


def _block_means(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """The mean of the positive and that of the negative values, in each of `count` blocks.

    Neither can cancel. Large values are damped, and a weight by position makes the order count.
    """
    width = -(-tensor.numel() // count)
    weights = torch.linspace(0.5, 1, width, dtype=torch.float64) / width
    means = torch.zeros(count, 2, dtype=torch.float64)
    rows = max(_CHUNK // width, 1)
    for number, chunk in enumerate(tensor.view(-1).split(rows * width)):
        values = (chunk.real + chunk.imag if chunk.is_complex() else chunk).double()
        values = torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)
        values = values.asinh().nan_to_num(nan=1000, posinf=1000, neginf=-1000) * weights
        sides = [values.clamp(min=0).sum(dim=1), values.clamp(max=0).sum(dim=1)]
        means[number * rows : number * rows + len(values)] = torch.stack(sides, dim=1)
    return means
