"""Measurements that need a fresh process: ``python probe.py FUNCTION ARGUMENT...``.

pt2kit is imported inside the timed calls, so its import counts.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from measure import cost_of, status_mib


def _pt2kit() -> Any:
    import pt2kit

    return pt2kit


LOADERS: dict[str, Callable[[str], Any]] = {
    "stock": lambda path: torch.export.load(path),
    "load": lambda path: _pt2kit().load(path),
    "mapped": lambda path: _pt2kit().load(path, mmap=True),
    "unchecked": lambda path: _pt2kit().load(path, mmap=True, verify=False),
}
MODULES: dict[str, Callable[[str], Any]] = {
    "stock": lambda path: torch.export.load(path).module(),
    "load": lambda path: _pt2kit().load(path).module(),
    "direct": lambda path: _pt2kit().load_module(path),
    "mapped": lambda path: _pt2kit().load_module(path, mmap=True),
}


def load(how: str, path: str) -> dict[str, float]:
    return cost_of(lambda: LOADERS[how](path))


def save(how: str, path: str) -> dict[str, float]:
    program = LOADERS["load"](path)
    next(iter(program.graph.nodes)).meta.get("val")  # Deferred loading is no part of saving.
    write = torch.export.save if how == "stock" else _pt2kit().save
    return cost_of(lambda: write(program, f"{path}.copy.pt2"))


def round_trip(small: str, path: str) -> dict[str, float]:
    """Loading and saving, once a small archive has brought in all the imports."""

    def call(source: str) -> object:
        program = LOADERS["load"](source)
        _pt2kit().save(program, f"{source}.copy.pt2")
        return program

    call(small)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else a small archive fits in memory that was freed.
    return cost_of(lambda: call(path))


def first_answer(how: str, path: str, inputs: str) -> dict[str, float]:
    args = torch.load(inputs)[0]
    with torch.no_grad():
        return cost_of(lambda: MODULES[how](path)(*args))


def first_inference(path: str, inputs: str) -> dict[str, float]:
    """The fast runtime's first answer, or ONNX Runtime's, with the import of either."""
    args = torch.load(inputs)

    def ours() -> object:
        module = _pt2kit().load_module(path, "fast")
        return module, module(*args)

    def theirs() -> object:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [given.name for given in session.get_inputs()]
        return session, session.run(None, {n: a.numpy() for n, a in zip(names, args, strict=True)})

    return cost_of(theirs if path.endswith(".onnx") else ours)


def many_lengths(path: str) -> dict[str, float]:
    """Call it with 1,000 sizes. The models take 512 tokens at most, so batches add the rest."""
    module = _pt2kit().load_module(path, "fast")
    count = len(inspect.signature(module.forward).parameters)
    sizes = [(batch, length) for batch in range(1, 9) for length in range(1, 512 // batch + 1)]
    sizes = sorted(sizes, key=math.prod)[:1000]
    module(*[torch.ones(1, 1, dtype=torch.int64)] * count)
    before = status_mib("RssAnon")
    ratios = []
    for size in sizes:
        args = [torch.ones(size, dtype=torch.int64)] * count
        times = []
        for _ in range(2 if size[0] == 1 and size[1] <= 64 else 1):
            start = time.perf_counter()
            module(*args)
            times.append(time.perf_counter() - start)
        ratios += [times[0] / again for again in times[1:]]
    return {"private": status_mib("RssAnon") - before, "new": statistics.median(ratios)}


def later_call(how: str, path: str, inputs: str) -> dict[str, float]:
    module, args = MODULES[how](path), torch.load(inputs)[0]
    # Large blocks go back to the system when freed, so the peak is that of this call alone.
    libc, mmap_threshold = ctypes.CDLL(None), -3
    libc.mallopt(mmap_threshold, 64 << 10)
    with torch.no_grad():
        module(*args)
        libc.malloc_trim(0)
        return cost_of(lambda: module(*args))


def serve(how: str, path: str, inputs: str) -> dict[str, float]:
    """Answer once, then stay alive until standard input closes."""
    module = MODULES[how](path)
    with torch.no_grad():
        module(*torch.load(inputs)[0])
    print("ready", flush=True)
    sys.stdin.read()
    return {}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
