"""Real tensors off the CPU: on a GPU if there is one, and on the device of ``toy_device.cpp``."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpp.building import HAS_COMPILER
from servers import web_server
from support import export, saved, stock_saved

import pt2kit
from pt2kit.errors import CorruptArchiveError, UnsupportedError

IS_TOY = hasattr(torch, "toy")
KIND = "toy" if IS_TOY else "mps" if torch.mps.is_available() else "cuda"
COUNT = getattr(torch, KIND).device_count()
FIRST, SECOND = f"{KIND}:0", f"{KIND}:1"
needs_one = pytest.mark.skipif(COUNT < 1, reason="needs a GPU")
needs_two = pytest.mark.skipif(COUNT < 2, reason="needs two GPUs")
LOADERS = {
    "load": lambda data, **options: pt2kit.load(io.BytesIO(data), **options).module(),
    "load_module": lambda data, **options: pt2kit.load_module(io.BytesIO(data), **options),
}
if HAS_COMPILER:
    LOADERS["cpp"] = lambda data, **options: pt2kit.load_module(io.BytesIO(data), "cpp", **options)
    LOADERS["fast"] = lambda data, **options: pt2kit.load_module(
        io.BytesIO(data), "fast", **options
    )
by_loader = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.mark.skipif(IS_TOY, reason="this is that run")
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
def test_these_tests_on_the_toy_device():
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__]
    command += ["-p", "devices.toy_device", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert " 1 skipped" in result.stdout.splitlines()[-1]


class Model(torch.nn.Module):
    """With views, a tie, state, a constant, and a device in the graph."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        flat = torch.randn(5_000_000).to(device)  # More than one piece is copied off the device.
        self.a = self.tied = torch.nn.Parameter(flat[:16].view(4, 4))
        self.b = torch.nn.Parameter(flat[-16:].view(4, 4).T)
        self.register_buffer("calls", torch.zeros(1).to(device))
        self.constant = torch.ones(4).to(device)

    def forward(self, x):
        self.calls.add_(1)
        y = x @ self.a @ self.b @ self.tied + self.constant
        return y + torch.ones(4, device=x.device) * self.calls


def exported_on(device):
    return torch.export.export(Model(device), (X.to(device),))


def assert_runs_on(module, device, *, has_views=True):
    eager = Model("cpu")
    for _ in range(2):
        found = module(X.to(device))
        assert found.device == torch.device(device)
        torch.testing.assert_close(found.cpu(), eager(X), rtol=1e-4, atol=1e-4)
    assert {str(weight.device) for weight in module.state_dict().values()} == {device}
    addresses = {weight.untyped_storage().data_ptr() for weight in (module.a, module.b)}
    assert len(addresses) == 1 or not has_views


@pytest.fixture(scope="module")
def archive():
    return saved(exported_on(FIRST))


@needs_one
@by_loader
@pytest.mark.parametrize(
    ("rule", "device"),
    [
        (None, FIRST),
        ("cpu", "cpu"),
        (KIND, FIRST),
        ({KIND: "cpu"}, "cpu"),
        (lambda storage, tag: storage, "cpu"),
        pytest.param(SECOND, SECOND, marks=needs_two),
        pytest.param({FIRST: SECOND}, SECOND, marks=needs_two),
    ],
)
def test_map_location(archive, load, rule, device):
    assert_runs_on(load(archive, map_location=rule), device)


@needs_one
def test_a_mapped_file_and_a_program_of_the_cpu(tmp_path):
    pt2kit.save(exported_on("cpu"), path := tmp_path / "m.pt2")
    module = pt2kit.load_module(path, map_location=FIRST, mmap=True)
    assert_runs_on(pickle.loads(pickle.dumps(module)), FIRST, has_views=False)
    assert_runs_on(module, FIRST)
    assert_runs_on(pt2kit.load_module(path).to(FIRST), FIRST, has_views=False)


