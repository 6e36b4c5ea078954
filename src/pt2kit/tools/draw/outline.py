"""Groups that are no modules, which let the page show a whole model on one screen."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from itertools import groupby
from typing import Final

from pt2kit.tools.display import counted, shortened
from pt2kit.tools.draw.boxes import Box

#: The shortest run of operators that is folded: on the way to layers, where the overview needs the
#: room, beside other modules, and in a program that has no modules.
_FEWEST_BY_LAYERS: Final = 2
_FEWEST_BY_MODULES: Final = 4
_FEWEST_ALONE: Final = 9
#: More inputs or outputs than these do not fit side by side.
_MOST_ENDS: Final = 4
_WIDTH: Final = 32


def outline(group: Box) -> list[str]:
    """Gather like layers, loose operators, and numbered inputs and outputs.

    Returns the titles of the outermost runs of layers, which a folded module shows too.
    """
    inner = {child: outline(child) for child in group.children if child.kind == "group"}
    boxes = _gather_layers(group.children)
    runs = [
        t for box in boxes for t in ([box.title] if box.kind == "layers" else inner.get(box, []))
    ]
    if inner or group.facts:
        fewest = _FEWEST_BY_LAYERS if runs else _FEWEST_BY_MODULES if inner else _FEWEST_ALONE
        boxes = _gather_operators(boxes, fewest)
    group.children = _gather_ends(_gather_ends(boxes, "input"), "output")
    group.lines = [shortened(", ".join(runs), _WIDTH)] if runs else []
    return runs


def _gather_layers(boxes: list[Box]) -> list[Box]:
    """Operators between two like layers go with them, so each run is still consecutive."""
    runs: list[list[int]] = []
    modules = (number for number, box in enumerate(boxes) if box.kind == "group")
    for likeness, run in groupby(modules, key=lambda number: _likeness(boxes[number])):
        if len(numbers := list(run)) > 1 and likeness:
            runs.append(numbers)
    gathered, done = [], 0
    for numbers in runs:
        first, members = boxes[numbers[0]], boxes[numbers[0] : numbers[-1] + 1]
        title = f"{_stem(first.title) or shortened(first.cls, _WIDTH)} × {len(numbers):,}"
        layers = Box("layers", title, cls=first.cls, children=members)
        gathered += [*boxes[done : numbers[0]], layers]
        done = numbers[-1] + 1
    return gathered + boxes[done:]


def _likeness(box: Box) -> tuple[str, str] | None:
    return (_stem(box.module), box.cls) if box.module else None


def _stem(path: str) -> str:
    """``encoder.layer`` for ``encoder.layer.3``."""
    return path.rstrip("0123456789").rstrip("._")


def _gather_operators(boxes: list[Box], fewest: int) -> list[Box]:
    gathered = []
    for is_loose, run in groupby(boxes, key=lambda box: bool(box.target)):
        members = list(run)
        if is_loose and len(members) >= fewest:
            title = counted(len(members), "operator")
            members = [Box("operators", title, [_gist(members)], children=members)]
        gathered += members
    return gathered


def _gist(nodes: list[Box]) -> str:
    """The nodes that do the work, by their module if they are one, or else the commonest."""
    names = [node.lines[0] if node.cls else node.title for node in nodes if node.kind == "compute"]
    counts = Counter(names or (node.title for node in nodes))
    text = ", ".join(name for name, _ in counts.most_common(_WIDTH))
    return textwrap.shorten(text, max(_WIDTH, len(text.partition(",")[0]) + 3), placeholder=" …")


def _gather_ends(boxes: list[Box], kind: str) -> list[Box]:
    """No order holds among inputs or among outputs, so a set need not be consecutive."""
    names = {box: re.sub(r"\d+", "…", box.name) for box in boxes if box.kind == kind}
    if len(names) <= _MOST_ENDS:
        return boxes
    alike = defaultdict(list)
    for box, name in names.items():
        alike[name].append(box)
    gathered = []
    for box in boxes:
        members = alike[names[box]] if box in names else []
        if len(members) < 3:
            gathered.append(box)
        elif box is members[0]:
            title = f"{shortened(names[box], _WIDTH)} × {len(members):,}"
            gathered.append(Box(kind, title, children=members))
    return gathered
