"""The C++ runtime's library, compiled on first use against the running torch."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final

import torch

from pt2kit.container.threads import usable_cores
from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.locks import ForkSafeLock
from pt2kit.runtime.base import RUN_IN_PYTHON
from pt2kit.runtime.cache_entries import Lease, trim
from pt2kit.runtime.code_cache import in_cache

_HOME: Final = Path(__file__).parents[1] / "cpp"
#: The sources, in the groups that are compiled as one, and side by side.
_UNITS: Final = (
    ("values", "linking", "executor", "numbers", "builtins", "python", "python/direct"),
    ("fast", "fused", "narrow", "pool", "kernels"),
)
_LOCK: Final = ForkSafeLock()
_INSTALL: Final = Remedy(
    "Install g++ 12 or clang 14, or later (apt install g++, xcode-select --install, or conda "
    "install cxx-compiler), name yours in CXX, or run it with {runtime}.",
    runtime="python",
)


def native_classes() -> Any:
    """Return the namespace of the classes that ``cpp/src/python.cpp`` defines."""
    with _LOCK():
        return _loaded()


@functools.cache
def _loaded() -> Any:
    if sys.platform == "win32":
        raise UnsupportedError("Python cannot build the C++ runtime on Windows.", RUN_IN_PYTHON)
    lease = in_cache("cpp", _library_in)
    path = str(lease.path)
    try:
        torch.ops.load_library(path)
    except OSError as error:
        raise UnsupportedError(
            f"{path}: the C++ runtime cannot be loaded ({error.__cause__ or error}).",
            "Delete that file to have it built again, with a compiler that suits this torch.",
        ) from error
    return torch.classes.pt2kit


def _library_in(folder: Path) -> Lease:
    import fcntl

    # No path goes into the name, so that a filled cache serves a machine that has no compiler.
    torch_build = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    digest = hashlib.sha256(repr((*torch_build, sys.platform, platform.machine())).encode())
    for source in sorted(_HOME.rglob("*.[ch]pp")):
        digest.update(source.read_bytes())
    library = folder / f"pt2kit-{digest.hexdigest()[:32]}.so"
    if not library.exists():
        with open(library.with_suffix(".lock"), "wb") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # Of the workers that start together, one builds.
            if not library.exists():
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    os.replace(_compiled(Path(scratch, library.name), folder), library)
    lease = Lease(library, is_folder=False)
    trim(folder)
    return lease


def _compiled(output: Path, folder: Path) -> Path:
    named = shlex.split(os.environ.get("CXX", ""))
    found = next(filter(None, map(shutil.which, named[:1] or ("c++", "g++", "clang++"))), None)
    if found is None:
        which = f"CXX names {named[0]!r}, which is not there" if named else "there is none"
        raise UnsupportedError(f"The C++ runtime needs a compiler once, and {which}.", _INSTALL)
    logging.getLogger("pt2kit").warning(
        "pt2kit: Building the C++ runtime for torch %s. It takes a minute, and is kept in %s.",
        torch.__version__,
        folder,
    )
    # conda keeps torch's headers and libraries in the environment's own folders.
    homes = Path(torch.__file__).parent, Path(sys.prefix)
    compiler = [found, *named[1:]]
    flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-DNDEBUG", "-fPIC"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-I{_HOME / 'include'}", f"-I{_HOME / 'src'}"]
    flags += [f"-isystem{home / 'include'}" for home in homes if (home / "include/c10").exists()]

    def compiled(names: tuple[str, ...]) -> str:
        path = str(output.with_name(f"{names[0]}.o"))
        unit = "".join(f'#include "{name}.cpp"\n' for name in names)
        _run([*compiler, *flags, "-c", "-x", "c++", "-", "-o", path], unit)
        return path

    with ThreadPoolExecutor(usable_cores()) as threads:
        objects = list(threads.map(compiled, _UNITS))
    folders = [f"-L{home / 'lib'}" for home in homes]
    libraries = [*folders, "-ltorch_cpu", "-lc10"]
    if sys.platform == "darwin":  # Python's own functions are found when it is loaded.
        libraries += ["-undefined", "dynamic_lookup"]
    _run([*compiler, "-shared", *objects, "-o", str(output), *libraries])
    return output


def _run(command: list[str], source: str = "") -> None:
    result = subprocess.run(
        command, input=source, capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode:
        problem = f"{command[0]} cannot build the C++ runtime:\n{result.stderr[:2000].rstrip()}\n"
        raise UnsupportedError(problem, _INSTALL)
