import gc
import gzip
import io
import os
import shutil
import subprocess
import tempfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from container.zips import MIB, Pipe, contents, filled, flipped, noise, opened, ours, theirs
from platforms import needs_symlinks

from pt2kit.container import Window, open_container, read_all, sources
from pt2kit.container.mapping import map_file
from pt2kit.errors import CorruptArchiveError, FileAccessError, LimitError, MissingFileError
from pt2kit.limits import Limits

FILES = {"m/z": b"first", "m/empty": b"", "m/é/big": noise(MIB + 7), "m/text": b"ab" * MIB}
DATA = ours(FILES)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


class OtherFile(io.BytesIO):
    """A seekable object that gets no special treatment."""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.pt2").write_bytes(DATA)
    return tmp_path / "a.pt2"


@pytest.fixture
def folder(tmp_path):
    zipfile.ZipFile(io.BytesIO(DATA)).extractall(tmp_path / "unpacked")
    return tmp_path / "unpacked"


def test_what_a_container_tells(path):
    with open_container(path) as container:
        assert (container.label, container.size) == (str(path), len(DATA))
        assert list(container.members) == list(FILES)
        for name, member in container.members.items():
            assert (member.name, member.container, member.parent) == (name, container, None)
            assert (member.size, member.crc) == (len(FILES[name]), zlib.crc32(FILES[name]))
            assert not member.compressed


@pytest.mark.parametrize(
    "options",
    [{}, {"method": zipfile.ZIP_DEFLATED}, {"zip64": True}, {"comment": b"PK\x05\x06" * 16000}],
    ids=["stored", "deflated", "zip64", "comment"],
)
def test_every_way_of_reading_what_zipfile_wrote(options):
    members = opened(theirs(FILES, **options)).members
    assert filled(list(members.values())) == list(FILES.values())
    for name, data in FILES.items():
        assert members[name].read() == read_all(members[name]) == data
        assert all(len(chunk) <= MIB for chunk in members[name].chunks())
    assert read_all(Window(members["m/é/big"], MIB - 2, 5)) == FILES["m/é/big"][MIB - 2 :][:5]


@pytest.mark.skipif(not shutil.which("zip"), reason="needs zip")
@pytest.mark.parametrize("flags", ["-1", "-0", "-fz", "-fd"])
def test_what_the_zip_command_wrote(folder, flags):
    subprocess.run(["zip", "-qr", flags, "../again.zip", "."], cwd=folder, check=True)
    assert contents(folder.parent / "again.zip") == FILES


def test_wide_sizes_and_offsets_in_the_index(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 3)
    data = theirs(FILES, zipfile.ZIP_DEFLATED, zip64=True)
    assert b"PK\x06\x06" in data[-100:]
    assert contents(io.BytesIO(data)) == FILES


@pytest.mark.parametrize("prefix", [b"", b"something else"])
@pytest.mark.parametrize("kind", [io.BytesIO, OtherFile, tempfile.TemporaryFile])
def test_a_file_object_is_left_open_and_in_place(kind, prefix):
    with kind() as file:
        file.write(prefix + DATA)
        file.seek(len(prefix))
        assert contents(file) == FILES
        assert file.tell() == len(prefix)


def test_a_file_object_that_was_not_rewound():
    file = io.BytesIO()
    file.write(DATA)
    assert contents(file) == FILES


def test_a_wrapper_is_read_rather_than_its_descriptor(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(DATA, 1))
    with gzip.open(tmp_path / "a.gz") as file:
        assert contents(file) == FILES


@pytest.mark.parametrize("in_memory", [1000, 16 * MIB])
def test_a_pipe(monkeypatch, in_memory):
    monkeypatch.setattr(sources, "_SPOOL_IN_MEMORY", in_memory)
    assert contents(Pipe(DATA)) == FILES


@pytest.mark.parametrize("kind", ["positional", "seeking", "object"])
def test_threads_share_a_container(path, monkeypatch, kind):
    monkeypatch.setattr(sources, "_POSITIONAL", sources._POSITIONAL and kind != "seeking")
    f = OtherFile(DATA) if kind == "object" else path
    with open_container(f) as container, ThreadPoolExecutor(4) as pool:
        members = list(container.members.values()) * 8
        assert list(pool.map(read_all, members)) == [FILES[member.name] for member in members]
        assert filled(members[:4]) == list(FILES.values())


def test_opening_reads_only_the_index():
    class Counting(OtherFile):
        total = 0

        def read(self, size):
            self.total += size
            return super().read(size)

    file = Counting(DATA)
    open_container(file)
    assert file.total < 500


def test_names_are_normalised_and_litter_is_dropped():
    litter = ["m/", "m\\sub\\", "__MACOSX/m/a", ".DS_Store", "m/.DS_Store", "m/._a"]
    files = dict.fromkeys(litter, b"") | {"m\\sub\\a": b"1", "./m//b": b"2", "m/..c": b"3"}
    assert contents(io.BytesIO(theirs(files))) == {"m/sub/a": b"1", "m/b": b"2", "m/..c": b"3"}


