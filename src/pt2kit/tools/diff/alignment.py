"""Lining up two sequences with few edits, at a cost that grows with their length and no faster."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

Pair = tuple[int, int]
#: The search is exact up to this many edits. It then goes on from the furthest point it reached.
_MOST_EDITS = 64


def equal_pairs(a: Sequence[str], b: Sequence[str]) -> list[Pair]:
    """The positions of equal items that correspond, rising on both sides."""
    pairs: list[Pair] = []
    for (i, j), (k, m) in pairwise([(-1, -1), *_anchors(a, b), (len(a), len(b))]):
        if k - i > 1 and m - j > 1:
            pairs += [(i + 1 + x, j + 1 + y) for x, y in _between(a[i + 1 : k], b[j + 1 : m])]
        pairs.append((k, m))
    return pairs[:-1]


def _anchors(a: Sequence[str], b: Sequence[str]) -> list[Pair]:
    """The longest rising chain of items that each side has once, as in a patience diff."""
    in_a, in_b = Counter(a), Counter(b)
    places = {item: j for j, item in enumerate(b) if in_a[item] == in_b[item] == 1}
    ends: list[Pair] = []  # Of the best chain of each length.
    before: dict[Pair, Pair | None] = {}
    for pair in ((i, places[item]) for i, item in enumerate(a) if item in places):
        length = bisect_left(ends, pair[1], key=lambda end: end[1])
        before[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    chain, link = [], ends[-1] if ends else None
    while link is not None:
        chain.append(link)
        link = before[link]
    return chain[::-1]


def _between(a: Sequence[str], b: Sequence[str]) -> Iterator[Pair]:
    head, tail, shortest = 0, 0, min(len(a), len(b))
    while head < shortest and a[head] == b[head]:
        head += 1
    while tail < shortest - head and a[-1 - tail] == b[-1 - tail]:
        tail += 1
    yield from ((at, at) for at in range(head))
    at, end = (head, head), (len(a) - tail, len(b) - tail)
    can_match = not set(a[head : end[0]]).isdisjoint(b[head : end[1]])
    while can_match and at[0] < end[0] and at[1] < end[1]:
        pairs, at = _advance(a, b, at, end)
        yield from pairs
    yield from ((end[0] + step, end[1] + step) for step in range(tail))


def _advance(a: Sequence[str], b: Sequence[str], start: Pair, end: Pair) -> tuple[list[Pair], Pair]:
    """Ukkonen's search by diagonals. Return the equal pairs on the way, and where it stopped."""

    def slide(i: int, diagonal: int) -> int:
        while i < end[0] and i + diagonal < end[1] and a[i] == b[i + diagonal]:
            i += 1
        return i

    first, last = start[1] - start[0], end[1] - end[0]
    #: For each number of edits and diagonal: where its equal run stops and starts, and whence.
    fronts = [{first: (slide(start[0], first), start[0], first)}]
    while len(fronts) <= _MOST_EDITS and fronts[-1].get(last, (-1,))[0] < end[0]:
        starts: dict[int, Pair] = {}
        for step, turn in ((1, 0), (1, -1), (0, 1)):  # A change, a removal, an addition.
            for diagonal, (stop, _, _) in fronts[-1].items():
                i, to = stop + step, diagonal + turn
                if i <= end[0] and i + to <= end[1] and i > starts.get(to, (-1,))[0]:
                    starts[to] = i, diagonal
        fronts.append({to: (slide(i, to), i, whence) for to, (i, whence) in starts.items()})
    diagonal = max(fronts[-1], key=lambda d: (2 * fronts[-1][d][0] + d, -abs(d - last)))
    reached, pairs = (fronts[-1][diagonal][0], fronts[-1][diagonal][0] + diagonal), []
    for front in reversed(fronts):
        stop, i, whence = front[diagonal]
        pairs += [(at, at + diagonal) for at in reversed(range(i, stop))]
        diagonal = whence
    return pairs[::-1], reached
