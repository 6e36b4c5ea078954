"""Rows and columns to pixels. geometry.js does the same for the page, which folds as it goes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from pt2kit.tools.draw.boxes import LINE, OUTSIDE, Box, Wire

HEADER: Final = 26
_ROW_GAP: Final = 26
_PADDING: Final = 10
_LANE: Final = 6


class Frame:
    """A box with a place. `x` is that of its axis, and `y` that of its top."""

    def __init__(self, box: Box, depth: int) -> None:
        """Groups are unfolded `depth` levels down."""
        self.box, self.x, self.y = box, 0.0, 0.0
        self.is_open = bool(box.children) and depth >= 0
        self.children = []
        self.left = self.right = box.outer_width / 2
        self.height = box.height + LINE * len(box.captions)
        if self.is_open:
            self.children = [
                Frame(child, -1 if child.kind == "checks" else depth - 1) for child in box.children
            ]
            self._measure()

    def _measure(self) -> None:
        box = self.box
        lanes = (wire.lane or 0 for wire in box.wires)
        count = max(box.axis, *lanes, *(child.column for child in box.children)) + 1
        lefts, rights = [float(_LANE)] * count, [float(_LANE)] * count
        heights = [0] * (max(child.row for child in box.children) + 1)
        for child in self.children:
            row, column = child.box.row, child.box.column
            lefts[column] = max(lefts[column], child.left + _PADDING)
            rights[column] = max(rights[column], child.right + _PADDING)
            heights[row] = max(heights[row], child.height)
        middles, width = [], 0.0
        for left, right in zip(lefts, rights, strict=True):
            middles.append(width + left)
            width += left + right
        self._columns = [middle - middles[box.axis] for middle in middles]
        self.left = middles[box.axis] + _LANE
        self.right = max(width + 2 * _LANE, box.width) - self.left
        #: The bottom of the row above each row. The last row is the group's lower border.
        self._above = [HEADER - _LANE]
        for height in heights:
            self._above.append(self._above[-1] + _ROW_GAP + height)
        self.height = self._above[-1] + _ROW_GAP

    def place(self, x: float, y: float) -> Iterator[Frame]:
        """Yields this frame and those inside it, parents first."""
        self.x, self.y = x, y
        yield self
        for child in self.children:
            top = self._above[child.box.row + 1] - child.height
            yield from child.place(x + self._columns[child.box.column], y + top)

    def paths(self, wire: Wire) -> Iterator[tuple[str, bool]]:
        """For each target: the path, and whether it ends there rather than leads on."""
        source = None if wire.source == OUTSIDE else self.children[wire.source]
        if source is None:
            x, y, row = self._entry(wire.value), self.y, 0
        else:
            x, row = source._exit(wire.value), source.box.row + 1
            y = source.y + (source.height if source.is_open else source.box.height)
        for number in wire.targets:
            target = None if number == OUTSIDE else self.children[number]
            last = target.box.row if target else len(self._above) - 1
            end = target._entry(wire.value) if target else self._exit(wire.value)
            lane = self._bend(wire, row, x, self._lane(wire)) if last > row else ""
            bend = self._bend(wire, last, self._lane(wire) if lane else x, end)
            bottom = target.y if target else self.y + self.height
            yield f"M{x:.7g} {y:.7g}{lane}{bend}V{bottom:.7g}", bool(target and not target.is_open)

    def _bend(self, wire: Wire, row: int, start: float, end: float) -> str:
        """Down to the gap above `row`, and across it at a height that neighbours do not share."""
        top = self.y + self._above[row]
        if start == end:
            return f"V{top:.7g}"
        radius = min(abs(end - start) / 2, 6)
        step, middle = radius if end > start else -radius, top + 7 + 4 * (wire.value % 3)
        return (
            f"V{middle - radius:.7g}q0 {radius:.7g} {step:.7g} {radius:.7g}"
            f"H{end - step:.7g}q{step:.7g} 0 {step:.7g} {radius:.7g}"
        )

    def _lane(self, wire: Wire) -> float:
        return self.x + self._columns[wire.lane or 0]

    def _entry(self, value: int) -> float:
        if not self.is_open:
            return self._spread(self.box.inputs, value)
        wire = next(wire for wire in self.box.wires if wire.value == value)
        first = self.children[wire.targets[0]]
        return first._entry(value) if first.box.row == 0 else self._lane(wire)

    def _exit(self, value: int) -> float:
        if not self.is_open:
            return self._spread(self.box.outputs, value)
        wire = next(wire for wire in self.box.wires if wire.value == value)
        return self.children[wire.source]._exit(value) if wire.lane is None else self._lane(wire)

    def _spread(self, values: list[int], value: int) -> float:
        step = min(16, self.box.width // len(values))
        return self.x + step * (values.index(value) - (len(values) - 1) / 2)
