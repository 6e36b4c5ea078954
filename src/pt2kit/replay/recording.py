"""Running examples for their answers: on a finished archive, or on one that is being saved."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, dropwhile
from typing import TYPE_CHECKING, Any

import torch

from pt2kit.archive import paths
from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.archive.examples import (
    calls_key,
    counts_by_model,
    example_members,
    only_of,
    read_recordings,
)
from pt2kit.archive.reader import Reader
from pt2kit.archive.writer import Writer
from pt2kit.checks import Checked
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.compat import running_release
from pt2kit.container import File, Payload, Zip, atomic_output
from pt2kit.container.identity import refuse_same_file
from pt2kit.container.read_plan import fetch
from pt2kit.errors import (
    CallError,
    InputError,
    MismatchError,
    Pt2Error,
    Remedy,
    UnsupportedError,
    quote,
    warn,
)
from pt2kit.limits import UNLIMITED, Limits, Progress, TrustArgument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading
from pt2kit.replay.checking import (
    OutputCheck,
    check_archive,
    compare_outputs,
    describe_failure,
    recordings_of,
)
from pt2kit.replay.distance import Tolerances, TolerancesArgument, has_nan
from pt2kit.replay.examples import (
    Example,
    ExampleMaker,
    ExamplesArgument,
    Script,
    answered_call,
    has_data,
    independent_parts,
    is_archive,
    listed_examples,
    no_samples,
    of_model,
    recordings_from,
    sample_of,
    stored_call,
    with_models,
)
from pt2kit.replay.player import Player, open_for_replay
from pt2kit.runtime.registry import wanted_by
from pt2kit.schema.examples import RecordedCall, Recording, with_tolerances
from pt2kit.tools.precision.record import MAX_ERRORS, read_record
from pt2kit.tools.rewrite.extra import zip_like

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_AS_IT_IS = "Pass what the eager model returned, as it is."
#: A call, and what the eager model returned for it or None.
_Take = tuple[RecordedCall, Any]


def record_archive(
    src: File,
    dst: File,
    examples: ExamplesArgument | ExampleMaker,
    *,
    model: str | None,
    is_replacing: bool,
    runtime: str,
    device: MapLocation,
    ignore_machine: bool,
    trust: TrustArgument,
    limits: Limits,
    progress: Progress | None,
) -> dict[str, int]:
    """Do what `pt2kit.record` describes, and return how many examples each model now has."""
    wanted = wanted_by(runtime)
    if not (examples is None or examples is True or callable(examples) or is_archive(examples)):
        examples = listed_examples(examples)
    with atomic_output(dst, [src]) as out:
        loading = open_for_replay(src, device, trust, limits)
        with loading.reader as reader:
            refuse_replacing_other(dst, [src])
            names = reader.select(model, "either" if is_archive(examples) or model else wanted)
            names = names or [reader.select_one(None, wanted)]
            old = [] if is_replacing and model is None else read_recordings(reader)
            own = recordings_of(old, names) if is_replacing or examples is None else []
            renewed = set(map(id, own))
            chosen = set(names)
            kept = [one for one in old if id(one) not in renewed]
            if is_replacing:
                kept += _without_calls_of(own, chosen, reader)
            if is_archive(examples):
                refuse_same_file(dst, examples, "the source of the examples")  # type: ignore[arg-type]
                is_choice = model is not None
                new = recordings_from(examples, names, reader.trust, limits, is_choice=is_choice)
            else:
                stale = [] if is_replacing else own
                scripts = _scripts(loading, examples, model, names, stale)
                new = _recorded(loading, stale, scripts, runtime, ignore_machine, progress)
                # The calls of other models have run only to set the state, and keep their answers.
                for before, after in zip(stale, new, strict=False):
                    pairs = zip(before.calls, after.calls, strict=True)
                    after.calls = [now if now.model in chosen else was for was, now in pairs]
            # The same calls again take the place of the old ones.
            kept = list({calls_key(one): one for one in (*kept, *new)}.values())
            _with_examples(reader, kept).write(out, None)
    return counts_by_model(kept)


def _without_calls_of(
    recordings: list[Recording], names: set[str], reader: Reader
) -> list[Recording]:
    """Take out the calls of these models. Refuses if that would lose the examples of others."""
    for recording in recordings:
        rest = dropwhile(lambda call: call.model not in names, recording.calls)
        if lost := sorted({call.model for call in rest} - names):
            raise Pt2Error(
                f"{reader.label}: the examples of {quote(lost)} follow those of "
                f"{quote(sorted(names))}, and would be lost with them.",
                Remedy("Leave out {model}, to replace those of every model.", model=None),
            )
    return only_of(recordings, [name for name in reader.select(None) if name not in names])


def _scripts(
    loading: Loading, examples: Any, model: str | None, names: list[str], stale: list[Recording]
) -> list[Script]:
    if examples is None or examples is True:
        done = set(counts_by_model(stale))
        return _samples(loading, [name for name in names if name not in done], done)
    script = examples(loading, model) if callable(examples) else examples
    return independent_parts(with_models(script, loading.reader, model), loading)


def _with_examples(reader: Reader, recordings: list[Recording]) -> Zip:
    """The archive with these recordings, and every other member as it is."""
    root = reader.directory.root
    ours = (paths.EXAMPLES, paths.EXAMPLE_TENSORS)
    members: dict[str, Payload] = {
        name: member
        for name, member in reader.container.members.items()
        if not name.removeprefix(root).startswith(ours)
    }
    members |= {root + name: payload for name, payload in example_members(recordings)}
    return zip_like(reader.directory, members)


def _samples(loading: Loading, names: list[str], done: set[str]) -> list[Script]:
    samples = {name: sample_of(loading, name) for name in names}
    if lacking := [name for name, sample in samples.items() if sample is None]:
        error = no_samples(loading.reader.label, lacking)
        if not done and len(lacking) == len(names):
            raise error
        warn(error.problem, error.remedy)
    return [[sample] for sample in samples.values() if sample is not None]


def sample_recordings(loading: Loading, names: list[str]) -> list[Recording]:
    """Record the answers to the sample inputs, of those models that have any."""
    scripts = [[sample] for name in names if (sample := sample_of(loading, name)) is not None]
    return _recorded(loading, [], scripts, "python") if scripts else []


def _recorded(
    loading: Loading,
    stale: list[Recording],
    scripts: list[Script],
    runtime: str,
    ignore_machine: bool = False,
    progress: Progress | None = None,
    *,
    required: Tolerances | None = None,
) -> list[Recording]:
    """The `stale` recordings with new answers, and then the `scripts`.

    With `required`, the archive must give the eager model's outputs within those tolerances.
    """
    names = [call.model for one in stale for call in one.calls]
    names += [example.model or "" for script in scripts for example in script]
    player = Player(loading, names, runtime, ignore_machine)
    takes: list[list[_Take]] = [[(call, None) for call in one.calls] for one in stale]
    takes += [[(stored_call(one, player), one.outputs) for one in script] for script in scripts]
    recordings = []
    numbers = Counter[str]()
    report = progress or (lambda *_: None)
    environment = player.environment()
    # Where inputs are rounded, the least difference between runtimes moves some by a whole step.
    records = (read_record(player.signature(name).model) for name in player.states)
    rounds = any(record and record.precision == "int8-dynamic" for record in records)
    allowed = [MAX_ERRORS["int8-dynamic"] / 2] if rounds else []
    done = count()
    for sequence in takes:
        player.reset()
        recording = with_tolerances(Recording(environment, []), allowed)
        recordings.append(recording)
        for call, given in sequence:
            report(next(done), len(names))
            recording.calls.append(_answered(player, call, given, numbers[call.model], required))
            numbers[call.model] += 1
    report(len(names), len(names))
    return recordings


def _answered(
    player: Player, call: RecordedCall, given: Any, number: int, required: Tolerances | None
) -> RecordedCall:
    try:
        with player.generators.borrowed():
            answer = player.play(call)
    except CallError as error:
        raise CallError(f"{error.problem} That was its example {number}.", error.remedy) from error
    with player.plain_modes():
        own = answer.outputs
        outputs = own if given is None else own | _eager_outputs(player, call.model, given)
        for name, value in own.items():
            if isinstance(value, torch.Tensor) and not isinstance(outputs[name], torch.Tensor):
                problem = f"Example {number} of {quote(call.model)} gives no tensor for {name}."
                raise InputError(problem, _AS_IT_IS)
        checks = compare_outputs(call.model, number, outputs, own, required or Tolerances())
        if given is not None and (failed := next((c for c in checks if not c.ok), None)):
            _object_to(failed, is_refused=required is not None)
        if nans := [name for name, value in outputs.items() if has_nan(value)]:
            warn(
                f"Example {number} of {quote(call.model)} is recorded with NaN in {quote(nans)}.",
                "pt2kit compare finds the node that makes it.",
            )
        return answered_call(call, outputs, answer)


def _object_to(failed: OutputCheck, *, is_refused: bool) -> None:
    problem = f"The archive's outputs are not the given ones: {describe_failure(failed)}."
    advice = (
        "Check that the eager model was in the exported mode, with the saved state and the "
        "example's seed, and that its call did not write to the inputs."
    )
    if is_refused:
        raise MismatchError(
            f"{problem} Nothing is written.",
            f"{advice} To keep the outputs all the same, add the example with pt2kit.record.",
        )
    warn(f"{problem} They are recorded, so a check will fail at the default tolerances.", advice)


def _eager_outputs(player: Player, model: str, given: Any) -> dict[str, Any]:
    try:
        leaves = player.states[model].signature.out_spec.flatten_up_to(given)
    except ValueError as error:
        raise InputError(
            f"The outputs of an example are not of the form that {quote(model)} returns: {error}",
            _AS_IT_IS,
        ) from error
    return player.named_outputs(model, leaves)


def _writers_calls(examples: ExamplesArgument, programs: Mapping[str, ExportedProgram]) -> Script:
    """The calls that a writer's `examples` stands for. True means the live programs' samples."""
    if examples is not True:
        return listed_examples(examples)
    samples = {name: program.example_inputs for name, program in programs.items()}
    lacking = [name for name, found in samples.items() if found is None or not has_data(found)]
    if not programs:
        remedy = Remedy("Give the calls with {examples}.", examples=None)
        raise Pt2Error("Compiled code has no sample inputs to record.", remedy)
    if lacking:
        raise no_samples("The archive", lacking)
    return [Example(tuple(args), kwargs, model=name) for name, (args, kwargs) in samples.items()]


def add_examples(
    writer: Writer,
    examples: ExamplesArgument,
    programs: Mapping[str, ExportedProgram],
    builds: Iterable[str],
) -> None:
    """Record the examples in a writer whose models are planned."""
    if is_archive(examples):
        writer.add_recordings(recordings_from(examples, dict.fromkeys([*programs, *builds])))
    else:
        calls = _writers_calls(examples, programs)
        writer.add_recordings(_answers_of(writer, calls, Tolerances(), is_apart=examples is True))


@contextmanager
def _as_written(writer: Writer) -> Iterator[Loading]:
    """Open a trusted copy of the planned archive, so that the caller's state stays as it is."""
    fetch(entry.payload for entry in writer.members())  # They are written twice.
    with tempfile.TemporaryFile() as scratch:
        writer.write(scratch)
        scratch.raw.name = "The archive"  # type: ignore[attr-defined]
        loading = open_for_replay(scratch, None, True, UNLIMITED)
        with loading.reader:
            yield loading


