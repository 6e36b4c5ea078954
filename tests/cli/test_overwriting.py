"""No output takes the place of an input, and no earlier export hides a new one."""

import os
import zipfile

import fsspec
import pytest
import torch
from cli.shell import command, error_of, written
from platforms import needs_symlinks
from safetensors.torch import save, save_file
from support import mlp

import pt2kit
from pt2kit.cli import main

SHARDS = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
INDEX = "model.safetensors.index.json"
READERS = {
    "export": ("weights", "export", "FILE"),
    "get": ("extra", "get", "FILE", "notes"),
    "graph": ("graph", "FILE", "--format", "dot"),
}


@pytest.fixture(scope="module")
def programs():
    return mlp(0), mlp(1)


@pytest.fixture
def archive(programs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return written(tmp_path / "my model.pt2", programs[0], extra_files={"notes": "text"})


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def line_of(reader, file):
    return [file if word == "FILE" else word for word in READERS[reader]]


def _linked(make):
    return lambda path: make(path, "link") or "link"


@pytest.mark.parametrize(
    "spell",
    [
        pytest.param(str, id="the same"),
        pytest.param(lambda path: f"../{path.parent.name}/./{path.name}", id="relative"),
        pytest.param(lambda path: path.as_uri(), id="file URL"),
        pytest.param(lambda path: f"local://{path}", id="fsspec"),
        pytest.param(lambda path: f"simplecache::{path.as_uri()}", id="cached"),
        pytest.param(_linked(os.link), id="hard link"),
        pytest.param(_linked(os.symlink), id="symlink", marks=needs_symlinks),
    ],
)
@pytest.mark.parametrize("reader", READERS)
def test_an_output_is_never_the_archive(reader, spell, archive):
    other = spell(archive)
    before = files_in(archive.parent)
    for source, output in ((archive, other), (other, archive)):
        assert "would replace the archive" in error_of(*line_of(reader, source), "-o", output)
    assert files_in(archive.parent) == before


@pytest.mark.parametrize("reader", READERS)
def test_an_output_is_never_the_remote_archive(reader, archive):
    memory, key = fsspec.filesystem("memory"), f"{archive.parent.name}/a.pt2"
    memory.pipe_file(key, archive.read_bytes())
    line = line_of(reader, f"memory://{key}")
    for output in (f"memory://{key}", f"memory:///{key}", f"simplecache::memory://{key}"):
        assert "would replace the archive" in error_of(*line, "-o", output)
    command(*line, "-o", f"memory://{key}.out")
    assert memory.cat_file(key) == archive.read_bytes()


def test_an_output_is_never_the_archive_behind_a_handle(archive):
    before = archive.read_bytes()
    with open(archive, "rb") as source, open(archive, "r+b") as output:
        for files in ((source, archive), (archive, output), (source, output)):
            with pytest.raises(ValueError, match="would replace the archive"):
                pt2kit.export_weights(*files)
    assert archive.read_bytes() == before


@pytest.mark.parametrize("reader", READERS)
def test_standard_output_is_never_the_archive(reader, archive, monkeypatch, capsys):
    before = archive.read_bytes()
    with open(archive, "a") as stdout, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout)
        assert main([*line_of(reader, str(archive)), "-o", "-"]) == 2
    assert "would replace the archive" in capsys.readouterr().err
    assert archive.read_bytes() == before


def test_run_never_saves_over_what_it_reads(archive, tmp_path):
    save_file({"input": torch.ones(5, 4)}, given := "x.safetensors")
    os.link(archive, "a.npz")
    before = files_in(tmp_path)
    for argument in (given, f"input=./{given}"):
        assert "would replace the input" in error_of("run", archive, "-i", argument, "-o", given)
    assert "would replace the archive" in error_of("run", archive, "-o", "a.npz")
    assert files_in(tmp_path) == before


def test_a_rewrite_through_another_handle_reads_all_before_it_writes(tmp_path):
    """Stock torch puts the graph last, so ours overwrites weights that are still to be read."""
    path, expected = tmp_path / "a.pt2", tmp_path / "b.pt2"
    torch.export.save(torch.export.export(torch.nn.Linear(4, 1 << 18), (torch.ones(4),)), path)
    stock = path.read_bytes()
    pt2kit.convert(path, expected)
    with open(path, "r+b") as file:
        for output in (file, f"/dev/fd/{file.fileno()}")[: 1 + (os.name == "posix")]:
            path.write_bytes(stock)
            pt2kit.convert(path, output)
            assert path.read_bytes() == expected.read_bytes()


