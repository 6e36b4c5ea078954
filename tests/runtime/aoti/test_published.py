"""Builds as people publish them: without a program, and some in the layout of torch 2.6."""

import io
import json
import re
import zipfile

import pytest
import torch
from compiled_models import (
    bound_package,
    edited,
    files_of,
    head_package,
    needs_compiler,
    net_package,
)
from runtime.aoti.watched import Watched, X, inside_package, pickled_package
from support import members

import pt2kit
from pt2kit.errors import CorruptArchiveError, UnsupportedError

pytestmark = needs_compiler


def described(file):
    with pt2kit.open(file) as archive:
        (build,) = archive.builds
    return build


def types(values):
    return {value.name: re.sub(r"s\d+", "s", value.type) for value in values}


def test_inputs_outputs_and_weights_come_from_the_source():
    build = described(head_package())
    assert types(build.inputs) == {"arg_0": "float32[s, 256]"}
    assert types(build.outputs) == {"output": "float32[s, 256]"}
    assert [(r.name, r.max) for r in build.ranges] == [(build.outputs[0].shape[0], 64)]
    assert {(w.name, w.kind, w.dtype, w.shape, w.bytes) for w in build.weights} == {
        ("layer.weight", "parameter", "float32", (256, 256), 262144),
        ("layer.bias", "parameter", "float32", (256,), 1024),
    }
    assert build.has_weights and build.metadata["AOTI_DEVICE_KEY"] == "cpu"
    assert pt2kit.verify(head_package()).builds == (build,)


def test_containers_and_the_authors_metadata_are_shown(tmp_path):
    files = files_of(net_package(), tmp_path / "net")
    build = described(pt2kit.package_aoti(tmp_path / "a.pt2", files))
    assert build.metadata["author"] == "tests"
    # One leaf of the call is a number, and the source does not say which.
    assert list(types(build.inputs)) == ["tensor_0", "tensor_1", "tensor_2"]
    assert types(build.outputs) == {
        "output['y']": "float32[s, 3]",
        "output['calls']": "float32[1]",
        "output['rows']": "not recorded",
    }
    assert pt2kit.verify(net_package()).builds == ()


def test_missing_weights_and_a_missing_source_are_said(tmp_path):
    files = files_of(head_package(), tmp_path / "head")
    build = described(pt2kit.package_aoti(tmp_path / "a.pt2", files))
    assert (build.has_weights, len(build.weights)) == (False, 2)
    bare = [name for name in files if not name.endswith(".cpp")]
    build = described(pt2kit.package_aoti(tmp_path / "a.pt2", bare))
    assert (build.inputs, build.outputs, build.weights, build.has_weights) == (None,) * 4


def test_custom_operators_and_classes_are_requirements():
    needs = {
        ("operator", "pt2kit_test::scale"),
        ("class", "__torch__.torch.classes.pt2kit_test.Scaler"),
    }
    assert {(r.kind, r.name) for r in described(bound_package()).requirements} == needs
    report = pt2kit.verify(bound_package(), strict=True, trust={"model"})
    assert len(report.findings) == 2 and "pt2kit_test::scale" in repr(report.findings)
    assert pt2kit.verify(bound_package(), strict=True, trust={"model", *dict(needs).values()})
    names = [need.name for need in pt2kit.verify(pickled_package()).requirements]
    assert names.count("pt2kit_watched::look") == 1


def test_a_list_of_calls_that_torch_could_not_read_is_a_finding():
    def cut(files, _):
        (name,) = (name for name in files if name.endswith(".wrapper.json"))
        files[name] = files[name][:-9]

    (finding,) = pt2kit.verify(edited(bound_package(), cut)).findings
    assert finding.kind == "damaged" and "wrapper.json" in finding.message


def early_package(path, source=bytes, version="0"):
    """No root folder, no ``archive_version``, one source, and only the device in the metadata."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive_format", "pt2")
        if version is not None:
            archive.writestr("version", version)
        for name, data in members(inside_package().read_bytes()).items():
            if ".wrapper" in name:
                data = '{"AOTI_DEVICE_KEY": "cpu"}' if name.endswith("_metadata.json") else data
                data = source(data) if name.endswith(".cpp") else data
                archive.writestr(name.replace(".wrapper", ""), data)
    return path


def as_in_torch_2_6(source):
    """Its specs have escapes, it has no checks of inputs, and it takes no tensors as weights."""
    text = re.sub(r'R"\((.*)\)"', lambda spec: json.dumps(spec[1]), source.decode())
    return re.sub("UserManaged|_expected_dtype", "", text).encode()


def test_the_early_layout_works_in_every_reader_and_tool(tmp_path):
    path = early_package(tmp_path / "a.pt2")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert pt2kit.verify(path).ok and pt2kit.is_pt2_package(path)
    assert [need.name for need in described(path).requirements] == ["pt2kit_watched::look"]
    pt2kit.convert(path, converted := tmp_path / "b.pt2")
    assert pt2kit.diff(path, converted) == []
    pt2kit.merge({"model": path}, merged := io.BytesIO())
    pt2kit.set_extra(path, extended := tmp_path / "c.pt2", "note", "text")
    assert pt2kit.load_pt2(extended).extra_files == {"note": "text"}
    for file in (path, tmp_path / "unpacked", converted, merged, extended):
        for runner in (
            pt2kit.load_module(file, "auto"),
            *pt2kit.load_pt2(file).aoti_runners.values(),
        ):
            torch.testing.assert_close(runner(X), Watched()(X), check_device=False)
    with pytest.raises(pt2kit.Pt2Error, match="only compiled code"):
        pt2kit.load(path)


def test_the_version_of_the_early_layout_is_checked(tmp_path):
    with pytest.raises(UnsupportedError, match="version: the archive has version b'1'"):
        pt2kit.open(early_package(tmp_path / "a.pt2", version="1"))
    with pytest.raises(CorruptArchiveError, match="archive_version: the member is missing"):
        pt2kit.open(early_package(tmp_path / "a.pt2", version=None))


def test_early_code_runs_and_refuses_new_weights(tmp_path):
    path = early_package(tmp_path / "a.pt2", as_in_torch_2_6)
    assert types(described(path).inputs) == {"arg_0": "not recorded"}
    assert list(types(described(path).outputs)) == ["output[0]", "output[1]"]
    with pytest.raises(UnsupportedError, match="what its inputs must be.*'unchecked_calls'"):
        pt2kit.aoti_load_package(path)
    runner = pt2kit.aoti_load_package(path, trust={"unchecked_calls"})
    with pytest.raises(UnsupportedError, match="'shift' is in code from a torch older than 2.8"):
        runner.load_constants({"shift": X[0]}, check_full_update=False)
    torch.testing.assert_close(runner(X), Watched()(X), check_device=False)


def test_the_instruction_set_of_early_code_comes_from_its_compile_command(tmp_path, monkeypatch):
    path = early_package(tmp_path / "a.pt2", lambda source: source + b" -mavx2 -mavx512f")
    assert described(path).instruction_set == "AVX512"
    monkeypatch.setattr("pt2kit.runtime.aoti.host.cpu_features", lambda: {"avx2", "fma"})
    with pytest.raises(UnsupportedError, match="lacks.*avx512f"):
        pt2kit.aoti_load_package(path)
