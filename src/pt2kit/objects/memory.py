"""Tensor memory as payloads to write, and payloads as tensor memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pt2kit.compat.eager import storage_address
from pt2kit.container import Buffer, Member, Payload, read_all
from pt2kit.container.bulk import read_into
from pt2kit.container.mapping import map_file
from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import Progress
from pt2kit.objects.devices import CPU
from pt2kit.schema.values import Storage

_DEVICE_CHUNK = 16 << 20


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


def payload_of(tensor: torch.Tensor) -> Payload:
    """The whole storage of a tensor, with no copy on the CPU and in small pieces elsewhere."""
    return Buffer(host_bytes(tensor)) if tensor.is_cpu else _DevicePayload(tensor.untyped_storage())


class _DevicePayload:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.size = storage.nbytes()

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.size, _DEVICE_CHUNK):
            yield host_bytes(self.flat[start : start + _DEVICE_CHUNK].to(CPU, copy=True))


class Memory:
    """The storages of one call to a loader, so that what was one storage is one again."""

    def __init__(
        self,
        mmap: bool = False,
        prefetch: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.mmap, self.prefetch, self.progress = mmap, prefetch, progress
        self._flat: dict[tuple[Storage, torch.device], torch.Tensor] = {}
        self._copies: dict[Member, torch.Tensor] = {}
        self._expected: set[Storage] = set()
        self._done = self._total = 0

    def expect(self, storages: Iterable[Storage]) -> None:
        """Count storages that will be read toward the total that `progress` reports."""
        fresh = set(storages) - self._expected
        self._expected |= fresh
        self._total += sum(storage.data.size for storage in fresh)

    def read(self, storages: Iterable[Storage]) -> None:
        """Bring one program's storages to the CPU together, which is much faster than singly."""
        wanted = [s for s in dict.fromkeys(storages) if (s, CPU) not in self._flat]
        self.expect(wanted)
        members: dict[Storage, Member] = {}
        for storage in wanted:
            if isinstance(storage.data, Member) and storage.data.size:
                members[storage] = storage.data
            else:
                flat = self._flat[storage, CPU] = _allocate(storage.data.size)
                host_bytes(flat)[:] = read_all(storage.data)
                self._advance(storage.data.size)
        if self.mmap and members:
            members = self._map(members)
        self._copy(members)

    def storage(self, storage: Storage, device: torch.device) -> torch.UntypedStorage:
        if (storage, device) not in self._flat:
            was_read = (storage, CPU) in self._flat
            self.read([storage])
            if device != CPU:
                self._flat[storage, device] = _move(self._flat[storage, CPU], device)
                if not was_read:  # Only one storage at a time needs room on the host.
                    del self._flat[storage, CPU]
                    self._copies.pop(storage.data, None)  # type: ignore[call-overload]
        return self._flat[storage, device].untyped_storage()

    def finish(self) -> None:
        self._copies.clear()  # The caller may now write to them, so they can stand for no other.
        if self.progress is not None and (self._done < self._total or not self._total):
            self.progress(self._total, self._total)

    def _advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        if self.progress is not None and count:
            self.progress(self._done, self._total)

    def _map(self, members: dict[Storage, Member]) -> dict[Storage, Member]:
        """Map what can be mapped, and return the rest.

        Each call maps the file anew, so a write to one storage never reaches an equal one.
        """
        file = map_file(next(iter(members.values())).container)
        if file is None:
            return members
        views, repeats, starts = {}, {}, set()
        for storage, member in members.items():
            if (view := file.view(member)) and member.start() in starts:
                repeats[storage] = member
            elif view:
                views[storage] = view
                starts.add(member.start())
        mapped = [members[storage] for storage in views]
        if self.prefetch:
            file.prefetch(mapped)
        file.check(mapped, self._advance)
        for storage, view in views.items():
            self._flat[storage, CPU] = torch.frombuffer(view, dtype=torch.uint8)
        rest = {s: member for s, member in members.items() if s not in views and s not in repeats}
        return rest | (self._map(repeats) if repeats else {})

    def _copy(self, members: dict[Storage, Member]) -> None:
        jobs, repeats = [], []
        with paused_gc():
            for storage, member in members.items():
                if member in self._copies:
                    repeats.append((storage, member))
                else:
                    flat = self._flat[storage, CPU] = self._copies[member] = _allocate(member.size)
                    jobs.append((member, host_bytes(flat)))
        read_into(jobs, self._advance)
        for storage, member in repeats:
            # torch's copy-on-write storages would save the copy, but are not safe in threads.
            self._flat[storage, CPU] = self._copies[member].clone()
            self._advance(member.size)


def _allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=CPU)


def _move(flat: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return flat.to(device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnsupportedError(
            f"The weights are for {device}, which is not available ({error}).",
            Remedy("Pass {map_location}.", map_location="cpu"),
        ) from error
