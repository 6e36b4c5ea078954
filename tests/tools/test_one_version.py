"""What a tool reads or writes is of one version, however it is disturbed."""

import io
import json
import os
import signal
import zipfile

import fsspec
import pytest
import torch
from platforms import needs_symlinks
from safetensors.torch import load, load_file, save
from servers import http_server  # noqa: F401
from support import saved

import pt2kit

NAMES = [f"{number}.weight" for number in range(4)]
INDEX = "model.safetensors.index.json"
WIDTH = 768
posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows keeps an open file in place")


def weights(version, names=NAMES, width=WIDTH):
    return {name: torch.full((width, width), float(version)) for name in names}


def archive(version, width=WIDTH):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in NAMES))
    model.load_state_dict(weights(version, width=width))
    return saved(torch.export.export(model, (torch.ones(width),)))


@pytest.fixture(scope="module")
def large():
    return archive(0)


@pytest.fixture(scope="module")
def small():
    return {version: archive(version, width=4) for version in (1, 2)}


def versions_of(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).unique().tolist()


def filled(data, checkpoint, **options):
    pt2kit.replace_weights(io.BytesIO(data), checkpoint, out := io.BytesIO(), **options)
    return versions_of(pt2kit.load(out).state_dict.values())


def sharded(version, width=WIDTH):
    files = {f"{name}.safetensors": save(weights(version, [name], width)) for name in NAMES}
    index = {"weight_map": {name: f"{name}.safetensors" for name in NAMES}}
    return files | {INDEX: json.dumps(index).encode()}


def once(action):
    """For ``progress``."""
    waiting = [action]
    return lambda *_: waiting and waiting.pop()()


@pytest.mark.parametrize("call", ["replace", "save", "handle", "old time"])
def test_a_checkpoint_that_is_overwritten_in_place_is_refused(call, large, tmp_path):
    (path := tmp_path / "w.safetensors").write_bytes(save(weights(1)))
    (out := tmp_path / "out.pt2").write_bytes(large)
    status = path.stat()
    if call == "old time" and os.name != "posix":
        pytest.skip("Windows keeps no time of the last change of status")

    def overwrite():
        path.write_bytes(save(weights(2)))
        if call == "old time":
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    progress = once(overwrite)
    with open(path, "rb") as file, pytest.raises(pt2kit.Pt2Error, match="changed while it was"):
        if call == "save":
            pt2kit.save(pt2kit.load(out), out, weights=path, progress=progress)
        else:
            pt2kit.replace_weights(out, file if call == "handle" else path, out, progress=progress)
    assert out.read_bytes() == large


@posix_only
@pytest.mark.parametrize("event", ["replaced", "moved", "removed", "linked", "read-only"])
def test_a_single_file_outlives_what_leaves_its_content_alone(event, large, tmp_path):
    (path := tmp_path / "w.safetensors").write_bytes(save(weights(1)))
    (other := tmp_path / "other").write_bytes(save(weights(2)))
    events = {
        "replaced": lambda: other.replace(path),
        "moved": lambda: path.replace(other),
        "removed": path.unlink,
        "linked": lambda: os.link(path, tmp_path / "link"),
        "read-only": lambda: path.chmod(0o444),
    }
    assert filled(large, path, progress=once(events[event])) == [1]


@posix_only
def test_a_shard_that_is_replaced_during_the_read_is_refused(large, tmp_path):
    """Its writer had already replaced the others."""
    last = f"{NAMES[-1]}.safetensors"
    for name, data in (sharded(2) | {last: sharded(1)[last], "new": sharded(2)[last]}).items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(pt2kit.Pt2Error, match=f"{last}: it changed"):
        filled(
            large, tmp_path, progress=once(lambda: os.replace(tmp_path / "new", tmp_path / last))
        )
    assert filled(large, tmp_path) == [2]


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("tool", [pt2kit.convert, pt2kit.export_weights])
def test_an_archive_that_is_overwritten_in_place_is_refused(tool, is_folder, large, tmp_path):
    source = tmp_path / "source"

    def write(data):
        if is_folder:
            zipfile.ZipFile(io.BytesIO(data)).extractall(source)
        else:
            source.write_bytes(data)

    write(large)
    new = archive(1)
    with pytest.raises(pt2kit.Pt2Error, match="changed while it was"):
        tool(source, tmp_path / "out", progress=once(lambda: write(new)))
    assert not (tmp_path / "out").exists()


def swapping_at(server, request, files):
    def mishap(number, handler):
        if number == request:
            server.files.update(files)

    server.forget()
    server.mishap = mishap


@pytest.mark.parametrize("options", [None, {"ssl": False}])
def test_a_server_without_versions_gives_one(options, large, http_server):  # noqa: F811
    http_server.tags = False
    found = set()
    for request in range(1, 8):
        url = http_server.put("w.safetensors", save(weights(1)))
        swapping_at(http_server, request, {"w.safetensors": save(weights(2))})
        (version,) = filled(large, url, storage_options=options)
        found.add(version)
    assert found == {1, 2}


