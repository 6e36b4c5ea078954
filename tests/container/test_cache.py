"""``cache_dir``: what is fetched, what is reused, and what survives damage, kills and pruning."""

import base64
import email.utils
import errno
import gc
import hashlib
import inspect
import io
import json
import os
import shutil
import stat
import subprocess
import sys
import time
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from cli.shell import command, error_of
from container.zips import MIB, flipped, noise, ours
from safetensors.torch import save
from servers import http_server, s3_server  # noqa: F401
from support import saved, stock_saved

import pt2kit
from pt2kit.container import open_container, read_all, whole_file
from pt2kit.container.cache import download
from pt2kit.container.cache.folder import Cache
from pt2kit.container.pinning import pin_of
from pt2kit.container.remote import failures
from pt2kit.errors import (
    CorruptArchiveError,
    FileAccessError,
    FilePermissionError,
    NotAnArchiveError,
    WrongFileError,
)

X = torch.ones(2, 512)
LAYER = 513 * 512 * 4
A, B, C = (ours({"weight": noise(MIB, seed)}) for seed in range(3))
WORKERS = [sys.executable, str(Path(__file__).with_name("cache_workers.py"))]
posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork, modes and shared locks")


@pytest.fixture
def http(request):
    return request.getfixturevalue("http_server")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("PT2KIT_CACHE_DIR", str(tmp_path / "cache"))
    return Cache(str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def programs():
    """A base model, and a version of it with one other layer."""
    torch.manual_seed(0)
    base = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    tuned = torch.nn.Sequential(*base[:3], torch.nn.Linear(512, 512), *base[4:])
    return [torch.export.export(model, (X,)) for model in (base, tuned)]


def digest(data):
    return hashlib.sha256(data).hexdigest()


def fetched(url, sha256=None):
    with open_container(url, pin=pin_of(sha256, None)) as container:
        return read_all(container.source)


def held(cache):
    return [entry.sha256 for entry in cache.entries()]


@pytest.mark.parametrize("store", ["http_server", "s3_server"])
def test_a_restart_fetches_nothing_and_a_new_version_is_noticed(request, store):
    server = request.getfixturevalue(store)
    url = server.put("a.pt2", A)
    server.downloads.clear()
    assert fetched(url) == A and server.sent == len(A)
    server.downloads.clear()
    assert fetched(url) == A and server.downloads == [0]
    server.put("a.pt2", B)
    assert fetched(url) == B


def test_a_pinned_archive_loads_while_its_server_is_down(http, programs):
    url = http.put("a.pt2", data := saved(programs[0]))
    first = pt2kit.load_module(url)(X)
    http.forget()
    http.status = 503
    assert pt2kit.load_module(http.url("mirror"), sha256=digest(data))(X).equal(first)
    assert http.requests == []
    with pytest.raises(FileAccessError, match="503"):
        pt2kit.load_module(url)


def test_nothing_is_cached_unless_asked(http, programs, cache, monkeypatch, tmp_path):
    url = http.put("a.pt2", saved(programs[0]))
    pt2kit.load_module(url, cache_dir=False)
    monkeypatch.delenv("PT2KIT_CACHE_DIR")
    pt2kit.load_module(url)
    assert held(cache) == []
    for wrong, error in ((True, TypeError), ("s3://bucket/cache", ValueError)):
        with pytest.raises(error, match="cache_dir must be"):
            pt2kit.load_module(url, cache_dir=wrong)


def test_every_call_that_reads_uses_its_cache_dir(http, programs, cache, monkeypatch):
    monkeypatch.delenv("PT2KIT_CACHE_DIR")
    url = http.put("a.pt2", data := saved(programs[0], examples=True))
    weights = http.put("w.safetensors", checkpoint := save(programs[1].state_dict))
    options = {"cache_dir": cache.path.parent}
    loaders = (pt2kit.load, pt2kit.load_pt2, pt2kit.load_module, pt2kit.load_modules, pt2kit.open)
    tools = (pt2kit.check, pt2kit.verify, pt2kit.draw, pt2kit.fingerprint, pt2kit.is_pt2_package)
    for call in (*loaders, *tools, pt2kit.canonical_form, pt2kit.compare):
        assert call(url, **options)
    for call in (pt2kit.convert, pt2kit.export_weights, pt2kit.record):
        call(url, io.BytesIO(), **options)
    pt2kit.diff(url, url, **options)
    pt2kit.merge([url], io.BytesIO(), **options)
    pt2kit.set_extra(url, io.BytesIO(), "a", "b", **options)
    pt2kit.replace_weights(url, weights, io.BytesIO(), **options)
    saved(programs[0], weights=weights, **options)
    assert http.sent == len(data) + len(checkpoint)

    calls = [getattr(home, name) for home in (pt2kit, pt2kit.distributed) for name in home.__all__]
    calls = [call for call in calls if inspect.isfunction(call) or "Reader" in call.__name__]
    taken = {call: inspect.signature(call).parameters for call in calls}
    lacking = [c for c, has in taken.items() if "storage_options" in has and "cache_dir" not in has]
    assert lacking == [pt2kit.export, pt2kit.distributed.save]  # They read no archive.


def test_a_destination_is_never_cached(http, programs, cache):
    url = http.put("a.pt2", saved(programs[0]))
    pt2kit.convert(io.BytesIO(saved(programs[1])), url)
    assert held(cache) == []


def deflated(program):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(program))) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED, 1)
    return out.getvalue()


