"""The search for equal weights reads each a few times, however many are alike."""

import pytest

from pt2kit.archive.finder import Finder
from pt2kit.container import Buffer


class Counted:
    reads = 0

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def chunks(self):
        Counted.reads += 1
        yield self.data


@pytest.mark.parametrize("needed", [None, 1000])
@pytest.mark.parametrize("place", [64, 500, 998])
def test_weights_that_differ_in_two_bytes(place, needed):
    def weight(number):
        return Counted(bytes(place) + number.to_bytes(2, "big") + bytes(998 - place))

    finder, Counted.reads = Finder(), 0
    for number in range(300):
        new = weight(number)
        assert finder.claim(new, needed) is None
        finder.add([(f"weight_{number}", new)])
    assert Counted.reads < 5 * 300
    assert finder.claim(weight(123), needed) == "weight_123"
    assert finder.claim(weight(123), needed) is None


def test_equal_weights_are_each_found_once_and_in_order():
    finder = Finder((str(number), Buffer(bytes(200))) for number in range(20))
    assert [finder.claim(Buffer(bytes(200))) for _ in range(21)] == [*map(str, range(20)), None]


def test_only_the_needed_bytes_count():
    stored = [bytes(100) + bytes([number]) * 28 for number in range(20)]
    finder = Finder((str(number), Buffer(data)) for number, data in enumerate(stored))
    assert finder.claim(Buffer(stored[7][:101])) is None
    assert finder.claim(Buffer(stored[7][:101]), 101) == "7"
