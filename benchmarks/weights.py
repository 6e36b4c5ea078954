"""The cost of 1 GiB of weights, from the page cache and from the disk."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from isal.isal_zlib import crc32
from measure import MIB, Row, best_of_seven, interleaved, probe

import pt2kit


class Gibibyte(torch.nn.Module):
    """An embedding of 128 MiB and 256 matrices of 3.5 MiB."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.rand(32 * MIB // 1024, 1024))
        self.matrices = torch.nn.ParameterList(torch.rand(896, 1024) for _ in range(256))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.embedding[ids] @ torch.cat(list(self.matrices)).t()


def _program() -> torch.export.ExportedProgram:
    return torch.export.export(Gibibyte(), (torch.tensor([1, 2]),))


def _crc_pass(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return crc32(mapped)


def weights(folder: Path, repeats: int) -> Iterator[Row]:
    program, new = _program(), folder / "new.pt2"
    state = {name: tensor.detach() for name, tensor in program.state_dict.items()}
    writers = {
        "ours": lambda path=new: pt2kit.save(program, path),
        "safetensors": lambda path=new: safetensors.torch.save_file(state, path),
        "stock": lambda path=new: torch.export.save(program, path),
    }
    times = best_of_seven(writers, lambda: new.unlink(missing_ok=True))
    for peer in ("safetensors", "stock"):
        yield Row("1 GiB: save", times["ours"], times[peer], peer)
    ours, plain, stock = paths = [folder / f"{name}.pt2" for name in writers]
    for path, write in zip(paths, writers.values(), strict=True):
        write(path)
    new.unlink()
    os.sync()
    copying = {"ours": lambda: pt2kit.load(stock), "stock": lambda: torch.export.load(stock)}
    yield Row("1 GiB: load", *best_of_seven(copying).values())
    for name, options, peer, call in (
        ("load(mmap)", {"mmap": True}, "CRC pass", lambda: _crc_pass(ours)),
        (
            "load(mmap, verify=False)",
            {"mmap": True, "verify": False},
            "safetensors",
            lambda: safetensors.torch.load_file(plain),
        ),
    ):
        calls = {"ours": lambda options=options: pt2kit.load(ours, **options), peer: call}
        yield Row(f"1 GiB: {name}", *interleaved(calls, 7, pick=min).values(), peer)
    private = {how: probe("load", how, ours)["private"] for how in ("load", "mapped", "unchecked")}
    by_stock = probe("load", "stock", stock)["private"]
    for name, value in zip(("", "(mmap)", "(mmap, verify=False)"), private.values(), strict=True):
        yield Row(f"1 GiB: load{name}, private", value, by_stock, unit="MiB")
    peaks = [probe("save", how, ours)["peak"] for how in ("ours", "stock")]
    yield Row("1 GiB: save, peak", *peaks, unit="MiB")


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(folder: Path, repeats: int) -> Iterator[Row]:
    """Until every page of the weights has been touched, with stock's file out of the page cache."""
    path = folder / "cold.pt2"
    torch.export.save(_program(), path)

    def touch(program: torch.export.ExportedProgram) -> object:
        return [tensor.detach().view(-1)[::1024].sum() for tensor in program.state_dict.values()]

    modes = {
        "copying": {},
        "mmap": {"mmap": True},
        "mmap, prefetch": {"mmap": True, "prefetch": True},
        "mmap, verify=False": {"mmap": True, "verify": False},
        "mmap, verify=False, prefetch": {"mmap": True, "verify": False, "prefetch": True},
    }
    calls = {
        name: lambda o=options: touch(pt2kit.load(path, **o)) for name, options in modes.items()
    }
    calls["stock"] = lambda: touch(torch.export.load(path))
    times = best_of_seven(calls, lambda: _evict(path))
    for name in modes:
        yield Row(f"1 GiB, evicted: {name}", times[name], times["stock"])
