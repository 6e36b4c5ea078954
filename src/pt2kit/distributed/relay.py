"""Rank 0 reads what the other ranks hold, a piece at a time, as if it were a file."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import torch
import torch.distributed as dist

from pt2kit.container.sources import Source
from pt2kit.errors import Pt2Error
from pt2kit.objects.devices import CPU
from pt2kit.objects.memory import host_bytes

#: A rank waits for as long as all the others' shards take. One that dies is noticed at once.
_PATIENCE: Final = datetime.timedelta(days=1)
_STOP: Final = -1


@contextmanager
def host_group() -> Iterator[Any]:
    """All ranks on gloo, since the caller's group may be for GPUs and has a short timeout."""
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


@contextmanager
def together(group: Any) -> Iterator[None]:
    """If the block fails on one rank, it raises on all, so that none waits for the others."""
    try:
        yield
    except Exception as error:
        gathered(f"{type(error).__name__}: {error}", group)
        raise
    for rank, text in enumerate(gathered(None, group)):
        if text is not None:
            raise Pt2Error(f"Rank {rank} failed, so nothing is saved. {text}")


def gathered(value: object, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class PeerSource(Source):
    """What `serve` offers on another rank. Closing it lets that rank go on."""

    step = 4 << 20
    concurrent = False

    def __init__(self, rank: int, size: int, group: Any) -> None:
        super().__init__(f"Rank {rank}", size)
        self._rank, self._group, self._buffer = rank, group, _new_buffer()

    def _read(self, offset: int, size: int) -> bytes:
        size = min(size, self.step)
        self._ask(offset, size)
        answer = self._buffer[: size + 1]
        dist.recv(answer, self._rank, self._group)
        if not (data := host_bytes(answer))[size]:
            raise Pt2Error(f"{self.label} could not read its weights, so nothing is saved.")
        return bytes(data[:size])

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._ask(0, _STOP)

    def _ask(self, offset: int, size: int) -> None:
        dist.send(torch.tensor([offset, size], device=CPU), self._rank, self._group)


def _new_buffer() -> torch.Tensor:
    """One serves all pieces: a new aligned block for each would fragment the heap."""
    return torch.empty(PeerSource.step + 1, dtype=torch.uint8, device=CPU)


def serve(source: Source, group: Any) -> None:
    """Answer rank 0 until it is done. The last byte of an answer says whether the read worked."""
    request, failure = torch.empty(2, dtype=torch.int64, device=CPU), None
    buffer = _new_buffer()
    while True:
        dist.recv(request, 0, group)
        offset, size = request.tolist()
        if size == _STOP:
            break
        answer = buffer[: size + 1]
        try:
            source.read_into(offset, host_bytes(answer)[:size])
        except Exception as error:
            failure = error
        answer[size] = failure is None
        dist.send(answer, 0, group)
    if failure is not None:
        raise failure
