"""What a comparison measured, for the page to colour its boxes by."""

from __future__ import annotations

from typing import NamedTuple

from pt2kit.checks import Checked


class NodeError(NamedTuple):
    """Relative errors: all that has come so far, and what the node adds."""

    error: float
    added: float
    is_first: bool


class ErrorMap(NamedTuple):
    name: str
    checked: Checked
    #: By the id of a node's `outputs`, which an edited copy of it shares, and one of their names.
    nodes: dict[tuple[int, str], NodeError]
    #: By label.
    outputs: dict[str, float]
