"""The library's calls for what the command does. The command's own tests cover their details."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import safetensors.torch
import torch
from cli.shell import command, written
from support import members, mlp, saved, stock_saved

import pt2kit

X = torch.ones(7, 4)


@pytest.fixture
def paths(tmp_path):
    return [written(tmp_path / f"{name}.pt2", mlp(seed)) for seed, name in enumerate("ab")]


def answers(f, **options):
    return pt2kit.load_module(f, **options)(X)


def test_merge_names_models_by_file_or_as_told(paths, tmp_path):
    a, b = paths
    for sources, names in (([a, b], "ab"), ({"x": a, "y": b}, "xy"), ([("x", a), b], "xb")):
        pt2kit.merge(sources, out := tmp_path / "out.pt2")
        assert list(pt2kit.load_pt2(out).exported_programs) == list(names)
        assert all(
            answers(out, model=n).equal(answers(p)) for n, p in zip(names, paths, strict=True)
        )
    command("merge", f"x={a}", b, "-o", tmp_path / "same.pt2")
    assert (tmp_path / "same.pt2").read_bytes() == out.read_bytes()


def test_a_refused_merge_leaves_its_destination(paths):
    a, b = paths
    before = b.read_bytes()
    with pytest.raises(pt2kit.Pt2Error, match="also gives a model named 'a'.*sources="):
        pt2kit.merge([a, a], b)
    with pytest.raises(TypeError, match="not one file"):
        pt2kit.merge(str(a), b)
    assert b.read_bytes() == before


def test_weights_go_from_one_archive_into_another(paths, tmp_path):
    a, b = paths
    pt2kit.export_weights(a, checkpoint := tmp_path / "a.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(checkpoint), dict(mlp().state_dict))
    mapped = pt2kit.load_module(b, mmap=sys.platform != "win32")
    old = mapped(X)
    done = pt2kit.replace_weights(b, checkpoint, b)
    assert (done.changed, done.dropped_builds) == (tuple(mlp().state_dict), ())
    assert answers(b).equal(answers(a)) and mapped(X).equal(old)
    assert pt2kit.replace_weights(b, checkpoint, b).changed == ()


@pytest.mark.parametrize("size", [-1, "1GB", 1.5])
def test_a_shard_size_must_be_a_count(paths, size, tmp_path):
    with pytest.raises(ValueError, match="shard_bytes"):
        pt2kit.export_weights(paths[0], tmp_path / "out", shard_bytes=size)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", [None, "2.7"])
def test_an_extra_file_comes_back_as_it_went_in(target, tmp_path):
    path = written(tmp_path / "a.pt2", mlp(), target=target, extra_files={"other": [1]})
    for content in ("text é", {"k": [1, None]}, b"ascii", b"\xff", "[1]", 0):
        pt2kit.set_extra(path, path, "notes", content)
        found = pt2kit.load_pt2(path).extra_files
        assert found == {"other": [1], "notes": content} and pt2kit.verify(path, strict=True)


def test_an_extra_file_is_set_in_an_archive_of_stock_torch():
    pt2kit.set_extra(io.BytesIO(stock_saved(mlp())), out := io.BytesIO(), "k", {"a": 1})
    assert pt2kit.open(io.BytesIO(out.getvalue())).extra_files == {"k": {"a": 1}}
    assert torch.export.load(io.BytesIO(out.getvalue())).module()(X).equal(mlp().module()(X))


WRITERS = {
    "convert": lambda src, dst: pt2kit.convert(src, dst),
    "merge": lambda src, dst: pt2kit.merge({"x": src}, dst),
    "set_extra": lambda src, dst: pt2kit.set_extra(src, dst, "k", "v"),
    "export_weights": lambda src, dst: pt2kit.export_weights(src, dst),
    "replace_weights": lambda src, dst: pt2kit.replace_weights(
        src, io.BytesIO(safetensors.torch.save(dict(mlp(1).state_dict))), dst
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_paths_file_objects_and_urls_get_the_same_bytes(write, paths, tmp_path):
    data = paths[0].read_bytes()
    write(paths[0], out := tmp_path / "out")
    write(io.BytesIO(data), longer := io.BytesIO(bytes(1 << 20)))
    with open(paths[0], "rb") as src, open(tmp_path / "opened", "wb") as dst:
        write(src, dst)
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.pt2"
    memory.pipe(url, data)
    write(url, f"{url}.out")
    found = {longer.read(), (tmp_path / "opened").read_bytes(), memory.cat(f"{url}.out")}
    assert found == {out.read_bytes()} != {b""}


@pytest.mark.parametrize("name", ["convert", "merge", "set_extra"])
def test_one_open_file_can_be_both_source_and_destination(name, tmp_path):
    """Stock torch puts the graph last, so ours overwrites weights that are still to be read."""
    data = stock_saved(torch.export.export(torch.nn.Linear(4, 1 << 19), (X,)))
    WRITERS[name](io.BytesIO(data), expected := io.BytesIO())
    (tmp_path / "a.pt2").write_bytes(data)
    with open(tmp_path / "a.pt2", "r+b") as file:
        for both in (file, io.BytesIO(data)):
            WRITERS[name](both, both)
            assert both.read() == expected.getvalue()


def test_weights_are_not_exported_over_their_archive(paths):
    data = paths[0].read_bytes()
    for both in (paths[0], io.BytesIO(data)):
        with pytest.raises(ValueError, match="would replace the archive"):
            pt2kit.export_weights(both, both)
    assert paths[0].read_bytes() == data


@pytest.mark.parametrize("format", ["html", "svg", "dot"])
def test_draw_gives_what_the_command_writes(paths, format):
    text = pt2kit.draw(paths[0], format)
    assert (
        "linear" in text and text == command("graph", paths[0], "--format", format, "-o", "-").out
    )


def test_every_member_can_be_read_from_any_thread():
    pt2kit.package_pt2(
        file := io.BytesIO(), exported_programs=mlp(), executorch_files={"a.pte": b"\0"}
    )
    data = file.getvalue()
    with pt2kit.open(io.BytesIO(data)) as archive, ThreadPoolExecutor(4) as pool:
        names = list(archive.members)
        assert dict(zip(names, pool.map(archive.read, names), strict=True)) == members(data)
        assert archive.read("data/executorch/a.pte") == b"\0"
        with pytest.raises(pt2kit.Pt2Error, match="has no member 'a.pte'"):
            archive.read("a.pte")


def test_is_pt2_package_agrees_with_torch(paths, tmp_path):
    from torch.export.pt2_archive._package import is_pt2_package

    torch.save({}, state := io.BytesIO())
    cases = [paths[0].read_bytes(), str(paths[0]), stock_saved(mlp()), saved(mlp(), target="2.7")]
    cases += [state.getvalue(), b"", b"text", str(tmp_path / "absent")]
    found = list(map(pt2kit.is_pt2_package, cases))
    assert found == [True] * 3 + [False] * 5
    if sys.platform != "win32":  # There torch splits member names at backslashes, and finds none.
        assert found == list(map(is_pt2_package, cases))


def test_none_of_these_needs_torch(paths, tmp_path):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import pt2kit
        pt2kit.merge(["a.pt2", "b.pt2"], "m.pt2")
        pt2kit.export_weights("m.pt2", "w/", model="a", shard_bytes=100)
        pt2kit.set_extra("m.pt2", "m.pt2", "k", "v")
        print(len(pt2kit.replace_weights("m.pt2", "w", "m.pt2", model="b").changed))
        print(pt2kit.draw("m.pt2", "dot")[:7], pt2kit.is_pt2_package("m.pt2"))
    """
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["4", "digraph", "True"]