def _answers_of(
    writer: Writer, calls: Script, required: Tolerances, *, is_apart: bool
) -> list[Recording]:
    """The answers of the planned programs, or of the builds where there is no program.

    If `is_apart`, each call starts from the saved state.
    """
    with _as_written(writer) as loading:
        reader = loading.reader
        if writer.is_flat:  # Its one program loses its name.
            calls = [of_model(example, None) for example in calls]
        calls = with_models(calls, reader)
        parts = [[example] for example in calls] if is_apart else independent_parts(calls, loading)
        has_programs = {example.model for example in calls} <= set(reader.program_names)
        return _recorded(
            loading, [], parts, "python" if has_programs else "auto", required=required
        )


class BuildProof:
    """The answers that compiled code must give. Compiling takes minutes, so they come first."""

    def __init__(
        self,
        examples: ExamplesArgument,
        programs: Mapping[str, ExportedProgram],
        encoded: Mapping[str, Checked],
        tolerances: TolerancesArgument,
    ) -> None:
        self._tolerances = Tolerances(tolerances)
        self._recordings = list[Recording]()
        if is_archive(examples):
            self._recordings = recordings_from(examples, programs)
            return
        self._calls = _writers_calls(examples, programs)
        self._is_apart = examples is True
        try:
            for checked in encoded.values():
                refuse_process_indices(checked)
            can_run = encoded.keys() == programs.keys()
        except UnsupportedError:
            can_run = False
        if can_run:
            writer = Writer(running_release(), is_explicit=False)
            writer.warn = lambda _: None  # This file is not kept.
            writer.add_models(encoded)
            self._recordings = self._answers_of(writer)
        elif any(example.outputs is None for example in self._calls):
            raise UnsupportedError(
                "A program cannot be stored, so it cannot give the answers for its compiled code.",
                "Give each call the eager model's, as pt2kit.Example(args, outputs=...).",
            )

    def _answers_of(self, writer: Writer) -> list[Recording]:
        return _answers_of(writer, self._calls, self._tolerances, is_apart=self._is_apart)

    def add_to(self, writer: Writer) -> None:
        """Add the answers to a writer. Raises `MismatchError` unless its builds give them."""
        writer.add_recordings(self._recordings or self._answers_of(writer))
        with _as_written(writer) as loading:
            report = check_archive(loading, None, "aoti", self._tolerances)
        if not report.ok:
            compared = report.outputs + report.state
            failures = [f"{describe_failure(one)}." for one in compared if not one.ok]
            found = " ".join([*failures[:1], *report.problems, *report.notes])
            raise MismatchError(
                f"The compiled code gives other answers, so nothing is written: {found}",
                Remedy("If that is only rounding, pass {tolerances}.", tolerances=None),
            )
