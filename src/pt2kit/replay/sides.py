"""The two sides of a comparison: opening them, pairing their models, and choosing their calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from pt2kit.archive.examples import read_recordings
from pt2kit.container import File
from pt2kit.errors import InputError, Pt2Error, Remedy, quote
from pt2kit.limits import Limits, TrustArgument
from pt2kit.objects.devices import Placement
from pt2kit.objects.loading import Loading
from pt2kit.replay.checking import recordings_of
from pt2kit.replay.examples import (
    Example,
    ExampleMaker,
    ExamplesArgument,
    is_archive,
    listed_examples,
    no_samples,
    recordings_from,
    sample_of,
    stored_call,
    with_models,
)
from pt2kit.replay.player import Player, open_for_replay
from pt2kit.runtime.loader import wanted_by
from pt2kit.schema.examples import RecordedCall

CallPair = tuple[RecordedCall, RecordedCall]


class Side(NamedTuple):
    loading: Loading
    model: str | None
    runtime: str


class Matchup(NamedTuple):
    players: tuple[Player, Player]
    #: Each sequence runs in order from the saved state.
    sequences: list[list[CallPair]]


@contextlib.contextmanager
def open_sides(
    a: File,
    b: File | None,
    model: Any,
    runtime: Any,
    device: Any,
    trust: TrustArgument,
    limits: Limits,
) -> Iterator[tuple[Side, Side]]:
    models, runtimes = _for_each("model", model), _for_each("runtime", runtime)
    devices = _for_each("device", device)
    with contextlib.ExitStack() as stack:
        first = open_for_replay(a, devices[0], trust, limits)
        stack.enter_context(first.reader)
        if b is None or b is a:  # It may be a pipe, which can be read only once.
            second = first.with_new_memory()
            second.map_location, second.placement = devices[1], Placement(devices[1])
        else:
            second = open_for_replay(b, devices[1], trust, limits)
            stack.enter_context(second.reader)
        yield Side(first, models[0], runtimes[0]), Side(second, models[1], runtimes[1])


def _for_each(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair, not {quote(value)}")
    return value[0], value[1]


def matchup_of(
    sides: tuple[Side, Side], examples: ExamplesArgument | ExampleMaker, ignore_machine: bool
) -> Matchup:
    names = _paired_names(sides)
    giver, sequences = _calls(sides, names, examples)
    by_name = {pair[giver]: pair for pair in names}
    used = list(dict.fromkeys(call.model for sequence in sequences for call in sequence))
    if lacking := [name for name in used if name not in by_name]:
        raise Pt2Error(
            f"The examples call {quote(lacking)}, which only one side can run.",
            Remedy("Give other calls with {examples}.", examples=None),
        )
    a, b = (
        Player(side.loading, (by_name[name][n] for name in used), side.runtime, ignore_machine)
        for n, side in enumerate(sides)
    )

    def paired(given: Example | RecordedCall) -> CallPair:
        player = (a, b)[giver]
        call = stored_call(given, player) if isinstance(given, Example) else given
        own, other = by_name[call.model]
        return _as_call_of(a, own, call, player), _as_call_of(b, other, call, player)

    return Matchup((a, b), [list(map(paired, sequence)) for sequence in sequences])


def _paired_names(sides: tuple[Side, Side]) -> list[tuple[str, str]]:
    """Models of one name, unless each side names one or has only one."""
    held, chosen = [], []
    for loading, model, runtime in sides:
        reader, wanted = loading.reader, wanted_by(runtime)
        held.append(reader.select(None, wanted) or [reader.select_one(None, wanted)])
        is_plain = model is not None or len(held[-1]) == 1
        chosen.append(reader.select_one(model, wanted) if is_plain else None)
    if chosen[0] and chosen[1] and chosen[0] != chosen[1]:
        return [(chosen[0], chosen[1])]
    if common := [(name, name) for name in held[0] if name in held[1]]:
        return common
    raise Pt2Error(
        f"The two have no model in common: {quote(held[0])} and {quote(held[1])}.",
        Remedy("Name one of each with {model}.", model=None),
    )


def _calls(
    sides: tuple[Side, Side], names: list[tuple[str, str]], examples: Any
) -> tuple[int, list[list[Any]]]:
    """Which side they are written for, and their sequences."""
    chosen = [[p[n] for p in names if side.model in (None, p[n])] for n, side in enumerate(sides)]
    if is_archive(examples):
        reader = sides[0].loading.reader
        taken = recordings_from(examples, chosen[0], reader.trust, reader.limits)
        return 0, [recording.calls for recording in taken]
    if examples is not None and examples is not True:
        loading, default = sides[0].loading, chosen[0][0] if len(chosen[0]) == 1 else None
        script = examples(loading, default) if callable(examples) else listed_examples(examples)
        return 0, [with_models(script, loading.reader, default)]
    for n, side in enumerate(sides if examples is None else ()):
        if found := recordings_of(read_recordings(side.loading.reader), chosen[n]):
            return n, [recording.calls for recording in found]
    for n, side in enumerate(sides):
        samples = [sample_of(side.loading, name) for name in chosen[n]]
        if all(samples):
            return n, [[sample] for sample in samples]
    raise no_samples(sides[0].loading.reader.label, chosen[0])


def _as_call_of(player: Player, name: str, call: RecordedCall, giver: Player) -> RecordedCall:
    """Inputs go by name or, if the two have other names, by position."""
    given = [one.label for one in giver.signature(call.model).user_inputs]
    wanted = [one.label for one in player.signature(name).user_inputs]
    if len(given) != len(wanted):
        raise InputError(
            f"One program takes {quote(given, 400)}, and the other {quote(wanted, 400)}.",
            "Export both for the same inputs.",
        )
    by_label = dict(zip(given, call.inputs, strict=False))
    is_reordered = by_label.keys() == set(wanted) and len(by_label) == len(call.inputs)
    inputs = [by_label[label] for label in wanted] if is_reordered else call.inputs
    return replace(call, model=name, inputs=inputs)
