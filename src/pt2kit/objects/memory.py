"""Tensor memory as payloads to write, and payloads as tensor memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from pt2kit.compat.eager import storage_address
from pt2kit.container import Member, read_all
from pt2kit.container.bulk import Staged, read_into
from pt2kit.container.mapping import map_file
from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import Progress
from pt2kit.objects.devices import CPU
from pt2kit.schema.values import Storage

#: A storage, and a device that it is wanted on.
Placed = tuple[Storage, torch.device]


class _Memory(ctypes.c_ubyte * (sys.maxsize // 2)):  # type: ignore[misc]
    """Any span of the address space. One type serves every size."""

    owner: Any


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The whole storage of a CPU tensor, which the view keeps alive."""
    size = tensor.untyped_storage().nbytes()
    if not size:
        return memoryview(bytearray())
    memory = _Memory.from_address(storage_address(tensor))
    memory.owner = tensor.untyped_storage()  # The tensor may be given another one meanwhile.
    return memoryview(memory).cast("B")[:size]


class Memory:
    """The storages of one call to a loader, so that what was one storage is one again."""

    def __init__(
        self,
        mmap: bool = False,
        prefetch: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.mmap = mmap
        self.prefetch = prefetch
        self.progress = progress
        self._flat: dict[Placed, torch.Tensor] = {}
        self._copies: dict[Member, torch.Tensor] = {}
        self._expected: set[Storage] = set()
        self._done = 0
        self._total = 0

    def expect(self, storages: Iterable[Storage]) -> None:
        """Count storages that will be read toward the total that `progress` reports."""
        fresh = set(storages) - self._expected
        self._expected |= fresh
        self._total += sum(storage.data.size for storage in fresh)

    def read(self, placed: Iterable[Placed]) -> None:
        """Bring storages to their devices together, which is much faster than singly."""
        wanted = [key for key in dict.fromkeys(placed) if key not in self._flat]
        self.expect(storage for storage, _ in wanted)
        members: dict[Placed, Member] = {}
        for storage, device in wanted:
            if isinstance(storage.data, Member) and storage.data.size:
                members[storage, device] = storage.data
            else:
                flat = _allocate(storage.data.size, device)
                self._flat[storage, device] = flat
                host = flat if device == CPU else _allocate(storage.data.size, CPU)
                host_bytes(host)[:] = read_all(storage.data)
                flat.copy_(host)
                self._advance(storage.data.size)
        on_host = {(storage, to): member for (storage, to), member in members.items() if to == CPU}
        if self.mmap and on_host:
            unmapped = self._map(on_host)
            members = {key: m for key, m in members.items() if key not in on_host} | unmapped
        self._copy(members)

    def storage(self, storage: Storage, device: torch.device) -> torch.UntypedStorage:
        if (storage, device) not in self._flat:
            self.read([(storage, device)])
        return self._flat[storage, device].untyped_storage()

    def finish(self) -> None:
        self._copies.clear()  # The caller may now write to them, so they can stand for no other.
        if self.progress is not None and (self._done < self._total or not self._total):
            self.progress(self._total, self._total)

    def _advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        if self.progress is not None and count:
            self.progress(self._done, self._total)

    def _map(self, members: dict[Placed, Member]) -> dict[Placed, Member]:
        """Map what can be mapped, and return the rest.

        Each call maps the file anew, so a write to one storage never reaches an equal one.
        """
        file = map_file(next(iter(members.values())).container)
        if file is None:
            return members
        views = {}
        repeats = {}
        starts = set()
        for key, member in members.items():
            if (view := file.view(member)) and member.start() in starts:
                repeats[key] = member
            elif view:
                views[key] = view
                starts.add(member.start())
        mapped = [members[key] for key in views]
        if self.prefetch:
            file.prefetch(mapped)
        file.check(mapped, self._advance)
        for key, view in views.items():
            self._flat[key] = torch.frombuffer(view, dtype=torch.uint8)
        rest = {key: m for key, m in members.items() if key not in views and key not in repeats}
        return rest | (self._map(repeats) if repeats else {})

    def _copy(self, members: dict[Placed, Member]) -> None:
        fresh: dict[Member, torch.Tensor] = {}
        repeats: dict[Placed, Member] = {}
        with paused_gc():
            for (storage, device), member in members.items():
                if member in self._copies or member in fresh:
                    repeats[storage, device] = member
                else:
                    fresh[member] = _allocate(member.size, device)
                    self._flat[storage, device] = fresh[member]
            jobs = list(zip(fresh, _targets(list(fresh.values())), strict=True))
        read_into(jobs, self._advance)
        self._copies |= fresh
        for (storage, device), member in repeats.items():
            # torch's copy-on-write storages would save the copy, but are not safe in threads.
            self._flat[storage, device] = _allocate(member.size, device).copy_(self._copies[member])
            self._advance(member.size)


def _targets(flats: list[torch.Tensor]) -> list[memoryview | Staged]:
    if not (on_devices := [flat for flat in flats if not flat.is_cpu]):
        return list(map(host_bytes, flats))
    from pt2kit.objects.staging import StagingPool

    pool = StagingPool(on_devices, host_bytes)
    return [host_bytes(flat) if flat.is_cpu else partial(pool.piece, flat) for flat in flats]


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        if device == CPU or isinstance(error, torch.OutOfMemoryError):
            raise
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"The weights are for {device}, which is not available ({reason}).",
            Remedy("Pass {map_location}.", map_location="cpu"),
        ) from error
