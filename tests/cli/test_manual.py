"""The shell examples of the command's page."""

import re
import shlex
from pathlib import Path

import numpy as np
from cli.shell import command, written
from support import mlp

from pt2kit import cli

PAGE = Path(__file__).parents[2] / "docs" / "command.md"


def test_each_runs_and_every_subcommand_has_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "model.pt2", mlp(0))
    written(tmp_path / "tuned.pt2", mlp(1))
    np.save("x.npy", np.ones((3, 4), "f4"))
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M)
    lines = [shlex.split(line)[1:] for line in "".join(blocks).splitlines()]
    for line in lines:
        command(*line, status=int(line[0] in ("diff", "compare")))
    elsewhere = {"completion", "export", "fetch", "cache"}  # These need a shell or a server.
    assert {line[0] for line in lines} == cli.command.commands.keys() - elsewhere
