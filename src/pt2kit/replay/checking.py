"""Replaying recorded examples, and saying how each output compares with its record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from typing import Any

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.examples import converted_state, read_recordings
from pt2kit.errors import CallError, quote
from pt2kit.limits import TRUST_ALL, Progress
from pt2kit.objects.loading import Loading
from pt2kit.objects.operators import find_operator
from pt2kit.objects.origins import device_type_among, needs_python
from pt2kit.plans.without_python import foreign_operators
from pt2kit.replay.distance import Distance, Tolerances, distance, type_text, unlike
from pt2kit.replay.player import AFTER, Answer, Player
from pt2kit.replay.state import against_record
from pt2kit.runtime.registry import wanted_by
from pt2kit.schema.examples import RecordedCall, Recording, tolerances_of

_ABSENT = "nothing"
_RANDOM = (
    "draws random numbers, and a seed gives others on another device, in compiled code without "
    'the option "fallback_random", and at times in another torch release'
)
HIDDEN_STATE = "has compiled code that keeps state to itself, which is not compared"


class OutputCheck(msgspec.Struct, frozen=True):
    """Compares an output of a call, or a tensor of the state after it, with what it should be."""

    model: str
    """The model that was called."""
    example: int
    """Which of the model's examples, from 0."""
    name: str
    """The name of the output or of the state."""
    type: str
    """Its type as text, such as ``float32[3, 4]``."""
    ok: bool
    """Whether it is within the tolerance."""
    error: float
    """The largest absolute difference. It is infinite for another type, or for a lone NaN."""
    relative: float
    """The norm of the difference over that of the output."""
    index: tuple[int, ...] | None
    """Where the largest is. None if nothing differs, or the types do."""
    expected: str
    """The value that should be there, or the type."""
    actual: str
    """The value that is there, or the type."""
    beyond: int
    """How many of the `elements` are beyond the tolerance."""
    elements: int
    """How many it has."""
    rtol: float | None = None
    """What it was held to. None if the types differ, or it is no tensor or float."""
    atol: float | None = None
    """None if each element's own comes from the rounding around it."""


class CheckReport(msgspec.Struct, frozen=True):
    """Says what `check` found. It is true if the archive passed."""

    file: str
    """The name of the archive."""
    ok: bool
    """Whether something was compared, all of it is within tolerance, and there is no problem."""
    outputs: tuple[OutputCheck, ...]
    """The outputs of every call."""
    problems: tuple[str, ...]
    """The reasons to fail that are no output's, such as a call that raised an error."""
    notes: tuple[str, ...]
    """What could not be compared, such as state that a build keeps inside its library."""
    recorded_with: tuple[dict[str, str], ...]
    """The environments in which the examples were recorded."""
    checked_with: dict[str, str]
    """The environment of this run."""
    state: tuple[OutputCheck, ...] = ()
    """The buffers and caches that each call changed, or should have."""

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
    """Compare by name or, where the two have other containers (see `other_form`), by position."""
    actual = _renamed(actual, expected)
    for name in expected | actual:
        if name not in actual:
            found = unlike(type_text(expected[name]), _ABSENT)
        elif name not in expected:
            found = unlike(_ABSENT, type_text(actual[name]))
        else:
            found = distance(expected[name], actual[name], tolerances, may_cast=may_cast)
        kind = type_text(expected.get(name, actual.get(name)))
        yield _output_check(model, example, name, kind, found)


def state_checks(
    model: str, example: int, distances: Iterable[tuple[str, str, Distance]]
) -> list[OutputCheck]:
    return [_output_check(model, example, n + AFTER, kind, found) for n, kind, found in distances]


def _output_check(model: str, example: int, name: str, kind: str, found: Distance) -> OutputCheck:
    return OutputCheck(
        model=model,
        example=example,
        name=name,
        type=kind,
        ok=not found.beyond,
        error=found.largest,
        relative=found.relative,
        index=found.place,
        expected=found.expected,
        actual=found.actual,
        beyond=found.beyond,
        elements=found.elements,
        rtol=found.rtol,
        atol=found.atol,
    )


def error_of(output: OutputCheck) -> float:
    """Return the relative error of a whole output or, for integers, the share that differs."""
    if output.type.startswith(("int", "uint", "bool")) and math.isfinite(output.relative):
        return output.beyond / max(output.elements, 1)
    return output.relative


def _allowing(output: OutputCheck, error: float) -> OutputCheck:
    return (
        msgspec.structs.replace(output, ok=True, beyond=0) if error_of(output) <= error else output
    )


def _only_in(outputs: Collection[str], others: Collection[str]) -> list[str]:
    """The results that `others` lacks, without the inputs that the call changed."""
    return [name for name in outputs if name not in others and not name.endswith(AFTER)]


