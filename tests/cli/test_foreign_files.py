"""No command destroys what it did not write."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from cli.shell import command, error_of
from platforms import needs_symlinks
from safetensors.torch import save
from servers import http_server  # noqa: F401
from support import members, mlp, saved, stock_load, stock_saved

import pt2kit

WRITERS = {
    "convert": ("out.pt2", "convert", "a.pt2"),
    "merge": ("out.pt2", "merge", "a.pt2", "-o"),
    "replace": ("out.pt2", "weights", "replace", "a.pt2", "w.safetensors", "-o"),
    "record": ("out.pt2", "record", "a.pt2", "-o"),
    "set": ("out.pt2", "extra", "set", "a.pt2", "more", "--text", "new", "-o"),
    "export": ("out.safetensors", "weights", "export", "a.pt2", "-o"),
    "get": ("out.txt", "extra", "get", "a.pt2", "notes", "-o"),
    "html": ("out.html", "graph", "a.pt2", "-o"),
    "svg": ("out.svg", "graph", "a.pt2", "-o"),
    "dot": ("out.dot", "graph", "a.pt2", "-o"),
    "compare": ("out.html", "compare", "a.pt2", "a.pt2", "-o"),
    "run": ("out.safetensors", "run", "a.pt2", "-o"),
    "profile": ("out.html", "run", "a.pt2", "--profile", "-o"),
    "npy": ("out.npy", "run", "a.pt2", "-o"),
    "npz": ("out.npz", "run", "a.pt2", "-o"),
}
REWRITES = ["convert", "merge", "replace", "record", "set"]


@pytest.fixture(scope="module")
def program():
    return mlp()


@pytest.fixture(autouse=True)
def folder(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.pt2").write_bytes(saved(program, extra_files={"notes": "text"}))
    pt2kit.export_weights("a.pt2", "w.safetensors")


def dumped(write):
    write(out := io.BytesIO())
    return out.getvalue()


def foreign_files():
    return {
        "safetensors": save({"the_only_copy": torch.ones(5)}),
        "torch.save": dumped(lambda out: torch.save({"w": torch.ones(1)}, out)),
        "image": b"\x89PNG\r\n\x1a\n\0\0",
        "page": b"<!doctype html>\n<title>My page</title>",
        "array": dumped(lambda out: numpy.savez(out, x=numpy.ones(1))),
        "archive": Path("a.pt2").read_bytes(),
    }


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_of_another_kind_stays(writer):
    name, *line = WRITERS[writer]
    same_kind = dict.fromkeys(REWRITES, "archive") | {"get": "page", "npy": "array"}
    for kind, data in foreign_files().items():
        if kind != same_kind.get(writer):
            Path(name).write_bytes(data)
            assert "would replace" in (message := error_of(*line, name)), kind
            assert "remove that file" in message and Path(name).read_bytes() == data


@pytest.mark.parametrize("writer", WRITERS)
def test_an_empty_file_and_an_earlier_output_are_replaced(writer):
    name, *line = WRITERS[writer]
    Path(name).touch()
    command(*line, name)
    first = os.stat(name)
    command(*line, name)
    assert first.st_size and not os.path.samestat(first, os.stat(name))


@pytest.mark.parametrize("writer", [*REWRITES, "export", "get"])
def test_the_null_device_takes_anything(writer):
    _, *line = WRITERS[writer]
    assert command(*line, os.devnull).status == 0


def test_weights_and_outputs_do_not_replace_each_other():
    assert "not the outputs of a run" in error_of("run", "a.pt2", "-o", "w.safetensors")
    command("run", "a.pt2", "-o", "y.safetensors")
    assert "not marked as" in error_of("weights", "export", "a.pt2", "-o", "y.safetensors")


def test_any_archive_may_be_replaced_even_if_it_is_cut_short(program):
    ours = Path("a.pt2").read_bytes()
    repacked = with_members(ours, {"README": b"first"}, is_first=True)
    for old in (stock_saved(program), saved(program, target="2.6"), ours[:900], repacked):
        Path("out.pt2").write_bytes(old)
        pt2kit.convert("a.pt2", "out.pt2")
        assert Path("out.pt2").read_bytes() == ours


def test_a_save_replaces_any_file_as_torchs_does(program):
    pt2kit.save(program, "w.safetensors")
    assert pt2kit.is_pt2_package("w.safetensors")


@pytest.mark.parametrize("has_index", [False, True])
def test_a_foreign_set_of_shards_stays(has_index):
    shard = "model-00002-of-00004.safetensors"
    files = {shard: foreign_files()["safetensors"]}
    if has_index:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": {"w": shard}}).encode()
    os.mkdir("trained")
    for name, data in files.items():
        Path("trained", name).write_bytes(data)
    line = "weights", "export", "a.pt2", "-o", "trained", "--max-shard-size", "1"
    assert "would replace" in error_of(*line)
    assert {path.name: path.read_bytes() for path in Path("trained").iterdir()} == files


def test_a_foreign_file_on_a_server_stays(http_server):  # noqa: F811
    data = foreign_files()["safetensors"]
    url = http_server.put("model.safetensors", data)
    for tool in (pt2kit.convert, pt2kit.export_weights):
        with pytest.raises(pt2kit.Pt2Error, match="would replace a safetensors file"):
            tool("a.pt2", url)
    assert http_server.get("model.safetensors") == data


@pytest.mark.parametrize("status", [403, 405])
def test_a_server_that_only_takes_uploads_gets_single_files(status, http_server):  # noqa: F811
    http_server.mishap = lambda _, asked: None if asked.command == "PUT" else status
    pt2kit.convert("a.pt2", http_server.url("b.pt2"))
    pt2kit.export_weights("a.pt2", http_server.url(""))
    with pytest.raises(pt2kit.Pt2Error, match="a loader would take it for the new weights"):
        pt2kit.export_weights("a.pt2", http_server.url(""), shard_bytes=1)
    assert http_server.files.keys() == {"b.pt2", "model.safetensors"}


def cached(data, is_shared=False):
    """A blob of the Hugging Face cache, and the links to it in two snapshots."""
    repository = Path("hub", "models--org--name").absolute()
    blob = repository / "blobs" / ("a" * 64)
    blob.parent.mkdir(parents=True)
    blob.write_bytes(data)
    links = [repository / "snapshots" / revision / "model.pt2" for revision in "12"]
    for link in links:
        link.parent.mkdir(parents=True)
        link.symlink_to(Path("..", "..", "blobs", blob.name))
    if is_shared:
        (store := repository.with_name("blobs") / "aa").mkdir(parents=True)
        store.with_name(".huggingface-shared-blobs").touch()
        blob.symlink_to(blob.replace(store / blob.name))
    return blob.resolve(), *links


@needs_symlinks
@pytest.mark.parametrize("case", ["save", "in place", "empty", "shared store", "through a link"])
def test_a_blob_of_the_hub_cache_is_never_written_to(case, program):
    data = b"" if case == "empty" else Path("a.pt2").read_bytes()
    blob, other, link = cached(data, is_shared=case == "shared store")
    if case == "through a link":
        (link := Path("latest.pt2")).symlink_to(other)
    if case == "in place":
        pt2kit.set_extra(link, link, "notes", "new")
    else:
        pt2kit.save(program, link, extra_files={"notes": "new"})
    assert command("extra", "get", link, "notes").out == "new"
    with pytest.raises(pt2kit.Pt2Error, match="blob of the Hugging Face cache"):
        pt2kit.save(program, blob)
    assert other.read_bytes() == blob.read_bytes() == data


@pytest.mark.parametrize("data", [b"", b"old"])
def test_the_other_name_of_a_hard_link_keeps_its_content(data, program):
    Path("kept").write_bytes(data)
    os.link("kept", "out.pt2")
    pt2kit.save(program, "out.pt2")
    assert Path("kept").read_bytes() == data and pt2kit.is_pt2_package("out.pt2")


def with_members(data, added, is_first=False):
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        files = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name, content in (added | files if is_first else files | added).items():
            new.writestr(name, content)
    return out.getvalue()


ADDED = {"tool/card.json": b"{}", "LICENSE": b"terms", "data/weights/scales.pt": b"\1\2"}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_every_rewrite_carries_the_members_of_other_tools(rewrite):
    added = {f"archive/{name}": data for name, data in ADDED.items()}
    Path("a.pt2").write_bytes(with_members(Path("a.pt2").read_bytes(), added))
    name, *line = WRITERS[rewrite]
    command(*line, name)
    assert ADDED.items() <= members(Path(name).read_bytes()).items()


@pytest.mark.parametrize("target", ["2.6", "2.8"])
def test_they_go_to_other_layouts_and_back_and_torch_reads_the_result(target):
    ours = Path("a.pt2").read_bytes()
    Path("b.pt2").write_bytes(with_members(ours, ADDED))
    pt2kit.convert("b.pt2", "b.pt2", target=target, strip=True)
    pt2kit.convert("b.pt2", "b.pt2", target="2.9")
    data = Path("b.pt2").read_bytes()
    assert members(data).keys() - members(ours).keys() == ADDED.keys()
    assert stock_load(data).state_dict


def test_a_member_whose_name_is_taken_stops_the_rewrite():
    data = with_members(Path("a.pt2").read_bytes(), {"models/b.json": b"theirs"})
    Path("a.pt2").write_bytes(data)
    assert "'models/b.json': another tool added" in error_of("convert", "a.pt2", "a.pt2")
    assert Path("a.pt2").read_bytes() == data


def test_a_payload_under_an_unusual_name_is_no_foreign_member(program):
    with zipfile.ZipFile("b.pt2", "w") as renamed:
        for name, data in members(stock_saved(program)).items():
            renamed.writestr(name.replace("weight_0", "first"), data.replace(b"weight_0", b"first"))
    pt2kit.convert("b.pt2", "c.pt2")
    assert "data/weights/first" not in members(Path("c.pt2").read_bytes())


def test_what_only_lies_in_an_unpacked_folder_is_not_packed():
    with zipfile.ZipFile("a.pt2") as packed:
        packed.extractall("unpacked")
    for name in ("secret.txt", "archive/.env", "archive/LICENSE"):
        Path("unpacked", name).write_text("text")
    pt2kit.convert("unpacked", "b.pt2")
    old, new = (members(Path(name).read_bytes()).keys() for name in ("a.pt2", "b.pt2"))
    assert new - old == {"LICENSE"}
