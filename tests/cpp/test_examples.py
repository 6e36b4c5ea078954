"""The programs of ``examples/cpp``, each in a process without Python."""

import hashlib
import shutil
import subprocess

import pytest
import torch
from cpp.building import ROOT, built, execute, needs_cmake

import pt2kit

pytestmark = needs_cmake
EXAMPLES = ROOT / "examples" / "cpp"
ROWS = torch.arange(1.0, 9).view(2, 4)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))


@pytest.fixture
def path(planned, net):
    shapes = [{0: torch.export.Dim("batch")}]
    return planned(torch.export.export(net, (torch.ones(3, 4),), dynamic_shapes=shapes))


def numbers(text):
    return torch.tensor(
        [float(word) for word in text.split() if word != "loss"], dtype=torch.double
    )


def train(net):
    x, losses = torch.linspace(-1, 1, 64).view(16, 4), []
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(101):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(net(x), x.sum(1, True)))
        losses[-1].backward()
        optimizer.step()
    return pytest.approx([loss.item() for loss in losses[::50]], 1e-3)


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
@pytest.mark.parametrize("program", ["driver", "train_c"])
def test_the_programs_have_no_python_in_them(program):
    libraries = subprocess.check_output(["ldd", built() / program], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libtorch_cpu.so" in names and not [name for name in names if "python" in name]


def test_a_call_from_c(path, net):
    torch.testing.assert_close(numbers(execute("run", path)).float(), net(ROWS)[:, 0])
    assert "cannot be opened (No such file" in execute("run", path.with_name("none"), status=1)


def test_training_from_cpp(path, net):
    port, _, losses = execute("train", path).partition("\n")
    assert port == "input: float32[batch, 4]"
    assert numbers(losses).tolist() == train(net)


def test_training_from_c_keeps_its_result(path, net):
    checkpoint = path.with_name("trained.safetensors")
    assert numbers(execute("train_c", path, checkpoint)).tolist() == train(net)
    pt2kit.replace_weights(path, checkpoint, path)
    torch.testing.assert_close(pt2kit.load_module(path).state_dict(), net.state_dict())
    torch.testing.assert_close(numbers(execute("run", path)).float(), net(ROWS)[:, 0])


class Potential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0], dtype=torch.double))

    def forward(self, positions):
        offsets = positions[:, None] - positions
        return (offsets.square() @ self.stiffness).neg().exp().sum()


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
def test_forces_from_fortran(planned, tmp_path):
    positions = torch.tensor([[0, 0, 0], [11, 0, 1], [2, 12, 0], [3, 4, 10]]).double() / 10
    shapes = [{0: torch.export.Dim("atoms")}]
    path = planned(torch.export.export(Potential(), (positions[:2],), dynamic_shapes=shapes))
    command = [
        "gfortran",
        "-std=f2018",
        "-Wall",
        "-Werror",
        EXAMPLES / "forces.f90",
        "-o",
        "forces",
    ]
    libraries = [f"-L{built()}", "-lpt2kit", f"-Wl,-rpath,{built()}"]
    subprocess.run([*command, *libraries], cwd=tmp_path, check=True)
    (slopes,) = torch.autograd.grad(Potential()(positions.requires_grad_()), positions)
    torch.testing.assert_close(numbers(execute(tmp_path / "forces", path)).view(4, 3), -slopes)
    assert "cannot be opened" in execute(tmp_path / "forces", tmp_path / "none", status=1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("rustc"), reason="needs Rust 1.80")
def test_a_pinned_call_from_rust(path, net, tmp_path):
    command = ["rustc", "--edition=2021", "-Dwarnings", EXAMPLES / "run.rs", f"-L{built()}"]
    subprocess.run([*command, f"-Clink-arg=-Wl,-rpath,{built()}"], cwd=tmp_path, check=True)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    got = numbers(execute(tmp_path / "run", path, digest))
    torch.testing.assert_close(got.float(), net(ROWS)[:, 0])
    assert f"its SHA-256 is {digest}" in execute(tmp_path / "run", path, "0" * 64, status=1)
