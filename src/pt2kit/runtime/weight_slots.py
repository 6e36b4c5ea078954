"""Where a module keeps a program's weights: under their own paths, as the eager model did."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from pt2kit.compat.eager import attach, shallow_copy, submodules_of, weight_table
from pt2kit.syntax.escaping import safe_path


class Slot(NamedTuple):
    name: str  #: As it was saved.
    kind: str  #: ``parameter``, ``buffer``, or that of a constant.
    persistent: bool = True

    @property
    def is_constant(self) -> bool:
        return self.kind not in ("parameter", "buffer")


class WeightSlots:
    """It holds no values and never changes, so the copies of a module have one between them."""

    def __init__(self, weights: Iterable[Slot]) -> None:
        self.weights = list(weights)
        #: Each submodule as its parent's number and its name. The root is number 0.
        self._tree: list[tuple[int, str]] = []
        numbers = {"": 0}

        def number_of(path: str) -> int:
            if path not in numbers:
                parent, _, name = path.rpartition(".")
                self._tree.append((number_of(parent), name))
                numbers[path] = len(self._tree)
            return numbers[path]

        self.paths = [safe_path(weight.name) for weight in self.weights]
        #: Each weight as its owner's number, the dict that holds it there, and its key.
        self._slots = [
            (number_of(path.rpartition(".")[0]), weight_table(weight.kind), path.rpartition(".")[2])
            for path, weight in zip(self.paths, self.weights, strict=True)
        ]

    def __deepcopy__(self, memo: Any) -> WeightSlots:
        return self

    def fill(self, root: torch.nn.Module, values: Iterable[Any]) -> None:
        owners = [root]
        for parent, name in self._tree:
            owners.append(torch.nn.Module())
            submodules_of(owners[parent])[name] = owners[-1]
        for weight, (number, _, name), value in zip(self.weights, self._slots, values, strict=True):
            attach(owners[number], name, value, weight.kind, weight.persistent)

    def read(self, root: torch.nn.Module) -> list[Any]:
        owners, values = self._owners(root), []
        for number, table, name in self._slots:
            held = getattr(owners[number], table)
            # Pruning or a parametrization may have replaced it.
            values.append(held[name] if name in held else getattr(owners[number], name))
        return values

    def write(self, root: torch.nn.Module, values: Mapping[int, Any]) -> None:
        owners = self._owners(root)
        for index, value in values.items():
            number, table, name = self._slots[index]
            getattr(owners[number], table)[name] = value

    def copy_with(self, root: torch.nn.Module, values: Mapping[int, Any]) -> Any:
        """A copy with other `values`. The submodules that hold none of them are not copied."""
        owners, copies = self._owners(root), {0: shallow_copy(root)}
        needed = {self._slots[index][0] for index in values}
        for number in range(len(self._tree), 0, -1):  # A parent's number is below its children's.
            if number in needed:
                needed.add(self._tree[number - 1][0])
        for number in sorted(needed - {0}):
            parent, name = self._tree[number - 1]
            copies[number] = submodules_of(copies[parent])[name] = shallow_copy(owners[number])
        self.write(copies[0], values)
        return copies[0]

    def _owners(self, root: torch.nn.Module) -> list[Any]:
        owners = [root]
        for parent, name in self._tree:
            owners.append(submodules_of(owners[parent])[name])
        return owners
