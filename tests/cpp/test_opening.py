"""Opening from C: bytes, settings, pinned files, and the zips that tools leave."""

import hashlib
import io
import random
import subprocess
import warnings
import zipfile
from ctypes import byref, c_char, c_char_p, c_size_t

import pytest
import torch
from cpp import c_api
from cpp.building import SOURCES, needs_cmake
from cpp.c_api import Archive, Failed
from support import assert_same_values, export, members, mlp, saved

import pt2kit

pytestmark = needs_cmake
X = torch.linspace(-1, 1, 20).view(5, 4)


@pytest.fixture(scope="module")
def data():
    return saved(mlp(), cpp=True, extra_files={"notes/é.txt": "text", "empty": ""})


@pytest.fixture(scope="module")
def want():
    return [mlp().module()(X)]


@pytest.fixture
def path(tmp_path, data):
    (tmp_path / "a.pt2").write_bytes(data)
    return tmp_path / "a.pt2"


def digest_of(data):
    return hashlib.sha256(data).hexdigest()


def test_bytes_are_copied(data, want):
    own = bytearray(data)
    memory = (c_char * len(own)).from_buffer(own)
    archive = c_api.make(
        "open_bytes", memory, c_size_t(len(own)), None, c_size_t(0), kind="archive"
    )
    own[:] = bytes(len(own))
    session = c_api.Session(Archive(data), c_api.make("session_new", archive, kind="session"))
    assert_same_values(session(X), want)
    with pytest.raises(Failed, match="^damaged: The archive in memory: is not a zip"):
        c_api.make("open_bytes", None, c_size_t(0), None, c_size_t(0))


def test_the_struct_of_options_is_read(path):
    options = c_api.Options(b"meta", 1, 1, (c_char_p * 2)(b"model"), None)
    archive = c_api.make("open", str(path).encode(), byref(options), kind="archive")
    session = c_api.Session(None, c_api.make("session_new", archive, kind="session"))
    with pytest.raises(Failed, match="meta"):
        session.tensors("parameter")
    options.programs[0] = b"other"
    with pytest.raises(Failed, match="^input: .*No program 'other'"):
        c_api.make("open", str(path).encode(), byref(options))


@pytest.mark.parametrize("limit", ["members", "json_bytes", "nesting", "tensor_bytes"])
def test_a_limit_is_a_setting(path, limit):
    with pytest.raises(Failed, match=f"^limit: .*{limit}=0"):
        Archive(path, **{f"limits.{limit}": 0}).session()
    Archive(path, **{f"limits.{limit}": 2**64 - 1}).session()


@pytest.mark.parametrize(
    "setting",
    [
        "mmap=yes",
        "verify=2",
        "fast=",
        "limits.members=-1",
        "limits.nesting=1e3",
        "device=gpu",
        "sha256=",
        "sha256=abc",
        f"sha256={'g' * 64}",
    ],
)
def test_a_wrong_value_is_refused(path, setting):
    name, value = setting.split("=")
    with pytest.raises(Failed, match=f"^input: .*'{value}'"):
        Archive(path, **{name: value})


def test_the_digest_is_that_of_hashlib():
    chance = random.Random(0)
    for size in (*range(200), 100_003):
        content = chance.randbytes(size)
        with pytest.raises(Failed, match=f"^wrong_file: .*is {digest_of(content)}, not 0"):
            Archive(content, sha256="0" * 64)


def test_the_digest_is_the_same_without_the_processors_instructions(tmp_path):
    source = """
        #include "sha256.cpp"
        #include <cstdio>
        int main() {
          for (std::string text; text.size() < 256; text += char(255 - text.size()))
            std::puts(pt2kit::detail::sha256(text).c_str());
        }
    """
    command = ["g++", "-std=c++20", "-DPT2KIT_PORTABLE_SHA256", f"-I{SOURCES / 'src'}", "-xc++"]
    subprocess.run([*command, "-", "-o", tmp_path / "hash"], input=source, text=True, check=True)
    want = [digest_of(bytes(range(255, 255 - size, -1))) for size in range(256)]
    assert subprocess.check_output(tmp_path / "hash", text=True).split() == want


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"fast": True}, {"verify": False}])
def test_a_pinned_load_reads_only_what_it_checked(path, data, want, options):
    archive = Archive(path, sha256=digest_of(data), **options)
    with path.open("r+b") as file:
        file.write(bytes(len(data)))
    torch.testing.assert_close(archive.session()(X), want)
    assert (
        c_api.from_value(c_api.make("extra_file", archive.handle, "notes/é.txt".encode())) == "text"
    )
    for content in (data + b"\0", b""):
        path.write_bytes(content)
        with pytest.raises(Failed, match=f"^wrong_file: .*a.pt2: .*is {digest_of(content)}"):
            Archive(path, sha256=digest_of(data), **options)


