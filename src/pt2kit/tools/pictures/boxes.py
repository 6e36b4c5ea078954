"""What a picture shows. The page gets these records as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

import msgspec

from pt2kit.tools.text import columns_of

#: The sizes of style.css's fonts, in pixels.
TITLE_CHAR: Final = 7.9
SMALL_CHAR: Final = 6.7
LINE: Final = 15
#: In place of a child's number: beyond the group's border.
OUTSIDE: Final = -1


class Value(msgspec.Struct):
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
    args: list[tuple[str, list[str | int]]] = []
    results: list[int] = []
    trace: int | None = None

    children: list[Box] = []
    wires: list[Wire] = []
    #: The column of a group that its parent lines up with.
    axis: int = 0
    row: int = 0
    column: int = 0
    #: When it is a leaf or is folded: the box, and the box with its captions.
    width: int = 0
    height: int = 0
    outer_width: int = 0

    def measure(self) -> None:
        widths = (columns_of(line) * SMALL_CHAR for line in self.lines)
        title = (columns_of(self.title) + 2 * bool(self.children)) * TITLE_CHAR
        self.width = 2 * round((max(title, 56, *widths) + 24) / 2)
        self.height = 28 + LINE * len(self.lines)
        captions = (2 * round(columns_of(text) * SMALL_CHAR / 2) for text in self.captions)
        self.outer_width = max([self.width, *captions])


class Scene(msgspec.Struct):
    title: str
    root: Box
    values: list[Value]
    traces: list[str]


def boxes_in(box: Box) -> Iterator[Box]:
    yield box
    for child in box.children:
        yield from boxes_in(child)