def test_an_output_is_never_a_file_of_an_unpacked_archive(archive, tmp_path):
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(folder := tmp_path / "unpacked")
    before, member = files_in(folder), folder / "archive" / "models" / "model.json"
    for line in (
        *((*line_of(reader, folder), "-o") for reader in READERS),
        ("convert", folder),
        ("merge", folder, "-o"),
        ("extra", "set", folder, "notes", "--text", "new", "-o"),
    ):
        assert "would replace a file of the archive" in error_of(*line, member)
    assert files_in(folder) == before
    command("extra", "set", folder, "notes", "--text", "text", "-o", folder / "new.pt2")
    with zipfile.ZipFile(folder / "new.pt2") as packed:
        assert len(packed.namelist()) == len(before)


@pytest.mark.parametrize("name", ["model.safetensors", SHARDS[1], INDEX])
def test_no_file_of_an_export_is_the_archive(name, archive):
    before = archive.rename(name).read_bytes()
    options = () if name == "model.safetensors" else ("--max-shard-size", "1")
    assert "would replace the archive" in error_of("weights", "export", name, "-o", ".", *options)
    assert files_in(archive.parent) == {archive.with_name(name): before}


def test_an_output_is_never_the_checkpoint_or_the_content(archive, tmp_path):
    pt2kit.export_weights(archive, "one/")
    pt2kit.export_weights(archive, "many/", shard_bytes=1)
    before, single = files_in(tmp_path), "one/model.safetensors"
    for checkpoint, output in (
        (single, single),
        ("one", single),
        ("many", f"many/{INDEX}"),
        (f"many/{INDEX}", f"many/{SHARDS[2]}"),
    ):
        line = "weights", "replace", archive, checkpoint, "-o", output
        assert "would replace the checkpoint" in error_of(*line)
    line = "extra", "set", archive, "notes", single, "-o", single
    assert "would replace the content" in error_of(*line)
    assert files_in(tmp_path) == before
    beside = archive.rename("many/a.pt2")
    command("weights", "replace", beside, "many")


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_export_leaves_nothing_of_an_earlier_one(is_remote, programs, archive, tmp_path):
    fs = fsspec.filesystem("memory" if is_remote else "file", auto_mkdir=True)
    folder = f"memory://{tmp_path.name}/" if is_remote else f"{tmp_path.as_posix()}/out/"
    pt2kit.export_weights(archive, f"{folder}")
    fs.cp_file(f"{folder}model.safetensors", f"{folder}model-best.safetensors")
    pt2kit.export_weights(archive, f"{folder}other.safetensors", shard_bytes=1)
    fs.pipe_file(f"{folder}config.json", b"{}")

    def names():
        return {name.rpartition("/")[2] for name in fs.ls(folder, detail=False)}

    bystanders = names() - {"model.safetensors"}
    assert len(bystanders) == 7
    halves = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    written(archive, programs[1])
    for shard_bytes, wanted in (
        (1, [*SHARDS, INDEX]),
        (160, [*halves, INDEX]),
        (None, ["model.safetensors"]),
    ):
        pt2kit.export_weights(archive, folder, shard_bytes=shard_bytes)
        assert names() == {*wanted, *bystanders}
        assert pt2kit.replace_weights(archive, folder, "copy.pt2").changed == ()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("model.safetensors", save({"w": torch.ones(1)}), ["--max-shard-size", "1"]),
        ("model.safetensors", b"anything else", ["--max-shard-size", "1"]),
        (INDEX, b'{"metadata": {}, "weight_map": {"w": "theirs.safetensors"}}', []),
    ],
    ids=["checkpoint", "other file", "index"],
)
def test_what_would_hide_an_export_and_is_none_stops_it(name, content, options, archive, tmp_path):
    (tmp_path / name).write_bytes(content)
    before = files_in(tmp_path)
    message = error_of("weights", "export", archive, "-o", ".", *options)
    assert f"{name}: a loader could take it for the new weights" in message
    assert files_in(tmp_path) == before


def test_a_shard_that_is_no_export_stays_with_a_warning(archive):
    save_file({"w": torch.ones(1)}, SHARDS[0])
    assert f"{SHARDS[0]}: it is no shard of" in command("weights", "export", archive, "-o", ".").err
    assert os.path.exists(SHARDS[0])


def test_an_export_that_fails_leaves_the_earlier_one(archive, tmp_path):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    pt2kit.export_weights(archive, ".")
    before = files_in(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        pt2kit.export_weights(archive, ".", shard_bytes=1, progress=interrupt)
    assert files_in(tmp_path) == before


def test_an_export_replaces_no_other_archive_and_no_weights_with_none(tmp_path):
    pt2kit.save(mlp(), path := tmp_path / "a.pt2")
    before = path.read_bytes()
    assert "would replace an archive" in error_of(
        "weights", "export", "-", "-o", path, stdin=before
    )
    command("weights", "export", path, "-o", weights := tmp_path / "w.safetensors")
    exported = weights.read_bytes()
    assert "--exclude" in error_of("weights", "export", path, "-o", weights, "--exclude", "*")
    assert (path.read_bytes(), weights.read_bytes()) == (before, exported)
