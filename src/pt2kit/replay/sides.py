"""The two sides of a comparison: opening them, pairing their models, and choosing their calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from pt2kit.archive.examples import calls_key, only_of, read_recordings, renamed
from pt2kit.checks import Checked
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
from pt2kit.runtime.registry import wanted_by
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
    #: The reasons to fail whatever the calls give.
    problems: list[str]
    notes: list[str]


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
    models = _for_each("model", model)
    runtimes = _for_each("runtime", runtime)
    devices = _for_each("device", device)
    with contextlib.ExitStack() as stack:
        first = open_for_replay(a, devices[0], trust, limits)
        stack.enter_context(first.reader)
        if b is None or b is a:  # It may be a pipe, which can be read only once.
            second = first.with_new_memory()
            second.map_location = devices[1]
            second.placement = Placement(devices[1])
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
    chosen = [pair for pair in names if all(sides[n].model in (None, pair[n]) for n in (0, 1))]
    by_name = [{pair[n]: pair for pair in names} for n in (0, 1)]
    sequences = _calls(sides, by_name, chosen, examples)
    for giver, calls in sequences:
        if lacking := {call.model: None for call in calls if call.model not in by_name[giver]}:
            raise Pt2Error(
                f"{sides[1 - giver].loading.reader.label}: cannot run {quote(list(lacking))}, "
                "which the examples call.",
                Remedy("Name one that both have with {model}.", model=None),
            )
        for n, side in enumerate(sides):
            side.loading.refuse_unsettled_state({by_name[giver][call.model][n] for call in calls})
    used = dict.fromkeys(by_name[giver][call.model] for giver, calls in sequences for call in calls)
    a, b = (
        Player(side.loading, (pair[n] for pair in used), side.runtime, ignore_machine)
        for n, side in enumerate(sides)
    )

    def paired(given: Example | RecordedCall, giver: int) -> CallPair:
        player = (a, b)[giver]
        call = stored_call(given, player) if isinstance(given, Example) else given
        own, other = by_name[giver][call.model]
        return _as_call_of(a, own, call, player), _as_call_of(b, other, call, player)

    pairs = [[paired(call, giver) for call in calls] for giver, calls in sequences]
    matchup = Matchup((a, b), pairs, problems=[], notes=[])
    if all(side.model is None for side in sides):
        _add_idle(matchup, sides, names, list(used), are_calls_given=examples not in (None, True))
    if _sharing(sides, 0, used) != _sharing(sides, 1, used):
        matchup.problems.append(
            "The models share their state on one side and not on the other. pt2kit diff says how."
        )
    return matchup


def _add_idle(
    matchup: Matchup,
    sides: tuple[Side, Side],
    paired: list[tuple[str, str]],
    used: list[tuple[str, str]],
    *,
    are_calls_given: bool,
) -> None:
    """Add a problem for each model that is not compared, unless the caller's calls leave it out."""
    for n, side in enumerate(sides):
        reader = side.loading.reader
        known = {pair[n] for pair in paired}
        if lone := [name for name in reader.select(None) if name not in known]:
            matchup.problems.append(
                f"The {('first', 'second')[n]} side has {quote(lone)}, which is missing from the "
                "other or cannot run on the chosen runtimes. Name a model to compare only that."
            )
    called = set(used)
    if idle := [pair[0] for pair in paired if pair not in called]:
        found = matchup.notes if are_calls_given else matchup.problems
        found.append(f"No call is made of {quote(idle)}, so that is not compared.")


def _sharing(
    sides: tuple[Side, Side], n: int, used: Iterable[tuple[str, str]]
) -> list[list[tuple[str, str]]]:
    names = {pair[n]: pair for pair in used}
    groups = sides[n].loading.reader.sharing_groups()
    shared = ({names[name] for name in group if name in names} for group in groups)
    return sorted(sorted(group) for group in shared if len(group) > 1)


def _paired_names(sides: tuple[Side, Side]) -> list[tuple[str, str]]:
    """Pair the models by name, unless each side names one or has only one."""
    held = []
    chosen = []
    for loading, model, runtime in sides:
        reader = loading.reader
        wanted = wanted_by(runtime)
        held.append(reader.select(None, wanted) or [reader.select_one(None, wanted)])
        is_plain = model is not None or len(held[-1]) == 1
        chosen.append(reader.select_one(model, wanted) if is_plain else None)
    if chosen[0] and chosen[1] and chosen[0] != chosen[1]:
        return [(chosen[0], chosen[1])]
    second = set(held[1])
    if common := [(name, name) for name in held[0] if name in second]:
        return common
    raise Pt2Error(
        f"The two have no model in common: {quote(held[0])} and {quote(held[1])}.",
        Remedy("Name one of each with {model}.", model=None),
    )


def _calls(
    sides: tuple[Side, Side],
    by_name: list[dict[str, tuple[str, str]]],
    chosen: list[tuple[str, str]],
    examples: Any,
) -> list[tuple[int, list[Any]]]:
    """The sequences, each with the side that it is written for."""
    loading = sides[0].loading
    own = [pair[0] for pair in chosen]
    if is_archive(examples):
        reader = loading.reader
        is_choice = any(side.model for side in sides)
        taken = recordings_from(
            examples, by_name[0], reader.trust, reader.limits, is_choice=is_choice
        )
        return [(0, recording.calls) for recording in recordings_of(taken, own)]
    if examples is not None and examples is not True:
        default = own[0] if len(own) == 1 else None
        script = examples(loading, default) if callable(examples) else listed_examples(examples)
        return [(0, with_models(script, loading.reader, default))]
    found: dict[str, tuple[int, list[Any]]] = {}
    with_records = sides if examples is None else ()
    for n, side in enumerate(with_records):
        recordings = recordings_of(read_recordings(side.loading.reader), [p[n] for p in chosen])
        if side.model:
            recordings = only_of(recordings, by_name[n])
        for one in recordings:
            as_first = {c.model: by_name[n].get(c.model, (c.model,))[0] for c in one.calls}
            found.setdefault(calls_key(renamed([one], as_first)[0]), (n, one.calls))
    sequences = list(found.values())
    done = {by_name[n].get(call.model) for n, calls in sequences for call in calls}
    for pair in (pair for pair in chosen if pair not in done):
        samples = ((n, sample_of(side.loading, pair[n])) for n, side in enumerate(sides))
        sequences += islice(((n, [sample]) for n, sample in samples if sample is not None), 1)
    if not sequences:
        raise no_samples(loading.reader.label, own)
    return sequences


def _as_call_of(player: Player, name: str, call: RecordedCall, giver: Player) -> RecordedCall:
    given = giver.signature(call.model)
    wanted = player.signature(name)
    if len(given.user_inputs) != len(wanted.user_inputs):
        raise InputError(
            f"One program takes {quote(_labels(given), 400)}, "
            f"and the other {quote(_labels(wanted), 400)}.",
            "Export both for the same inputs.",
        )
    if len(call.inputs) != len(given.user_inputs):  # The player refuses it.
        return replace(call, model=name)
    return replace(call, model=name, inputs=[call.inputs[at] for at in input_order(given, wanted)])


def input_order(given: Checked, wanted: Checked) -> list[int]:
    """Where `given` has each input of `wanted`: by name or, under other names, by position."""
    labels = _labels(wanted)
    positions = {label: at for at, label in enumerate(_labels(given))}
    is_reordered = positions.keys() == set(labels) and len(positions) == len(labels)
    return [positions[label] for label in labels] if is_reordered else list(range(len(labels)))


def _labels(checked: Checked) -> list[str]:
    return [one.label for one in checked.user_inputs]
