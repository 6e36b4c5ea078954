import contextlib
import gzip
import io
import pickle
import random
import struct
import tarfile
import zipfile

import pytest
from container.zips import MIB, filled, flipped, noise, opened, ours, patched, theirs

from pt2kit.container import Window, read_all
from pt2kit.errors import (
    CorruptArchiveError,
    LimitError,
    NotAnArchiveError,
    Pt2Error,
    UnsupportedError,
)
from pt2kit.limits import Limits

CENTRAL = b"PK\x01\x02"
READERS = {
    "read": lambda member: member.read(),
    "chunks": read_all,
    "check": lambda member: member.check(),
    "window": lambda member: read_all(Window(member, 0, 1)),
    "read_into": lambda member: filled([member]),
}


def tar():
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        info = tarfile.TarInfo("model.pt2")
        info.size = len(data := ours({"a": b"1"}))
        archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


IMPOSTORS = {
    "empty": b"",
    "truncated": ours({"a": b"1"})[:-1],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "legacy": pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2),
    "Python pickle": pickle.dumps({}, 4),
    "safetensors": struct.pack("<Q", 0x280) + b'{"w":{"dtype":"F32"',
    "ONNX": b"\x08\x09\x12\x07pytorch\x1a\x052.9.0",
    "ExecuTorch": b"\x1c\0\0\0ET12" + bytes(20),
    "GGUF": b"GGUF\x03\0\0\0",
    "gzip": gzip.compress(ours({"a": b"1"}), 0, mtime=0),
    "tar file": tar(),
    "starts with b'hello": b"hello",
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_other_files_are_named(kind):
    with pytest.raises(NotAnArchiveError, match=kind):
        opened(IMPOSTORS[kind])


def test_every_truncation_is_noticed_even_at_the_end_of_an_inner_zip():
    data = ours({"inner.pt": ours({"a": b"1"}), "b": b"2"})
    for size in range(1, len(data)):
        with pytest.raises(NotAnArchiveError, match="truncated"):
            opened(data[:size])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_every_read_notices_a_flipped_bit(reader, method):
    data = flipped(theirs({"weights": noise(5000), "sound": b"ok"}, method), 3000)
    members = opened(data).members
    for _ in range(2):
        with pytest.raises(CorruptArchiveError, match="'weights'.*CRC"):
            READERS[reader](members["weights"])
    READERS[reader](members["sound"])
    READERS[reader](opened(data, verify=False).members["weights"])


def test_the_last_chunk_of_a_damaged_member_never_comes():
    chunks = opened(flipped(ours({"a": bytes(2 * MIB)}), 100)).members["a"].chunks()
    assert len(next(chunks)) == MIB
    with pytest.raises(CorruptArchiveError):
        next(chunks)


def test_a_check_is_remembered():
    with opened(ours({"read": b"1", "checked": b"2"})) as container:
        container.members["read"].read()
        container.members["checked"].check()
    for member in container.members.values():
        member.check()  # It would fail if it touched the closed file.


@pytest.mark.parametrize(
    "names",
    [["../a"], ["a\\..\\b"], ["/a"], ["\\a"], ["C:\\a"], ["a\0b"], ["a", "A"], ["a/b", "a\\b"]],
    ids=repr,
)
def test_dangerous_names(names):
    with pytest.raises(CorruptArchiveError, match="name"):
        opened(theirs(dict.fromkeys(names, b"")))


def test_members_that_overlap():
    data = theirs({"a": b"1234", "b": b"1234"})
    with pytest.raises(CorruptArchiveError, match="overlaps"):
        opened(patched(data, data.rindex(CENTRAL) + 42, bytes(4)))
    longer_extra = patched(data, 28, b"\x01")
    with pytest.raises(CorruptArchiveError, match="'a'.*overlaps"):
        opened(longer_extra, verify=False).members["a"].read()


@pytest.mark.parametrize("offset", [0, 6, 8, 14, 18, 22, 26, 30])
def test_a_header_that_disagrees_with_the_index(offset):
    member = opened(flipped(theirs({"a": b"1234"}), offset), verify=False).members["a"]
    with pytest.raises(CorruptArchiveError, match="'a'.*disagrees"):
        member.read()


def test_encryption_and_other_methods():
    data = theirs({"a": b"1"})
    with pytest.raises(UnsupportedError, match="'a' is encrypted"):
        opened(flipped(data, data.index(CENTRAL) + 8))
    with pytest.raises(UnsupportedError, match="method 12"):
        opened(theirs({"a": b"1"}, zipfile.ZIP_BZIP2))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("size", [4999, 5001, 1 << 31])
def test_a_deflated_member_that_lies_about_its_size(reader, size):
    data, lie = theirs({"a": bytes(5000)}, zipfile.ZIP_DEFLATED), struct.pack("<L", size)
    data = patched(patched(data, 22, lie), data.index(CENTRAL) + 24, lie)
    with pytest.raises(CorruptArchiveError, match="'a'.*declare"):
        READERS[reader](opened(data).members["a"])


@pytest.mark.parametrize(("limit", "needed"), [("members", 2), ("json_bytes", 2 * 47)])
def test_limits_on_the_index(limit, needed):
    data = ours({"a": b"", "b": b""})
    opened(data, limits=Limits(**{limit: needed}))
    with pytest.raises(LimitError, match=limit):
        opened(data, limits=Limits(**{limit: needed - 1}))


def test_the_limit_on_inflation_counts_inner_zips_together():
    inner = theirs({"zeros": bytes(33 * MIB)}, zipfile.ZIP_DEFLATED)
    data = theirs({"a": inner, "b": inner})
    members = opened(data).members
    members["a"].nested()
    with pytest.raises(LimitError, match="'b'.*inflation_ratio"):
        members["b"].nested()
    for member in opened(data, limits=Limits(inflation_ratio=1100)).members.values():
        member.nested()


FILES = {"m/a": noise(40), "m/text": b"abc" * 50, "m/empty": b"", "m/in": ours({"x": b"inner"})}
SAMPLES = {
    "ours": ours(FILES),
    "deflated": theirs(FILES, zipfile.ZIP_DEFLATED),
    "zip64": theirs(FILES, zip64=True),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_flip_in_any_byte_gives_an_error_or_the_right_data(sample):
    data, rng = SAMPLES[sample], random.Random(0)
    for offset in range(len(data)):
        for bit in rng.sample(range(8), 3):
            with contextlib.suppress(Pt2Error):
                members = opened(flipped(data, offset, bit)).members
                assert {name: member.read() for name, member in members.items()} == FILES


@pytest.mark.parametrize("sample", SAMPLES)
def test_unverified_garbage_raises_only_our_errors(sample):
    rng = random.Random(1)
    for _ in range(1500):
        data = SAMPLES[sample]
        for _ in range(rng.randint(1, 3)):
            junk = rng.choice([b"\xff" * 4, bytes(4), b"\xff" * 8, rng.randbytes(2)])
            data = patched(data, rng.randrange(len(data)), junk)
        with contextlib.suppress(Pt2Error):
            members = list(opened(data, verify=False).members.values())
            filled(members)
            for member in members[::-1]:
                filled(list(member.nested().values()))
