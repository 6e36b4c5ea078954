"""Rows and columns to pixels. geometry.js does the same for the page, which folds as it goes.

Edges run down at multiples of `PITCH`, and move sideways only in the gaps between rows, each at a
height of its own. So two values may cross, but never share a line.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Final

import msgspec

from pt2kit.tools.draw.boxes import LINE, OUTSIDE, PITCH, Box, Wire

_HEADER: Final = 16
_PADDING: Final = 12
_HALF: Final = PITCH // 2
#: The room in a gap above its first track, and below its last.
_ABOVE_TRACKS: Final = 8
_BELOW_TRACKS: Final = 13


class Turn(msgspec.Struct, eq=False):
    """A value's way across one gap."""

    start: int
    ends: list[int]
    #: How far below the gap's first track it runs.
    drop: int = 0
    #: Whether it must first make way for another value that ends below its start.
    sidesteps: bool = False


class Frame:
    """A box with a place. `x` is that of its axis, and `y` that of its top."""

    def __init__(self, box: Box, depth: int) -> None:
        """Groups are unfolded `depth` levels down."""
        self.box, self.x, self.y = box, 0, 0
        self.is_open = bool(box.children) and depth >= 0
        self.children = []
        self.left = box.width // 2
        self.right = max(self.left, box.captions_end)
        self.height = box.height + LINE * len(box.captions)
        #: Where each value comes in and goes out, from the axis.
        self._entries, self._exits = box.ports(box.inputs), box.ports(box.outputs)
        if self.is_open:
            self.children = [
                Frame(child, -1 if child.kind == "checks" else depth - 1) for child in box.children
            ]
            self._measure_columns()
            self._measure_rows()
            if self._entries:
                self.left = max(self.left, box.heading_width - min(self._entries.values()))

    def _measure_columns(self) -> None:
        box = self.box
        lanes = (wire.lane or 0 for wire in box.wires)
        count = max(box.axis, *lanes, *(child.column for child in box.children)) + 1
        lefts, rights = [_HALF] * count, [_HALF] * count
        for child in self.children:
            column = child.box.column
            lefts[column] = max(lefts[column], _padded(child.left))
            rights[column] = max(rights[column], _padded(child.right))
        middles, width = [], 0
        for left, right in zip(lefts, rights, strict=True):
            middles.append(width + left)
            width += left + right
        self._columns = [middle - middles[box.axis] for middle in middles]
        self.left = middles[box.axis] + PITCH
        self.right = max(width + 2 * PITCH, box.width) - self.left

    def _measure_rows(self) -> None:
        """The last row is the group's lower border."""
        heights = [0] * (max(child.row for child in self.box.children) + 2)
        for child in self.children:
            heights[child.box.row] = max(heights[child.box.row], child.height)
        #: By the row below the gap, then by value.
        self._turns: list[dict[int, Turn]] = [{} for _ in heights]
        for wire in self.box.wires:
            self._route(wire)
        #: The bottom of the row above each row.
        self._above = [_HEADER]
        for turns, height in zip(self._turns, heights, strict=True):
            gap = _ABOVE_TRACKS + _choose_tracks(turns.values()) + _BELOW_TRACKS
            self._above.append(self._above[-1] + gap + height)
        self.height = self._above[-1]

    def _route(self, wire: Wire) -> None:
        value, lane = wire.value, self._columns[wire.lane or 0]
        if wire.source == OUTSIDE:
            row, end = self._end(wire, wire.targets[0])
            self._entries[value] = lane if row else end
        first, start = self._start(wire)
        if wire.targets[-1] == OUTSIDE:
            self._exits[value] = start if wire.lane is None else lane
        self._turns[first][value] = Turn(start, [] if wire.lane is None else [lane])
        for target in wire.targets:
            row, end = self._end(wire, target)
            self._turns[row].setdefault(value, Turn(lane, [])).ends.append(end)

    def _start(self, wire: Wire) -> tuple[int, int]:
        """The row below a wire's source, and where it leaves that source."""
        if wire.source == OUTSIDE:
            return 0, self._entries[wire.value]
        source = self.children[wire.source]
        return source.box.row + 1, self._columns[source.box.column] + source._exits[wire.value]

    def _end(self, wire: Wire, number: int) -> tuple[int, int]:
        """The row of a wire's target, and where it enters that target."""
        if number == OUTSIDE:
            return len(self._turns) - 1, self._exits[wire.value]
        target = self.children[number]
        return target.box.row, self._columns[target.box.column] + target._entries[wire.value]

    def place(self, x: int, y: int, placed: list[Frame]) -> list[Frame]:
        """Adds this frame and those inside it to `placed`, parents first."""
        self.x, self.y = x, y
        placed.append(self)
        for child in self.children:
            top = self._above[child.box.row + 1] - child.height
            if self.box.kind == "programs":  # They start level, however tall each is.
                top = self._above[child.box.row] + _HEADER
            child.place(x + self._columns[child.box.column], y + top, placed)
        return placed

    def path(self, wire: Wire) -> str:
        (first, start), y = self._start(wire), self.y
        if wire.source != OUTSIDE:
            source = self.children[wire.source]
            y = source.y + (source.height if source.is_open else source.box.height)
        parts = []
        for number in wire.targets:
            target = None if number == OUTSIDE else self.children[number]
            row, end = self._end(wire, number)
            lane = self._bend(wire, first, self._columns[wire.lane or 0]) if row > first else ""
            bottom = target.y if target else self.y + self.height
            arrow = "m-3.5 -6l3.5 6l3.5 -6" if target and not target.is_open else ""
            parts.append(f"M{self.x + start} {y}{lane}{self._bend(wire, row, end)}V{bottom}{arrow}")
        return "".join(parts)

    def _bend(self, wire: Wire, row: int, end: int) -> str:
        """Down to the gap above `row`, and across it to `end`."""
        turn, top = self._turns[row][wire.value], self.y + self._above[row]
        if turn.start == end:
            return ""
        aside = f"V{top}l{_HALF} {_HALF}" if turn.sidesteps else ""
        distance = end - turn.start - _HALF * turn.sidesteps
        radius = min(abs(distance) // 2, _HALF)
        step = radius if distance > 0 else -radius
        return (
            f"{aside}V{top + _ABOVE_TRACKS + turn.drop - radius}q0 {radius} {step} {radius}"
            f"H{self.x + end - step}q{step} 0 {step} {radius}"
        )


def _padded(extent: int) -> int:
    """Such that the columns lie whole pitches apart."""
    return (extent + _PADDING) // PITCH * PITCH + _HALF


def _choose_tracks(turns: Iterable[Turn]) -> int:
    """Returns the height that the tracks of a gap need."""
    height = 5
    for crowd in _crowds(turns):
        # Of those that go one way, the foremost turns first, so that they do not cross.
        crowd.sort(key=lambda t: (0, -t.start) if max(t.ends) > t.start else (1, t.start))
        spacing, ends = max(2, min(5, 80 // len(crowd))), set[int]()
        for track, turn in enumerate(crowd):
            turn.drop, turn.sidesteps = track * spacing, turn.start in ends
            ends.update(turn.ends)
        height = max(height, crowd[-1].drop)
    return height


def _crowds(turns: Iterable[Turn]) -> Iterator[list[Turn]]:
    """The sets of turns that would run into each other at one height."""
    spans = ((min(turn.start, *turn.ends), max(turn.start, *turn.ends), turn) for turn in turns)
    crowd, reach = list[Turn](), 0
    for left, right, turn in sorted((s for s in spans if s[0] < s[1]), key=lambda s: s[0]):
        if crowd and left > reach + PITCH:
            yield crowd
            crowd = []
        reach = max(reach, right) if crowd else right
        crowd.append(turn)
    if crowd:
        yield crowd
