"""The storages of live tensors as payloads, which notice a change while they are saved.

Version counters miss fused optimisers, writes through ``.data`` and inference tensors. So a few
spots of each storage are compared too, since reading all of it twice would slow every save.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator
from typing import Final

import torch

from pt2kit.compat.eager import ordinary_tensors, storage_address, storage_identity, write_count
from pt2kit.container.own_memory import copy_through_system, others_are_busy
from pt2kit.container.payloads import Changing
from pt2kit.errors import Pt2Error
from pt2kit.objects.devices import CPU
from pt2kit.objects.memory import host_bytes

_HOST_CHUNK: Final = 256 << 10
_DEVICE_CHUNK: Final = 16 << 20
_COMPARED_WHOLE: Final = 16 << 10
_SPOT: Final = 256
_BYTES_PER_SPOT: Final = 1 << 20
_MOST_GAPS: Final = 32


class LiveStorage(Changing):
    """The whole storage of a tensor on the CPU, which is read in small pieces."""

    def __init__(self, tensor: torch.Tensor, where: str) -> None:
        self._where = where
        self._storage = tensor.untyped_storage()
        self.size = self._storage.nbytes()
        self._alias = tensor.data  # The tensor may be given another storage meanwhile.
        self._address = storage_address(tensor) if tensor.is_cpu else 0
        #: What it held at a few places when it was first watched.
        self._spots: bytes | None = None
        self._versions: list[tuple[torch.Tensor, int]] = []

    def watch(self, tensor: torch.Tensor) -> None:
        """Make any later write to this storage or to its `tensor` an error."""
        if not tensor.is_inference():
            self._versions.append((tensor, write_count(tensor)))
        if self._spots is None:
            self._spots = self._read_spots()

    def confirm_values(self) -> None:
        if self._spots is not None and self._read_spots() != self._spots:
            raise self._error("changed")
        for tensor, version in self._versions:
            if write_count(tensor) != version:
                raise self._error("changed")

    def confirm_owners(self) -> None:
        """Raise if one of its tensors has been given another storage."""
        for tensor, _ in self._versions:
            if storage_identity(tensor.untyped_storage()) != storage_identity(self._storage):
                raise self._error("was given new data")

    def pieces(self, first: int, step: int) -> Iterator[bytes | memoryview]:
        if self._spots is not None and self.size <= _COMPARED_WHOLE:
            return iter([self._spots])
        return self._between(0, self.size, first, step)

    def chunks(self) -> Iterator[bytes | memoryview]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """Yield a range, and check the values at the end, since the reader may not `confirm`."""
        for chunk in self._between(start, stop, _HOST_CHUNK, _HOST_CHUNK):
            start += len(chunk)
            if start == self.size:
                self.confirm_values()
            yield chunk

    def _between(
        self, start: int, stop: int, first: int, step: int
    ) -> Iterator[bytes | memoryview]:
        size = first
        while start < stop:
            size = min(size, stop - start)
            yield self._read([start], size)
            start += size
            size = step

    def _read_spots(self) -> bytes:
        if self.size <= _COMPARED_WHOLE:
            return self._read([0], self.size)
        gaps = min(2 + self.size // _BYTES_PER_SPOT, _MOST_GAPS)
        last = self.size - _SPOT
        return self._read([last * number // gaps for number in range(gaps + 1)], _SPOT)

    def _read(self, starts: list[int], size: int) -> bytes:
        """Read `size` bytes at each of `starts`. Resizing frees the memory, so look anew."""
        is_contended = others_are_busy()
        address = self._current_address()
        if not is_contended and len(starts) == 1:
            return ctypes.string_at(address + starts[0], size)
        if not is_contended:
            return b"".join([ctypes.string_at(address + start, size) for start in starts])
        data = b"".join([copy_through_system(address + start, size) for start in starts])
        # The other thread may not have filled the new memory yet.
        if not address == self._current_address() == self._address:
            raise self._error("was moved")
        return data

    def _current_address(self) -> int:
        self._confirm_size()
        address = storage_address(self._alias)
        if self.size and not address:
            raise Pt2Error(f"{self._where}: has no memory to read.", "Save a clone of it.")
        return address

    def _confirm_size(self) -> None:
        if self._storage.nbytes() != self.size:
            raise self._error("was resized")

    def _error(self, what: str) -> Pt2Error:
        return Pt2Error(
            f"{self._where}: {what} while it was being saved, so the weights would not be of one "
            "moment.",
            "Pause whatever updates the model until the save has returned, or save a copy of it.",
        )


class _OnDevice(LiveStorage):
    """A storage on another device. Each copy waits for that, so it makes few of them."""

    def _between(
        self, start: int, stop: int, first: int, step: int
    ) -> Iterator[bytes | memoryview]:
        for at in range(start, stop, _DEVICE_CHUNK):
            yield self._fetch(at, min(_DEVICE_CHUNK, stop - at))

    def _read_spots(self) -> bytes:
        size = min(self.size, _COMPARED_WHOLE)
        return bytes(self._fetch((self.size - size) // 2, size))

    def _fetch(self, start: int, size: int) -> memoryview:
        self._confirm_size()
        with ordinary_tensors():
            flat = torch.empty(0, dtype=torch.uint8, device=self._storage.device)
            return host_bytes(flat.set_(self._storage)[start : start + size].to(CPU, copy=True))


def payload_of(tensor: torch.Tensor, where: str) -> LiveStorage:
    return LiveStorage(tensor, where) if tensor.is_cpu else _OnDevice(tensor, where)


class Watch:
    """The weights of one save, which must all be of one moment."""

    def __init__(self) -> None:
        # The storages lead here, and a cycle would keep the weights until the next collection.
        self._storages: list[weakref.ref[LiveStorage]] = []
        self._began_contended = others_are_busy()

    def add(self, tensor: torch.Tensor, storage: LiveStorage) -> None:
        storage.watch(tensor)
        if storage.confirm is None:
            storage.confirm = self.confirm
            self._storages.append(weakref.ref(storage))

    def confirm(self) -> None:
        # Storages that are left behind stay as they were, but a thread may have been amid a step.
        may_be_mixed = self._began_contended and len(self._storages) > 1
        for reference in self._storages:
            if (storage := reference()) is not None:
                storage.confirm_values()
                if may_be_mixed:
                    storage.confirm_owners()
