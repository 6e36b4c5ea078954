"""Five pretrained models, which are downloaded, and a tensor over 4 GiB."""

import runpy
import zipfile
from pathlib import Path

import pytest
import torch
from support import export, run_python
from torch.export.pt2_archive._package import load_pt2 as stock_load_pt2

import pt2kit

pytestmark = pytest.mark.slow

IN_A_FRESH_PROCESS = """
    import sys, torch, pt2kit
    ours, stock, recorded = sys.argv[1:]
    args, want = torch.load(recorded)
    with torch.no_grad():
        direct = [pt2kit.load_module(path) for path in (ours, stock)]
        assert not any(isinstance(module, torch.fx.GraphModule) for module in direct)
        programs = pt2kit.load(ours), pt2kit.load(stock), torch.export.load(ours)
        results = [module(*args) for module in (*direct, *(p.module() for p in programs))]
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], want, rtol=1e-4, atol=1e-4)
    print("transformers" in sys.modules)
"""


@pytest.fixture(scope="module")
def models():
    pytest.importorskip("transformers")
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))


@pytest.mark.parametrize("name", ["minilm", "resnet50", "distilgpt2", "t5_small", "whisper_tiny"])
def test_each_side_reads_what_the_other_wrote(models, name, tmp_path):
    module, args, shapes = models[name]()
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    paths = [tmp_path / name for name in ("ours.pt2", "stock.pt2", "recorded.pt")]
    pt2kit.save(program, paths[0])
    torch.export.save(program, paths[1])
    larger = tuple(torch.cat([arg, arg[:1]]) for arg in args)
    with torch.no_grad():
        torch.save((larger, module(*larger)), paths[2])
    assert run_python(IN_A_FRESH_PROCESS, *paths) == "False"


@pytest.mark.parametrize("copies", [1, 2])
def test_two_programs_store_their_weights_once(models, copies, tmp_path):
    pairs = [models["distilgpt2_pair"]() for _ in range(copies)]
    programs = {"prefill": pairs[0]["prefill"], "decode": pairs[-1]["decode"]}
    path = pt2kit.package_pt2(tmp_path / "pair.pt2", exported_programs=programs)
    unique = {t.data_ptr(): t.nbytes for t in programs["prefill"].state_dict.values()}
    with zipfile.ZipFile(path) as archive:
        graphs = sum(i.file_size for i in archive.infolist() if "/models/" in i.filename)
    ratio = path.stat().st_size / (sum(unique.values()) + graphs)
    print(f"{ratio:.5f} times the unique weights and the graphs")
    assert ratio <= 1.02
    for name, loaded in stock_load_pt2(str(path)).exported_programs.items():
        args = programs[name].example_inputs[0]
        assert torch.equal(loaded.module()(*args), programs[name].module()(*args))


def test_a_tensor_over_four_gibibytes(tmp_path):
    big = torch.zeros((4 << 30) + 4096, dtype=torch.uint8)
    big[::4099] = 7
    big[-3:] = torch.tensor([1, 2, 3])
    buffers = {"big": big, "after": torch.arange(3)}
    program = export(lambda m, x: m.big[-3:] + m.after + x, torch.ones(3), buffers=buffers)
    pt2kit.save(program, path := tmp_path / "big.pt2")
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert max(info.file_size for info in archive.infolist()) == big.numel()
    for load in (pt2kit.load, lambda f: pt2kit.load(f, mmap=True), torch.export.load):
        loaded = load(path)
        assert torch.equal(loaded.state_dict["big"], big)
        assert loaded.module()(torch.ones(3)).tolist() == [2, 4, 6]
        del loaded
    path.unlink()
