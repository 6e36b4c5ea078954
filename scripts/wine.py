"""Run the tests of the checkout in the current folder on Windows Python and torch, under Wine.

It needs ``wine``, ``micromamba`` and GNU ``ld`` on the path. The first run installs Python and the
packages under ``--env``, and later runs reuse them. Arguments after ``--`` go to pytest.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

PYTHON = "3.11"
LIBRARIES = [
    # Python's own C and C++ runtimes. Wine's lack functions, and crash on torch's exceptions.
    "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
    # No debugger, which would keep a process that crashed from ending.
    "winedbg.exe=d",
    # No drivers: every stat would ask one for the drive's serial number, and imports would crawl.
    "winedevice.exe=d",
]


def install(folder: Path, torch: str) -> None:
    """uv does it, since pip picks the dependencies of the system that it runs on."""
    python, uv = folder / "py", folder / "uv" / "bin" / "uv"
    create = ["micromamba", "create", "-qy", "-c", "conda-forge"]
    if not (python / "python.exe").exists():
        subprocess.run(
            [*create, "-p", python, "--platform", "win-64", f"python={PYTHON}"], check=True
        )
    if not uv.exists():
        subprocess.run([*create, "-p", folder / "uv", "uv"], check=True)
    platform = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON]
    places = ["--python", sys.executable, "--target", python / "Lib" / "site-packages"]
    wanted = ["-r", "pyproject.toml", "--extra", "test", f"torch=={torch}", "mypy"]
    subprocess.run([uv, "pip", "install", "-q", *platform, *places, *wanted], check=True)


def add_random_source(folder: Path) -> None:
    """Packages written in Rust import a function that Wine 8 has only under an older name."""
    exports, library = folder / "exports.def", folder / "py" / "bcryptprimitives.dll"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    subprocess.run(
        ["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, exports], check=True
    )


def in_wine(path: Path) -> str:
    return str(PureWindowsPath("Z:", path.resolve()))


def run_pytest(folder: Path, arguments: list[str]) -> int:
    settings = {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": ";".join(LIBRARIES),
        # OpenMP would ask about NUMA nodes, through a call that Wine 8 lacks.
        "KMP_AFFINITY": "disabled",
        "PYTHONPATH": in_wine(Path("src")),
        # Bytecode has paths in it, so it is kept apart from that of Linux.
        "PYTHONPYCACHEPREFIX": in_wine(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
    }
    command = ["wine", str(folder / "py" / "python.exe"), "-m", "pytest", *arguments]
    # Python cannot start under Wine with a file of Linux as a standard stream, but a pipe works.
    with subprocess.Popen(
        command,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as process:
        while process.stdout and (output := process.stdout.read(1 << 16)):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return process.returncode


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="2.13.0", metavar="RELEASE")
    parser.add_argument("--env", type=Path, default=Path(".venvs", "wine"), metavar="FOLDER")
    options = parser.parse_args(arguments[:end])
    if missing := [name for name in ("wine", "micromamba", "ld") if shutil.which(name) is None]:
        parser.error(f"install {' and '.join(missing)} first")
    if not Path("src", "pt2kit").is_dir():
        parser.error("run it in the root of a checkout")
    install(options.env.resolve(), options.torch)
    add_random_source(options.env.resolve())
    return run_pytest(options.env.resolve(), arguments[end + 1 :])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
