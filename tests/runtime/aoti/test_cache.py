"""What the cache of native code keeps, and for how long."""

import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compiled_models import Net, assert_runs_like, edited, needs_compiler, net_package
from runtime.aoti.watched import Watched, X, inside_package
from support import TORCH

import pt2kit
from pt2kit.runtime.aoti import cache as extraction
from pt2kit.runtime.cache_entries import Lease, trim

pytestmark = needs_compiler
needs_blob = pytest.mark.skipif(TORCH < (2, 10), reason="keeps the weights in the library")

KILLED_WHILE_LOADING = """
import os, signal, sys, torch, pt2kit
from runtime.aoti.watched import X

first = pt2kit.load_modules(sys.argv[1], "aoti")
first["model"](X)
if not (worker := os.fork()):
    first.new_session()["model"](X)
    os._exit(0)
assert os.waitpid(worker, 0)[1] == 0
torch._C._aoti.AOTIModelPackageLoader = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
first.new_session()["model"](X)
"""


def files_with_weights(folder):
    weight = Watched().layer.bias.numpy().tobytes()
    files = (path for path in folder.rglob("*") if not path.is_symlink() and path.is_file())
    return [path for path in files if weight in path.read_bytes()]


def assert_runs(module):
    torch.testing.assert_close(module(X), Watched()(X), check_device=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux loads a file that has no name")
def test_neither_a_killed_process_nor_its_worker_leaves_weights(cache, tmp_path):
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", KILLED_WHILE_LOADING, inside_package()]
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    assert not files_with_weights(tmp_path)
    left = set(cache.iterdir())
    assert_runs(pt2kit.aoti_load_package(inside_package()))
    assert left and left.isdisjoint(cache.iterdir())


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("takes_folders", [True, False])
def test_no_file_has_the_weights_once_the_code_is_loaded(
    has_links, takes_folders, cache, tmp_path, monkeypatch
):
    package, load = inside_package(), extraction.load_code
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if not has_links:
        monkeypatch.setattr(extraction, "_DESCRIPTORS", str(tmp_path / "absent"))
    if not takes_folders:
        monkeypatch.setattr(
            extraction, "load_code", lambda f, *rest: None if os.path.isdir(f) else load(f, *rest)
        )
    first = pt2kit.load_modules(package, "aoti")
    assert_runs(first["model"])
    assert not files_with_weights(tmp_path)
    shutil.rmtree(cache)
    assert_runs(first.new_session()["model"])
    assert not files_with_weights(tmp_path)
    del first
    gc.collect()
    assert not list(cache.iterdir())


def test_what_the_last_release_kept_is_removed_and_nothing_else(cache):
    cache.mkdir(parents=True, mode=0o700)
    (cache / ("a" * 40) / "archive").mkdir(parents=True)
    for name in ("a" * 40 + "/archive/m.so", "b" * 40 + ".pt2", "tmp1234abcd.partial", "notes"):
        (cache / name).write_bytes(Watched().layer.bias.numpy().tobytes())
    pt2kit.aoti_load_package(net_package())
    assert files_with_weights(cache) == [cache / "notes"]


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    entries = [tmp_path / (letter * 32) for letter in "abcd"]
    for time, entry in enumerate(entries):
        entry.mkdir()
        (entry / "m.so").write_bytes(bytes(900_000))
        os.utime(entry, (time, time))
    Lease(entries[0])
    monkeypatch.setenv("PT2KIT_CACHE_MB", "2")
    trim(tmp_path)
    assert [entry.exists() for entry in entries] == [True, False, False, True]
    monkeypatch.setenv("PT2KIT_CACHE_MB", "2G")
    with pytest.raises(ValueError, match="PT2KIT_CACHE_MB must be a whole number"):
        trim(tmp_path)


@needs_blob
def test_an_entry_stays_for_as_long_as_its_code_can_run(cache, monkeypatch):
    def variant(text):
        return edited(net_package(), lambda f, _: f.update({"data/aotinductor/model/x": text}))

    monkeypatch.setenv("PT2KIT_CACHE_MB", "0")
    loader = pt2kit.aoti_load_package(variant(b"1")).loader
    gc.collect()
    (first,) = (entry for entry in cache.iterdir() if not entry.suffix)
    assert_runs_like(pt2kit.aoti_load_package(variant(b"2")), Net())
    assert first.exists()
    del loader
    gc.collect()
    assert_runs_like(pt2kit.aoti_load_package(variant(b"3")), Net())
    assert len({entry.stem for entry in cache.iterdir()}) == 1 and not first.exists()
