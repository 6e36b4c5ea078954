"""Five pretrained models with dynamic shapes, and four processes that serve one file."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from measure import PROBE, Row, interleaved, interleaved_probes, probe

import pt2kit

NAMES = ("minilm", "resnet50", "distilgpt2", "t5_small", "whisper_tiny")


def _export(name: str, inputs: Path) -> torch.export.ExportedProgram:
    import models

    module, args, shapes = getattr(models, name)()
    torch.save((args,), inputs)
    return torch.export.export(module, args, dynamic_shapes=shapes)


def pretrained(folder: Path, repeats: int) -> Iterator[Row]:
    for name in NAMES:
        yield from _model_rows(name, folder, min(repeats, 3))


def _model_rows(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    ours, stock, new, inputs = (folder / f"{n}.pt2" for n in ("ours", "stock", "new", "inputs"))
    program = _export(name, inputs)
    saves = {
        "ours": lambda path=new: pt2kit.save(program, path),
        "stock": lambda path=new: torch.export.save(program, path),
    }
    times = interleaved(saves, repeats, lambda: new.unlink(missing_ok=True))
    yield Row(f"{name}: save", *times.values())
    saves["ours"](ours)
    saves["stock"](stock)
    loads = {"ours": lambda: pt2kit.load(ours), "stock": lambda: torch.export.load(stock)}
    yield Row(f"{name}: load", *interleaved(loads, repeats).values())
    sides = {"load": ours, "direct": ours, "stock": stock}
    probes = {how: ("first_answer", how, path, inputs) for how, path in sides.items()}
    loaded, direct, by_stock = interleaved_probes(probes, repeats).values()
    yield Row(f"{name}: first answer, module()", loaded["ms"], by_stock["ms"])
    yield Row(f"{name}: first answer", direct["ms"], by_stock["ms"])
    yield Row(f"{name}: first answer, peak", direct["peak"], by_stock["peak"], unit="MiB")
    direct, by_stock = (
        probe("later_call", how, path, inputs) for how, path in (("direct", ours), ("stock", stock))
    )
    yield Row(f"{name}: later call, peak", direct["peak"], by_stock["peak"], unit="MiB")


def _proportional_mib(pid: int, path: Path) -> tuple[float, float]:
    """A process's share (PSS) of all its memory, and of its mappings of `path`."""
    total = of_file = 0
    is_file = False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        field, *rest = line.split()
        if not field.endswith(":"):
            is_file = line.endswith(str(path))
        elif field == "Pss:":
            total += int(rest[0])
            of_file += int(rest[0]) * is_file
    return total / 1024, of_file / 1024


def _four_servers(how: str, path: Path, inputs: Path) -> list[float]:
    command = [sys.executable, PROBE, "serve", how, path, inputs]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = [subprocess.Popen(command, **pipes) for _ in range(4)]
    try:
        if any(server.stdout.readline() != b"ready\n" for server in servers):
            raise RuntimeError(f"{command} failed")
        shares = [_proportional_mib(server.pid, path) for server in servers]
    finally:
        for server in servers:
            server.communicate()
    return [sum(column) for column in zip(*shares, strict=True)]


def sharing(folder: Path, repeats: int) -> Iterator[Row]:
    path, inputs = folder / "distilgpt2.pt2", folder / "inputs.pt"
    pt2kit.save(_export("distilgpt2", inputs), path)
    total, mapped = _four_servers("mapped", path, inputs)
    size = path.stat().st_size / (1 << 20)
    yield Row("4 servers of distilgpt2: PSS of the file", mapped, size, "file size", "MiB")
    for how, peer in (("direct", "copying"), ("stock", "stock")):
        yield Row(
            "4 servers of distilgpt2: PSS", total, _four_servers(how, path, inputs)[0], peer, "MiB"
        )
