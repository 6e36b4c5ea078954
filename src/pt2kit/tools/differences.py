"""The record that `diff` returns, and the comparison of two tables of text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec

from pt2kit.tools.deviation import Deviation

Kind = Literal["program", "signature", "range", "guard", "graph", "weight", "extra", "build"]


class Difference(msgspec.Struct, frozen=True):
    """One thing that is not the same in two archives."""

    kind: Kind
    place: str
    """The input, size, node, weight or file."""
    before: str | None
    """None if only the second archive has it."""
    after: str | None
    """None if only the first has it."""
    model: str | None = None
    """The program or build. None for an extra file."""
    deviation: Deviation | None = None
    """For a weight whose values changed."""


def compare_tables(
    kind: Kind, before: Mapping[str, str], after: Mapping[str, str]
) -> Iterator[Difference]:
    for place in {**before, **after}:
        if before.get(place) != after.get(place):
            yield Difference(kind, place, before.get(place), after.get(place))