@pytest.mark.parametrize(
    "write",
    [saved, stock_saved, deflated, lambda program: saved(program, target="2.7")],
    ids=["ours", "stock", "deflated", "2.7"],
)
def test_a_pinned_version_costs_its_difference(http, programs, write):
    base, tuned = map(write, programs)
    fetched(http.put("base.pt2", base))
    http.forget()
    assert fetched(http.put("tuned.pt2", tuned), digest(tuned)) == tuned
    assert http.sent < LAYER + MIB / 4


@pytest.mark.parametrize("told_by", ["the archive", "Repr-Digest", "X-Linked-ETag", "nothing"])
def test_an_unpinned_version_does_so_if_its_digest_is_told(http, programs, told_by):
    fetched(http.put("a.pt2", saved(programs[0])))
    tuned = saved(programs[1], digest=told_by == "the archive")
    standard = f"sha-256=:{base64.b64encode(hashlib.sha256(tuned).digest()).decode()}:"
    values = {"Repr-Digest": standard, "X-Linked-ETag": f'"{digest(tuned)}"'}
    http.headers = {told_by: values[told_by]} if told_by in values else {}
    http.forget()
    assert fetched(http.put("a.pt2", tuned)) == tuned
    assert http.sent >= len(tuned) if told_by == "nothing" else http.sent < LAYER + MIB / 4


def test_an_archive_with_its_digest_is_an_ordinary_one_and_rewrites_keep_that(programs, tmp_path):
    def has_digest():
        data = path.read_bytes()
        return zipfile.ZipFile(path).comment == f"pt2kit sha256:{digest(data[:-64])}".encode()

    pt2kit.save(programs[0], path := tmp_path / "a.pt2", digest=True)
    assert has_digest() and pt2kit.verify(path).ok
    assert torch.export.load(path).module()(X).equal(pt2kit.load_module(path)(X))
    pt2kit.set_extra(path, path, "a", "b")
    pt2kit.replace_weights(path, io.BytesIO(save(programs[1].state_dict)), path)
    pt2kit.merge([path], path)
    assert has_digest()
    for flag, expected in (("--no-digest", False), ("--strip", False), ("--digest", True)):
        command("convert", path, path, flag)
        assert has_digest() == expected


@pytest.mark.parametrize("is_pinned", [True, False])
def test_an_equal_crc_never_stands_for_equal_bytes(http, is_pinned):
    # Bytes that are followed by their own CRC always have the same CRC.
    old, new = (
        data + zlib.crc32(data).to_bytes(4, "little") for data in (noise(MIB, 1), noise(MIB, 2))
    )
    assert zlib.crc32(old) == zlib.crc32(new)
    fetched(http.put("a.pt2", ours({"weight": old})))
    url = http.put("a.pt2", data := ours({"weight": new}))
    assert fetched(url, digest(data) if is_pinned else None) == data


