"""Saving and loading while weights change, by the name of an open file, and by ``file:`` URLs."""

import copy
import io
import os
import tempfile

import pytest
import torch
from platforms import needs_symlinks
from safety import specimens as s

import pt2kit
from pt2kit.errors import CorruptArchiveError


def test_a_weight_may_get_new_memory_during_a_save():
    module = torch.nn.Linear(4096, 4096, bias=False)  # So large that freeing it unmaps it.
    program, file = torch.export.export(module, (torch.ones(4096),)), io.BytesIO()
    before = module.weight.detach().clone()

    def step(done, total):
        module.weight.data = torch.zeros(1).expand(4096, 4096)

    pt2kit.save(program, file, progress=step)
    assert pt2kit.load(file).state_dict["weight"].equal(before)


def test_a_frozen_copy_never_gets_the_updates_of_its_original(tmp_path):
    student = torch.nn.Linear(2048, 2048, bias=False)
    modules = {"student": student, "teacher": copy.deepcopy(student)}
    programs = {name: torch.export.export(m, (torch.ones(2048),)) for name, m in modules.items()}
    pt2kit.package_pt2(path := tmp_path / "a.pt2", exported_programs=programs)
    before = path.read_bytes()
    with pytest.raises(pt2kit.Pt2Error, match="several equal weights"):
        pt2kit.package_pt2(
            path, exported_programs=programs, progress=lambda *_: student.weight.data.add_(1)
        )
    assert path.read_bytes() == before


def test_a_package_never_replaces_its_compiled_files(tmp_path):
    (library := tmp_path / "model.so").write_bytes(b"code")
    for files in ([library], {"model": [str(library)]}):
        with pytest.raises(ValueError, match="would replace the compiled file"):
            pt2kit.package_aoti(library, files)
    assert library.read_bytes() == b"code"


def test_the_name_of_an_open_temporary_file_fills_its_handle():
    with tempfile.NamedTemporaryFile(suffix=".pt2") as held:
        pt2kit.save(s.small(), held.name)
        assert held.read() == s.saved(s.small())
        assert s.is_right(pt2kit.load_module(held.name))


@pytest.mark.parametrize("name", ["my model.pt2", "100% é重み#1.pt2", "a%20b+c&d=e;.pt2"])
def test_file_urls_name_the_same_files_as_paths(name, tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    url = (folder / name).as_uri()
    pt2kit.save(s.small(), url)
    assert os.listdir(folder) == [name]
    short, with_host = url.replace("///", "/"), url.replace("///", "//localhost/")
    for spelling in (url, short, with_host, url.replace("file", "FILE", 1), f"simplecache::{url}"):
        assert s.is_right(pt2kit.load_module(spelling))
    pt2kit.export_weights(url, f"{folder.as_uri()}/", shard_bytes=1)
    assert pt2kit.replace_weights(url, folder.as_uri(), url).changed == ()
    assert {path.name for path in tmp_path.iterdir()} == {"a folder"}


def test_paths_longer_than_windows_takes_by_default(tmp_path):
    folder = tmp_path.joinpath(*["long" * 25] * 3)
    pt2kit.save(s.small(), tmp_path / "a.pt2")
    pt2kit.export_weights(tmp_path / "a.pt2", f"{folder}/", shard_bytes=1)
    pt2kit.save(s.small(1), path := folder / "a.pt2")
    pt2kit.replace_weights(path, folder, path, partial=True)
    assert pt2kit.load(path).state_dict["weight"].equal(s.small().state_dict["weight"])


def _snapshot(cache, blobs):
    """An unpacked archive as huggingface_hub stores it."""
    repository = cache / "models--owner--name"
    root = repository / "snapshots" / "0123abc" / "exported"
    for number, (name, data) in enumerate(s.unzipped(s.saved(s.small())).items()):
        blob, link = repository / "blobs" / f"{number:040x}", root / name
        stored = blobs / "00" / blob.name if blobs else blob
        for path in (blob, link, stored):
            path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(data)
        if blobs:
            blob.symlink_to(os.path.relpath(stored, blob.parent))
        link.symlink_to(os.path.relpath(blob, link.parent))
    return root


@needs_symlinks
def test_an_unpacked_archive_in_the_hugging_face_cache(tmp_path):
    root = _snapshot(tmp_path, None)
    for folder in (root, root.parent, root / "archive"):
        assert s.is_right(pt2kit.load_module(folder))
    for secret in (tmp_path / "token", tmp_path / "models--other" / "blobs" / "0"):
        secret.parent.mkdir(parents=True, exist_ok=True)
        secret.touch()
        (root / "link").symlink_to(secret)
        with pytest.raises(CorruptArchiveError, match="leaves the folder"):
            pt2kit.load(root)
        (root / "link").unlink()


@needs_symlinks
def test_blobs_that_the_whole_cache_shares(tmp_path):
    root = _snapshot(tmp_path, tmp_path / "blobs")
    with pytest.raises(CorruptArchiveError, match="leaves the folder"):
        pt2kit.load(root)
    (tmp_path / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    assert s.is_right(pt2kit.load_module(root))
