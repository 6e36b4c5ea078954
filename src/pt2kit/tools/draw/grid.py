"""Rows and columns for the children of each group, and lanes for the edges that skip rows."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import Final

from pt2kit.tools.draw.boxes import OUTSIDE, Box, Wire

#: A column of boxes, and a track beside it: 0 for the column itself, negative to its left.
_Column = tuple[int, int]
#: For boxes that no edge joins.
_PER_ROW: Final = 4
#: An edge looks at no more rows and tracks than these, so that the cost grows as the graph does.
_MOST_ROWS: Final = 64
_MOST_TRACKS: Final = 16


def arrange(group: Box) -> None:
    for child in group.children:
        if child.children:
            arrange(child)
    if group.kind in ("checks", "programs"):
        for position, child in enumerate(group.children):
            child.row, child.column = divmod(position, _PER_ROW)
    elif group.children:
        _Grid(group).fill()


class _Grid:
    """The children come in an order in which every edge leads forward."""

    def __init__(self, group: Box) -> None:
        self.group, self.boxes = group, group.children
        sources = {value: n for n, box in enumerate(self.boxes) for value in box.outputs}
        self.wires: dict[int, Wire] = {}
        takers = [(n, value) for n, box in enumerate(self.boxes) for value in box.inputs]
        for target, value in (*takers, *((OUTSIDE, value) for value in group.outputs)):
            wire = self.wires.setdefault(value, Wire(value, sources.get(value, OUTSIDE), []))
            wire.targets.append(target)
        self.users: list[list[int]] = [
            [n for value in box.outputs if value in self.wires for n in self.wires[value].targets]
            for box in self.boxes
        ]
        #: The longest way from the group's top to each child.
        self.depths: list[int] = []
        for box in self.boxes:
            before = (self.depths[sources[value]] for value in box.inputs if value in sources)
            self.depths.append(max(before, default=-1) + 1)
        self.row_count = max(self.depths) + 1
        self.rows = [_Row() for _ in range(self.row_count)]
        #: The rows that boxes and edges take in each column and track.
        self.taken: defaultdict[_Column, _Spans] = defaultdict(_Spans)
        #: How many tracks lie on the left (-1) and on the right (1) of each column.
        self.track_counts: Counter[_Column] = Counter()

    def fill(self) -> None:
        self.choose_rows()
        self.choose_columns()
        spans = {value: self.span(wire) for value, wire in self.wires.items()}
        long = sorted((value for value in spans if spans[value]), key=lambda v: len(spans[v]))
        edges = _edges_of(self.rows)
        lanes = {value: self.choose_lane(self.wires[value], spans[value], edges) for value in long}
        columns = {(0, 0), *lanes.values(), *((box.column, 0) for box in self.boxes)}
        numbers = {column: number for number, column in enumerate(sorted(columns))}
        for wire in self.wires.values():
            wire.targets.sort(key=lambda n: (self.row(n), abs(self.boxes[n].column)))
            wire.lane = numbers[lanes[wire.value]] if wire.value in lanes else None
        for box in self.boxes:
            box.column = numbers[box.column, 0]
        self.group.axis, self.group.wires = numbers[0, 0], list(self.wires.values())
        self.untangle_ends()

    def row(self, target: int) -> int:
        return self.row_count if target == OUTSIDE else self.boxes[target].row

    def span(self, wire: Wire) -> range:
        """The rows that a wire passes."""
        first = 0 if wire.source == OUTSIDE else self.boxes[wire.source].row + 1
        return range(first, max(map(self.row, wire.targets)))

    def choose_rows(self) -> None:
        """Each box goes just above its first user, which keeps edges short and lanes few.

        Inputs go on top and outputs below, but a set of them stays by the boxes that it joins.
        """
        for number, box in reversed(list(enumerate(self.boxes))):
            if box.kind == "output" and not box.children:
                box.row = self.row_count - 1
            elif (box.kind == "input" and not box.children) or not self.users[number]:
                box.row = self.depths[number]
            else:
                box.row = min(map(self.row, self.users[number])) - 1

    def choose_columns(self) -> None:
        """From the bottom up, each box takes the free column nearest to its first user's."""

        def urgency(number: int) -> tuple[object, ...]:
            box = self.boxes[number]
            is_idle = not self.users[number] and box.kind != "output"
            is_fed = bool(box.inputs) or box.kind == "input"
            return -box.row, is_idle, abs(wish(number)), -self.depths[number], not is_fed

        def wish(number: int) -> int:
            inner = (self.boxes[n] for n in self.users[number] if n != OUTSIDE)
            nearest = min(inner, key=lambda box: (box.row, abs(box.column)), default=None)
            return 0 if nearest is None else nearest.column

        rows = defaultdict(list)
        for number, box in enumerate(self.boxes):
            rows[box.row].append(number)
        for row in sorted(rows, reverse=True):
            for number in sorted(rows[row], key=urgency):
                self.boxes[number].column = self.rows[row].take(wish(number))
        for row in sorted(rows):
            for number in rows[row]:
                self.taken[self.boxes[number].column, 0].take(range(row, row + 1))

    def choose_lane(self, wire: Wire, rows: range, edges: tuple[int, int]) -> _Column:
        """Straight down from one of its ends if that is free, else around what is in the way."""
        ends = [self.boxes[n].column for n in (wire.source, *wire.targets) if n != OUTSIDE]
        for column in (ends[0], ends[-1]):
            if self.taken[column, 0].take(rows):
                return column, 0
        is_far = len(rows) > _MOST_ROWS
        left, right = edges if is_far else _edges_of(self.rows[rows.start : rows.stop])
        is_left = 2 * sum(ends) <= (left + right) * len(ends)
        column, side = (left, -1) if is_left else (right, 1)
        count, with_gaps = self.track_counts[column, side], range(rows.start, rows.stop + 1)
        tracks = *range(1, min(count, _MOST_TRACKS) + 1), count + 1
        track = next(n for n in tracks if self.taken[column, side * n].take(with_gaps))
        self.track_counts[column, side] = max(count, track)
        return column, side * track

    def untangle_ends(self) -> None:
        """Edges meet a box in the order of their other ends' columns, then of their values."""

        def column(value: int, end: int, default: int) -> int:
            lane = self.wires[value].lane
            return (
                lane if lane is not None else default if end == OUTSIDE else self.boxes[end].column
            )

        for box in self.boxes:
            own, wires = box.column, self.wires
            coming = {value: column(value, wires[value].source, own) for value in box.inputs}
            going = {v: column(v, wires[v].targets[0], own) for v in box.outputs if v in wires}
            box.inputs, box.outputs = (
                sorted(sorted(ends), key=ends.__getitem__) for ends in (coming, going)
            )


