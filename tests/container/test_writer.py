import gzip
import io
import mmap
import shutil
import struct
import subprocess
import tracemalloc
import zipfile

import pytest
from container.zips import MIB, Pipe, contents, entries, noise, opened, ours

from pt2kit.container import Buffer, Entry, Zip, open_container, read_all, write_zip
from pt2kit.container.mapping import map_file
from pt2kit.errors import Pt2Error

FILES = {"m/version": b"3\n", "m/empty": b"", "m/données/重み": noise(700_001), "m/b": noise(63)}


def data_offset(data, info):
    return info.header_offset + 30 + sum(struct.unpack_from("<2H", data, info.header_offset + 26))


def test_zipfile_reads_stored_aligned_undated_members():
    data = ours(FILES)
    assert len(data) == Zip(entries(FILES)).size
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert [(name, archive.read(name)) for name in archive.namelist()] == list(FILES.items())
        for info in archive.infolist():
            assert info.compress_type == zipfile.ZIP_STORED
            assert info.date_time == (1980, 1, 1, 0, 0, 0)
            assert data_offset(data, info) % 64 == 0


@pytest.mark.skipif(not shutil.which("unzip"), reason="needs unzip")
def test_unzip_finds_no_fault(tmp_path):
    write_zip(tmp_path / "a.zip", entries(FILES))
    subprocess.run(["unzip", "-tq", tmp_path / "a.zip"], check=True, capture_output=True)


def test_torch_reads_it(tmp_path):
    torch = pytest.importorskip("torch")
    write_zip(tmp_path / "a.zip", entries(FILES))
    reader = torch._C.PyTorchFileReader(str(tmp_path / "a.zip"))
    for name, data in FILES.items():
        assert reader.get_record(name.removeprefix("m/")) == data
        assert reader.get_record_offset(name.removeprefix("m/")) % 64 == 0


def test_every_kind_of_output_gets_the_same_bytes(tmp_path):
    buffer, pipe, squeezed = io.BytesIO(), Pipe(), io.BytesIO()
    with gzip.open(squeezed, "wb", 1) as forward_only:
        for f in (tmp_path / "a", f"file://{tmp_path}/b", buffer, pipe, forward_only):
            write_zip(f, entries(FILES))
    assert {
        (tmp_path / "a").read_bytes(),
        (tmp_path / "b").read_bytes(),
        buffer.getvalue(),
        pipe.buffer.getvalue(),
        gzip.decompress(squeezed.getvalue()),
    } == {ours(FILES)}


def test_a_file_object_is_rewound_and_can_be_used_again():
    buffer = io.BytesIO()
    buffer.write(b"prefix")
    for files in (FILES, {"shorter": b"x"}):
        write_zip(buffer, entries(files))
        assert buffer.tell() == 6
        assert contents(buffer) == files
    assert buffer.getvalue().startswith(b"prefixPK")


def test_the_data_of_a_nested_zip_is_aligned_in_the_outer_file():
    inner = Zip(entries(FILES))
    data = read_all(Zip([Entry("odd", Buffer(b"abc")), Entry("inner.pt", inner)]))
    assert data.index(FILES["m/b"]) % 64 == 0
    assert zipfile.ZipFile(io.BytesIO(data)).read("inner.pt") == read_all(inner)


def test_pieces_stay_valid():
    archive = Zip(entries({f"f{i}": noise(9000, i) for i in range(40)}))
    assert b"".join(list(archive.chunks())) == b"".join(bytes(c) for c in archive.chunks())


def test_no_members():
    assert zipfile.ZipFile(io.BytesIO(ours({}))).namelist() == []
    assert opened(ours({})).members == {}


def test_more_members_than_a_plain_zip_can_count():
    data = ours({str(i): b"" for i in range(0x10000)})
    assert len(zipfile.ZipFile(io.BytesIO(data)).namelist()) == 0x10000
    assert len(opened(data).members) == 0x10000


@pytest.mark.parametrize(
    "name",
    [
        *("", "/a", "../a", "a/../b", "a//b", "./a", "a/", "a\\b", "C:/a", "a\0"),
        *("a/.DS_Store", "a/._b", "__MACOSX/a", "\ud800", "OK", "ok"),
        pytest.param("x" * 0x10000, id="long"),
    ],
)
def test_a_bad_name_is_refused_before_anything_is_written(name):
    out = io.BytesIO()
    with pytest.raises(Pt2Error, match="name"):
        write_zip(out, entries({"ok": noise(MIB)}) + entries({name: b""}))
    assert out.getvalue() == b""


@pytest.mark.parametrize("size", [2, 4])
def test_a_payload_must_be_as_long_as_it_said(tmp_path, size):
    payload = Buffer(b"abc")
    payload.size = size
    with pytest.raises(Pt2Error, match="'liar': got 3 bytes"):
        write_zip(tmp_path / "a", [Entry("liar", payload)])
    assert list(tmp_path.iterdir()) == []


def test_big_data_is_not_copied_and_progress_is_told(tmp_path):
    planned, reports = entries({"big": bytes(24 * MIB)}), []
    tracemalloc.start()
    try:
        write_zip(tmp_path / "a", planned, lambda *report: reports.append(report))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    total = (tmp_path / "a").stat().st_size
    assert peak < MIB
    assert len(reports) > 2 and reports == sorted(set(reports)) and reports[-1] == (total, total)


@pytest.mark.slow
def test_past_four_gibibytes(tmp_path):
    torch = pytest.importorskip("torch")
    path, size = tmp_path / "a.zip", (4 << 30) + 5
    with open(tmp_path / "holes", "w+b") as holes:
        holes.truncate(size)
        zeros = mmap.mmap(holes.fileno(), size, access=mmap.ACCESS_READ)
    try:
        write_zip(path, entries({"m/version": b"3\n", "m/big": zeros, "m/after": b"end"}))
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            assert archive.getinfo("m/big").file_size == size
        with open_container(path) as container:
            assert container.members["m/big"].size == size
            assert container.members["m/after"].read() == b"end"
            map_file(container).check(container.members.values())
        reader = torch._C.PyTorchFileReader(str(path))
        assert reader.get_record("after") == b"end"
        assert reader.get_record_offset("after") % 64 == reader.get_record_offset("big") % 64 == 0
        if shutil.which("unzip"):
            subprocess.run(["unzip", "-tq", path, "m/after"], check=True, capture_output=True)
    finally:
        path.unlink(missing_ok=True)
