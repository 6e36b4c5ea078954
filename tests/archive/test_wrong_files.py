"""A file that is no program is named for what it is, with the next step."""

import io
import warnings

import pytest
import torch
from container.test_damage import IMPOSTORS
from container.zips import ours
from safety import specimens as s

import pt2kit
from pt2kit.errors import NotAnArchiveError


def _written(write):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        write(out := io.BytesIO())
    return out.getvalue()


def _checkpoint(**options):
    return _written(lambda out: torch.save(s.Small().state_dict(), out, **options))


def _torchscript():
    if not hasattr(torch.jit, "save"):
        pytest.skip("this torch cannot write TorchScript")
    return _written(lambda out: torch.jit.save(torch.jit.trace(s.Small(), s.inputs()), out))


def _safetensors():
    return pytest.importorskip("safetensors.torch").save({"weight": torch.ones(2)})


FILES = {
    "empty.*again": bytes,
    "truncated.*again": lambda: s.archive("raw")[:-100],
    "Git LFS.*git lfs pull": lambda: IMPOSTORS["Git LFS"],
    "HTML.*raw file": lambda: IMPOSTORS["HTML"],
    "torch.save checkpoint.*torch.load": _checkpoint,
    "legacy.*torch.load": lambda: _checkpoint(_use_new_zipfile_serialization=False),
    "TorchScript.*pt2kit convert SRC DST --inputs": _torchscript,
    "safetensors.*load_file": _safetensors,
    "ONNX.*onnxruntime": lambda: IMPOSTORS["ONNX"],
    "ExecuTorch .pte.*runtime": lambda: IMPOSTORS["ExecuTorch"],
    "holds .'model.pt2'.*Pass that file": lambda: ours({"model.pt2": s.archive("raw")}),
    "not a PT2 archive.*Pass a file": lambda: ours({"notes.txt": b"text"}),
}


@pytest.mark.parametrize("words", FILES)
def test_every_entry_point_says_what_the_file_is(words, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(FILES[words]())
    for loader in (*s.LOADERS.values(), pt2kit.open):
        with pytest.raises(NotAnArchiveError, match=f"model.pt2: .*{words}"):
            loader(path)
    assert [finding.kind for finding in pt2kit.verify(path).findings] == ["not an archive"]


@pytest.mark.parametrize("loader", ["load", "load_module"])
def test_compiled_code_alone_is_pointed_to_its_loader(loader):
    files = {"archive_format": b"pt2", "archive_version": b"0"}
    files["data/aotinductor/model/a.wrapper.so"] = b"never loaded"
    with pytest.raises(pt2kit.Pt2Error, match="only compiled code.*aoti"):
        s.LOADERS[loader](io.BytesIO(ours({f"archive/{k}": v for k, v in files.items()})))
