"""The way from a file to a device: a bounded pool of host buffers.

Each reading thread fills a buffer, checks it and copies it over, while the others go on reading.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Final

import torch

from pt2kit.container.read_plan import PARALLEL, PART
from pt2kit.objects.devices import CPU

#: Their copies are faster from pinned memory, and are queued on streams.
_WITH_STREAMS: Final = ("cuda", "xpu")


class StagingPool:
    """For the flat tensors `targets`. `as_bytes` gives the memory of a CPU tensor."""

    def __init__(
        self, targets: Sequence[torch.Tensor], as_bytes: Callable[[torch.Tensor], memoryview]
    ) -> None:
        streamed = {flat.device for flat in targets if flat.device.type in _WITH_STREAMS}
        for device in streamed:
            # The allocator may have reused memory that the caller's stream is still reading,
            # and other threads copy on another stream.
            torch.accelerator.synchronize(device)
        sizes = [flat.numel() for flat in targets]
        self._free: SimpleQueue[tuple[torch.Tensor, memoryview]] = SimpleQueue()
        self._copying = threading.Lock()  # Not every backend can be called from two threads.
        size, is_pinned = min(PART, max(sizes)), bool(streamed)
        for _ in range(min(PARALLEL, sum(sizes) // PART + 1)):
            buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=is_pinned)
            self._free.put((buffer, as_bytes(buffer)))

    @contextmanager
    def piece(self, flat: torch.Tensor, offset: int, size: int) -> Iterator[memoryview]:
        buffer, view = self._free.get()
        try:
            yield view[:size]
            with self._copying:
                flat[offset : offset + size].copy_(buffer[:size])
        finally:
            self._free.put((buffer, view))
