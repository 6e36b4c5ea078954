"""New values in the storages of old tensors, whose views and ties stay as they are."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from pt2kit.archive.finder import fetch_alike
from pt2kit.container import Buffer, Payload, Window
from pt2kit.container.output import write_fully
from pt2kit.container.sources import FileSource
from pt2kit.errors import Pt2Error, quote
from pt2kit.schema.values import Storage, Tensor, is_contiguous
from pt2kit.tools.dense import dense, scatter
from pt2kit.tools.weights.blanks import is_blank
from pt2kit.tools.weights.by_name import same_values


class Assigner:
    """A storage that must be pieced together goes to a temporary file, which `stack` keeps."""

    def __init__(self, stack: ExitStack) -> None:
        self._scratch = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._source = FileSource("a temporary file", os.dup(self._scratch.fileno()))
        stack.callback(self._source.close)

    def assign(
        self, tensors: Iterable[tuple[str, Tensor]], values: Mapping[str, Tensor]
    ) -> set[str]:
        """Give the named `tensors` their `values`. Return the names of all that changed.

        As with ``load_state_dict``, a tensor that overlaps an assigned one changes with it.
        """
        groups: dict[object, list[tuple[str, Tensor]]] = {}
        for name, tensor in tensors:
            if tensor.numel:
                groups.setdefault(tensor.storage or id(tensor), []).append((name, tensor))
        changed: set[str] = set()
        old = (pair for group in groups.values() for pair in group if not is_blank(pair[1]))
        fetch_alike((dense(tensor), dense(values[name])) for name, tensor in old if name in values)
        for group in groups.values():
            given = [(name, tensor) for name, tensor in group if name in values]
            if not all(same_values(tensor, values[name]) for name, tensor in given):
                self._rewrite(group, given, values)
                changed.update(name for name, _ in group)
        return changed

    def _rewrite(
        self,
        group: list[tuple[str, Tensor]],
        given: list[tuple[str, Tensor]],
        values: Mapping[str, Tensor],
    ) -> None:
        name, first = given[0]
        old = first.storage.data if first.storage else Buffer(b"")
        size = max(old.size, first.extent)
        is_whole = (
            is_contiguous(first.sizes, first.strides)
            and first.nbytes == size
            and all(tensor.view == first.view for _, tensor in given)
        )
        writes = [(tensor, dense(values[name])) for name, tensor in given]
        storage = Storage(writes[0][1] if is_whole else self._pieced(old, size, writes))
        for _, tensor in group:
            tensor.storage = storage
        # Other programs that have the same name have just got the same bytes.
        for name, tensor in [pair for pair in given if not (is_whole and pair[0] == name)]:
            if not same_values(tensor, values[name]):
                sharing = quote(list(dict.fromkeys(name for name, _ in given)), 400)
                raise Pt2Error(
                    f"The weights {sharing} share memory, and the checkpoint gives one element "
                    f"two values (in {quote(name)}).",
                    "Keep one of a tied pair, or make them agree.",
                )

    def _pieced(self, old: Payload, size: int, writes: list[tuple[Tensor, Payload]]) -> Payload:
        file, granule = self._scratch, mmap.ALLOCATIONGRANULARITY
        start = -(-file.seek(0, os.SEEK_END) // granule) * granule
        position = start
        for chunk in old.chunks():
            file.seek(position)  # On Windows, reading an earlier piece moves it.
            write_fully(file, chunk)
            position += len(chunk)
        file.truncate(start + size)
        with mmap.mmap(file.fileno(), size, offset=start) as mapped, memoryview(mapped) as view:
            for tensor, new in writes:
                scatter(new, tensor, view)
        self._source.size = start + size
        return Window(self._source, start, size)