@pytest.mark.parametrize(("width", "tags"), [(4, True), (160, True), (160, False)])
def test_shards_on_a_server_are_of_one_upload(width, tags, http_server):  # noqa: F811
    data = archive(0, width)
    http_server.tags = tags
    refusals = 0
    for request in range(1, 10):
        http_server.files.update(sharded(1, width))
        swapping_at(http_server, request, sharded(2, width))
        try:
            assert len(filled(data, http_server.url(INDEX))) == 1
        except pt2kit.Pt2Error as error:
            refusals += "changed" in str(error)
    assert refusals


def test_a_folder_whose_index_names_its_single_file_is_one_checkpoint(small, tmp_path):
    pt2kit.export_weights(io.BytesIO(small[2]), tmp_path)
    where = dict.fromkeys(NAMES, "model.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": where}))
    assert filled(small[1], tmp_path) == [2]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": where | {NAMES[0]: "other"}}))
    with pytest.raises(pt2kit.Pt2Error, match="holds both"):
        filled(small[1], tmp_path)


@pytest.mark.parametrize(("old", "new"), [(1, 1), (1, 128), (1, None), (None, 1)])
def test_an_export_never_shows_two_versions(old, new, small, tmp_path, monkeypatch):
    """A kill could leave any state that the folder passes through."""
    pt2kit.export_weights(io.BytesIO(small[1]), tmp_path, shard_bytes=old)
    states = []

    def looking(call):
        def look(*args, **kwargs):
            call(*args, **kwargs)
            files = tmp_path.glob("*.safetensors")
            tensors = [tensor for file in files for tensor in load_file(file).values()]
            states.append(versions_of(tensors) if tensors else [])
            assert len(tensors) == len(NAMES) or not (tmp_path / INDEX).exists()

        return look

    for name in ("unlink", "link", "replace"):
        monkeypatch.setattr(os, name, looking(getattr(os, name)))
    pt2kit.export_weights(io.BytesIO(small[2]), tmp_path, shard_bytes=new)
    assert [1, 2] not in states and len(states) > 4 and states[-1] == [2]


@pytest.mark.parametrize("mishap", ["full disk", "Ctrl-C"])
def test_a_stopped_export_leaves_a_whole_set(mishap, small, tmp_path, monkeypatch):
    pt2kit.export_weights(io.BytesIO(small[1]), tmp_path, shard_bytes=1)
    unlink = os.unlink
    syncs = []

    def sync(fd):
        syncs.append(fd)
        if len(syncs) == 3:
            raise OSError(28, "No space left on device")

    def interrupt(path):
        signal.raise_signal(signal.SIGINT)
        unlink(path)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises((pt2kit.Pt2Error, KeyboardInterrupt)):
        patch.setattr(os, *(("fsync", sync) if mishap == "full disk" else ("unlink", interrupt)))
        pt2kit.export_weights(io.BytesIO(small[2]), tmp_path, shard_bytes=1)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert filled(small[1], tmp_path) == [1 if mishap == "full disk" else 2]


@needs_symlinks
def test_a_shard_that_is_a_symlink_is_written_through(small, tmp_path):
    pt2kit.export_weights(io.BytesIO(small[1]), f"{tmp_path}/out/", shard_bytes=1)
    shard = min((tmp_path / "out").glob("*.safetensors"))
    shard.symlink_to(shard.replace(tmp_path / "elsewhere"))
    pt2kit.export_weights(io.BytesIO(small[2]), tmp_path / "out", shard_bytes=1)
    assert shard.is_symlink() and filled(small[1], tmp_path / "out") == [2]


def test_a_broken_upload_to_a_web_server_leaves_no_index(small, http_server):  # noqa: F811
    folder = http_server.url("")
    pt2kit.export_weights(io.BytesIO(small[1]), folder, shard_bytes=1)
    refused = {("PUT", "/model-00002-of-00004.safetensors"): 403}
    http_server.mishap = lambda _, asked: refused.get((asked.command, asked.path))
    with pytest.raises(pt2kit.Pt2Error, match="403"):
        pt2kit.export_weights(io.BytesIO(small[2]), folder, shard_bytes=1)
    with pytest.raises(pt2kit.Pt2Error, match="not a sound"):
        filled(small[1], folder)
    refused.clear()
    pt2kit.export_weights(io.BytesIO(small[2]), folder, shard_bytes=1)
    assert filled(small[1], folder) == [2]


def test_a_broken_upload_to_a_store_leaves_no_old_shard(small, tmp_path, monkeypatch):
    store = fsspec.filesystem("memory")
    folder = f"memory://{tmp_path.name}/"
    pt2kit.export_weights(io.BytesIO(small[1]), folder, shard_bytes=1)
    move = type(store).mv

    def failing(self, draft, path):
        if "2-of" in path:
            raise PermissionError
        move(self, draft, path)

    monkeypatch.setattr(type(store), "mv", failing)
    with pytest.raises(pt2kit.Pt2Error):
        pt2kit.export_weights(io.BytesIO(small[2]), folder, shard_bytes=1)
    left = [load(store.cat_file(name)) for name in store.ls(folder, detail=False)]
    assert versions_of(tensor for shard in left for tensor in shard.values()) == [2]
