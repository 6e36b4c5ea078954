"""The planner, and what it keeps, against plain slices of the same bytes."""

import io

from container.zips import noise
from hypothesis import given, settings
from hypothesis import strategies as st

from pt2kit.container import Window, read_all
from pt2kit.container.read_plan import GAP, PART, fetch, read_ahead
from pt2kit.container.remote.source import RemoteSource

DATA = noise(20 * GAP)
RANGES = st.lists(st.tuples(*[st.integers(0, len(DATA))] * 2).map(sorted), max_size=8)
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


class Stored:
    def __init__(self, data=DATA, concurrent=True):
        self.data, self.size, self.concurrent, self.asked = data, len(data), concurrent, []

    def open(self, start, stop):
        self.asked.append((start, stop))
        return io.BytesIO(self.data[start:stop])

    def close(self):
        pass


def windows(source, ranges):
    return [Window(source, start, stop - start) for start, stop in ranges]


@seeded
@given(planned=RANGES, others=RANGES, order=st.randoms(), concurrent=st.booleans())
def test_any_read_is_right_whatever_was_planned(planned, others, order, concurrent):
    source, reads = RemoteSource("test://a", Stored(concurrent=concurrent)), planned * 2 + others
    order.shuffle(reads)
    with read_ahead(windows(source, planned)):
        for window, (start, stop) in zip(windows(source, reads), reads, strict=True):
            assert read_all(window) == source.read(start, stop - start) == DATA[start:stop]


@seeded
@given(fetched=RANGES, read=RANGES)
def test_unplanned_bytes_are_fetched_once(fetched, read):
    source = RemoteSource("test://a", stored := Stored())
    fetch(windows(source, fetched))
    for start, stop in read + fetched + read:
        assert source.read(start, stop - start) == DATA[start:stop]
    assert sum(stop - start for start, stop in stored.asked) <= len(DATA)


def test_neighbours_are_joined_and_long_ranges_cut():
    source = RemoteSource("test://a", stored := Stored(bytes(3 * PART)))
    wanted = windows(source, [(0, 100), (150, 300), (GAP, GAP + 10), (PART, 3 * PART - 1)])
    with read_ahead(wanted):
        assert [len(read_all(window)) for window in wanted] == [w.size for w in wanted]
    joined = [(0, 300), (GAP, GAP + 10), (PART, 2 * PART), (2 * PART, 3 * PART - 1)]
    assert sorted(stored.asked) == joined


def test_reading_ahead_is_bounded():
    class Zeros(Stored):
        def open(self, start, stop):
            self.asked.append(stop)
            return io.BytesIO(bytes(stop - start))

    stored = Zeros()
    stored.size = 40 * PART
    with read_ahead([source := RemoteSource("test://a", stored)]):
        done = 0
        for chunk in source.chunks():
            done += len(chunk)
            assert max(stored.asked) <= done + 17 * PART
    assert len(stored.asked) == 40
