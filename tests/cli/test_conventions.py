"""What holds for every subcommand."""

import os
import shutil
import subprocess
import sys

import pytest
from cli.shell import command, error_of, written
from support import mlp

import pt2kit
from pt2kit.cli import terminal

WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "sympy", "safetensors", "fsspec"]))
from pt2kit.cli import main
sys.exit(main())
"""


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "PT2KIT_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    return written(tmp_path / "a.pt2", mlp(), extra_files={"notes": "hello"})


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, check=False, **options)


def test_python_dash_m_and_the_version():
    assert (
        python("-m", "pt2kit", "--version").stdout.decode()
        == f"pt2kit {pt2kit.__version__}{os.linesep}"
    )


def test_only_run_needs_an_extra_and_it_names_it(archive):
    for line in (
        "inspect a.pt2 --code",
        "verify a.pt2",
        "graph a.pt2 -o a.html",
        "convert a.pt2 b.pt2 --target 2.7",
        "weights export b.pt2 -o w.safetensors",
        "weights replace b.pt2 w.safetensors",
        "extra set b.pt2 notes --text hello",
        "diff a.pt2 b.pt2",
        "merge a.pt2 b.pt2 -o c.pt2",
    ):
        result = python("-c", WITHOUT, *line.split())
        assert (result.returncode, result.stderr) == (0, b""), line
    for line, extra in (("run a.pt2", b"pt2kit[torch]"), ("inspect s3://b/a", b"install s3fs")):
        result = python("-c", WITHOUT, *line.split())
        assert result.returncode == 2 and extra in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect none.pt2", "none.pt2: cannot read: no such file"),
        ("inspect text", "text: "),
        ("inspect", "Missing argument"),
        ("inspct a.pt2", "No such command"),
        ("inspect a.pt2 --limit speed=1", "is none of members"),
        ("diff - -", "only one file"),
        ("graph a.pt2 -o a.png", "must end in .html"),
        ("graph a.pt2 -o none/a.svg", "none/a.svg"),
        ("convert a.pt2 b.pt2 --target 1.13", "1.13"),
        ("convert a.pt2 b.pt2 --target soon", "--target"),
        ("convert a.pt2 b.pt2 -m other", "no program 'other'"),
        ("merge a.pt2 a.pt2 -o b.pt2", "NAME=FILE"),
        ("extra get a.pt2 other", "['notes']"),
        ("extra set a.pt2 notes", "either a CONTENT file or --text"),
        ("extra set a.pt2 ../../x --text y", "../../x"),
        ("weights replace a.pt2 text", "safetensors"),
        ("weights export a.pt2 -o b --max-shard-size big", "not a size"),
        ("run a.pt2 -o out.txt", "must end in .safetensors"),
    ],
)
def test_an_error_is_a_line_or_two_and_changes_no_file(archive, line, words):
    archive.with_name("text").write_text("hello")
    before = archive.read_bytes()
    assert words in error_of(*line.split())
    assert sorted(os.listdir()) == ["a.pt2", "text"] and archive.read_bytes() == before


def test_a_real_pipe_in_and_out(archive):
    result = python("-m", "pt2kit", "convert", "-", "-", input=archive.read_bytes())
    assert result.returncode == 0
    command("diff", archive, "-", stdin=result.stdout)
    assert "terminal" in command("convert", archive, "-", terminal=True, status=2).err


def test_a_reader_that_goes_away_is_no_error_and_no_finding(archive):
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "pt2kit", "inspect", archive]
    result = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_colour_is_for_terminals_and_no_color_stops_it(archive, monkeypatch):
    assert "\x1b[" in command("inspect", archive, terminal=True).out
    assert "\x1b" not in command("inspect", archive).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in command("inspect", archive, terminal=True).out


def test_a_progress_bar_is_for_long_work_on_a_terminal(archive, monkeypatch):
    monkeypatch.setattr(terminal, "BAR_DELAY", float("inf"))
    assert command("convert", archive, "b.pt2", terminal=True).err == ""
    monkeypatch.setattr(terminal, "BAR_DELAY", 0)
    assert "Converting" in command("convert", archive, "b.pt2", terminal=True).err
    assert command("convert", archive, "b.pt2").err == ""


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_completion_script_is_printed(shell):
    assert f"_PT2KIT_COMPLETE={shell}_complete" in command("completion", shell).out


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_a_subcommand():
    script = """
        eval "$(pt2kit completion bash)"
        COMP_WORDS=(pt2kit weights re) COMP_CWORD=2
        _pt2kit_completion pt2kit
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    output = subprocess.check_output(["bash", "-c", script], env={**os.environ, "PATH": path})
    assert output == b"replace\n"
