"""A program with stored weights as the layers that it stands for, to be shown and never run."""

from __future__ import annotations

from collections.abc import Sequence

from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.schema.arguments import ATEN, aten_name, names_made, value_name
from pt2kit.schema.program import POSITIONAL, Argument, NamedArgument, Node
from pt2kit.schema.values import Tensor
from pt2kit.tools.precision.codes import decoded
from pt2kit.tools.precision.record import StoredWeight, read_record
from pt2kit.tools.precision.signature import WeightExchange
from pt2kit.tools.precision.spelling import (
    Stage,
    lookup_stages,
    rounding_stages,
    spells,
    weight_stages,
)


def folded(checked: Checked) -> Checked:
    """Return the program with float weights, unless it reads one otherwise than its record says."""
    record = read_record(checked.model)
    if record is None:
        return checked
    exchange = WeightExchange(checked)
    folder = _Folder(exchange.editor)
    weights = checked.model.weights()
    tied: dict[object, Tensor] = {}
    for name, stored in record.weights.items():
        parts = stored.names(name)
        tensors = [weights[one] for one in parts]
        new = tied.setdefault(tuple(one.view for one in tensors), decoded(stored, tensors))
        whole = exchange.exchange(parts[0], {name: new})
        for scale in parts[1:]:
            exchange.exchange(scale, {})
        given = [checked.weight_inputs[one].arg for one in parts if one in checked.weight_inputs]
        if given and not (len(given) == len(parts) and folder.fold_weight(stored, given, whole[0])):
            return checked
    if record.precision == "int8-dynamic":
        for editor in list(exchange.editor.with_subgraphs()):
            _Folder(editor).fold_roundings()
    return exchange.finished()


class _Folder:
    def __init__(self, editor: GraphEditor) -> None:
        self._editor = editor
        self._nodes = editor.nodes()
        self._places = {id(node): place for place, node in enumerate(self._nodes)}

    def fold_weight(self, stored: StoredWeight, parts: list[Argument], whole: Argument) -> bool:
        """Have all users take the `whole`, and tell whether none is left that takes a part."""
        editor = self._editor
        names = [value_name(part) or "" for part in parts]
        like = editor.graph.tensor_values[names[0]]
        while users := editor.users(names[0]):
            first = users[0]
            if (
                aten_name(first.target) == "embedding"
                and first.inputs[1:]
                and stored.coding != "int4"
            ):
                indices = first.inputs[1]
                chain = self._chain(first, lookup_stages(stored, parts, indices.arg, like))
                if chain:
                    inputs = [NamedArgument("weight", whole, POSITIONAL), indices]
                    editor.change(chain.pop(), inputs, f"{ATEN}embedding.default")
            elif chain := self._chain(first, weight_stages(stored, parts, like)):
                editor.replace_uses(names_made(chain[-1])[0], value_name(whole) or "")
            if not chain or not self._remove(chain):
                return False
        return not any(map(editor.is_used, names))

    def fold_roundings(self) -> None:
        editor = self._editor
        for node in (
            node for node in self._nodes if aten_name(node.target) == "abs" and node.inputs
        ):
            x = node.inputs[0].arg
            like = editor.graph.tensor_values.get(value_name(x) or "")
            if like is not None and (chain := self._chain(node, rounding_stages(x, like))):
                editor.replace_uses(names_made(chain[-1])[0], value_name(x) or "")
                self._remove(chain)

    def _chain(self, first: Node, stages: Sequence[Stage]) -> list[Node]:
        start = self._places[id(first)]
        nodes = self._nodes[start : start + len(stages)]
        return nodes if spells(nodes, stages) else []

    def _remove(self, chain: list[Node]) -> bool:
        for node in reversed(chain):
            if self._editor.is_used(names_made(node)[0]):
                return False
            self._editor.remove(node)
        return True
