"""What a program expects of its flat inputs: ranks, sizes, ranges, constants and guards.

They are derived here alone. A module checks them (`objects.input_sizes`), a plan has them as steps
(`plans.input_checks`), ``module()`` as torch's guards (`fx.unlift.guards`), and a file for an old
release as nodes (`archive.guard_nodes`).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pt2kit.checks import Checked
from pt2kit.schema.program import Argument, SymInt, TensorMeta
from pt2kit.syntax import guards
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import InputPath
from pt2kit.syntax.sizes import (
    Linear,
    enforced_minimum,
    is_unbacked,
    linear_form,
    normal_form,
    symbols_in,
    to_infix,
)

if TYPE_CHECKING:
    from pt2kit.archive.builds.generated_cpp import CompiledInput

#: Given the position of a parameter, the way to each of its leaves as its own classes spell it.
OwnPaths = Callable[[int], Sequence[InputPath | None]]


class Dynamic(NamedTuple):
    """A size that may vary, of a tensor's dimension or (with no `dim`) an int input."""

    leaf: int
    dim: int | None
    label: str
    size: Expr
    #: Sizes with one key are equal, once solved for their root where they are derived.
    key: object
    line: Linear | None
    #: Whether it is a line other than its root itself, such as ``2*n``.
    is_derived: bool
    name: str
    #: Whether the program lists a range for it.
    has_range: bool
    low: int | None
    high: int | None


class Shape(NamedTuple):
    """The rank of a tensor, and those of its sizes that cannot vary."""

    leaf: int
    rank: int
    #: The dimensions that are fixed, with their sizes.
    fixed: list[tuple[int, int]]


