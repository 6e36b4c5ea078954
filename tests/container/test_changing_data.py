"""Memory that changes while it is written gives a sound zip file, or an error and the old file."""

import io
import zipfile

import pytest
from container.zips import MIB, contents, noise

from pt2kit.container import Buffer, Entry, Zip, read_all, write_zip
from pt2kit.container.zip_writer import Shared
from pt2kit.errors import Pt2Error


class Meddler(io.BytesIO):
    """Changes `memory` at the worst moment: after its CRC is taken, and before it is written."""

    def __init__(self, memory):
        super().__init__()
        self.memory, self.calls = memory, 0

    def write(self, data):
        self.calls += 1
        self.memory[:] = bytes([self.calls]) * len(self.memory)
        return super().write(data)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("read_only", [False, True])
def test_the_crc_is_of_the_bytes_that_were_written(is_nested, read_only):
    memory = bytearray(MIB + 100)
    payload = Buffer(memoryview(memory).toreadonly() if read_only else memory)
    out = Meddler(memory)
    write_zip(out, [Entry("a", Zip([Entry("a", payload)]) if is_nested else payload)])
    data = zipfile.ZipFile(out).read("a")
    data = zipfile.ZipFile(io.BytesIO(data)).read("a") if is_nested else data
    assert len(data) == len(memory) and len(set(data)) > 2


def test_pieces_that_a_sink_keeps_do_not_change():
    memory = bytearray(noise(MIB))
    pieces = list(Zip([Entry("a", Buffer(memory))]).chunks())
    memory[:] = bytes(MIB)
    assert contents(io.BytesIO(b"".join(pieces))) == {"a": noise(MIB)}


@pytest.mark.parametrize("is_nested", [False, True])
def test_two_copies_of_one_storage_never_differ(is_nested):
    payload = Buffer(memory := bytearray(MIB))
    second = Zip([Entry("inner", payload)]) if is_nested else payload
    planned = [Entry("a", payload), Entry("b", second)]
    assert contents(io.BytesIO(read_all(Zip(planned))))["a"] == memory
    with pytest.raises(Pt2Error, match="stored twice, and changed"):
        write_zip(Meddler(memory), planned)


@pytest.mark.parametrize("wrap", [lambda payload: payload, lambda p: Zip([Entry("inner", p)])])
def test_a_weight_never_gets_the_updates_of_one_that_was_its_equal(wrap):
    first = wrap(Buffer(memory := bytearray(MIB)))
    planned = [Entry("a", Shared(first, [wrap(Buffer(bytearray(MIB)))]))]
    assert contents(io.BytesIO(read_all(Zip(planned)))) == {"a": read_all(first)}
    with pytest.raises(Pt2Error, match="'a': it was to hold several equal weights"):
        write_zip(Meddler(memory), planned)


def test_a_big_file_is_sound_when_its_second_thread_writes_it(tmp_path):
    memory = bytearray(40 * MIB)

    def meddle(done, total):
        memory[:] = bytes([done // MIB]) * len(memory)

    write_zip(tmp_path / "a.zip", [Entry("a", Buffer(memory))], meddle)
    data = contents(tmp_path / "a.zip")["a"]
    assert len(data) == len(memory) and len(set(data[::MIB])) > 2
