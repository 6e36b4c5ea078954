"""The shell examples of the guides to the tools."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from cli.shell import command, written
from support import mlp

from pt2kit import cli

DOCS = Path(__file__).parents[2] / "docs"


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    lines = re.findall(r"(?:^|\$\()pt2kit ([^)\n]*)", "".join(blocks), re.M)
    return [line.partition("#")[0] for line in lines]


@pytest.mark.parametrize("page", ["tools.md", "graph-page.md", "releasing.md"])
def test_each_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "model.pt2", mlp(0))
    written(tmp_path / "tuned.pt2", mlp(1))
    np.save("x.npy", np.ones((3, 4), "f4"))
    # A signature needs other programs, and the fast runtime a compiler. Each has its own tests.
    lines = [line for line in commands_in(DOCS / page) if "--signature" not in line]
    assert lines
    for line in lines:
        words = shlex.split(line.replace("--runtime fast", "--runtime python"))
        command(*words, status=int(words[0] in ("diff", "compare") and "tuned.pt2" in words))


def test_every_subcommand_has_one():
    shown = {line.split()[0] for page in DOCS.glob("*.md") for line in commands_in(page)}
    assert shown == cli.command.commands.keys() - {"completion"}  # Its help has the examples.