def _renamed(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    """Pair up in order the names that only one side has, if they are equally many."""
    new = _only_in(actual, expected)
    old = _only_in(expected, actual)
    names = dict(zip(new, old, strict=True)) if len(new) == len(old) else {}
    return {names.get(name, name): value for name, value in actual.items()}


def other_form(model: str, expected: Collection[str], actual: Collection[str]) -> list[str]:
    """The problem, if the outputs have other keys or are nested in another way."""
    new = _only_in(actual, expected)
    old = _only_in(expected, actual)
    if not (new and old):  # One that is only missing fails as an output.
        return []
    return [f"{quote(model)} returns {quote(new, 400)} in place of {quote(old, 400)}."]


def describe_failure(output: OutputCheck) -> str:
    place = f"{output.name} of example {output.example} of {quote(output.model)}"
    if output.index is None:
        return f"{place} is {output.actual}, not {output.expected}"
    return (
        f"{place} is {output.actual} at {list(output.index)}, not {output.expected}, with "
        f"{output.beyond:,} of {output.elements:,} elements beyond the tolerance"
    )


def recordings_of(recordings: list[Recording], names: Iterable[str]) -> list[Recording]:
    """The whole recordings that call these models, whose answers may depend on other calls."""
    wanted = set(names)
    return [one for one in recordings if any(call.model in wanted for call in one.calls)]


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
        return CheckReport(
            file=reader.label,
            ok=False,
            outputs=(),
            problems=(problem,),
            notes=(),
            recorded_with=(),
            checked_with={},
        )
    for recording in recordings:
        loading.refuse_unsettled_state({call.model for call in recording.calls})
    loading.runs_as_planned = paths.PLAN in reader.directory.members
    player = Player(loading, (call.model for call in calls), runtime, ignore_machine)
    findings = _Findings(player, tolerances)
    if loading.runs_as_planned:
        findings.problems += _needs_of_python(player)
    wanted = set(names)
    called = {call.model for call in calls}
    if unchecked := [name for name in names if name not in called]:
        findings.notes.append(f"No example is recorded for {quote(unchecked)}.")
    numbers = Counter[str]()
    report = progress or (lambda *_: None)
    done = count()
    for recording in recordings:
        player.reset()
        has_failed = False
        for call, allowed_error in zip(recording.calls, tolerances_of(recording), strict=True):
            report(next(done), len(calls))
            number = numbers[call.model]
            numbers[call.model] += 1
            if has_failed:  # The state is no longer the recorded one.
                continue
            try:
                with player.generators.borrowed():
                    answer = player.play(call)
            except CallError as error:
                problem = error.problem.removeprefix(f"{reader.label}: ")
                findings.problems.append(f"In example {number}, {problem}")
                has_failed = True
                continue
            if call.model in wanted:
                findings.add(call, number, answer, allowed_error)
    report(len(calls), len(calls))
    compared = findings.outputs + findings.state
    if not findings.problems and not any(one.type != "None" for one in compared):
        findings.problems.append("The examples have no output that could be compared.")
    environments = {tuple(one.environment.items()): one.environment for one in recordings}
    return CheckReport(
        file=reader.label,
        ok=not findings.problems and all(one.ok for one in compared),
        outputs=tuple(findings.outputs),
        problems=tuple(dict.fromkeys(findings.problems)),
        notes=tuple(dict.fromkeys(findings.notes)),
        recorded_with=tuple(environments.values()),
        checked_with=player.environment(),
        state=tuple(findings.state),
    )


def _needs_of_python(player: Player) -> Iterator[str]:
    """Name what the C++ runtime finds in this process, and would not find without Python."""
    for name, module in player.session.items():
        checked = player.signature(name)
        device = device_type_among(checked.usage.devices)
        for target, place in foreign_operators(checked).items():
            is_planned = module.runtime in ("cpp", "fast")
            if is_planned and needs_python(find_operator(target, TRUST_ALL, name), device):
                yield (
                    f"The plan of {quote(name)} cannot run without Python, which defines the "
                    f"operator of {place}. Load the program, and save it with cpp=True."
                )


class _Findings:
    """How the answers so far compare with their records."""

    def __init__(self, player: Player, tolerances: Tolerances) -> None:
        self._player = player
        self._tolerances = tolerances
        self.outputs: list[OutputCheck] = []
        self.state: list[OutputCheck] = []
        self.problems: list[str] = []
        self.notes: list[str] = []

    def add(self, call: RecordedCall, number: int, answer: Answer, allowed_error: float) -> None:
        player = self._player
        model = call.model
        tolerances = self._tolerances
        state: list[OutputCheck] = []
        with player.plain_modes():
            expected = player.live(call.outputs)
            outputs = list(compare_outputs(model, number, expected, answer.outputs, tolerances))
            if (recorded := converted_state(call.state, player.live)) is not None:
                distances = against_record(recorded, answer.state, tolerances)
                state = state_checks(model, number, distances)
        if allowed_error and tolerances.is_default:
            outputs = [_allowing(one, allowed_error) for one in outputs]
            state = [_allowing(one, allowed_error) for one in state]
        self.outputs += outputs
        self.state += state
        if player.knows_keys(model):
            self.problems += other_form(model, expected, answer.outputs)
        if answer.state.is_hidden:
            self.notes.append(f"{quote(model)} {HIDDEN_STATE}.")
        elif recorded is None and answer.state.before:
            self.notes.append(
                f"The examples of {quote(model)} were recorded without its state, so that is not "
                "compared. Record them again to add it."
            )
        if call.is_random and not all(one.ok for one in outputs + state):
            self.notes.append(f"{quote(model)} {_RANDOM}.")
