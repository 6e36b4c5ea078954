"""Which weights a program never reads, and which of the others have no data."""

from __future__ import annotations

from pt2kit.checks.program import Checked
from pt2kit.errors import quote
from pt2kit.schema.arguments import arguments_of, leaves_in
from pt2kit.schema.values import Fake, Tensor, Value, tensors_in


def unused_weights(checked: Checked) -> set[str]:
    """Find the weights that nothing reads. Another name for the memory of a used one is used."""
    from pt2kit.checks.editing import GraphEditor

    weights = checked.model.weights()
    editor = GraphEditor(checked)
    used = {name for name, given in checked.weight_inputs.items() if editor.is_used(given.name)}
    used.update(output.target for output in checked.outputs if output.target)
    if "as_custom_obj" in checked.usage.variants:  # Any graph may name a constant inline.
        nodes = (node for graph in checked.graphs() for node in graph.nodes)
        leaves = (leaf for node in nodes for leaf in leaves_in(arguments_of(node)))
        used.update(leaf["as_custom_obj"].name for leaf in leaves if "as_custom_obj" in leaf)
    memory = {name: {t.storage for t in tensors_in(v) if t.storage} for name, v in weights.items()}
    in_use = set().union(*(memory[name] for name in used if name in memory))
    return {name for name in weights if name not in used and in_use.isdisjoint(memory[name])}


def lack_of_data(checked: Checked) -> tuple[str, str] | None:
    """Return a problem and its remedy if it reads weights that were saved without data."""
    weights = checked.model.weights()
    empty = [name for name in checked.weight_inputs if _has_no_data(weights.get(name))]
    unused = unused_weights(checked) if empty else ()
    if not (empty := [name for name in empty if name not in unused]):
        return None
    more = f" and {len(empty) - 1} more" if empty[1:] else ""
    return (
        f"{checked.model.where}: the weight {quote(empty[0])}{more} had no data when it was saved, "
        "so the program computes nothing.",
        "Fill it from a checkpoint, with weights= in the save or with pt2kit weights replace.",
    )


def may_be_blank(checked: Checked) -> bool:
    """Whether it was traced on ``meta``, or has any weight without data."""
    return checked.is_traced_on_meta or any(map(_has_no_data, checked.model.weights().values()))


def _has_no_data(value: Value) -> bool:
    is_on_meta = type(value) is Tensor and value.device.type == "meta" and value.numel > 0
    return is_on_meta or type(value) is Fake
