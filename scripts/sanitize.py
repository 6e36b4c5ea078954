"""Run the tests of the C and C++ APIs with the runtime built under GCC's sanitisers, on Linux.

    python scripts/sanitize.py address,undefined
    python scripts/sanitize.py thread -k fork

Further arguments go to pytest. The builds are kept under build/sanitize.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
# libtorch has no sanitiser in it, so neither its containers nor its own locks can be followed.
OPTIONS = {
    "ASAN_OPTIONS": "detect_container_overflow=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
}
# Compilers must not inherit the preloaded runtime. The tests' own programs are checked for leaks.
START = f"""
import os, sys, pytest
del os.environ["LD_PRELOAD"]
os.environ.update({OPTIONS})
sys.exit(pytest.main(sys.argv[1:]))
"""
# These build or start programs that have no sanitiser's runtime.
LEFT_OUT = (
    "--ignore=tests/cpp/test_building.py",
    "--ignore=tests/cpp/test_kernels.py",
    "--deselect=tests/cpp/test_examples.py::test_forces_from_fortran",
    "--deselect=tests/cpp/test_operator_libraries.py::test_c_loads_it_once",
    "--deselect=tests/cpp/test_operator_libraries.py::test_no_import_loads",
)


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sanitizers, *arguments = sys.argv[1:]
    # The C++ library is preloaded too, or the runtime would not find how to throw.
    names = [RUNTIMES[name] for name in sanitizers.split(",") if name in RUNTIMES]
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (*names, "libstdc++.so")
    ]
    folder = ROOT / "build" / "sanitize" / sanitizers.replace(",", "-")
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | OPTIONS
    environment["ASAN_OPTIONS"] += ":detect_leaks=0"  # Python frees little when it ends.
    environment |= {"TMPDIR": str(folder), "LD_PRELOAD": " ".join(libraries)}
    # The flags come last, to undo the kernels' -O2: with the checks, that takes many minutes.
    # GCC warns falsely under the thread sanitiser, and the ordinary build has -Werror.
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -g1 -O0 -w"
    for variable, compiler in ("CC", "gcc"), ("CXX", "g++"):
        (wrapper := folder / compiler).write_text(f'#!/bin/sh\nexec {compiler} "$@" {flags}\n')
        wrapper.chmod(0o755)
        environment[variable] = str(wrapper)
    command = [sys.executable, "-c", START, "tests/cpp", "--capture=sys", *LEFT_OUT, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
