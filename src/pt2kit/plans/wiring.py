"""How a call's weights and leaves become a graph's inputs, and its outputs the call's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pt2kit.checks import Checked
from pt2kit.schema.arguments import value_name


class Wiring:
    def __init__(self, checked: Checked, weights: Sequence[str]) -> None:
        """`weights` names those of each call."""
        # A call's values are its weights, its leaves, and None for the tokens.
        slots = {name: slot for slot, name in enumerate(weights)}
        leaves = {given.position: len(weights) + at for at, given in enumerate(checked.user_inputs)}
        self._sources = [
            leaves.get(given.position, -1) if given.target is None else slots[given.target]
            for given in checked.inputs
        ]
        updates = [output for output in checked.outputs if output.updates]
        #: Each input that an output is copied into, and that output.
        self._updates = [(o.updates.position, o.position) for o in updates if o.updates]
        updated = {value_name(o.arg): o.updates.position for o in updates if o.updates}
        #: The outputs that a call returns.
        self.returned = [o for o in checked.outputs if o.updates is None and o.kind != "token"]
        #: Whether each result is an input (one that was updated to it), and its position.
        self._results = [
            ((name := value_name(output.arg)) in updated, updated.get(name, output.position))
            for output in self.returned
        ]

    def call(
        self,
        graph: Callable[..., Any],
        copy: Callable[[Any, Any], object],
        weights: Sequence[Any],
        leaves: Sequence[Any],
    ) -> list[Any]:
        """The values are tensors, or whatever `graph` and `copy` take in their place."""
        values: list[Any] = [*weights, *leaves, None]
        inputs = [values[source] for source in self._sources]
        outputs = graph(*inputs)
        for target, place in self._updates:
            copy(inputs[target], outputs[place])
        return [(inputs if is_input else outputs)[place] for is_input, place in self._results]
