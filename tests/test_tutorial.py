"""The tutorial's commands print what it shows, apart from the digits."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpp.building import SOURCES, built, needs_cmake

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


def steps():
    """Each command of the console blocks, with the lines after it."""
    for block in re.findall(r"^```console\n(.*?)^```", PAGE, re.S | re.M):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, *shown = step.splitlines()
            yield shlex.split(command), shown


def pattern_of(lines):
    text = "\n".join(line.strip() for line in lines if line.strip())
    parts = (re.sub(r"\d+", r"\\d+", re.escape(part)) for part in text.split("..."))
    return re.sub(r"\\\n", r".*?\\n\\s*", ".*?".join(parts))


def build_app():
    """With the library that the other tests have built, which saves minutes."""
    home = Path(torch.__file__).parent
    library = next(built().rglob("libpt2kit.*"))
    os.mkdir("app/build")
    command = ["g++", "-std=c++20", "app/main.cpp", "-o", "app/build/app", library]
    command += [f"-I{SOURCES / 'include'}", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    command += [f"-Wl,-rpath,{home / 'lib'}:{library.parent}", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, check=True)


def served(text):
    app = runpy.run_path(ROOT / "examples" / "serve.py")["create_app"]("small.pt2", "fast")
    return app.test_client().post("/answer", data={"text": text}).text


@needs_cmake
@pytest.mark.skipif("PT2KIT_TEST_HUB" not in os.environ, reason="downloads a model")
def test_it_leads_to_one_answer_from_python_http_and_cpp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("app")
    for text, name in re.findall(r"^```\w+\n((?:#|//) (\S+\.\w+)\n.*?)^```", PAGE, re.S | re.M):
        Path(name).write_text(text, encoding="utf-8")
    build_app()
    starts = {"pt2kit": [sys.executable, "-m", "pt2kit"], "python": [sys.executable]}
    said = {}
    for (program, *args), shown in steps():
        if program == "curl":
            said[program] = served(args[-1].removeprefix("text="))
        else:
            command = [*starts.get(program, [program]), *args]
            said[program] = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        assert re.search(pattern_of(shown), said[program], re.S), said[program]
    for program in "python", "curl", "app/build/app":
        numbers = re.findall(r"-?0\.\d{4,}", said[program])[:3]
        assert list(map(float, numbers)) == pytest.approx([0.1168, -0.0229, -0.035], abs=2e-4)
