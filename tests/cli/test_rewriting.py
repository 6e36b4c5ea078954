"""``convert``, ``merge`` and ``extra``."""

import io
import zipfile

import pytest
import torch
from cli.shell import command, error_of, written
from support import members, mlp, saved, stock_saved

import pt2kit


def wide(seed=0, rows=2):
    torch.manual_seed(seed)
    return torch.export.export(torch.nn.Linear(256, 256), (torch.ones(rows, 256),))


def test_convert_takes_a_target_picks_programs_and_strips(tmp_path):
    source, result = written(tmp_path / "a.pt2", {"a": mlp(0), "b": mlp(1)}), tmp_path / "b.pt2"
    assert "--target 2.8" in error_of("convert", source, result, "--target", "2.7")
    command("convert", source, result, "--target", "2.7", "-m", "b", "--strip")
    assert b"stack_trace" in source.read_bytes() and b"stack_trace" not in result.read_bytes()
    assert command("inspect", result, "--json").json["programs"][0]["format"] == "2.7"
    command("diff", source, result, "-m", "b")
    command("diff", source, result, "-m", "a", status=1)


def test_merge_stores_shared_weights_once(tmp_path):
    programs = {"prefill": wide(rows=4), "decode": wide(rows=1), "other": wide(seed=1)}
    (tmp_path / "prefill.pt2").write_bytes(stock_saved(programs["prefill"]))
    written(tmp_path / "decode.pt2", programs["decode"], target="2.7")
    parts = tmp_path / "prefill.pt2", tmp_path / "decode.pt2", "other=-"
    data = command("merge", *parts, "-o", "-", stdin=saved(programs["other"])).data
    assert 2 < len(data) / (256 * 256 * 4) < 2.3
    for name, program in programs.items():
        args = program.example_inputs[0]
        loaded = pt2kit.load(io.BytesIO(data), model=name)
        assert torch.equal(loaded.module()(*args), program.module()(*args))


def test_merge_never_loses_an_extra_file(tmp_path):
    parts = [
        written(tmp_path / f"{name}.pt2", mlp(), extra_files={"same": b"\xff", "card": name})
        for name in "ab"
    ]
    assert "--prefix-extras" in error_of("merge", *parts, "-o", tmp_path / "c.pt2")
    command("merge", *parts, "-o", tmp_path / "c.pt2", "--prefix-extras")
    with pt2kit.open(tmp_path / "c.pt2") as archive:
        wanted = {"a/same": b"\xff", "a/card": "a", "b/same": b"\xff", "b/card": "b"}
        assert archive.extra_files == wanted


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("writer", ["stock", "ours", "2.7"])
def test_extra_set_changes_that_one_member_and_nothing_else(writer, tmp_path):
    path, extras = tmp_path / "a.pt2", {"notes": "old", "other": "kept"}
    if writer == "stock":
        torch.export.save(mlp(), path, extra_files=extras)
    else:
        written(path, mlp(), extra_files=extras, target=None if writer == "ours" else writer)
    before = contents(path)
    (member,) = (name for name in before if name.endswith("/notes"))
    command("extra", "set", path, "notes", "--text", "néw")
    assert list(contents(path).items()) == list((before | {member: "néw".encode()}).items())
    command("extra", "set", path, "third", "-", stdin=b"3")
    assert contents(path).keys() - before.keys() == {member.replace("notes", "third")}
    found = {"notes": ""}  # Stock torch leaves an empty dict alone.
    (pt2kit.load if writer == "2.7" else torch.export.load)(path, extra_files=found)
    assert found == {"notes": "néw", "other": "kept", "third": "3"}


def test_extra_files_keep_their_types(tmp_path):
    extras = {"text": "a\x1b[2J\n", "blob": b"\xff\x00", "config": {"a": 1}}
    path = written(tmp_path / "a.pt2", mlp(), extra_files=extras)
    listed = command("extra", "list", path, "--json").json
    types = {"text": "text", "blob": "bytes", "config": "json"}
    assert {item["name"]: item["type"] for item in listed} == types
    assert command("extra", "get", path, "blob").data == b"\xff\x00"
    assert command("extra", "get", path, "text").out == extras["text"]
    assert command("extra", "get", path, "text", terminal=True).out == "a\\x1b[2J\n"
    assert "valid JSON" in error_of("extra", "set", path, "config", "--text", "{")
    for name, content in (("config", b"[2]"), ("blob", b"plain"), ("text", b"\xfe")):
        command("extra", "set", path, name, "-", stdin=content)
    with pt2kit.open(path) as archive:
        assert archive.extra_files == {"config": [2], "blob": b"plain", "text": b"\xfe"}
    assert torch.export.load(path).state_dict.keys() == mlp().state_dict.keys()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_extra_set_takes_json_that_a_windows_editor_saved(encoding, tmp_path):
    path = written(tmp_path / "a.pt2", mlp(), extra_files={"config": {}})
    line = "extra", "set", path, "config", "-"
    assert "not finite" in error_of(*line, stdin="[NaN]".encode(encoding))
    command(*line, stdin='{"naïve": 1}\r\n'.encode(encoding))
    command("convert", path, tmp_path / "b.pt2")
    for result in (path, tmp_path / "b.pt2"):
        with pt2kit.open(result) as archive:
            assert archive.extra_files == {"config": {"naïve": 1}}


def test_a_long_extra_file_comes_whole_from_a_pipe(tmp_path):
    path, content = written(tmp_path / "a.pt2", mlp()), b"0123456789" * 2_000_000
    data = command("extra", "set", path, "long", "-", "-o", "-", stdin=content).data
    assert members(data)["extra/long"] == content
