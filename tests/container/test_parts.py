import zipfile

import pytest
from container.zips import MIB, filled, flipped, noise, opened, ours, theirs

from pt2kit.container import members as member_module
from pt2kit.container import open_container, read_all
from pt2kit.container.mapping import map_file
from pt2kit.errors import CorruptArchiveError

BLOB = noise(10 * MIB)
FILES = {"first": b"abc", "blob": BLOB}
RANGES = [(0, 64), (64, 0), (64, 9 * MIB), (len(BLOB) - 3, 3)]
EXPECTED = [BLOB[start : start + size] for start, size in RANGES]


def parts(container):
    return [container.members["blob"].part(*span) for span in RANGES]


@pytest.mark.parametrize("form", ["stored", "deflated", "folder"])
def test_a_part_reads_like_a_member(form, tmp_path):
    if form == "folder":
        (tmp_path / "blob").write_bytes(BLOB)
        container = open_container(tmp_path)
    else:
        container = opened(ours(FILES) if form == "stored" else theirs(FILES, zipfile.ZIP_DEFLATED))
    with container:
        assert filled(parts(container)) == EXPECTED
        assert [part.read() for part in parts(container)] == EXPECTED
        assert [read_all(part) for part in parts(container)] == EXPECTED
        assert parts(container)[2].part(1, 2).read() == BLOB[65:67]


def test_a_part_can_be_mapped(tmp_path):
    (tmp_path / "a").write_bytes(ours(FILES))
    with open_container(tmp_path / "a") as container:
        mapped = map_file(container)
        mapped.check(parts(container))
        assert [mapped.view(part) for part in parts(container)] == [*EXPECTED[:3], None]


def test_a_deflated_member_is_inflated_once_and_only_when_a_part_is_read(monkeypatch):
    calls, inflate = [], member_module.inflate
    monkeypatch.setattr(member_module, "inflate", lambda *args: calls.append(1) or inflate(*args))
    found = parts(opened(theirs(FILES, zipfile.ZIP_DEFLATED), verify=False))
    assert not calls
    assert filled(found) == EXPECTED and len(calls) == 1


def test_the_crc_of_the_whole_guards_each_part(tmp_path):
    (tmp_path / "a").write_bytes(flipped(ours(FILES), 5 * MIB))
    with open_container(tmp_path / "a") as container:
        first = parts(container)[0]
        for read in (
            first.read,
            lambda: filled([first]),
            lambda: map_file(container).check([first]),
        ):
            with pytest.raises(CorruptArchiveError, match="'blob'.*CRC"):
                read()


@pytest.mark.parametrize("span", [(0, 4), (3, 1), (-1, 1), (1, -1)])
def test_a_part_lies_inside_its_member(span):
    with pytest.raises(CorruptArchiveError, match="'first'.*has 3 bytes"):
        opened(ours(FILES)).members["first"].part(*span)
