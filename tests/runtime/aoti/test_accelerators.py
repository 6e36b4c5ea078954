"""What is decided for a GPU build before its code loads. The files and the GPU are stand-ins."""

import json
import types

import pytest
import torch

import pt2kit
from pt2kit.errors import UnsupportedError

CUBIN, FATBIN = {"k.cubin": b"\x7fELF"}, {"k.fatbin": b"\x50\xed\x55\xba\x01\x00\x10\x00"}
EMBEDDED = {"m.wrapper.cpp": b'kernels_.k = loadKernel(__k_start, "k", 0);'}
EMBEDDED_FATBIN = EMBEDDED | {"m.wrapper.so": bytes(1 << 20) + FATBIN["k.fatbin"]}


class Reached(Exception):
    """torch's loader was called, with this index of a device."""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the index that torch's loader got. There are four GPUs, and number 2 is current."""

    def loader(path, model, single_threaded, runners, index):
        raise Reached(index)

    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", loader)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 2)
    monkeypatch.setattr(torch.version, "hip", None)
    for backend in (torch.cuda, torch.xpu, torch.mps):
        monkeypatch.setattr(backend, "is_available", lambda: True)
        monkeypatch.setattr(backend, "device_count", lambda: 4)

    def load(device="cuda", built="", gpu="80", files=CUBIN, isa="", **options):
        metadata = {"DEVICE_KEY": device, "COMPUTE_CAPABILITY": built, "CPU_ISA": isa}
        text = json.dumps({f"AOTI_{key}": value for key, value in metadata.items()}).encode()
        files = {"m.wrapper.so": b"", "m.wrapper.cpp": b"", "m.wrapper_metadata.json": text} | files
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        path = pt2kit.package_aoti(tmp_path / "a.pt2", [tmp_path / name for name in files])
        found = types.SimpleNamespace(major=gpu[:-1], minor=gpu[-1], gcnArchName=f"{gpu}:xnack-")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
        monkeypatch.setattr(torch.version, "hip", "6.4" if gpu.startswith("gfx") else None)
        with pytest.raises(Reached) as reached:
            pt2kit.aoti_load_package(path, **options)
        return reached.value.args[0]

    return load


@pytest.mark.parametrize(
    ("options", "index"),
    [
        ({}, 2),
        ({"map_location": "cuda"}, 2),
        ({"map_location": "cuda:0"}, 0),
        ({"map_location": torch.device("cuda", 1)}, 1),
        ({"map_location": {"cuda:0": "cuda:0"}}, 0),
        ({"map_location": {"cuda:0": "cuda:3"}}, 3),
        ({"map_location": {"xpu:0": "cpu"}}, 2),
        ({"device_index": 0}, 0),
        ({"device_index": 1, "map_location": "cuda"}, 1),
        ({"device": "xpu", "map_location": "xpu:0"}, 0),
    ],
)
def test_a_build_goes_to_the_device_that_was_asked_for(load, options, index):
    assert load(**options) == index


@pytest.mark.parametrize("options", [{}, {"map_location": "mps:0"}, {"device_index": 0}])
def test_torchs_mps_runner_gets_no_index(load, options):
    assert load("mps", files={}, **options) == -1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_location": "cuda:4"}, "no such device"),
        ({"device_index": 4}, "no such device"),
        ({"map_location": "cpu"}, "asks for cpu"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_a_device_that_is_not_there_cannot_be_overruled(load, options, message):
    with pytest.raises(UnsupportedError, match=message):
        load(ignore_machine=True, **options)


@pytest.mark.parametrize(
    ("built", "gpu", "files", "runs"),
    [
        ("80", "86", CUBIN, True),
        ("86", "89", CUBIN, True),
        ("90", "90", CUBIN, True),
        ("86", "80", CUBIN, False),
        ("80", "90", CUBIN, False),
        ("100", "103", CUBIN, False),
        ("80", "120", FATBIN, True),
        ("80", "75", FATBIN, False),
        ("80", "86", EMBEDDED, True),
        ("80", "90", EMBEDDED, False),
        ("80", "90", EMBEDDED_FATBIN, True),
        ("90", "80", {}, True),
        ("gfx90a", "gfx90a", {"k.hsaco": b"\x7fELF"}, True),
        ("gfx90a", "gfx942", {"k.hsaco": b"\x7fELF"}, False),
        ("gfx90a", "gfx942", {"k.hsaco": b"__CLANG_OFFLOAD_BUNDLE__"}, True),
        ("gfx90a", "90", {}, False),
        ("90", "gfx90a", {}, False),
    ],
)
def test_only_kernels_that_the_gpu_cannot_run_are_refused(load, built, gpu, files, runs):
    if not runs:
        with pytest.raises(UnsupportedError, match=f"'{built}', and this GPU has {gpu}"):
            load(built=built, gpu=gpu, files=files)
    assert load(built=built, gpu=gpu, files=files, ignore_machine=not runs) == 2


def test_another_host_cpu_stops_a_build_for_a_gpu_too(load, monkeypatch):
    monkeypatch.setattr("pt2kit.runtime.aoti.host.cpu_features", lambda: {"avx2", "fma", "f16c"})
    with pytest.raises(UnsupportedError, match="lacks.*avx512f"):
        load(isa="AVX512")
    assert load(isa="AVX512", ignore_machine=True) == 2
