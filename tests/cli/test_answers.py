"""``pt2kit record``, ``check`` and ``compare``."""

import numpy
import pytest
import torch
from cli.shell import AWKWARD, command, error_of
from replay.models import exported, sample, with_weight_changed
from support import export, members, rezipped, saved

import pt2kit


@pytest.fixture
def files(tmp_path):
    pt2kit.save(exported(), a := tmp_path / "a.pt2")
    pt2kit.save(with_weight_changed("blocks.1.out.weight"), b := tmp_path / "b.pt2")
    return a, b


def test_record_adds_calls_and_check_replays_them(files, tmp_path):
    path = files[0]
    assert "No example is recorded" in command("check", path, status=1).out
    numpy.save(x := tmp_path / "x.npy", sample(9).numpy())
    assert command("record", path).out.endswith("has 1 example of model\n")
    assert command("record", path, "-i", f"x={x}").out.endswith("has 2 examples of model\n")
    assert "2 recorded calls" in command("inspect", path).out
    lines = command("check", path).out.splitlines()
    assert lines[2].split() == [
        "ok",
        "model",
        "#1",
        "output['logits']",
        "float32[2,",
        "9,",
        "5]",
        "equal",
    ]
    piped = command("record", "-", "-i", x, "--replace", stdin=path.read_bytes()).data
    report = command("check", "-", "--json", stdin=piped).json
    assert report["ok"] and [output["type"] for output in report["outputs"]] == ["float32[2, 9, 5]"]
    command("record", files[1], "--from", path)
    assert len(command("check", files[1], "--json", status=1).json["outputs"]) == 2
    assert "would replace" in error_of("record", path, "-i", x, "-o", x)


def test_check_says_how_far_off_and_what_else_changed(files):
    examples = members(saved(exported(), examples=True))
    examples = {name: data for name, data in examples.items() if "pt2kit/examples" in name}
    text = examples["pt2kit/examples.json"].replace(torch.__version__.encode(), b"2.1.0")
    data = rezipped(members(files[1].read_bytes()) | examples | {"pt2kit/examples.json": text})
    out = command("check", "-", stdin=data.getvalue(), status=1).out
    assert "off by" in out and f"recorded with: torch 2.1.0 (now {torch.__version__})" in out
    for tolerance in ("10", "float32=0,10.0"):
        command("check", "-", "--tolerance", tolerance, stdin=data.getvalue())
    for tolerance in ("much", "nan", "floaty=1"):
        assert "olerance" in error_of("check", files[0], "--tolerance", tolerance)


def test_compare_names_the_place_and_draws_the_page(files, tmp_path):
    assert "the outputs agree" in command("compare", files[0], "--device", "cpu").out
    out = command("compare", *files, "-o", page := tmp_path / "page.html", status=1).out
    assert "module   blocks.1.out\n" in out and "blocks.1.out.weight changed" in out
    assert out.index("layer by layer") < out.rindex("head")
    assert page.read_text(encoding="utf-8").count('"roles":["first"]') == 1
    found = command("compare", *files, "--json", status=1).json
    assert found["first"]["module"] == "blocks.1.out" and found["layers"][0]["error"] == 0
    assert "must end in .html" in error_of("compare", *files, "-o", files[1])
    assert "twice" in error_of("compare", *files, *["--device", "cpu"] * 3)


def test_a_remedy_names_this_subcommands_flag(files):
    stripped = saved(exported(), strip=True)
    assert "--input" in error_of("record", "-", stdin=stripped)
    assert "--input" in error_of("compare", "-", stdin=stripped)


def test_names_stay_text():
    def program(scale):
        made = export(lambda m, x: {AWKWARD: x * scale}, torch.ones(2))
        for node in made.graph.nodes:
            node.meta["stack_trace"] = f'File "model.py", line 1, in f\n    {AWKWARD}'
        return made

    data = saved({"a": program(1), "b": program(2)}, examples=True)
    out = command("compare", "-", "-m", "a", "-m", "b", stdin=data, status=1).out
    assert "model.py:1: a\\x1b[2J" in out and "\x1b" not in out
