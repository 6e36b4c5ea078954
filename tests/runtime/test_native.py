"""PyTorch's native runtime, which only torch 2.9 to 2.11 have."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compiled_models import Net, assert_runs_like, export_net, needs_compiler, net_package
from cpp.building import needs_cpp
from support import TORCH, assert_same_values, export, mlp, run, saved
from torch.export import Dim

import pt2kit
from pt2kit.errors import InputError, UnsupportedError

needs_native = pytest.mark.skipif(TORCH > (2, 11), reason="this torch has no native runtime")


def native(program, **options):
    return pt2kit.load_module(io.BytesIO(saved(program)), "native", **options)


@pytest.mark.skipif(TORCH <= (2, 11), reason="this torch has the native runtime")
@needs_cpp
@pytest.mark.usefixtures("shared_cache")
def test_a_torch_without_it_gets_ours():
    module = native(export_net(Net()))
    assert module.runtime == "cpp"
    assert_runs_like(module, Net())


@needs_native
def test_it_runs_with_containers_and_updates_and_checks_its_inputs():
    module, net = native(export_net(Net())), Net()
    assert module.runtime == "native"
    for rows in (3, 9):
        assert_runs_like(module, net, rows)
    with pytest.raises(InputError, match="at most 40"):
        assert_runs_like(module, net, 41)


@needs_native
@needs_compiler
def test_it_runs_the_program_of_a_compiled_package():
    assert_runs_like(pt2kit.load_module(net_package(), "native", mmap=True), Net())


@needs_native
def test_it_runs_each_of_several_programs_that_share_weights():
    programs, x = {"a": mlp(0), "b": mlp(0, dynamic=False), "c": mlp(1)}, torch.randn(5, 4)
    for name, program in programs.items():
        assert_same_values(native(programs, model=name)(x), program.module()(x))


BASE = torch.arange(12.0).view(3, 4)
PROGRAMS = {
    "weight views": lambda: export(
        lambda m, x: x[0] + m.row + m.column.sum(), BASE, row=BASE[1], column=BASE[:, 2]
    ),
    "tensors with gaps": lambda: export(lambda m, x: x[:, ::2] * 2, BASE),
    "expanded tensors": lambda: export(lambda m, x: x[0].expand(50, 4) * 2, BASE),
    "negative sizes": lambda: export(
        lambda m, x: (x * ((x.shape[0] - 10) // 3), x + (x.shape[0] - 10) % 3),
        BASE,
        dynamic=[{0: Dim.DYNAMIC}],
    ),
    "a number among the inputs": lambda: export(
        lambda m, x, n: x * n, BASE, 5, dynamic=[None, Dim.DYNAMIC]
    ),
    "results that it did not compute": lambda: export(lambda m, x: (x, None, 3, x), BASE),
    "one result twice": lambda: export(lambda m, x: ((y := x + 1), [y]), BASE),
}


@needs_native
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_it_would_get_wrong_by_itself(name):
    program = PROGRAMS[name]()
    args = program.example_inputs[0]
    assert_same_values(run(native(program), args), run(program.module(), args))


@needs_native
def test_what_it_cannot_run_is_refused_by_name():
    def with_autocast(module, x):
        with torch.autocast("cpu"):
            return x @ x.T

    with pytest.raises(UnsupportedError, match='has no wrap_with_autocast.*runtime="python"'):
        native(export(with_autocast, BASE))


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("suite", ["corpus", "round_trips"])
def test_it_runs_what_it_runs_from_stock_and_nothing_wrongly(suite, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    command = [sys.executable, Path(__file__).with_name("drive_native.py"), suite]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