def test_mistakes_are_named(paths, tmp_path):
    a, b = paths
    with pt2kit.open(a) as archive:
        with pytest.raises(TypeError, match="not Archive"):
            pt2kit.verify(archive)
        with pytest.raises(pt2kit.Pt2Error, match="Pass 'models/model.json'"):
            archive.read("model.json")
    with pytest.raises(pt2kit.errors.BadNameError):
        pt2kit.merge({"a/b": a}, b)
    with pytest.raises(TypeError, match="not its path"):
        pt2kit.package_pt2(b, executorch_files={"a.pte": "a.pte"})
    with pytest.warns(pt2kit.Pt2Warning, match="no weight matches 'nope"):
        pt2kit.export_weights(a, io.BytesIO(), exclude=["nope*"])
    torch.save({}, tmp_path / "state.pt")
    with pytest.raises(pt2kit.Pt2Error, match="as torch.save writes"):
        pt2kit.replace_weights(a, tmp_path / "state.pt", b)
    assert pt2kit.is_pt2_package(bytearray(a.read_bytes()))


def test_a_checkpoint_of_one_model_of_two_names_that_model(paths, tmp_path):
    head = torch.export.export(torch.nn.Linear(4, 2), (X,))
    both = written(tmp_path / "both.pt2", {"net": mlp(1), "head": head})
    pt2kit.export_weights(paths[0], checkpoint := tmp_path / "net.safetensors")
    with pytest.raises(pt2kit.Pt2Error, match="belong to 'head'") as caught:
        pt2kit.replace_weights(both, checkpoint, both)
    pt2kit.replace_weights(both, checkpoint, both, **caught.value.remedy.options)
    assert answers(both, model="net").equal(answers(paths[0]))
