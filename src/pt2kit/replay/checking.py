"""Replaying recorded examples, and saying how each output compares with its record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from pt2kit.archive.examples import read_recordings
from pt2kit.errors import CallError, quote
from pt2kit.limits import Progress
from pt2kit.objects.loading import Loading
from pt2kit.replay.distance import Distance, Tolerances, distance, type_text, unlike
from pt2kit.replay.player import Player
from pt2kit.runtime.loader import wanted_by
from pt2kit.schema.examples import Recording

_ABSENT = "nothing"
_RANDOM = (
    "draws random numbers, and a seed gives others on another device, in compiled code without "
    'the option "fallback_random", and at times in another torch release'
)


class OutputCheck(msgspec.Struct, frozen=True):
    """One output of one call, beside what it should be."""

    model: str
    example: int
    """Which of the model's examples, from 0."""
    name: str
    type: str
    ok: bool
    error: float
    """The largest absolute difference. It is infinite for another type, or for a lone NaN."""
    relative: float
    """The norm of the difference over that of the output."""
    index: tuple[int, ...] | None
    """Where the largest is. None if nothing differs, or the types do."""
    expected: str
    actual: str
    """The two values there, or the two types."""
    beyond: int
    """How many of the `elements` are beyond the tolerance."""
    elements: int


class CheckReport(msgspec.Struct, frozen=True):
    """What `check` found. It is true if the archive passed."""

    file: str
    ok: bool
    """Whether something was compared, every output is within tolerance, and there is no problem."""
    outputs: tuple[OutputCheck, ...]
    problems: tuple[str, ...]
    """The reasons to fail that are no output's, such as a call that raised an error."""
    notes: tuple[str, ...]
    recorded_with: tuple[dict[str, str], ...]
    """The environments in which the examples were recorded."""
    checked_with: dict[str, str]

    def __bool__(self) -> bool:
        return self.ok


def compare_outputs(
    model: str,
    example: int,
    expected: dict[str, Any],
    actual: dict[str, Any],
    tolerances: Tolerances,
    *,
    may_cast: bool = False,
) -> Iterator[OutputCheck]:
    """By name or, where the two have other containers, by position."""
    if len(expected) == len(actual):
        actual = _renamed(actual, expected)
    for name in expected | actual:
        found: Distance
        if name in expected and name in actual:
            found = distance(expected[name], actual[name], tolerances, may_cast=may_cast)
        else:
            found = unlike(
                *(type_text(s[name]) if name in s else _ABSENT for s in (expected, actual))
            )
        kind = type_text(expected.get(name, actual.get(name)))
        place = found.largest, found.relative, found.place, found.expected, found.actual
        counts = found.beyond, found.elements
        yield OutputCheck(model, example, name, kind, not found.beyond, *place, *counts)


def _renamed(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """The names that only one side has pair up in order."""
    spare = (name for name in expected if name not in actual)
    return {name if name in expected else next(spare): value for name, value in actual.items()}


def describe_failure(output: OutputCheck) -> str:
    place = f"{output.name} of example {output.example} of {quote(output.model)}"
    if output.index is None:
        return f"{place} is {output.actual}, not {output.expected}"
    return (
        f"{place} is {output.actual} at {list(output.index)}, not {output.expected}, with "
        f"{output.beyond:,} of {output.elements:,} elements beyond the tolerance"
    )


def recordings_of(recordings: list[Recording], names: list[str]) -> list[Recording]:
    """Whole, since a model's answers depend on the calls that share its state."""
    return [one for one in recordings if any(call.model in names for call in one.calls)]


def check_archive(
    loading: Loading,
    model: str | None,
    runtime: str,
    tolerances: Tolerances,
    ignore_machine: bool = False,
    progress: Progress | None = None,
) -> CheckReport:
    wanted_by(runtime)
    reader = loading.reader
    names = reader.select(None if model is None else [model])
    recordings = recordings_of(read_recordings(reader), names)
    calls = [call for recording in recordings for call in recording.calls]
    if not calls:
        of_model = "" if model is None else f" for {quote(model)}"
        problem = f"No example is recorded{of_model}. Add some with pt2kit record."
        return CheckReport(reader.label, False, (), (problem,), (), (), {})
    player = Player(loading, (call.model for call in calls), runtime, ignore_machine)
    outputs, problems, notes = list[OutputCheck](), list[str](), list[str]()
    if unchecked := [name for name in names if all(call.model != name for call in calls)]:
        notes.append(f"No example is recorded for {quote(unchecked)}.")
    numbers, report = Counter[str](), progress or (lambda *_: None)
    for recording in recordings:
        player.session.reset()
        has_failed = False
        for call in recording.calls:
            report(numbers.total(), len(calls))
            number, numbers[call.model] = numbers[call.model], numbers[call.model] + 1
            if has_failed:  # The state is no longer the recorded one.
                continue
            try:
                with player.generators.borrowed():
                    actual = player.play(call).outputs
            except CallError as error:
                problem = error.problem.removeprefix(f"{reader.label}: ")
                problems.append(f"In example {number}, {problem}")
                has_failed = True
                continue
            if call.model in names:
                with player.plain_modes():
                    expected = player.live(call.outputs)
                    found = list(compare_outputs(call.model, number, expected, actual, tolerances))
                if call.is_random and not all(output.ok for output in found):
                    notes.append(f"{quote(call.model)} {_RANDOM}.")
                outputs += found
    report(len(calls), len(calls))
    if not problems and not any(one.type != "None" for one in outputs):
        problems.append("The examples have no output that could be compared.")
    environments = {tuple(one.environment.items()): one.environment for one in recordings}
    is_ok = not problems and all(output.ok for output in outputs)
    found_in = tuple(outputs), tuple(problems), tuple(dict.fromkeys(notes))
    return CheckReport(
        reader.label, is_ok, *found_in, tuple(environments.values()), player.environment()
    )
