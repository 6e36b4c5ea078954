"""``pt2kit/examples.json``: calls of an archive's models with their answers."""

from __future__ import annotations

from typing import Final

from pt2kit.schema.program import Sparse
from pt2kit.schema.values import Value

EXAMPLES_VERSION: Final = 1


class RecordedCall(Sparse):
    """Its values are tagged in the file, and records in memory."""

    model: str
    seed: int
    #: The leaves of the input tree.
    inputs: list[Value]
    #: By name: the leaves of the result, then the inputs that the call changed.
    outputs: dict[str, Value]
    #: Whether it drew random numbers.
    is_random: bool = False


class Recording(Sparse):
    """Calls that run in order in one session, which starts from the saved state."""

    environment: dict[str, str]
    calls: list[RecordedCall]


class RecordedExamples(Sparse):
    version: int
    recordings: list[Recording]
