"""Rows and columns for the children of each group, and lanes for the edges that skip rows."""

from __future__ import annotations

from collections import defaultdict
from itertools import count
from typing import Final

from pt2kit.tools.draw.boxes import OUTSIDE, Box, Wire

#: A column of boxes, and a track beside it: 0 for the column itself, negative to its left.
_Column = tuple[int, int]
_CHECKS_PER_ROW: Final = 4


def arrange(group: Box) -> None:
    for child in group.children:
        if child.children:
            arrange(child)
    if group.kind == "checks":
        for position, child in enumerate(group.children):
            child.row, child.column = divmod(position, _CHECKS_PER_ROW)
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
        #: By row, the columns that a box or a straight edge takes.
        self.taken: defaultdict[int, set[int]] = defaultdict(set)
        self.tracks: defaultdict[_Column, list[range]] = defaultdict(list)

    def fill(self) -> None:
        self.choose_rows()
        self.choose_columns()
        spans = {value: self.span(wire) for value, wire in self.wires.items()}
        long = sorted((value for value in spans if spans[value]), key=lambda v: len(spans[v]))
        lanes = {value: self.choose_lane(self.wires[value], spans[value]) for value in long}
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
        """Each box goes just above its first user, which keeps edges short and lanes few."""
        for number, box in reversed(list(enumerate(self.boxes))):
            if box.kind == "output":
                box.row = self.row_count - 1
            elif box.kind == "input" or not self.users[number]:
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
                wanted, taken = wish(number), self.taken[row]
                side = -1 if wanted < 0 else 1
                nearby = (wanted + sign * step for step in count() for sign in (side, -side))
                self.boxes[number].column = next(c for c in nearby if c not in taken)
                taken.add(self.boxes[number].column)

    def choose_lane(self, wire: Wire, rows: range) -> _Column:
        """Straight down from one of its ends if that is free, else around what is in the way."""
        ends = [self.boxes[n].column for n in (wire.source, *wire.targets) if n != OUTSIDE]
        for column in dict.fromkeys((ends[0], ends[-1])):
            if not any(column in self.taken[row] for row in rows):
                for row in rows:
                    self.taken[row].add(column)
                return column, 0
        in_the_way = set().union(*(self.taken[row] for row in rows))
        left, right = min(in_the_way), max(in_the_way)
        is_left = sum(abs(end - left) - abs(end - right) for end in ends) <= 0
        lanes = ((left, -track) if is_left else (right, track) for track in count(1))
        lane = next(lane for lane in lanes if not _overlaps(rows, self.tracks[lane]))
        self.tracks[lane].append(rows)
        return lane

    def untangle_ends(self) -> None:
        """Edges meet a box in the order of the columns that they come from or go to."""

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
                sorted(ends, key=ends.__getitem__) for ends in (coming, going)
            )


def _overlaps(rows: range, others: list[range]) -> bool:
    return any(rows.start <= other.stop and other.start <= rows.stop for other in others)
