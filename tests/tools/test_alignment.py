"""Lining up sequences: the fewest edits where there are few, and linear work where many."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pt2kit.tools.diff.alignment import equal_pairs


def edits_left(a, b, pairs):
    gaps = pairwise([(-1, -1), *pairs, (len(a), len(b))])
    return sum(max(k - i, m - j) - 1 for (i, j), (k, m) in gaps)


def fewest_edits(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        last, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(last[j] + (x != y), last[j + 1] + 1, row[j] + 1))
    return row[-1]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("abc", max_size=30), st.text("abc", max_size=30))
def test_the_pairs_are_equal_rising_and_as_good_as_any(a, b):
    pairs = equal_pairs(a, b)
    assert all(a[i] == b[j] for i, j in pairs)
    assert all(i < k and j < m for (i, j), (k, m) in pairwise(pairs))
    if not any(a.count(item) == b.count(item) == 1 for item in a):  # Those are always paired.
        assert edits_left(a, b, pairs) == fewest_edits(a, b)


def test_a_long_insertion_between_unique_items():
    a = [item for n in range(50) for item in (f"weight {n}", "add", "relu")]
    b = a[:30] + ["add", "relu"] * 200 + a[30:90] + a[93:]
    assert edits_left(a, b, equal_pairs(a, b)) == 403


@pytest.mark.parametrize("other", ["xyq", "xqz", "xyzz", "zx"])
def test_ten_times_the_edits_take_about_ten_times_the_comparisons(other):
    class Counted(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    costs = []
    for layers in (300, 3000):
        a, b = ([Counted(item) for item in layer * layers] for layer in ("xyz", other))
        Counted.comparisons = 0
        pairs = equal_pairs(a, b)
        costs.append(Counted.comparisons)
        assert edits_left(a, b, pairs) <= layers + 2
    assert costs[1] < 12 * costs[0]
