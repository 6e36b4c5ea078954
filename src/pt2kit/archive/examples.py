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
from pt2kit.schema.examples import EXAMPLES_VERSION, RecordedCall, RecordedExamples, Recording
from pt2kit.schema.model import Model
from pt2kit.schema.tagged import from_tagged, to_tagged
from pt2kit.schema.values import Fake, Storage, Tensor, Value, Wrapper, walk

_RECORD_AGAIN = "Record them again, or leave them out by stripping the archive."
_SEEDS = range(1 << 63)


class _Versioned(msgspec.Struct):
    version: int


def read_recordings(reader: Reader, trust: Trust | None = None) -> list[Recording]:
    """Their tensors stay in the archive."""
    directory, where = reader.directory, reader.directory.where(paths.EXAMPLES)
    if paths.EXAMPLES not in directory.members:
        return []
    text = directory.text(paths.EXAMPLES)
    if (version := json_io.decode(text, _Versioned, where).version) != EXAMPLES_VERSION:
        raise UnsupportedError(
            f"{where}: has version {version}, and this pt2kit reads {EXAMPLES_VERSION}.",
            "Upgrade pt2kit.",
        )
    storages, models = Storages(directory, "", {}, {}), set(reader.select(None))
    context = Context(Model("", None, where=where), reader.limits, False)  # type: ignore[arg-type]

    def read(tagged: Value) -> Value:
        value = from_tagged(tagged, reader.limits, where, storages.at)
        if any(isinstance(part, Fake) for part in walk(value)):
            raise CorruptArchiveError(f"{where}: a value has no data.", _RECORD_AGAIN)
        check_value(context, value, "an example")
        return value

    with within_stack(where):
        recordings = _converted(json_io.decode(text, RecordedExamples, where).recordings, read)
    for call in (call for recording in recordings for call in recording.calls):
        if problem := _problem(call, models):
            raise CorruptArchiveError(f"{where}: {problem}.", _RECORD_AGAIN)
    (trust or reader.trust).require_all(context.usage.trust)
    return recordings


def _problem(call: RecordedCall, models: Collection[str]) -> str | None:
    if call.model not in models:
        return f"an example calls {quote(call.model)}, which is not there"
    if call.seed not in _SEEDS:
        return f"{quote(call.seed)} is no seed"
    for name, value in call.outputs.items():
        if isinstance(value, Wrapper) or (isinstance(value, Tensor) and value.storage is None):
            return f"{quote(name)} is not a plain tensor with data"
    return None


def example_members(recordings: list[Recording]) -> list[Entry]:
    if not recordings:
        return []
    payloads, stem = Payloads(), f"{paths.EXAMPLE_TENSORS}tensor_"
    tagged = _converted(recordings, lambda v: to_tagged(v, lambda s: payloads.raw(s, stem)))
    try:
        text = msgspec.json.encode(RecordedExamples(EXAMPLES_VERSION, tagged))
    except UnicodeEncodeError as error:
        problem = f"An example has the text {quote(error.object)}, which is not valid Unicode."
        raise UnsupportedError(problem, "Remove the lone surrogate from it.") from error
    return [Entry(paths.EXAMPLES, Buffer(text)), *payloads.members()]


def _converted(recordings: list[Recording], convert: Callable[[Value], Value]) -> list[Recording]:
    def converted(call: RecordedCall) -> RecordedCall:
        outputs = {name: convert(value) for name, value in call.outputs.items()}
        return replace(call, inputs=list(map(convert, call.inputs)), outputs=outputs)

    return [replace(one, calls=list(map(converted, one.calls))) for one in recordings]


def counts_by_model(recordings: Iterable[Recording]) -> dict[str, int]:
    return dict(Counter(call.model for recording in recordings for call in recording.calls))


def calls_key(recording: Recording) -> str:
    """Equal for recordings of the same calls, whatever their answers."""

    def digest(storage: Storage) -> str:
        return hashlib.sha256(read_all(storage.data)).hexdigest()

    return repr([(c.model, c.seed, to_tagged(c.inputs, digest)) for c in recording.calls])


def renamed(recordings: list[Recording], names: Mapping[str, str]) -> list[Recording]:
    return [
        replace(one, calls=[replace(call, model=names[call.model]) for call in one.calls])
        for one in recordings
    ]


def only_of(recordings: list[Recording], models: Collection[str]) -> list[Recording]:
    """A call that follows one of another model depends on the state which that left."""
    kept = [
        replace(one, calls=list(takewhile(lambda call: call.model in models, one.calls)))
        for one in recordings
    ]
    before, after = counts_by_model(recordings), counts_by_model(kept)
    if lost := [name for name in models if after.get(name, 0) < before.get(name, 0)]:
        warn(
            f"Some examples of {quote(lost)} are left out, since they follow calls of a model "
            "that is.",
            "Record new ones.",
        )
    return [one for one in kept if one.calls]