@needs_one
def test_weights_come_from_a_server_in_few_requests_through_few_buffers(monkeypatch):
    from pt2kit.objects import memory

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1 << 22))
    model.extra = torch.nn.ParameterList(torch.randn(200_000) for _ in range(100))
    model.forward = lambda x: model[0](x)
    data, on_host, host_bytes = saved(torch.export.export(model, (X,))), [], memory.host_bytes
    monkeypatch.setattr(memory, "host_bytes", lambda t: on_host.append(t.nbytes) or host_bytes(t))
    with web_server() as server:
        found = pt2kit.load_module(server.put("a.pt2", data), map_location=FIRST).state_dict()
        assert len(server.requests) < 30 and server.sent <= 1.01 * len(data)
        assert len(on_host) <= 16 and max(on_host) <= 8 << 20
        damaged = data[: len(data) // 2] + b"damage" + data[len(data) // 2 + 6 :]
        with pytest.raises(CorruptArchiveError, match="CRC"):
            pt2kit.load_module(server.put("a.pt2", damaged), map_location=FIRST)
    assert {weight.device for weight in found.values()} == {torch.device(FIRST)}
    on_cpu = {name: weight.cpu() for name, weight in found.items()}
    torch.testing.assert_close(on_cpu, model.state_dict(), rtol=0, atol=0)


@needs_one
def test_stock_torch_reads_and_writes_it(archive):
    found = torch.export.load(io.BytesIO(archive)).module()(X.to(FIRST))
    torch.testing.assert_close(found.cpu(), Model("cpu")(X), rtol=1e-4, atol=1e-4)
    program = export(lambda m, x: x * m.scale, X.to(FIRST), buffers={"scale": X.to(FIRST)})
    found = LOADERS["load_module"](stock_saved(program))(X.to(FIRST))
    assert (found.device.type, found.cpu().tolist()) == (KIND, (X * X).tolist())


@needs_one
@pytest.mark.parametrize("target", [None, "2.8"])
def test_convert_in_both_directions(archive, target):
    pt2kit.convert(io.BytesIO(archive), on_cpu := io.BytesIO(), device="cpu", target=target)
    assert_runs_on(pt2kit.load_module(on_cpu), "cpu")
    pt2kit.convert(on_cpu, back := io.BytesIO(), device=FIRST)
    assert_runs_on(pt2kit.load_module(back), FIRST)
    assert pt2kit.diff(back, io.BytesIO(archive)) == []


@needs_two
@by_loader
def test_a_deliberate_move_to_the_cpu_stays(load):
    program = export(lambda m, x: (x * 2).cpu() + m.bias, X.to(FIRST), buffers={"bias": X})
    found = load(saved(program), map_location=SECOND)(X.to(SECOND))
    assert found.device.type == "cpu" and torch.equal(found, X * 3)


SEEN = []


@torch.library.custom_op("pt2kit_test::note_autocast", mutates_args=())
def note_autocast(x: torch.Tensor) -> torch.Tensor:
    SEEN.append((torch.is_autocast_enabled(KIND), torch.is_autocast_enabled("cpu")))
    return x.clone()


note_autocast.register_fake(lambda x: torch.empty_like(x))


@needs_one
@by_loader
def test_an_autocast_region_moves_with_its_tensors(load):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return note_autocast(x)

    module = load(saved(export(forward, X)), map_location=FIRST)
    SEEN.clear()
    module(X.to(FIRST))
    assert SEEN == [(True, False)]


@needs_one
def test_a_quantized_tensor_is_placed_or_refused():
    program = export(lambda m, x: x + 1, X)
    program.state_dict["table"] = table = torch.quantize_per_tensor(X, 0.1, 0, torch.qint8)
    if KIND != "cuda":
        with pytest.raises(UnsupportedError, match=f"'table'.*qint8.*{FIRST}.*map_location"):
            pt2kit.load(io.BytesIO(saved(program)), map_location=FIRST)
        return
    found = pt2kit.load(io.BytesIO(saved(program)), map_location=FIRST).state_dict["table"]
    assert found.is_cuda and torch.equal(found.dequantize().cpu(), table.dequantize())


@needs_one
def test_examples_go_to_wherever_the_model_runs():
    on_cpu = io.BytesIO(saved(exported_on("cpu"), examples=[(X,), (X * 2,)]))
    report = pt2kit.check(on_cpu, device=FIRST, tolerances=1e-2)
    assert report and report.checked_with["device"].startswith(FIRST)
    found = pt2kit.compare(on_cpu, device=("cpu", FIRST), tolerances=1e-2)
    assert found and len(found.layers) > 4
    on_device = io.BytesIO(saved(exported_on(FIRST), examples=True))
    assert pt2kit.check(on_device) and pt2kit.check(on_device, device="cpu", tolerances=1e-2)
    pt2kit.convert(on_cpu, moved := io.BytesIO(), device=FIRST)
    assert pt2kit.check(moved, tolerances=1e-2).checked_with["device"].startswith(FIRST)
