"""A pinned load of a gigabyte from the cache, beside a bare SHA-256 of the file."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from measure import MIB, Row, interleaved
from remote import Weights

import pt2kit


def bare_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(MIB // 4))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def cache(folder: Path, repeats: int) -> Iterator[Row]:
    path = folder / "model.pt2"
    pt2kit.save(torch.export.export(Weights(), (torch.ones(1),)), path)
    # The round that is not counted fills the cache. After it, the store is never asked.
    load = partial(
        pt2kit.load_module, f"local://{path}", sha256=bare_sha256(path), cache_dir=folder
    )
    calls = {"bare": partial(bare_sha256, path), "load": load, "mmap": partial(load, mmap=True)}
    times = interleaved(calls, repeats)
    yield Row("pinned load_module, 1 GiB from the cache", times["load"], times["bare"], "SHA-256")
    yield Row("the same with mmap", times["mmap"], times["bare"], "SHA-256")
