"""The C++ runtime beside stock's module and beside TorchScript. It needs CMake and a compiler."""

from __future__ import annotations

import subprocess
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from measure import Row, interleaved
from pretrained import NAMES

import pt2kit


def _saved(name: str, folder: Path) -> tuple[torch.export.ExportedProgram, tuple]:
    import models

    module, args, shapes = getattr(models, name)()
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    pt2kit.save(program, folder / "model.pt2", cpp=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.jit.trace(module, args, check_trace=False).save(folder / "trace.pt")
    torch.save(args, folder / "inputs.pt")
    return program, args


def _calls(module: Callable, args: tuple, count: int) -> None:
    with torch.inference_mode():
        for _ in range(count):
            module(*args)


def _throughput(folder: Path, repeats: int) -> Iterator[Row]:
    program, args = _saved("narrow_llama", folder)
    modules = {
        "cpp": pt2kit.load_module(folder / "model.pt2", "cpp"),
        "stock": program.module(),
        "TorchScript": torch.jit.load(folder / "trace.pt"),
    }
    for count in (1, 2):
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as threads:

            def twenty(module: Callable, count: int = count) -> None:
                list(threads.map(partial(_calls, module, args), [20 // count] * count))

            times = interleaved(
                {name: partial(twenty, m) for name, m in modules.items()}, 5 * repeats
            )
        for peer in ("stock", "TorchScript"):
            name = f"narrow_llama: a call, on {count} thread(s)"
            yield Row(name, times["cpp"] / 20, times[peer] / 20, peer)


def _model_rows(name: str, folder: Path, program: Path, repeats: int) -> Iterator[Row]:
    _, args = _saved(name, folder)
    archive, trace = folder / "model.pt2", folder / "trace.pt"
    modules = pt2kit.load_module(archive, "cpp"), torch.jit.load(trace)
    for module in modules:  # TorchScript optimises its graph in the first calls.
        _calls(module, args, 3)
    calls = {number: partial(_calls, module, args, 1) for number, module in enumerate(modules)}
    rounds = repeats * (2 if name == "whisper_tiny" else 6)
    yield Row(f"{name}: a call", *interleaved(calls, rounds).values(), "TorchScript")
    starts = {
        how: partial(subprocess.check_output, [program, how, file, folder / "inputs.pt"])
        for how, file in (("archive", archive), ("mapped", archive), ("trace", trace))
    }
    copied, mapped, traced = interleaved(starts, repeats).values()
    yield Row(f"{name}: process to first answer", copied, traced, "jit::load")
    yield Row(f"{name}: the same, mapped", mapped, traced, "jit::load")


def cpp(folder: Path, repeats: int) -> Iterator[Row]:
    yield from _throughput(folder, repeats)
    prefixes = f"{Path(pt2kit.__file__).parent / 'cpp'};{torch.utils.cmake_prefix_path}"
    settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PREFIX_PATH={prefixes}"]
    for command in (
        ["-S", Path(__file__).with_name("first_answer"), "-B", folder / "build", *settings],
        ["--build", folder / "build", "-j2"],
    ):
        subprocess.run(["cmake", *command], check=True, capture_output=True)
    for name in NAMES:
        yield from _model_rows(name, folder, folder / "build" / "first_answer", repeats)
