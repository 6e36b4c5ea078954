"""The cost of the graph: saving, loading, a cold start, later calls, and growth."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from measure import Row, interleaved, interleaved_probes, probe

import pt2kit


def graph(folder: Path, repeats: int) -> Iterator[Row]:
    import models

    module, args, shapes = models.narrow_llama()
    for label, dynamic in (("static", None), ("dynamic", shapes)):
        program = torch.export.export(module, args, dynamic_shapes=dynamic)
        yield from program_rows(f"narrow_llama, {label}", program, args, folder, repeats)


def first_answer(folder: Path, repeats: int) -> Iterator[Row]:
    """Only the cold start of ``load(f).module()``, which is quick enough to run on every torch."""
    import models

    module, args, shapes = models.narrow_llama()
    files = {"load": folder / "ours.pt2", "stock": folder / "stock.pt2"}
    inputs = folder / "inputs.pt"
    torch.save((args,), inputs)
    for label, dynamic in (("static", None), ("dynamic", shapes)):
        program = torch.export.export(module, args, dynamic_shapes=dynamic)
        pt2kit.save(program, files["load"])
        torch.export.save(program, files["stock"])
        probes = {how: ("first_answer", how, path, inputs) for how, path in files.items()}
        cold = interleaved_probes(probes, min(repeats, 3))
        name = f"narrow_llama, {label}: first answer, module()"
        yield Row(name, cold["load"]["ms"], cold["stock"]["ms"])


def program_rows(
    label: str, program: torch.export.ExportedProgram, args: object, folder: Path, repeats: int
) -> Iterator[Row]:
    """Each side loads the file that it wrote."""
    ours, stock, inputs = folder / "ours.pt2", folder / "stock.pt2", folder / "inputs.pt"
    torch.save((args,), inputs)

    def compare(name: str, our_call: object, stock_call: object, **options: object) -> Row:
        times = interleaved({"ours": our_call, "stock": stock_call}, **options)
        return Row(f"{label}: {name}", times["ours"], times["stock"])

    new = folder / "new.pt2"
    yield compare(
        "save",
        lambda: pt2kit.save(program, new),
        lambda: torch.export.save(program, new),
        repeats=repeats,
        before=lambda: new.unlink(missing_ok=True),
    )
    pt2kit.save(program, ours)
    torch.export.save(program, stock)
    yield compare(
        "load", lambda: pt2kit.load(ours), lambda: torch.export.load(stock), repeats=repeats
    )
    yield compare(
        "load().module()",
        lambda: pt2kit.load(ours).module(),
        lambda: torch.export.load(stock).module(),
        repeats=repeats,
    )
    sides = {"load": ours, "direct": ours, "stock": stock}
    cold = interleaved_probes(
        {how: ("first_answer", how, path, inputs) for how, path in sides.items()}, min(repeats, 3)
    )
    yield Row(f"{label}: first answer, module()", cold["load"]["ms"], cold["stock"]["ms"])
    yield Row(f"{label}: first answer", cold["direct"]["ms"], cold["stock"]["ms"])
    yield Row(
        f"{label}: first answer, peak", cold["direct"]["peak"], cold["stock"]["peak"], unit="MiB"
    )
    direct, generated = pt2kit.load_module(ours), program.module()
    with torch.no_grad():
        yield compare(
            "later call", lambda: direct(*args), lambda: generated(*args), repeats=repeats * 3
        )
    peaks = [probe("later_call", how, sides[how], inputs)["peak"] for how in ("direct", "stock")]
    yield Row(f"{label}: later call, peak", *peaks, unit="MiB")


class Chain(torch.nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in range(self.length // 4):
            x = (x @ x.t()).tanh() + step
        return x


class Bag(torch.nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(1024) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat(list(self.weights)).sum() + x


def scaling(folder: Path, repeats: int) -> Iterator[Row]:
    tiny = folder / "tiny.pt2"
    pt2kit.save(torch.export.export(Chain(4), (torch.ones(4, 4),)), tiny)
    for noun, cls, count in (("nodes", Chain, 2000), ("tensors", Bag, 1000)):
        sizes = (count * 10, count)
        programs = {n: torch.export.export(cls(n), (torch.ones(4, 4),)) for n in sizes}
        paths = {n: folder / f"{n}.pt2" for n in sizes}
        steps = {
            "save": lambda n, programs=programs, paths=paths: pt2kit.save(programs[n], paths[n]),
            "load": lambda n, paths=paths: pt2kit.load(paths[n]),
            "load().module()": lambda n, paths=paths: pt2kit.load(paths[n]).module(),
            "load_module": lambda n, paths=paths: pt2kit.load_module(paths[n]),
        }
        for name, step in steps.items():
            times = interleaved({n: lambda n=n, step=step: step(n) for n in sizes}, repeats)
            yield Row(f"{sizes[0]} {noun}: {name}", *times.values(), f"{count}")
        peaks = [probe("round_trip", tiny, paths[n])["peak"] for n in sizes]
        yield Row(f"{sizes[0]} {noun}: load and save, peak", *peaks, f"{count}", "MiB")
