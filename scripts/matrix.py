"""Run the tests on several torch releases, each in its own environment.

An environment is the folder ``t<release>`` under ``--envs``. A missing one is made with venv,
and pip adds whatever one lacks. Arguments after ``--`` go to pytest in place of ``-n auto``.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASES = ["2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]


def interpreter(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def outcome(folder: Path, release: str, base_python: str, pytest_arguments: list[str]) -> str:
    python = str(interpreter(folder))
    steps = {
        "making the environment": [base_python, "-m", "venv", str(folder)],
        "installing": [python, "-m", "pip", "install", "-q", f"torch=={release}", "-e", ".[test]"],
        "testing": [python, "-m", "pytest", *pytest_arguments],
    }
    if interpreter(folder).exists():
        del steps["making the environment"]
    for step, command in steps.items():
        print(f"torch {release}: {step}", flush=True)
        if subprocess.run(command, cwd=ROOT, check=False).returncode:
            return f"FAILED while {step}"
    return "passed"


def main(arguments: list[str]) -> int:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", default=RELEASES, metavar="RELEASE")
    parser.add_argument("--envs", type=Path, default=ROOT / ".venvs", metavar="FOLDER")
    parser.add_argument("--python", default=sys.executable, help="for new environments")
    options, for_pytest = parser.parse_args(arguments[:end]), arguments[end + 1 :] or ["-n", "auto"]
    outcomes = {
        release: outcome(
            options.envs.resolve() / f"t{release}", release, options.python, for_pytest
        )
        for release in options.torch
    }
    for release, result in outcomes.items():
        print(f"torch {release}: {result}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