@pytest.mark.parametrize(("raw", "name"), [("é".encode(), "é"), (b"\x82\x82", "éé")])
def test_names_without_the_utf8_flag(raw, name):
    assert list(opened(theirs({"QQ": b""}).replace(b"QQ", raw)).members) == [name]


def test_reading_after_close(path, folder):
    for f in (path, folder, io.BytesIO(DATA)):
        container = open_container(f)
        container.close()
        container.close()
        with pytest.raises(FileAccessError, match="closed"):
            container.members["m/z"].read()


def test_a_forgotten_container_closes_its_file(path):
    member = open_container(path).members["m/z"]
    gc.collect()
    assert member.read() == b"first"
    fd = member.source.fileno()
    del member
    gc.collect()
    with pytest.raises(OSError, match="Bad file|(?i:invalid)"):
        os.fstat(fd)


def test_a_file_that_shrinks_while_open(path):
    with open_container(path) as container:
        os.truncate(path, 1000)
        for read in (read_all, lambda member: filled([member])):
            with pytest.raises(CorruptArchiveError, match="shorter"):
                read(container.members["m/é/big"])


def test_the_wrong_argument(path):
    with open(path) as text, open(path, "ab") as write_only:
        for f in (None, 3, DATA, text, io.StringIO(), write_only):
            with pytest.raises(TypeError):
                open_container(f)
    with pytest.raises(FileAccessError, match="closed"):
        open_container(write_only)
    for missing in (path.with_name("absent"), path / "below", ""):
        with pytest.raises(MissingFileError, match="Check the path"):
            open_container(missing)


def test_a_folder(folder):
    (folder / "m" / ".DS_Store").touch()
    with open_container(folder) as container:
        members = list(container.members.values())
        assert list(container.members) == sorted(FILES)
        assert filled(members) == [m.read() for m in members] == [FILES[m.name] for m in members]
        assert container.size == sum(map(len, FILES.values()))
        assert (
            all(m.crc is None for m in container.members.values()) and map_file(container) is None
        )
        assert {member.crc for member in members} == {None}
    with pytest.raises(LimitError, match="members=4"):
        open_container(folder, limits=Limits(members=4))


@needs_symlinks
def test_links_in_a_folder_must_stay_inside(folder):
    (folder / "inside").symlink_to("m/z")
    assert contents(folder)["inside"] == b"first"
    (folder.parent / "unpacked-not").touch()
    for target in ("../unpacked-not", "..", "m", "link"):
        (folder / "link").symlink_to(target)
        with pytest.raises(CorruptArchiveError, match="'link'"):
            open_container(folder)
        (folder / "link").unlink()


@posix
def test_a_fifo_in_a_folder_is_refused(folder):
    os.mkfifo(folder / "fifo")
    with pytest.raises(CorruptArchiveError, match="not a regular file"):
        open_container(folder)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_nested_zips(method):
    outer = opened(theirs({"one": theirs({"two": DATA}, method)}, method)).members["one"]
    middle = outer.nested()["two"]
    assert {name: member.read() for name, member in middle.nested().items()} == FILES
    assert middle.nested()["m/z"].parent is middle and middle.parent is outer
    assert outer.nested()["two"] is middle


def test_a_nested_zip_in_a_folder(tmp_path, path):
    assert open_container(tmp_path).members["a.pt2"].nested()["m/z"].read() == b"first"


def test_a_stored_nested_zip_is_not_read_whole_and_its_errors_name_both():
    data = ours({"outer.pt": DATA})
    inner = opened(flipped(data, data.index(b"abab"))).members["outer.pt"].nested()
    assert inner["m/z"].read() == b"first"
    with pytest.raises(CorruptArchiveError, match="'outer.pt': 'm/text'.*CRC"):
        inner["m/text"].read()


def test_a_member_that_is_no_zip():
    with pytest.raises(CorruptArchiveError, match="'m/z': it should be a zip"):
        opened(DATA).members["m/z"].nested()


def test_inner_crcs_that_torch_left_out_rely_on_the_outer_one():
    torch = pytest.importorskip("torch")
    saved, payload = io.BytesIO(), noise(2 * MIB)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.frombuffer(bytearray(payload), dtype=torch.uint8), saved)
    finally:
        torch.serialization.set_crc32_options(True)
    data = ours({"w.pt": saved.getvalue()})

    def storage(data):
        return opened(data).members["w.pt"].nested()["archive/data/0"]

    assert storage(data).crc == 0
    assert storage(data).read() == filled([storage(data)])[0] == payload
    for read in (read_all, lambda m: m.read(), lambda m: m.check(), lambda m: filled([m])):
        with pytest.raises(CorruptArchiveError, match="'w.pt'.*CRC"):
            read(storage(flipped(data, MIB)))
