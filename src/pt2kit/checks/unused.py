"""Which weights a program never reads, and which of the others have no data."""

from __future__ import annotations

from pt2kit.checks.program import Checked
from pt2kit.errors import quote
from pt2kit.schema.arguments import graphs_in, leaves_of, value_name
from pt2kit.schema.values import Fake, Tensor, Value, tensors_in


def unused_weights(checked: Checked) -> set[str]:
    """One that shares memory with a used weight counts as used: it is another name for that."""
    graph, weights = checked.graph, checked.model.weights()
    calls = (entry.signature for entry in checked.model.program.graph_module.module_call_graph)
    arguments = [named.arg for node in graph.nodes for named in node.inputs] + graph.outputs
    arguments += [arg for call in calls if call for arg in (*call.inputs, *call.outputs)]
    values = {value_name(leaf) for arg in arguments for leaf in leaves_of(arg)}
    used = {name for name, given in checked.weight_inputs.items() if given.name in values}
    used.update(output.target for output in checked.outputs if output.target)
    if "as_custom_obj" in checked.usage.variants:  # Any graph may name a constant inline.
        inputs = (named for inner in graphs_in(graph) for n in inner.nodes for named in n.inputs)
        leaves = (leaf for named in inputs for leaf in leaves_of(named.arg))
        used.update(leaf["as_custom_obj"].name for leaf in leaves if "as_custom_obj" in leaf)
    memory = {name: {t.storage for t in tensors_in(v) if t.storage} for name, v in weights.items()}
    in_use = set().union(*(memory[name] for name in used if name in memory))
    return {name for name in weights if name not in used and in_use.isdisjoint(memory[name])}


def lack_of_data(checked: Checked) -> tuple[str, str] | None:
    """The problem and the remedy, if it reads weights that were saved on ``meta`` or as fakes."""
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
