"""The storages of live tensors as payloads, which notice a change while they are saved.

Version counters miss fused optimisers, writes through ``.data`` and inference tensors. So a few
spots of each storage are compared too, since reading all of it twice would slow every save.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, NamedTuple

import torch

from pt2kit.compat.eager import ordinary_tensors, storage_address, storage_identity, write_count
from pt2kit.container.crc import crc32
from pt2kit.container.own_memory import copy_through_system, others_are_busy
from pt2kit.container.payloads import Changing
from pt2kit.errors import Pt2Error
from pt2kit.objects.devices import CPU
from pt2kit.objects.memory import host_bytes

_HOST_CHUNK: Final = 256 << 10
_DEVICE_CHUNK: Final = 16 << 20
_SPOT: Final = 1 << 10
_COMPARED_WHOLE: Final = 16 << 10
_BYTES_PER_SPOT: Final = 256 << 10
_MOST_SPOTS: Final = 32


def _changed(where: str, what: str = "changed") -> Pt2Error:
    return Pt2Error(
        f"{where}: {what} while it was being saved, so the weights would not be of one moment.",
        "Pause whatever updates the model until the save has returned, or save a copy of it.",
    )


class _Host:
    """A storage on the CPU. Resizing it frees its memory, so each read looks for it anew."""

    def __init__(self, tensor: torch.Tensor, where: str) -> None:
        self._where = where
        self._alias = tensor.data  # The tensor may be given another storage meanwhile.
        self._storage = tensor.untyped_storage()
        self._address = storage_address(tensor)
        self._view = host_bytes(tensor)
        self.size = len(self._view)

    def chunks(self, start: int, stop: int, first: int, step: int) -> Iterator[bytes]:
        """The first piece has at most `first` bytes."""
        while start < stop:
            end = min(start + first, stop)
            yield self._read([slice(start, end)])
            start = end
            first = step

    def spots(self) -> int:
        if self.size <= _COMPARED_WHOLE:
            return crc32(self._read([slice(0, self.size)]), 0)
        gaps = min(2 + self.size // _BYTES_PER_SPOT, _MOST_SPOTS)
        starts = ((self.size - _SPOT) * number // gaps for number in range(gaps + 1))
        return crc32(self._read([slice(start, start + _SPOT) for start in starts]), 0)

    def _read(self, ranges: list[slice]) -> bytes:
        if not others_are_busy():
            if self._has_moved():
                self._address = storage_address(self._alias)
                self._view = host_bytes(self._alias)
            return b"".join([self._view[one] for one in ranges])
        self._refuse_move()
        pieces = [
            copy_through_system(self._address + one.start, one.stop - one.start) or self._view[one]
            for one in ranges
        ]
        data = b"".join(pieces)
        self._refuse_move()
        return data

    def _refuse_move(self) -> None:
        """Another thread may not have filled the new memory yet."""
        if self._has_moved():
            raise _changed(self._where, "was moved")

    def _has_moved(self) -> bool:
        if self._storage.nbytes() != self.size:
            raise _changed(self._where, "was resized")
        return storage_address(self._alias) != self._address


class _Device:
    """A storage elsewhere, which is brought over in pieces."""

    def __init__(self, tensor: torch.Tensor, where: str) -> None:
        self._where = where
        self._storage = tensor.untyped_storage()
        self._flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(self._storage)
        self.size = self._storage.nbytes()

    def chunks(self, start: int, stop: int, first: int, step: int) -> Iterator[memoryview]:
        """Each copy waits for the device, so they are large whatever is asked."""
        for at in range(start, stop, _DEVICE_CHUNK):
            yield self._read(at, min(at + _DEVICE_CHUNK, stop))

    def spots(self) -> int:
        start = max(self.size - _COMPARED_WHOLE, 0) // 2
        return crc32(self._read(start, min(start + _COMPARED_WHOLE, self.size)), 0)

    def _read(self, start: int, stop: int) -> memoryview:
        if self._storage.nbytes() != self.size:
            raise _changed(self._where, "was resized")
        with ordinary_tensors():
            return host_bytes(self._flat[start:stop].to(CPU, copy=True))


class _Seen(NamedTuple):
    tensor: torch.Tensor
    #: None for an inference tensor, which has no counter.
    version: int | None


class _Baseline:
    """A storage as the save found it."""

    def __init__(self, memory: _Host | _Device, identity: int, where: str) -> None:
        self._memory = memory
        self._identity = identity
        self._where = where
        self._spots = memory.spots()
        self.tensors: list[_Seen] = []

    def confirm_versions(self) -> None:
        for tensor, version in self.tensors:
            if version is not None and write_count(tensor) != version:
                raise _changed(self._where)

    def confirm_values(self) -> None:
        if self._memory.spots() != self._spots:
            raise _changed(self._where)

    def confirm_owners(self) -> None:
        for seen in self.tensors:
            if storage_identity(seen.tensor.untyped_storage()) != self._identity:
                raise _changed(self._where, "was given new data")


class Watch:
    """The weights of one save, which must all be of one moment."""

    def __init__(self) -> None:
        self._baselines: list[_Baseline] = []
        self._began_contended = others_are_busy()

    def add(self, tensor: torch.Tensor, payload: LiveStorage, where: str) -> None:
        """`payload` is the storage of `tensor`."""
        if payload.baseline is None:
            identity = storage_identity(tensor.untyped_storage())
            payload.baseline = _Baseline(payload.memory, identity, where)
            payload.confirm = self.confirm
            self._baselines.append(payload.baseline)
        version = None if tensor.is_inference() else write_count(tensor)
        payload.baseline.tensors.append(_Seen(tensor, version))

    def confirm(self) -> None:
        for baseline in self._baselines:
            baseline.confirm_values()
            baseline.confirm_versions()
            # The old storages stay as they were, but another thread may have been amid a step.
            if self._began_contended and len(self._baselines) > 1:
                baseline.confirm_owners()


class LiveStorage(Changing):
    """The whole storage of a tensor, which is read in small pieces and never copied whole."""

    def __init__(self, tensor: torch.Tensor, where: str) -> None:
        self.memory = _Host(tensor, where) if tensor.is_cpu else _Device(tensor, where)
        self.size = self.memory.size
        self.baseline: _Baseline | None = None

    def pieces(self, first: int, step: int) -> Iterator[bytes | memoryview]:
        return self.memory.chunks(0, self.size, first, step)

    def chunks(self) -> Iterator[bytes | memoryview]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """Whoever reads it in this way may not `confirm`, so it checks itself."""
        for chunk in self.memory.chunks(start, stop, _HOST_CHUNK, _HOST_CHUNK):
            start += len(chunk)
            if self.baseline is not None:
                self.baseline.confirm_versions()
                if start == self.size:
                    self.baseline.confirm_values()
            yield chunk
