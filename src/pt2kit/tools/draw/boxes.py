"""The boxes of a picture, nested by module. The page gets these records as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Final, NamedTuple

import msgspec

from pt2kit.syntax.module_stack import StackEntry
from pt2kit.tools.display import columns_of, counted, printable, shortened
from pt2kit.tools.listing.code import class_name

#: The sizes of style.css's fonts, in pixels.
TITLE_CHAR: Final = 7.9
SMALL_CHAR: Final = 6.7
LINE: Final = 15
#: The distance between edges that run down side by side.
PITCH: Final = 8
#: In place of a child's number: beyond the group's border.
OUTSIDE: Final = -1
_MOST_CAPTIONS: Final = 3
_GROUP_WIDTH: Final = 44


class SceneValue(msgspec.Struct):
    name: str
    type: str
    is_weight: bool = False


class Wire(msgspec.Struct):
    """One value's way between the children of a group."""

    value: int
    source: int
    targets: list[int]
    #: The column in which it passes other rows, if it has to.
    lane: int | None = None


class Box(msgspec.Struct, eq=False, omit_defaults=True):
    """An input, an output, a node, or a group of boxes."""

    kind: str  #: It chooses the colour.
    title: str
    lines: list[str] = []
    #: The types on the edges that leave it.
    captions: list[str] = []
    #: The values that reach it and leave it along edges.
    inputs: list[int] = []
    outputs: list[int] = []

    #: For the page's details and search.
    name: str = ""
    target: str = ""
    module: str = ""
    #: The class of the module, if the box is the whole of one, or else the sort of group.
    cls: str = ""
    args: list[tuple[str, list[str | int]]] = []
    results: list[int] = []
    trace: int | None = None
    #: How many nodes it is or holds.
    nodes: int = 0
    #: Of a program: names with their values, and dynamic sizes with their bounds.
    facts: list[tuple[str, str]] = []
    ranges: list[tuple[str, str]] = []
    #: Labels and texts, for the panel.
    details: list[tuple[str, str]] = []
    #: As in `Reading`. The errors are text, since JSON has no infinity.
    error: str | None = None
    added: str | None = None
    changed: list[str] = []
    roles: list[str] = []
    share: float | None = None

    children: list[Box] = []
    wires: list[Wire] = []
    #: The column of a group that its parent lines up with.
    axis: int = 0
    row: int = 0
    column: int = 0
    #: When it is a leaf or is folded: the box, and how far right of its axis the captions lie.
    width: int = 0
    height: int = 0
    captions_start: int = 0
    captions_end: int = 0
    #: When it is unfolded: the room for its title, left of the edges that come in.
    heading_width: int = 0

    def measure(self) -> None:
        widths = (columns_of(line) * SMALL_CHAR for line in self.lines)
        title = (columns_of(self.title) + 2 * bool(self.children)) * TITLE_CHAR
        ports = PITCH * max(len(self.inputs), len(self.outputs))
        self.width = 2 * round((max(title, ports, 56, *widths) + 24) / 2)
        self.height = 28 + LINE * len(self.lines)
        self.captions_start = max(self.ports(self.outputs).values(), default=0) + PITCH
        longest = max(map(columns_of, self.captions), default=0)
        self.captions_end = self.captions_start + round(longest * SMALL_CHAR)
        self.heading_width = round(title) + 2 * PITCH if self.children else 0

    def ports(self, values: list[int]) -> dict[int, int]:
        """Where the edges of these values meet it, from its axis."""
        spacing = 2 if 2 * PITCH * len(values) <= self.width else 1
        first = -((len(values) - 1) * spacing // 2)
        return {value: (first + n * spacing) * PITCH for n, value in enumerate(values)}


class Scene(msgspec.Struct):
    title: str
    root: Box
    values: list[SceneValue]
    traces: list[str]


def boxes_in(root: Box) -> Iterator[Box]:
    waiting = [root]
    while waiting:
        yield (box := waiting.pop())
        waiting += box.children


class Placed(NamedTuple):
    box: Box
    #: None for a node that a pass added without saying where.
    stack: list[StackEntry] | None


def nest(placed: list[Placed], parent: str) -> list[Box]:
    """A group is a run of consecutive steps, so the edges between groups form no cycle."""
    stacks, following = [], list[StackEntry]()
    for _, stack in reversed(placed):
        following = following if stack is None else stack
        stacks.append(following)
    items: list[tuple[Box, list[StackEntry]]] = []
    for (box, stack), after in zip(placed, reversed(stacks), strict=True):
        if stack is None:
            stack = _shared([items[-1][1] if items else [], after])
        items.append((box, stack))
    return _nested(items, parent)


def _nested(items: list[tuple[Box, list[StackEntry]]], parent: str) -> list[Box]:
    boxes = []
    for first, run in groupby(items, key=lambda item: item[1][:1]):
        members = list(run)
        if not first:
            boxes += [box for box, _ in members]
            continue
        # Modules that only wrap another get no frame of their own.
        shared = _shared([stack for _, stack in members])
        path, kind = shared[-1][1], printable(class_name(shared[-1]))
        label = printable(path.removeprefix(f"{parent}."))
        label = label if len(label) <= _GROUP_WIDTH else f"…{label[1 - _GROUP_WIDTH :]}"
        children = _nested([(box, stack[len(shared) :]) for box, stack in members], path)
        if len(children) == 1:
            children[0].lines.insert(0, f"module {label}" if label.isdigit() else label)
            children[0].cls = kind
            boxes += children
        else:
            boxes.append(Box("group", label, cls=kind, module=printable(path), children=children))
    return boxes


def _shared(stacks: list[list[StackEntry]]) -> list[StackEntry]:
    levels = zip(*stacks, strict=False)
    return [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]


def connect(scene: Scene) -> None:
    """Give each group its inputs and outputs."""
    uses = Counter(value for box in boxes_in(scene.root) for value in box.inputs)
    _connect(scene.root, uses, scene)


def _connect(box: Box, uses: Counter[int], scene: Scene) -> Counter[int]:
    """Returns how often each value is used inside `box`."""
    inside, box.nodes = Counter(box.inputs), int(bool(box.target))
    if box.children:
        for child in box.children:
            inside.update(_connect(child, uses, scene))
        made = dict.fromkeys(value for child in box.children for value in child.outputs)
        taken = dict.fromkeys(value for child in box.children for value in child.inputs)
        box.inputs = [value for value in taken if value not in made]
        box.outputs = [value for value in made if inside[value] < uses[value]]
        box.nodes = sum(child.nodes for child in box.children)
        if box.nodes and box.kind != "operators":
            parts = shortened(box.cls, _GROUP_WIDTH), counted(box.nodes, "node")
            box.lines.insert(0, " · ".join(filter(None, parts)))
    return inside


def caption(box: Box, scene: Scene) -> None:
    """Once its outputs have their order, so that the types follow the edges from the left."""
    types = Counter(filter(None, (scene.values[value].type for value in box.outputs)))
    box.captions = [
        f"{n} × " * (n > 1) + shortened(text, _GROUP_WIDTH) for text, n in types.items()
    ]
    if len(box.captions) > _MOST_CAPTIONS:
        box.captions[_MOST_CAPTIONS - 1 :] = [f"and {len(types) - _MOST_CAPTIONS + 1} more types"]
    box.measure()
