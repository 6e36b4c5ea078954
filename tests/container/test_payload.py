import array
import zlib

import pytest
from container.zips import noise
from hypothesis import given, settings
from hypothesis import strategies as st

from pt2kit.container import Buffer, Window, read_all, same_bytes
from pt2kit.container.crc import join_crcs

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
pieces = st.lists(st.binary(max_size=12), max_size=6)


class Pieces:
    def __init__(self, pieces):
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.taken = 0

    def chunks(self):
        for piece in self.pieces:
            self.taken += 1
            yield piece


def test_buffer_is_a_flat_view_of_the_same_memory():
    numbers = array.array("i", range(6))
    buffer = Buffer(memoryview(numbers).cast("B").cast("i", (2, 3)))
    numbers[0] = 7
    assert (buffer.size, buffer.view.shape) == (24, (24,))
    assert read_all(buffer) == numbers.tobytes()


def test_buffer_takes_empty_and_half_precision_arrays():
    numpy = pytest.importorskip("numpy")
    assert read_all(Buffer(numpy.zeros((0, 3)))) == b""
    assert read_all(Buffer(numpy.array(1, "<f2"))) == b"\x00\x3c"


def test_buffer_refuses_strided_memory():
    with pytest.raises(ValueError, match="contiguous"):
        Buffer(memoryview(b"abcd")[::2])


@seeded
@given(pieces, st.data())
def test_window_is_a_slice(parts, data):
    whole = b"".join(parts)
    start = data.draw(st.integers(0, len(whole)))
    size = data.draw(st.integers(0, len(whole) - start))
    for payload in (Pieces(parts), Buffer(whole)):
        window = Window(payload, start, size)
        assert read_all(window) == read_all(window) == whole[start : start + size]
        inner = Window(window, size // 2, size // 3)
        assert read_all(inner) == whole[start + size // 2 :][: size // 3]


@pytest.mark.parametrize(("start", "size"), [(-1, 1), (0, -1), (2, 2)])
def test_window_must_fit(start, size):
    with pytest.raises(ValueError, match="do not fit"):
        Window(Buffer(b"abc"), start, size)


@seeded
@given(pieces, pieces)
def test_same_bytes_ignores_how_they_are_cut(a, b):
    whole = b"".join(a)
    assert same_bytes(Pieces(a), Pieces([whole[:5], b"", whole[5:]]))
    assert same_bytes(Pieces(a), Pieces(b)) == (whole == b"".join(b))


def test_same_bytes_sees_the_last_byte_and_stops_at_the_first():
    data = noise(700_000) + b"a"
    assert not same_bytes(Buffer(data), Pieces([data[:9], data[9:-1], b"b"]))
    a, b = Pieces([b"x", b"y", b"z"]), Pieces([b"?", b"y", b"z"])
    assert not same_bytes(a, b)
    assert (a.taken, b.taken) == (1, 1)


@seeded
@given(pieces)
def test_joined_crcs_equal_the_crc_of_the_whole(parts):
    assert join_crcs((zlib.crc32(part), len(part)) for part in parts) == zlib.crc32(b"".join(parts))
