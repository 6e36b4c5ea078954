"""The fast runtime's kernels by themselves, in each form: see ``kernels.cpp``."""

import hashlib
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from cpp.building import SOURCES, needs_cpp

CHECKER = Path(__file__).with_name("kernels.cpp")


def checker(*compiler):
    """It is built once for each text of the kernels, and kept in the temporary folder."""
    files = [
        CHECKER,
        SOURCES / "src" / "kernels.cpp",
        *sorted((SOURCES / "src" / "kernels").iterdir()),
    ]
    digest = hashlib.sha256(b"".join([repr(compiler).encode(), *map(Path.read_bytes, files)]))
    path = Path(tempfile.gettempdir(), f"pt2kit-test-kernels-{digest.hexdigest()[:16]}")
    if not path.exists():
        flags = [
            "-std=c++20",
            "-ffp-contract=fast",
            "-Wno-psabi",
            "-pthread",
            f"-I{SOURCES / 'src'}",
        ]
        subprocess.run([*compiler, *flags, CHECKER, "-o", f"{path}.new"], check=True)
        Path(f"{path}.new").rename(path)
    return path


def forms_that_pass(*command, rounds):
    result = subprocess.run([*command, str(rounds)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr[:4000]
    return set(result.stdout.split())


@needs_cpp
def test_each_form_is_right_and_stays_within_its_buffers():
    program = checker("g++", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    forms = forms_that_pass(program, rounds=120)
    own = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
    assert forms >= {"portable", own or "portable"}
    assert "wide" in forms or platform.machine() != "x86_64"


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs a compiler for aarch64, and qemu",
)
def test_the_portable_form_is_right_on_aarch64():
    program = checker("aarch64-linux-gnu-g++", "-O2", "-static")
    assert forms_that_pass("qemu-aarch64", program, rounds=60) == {"portable"}
