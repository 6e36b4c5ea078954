"""A program whose weights are ranges of a compiled build's blob."""

import io
import zipfile

import pytest
from container.zips import flipped, ours, theirs
from safety import specimens as s

import pt2kit
from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.archive.writer import Writer
from pt2kit.container import read_all
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.versions.releases import NEWEST

BLOB = "data/blob"


@pytest.fixture(scope="module")
def held():
    writer, blob, stored = Writer(NEWEST, is_explicit=False), b"", {}
    with Reader(io.BytesIO(s.archive("raw"))) as reader:
        model = reader.program("model").model
        for _, _, tensor in model.entries():
            stored[tensor.storage] = paths.part(BLOB, len(blob), tensor.storage.data.size)
            blob += read_all(tensor.storage.data).ljust(64, b"\0")
        writer.add_file(BLOB, blob)
        writer._add_program_in_build("model", model, stored)
        writer.write(out := io.BytesIO())
    return out.getvalue()


def _edited(data, member, old, new):
    files = s.unzipped(data)
    assert old in files[member]
    return ours({**files, member: files[member].replace(old, new)})


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_it_loads_as_the_same_program(held, method, mmap, tmp_path):
    assert not any("weights/" in name or name == s.PROGRAM for name in s.unzipped(held))
    path = tmp_path / "model.pt2"
    path.write_bytes(held if method is None else theirs(s.unzipped(held), method))
    assert s.saved(pt2kit.load(path, mmap=mmap)) == s.saved(s.load(s.archive("raw")))
    assert s.is_right(pt2kit.load_module(path, mmap=mmap))


def test_it_converts_to_an_ordinary_archive(held):
    converted = s.LOADERS["convert"](io.BytesIO(held), target="2.9")
    assert s.PROGRAM in s.unzipped(converted) and s.is_right(s.load(converted).module())


@pytest.mark.parametrize("loader", s.LOADERS)
def test_damage_to_the_blob_is_named(held, loader):
    data = flipped(held, held.index(s.unzipped(held)[f"archive/{BLOB}"]) + 1)
    with pytest.raises(CorruptArchiveError, match=f"{BLOB}.*CRC"):
        s.LOADERS[loader](io.BytesIO(data))


@pytest.mark.parametrize(
    ("location", "words"),
    [
        (b"blob@60+16", "overlap"),
        (b"blob@0+16", "overlap"),
        (b"blob@180+16", "has 192 bytes"),
        (b"blob@64+15", "needs 16 bytes"),
        (b"blob@-1+16", "missing"),
        (b"other@64+16", "missing"),
    ],
)
def test_a_range_must_be_its_own_and_inside_the_blob(held, location, words):
    with pytest.raises(CorruptArchiveError, match=words):
        s.load(_edited(held, s.WHOLE, b"blob@64+16", location))


def test_a_second_program_by_that_name_is_an_error(held):
    with pytest.raises(CorruptArchiveError, match="changed after it was saved"):
        s.load(ours({**s.unzipped(s.archive("raw")), **s.unzipped(held)}))


def test_a_feature_of_a_later_pt2kit_is_refused(held):
    data = _edited(held, s.MANIFEST, b'"needs":[', b'"needs":[{"code":"time travel"},')
    with pytest.raises(UnsupportedError, match="time travel.*Upgrade pt2kit"):
        s.load(data)
