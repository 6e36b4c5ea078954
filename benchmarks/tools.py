"""How the cost of each tool grows with ten times the archive."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from measure import Row, interleaved

import pt2kit
from pt2kit.cli import main

X = torch.ones(4)


class Layers(torch.nn.Module):
    """Five nodes and a weight for each layer, and with caches an input and an output too."""

    def __init__(self, count: int, activation: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(4) for _ in range(count))
        self.activation = activation

    def forward(self, x: torch.Tensor, caches: list[torch.Tensor]) -> list[torch.Tensor]:
        updated = []
        for number, weight in enumerate(self.weights):
            x = x + self.activation((x * weight).sin()).cos()
            updated += [caches[number] + x] if caches else []
        return [x, *updated]


def layers(count: int, path: Path, activation: Callable, has_caches: bool = False) -> None:
    caches = [torch.ones(4) for _ in range(count if has_caches else 0)]
    pt2kit.save(torch.export.export(Layers(count, activation), (X, caches)), path)


def cached_layers(count: int, path: Path, activation: Callable) -> None:
    layers(count, path, activation, has_caches=True)


def fine_tunes(count: int, path: Path, activation: Callable) -> None:
    """Programs whose embeddings all start with a row of zeros."""
    model = torch.nn.Embedding(256, 64, padding_idx=0)
    program, files = torch.export.export(model, (X.long(),)), {}
    for number in range(count):
        with torch.no_grad():
            model.weight[1:] = activation(torch.randn(255, 64))
        pt2kit.save(program, files.setdefault("model" + str(number or ""), io.BytesIO()))
    pt2kit.merge(files, path)


def extra_files(count: int, path: Path, activation: Callable) -> None:
    files = {f"{number}.txt": f"{activation.__name__} {number}" for number in range(count)}
    pt2kit.save(torch.export.export(Layers(1, activation), (X, [])), path, extra_files=files)


def run_command(*args: object) -> None:
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        if main(list(map(str, args))) not in (0, 1):  # diff gives 1 for a difference.
            raise RuntimeError(f"{args} failed")


def tools(folder: Path, repeats: int) -> Iterator[Row]:
    out, page = folder / "out.pt2", folder / "page.html"
    shapes = {layers: 100, cached_layers: 100, fine_tunes: 20, extra_files: 500}
    for make, count in shapes.items():
        commands: dict[str, dict[int, tuple[object, ...]]] = {}
        for size in (count * 10, count):
            a, b, weights = (folder / f"{size}{end}" for end in ("a.pt2", "b.pt2", ".safetensors"))
            make(size, a, torch.relu)
            make(size, b, torch.tanh)
            for name, args in {
                "inspect": (a,),
                "verify": (a,),
                "diff": (a, b),
                "graph": (a, "-m", "model", "-o", page),
                "convert": (a, out, "--device", "cuda", "--drop-unused"),
                "merge": (f"a={a}", f"b={b}", "-o", out, "--prefix-extras"),
                "weights export": (b, "-m", "model", "-o", weights),
                "weights replace": (a, weights, "-m", "model", "-o", out),
                "extra set": (a, "note", "--text", "new", "-o", out),
            }.items():
                commands.setdefault(name, {})[size] = (*name.split(), *args)
        for name, by_size in commands.items():
            calls = {size: lambda args=args: run_command(*args) for size, args in by_size.items()}
            label = f"{count * 10} {make.__name__.replace('_', ' ')}: {name}"
            yield Row(label, *interleaved(calls, repeats).values(), str(count))
