"""Which values of a trace may be one value in the script.

A subgraph's results and the state are copies. That is harmless until one of two such values is
changed in place, so the other is refused from then on.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import memory_of, version_of


def by_memory(values: Any) -> dict[int, torch.Tensor]:
    """The tensors among `values`. A tensor and its views have one key."""
    leaves = pytree.tree_leaves(values)
    return {memory_of(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}


class ScriptAliases:
    def __init__(self) -> None:
        #: For each memory, the tensors that may have it too, each with its version at the time.
        self._others: dict[int, list[tuple[torch.Tensor, int]]] = {}
        #: By ``id``, the lists and dicts that may be another one too.
        self.containers: dict[int, Any] = {}

    def of(self, values: Any) -> dict[int, torch.Tensor]:
        """These tensors, and those that may share their memory in the script."""
        own = by_memory(values)
        return by_memory([other for key in own for other, _ in self._others.get(key, ())]) | own

    def overlap(self, a: Any, b: Any) -> bool:
        return bool(self.of(a).keys() & by_memory(b))

    def join(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self._others.setdefault(memory_of(a), []).append((b, version_of(b)))
        self._others.setdefault(memory_of(b), []).append((a, version_of(a)))

    def note_copies(self, copies: Sequence[torch.Tensor], *outcomes: Sequence[Any]) -> None:
        """In each outcome, a copy stands for one of the tensors that are at its position."""
        pairs = []
        for outcome in outcomes:
            placed = list(zip(copies, outcome, strict=True))
            pairs += [(copy, one) for copy, part in placed for one in self.of(part).values()]
            twos = itertools.combinations(placed, 2)
            pairs += [(a, b) for (a, first), (b, second) in twos if self.overlap(first, second)]
        for pair in pairs:
            self.join(*pair)

    def note_missed_write(self, values: Any) -> None:
        """A copy of these tensors has been written to in their place."""
        for tensor in by_memory(values).values():
            self.join(tensor, tensor)
            torch.autograd.graph.increment_version(tensor)

    def is_stale(self, values: Any) -> bool:
        """Whether one of these tensors may have missed a write."""
        keys = by_memory(values) if self._others else ()
        others = (pair for key in keys for pair in self._others.get(key, ()))
        return any(version_of(other) != version for other, version in others)

    def note_containers(self, older: Sequence[Any], value: Any, copy: Any) -> None:
        """Note each list or dict of `value` that is one of the `older` ones, or is there twice."""
        pairs = list(_copied_containers(value, copy))
        counts = collections.Counter(map(id, [*older, *(source for source, _ in pairs)]))
        for source, own in pairs:
            if counts[id(source)] > 1 or id(source) in self.containers:
                self.containers |= {id(source): source, id(own): own}


def _copied_containers(value: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    if value is copy or not all(isinstance(one, list | tuple | dict) for one in (value, copy)):
        return
    if not isinstance(value, tuple):
        yield value, copy
    items = (one.values() if isinstance(one, dict) else one for one in (value, copy))
    for pair in zip(*items, strict=False):
        yield from _copied_containers(*pair)
