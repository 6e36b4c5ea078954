"""Weights: aliasing, sharing between programs, mapping and placement."""

import copy
import io
import sys
import zipfile

import pytest
import torch
from support import (
    assert_round_trips,
    export,
    members,
    mlp,
    rezipped,
    round_trip,
    run_python,
    saved,
)
from torch.export.pt2_archive import _package
from torch.nn import Parameter

import pt2kit


def counter(total=None):
    total = torch.zeros(1000) if total is None else total
    return export(
        lambda m, x: m.total.add_(x) + m.other,
        torch.ones(1000),
        buffers={"total": total, "other": torch.zeros(1000)},
    )


def payloads(data):
    return [name for name in members(data) if name.startswith("data/weights/weight_")]


def address(tensor):
    return torch._C._data_address(tensor)


def test_payloads_are_raw_and_aligned():
    program = mlp()
    data = saved(program)
    raw = program.state_dict["0.weight"].detach().numpy().tobytes()
    assert members(data)["data/weights/weight_0"] == raw
    assert data.index(raw) % 64 == 0
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


def test_equal_buffers_of_one_program_stay_apart():
    loaded = assert_round_trips(counter(), stock_reads=True)
    assert loaded.state_dict["total"].sum() == 1000
    assert loaded.state_dict["other"].sum() == 0


@pytest.mark.parametrize("mmap", [False, True])
def test_programs_store_equal_weights_once_and_keep_their_writes(tmp_path, mmap):
    path = pt2kit.package_pt2(
        tmp_path / "m.pt2", exported_programs={"a": counter(), "b": counter()}
    )
    before = path.read_bytes()
    assert len(payloads(before)) == 2
    a, b = pt2kit.load_pt2(path, mmap=mmap).exported_programs.values()
    assert address(a.state_dict["total"]) != address(b.state_dict["total"])
    a.module()(torch.ones(1000))
    assert (a.state_dict["total"].sum(), b.state_dict["total"].sum()) == (1000, 0)
    assert path.read_bytes() == before
    assert list(_package.load_pt2(str(path)).exported_programs) == ["a", "b"]


@pytest.mark.parametrize("mmap", [False, True])
def test_programs_that_shared_a_storage_share_it_again(tmp_path, mmap):
    cache = torch.zeros(1000)
    programs = {"a": counter(cache), "b": counter(cache)}
    path = pt2kit.package_pt2(tmp_path / "m.pt2", exported_programs=programs)
    a, b = pt2kit.load_pt2(path, mmap=mmap).exported_programs.values()
    a.module()(torch.ones(1000))
    a.state_dict["other"].add_(1)
    assert (b.state_dict["total"].sum(), b.state_dict["other"].sum()) == (1000, 0)


def test_weights_that_differ_in_one_late_byte_are_not_merged():
    first, second = counter(), counter()
    second.state_dict["total"][-1] = 1
    second.state_dict["other"][-2] = 1
    assert len(payloads(saved({"a": first, "b": second}))) == 4


def test_aliases_that_are_only_read_stay_readable_by_stock():
    base = torch.arange(4.0)
    buffers = {"values": base, "bits": base.view(torch.int32)}
    program = export(
        lambda m, x: (x + m.values + m.head.sum()).relu_() + m.bits,
        torch.ones(4),
        buffers=buffers,
        head=base[:2],
    )
    loaded = assert_round_trips(program, stock_reads=True)
    tensors = [*loaded.state_dict.values(), *loaded.constants.values()]
    assert len(tensors) == 3
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


def test_aliases_that_are_written_through_a_view_need_pt2kit():
    base = torch.zeros(4)
    program = export(
        lambda m, x: (m.all[1:].add_(x), m.head + 0)[1],
        torch.ones(3),
        buffers={"all": base},
        head=base[:2],
    )
    assert_round_trips(program, stock_reads=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(4).to_sparse_csr(),
        lambda: torch.eye(4).to_sparse_bsc((2, 2)),
        lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        lambda: torch.quantize_per_tensor(torch.randn(4, 2), 0.1, 3, torch.qint8),
        lambda: torch.quantize_per_channel(
            torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8
        ),
        lambda: torch.randn(4, dtype=torch.complex64).conj().imag,
        lambda: torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)]),
        lambda: torch.empty(8, device="meta")[1::3],
    ],
)
def test_every_kind_of_tensor_is_kept_for_us_and_for_stock(make):
    program, tensor = mlp(), make()
    program.state_dict["spare"] = tensor
    data = saved(program)
    for load in (pt2kit.load, torch.export.load):
        assert repr(load(io.BytesIO(data)).state_dict["spare"]) == repr(tensor)


