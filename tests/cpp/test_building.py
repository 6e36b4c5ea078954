"""The library that ``runtime="cpp"`` builds on first use, and the sources as they are shipped."""

import os
import shutil
import subprocess
import sys

import pytest
from cpp.building import CACHE, needs_cpp
from support import mlp, run_python, saved

from pt2kit.runtime.cpp_library import native_classes

pytestmark = needs_cpp
LOAD = """
    import sys, torch, pt2kit
    sys.stderr = sys.stdout
    try:
        print(pt2kit.load_module(sys.argv[1], "cpp")(torch.ones(3, 4)).shape)
    except pt2kit.errors.UnsupportedError as error:
        print(error)
"""


@pytest.fixture
def archive(tmp_path, monkeypatch):
    native_classes()
    monkeypatch.setenv("PT2KIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.pt2").write_bytes(saved(mlp()))
    return tmp_path / "a.pt2"


def compiler(folder, monkeypatch, script):
    (path := folder / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    monkeypatch.setenv("CXX", f"{path} --an-option")


def test_without_a_compiler_it_says_what_to_install_unless_it_is_cached(archive, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert "there is none. Install g++" in run_python(LOAD, archive)
    shutil.copytree(CACHE / "cpp", archive.parent / "cache" / "cpp", dirs_exist_ok=True)
    assert run_python(LOAD, archive) == "torch.Size([3, 2])"


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_library(archive, monkeypatch):
    compiler(archive.parent, monkeypatch, 'echo "too old for $1" >&2; exit 1')
    output = run_python(LOAD, archive)
    assert "too old for --an-option" in output and "Install g++" in output
    assert [path.suffix for path in (archive.parent / "cache" / "cpp").iterdir()] == [".lock"]


def test_of_workers_that_start_together_one_builds(archive, monkeypatch):
    import torch

    (library,) = (
        path
        for path in torch.ops.loaded_libraries
        if "/pt2kit-" in path[-45:] and path.endswith(".so")
    )
    script = f'while [ "$1" != -o ]; do shift; done; sleep 2; cp {library} "$2"'
    compiler(archive.parent, monkeypatch, script)
    command = [sys.executable, "-c", f"if 1:{LOAD}", archive]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(worker.communicate()[0] for worker in workers)
    assert output.count("Building the C++ runtime") == 1 and output.count("[3, 2]") == 2
    (cached,) = (archive.parent / "cache" / "cpp").glob("*.so")
    os.truncate(cached, 10)
    assert "Delete that file" in run_python(LOAD, archive)
