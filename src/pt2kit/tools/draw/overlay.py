"""What a comparison or a profile measured, for the page to colour its boxes by."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pt2kit.checks import Checked
from pt2kit.schema.program import Node
from pt2kit.tools.diff.counterparts import nodes_in_order
from pt2kit.tools.display import printable
from pt2kit.tools.draw.boxes import Box


class Reading(NamedTuple):
    #: Relative errors: all that has come so far, and what the node adds.
    error: float | None = None
    added: float | None = None
    #: The weights that it takes, and that differ.
    weights: tuple[str, ...] = ()
    #: The fields of the `Comparison` that mean this node, such as ``first``.
    roles: tuple[str, ...] = ()
    #: Of the time of a call.
    share: float | None = None
    #: Labels and texts, for the panel.
    details: tuple[tuple[str, str], ...] = ()


class Overlay(NamedTuple):
    checked: Checked
    #: By the position of the node in `nodes_in_order`.
    nodes: Mapping[int, list[Reading]]
    #: By label.
    outputs: Mapping[str, Reading] = {}
    #: Of the whole program.
    details: tuple[tuple[str, str], ...] = ()

    def by_node(self, drawn: Iterable[Node]) -> dict[int, list[Reading]]:
        """Key the readings by the id of a node's `outputs`, which an edited copy of it shares.

        The nodes that decode a stored weight are not drawn, and count with the layer after them.
        """
        found = {id(node.outputs): list[Reading]() for node in drawn}
        waiting = list[Reading]()
        for position, node in enumerate(nodes_in_order(self.checked.graph)):
            own = self.nodes.get(position, [])
            if id(node.outputs) in found:
                found[id(node.outputs)], waiting = waiting + own, []
            else:
                waiting += [reading._replace(error=None, details=()) for reading in own]
        return found


def show_readings(box: Box, readings: list[Reading]) -> None:
    if errors := [one.error for one in readings if one.error is not None]:
        box.error = json.dumps(max(errors))
    if added := [one.added for one in readings if one.added is not None]:
        box.added = json.dumps(max(added))
    if shares := [one.share for one in readings if one.share is not None]:
        box.share = sum(shares)
    box.changed = list(dict.fromkeys(printable(name) for one in readings for name in one.weights))
    box.roles = [role for one in readings for role in one.roles]
    details = (detail for one in readings for detail in one.details)
    box.details += dict.fromkeys((label, printable(text)) for label, text in details)


def add_up_shares(box: Box) -> float | None:
    """Give each group the time of all that it holds, and write it in the boxes."""
    if shares := [share for share in map(add_up_shares, box.children) if share is not None]:
        box.share = sum(shares)
    if box.share is not None:
        box.lines.append(f"{box.share:.1%} of the time")
    return box.share
