"""Builds on a real GPU. Each test skips without the hardware that it needs."""

import functools

import pytest
import torch

import pt2kit

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Model(torch.nn.Module):
    def __init__(self, seed=0, device=DEVICE):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(64, 64).to(device).requires_grad_(False)
        # On CUDA it stays on the CPU, so the compiler makes a copy of it.
        self.register_buffer("table", torch.randn(64).to("cpu" if DEVICE == "cuda" else device))

    def forward(self, x):
        return self.layer(x).relu() + self.table.to(x.device)


def inputs(device=DEVICE):
    return torch.linspace(-1, 1, 256).view(4, 64).to(device)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    @functools.cache
    def package(library=pt2kit):
        path = str(tmp_path_factory.mktemp("gpu") / "a.pt2")
        program = torch.export.export(Model(), (inputs(),))
        return library.aoti_compile_and_package(program, package_path=path)

    return package


@pytest.mark.parametrize("mmap", [False, True])
def test_a_build_runs_and_takes_new_weights(package, mmap):
    module = pt2kit.load_module(package(), "auto", mmap=mmap)
    assert module.runtime == "aoti"
    torch.testing.assert_close(module(inputs()), Model()(inputs()))
    module.load_constants(Model(1).state_dict(), check_full_update=True)
    torch.testing.assert_close(module(inputs()), Model(1)(inputs()))


@needs_cuda
@pytest.mark.parametrize("is_stock", [False, True])
def test_a_captured_graph_sees_new_weights(package, is_stock):
    import torch._inductor

    path, x = package(torch._inductor) if is_stock else package(), inputs()
    runner = pt2kit.aoti_load_package(path, run_single_threaded=True)
    runner(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = runner(x)
    for seed in (1, 2):
        runner.load_constants(Model(seed).state_dict(), check_full_update=True)
        graph.replay()
        torch.testing.assert_close(y, Model(seed)(x))


@needs_cuda
def test_a_dropped_runner_gives_its_memory_back(package):
    pt2kit.aoti_load_package(package())(x := inputs())
    before = torch.cuda.memory_allocated()
    for _ in range(5):
        pt2kit.aoti_load_package(package())(x)
    assert torch.cuda.memory_allocated() == before


@needs_two
@pytest.mark.parametrize(
    ("options", "index"), [({}, 1), ({"map_location": "cuda:0"}, 0), ({"device_index": 0}, 0)]
)
def test_the_code_and_its_weights_go_to_one_device(package, options, index):
    path, device = package(), torch.device("cuda", index)
    with torch.cuda.device(1):
        runner = pt2kit.aoti_load_package(path, **options)
    assert runner.state_dict()["layer.weight"].device == device
    with torch.cuda.device(device):
        torch.testing.assert_close(runner(inputs(device)), Model(0, device)(inputs(device)))
