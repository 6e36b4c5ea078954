"""What a program was when it was loaded, so that `module()` can tell what has been edited."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from pt2kit.checks import Checked
from pt2kit.compat.graphs import guards_of
from pt2kit.fx.decode.metadata import Filler, LazyMeta
from pt2kit.fx.unlift.slow_paths import LeftToTorch, expect
from pt2kit.syntax.sizes import linear_form


class AsLoaded:
    def __init__(
        self,
        checked: Checked,
        graph: fx.Graph,
        guards: list[str],
        make_ranges: Callable[[], dict[Any, Any]],
        filler: Filler,
    ) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self._inputs = [placeholders[given.position].meta for given in checked.user_inputs]
        self._checked: Checked | None = checked
        self._guards = guards
        self.filler = filler
        self._stored_ranges: dict[Any, Any] = {}
        #: The program's ``range_constraints``, which need sympy and so wait to be read.
        self.ranges: dict[Any, Any] = {}
        if not checked.ranges:
            return

        def fill() -> None:
            self._stored_ranges = make_ranges()
            dict.clear(self.ranges)
            dict.update(self.ranges, self._stored_ranges)

        # Only a key that is not linear can turn out to be nonsense, which loading must report.
        if all(linear_form(size) for size, _, _ in checked.ranges):
            self.ranges = Filler(fill).new_meta()
        else:
            fill()

    def forget(self) -> None:
        """Let go of the stored program, of which the nodes' metadata now says everything."""
        if type(self.ranges) is LazyMeta:
            self.ranges.filler.run()
        self._checked = None

    def is_unread(self, node: fx.Node) -> bool:
        return type(node.meta) is LazyMeta and node.meta.filler is self.filler

    def has_unread_ranges(self, program: Any) -> bool:
        return program.range_constraints is self.ranges and type(self.ranges) is LazyMeta

    def describing(self, program: Any, inputs: Sequence[fx.Node]) -> Checked:
        """The stored program. Raises `LeftToTorch` unless it is still true of `inputs`."""
        if self._checked is None or not all(map(self.is_unread, inputs)):
            raise LeftToTorch("node.meta has been read, by the caller or for an unusual input")
        are_same = [id(node.meta) for node in inputs] == list(map(id, self._inputs))
        expect(are_same, "the inputs have been edited")
        expect(guards_of(program) == self._guards, "the guards have been edited")
        has_same_ranges = self.has_unread_ranges(program) or self._has_stored_ranges(program)
        expect(has_same_ranges, "the ranges have been edited")
        return self._checked

    def _has_stored_ranges(self, program: Any) -> bool:
        return (
            type(self.ranges) is not LazyMeta and program.range_constraints == self._stored_ranges
        )
