"""The C++ programs and the library, built once for each torch and kept in the temporary folder."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import numpy
import pytest
import torch

import pt2kit

ROOT = Path(__file__).parents[2]
SOURCES = Path(pt2kit.__file__).parent / "cpp"
#: For PT2KIT_CACHE, so that every process of the tests finds the library that one has built.
CACHE = Path(tempfile.gettempdir(), "pt2kit-test-cache")
HAS_COMPILER = sys.platform != "win32" and shutil.which("g++") is not None
HAS_CMAKE = HAS_COMPILER and shutil.which("cmake") is not None
needs_cpp = pytest.mark.skipif(not HAS_COMPILER, reason="needs g++")
needs_cmake = pytest.mark.skipif(not HAS_CMAKE, reason="needs g++ and CMake")


def built():
    """The folder with the driver, the examples and the shared library."""
    folder, errors = _build()
    assert not errors, errors
    return folder


@functools.cache
def _build():
    """A failure is remembered too, or every test would compile again."""
    folders = SOURCES, ROOT / "examples" / "cpp", ROOT / "tests" / "cpp", ROOT / "fuzz"
    files = (path for folder in folders for path in sorted(folder.rglob("*")))
    digest = hashlib.sha256(f"{torch.__version__}{torch.__file__}{ROOT}{SOURCES}".encode())
    for path in files:
        if path.suffix in (".c", ".cpp", ".h", ".hpp", ".txt", ".cmake"):
            digest.update(path.read_bytes())
    folder = Path(tempfile.gettempdir(), f"pt2kit-test-{digest.hexdigest()[:16]}")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            home = subprocess.check_output(
                [sys.executable, "-m", "pt2kit", "cmake-path"], text=True
            )
            prefixes = f"-DCMAKE_PREFIX_PATH={home.strip()};{torch.utils.cmake_prefix_path}"
            for command in (
                ["-S", Path(__file__).parent, "-B", folder, prefixes],
                ["--build", folder, "-j2"],
            ):
                result = subprocess.run(
                    ["cmake", *command], capture_output=True, text=True, check=False
                )
                if result.returncode:
                    return folder, result.stdout[-3000:] + result.stderr[-6000:]
            (folder / "done").touch()
    return folder, ""


def execute(program, *args, status=0):
    """Its output, or its message if it is to fail."""
    command = [built() / program, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def drive(path, action, *inputs, status=0, **options):
    """The tensors that ``driver.cpp`` gives, by name."""
    args = [f"{name}={int(value)}" for name, value in options.items()] + [action]
    for number, tensor in enumerate(inputs):
        tensor.contiguous().numpy().tofile(file := f"{path}.input{number}")
        dtype = str(tensor.dtype).removeprefix("torch.")
        args.append(f"{dtype}:{','.join(map(str, tensor.shape))}:{file}")
    output = execute("driver", path, *args, status=status)
    if status:
        return output
    found = {}
    for name, described in map(str.split, output.splitlines()):
        _, sizes, file = described.split(":")
        flat = torch.from_numpy(numpy.fromfile(file, numpy.float32))
        found[name] = flat.view([int(size) for size in sizes.split(",") if size])
        os.unlink(file)
    return found