class Expectations:
    def __init__(
        self, checked: Checked, compiled: Sequence[CompiledInput] = (), *, as_torch: bool = False
    ) -> None:
        """Derive them. `compiled` says how a compiler has narrowed the sizes of each tensor.

        With `as_torch`, a minimum under 3 of a ``ShapesSpec`` is left to the graph's assertions.
        """
        self._as_torch = as_torch
        self.labels = [given.label for given in checked.user_inputs]
        self.tensors: list[Shape] = []
        self.constants: list[tuple[int, Argument]] = []
        self.dynamic: list[Dynamic] = []
        notes = checked.model.program.notes
        self._names = {
            normal_form(checked.sizes[key]): name
            for key, name in (notes.dim_names if notes else {}).items()
        }
        self._roots = {key.args[0]: name for key, name in self._names.items() if key.op == "Symbol"}
        self._ranges = {normal_form(size): (low, high) for size, low, high in checked.ranges}
        self._is_compiled = bool(compiled)
        narrowed = iter(compiled)
        for leaf, given in enumerate(checked.user_inputs):
            if given.kind == "constant_input":
                self.constants.append((leaf, given.arg))
            elif isinstance(meta := given.description, TensorMeta):
                self._expect_tensor(leaf, meta, next(narrowed, None), checked)
            elif isinstance(meta, SymInt) and meta.as_int is not None:
                self.constants.append((leaf, {"as_int": meta.as_int}))
            elif isinstance(meta, SymInt):
                self._expect_dynamic(leaf, None, checked.size_of(meta))
        declared = set(self._names.values())
        self._declared = {(s.leaf, s.dim): s.name for s in self.dynamic if s.name in declared}

    def name_of(self, size: Expr) -> str:
        """Spell a size in terms of the ``Dim`` objects that the program was exported with."""
        tree = normal_form(size)
        return self._names.get(tree) or to_infix(tree, self._roots)

    def wording(self, guard: Expr) -> tuple[str, dict[str, tuple[int, int | None]]]:
        """A guard for people, and the leaf and the dimension behind each name in it."""
        subjects = {}

        def spell(node: Expr) -> str | None:
            if node.op not in ("size", "input"):
                return None
            is_size = node.op == "size"
            subject = (node.args[0].args[1], node.args[1]) if is_size else (node.args[1], None)
            name = self._declared.get(subject) or self._label(*subject)
            subjects[name] = subject
            return f"({name})" if " " in name or "*" in name else name

        return guards.guard_text(guard, spell), subjects

    def _label(self, leaf: int, dim: int | None) -> str:
        return self.labels[leaf] + ("" if dim is None else f".shape[{dim}]")

    def _expect_tensor(
        self, leaf: int, meta: TensorMeta, compiled: CompiledInput | None, checked: Checked
    ) -> None:
        fixed = []
        for dim, size in enumerate(meta.sizes):
            number = compiled.sizes.get(dim) if compiled and size.as_int is None else size.as_int
            if isinstance(number, int):
                fixed.append((dim, number))
            if size.as_expr is not None:
                bounds = (compiled.lows.get(dim), compiled.highs.get(dim)) if compiled else ()
                self._expect_dynamic(leaf, dim, checked.size_of(size), *bounds)
        self.tensors.append(Shape(leaf, len(meta.sizes), fixed))

    def _expect_dynamic(
        self,
        leaf: int,
        dim: int | None,
        size: Expr,
        low: int | None = None,
        high: int | None = None,
    ) -> None:
        """Add a size that may vary. `low` and `high` narrow the program's own range."""
        tree = normal_form(size)
        line = linear_form(tree)
        declared_low, declared_high = self._ranges.get(tree, (None, None))
        least = max(low or 0, declared_low or 0)
        # Compiled code may divide by a size, so it is held to a minimum of 1 that torch ignores.
        is_held_to_one = self._is_compiled and declared_low == 1 and least < 3
        minimum = 1 if is_held_to_one else enforced_minimum(least)
        # Tracing assumes nothing of the sizes of a ShapesSpec, so their ranges hold as they stand.
        is_exact = not self._as_torch and any(map(is_unbacked, symbols_in(tree)))
        if is_exact and minimum is None and (declared_low or dim is None):
            minimum = declared_low
        highs = [bound for bound in (high, declared_high) if bound is not None]
        self.dynamic.append(
            Dynamic(
                leaf=leaf,
                dim=dim,
                label=self._label(leaf, dim),
                size=tree,
                key=line.symbol if line else tree,
                line=line,
                is_derived=line is not None and (line.scale, line.shift) != (1, 0),
                name=self.name_of(tree),
                has_range=tree in self._ranges,
                low=minimum,
                high=min(highs, default=None),
            )
        )


def located_guards(checked: Checked, own_paths: OwnPaths = lambda _: ()) -> list[Expr]:
    """The guards, with the leaves found below containers whose keys only their classes know."""

    def leaf_of(path: InputPath) -> int | None:
        start = 0
        for position, (name, tree) in enumerate(checked.parameters):
            if (rest := guards.below_parameter(path, name)) is not None:
                keys = [key for _, key in rest]
                leaves = range(start, start + tree.leaf_count)
                for leaf, own in zip(leaves, own_paths(position), strict=False):
                    if own is not None and [key for _, key in own] == keys:
                        return leaf
                # torch names each input of a graph after the keys that lead to it.
                spelled = re.sub(r"[^a-z0-9]", "_", "_".join(map(str, (name, *keys))).lower())
                named = [leaf for leaf in leaves if checked.user_inputs[leaf].name == spelled]
                # A program that was saved again with a stand-in has the stand-in's spelling.
                paths = zip(leaves, guards.paths_in(tree), strict=True)
                named += [leaf for leaf, own in paths if own == rest]
                return named[0] if named else start if tree.leaf_count == 1 else None
            start += tree.leaf_count
        return None

    return [guards.with_leaves(guard, leaf_of) for guard in checked.guards]


def lost_input(located: Sequence[Expr]) -> str | None:
    """The first input of any of these guards whose leaf was not found."""
    lost = (node for guard in located for node in guards.inputs_in(guard) if node.args[1] is None)
    return next(map(guards.input_text, lost), None)
