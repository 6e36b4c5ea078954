"""What a program was when it was loaded, so that `module()` can tell what has been edited."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from pt2kit.checks import Checked
from pt2kit.compat.tracing import guards_of
from pt2kit.compat.unlifting import LazyRanges
from pt2kit.fx.decode.metadata import Filler, LazyMeta


class AsLoaded:
    def __init__(
        self,
        checked: Checked,
        graph: fx.Graph,
        guards: list[str],
        ranges: LazyRanges,
        filler: Filler,
    ) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self._inputs = [placeholders[given.position].meta for given in checked.user_inputs]
        self._checked: Checked | None = checked
        self._guards, self._ranges, self.filler = guards, ranges, filler

    def forget(self) -> None:
        """Once the nodes have their metadata, they say all that the archive did."""
        self._ranges()
        self._checked = None

    def is_unread(self, node: fx.Node) -> bool:
        return type(node.meta) is LazyMeta and node.meta.filler is self.filler

    def describing(self, program: Any, inputs: Sequence[fx.Node]) -> Checked | None:
        """The stored program, if it is still true of `inputs` and of what guards them."""
        is_true = (
            [id(node.meta) for node in inputs] == list(map(id, self._inputs))
            and all(map(self.is_unread, inputs))
            and guards_of(program) == self._guards
            and self._ranges.is_as_made(program.unread_ranges())
        )
        return self._checked if is_true else None
