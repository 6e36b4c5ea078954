import sys

import pytest
from container.zips import MIB, contents, entries, filled, flipped, noise, ours
from servers import http_server, s3_server  # noqa: F401

from pt2kit.container import atomic_output, open_container, write_zip
from pt2kit.container.mapping import map_file
from pt2kit.errors import (
    FileAccessError,
    MissingFileError,
    NotAnArchiveError,
    UnsupportedError,
)

fsspec = pytest.importorskip("fsspec")

SMALL = {f"small{i}": noise(5000, i) for i in range(100)}
FILES = {"graph": b"{}", **SMALL, "big": noise(17 * MIB), "other": noise(3 * MIB), "last": b"!"}
DATA = ours(FILES)


@pytest.fixture(params=["http_server", "s3_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def http(request):
    return request.getfixturevalue("http_server")


def test_only_the_ranges_needed_are_fetched(server):
    with open_container(server.put("a.pt2", DATA)) as container:
        members = container.members
        assert (container.size, map_file(container)) == (len(DATA), None)
        assert (members["graph"].read(), members["last"].read()) == (b"{}", b"!")
        assert server.sent < len(DATA) / 100

        server.downloads.clear()
        assert filled([members[name] for name in SMALL]) == list(SMALL.values())
        assert len(server.downloads) == 1

        server.downloads.clear()
        assert filled([members["big"]]) == [FILES["big"]]
        assert server.sent < 17.2 * MIB and len(server.downloads) <= 4  # A header and 3 parts.
        assert members["other"].read() == FILES["other"]


def test_a_failed_upload_leaves_the_old_object(server):
    url = server.url("a.pt2")
    for files in ({"a": b"first"}, SMALL):
        write_zip(url, entries(files))
        assert contents(url) == files
    with pytest.raises(KeyboardInterrupt), atomic_output(url) as out:
        out.write(b"half")
        raise KeyboardInterrupt
    server.refuse_uploads = True
    with pytest.raises(FileAccessError, match="a.pt2: cannot write"):
        write_zip(url, entries({"a": b"refused"}))
    assert server.get("a.pt2") == ours(SMALL)


@pytest.mark.slow
def test_a_multipart_upload_that_breaks_off_leaves_the_old_object(request):
    s3, big = request.getfixturevalue("s3_server"), {"a": bytes(120 * MIB)}
    url = s3.put("a.pt2", b"old")
    s3.refuse_uploads = True
    with pytest.raises(FileAccessError):
        write_zip(url, entries(big))
    assert s3.get("a.pt2") == b"old"
    s3.refuse_uploads = False
    write_zip(url, entries(big))
    assert filled([open_container(url).members["a"]]) == [big["a"]]


def test_missing_and_wrong_objects(server):
    with pytest.raises(MissingFileError, match="absent.pt2"):
        open_container(server.url("absent.pt2"))
    for data, kind in ((b"", "empty"), (b"<html>", "HTML"), (DATA[:MIB], "truncated")):
        with pytest.raises(NotAnArchiveError, match=kind):
            open_container(server.put("a.pt2", data))


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_without_ranges(http, lengths):
    http.ranges, http.lengths = False, lengths
    with open_container(http.put("a.pt2", DATA)) as container:
        http.downloads.clear()
        assert filled(list(container.members.values())) == list(FILES.values())
    assert http.downloads == []


def test_an_object_that_changes_while_open(http):
    members = open_container(http.put("a.pt2", DATA)).members
    http.put("a.pt2", flipped(DATA, 10 * MIB))
    with pytest.raises(FileAccessError, match="changed on the server"):
        filled([members["big"]])
    http.put("a.pt2", DATA[:MIB])
    with pytest.raises(FileAccessError, match="changed on the server"):
        members["big"].read()


def test_a_refusal_is_not_called_missing_and_shows_no_secret(http):
    http.status = 403
    with pytest.raises(FileAccessError, match="a.pt2: cannot read.*403") as caught:
        open_container(http.url("a.pt2?signature=hidden").replace("://", "://me:hidden@"))
    assert "hidden" not in str(caught.value)


def test_other_file_systems_upload_beside_and_rename(monkeypatch, tmp_path):
    fs, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    url = f"memory://{folder}/a.pt2"
    write_zip(url, entries(SMALL))

    def break_off(self, draft, path):
        raise ConnectionResetError("lost")

    monkeypatch.setattr("pt2kit.container.remote.failures.FIRST_WAIT", 0.001)
    monkeypatch.setattr(type(fs), "mv", break_off)
    with pytest.raises(FileAccessError, match="lost"):
        write_zip(url, [])
    assert contents(url) == SMALL and fs.find(folder) == [f"{folder}/a.pt2"]
    with pytest.raises(NotAnArchiveError, match="remote folder"):
        open_container(f"memory://{folder}")
    fs.rm(folder, recursive=True)


def test_a_missing_package_is_named(monkeypatch):
    with pytest.raises(FileAccessError, match="nonsense"):
        open_container("nonsense://a")
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(UnsupportedError, match="pip install s3fs"):
        open_container("s3://bucket/a")
    with pytest.raises(UnsupportedError, match="pip install gcsfs"):
        write_zip("gs://bucket/a", [])