def test_mapped_weights_are_views_of_the_file(tmp_path):
    program = export(lambda m, x: x + m.w.sum(), torch.ones(1), w=Parameter(torch.zeros(4096)))
    path = tmp_path / "m.pt2"
    pt2kit.save(program, path)
    copied, mapped = pt2kit.load(path), pt2kit.load(path, mmap=True, prefetch=True)
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(bytes(4 * 4096)) + 8192)
        file.write(b"\xff" * 4)
    assert copied.state_dict["w"].count_nonzero() == 0
    assert mapped.state_dict["w"].count_nonzero() > 0
    for options in ({}, {"mmap": True}):
        with pytest.raises(pt2kit.Pt2Error, match="weight_0"):
            pt2kit.load(path, **options)
        assert pt2kit.load(path, verify=False, **options).state_dict["w"].count_nonzero() > 0


class Counting(io.BytesIO):
    count = 0

    def readinto(self, buffer):
        self.count += (size := super().readinto(buffer))
        return size

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data


def big(seed):
    weight = Parameter(torch.randn(1 << 20, generator=torch.Generator().manual_seed(seed)))
    return export(
        lambda m, x: x + m.w.sum() + torch.ones(2, device=x.device), torch.ones(2), w=weight
    )


@pytest.mark.parametrize("rule", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_meta_reads_no_weights(rule):
    file = Counting(saved(big(0)))
    loaded = pt2kit.load(file, map_location=rule)
    assert file.count < 1 << 20
    assert loaded.state_dict["w"].is_meta
    assert all(node.meta["val"].is_meta for node in loaded.graph.find_nodes(op="placeholder"))
    assert loaded.module()(torch.ones(2, device="meta")).is_meta


@pytest.mark.parametrize("load", [pt2kit.load, pt2kit.load_module])
def test_one_program_of_many_reads_only_its_weights(load):
    file = Counting(saved({f"m{seed}": big(seed) for seed in range(3)}))
    load(file, model="m1")
    assert 4 << 20 <= file.count < 5 << 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("rule", ["cpu", {"cuda:0": "cpu"}, lambda storage, location: storage])
def test_a_program_saved_on_cuda_is_moved_to_the_cpu(rule):
    program = big(0)
    files = members(saved(program))
    del files["pt2kit/manifest.json"]
    on_cpu, on_cuda = b'{"type":"cpu","index":null}', b'{"type":"cuda","index":0}'
    files = {
        name: data.replace(on_cpu, on_cuda) if name.endswith(".json") else data
        for name, data in files.items()
    }
    with pytest.raises(pt2kit.Pt2Error, match='cuda:0.*map_location="cpu"'):
        pt2kit.load(rezipped(files))
    for module in (
        pt2kit.load(rezipped(files), map_location=rule).module(),
        pt2kit.load_module(rezipped(files), map_location=rule),
    ):
        assert torch.equal(module(torch.ones(2)), program.module()(torch.ones(2)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_weights_round_trip():
    program = torch.export.export(torch.nn.Linear(4, 2).cuda(), (torch.ones(3, 4).cuda(),))
    assert assert_round_trips(program, stock_reads=True).state_dict["weight"].is_cuda
    assert round_trip(program, map_location="cpu").module()(torch.ones(3, 4)).is_cpu


def test_a_deep_copy_of_shared_weights_is_independent():
    data = saved({"a": counter(), "b": counter()})
    a, b = pt2kit.load_pt2(io.BytesIO(data)).exported_programs.values()
    assert saved({"a": a, "b": b}) == data
    twin = copy.deepcopy(b)
    twin.state_dict["total"].add_(1)
    assert b.state_dict["total"].sum() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_makes_no_copy_of_the_weights(tmp_path):
    code = """
        import re, sys, torch, pt2kit
        def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        program = torch.export.export(torch.nn.Linear(8192, 8192), (torch.ones(8192),))
        before = peak()
        pt2kit.save(program, sys.argv[1])
        print((peak() - before) // 1024)
    """
    assert int(run_python(code, tmp_path / "m.pt2")) < 64


@pytest.mark.slow
def test_a_tensor_over_four_gibibytes(tmp_path):
    weight = torch.zeros((4 << 30) + 4096, dtype=torch.uint8)
    weight[::4099] = 7
    weight[-1] = 9
    buffers = {"huge": weight, "after": torch.arange(4.0)}
    program = export(lambda m, x: x + m.huge[-4:] + m.after, torch.ones(4), buffers=buffers)
    path = tmp_path / "m.pt2"
    try:
        pt2kit.save(program, path)
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        for load in (pt2kit.load, lambda p: pt2kit.load(p, mmap=True), torch.export.load):
            loaded = load(path)
            assert torch.equal(loaded.state_dict["huge"], weight)
            assert torch.equal(loaded.module()(torch.ones(4)), program.module()(torch.ones(4)))
            del loaded
    finally:
        path.unlink(missing_ok=True)