class _Row:
    """The columns that the boxes of a row take."""

    def __init__(self) -> None:
        #: For each side, from a taken column to one further that way with none free between.
        self.skips: dict[int, dict[int, int]] = {-1: {}, 1: {}}
        self.left, self.right = sys.maxsize, -sys.maxsize

    def take(self, wanted: int) -> int:
        """The nearest free column, and of two the outer one."""
        outward = -1 if wanted < 0 else 1
        nearest = (self._free(wanted, side) for side in (outward, -outward))
        column = min(nearest, key=lambda column: abs(column - wanted))
        for side, skips in self.skips.items():
            skips[column] = column + side
        self.left, self.right = min(self.left, column), max(self.right, column)
        return column

    def _free(self, column: int, side: int) -> int:
        skips, passed = self.skips[side], []
        while column in skips:
            passed.append(column)
            column = skips[column]
        skips.update(dict.fromkeys(passed, column))
        return column


class _Spans:
    """Ranges of rows that do not overlap, in order."""

    def __init__(self) -> None:
        self.spans: list[range] = []

    def take(self, rows: range) -> bool:
        """Add `rows` if they are free, and say whether they were."""
        at = bisect_left(self.spans, rows.stop, key=lambda span: span.start)
        if is_free := not at or self.spans[at - 1].stop <= rows.start:
            self.spans.insert(at, rows)
        return is_free


def _edges_of(rows: list[_Row]) -> tuple[int, int]:
    """The first and the last column that these rows take."""
    return min(row.left for row in rows), max(row.right for row in rows)
