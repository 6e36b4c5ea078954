"""Giving an archive's contents a precision: what is refused, and what the result costs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.container.read_plan import read_ahead
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote
from pt2kit.limits import Progress
from pt2kit.schema.examples import Recording, with_tolerances
from pt2kit.schema.values import Tensor, tensors_in
from pt2kit.tools.dense import elements_in
from pt2kit.tools.precision.codes import Encoder
from pt2kit.tools.precision.record import MAX_ERRORS, Precision, read_record
from pt2kit.tools.precision.rewriting import Rewrite
from pt2kit.tools.rewrite.contents import Contents
from pt2kit.tools.weights.blanks import lacks_values


class PrecisionReport(msgspec.Struct, frozen=True):
    """Says what a conversion to a precision did."""

    bytes_before: int
    """The size of the original archive."""
    bytes_after: int
    """The size of the result."""
    weights: dict[str, str]
    """How each changed weight is stored: ``bfloat16``, ``int8`` or ``int4``."""
    error: float | None
    """The largest of any output: the norm of its difference over its own. None if nothing ran."""
    output: str
    """The output that has it."""


class Measured(NamedTuple):
    error: float
    output: str
    #: The same over the outputs and the state of each call, by its model and its number.
    of_calls: dict[tuple[str, int], float]


#: From the original, the result and the error that is allowed. None if there is no call to make.
Measure = Callable[[Reader, Contents, float], Measured | None]


class Shrinking:
    """The options of one conversion, and its outcome. `measure` raises if that is far off."""

    def __init__(
        self, precision: Precision, keep: Collection[str], max_error: float | None, measure: Measure
    ) -> None:
        if precision not in MAX_ERRORS:
            raise ValueError(
                f"precision must be one of {', '.join(MAX_ERRORS)}, not {quote(precision)}"
            )
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        if not all(isinstance(pattern, str) for pattern in self._keep):
            raise TypeError(f"keep must be names of layers, not {quote(keep)}")
        if max_error is not None and not (type(max_error) in (int, float) and max_error >= 0):
            raise ValueError(f"max_error must be 0 or more, not {quote(max_error)}")
        self._precision = precision
        self._max_error = MAX_ERRORS[precision] if max_error is None else max_error
        self._measure = measure
        self._progress: Progress | None = None
        self._done = 0
        self._total = 0

    def apply(
        self, reader: Reader, contents: Contents, stack: ExitStack, progress: Progress | None
    ) -> None:
        """Change `contents`, whose new weights lie in files that `stack` keeps."""
        _refuse_builds(contents, reader.label)
        for checked in contents.programs.values():
            _refuse_unfit(checked)
        rewrite = Rewrite(contents.programs, self._precision, self._keep)
        choices = rewrite.choices.values()
        if not choices:
            raise Pt2Error(
                f"{reader.label}: has no layer that {self._precision} would make smaller."
            )
        self._progress = progress
        self._total = sum(choice.tensor.nbytes for choice in choices)
        with read_ahead(elements_in(choice.tensor for choice in choices)):
            contents.programs = rewrite.programs(Encoder(stack, self._advance))
        measured = self._measured(reader, contents)
        contents.recordings = list(self._with_tolerances(contents.recordings, measured))
        self.report = PrecisionReport(
            bytes_before=reader.container.size,
            bytes_after=0,
            weights={choice.name: choice.stored.coding for choice in choices},
            error=None if measured is None else measured.error,
            output="" if measured is None else measured.output,
        )

    def on_written(self, done: int, total: int) -> None:
        """Take the progress of the writing, which is the last quarter of the work."""
        self.report = msgspec.structs.replace(self.report, bytes_after=total)
        if self._progress is not None:
            self._progress(self._total * (3 * total + done) // (4 * total), self._total)

    def _with_tolerances(
        self, recordings: list[Recording], measured: Measured | None
    ) -> Iterator[Recording]:
        # Another runtime rounds other inputs up, which changes the error but not its size.
        room = 2 if self._precision == "int8-dynamic" else 1.25
        usual = MAX_ERRORS[self._precision]
        errors = {} if measured is None else measured.of_calls
        least = max([usual / 10, *filter(math.isfinite, errors.values())])
        numbers = defaultdict[str, Iterator[int]](itertools.count)
        for recording in recordings:
            keys = [(call.model, next(numbers[call.model])) for call in recording.calls]
            own = [room * errors.get(key, math.inf) for key in keys]
            allowed = [max(one, least) if math.isfinite(one) else usual for one in own]
            yield with_tolerances(recording, allowed)

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress is not None:
            self._progress(self._done * 3 // 4, self._total)

    def _measured(self, reader: Reader, contents: Contents) -> Measured | None:
        measured = self._measure(reader, contents, self._max_error)
        if measured is None and math.isfinite(self._max_error):
            raise Pt2Error(
                f"{reader.label}: has no examples and no sample inputs, so the error is not known.",
                Remedy(
                    "Add examples with pt2kit record, or pass {max_error} to do without.",
                    max_error=math.inf,
                ),
            )
        return measured


def shrinking_for(
    precision: Precision | None, keep: Collection[str], max_error: float | None, measure: Measure
) -> Shrinking | None:
    if precision is None and (keep or max_error is not None):
        raise ValueError("keep and max_error need a precision")
    return None if precision is None else Shrinking(precision, keep, max_error, measure)


def _refuse_builds(contents: Contents, label: str) -> None:
    if alone := [name for name in contents.builds if name not in contents.programs]:
        raise UnsupportedError(
            f"{label}: has only compiled code for {quote(alone)}, whose precision cannot change.",
            "Convert an archive of the exported program, and compile that.",
        )
    if contents.builds:
        raise UnsupportedError(
            f"{label}: the build {quote(next(iter(contents.builds)))} would keep the old weights.",
            Remedy("Pass {drop_builds}, and compile it again.", drop_builds=True),
        )


def _refuse_unfit(checked: Checked) -> None:
    where = checked.model.where
    weights = checked.model.weights()
    if checked.ranks is not None:
        raise UnsupportedError(
            f"{where}: is one rank of several, whose shards keep their precision."
        )
    if (sign := _sign_of_quantising(checked)) is not None:
        raise UnsupportedError(
            f"{where}: is already quantised, since {sign}.", "Convert the original in floats."
        )
    if blank := next((name for name, value in weights.items() if lacks_values(value)), None):
        problem = f"{where}: the weight {quote(blank)} has no data."
        raise UnsupportedError(problem, "Fill it from a checkpoint first.")


def _sign_of_quantising(checked: Checked) -> str | None:
    if (record := read_record(checked.model)) is not None and record.weights:
        return f"it was converted to {record.precision}"
    if target := next((one for one in checked.usage.targets if "quantize" in one), None):
        return f"it calls {quote(target)}"
    for name, value in checked.model.weights().items():
        for part in tensors_in(value):
            is_code = part.dtype.itemsize == 1 and part.dtype.name != "bool" and len(part.sizes) > 1
            is_weight = not isinstance(value, Tensor) or value.is_parameter or "weight" in name
            if part.quantizer or (is_code and is_weight):
                return f"{quote(name)} is {part.dtype.name}"
    return None
