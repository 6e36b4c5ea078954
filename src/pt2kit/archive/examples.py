"""Recorded examples to and from the members under ``pt2kit/``. No loader reads them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.draft import Payloads
from pt2kit.archive.reader import Reader
from pt2kit.archive.storages import Storages
from pt2kit.checks.allowed_values import check_value
from pt2kit.checks.context import Context
from pt2kit.container import Buffer, Entry, read_all
from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote, warn
from pt2kit.limits import Trust, within_stack
from pt2kit.schema import json_io
from pt2kit.schema.examples import (
    EXAMPLES_VERSION,
    RecordedCall,
    RecordedExamples,
    RecordedState,
    Recording,
    StateChange,
    StateChanges,
)
from pt2kit.schema.model import Model
from pt2kit.schema.tagged import from_tagged, to_tagged
from pt2kit.schema.values import Fake, Storage, Tensor, Value, Wrapper, walk

_RECORD_AGAIN = "Record them again, or leave them out by stripping the archive."
_SEEDS = range(1 << 63)
#: In a recording's environment, it says that no call changed any state.
_STATELESS = "changes no state"


class _Versioned(msgspec.Struct):
    version: int


def read_recordings(reader: Reader, trust: Trust | None = None) -> list[Recording]:
    """Read and check the recorded examples. Their tensors stay in the archive."""
    directory = reader.directory
    where = reader.directory.where(paths.EXAMPLES)
    if paths.EXAMPLES not in directory.members:
        return []
    text = directory.text(paths.EXAMPLES)
    if (version := json_io.decode(text, _Versioned, where).version) != EXAMPLES_VERSION:
        raise UnsupportedError(
            f"{where}: has version {version}, and this pt2kit reads {EXAMPLES_VERSION}.",
            "Upgrade pt2kit.",
        )
    storages = Storages(directory, "", {}, {})
    models = set(reader.select(None))
    context = Context(Model("", None, where=where), reader.limits, False)  # type: ignore[arg-type]

    def read(tagged: Value) -> Value:
        value = from_tagged(tagged, reader.limits, where, storages.at)
        if any(isinstance(part, Fake) for part in walk(value)):
            raise CorruptArchiveError(f"{where}: a value has no data.", _RECORD_AGAIN)
        check_value(context, value, "an example")
        return value

    with within_stack(where):
        recordings = json_io.decode(text, RecordedExamples, where).recordings
        _add_state(recordings, reader)
        recordings = _converted(recordings, read)
    for call in (call for recording in recordings for call in recording.calls):
        if problem := _problem(call, models):
            raise CorruptArchiveError(f"{where}: {problem}.", _RECORD_AGAIN)
    (trust or reader.trust).require_all(context.usage.trust)
    return recordings


def _add_state(recordings: list[Recording], reader: Reader) -> None:
    for recording in recordings:
        if recording.environment.pop(_STATELESS, None):
            recording.calls = [replace(call, state={}) for call in recording.calls]
    if paths.EXAMPLE_STATE not in reader.directory.members:
        return
    where = reader.directory.where(paths.EXAMPLE_STATE)
    states = json_io.decode(reader.directory.text(paths.EXAMPLE_STATE), RecordedState, where)
    if list(map(len, states.recordings)) != [len(one.calls) for one in recordings]:
        raise CorruptArchiveError(f"{where}: is of other calls than the recorded.", _RECORD_AGAIN)
    for recording, changes in zip(recordings, states.recordings, strict=True):
        for call, state in zip(recording.calls, changes, strict=True):
            call.state = state


def _problem(call: RecordedCall, models: Collection[str]) -> str | None:
    if call.model not in models:
        return f"an example calls {quote(call.model)}, which is not there"
    if call.seed not in _SEEDS:
        return f"{quote(call.seed)} is no seed"
    for name, value in call.outputs.items():
        if isinstance(value, Wrapper) or (isinstance(value, Tensor) and value.storage is None):
            return f"{quote(name)} is not a plain tensor with data"
    for name, change in (call.state or {}).items():
        more = () if change.positions is None else (change.positions, change.means)
        if not all(
            isinstance(v, Tensor) and v.is_plain and v.storage for v in (change.values, *more)
        ):
            return f"the state of {quote(name)} is not made of plain tensors with data"
    return None


def example_members(recordings: list[Recording]) -> list[Entry]:
    if not recordings:
        return []
    payloads = Payloads()
    stem = f"{paths.EXAMPLE_TENSORS}tensor_"
    tagged = _converted(recordings, lambda v: to_tagged(v, lambda s: payloads.raw(s, stem)))
    states = [[call.state for call in one.calls] for one in tagged]
    documents: dict[str, object] = {
        paths.EXAMPLES: RecordedExamples(EXAMPLES_VERSION, list(map(_without_state, tagged)))
    }
    if any(map(any, states)):
        documents[paths.EXAMPLE_STATE] = RecordedState(states)
    try:
        texts = {name: msgspec.json.encode(document) for name, document in documents.items()}
    except UnicodeEncodeError as error:
        problem = f"An example has the text {quote(error.object)}, which is not valid Unicode."
        raise UnsupportedError(problem, "Remove the lone surrogate from it.") from error
    return [*(Entry(name, Buffer(text)) for name, text in texts.items()), *payloads.members()]


def _without_state(recording: Recording) -> Recording:
    is_stateless = all(call.state == {} for call in recording.calls)
    return Recording(
        recording.environment | ({_STATELESS: "true"} if is_stateless else {}),
        [replace(call, state=None) for call in recording.calls],
    )


def converted_state(state: StateChanges, convert: Callable[[Value], Value]) -> StateChanges:
    def converted(change: StateChange) -> StateChange:
        parts = {name: getattr(change, name) for name in ("values", "positions", "means")}
        return replace(change, **{name: convert(v) for name, v in parts.items() if v is not None})

    return None if state is None else {name: converted(change) for name, change in state.items()}


def values_in(call: RecordedCall) -> list[Value]:
    changes = (call.state or {}).values()
    return [call.inputs, call.outputs, *([c.values, c.positions, c.means] for c in changes)]


def _converted(recordings: list[Recording], convert: Callable[[Value], Value]) -> list[Recording]:
    def converted(call: RecordedCall) -> RecordedCall:
        return replace(
            call,
            inputs=list(map(convert, call.inputs)),
            outputs={name: convert(value) for name, value in call.outputs.items()},
            state=converted_state(call.state, convert),
        )

    return [replace(one, calls=list(map(converted, one.calls))) for one in recordings]


def counts_by_model(recordings: Iterable[Recording]) -> dict[str, int]:
    return dict(Counter(call.model for recording in recordings for call in recording.calls))


def calls_key(recording: Recording) -> str:
    """Return a key that is equal for recordings of the same calls, whatever their answers."""

    def digest(storage: Storage) -> str:
        return hashlib.sha256(read_all(storage.data)).hexdigest()

    return repr([(c.model, c.seed, to_tagged(c.inputs, digest)) for c in recording.calls])


def renamed(recordings: list[Recording], names: Mapping[str, str]) -> list[Recording]:
    return [
        replace(one, calls=[replace(call, model=names[call.model]) for call in one.calls])
        for one in recordings
    ]


def only_of(recordings: list[Recording], models: Collection[str]) -> list[Recording]:
    """Keep each recording up to its first call of another model, whose state the rest needs."""
    models = dict.fromkeys(models)
    kept = [
        replace(one, calls=list(takewhile(lambda call: call.model in models, one.calls)))
        for one in recordings
    ]
    before = counts_by_model(recordings)
    after = counts_by_model(kept)
    if lost := [name for name in models if after.get(name, 0) < before.get(name, 0)]:
        warn(
            f"Some examples of {quote(lost)} are left out, since they follow calls of a model "
            "that is.",
            "Record new ones.",
        )
    return [one for one in kept if one.calls]
