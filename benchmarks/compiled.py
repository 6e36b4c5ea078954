"""MiniLM compiled by AOTInductor: the size of its package, the time to load it, and its calls.

python benchmarks/run.py compiled
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from measure import MIB, Row, cost_of, interleaved

NEW_SHAPES = ((1, 5), (3, 17), (8, 128))


def compiled(folder: Path, repeats: int) -> Iterator[Row]:
    import models

    import pt2kit

    module, args, shapes = models.minilm()
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    shared, default, stock = (folder / f"{name}.pt2" for name in ("shared", "default", "stock"))
    pt2kit.aoti_compile_and_package(program, package_path=shared, share_weights=True)
    pt2kit.aoti_compile_and_package(program, package_path=default)
    torch._inductor.aoti_compile_and_package(program, package_path=str(stock))
    weights = sum(tensor.nbytes for tensor in program.state_dict.values())
    for name, path in (("shared", shared), ("default", default)):
        least = (weights + _code_bytes(path)) / MIB
        yield Row(f"{name} package", path.stat().st_size / MIB, least, "weights+code", "MiB")

    _fresh("stock", stock, folder)  # Its first load compiles a test of the processor.
    ways = {"mapped": shared, "read": shared, "stock": stock}
    rounds = [{how: _fresh(how, ways[how], folder) for how in ways} for _ in range(repeats)]
    costs = {how: sorted((r[how] for r in rounds), key=lambda c: c["ms"]) for how in ways}
    theirs = costs["stock"][repeats // 2]
    for how in ("mapped", "read"):
        cost = costs[how][repeats // 2]
        yield Row(f"ready in a fresh process, {how}", cost["ms"], theirs["ms"])
        yield Row(f"private memory, {how}", cost["private"], theirs["private"], unit="MiB")

    ours = pt2kit.aoti_load_package(shared, mmap=True)
    copied = pt2kit.aoti_load_package(shared)
    by_stock = torch._inductor.aoti_load_package(str(stock))
    for shape in NEW_SHAPES:
        ids = torch.randint(5, 1000, shape, generator=torch.Generator().manual_seed(0))
        inputs = ids, torch.ones_like(ids)
        with torch.no_grad():
            torch.testing.assert_close(ours(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)
        runners = {"mapped": ours, "read": copied, "stock": by_stock}
        calls = {how: functools.partial(runner, *inputs) for how, runner in runners.items()}
        times = interleaved(calls, 10 * repeats)
        for how in ("mapped", "read"):
            yield Row(f"a call on {shape} tokens, {how}", times[how], times["stock"])


def _code_bytes(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if "/aotinductor/" in info.filename]
    return sum(info.file_size for info in members if not info.filename.endswith(".blob"))


def _fresh(how: str, path: Path, folder: Path) -> dict[str, float]:
    """With an empty cache of extracted code."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        command = [sys.executable, __file__, how, str(path)]
        output = subprocess.check_output(command, env=os.environ | {"PT2KIT_CACHE": cache})
    return json.loads(output.splitlines()[-1])


def _load(how: str, path: str) -> object:
    """Imports count, since only torch itself has been imported."""
    if how == "stock":
        import torch._inductor

        return torch._inductor.aoti_load_package(path)
    import pt2kit

    return pt2kit.aoti_load_package(path, mmap=how == "mapped")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(cost_of(lambda: _load(*sys.argv[1:]))))
