"""``pt2kit/examples.json``: calls of an archive's models with their answers.

What they did to the state is in ``pt2kit/examples/state.json``, which an older pt2kit passes over.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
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


def with_tolerances(recording: Recording, tolerances: Sequence[float]) -> Recording:
    """Say how large the relative error of a whole output may be: in each call, or in all."""
    environment = {key: text for key, text in recording.environment.items() if key != _TOLERANCE}
    if tolerances:
        environment[_TOLERANCE] = " ".join(f"{tolerance:.3g}" for tolerance in tolerances)
    return Recording(environment, recording.calls)


def tolerances_of(recording: Recording) -> list[float]:
    """Return that of each call. It is 0 where there is none, or none that is a number."""
    texts = recording.environment.get(_TOLERANCE, "").split()
    found = [float(t) if re.fullmatch(r"\d{1,9}(\.\d+)?(e-\d+)?", t) else 0 for t in texts]
    count = len(recording.calls)
    return found if len(found) == count else [max(found, default=0)] * count


class RecordedExamples(Sparse):
    version: int
    recordings: list[Recording]


class RecordedState(Sparse):
    #: For each call of each recording.
    recordings: list[list[StateChanges]]