def test_a_limit_that_is_no_number_is_refused_before_any_request(http, monkeypatch):
    monkeypatch.setenv("PT2KIT_CACHE_DIR_MB", "1GB")
    with pytest.raises(ValueError, match="whole number of megabytes"):
        fetched(http.put("a.pt2", A))
    assert http.sent == 0


def test_a_wrong_pin_keeps_nothing(http, cache):
    with pytest.raises(WrongFileError, match=f"is {digest(A)}, not {digest(B)}"):
        fetched(http.put("a.pt2", A), digest(B))
    assert held(cache) == []


@pytest.mark.parametrize("ranges", [True, False])
def test_what_is_no_sound_archive_is_blamed_and_not_kept(http, programs, cache, ranges):
    http.ranges = ranges
    data = saved(programs[0])
    for wrong, error in (
        (flipped(data, 3 * MIB), CorruptArchiveError),
        (b"<html>", NotAnArchiveError),
    ):
        with pytest.raises(error):
            pt2kit.load_module(http.put("a.pt2", wrong))
        assert "a.pt2" in error_of("fetch", http.url("a.pt2"))
        assert not pt2kit.verify(http.url("a.pt2")).ok and held(cache) == []


@pytest.mark.parametrize("is_pinned", [True, False])
@pytest.mark.parametrize("damage", [lambda data: flipped(data, len(data) // 2), lambda _: b""])
def test_damage_to_any_file_of_the_cache_is_made_good(http, cache, damage, is_pinned):
    url = http.put("a.pt2", A)
    fetched(url)
    for path in [path for path in cache.path.iterdir() if path.stat().st_size]:
        path.chmod(0o600)
        path.write_bytes(damage(path.read_bytes()))
        assert fetched(url, digest(A) if is_pinned else None) == A
    assert [Path(entry.path).read_bytes() for entry in cache.entries()] == [A]


def test_a_date_alone_tells_versions_apart_even_backwards(http):
    http.tags = http.ranges = False
    for data, year in ((A, 2002), (B, 2001)):
        http.headers = {"Last-Modified": f"Mon, 01 Jan {year} 00:00:00 GMT"}
        assert fetched(http.put("a.pt2", data)) == data
        http.forget()
        assert fetched(http.url("a.pt2")) == data and (len(http.requests), http.sent) == (1, 0)


def test_without_a_version_it_is_fetched_each_time(http, cache):
    http.tags = False
    for data in (A, B, B):
        assert fetched(http.put("a.pt2", data)) == data
    assert held(cache) == [digest(B), digest(A)]


def test_a_redirect_to_another_file_with_the_same_tag(http):
    http.headers = {"ETag": '"by date and size"'}
    for name, data in (("v1", A), ("v2", B)):
        moved = (302, {"Location": http.put(name, data)})
        http.mishap = lambda _, asked, moved=moved: moved if "latest" in asked.path else None
        assert fetched(http.url("latest")) == data


def test_a_url_that_is_signed_anew_is_the_same_and_leaves_no_secret(http, cache):
    url = http.put("a.pt2", A).replace("://", "://me:hidden@")
    for number in (1, 2):
        assert fetched(f"{url}?X-Amz-Date={number}&X-Amz-Signature=hidden{number}") == A
    assert http.sent == len(A)
    assert fetched(f"{url}?id=2") == A and http.sent == 2 * len(A)
    assert not any(b"hidden" in path.read_bytes() for path in cache.path.iterdir())


@pytest.mark.parametrize("meanwhile", ["nothing", "damage", "a new version"])
def test_an_interrupted_download_resumes(http, cache, meanwhile):
    data = noise(7 * MIB)
    url = http.put("w", data)
    cut = {2: lambda out, body: out.write(body[: 5 * MIB])}
    http.mishap = lambda number, _: cut.get(number, 503 if number > 2 else None)
    with pytest.raises(FileAccessError, match="503"):
        whole_file(url)
    (partial,) = (Path(entry.path) for entry in cache.entries())
    if meanwhile == "damage":
        partial.write_bytes(flipped(partial.read_bytes(), 2 * MIB))
    elif meanwhile == "a new version":
        http.put("w", data := noise(7 * MIB, 1))
    http.mishap = lambda *_: None
    http.forget()
    with whole_file(url) as file:
        assert read_all(file) == data and held(cache) == [digest(data)]
    assert http.sent // MIB == {"nothing": 2, "damage": 3, "a new version": 7}[meanwhile]


def test_the_least_recently_used_goes_first(http, cache, monkeypatch):
    monkeypatch.setenv("PT2KIT_CACHE_DIR_MB", "3")
    urls = [http.put(digest(data), data) for data in (A, B, C)]
    fetched(urls[0]), fetched(urls[1])
    for note in cache.path.glob("*.note"):
        os.utime(note, (1, 1))
    fetched(urls[0]), fetched(urls[2])
    assert set(held(cache)) == {digest(A), digest(C)}
    monkeypatch.setenv("PT2KIT_CACHE_DIR_MB", "0")
    assert fetched(urls[1]) == B and held(cache) == [digest(B)]


@posix
def test_an_entry_stays_while_it_is_open_or_mapped(http, programs, cache):
    url = http.put("a.pt2", saved(programs[0]))
    with pt2kit.open(url):
        assert cache.prune(0) == []
    module = pt2kit.load_module(url, mmap=True)
    assert cache.prune(0) == [] and module(X).equal(programs[0].module()(X))
    del module
    gc.collect()
    assert len(cache.prune(0)) == 1
    assert {path.suffix for path in cache.path.iterdir()} == {".lock"}


@posix
def test_the_cache_is_private(http, cache, monkeypatch):
    cache.path.chmod(0o777)
    fetched(url := http.put("a.pt2", A))
    paths = (cache.path.parent, cache.path, *cache.path.iterdir())
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)
    if os.geteuid() == 0:
        os.chown(cache.path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(FilePermissionError, match="other users can change it"):
        fetched(url)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_leaves_the_cache_sound(http, cache, is_foreseen, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fetched(http.put("a.pt2", A))
    url = http.put("b.pt2", large := ours({"weight": noise(3 * MIB)}))
    with monkeypatch.context() as full:
        if is_foreseen:
            usage = shutil.disk_usage(cache.path)._replace(free=0)
            full.setattr(shutil, "disk_usage", lambda _: usage)
        else:
            full.setattr(download, "write_fully", fail)
        with pytest.raises(FileAccessError, match="cannot use the cache.*Free some space"):
            fetched(url)
    assert held(cache) == [digest(A)] and fetched(url) == large


@posix
def test_a_disk_with_room_for_one_version_takes_the_next(http, programs, cache, monkeypatch):
    def disk_usage(_, usage=shutil.disk_usage(cache.path)):  # noqa: B008
        return usage._replace(free=8 * MIB - sum(entry.bytes for entry in cache.entries()))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for data in map(saved, programs):
        assert fetched(http.put("a.pt2", data), digest(data)) == data
        assert held(cache) == [digest(data)]


def test_a_pinned_local_file_is_shared_and_still_checked(cache, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(A)
    assert fetched(path) == A and held(cache) == []
    assert fetched(path, digest(A)) == A and held(cache) == [digest(A)]
    path.write_bytes(B)
    with pytest.raises(WrongFileError):
        fetched(path, digest(A))


@posix
@pytest.mark.parametrize("pins", [[""] * 8, [digest(A)] * 8, ["", digest(A)] * 4])
def test_eight_workers_fetch_one_copy_and_map_one_file(http, pins):
    http.delay = 0.02
    files = subprocess.check_output([*WORKERS, "together", http.put("a.pt2", A), *pins]).split()
    assert (len(files), len(set(files)), http.sent) == (8, 1, len(A))


@posix
@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_kills_leave_no_wrong_load(http, count, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for number, path in enumerate(paths):
        path.write_bytes(ours({"shared": noise(MIB, 9), "own": noise(2 * MIB, number)}))
    http.tag_of = lambda data: f'"{zlib.crc32(data[MIB : MIB + 9999])}"'
    killed = json.loads(
        subprocess.check_output([*WORKERS, "kills", http.url("a.pt2"), str(count), *paths])
    )
    print(killed)
    assert sum(killed.values()) == count and killed["download"]


def test_the_commands(http, programs, tmp_path, monkeypatch):
    monkeypatch.delenv("PT2KIT_CACHE_DIR")
    url = http.put("a.pt2", data := saved(programs[0]))
    flag = ("--cache-dir", tmp_path / "other")
    assert "--cache-dir" in error_of("fetch", url) and "Only a URL" in error_of("fetch", "a", *flag)
    assert "SHA-256" in error_of("fetch", url, "--sha256", digest(A), *flag)
    monkeypatch.setattr("pt2kit.cli.terminal.BAR_DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    result = command("fetch", url, *flag, terminal=True)
    assert Path(result.out.strip()).read_bytes() == data and "Fetching" in result.err
    http.forget()
    for line in (["inspect"], ["verify"], ["run"], ["extra", "list"], ["fetch"]):
        command(*line, url, *flag)
    assert http.sent == 0 and "PT2KIT_CACHE_DIR" not in os.environ
    assert url in command("cache", *flag).out
    assert [entry["sha256"] for entry in command("cache", "list", "--json", *flag).json] == [
        digest(data)
    ]
    assert len(command("cache", "--json", "list", *flag).json) == 1
    assert command("cache", "prune", "--max-size", "1GB", "--json", *flag).json == []
    assert "removed 1 file" in command("cache", *flag, "prune", "--all").out


def dated_as_by_nginx(http, seconds):
    http.headers["Last-Modified"] = email.utils.formatdate(seconds, usegmt=True)
    http.tag_of = lambda data: f'"{int(seconds):x}-{len(data):x}"'


def test_a_second_upload_within_the_second_of_the_first_is_noticed(http):
    def upload(data):
        dated_as_by_nginx(http, time.time())
        return http.put("m.pt2", data)

    time.sleep(1 - time.time() % 1)
    assert fetched(upload(A)) == A
    assert fetched(upload(B)) == B
    http.forget()
    assert fetched(http.url("m.pt2")) == B and http.sent == 0


def test_the_date_of_a_reproducible_build_is_no_version(http):
    dated_as_by_nginx(http, 1)
    assert fetched(http.put("m.pt2", A)) == A
    assert fetched(http.put("m.pt2", B)) == B


def test_files_with_equal_dates_behind_one_redirect_are_told_apart(http):
    dated_as_by_nginx(http, 1.7e9)
    for name, data in {"a": A, "b": B}.items():
        http.put("get", data)
        moved = 302, {"Location": f"/get?v={name}"}
        http.mishap = lambda _, handler, moved=moved: moved if handler.path == "/latest" else None
        assert fetched(http.url("latest")) == data


def test_verify_checks_the_servers_own_bytes(http, programs):
    base, tuned = (saved(program, digest=True) for program in programs)
    fetched(http.put("base.pt2", base))
    shared = programs[0].state_dict["0.weight"].detach().numpy().tobytes()
    at = tuned.index(shared) + 5
    url = http.put("tuned.pt2", tuned[:at] + bytes([tuned[at] ^ 1]) + tuned[at + 1 :])
    assert fetched(url) == tuned
    assert not pt2kit.verify(url).ok
    assert "weight_0" in command("verify", url, status=1).out
    with pytest.raises(FileNotFoundError):
        pt2kit.verify(http.url("absent.pt2"), sha256=digest(base))
    http.forget()
    assert pt2kit.verify(http.url("base.pt2"), sha256=digest(base)).ok and http.sent == 0


def test_a_refused_download_leaves_the_last_good_version(http, cache, monkeypatch):
    monkeypatch.setenv("PT2KIT_CACHE_DIR_MB", "2")
    fetched(url := http.put("m.pt2", A))
    http.put("m.pt2", B)
    with pytest.raises(WrongFileError):
        fetched(url, digest(C))
    assert [entry.sha256 for entry in cache.entries()] == [digest(A)]
