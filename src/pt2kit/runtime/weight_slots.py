"""Where a module keeps a program's weights: under their own paths, as the eager model did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import msgspec
import torch

from pt2kit.compat.eager import attach, shallow_copy, submodules_of, weight_table
from pt2kit.syntax.escaping import safe_path


class Slot(msgspec.Struct, frozen=True):
    name: str  #: As it was saved.
    kind: str  #: ``parameter``, ``buffer``, or that of a constant.
    persistent: bool = True

    @property
    def is_constant(self) -> bool:
        return self.kind not in ("parameter", "buffer")


class WeightSlots:
    """The places of a program's weights. They are fixed at load, so all its modules share them."""

    def __init__(self, weights: Iterable[Slot]) -> None:
        self.weights = list(weights)
        #: For each weight. Those with one number are tied, here or across programs.
        self.numbers: list[int] = []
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
        self._slots: list[tuple[int, str, str]] = []
        for path, weight in zip(self.paths, self.weights, strict=True):
            owner, _, name = path.rpartition(".")
            self._slots.append((number_of(owner), weight_table(weight.kind), name))

    def __deepcopy__(self, memo: Any) -> WeightSlots:
        return self

    def fill(
        self, root: torch.nn.Module, values: Iterable[Any], new_owner: Callable[[], torch.nn.Module]
    ) -> list[torch.nn.Module]:
        """Give `root` its submodules and weights. Returns it and them, by their numbers."""
        owners = [root]
        for parent, name in self._tree:
            owners.append(new_owner())
            submodules_of(owners[parent])[name] = owners[-1]
        for weight, (number, _, name), value in zip(self.weights, self._slots, values, strict=True):
            attach(owners[number], name, value, weight.kind, weight.persistent)
        return owners

    def has_name(self, number: int, name: str) -> bool:
        """Whether that owner has a weight or a submodule of this name."""
        return (number, name) in self._names

    def slot_at(self, number: int, name: str) -> int | None:
        """The slot of that owner's weight, or None if the name is a submodule's."""
        return self._names[number, name]

    @cached_property
    def _names(self) -> dict[tuple[int, str], int | None]:
        slots = {(number, name): slot for slot, (number, _, name) in enumerate(self._slots)}
        return {**dict.fromkeys(self._tree), **slots}

    def path_of(self, number: int) -> str:
        return ".".join(self._names_to(number))

    def owner(self, root: torch.nn.Module, number: int) -> torch.nn.Module:
        for name in self._names_to(number):
            root = submodules_of(root)[name]
        return root

    def _names_to(self, number: int) -> list[str]:
        names = []
        while number:
            number, name = self._tree[number - 1]
            names.append(name)
        return names[::-1]

    def way_to(self, slot: int) -> list[tuple[str, str]]:
        """List the tables that lead from the root to a weight, each with its key there."""
        number, table, name = self._slots[slot]
        return [*((weight_table("module"), part) for part in self._names_to(number)), (table, name)]

    def held(self, root: torch.nn.Module, slot: int) -> Any:
        """One weight, or None if it was deleted or is now computed from another."""
        number, table, name = self._slots[slot]
        return getattr(self.owner(root, number), table).get(name)

    def read(self, root: torch.nn.Module) -> list[Any]:
        owners = self._owners(root)
        values = []
        for number, table, name in self._slots:
            held = getattr(owners[number], table)
            # Pruning or a parametrization may have replaced it.
            values.append(held[name] if name in held else getattr(owners[number], name))
        return values

    def write(self, root: torch.nn.Module, values: Mapping[int, Any]) -> None:
        for index, value in values.items():
            number, table, name = self._slots[index]
            getattr(self.owner(root, number), table)[name] = value

    def copy_with(self, root: torch.nn.Module, values: Mapping[int, Any]) -> Any:
        """A copy with other `values`. The submodules that hold none of them are not copied."""
        owners = self._owners(root) if values else [root]
        needed = set()
        for slot in values:
            number, _, _ = self._slots[slot]
            while number and number not in needed:
                needed.add(number)
                number, _ = self._tree[number - 1]
        copies = {0: shallow_copy(root)}
        for number in sorted(needed):  # A parent's number is below its children's.
            parent, name = self._tree[number - 1]
            copies[number] = shallow_copy(owners[number])
            submodules_of(copies[parent])[name] = copies[number]
        self.write(copies[0], values)
        return copies[0]

    def _owners(self, root: torch.nn.Module) -> list[Any]:
        owners = [root]
        for parent, name in self._tree:
            owners.append(submodules_of(owners[parent])[name])
        return owners
