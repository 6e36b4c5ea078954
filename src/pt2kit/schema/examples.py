"""``pt2kit/examples.json``: calls of an archive's models with their answers.

What they did to the state is in ``pt2kit/examples/state.json``, which an older pt2kit passes over.
"""

from __future__ import annotations

import re
from typing import Final, TypeAlias

from pt2kit.schema.program import Sparse
from pt2kit.schema.values import Value

EXAMPLES_VERSION: Final = 1
#: Its key in the environment, where an older pt2kit passes over it.
_TOLERANCE: Final = "allowed relative error"


class StateChange(Sparse):
    """One tensor of a model's state, after a call that changed it."""

    shape: list[int]
    #: The whole tensor or, with `positions`, the elements that changed.
    values: Value
    #: In the flattened tensor.
    positions: Value = None
    #: With `positions`: two means for each block of the flattened tensor.
    means: Value = None
    #: Whether more elements changed than `positions` has.
    is_sample: bool = False


#: By the names of the weights. None if the call's state was not recorded.
StateChanges: TypeAlias = dict[str, StateChange] | None


class RecordedCall(Sparse):
    """One call of a model. Its values are tagged in the file, and records in memory."""

    model: str
    seed: int
    #: The leaves of the input tree.
    inputs: list[Value]
    #: By name: the leaves of the result, then the inputs that the call changed.
    outputs: dict[str, Value]
    #: Whether it drew random numbers.
    is_random: bool = False
    #: In the file it stands apart, in `RecordedState`.
    state: StateChanges = None


class Recording(Sparse):
    """Calls that run in order in one session, which starts from the saved state."""

    environment: dict[str, str]
    calls: list[RecordedCall]


def with_tolerance(recording: Recording, tolerance: float | None) -> Recording:
    """Say how large the relative error of a whole output may be, as a smaller precision needs."""
    environment = {key: text for key, text in recording.environment.items() if key != _TOLERANCE}
    if tolerance is not None:
        environment[_TOLERANCE] = f"{tolerance:.3g}"
    return Recording(environment, recording.calls)


def tolerance_of(recording: Recording) -> float:
    """Return that tolerance. It is 0 where there is none, or none that is a number."""
    text = recording.environment.get(_TOLERANCE, "")
    return float(text) if re.fullmatch(r"\d{1,9}(\.\d+)?(e-\d+)?", text) else 0


class RecordedExamples(Sparse):
    version: int
    recordings: list[Recording]


class RecordedState(Sparse):
    #: For each call of each recording.
    recordings: list[list[StateChanges]]
