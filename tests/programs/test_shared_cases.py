"""The shared round-trip cases, many of which come from public bug reports."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import SHARED, needs_shared

pytestmark = [needs_shared, pytest.mark.skipif(sys.platform == "win32", reason="forks")]
FOLDER = SHARED / "round_trips"


def output_of(*command):
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)


def test_every_case_round_trips():
    result = output_of(FOLDER / "run.py", "--api", "pt2kit", FOLDER / "cases")
    *failures, total = result.stdout.splitlines()
    # In these stages the running torch cannot export or run the case.
    ours = [line for line in failures if line.split(": ")[1] not in ("build", "original")]
    assert not ours
    assert total.endswith("/203 pass")


@pytest.mark.parametrize("reader", ["stock", "direct"])
def test_other_readers_agree_or_refuse(reader):
    result = output_of(Path(__file__).with_name("drive_cases.py"), FOLDER, reader)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
