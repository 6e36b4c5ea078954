"""The command's start-up time, and its memory on a large archive. It needs 13 GiB of disk.

python benchmarks/command.py [FOLDER]
"""

from __future__ import annotations

import compileall
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from measure import MIB, Row, interleaved

import pt2kit

COMMAND = sys.executable, "-m", "pt2kit"
LAYERS = 128
MEMORY_TARGET = 200


def write_archive(path: Path, gib: int) -> None:
    """Linear layers with random weights, the first transposed, mapped from a temporary file."""
    size = gib * 1024 * MIB // LAYERS
    net = torch.nn.Sequential()
    with tempfile.TemporaryFile(dir=path.parent) as file:
        for _ in range(LAYERS):
            file.write(torch.rand(size // 4).numpy())
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    width = 2048
    for number in range(LAYERS):
        flat = torch.frombuffer(mapped, dtype=torch.float32, count=size // 4, offset=number * size)
        weight = flat.view(-1, width) if number else flat.view(width, -1).t()
        layer = torch.nn.Linear(1, 1, bias=False)
        layer.weight = torch.nn.Parameter(weight)
        net.extend([layer, torch.nn.ReLU()])
        width = len(weight)
    pt2kit.save(torch.export.export(net, (torch.ones(2, 2048),)), path)


def private_peak(*args: object) -> float:
    """The most anonymous memory of the whole process, in MiB, sampled every millisecond."""
    peak = 0
    with subprocess.Popen([*COMMAND, *map(str, args)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]))
            time.sleep(0.001)
    if process.returncode:
        raise RuntimeError(f"pt2kit {args} exited with {process.returncode}")
    return peak / 1024


def command(folder: Path, repeats: int) -> Iterator[Row]:
    path, out, checkpoint = folder / "a.pt2", folder / "b.pt2", folder / "a.safetensors"
    write_archive(path, 1)
    os.sync()
    lines = {"ours": [*COMMAND, "inspect", path], "peer": [sys.executable, "-c", "import torch"]}
    calls = {name: lambda line=line: subprocess.check_output(line) for name, line in lines.items()}
    yield Row("pt2kit inspect, 1 GiB", **interleaved(calls, repeats), peer_name="import torch")

    def memory(name: str, *args: object) -> Row:
        peak = private_peak(*name.split(), *args)
        out.unlink(missing_ok=True)
        return Row(f"pt2kit {name}, 4 GiB", peak, MEMORY_TARGET, "target", "MiB")

    write_archive(path, 4)
    yield memory("verify", path)
    yield memory("convert", path, out)
    yield memory("convert --target 2.7", path, out)
    yield memory("merge", f"a={path}", f"b={path}", "-o", out)
    yield memory("weights export", path, "-o", checkpoint)
    write_archive(path, 4)  # Other values, so that every weight is replaced.
    yield memory("weights replace", path, checkpoint, "-o", out)


if __name__ == "__main__":
    compileall.compile_dir(Path(pt2kit.__file__).parent, quiet=1)  # As an installation does.
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        for row in command(Path(scratch), repeats=9):
            print(row, flush=True)