def test_a_digest_may_be_spelled_as_python_takes_it(data, want):
    archive = Archive(data, sha256=f" SHA256:{digest_of(data).upper()}\n")
    assert_same_values(archive.session()(X), want)


def test_pinned_state_that_was_only_equal_stays_apart(planned):
    def counter():
        return export(lambda m, x: m.n.add_(x) * m.w, X, w=X + 1, buffers={"n": torch.zeros(5, 4)})

    path = planned({"a": counter(), "b": counter()})
    session = Archive(path, sha256=digest_of(path.read_bytes())).session()
    got = [session(X, program=name)[0] for name in "aab"]
    assert_same_values(got, [n * X * (X + 1) for n in (1, 2, 1)])


def repacked(data, spell=lambda name: f"archive/{name}", more=(), zip64=False, comment=b""):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        archive.comment = comment
        for name, content in [*((spell(n), c) for n, c in members(data).items()), *more]:
            info = zipfile.ZipInfo(name)
            info.compress_type = zipfile.ZIP_STORED if content else zipfile.ZIP_DEFLATED
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(content)
    return out.getvalue()


LITTER = [
    "__MACOSX/archive/._archive_format",
    "__MACOSX/archive_format",
    "__MACOSX/archive/pt2kit/plan.msgpack",
    "archive/extra/.DS_Store",
    "archive/extra/.DS_Store",
    "archive\\extra\\notes\\._é.txt",
]
FOLDERS = ["/", "./", "archive/", "archive/extra/", "archive\\extra\\notes\\", "archive/"]
ZIPS = {
    "backslashes": lambda d: repacked(d, lambda n: f"archive/{n}".replace("/", "\\")),
    "dots and doubled slashes": lambda d: repacked(d, lambda n: f"./a/./{n}".replace("a/", "a//")),
    "no root": lambda d: repacked(d, lambda n: n),
    "a deep root": lambda d: repacked(d, lambda n: f"Downloads/model 1/archive/{n}"),
    "litter": lambda d: repacked(d, more=[(name, b"litter") for name in LITTER]),
    "folders": lambda d: repacked(d, more=[(name, b"") for name in FOLDERS]),
    "code page 437": lambda d: repacked(d, lambda n: "a/" + n.replace("é", "?")).replace(
        b"notes/?", b"notes/\x82"
    ),
    "zip64 and a comment": lambda d: repacked(d, zip64=True, comment=b"PK\5\6" + bytes(1000)),
    "an archive among the extra files": lambda d: repacked(
        d,
        more=[
            (f"archive/extra/old/{n}", b"pt2") for n in ("archive_format", "pt2kit/plan.msgpack")
        ],
    ),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("kind", ZIPS)
def test_a_zip_reads_as_it_does_in_python(path, data, want, kind, mmap):
    path.write_bytes(ZIPS[kind](data))
    archive = Archive(path, mmap=mmap)
    assert_same_values(archive.session()(X), want)
    names = c_api.listed("extra_file", archive.handle)
    files = {
        n.decode(): c_api.from_value(c_api.make("extra_file", archive.handle, n)) for n in names
    }
    assert files == dict(pt2kit.load_module(path).extra_files) and "notes/é.txt" in files


def test_any_name_is_kept_skipped_or_refused_as_in_python(data):
    chance, outcomes = random.Random(0), set()
    parts = [
        b"/",
        b"/",
        b"\\",
        b".",
        b"..",
        b"._",
        b"a",
        b"__MACOSX",
        b".DS_Store",
        b"EMPTY",
        b"\0",
    ]
    parts += [
        b"\xc3\xa9",
        b"\x82",
        b"\xc0\xaf",
        b"\xed\xa0\x80",
        b"\xf0\x9f\x98\x80",
        b"\xff",
        b"c:",
    ]
    template = repacked(data, more=[("archive/extra/" + "?" * 40, b"")])
    for _ in range(400):
        name = chance.choice([b"archive/extra/"] * 4 + [b""])
        name += b"".join(chance.choices(parts, k=chance.randint(1, 3)))
        name = (b"./" * 27 + name)[-54:] if len(name) % 2 == 0 else (b"./" * 27 + b"/" + name)[-54:]
        content = template.replace(b"archive/extra/" + b"?" * 40, name)
        try:
            with pt2kit.open(io.BytesIO(content)) as archive:
                theirs = sorted(name.encode() for name in archive.extra_files)
        except pt2kit.Pt2Error:
            theirs = []
        try:
            own = c_api.listed("extra_file", Archive(content).handle)
        except Failed:
            own = []
        assert own == theirs, name
        outcomes.add(len(own))
    assert outcomes == {0, 2, 3}


def test_a_member_whose_name_was_damaged_into_litter_is_missed(data):
    whole = repacked(data, more=[("archive/extra/,_a", b"1")])
    start, _, rest = whole.rpartition(b",_a")
    with pytest.raises(Failed, match="^damaged: .*disagrees with the zip index"):
        Archive(start + b"._a" + rest)
