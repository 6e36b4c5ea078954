"""The fast runtime beside ONNX Runtime, OpenVINO, frozen TorchScript and AOTInductor.

python benchmarks/inference.py FOLDER [SUITE...]

The first run converts the models into FOLDER, which takes a quarter of an hour.
"""

from __future__ import annotations

import argparse
import compileall
import io
import json
import logging
import math
import runpy
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from chart import chart
from measure import MIB, Row, interleaved_probes, probe
from peers import ENGINES, TAKE_ARRAYS, Files

import pt2kit


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(5, 1000, (batch, length))


def _text(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length * 3 // 4 :] = 0
    return _tokens(batch, length), mask


class Case(NamedTuple):
    label: str
    model: str
    inputs: Callable[[], tuple[torch.Tensor, ...]]


CASES = (
    Case("narrow_llama 1x16", "narrow_llama", lambda: (_tokens(1, 16),)),
    Case("MiniLM 1x16", "minilm", lambda: _text(1, 16)),
    Case("MiniLM 8x128", "minilm", lambda: _text(8, 128)),
    Case("ResNet-50", "resnet50", lambda: (torch.randn(1, 3, 224, 224),)),
    Case("distilgpt2 1x1", "distilgpt2", lambda: _text(1, 1)),
    Case("distilgpt2 1x32", "distilgpt2", lambda: _text(1, 32)),
    Case("A tiny MLP", "mlp", lambda: (torch.randn(1, 32),)),
    Case("T5-small 32 to 16", "t5_small", lambda: (_tokens(1, 32), _tokens(1, 16))),
    Case("Whisper-tiny", "whisper_tiny", lambda: (torch.randn(1, 80, 3000), _tokens(1, 16))),
    Case("ViT-base", "vit_base", lambda: (torch.randn(1, 3, 224, 224),)),
    Case("bert-base 1x128", "bert_base", lambda: _text(1, 128)),
)


def least_times(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Give each call turns of some 30 ms for `seconds`, or three turns, and keep its least time."""
    least = dict.fromkeys(calls, math.inf)
    end = time.perf_counter() + seconds
    turns = 0
    while turns < 3 or time.perf_counter() < end:
        turns += 1
        for name, call in calls.items():
            time.sleep(0.01)  # The last engine's workers stop spinning.
            group = 50 if least[name] < 1e-4 else 1
            turn_end = time.perf_counter() + 0.03
            while (start := time.perf_counter()) < turn_end:
                for _ in range(group):
                    call()
                least[name] = min(least[name], (time.perf_counter() - start) / group)
    return least


class MachineLimits:
    """The best FLOP/s of a large product, and the best bytes/s of reading 256 MiB, so far."""

    def __init__(self) -> None:
        self.flops = 0.0
        self.bandwidth = 0.0
        square = torch.randn(1024, 1024)
        packed = torch.ops.mkldnn._reorder_linear_weight(square, 1024)
        product = torch.ops.mkldnn._linear_pointwise
        self._products = {
            "mm": lambda: square @ square,
            "onednn": lambda: product(square, packed, None, "none", [], ""),
        }
        row = torch.ones(1, 1024)
        layer = torch.nn.Linear(1024, 64 << 10, bias=False)
        pt2kit.save(torch.export.export(layer, (row,)), archive := io.BytesIO())
        archive.seek(0)
        fast = pt2kit.load_module(archive, "fast")
        self._bytes = layer.weight.nbytes
        self._reads = {
            "sum": layer.weight.sum,
            "torch": lambda: layer(row),
            "fast": lambda: fast(row),
        }

    def measure(self) -> None:
        self.flops = max(self.flops, 2 * 1024**3 / min(least_times(self._products, 0.3).values()))
        seconds = min(least_times(self._reads, 0.3).values())
        self.bandwidth = max(self.bandwidth, self._bytes / seconds)


def work_of(archive: str, args: tuple[torch.Tensor, ...]) -> tuple[int, int]:
    """Count the FLOPs of the products that the answer needs, and the bytes of their weights."""
    flops = 0
    size = 0

    class Counter(torch.fx.Interpreter):
        def call_function(self, target: Callable, given: tuple, options: dict) -> object:
            nonlocal flops, size
            result = target(*given, **options)
            name = str(target).removeprefix("aten.").partition(".")[0]
            if name in ("linear", "conv1d", "conv2d", "addmm"):
                weight = given[2].T if name == "addmm" else given[1]
                flops += 2 * result.numel() * weight[0].numel()
                size += weight.nbytes
            elif name == "scaled_dot_product_attention":
                flops += 4 * result.numel() * given[1].shape[2]
            return result

    module = pt2kit.load(archive, mmap=True).module(check_guards=False)
    module.graph.eliminate_dead_code()
    Counter(module).run(*args, enable_io_processing=False)
    return flops, size


def calls(options: argparse.Namespace) -> None:
    """A call's time on each engine, and how far the fast runtime is from torch's operators."""
    for threads in options.threads:
        torch.set_num_threads(threads)
        machine = MachineLimits()
        rows = []
        lines = []
        for case in options.cases:
            machine.measure()  # Before each case, since its speed varies.
            files = Files(case.model, options.folder)
            torch.manual_seed(0)
            args = case.inputs()
            want = pt2kit.load_module(files.archive(), mmap=True)(*args)
            ready = {}
            errors = {}
            for name in options.engines:
                given = [arg.numpy() for arg in args] if name in TAKE_ARRAYS else args
                try:
                    engine = ENGINES[name](files, threads)
                    found = torch.as_tensor(engine(*given))
                except Exception as error:
                    print(f"{name} fails on {case.label}: {str(error)[:200]}", file=sys.stderr)
                    continue
                errors[name] = float((found - want).abs().max() / want.abs().max())
                if errors[name] < 1e-3:  # A wrong answer has no time.
                    ready[name] = lambda engine=engine, given=given: engine(*given)
            times = {name: 1000 * one for name, one in least_times(ready, options.seconds).items()}
            onnx = min(times[name] for name in times if name.startswith("onnx"))
            cells = [f"{times[name]:.3g}" if name in times else "" for name in options.engines]
            cells += [f"{times['fast'] / onnx:.2f}", f"{errors['fast']:.0e}"]
            lines.append((case.label, work_of(files.archive(), args), " | ".join(cells)))
            rows.append(Row(case.label, times["fast"], onnx))
        rates = f"{machine.flops / 1e9:.0f} GFLOP/s, {machine.bandwidth / 1e9:.0f} GB/s"
        print(f"\n{threads} thread(s): {rates}")
        print(f"| ms | Limit | {' | '.join(options.engines)} | Over ONNX Runtime | Error |")
        for label, (flops, size), figures in lines:
            limit = 1000 * max(flops / machine.flops, size / machine.bandwidth)
            print(f"| {label} | {limit:.3g} | {figures} |", flush=True)
        if options.chart and threads == 1:
            options.chart.write_text(chart(rows, "Times faster than ONNX Runtime, on one thread"))


def first_answers(options: argparse.Namespace) -> None:
    """From the file to the first answer in a fresh process, and the private memory kept."""
    print("\n| | ms | ONNX Runtime's | MiB | ONNX Runtime's | Weights |")
    for case in {case.model: case for case in reversed(options.cases)}.values():
        files = Files(case.model, options.folder)
        torch.save(case.inputs(), inputs := options.folder / "inputs.pt")
        probes = {
            "fast": ("first_inference", files.archive(), inputs),
            20: ("first_inference", files.onnx(20), inputs),
            23: ("first_inference", files.onnx(23), inputs),
        }
        ours, *peers = interleaved_probes(probes, 3).values()
        weights = pt2kit.load_module(files.archive(), map_location="meta").parameters()
        cells = [ours["ms"], min(peer["ms"] for peer in peers)]
        cells += [ours["private"], min(peer["private"] for peer in peers)]
        cells += [sum(weight.nbytes for weight in weights) / MIB]
        print(f"| {case.label} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)


def lengths(options: argparse.Namespace) -> None:
    """What 1,000 distinct sizes add to memory, and the first call of one over the second."""
    for model in ("narrow_llama", "minilm"):
        found = probe("many_lengths", Files(model, options.folder).archive())
        print(f"{model}: {found['private']:.1f} MiB, and a new size costs {found['new']:.2f} times")


def generation(options: argparse.Namespace) -> None:
    """SmolLM2-135M in tokens a second, for a prompt of 128 and for 64 more from an empty cache."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
    archive = Files("smollm2", options.folder).kept("pt2", example["package"])
    sessions = {f"mmap={m}": pt2kit.load_modules(archive, "fast", mmap=m) for m in (True, False)}
    print_rates(sessions, options)


def print_rates(sessions: Mapping[str, pt2kit.Session], options: argparse.Namespace) -> None:
    """Give the sessions and llama.cpp's files three turns each, and print the best of each."""
    for threads in options.threads:
        torch.set_num_threads(threads)
        turns = {name: partial(session_rates, session) for name, session in sessions.items()}
        turns |= {f: partial(llama_rates, options.llama_bench, f, threads) for f in options.gguf}
        rounds = [{name: turn() for name, turn in turns.items()} for _ in range(3)]
        for name in turns:
            prefill, decode = map(max, *(found[name] for found in rounds))
            print(f"{threads} thread(s), {name}: {prefill:.0f} and {decode:.1f}", flush=True)


def session_rates(session: pt2kit.Session) -> list[float]:
    prompt = _tokens(1, 128)
    steps = list(prompt.T[:64, None].clone())
    return [_rate(session, "prefill", [prompt]), _rate(session, "decode", steps)]


def llama_rates(program: str, file: str, threads: int) -> list[float]:
    command = [program, "-m", file, "-t", str(threads), "-p", "128", "-n", "64"]
    rows = json.loads(subprocess.check_output([*command, "-r", "3", "-o", "json"]))
    return [statistics.median(row["samples_ts"]) for row in rows]


def _rate(session: pt2kit.Session, name: str, inputs: list[torch.Tensor]) -> float:
    rates = []
    for _ in range(4):
        session.reset()
        start = time.perf_counter()
        for tokens in inputs:
            session[name](input_ids=tokens)
        rates.append(sum(map(torch.numel, inputs)) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


SUITES = {suite.__name__: suite for suite in (calls, first_answers, lengths, generation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--models", nargs="+", default=[case.model for case in CASES])
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=4, help="of turns, for each case")
    parser.add_argument("--chart", type=Path, help="draw the calls as an SVG file")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    parser.add_argument("--gguf", nargs="+", default=[], help="SmolLM2-135M's files for it")
    options = parser.parse_args()
    options.cases = [case for case in CASES if case.model in options.models]
    options.folder.mkdir(exist_ok=True)
    compileall.compile_dir(Path(pt2kit.__file__).parent, quiet=1)  # As an installation does.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    for name in options.suites or SUITES:
        SUITES[name](options)


if __name__ == "__main__":
    main()
