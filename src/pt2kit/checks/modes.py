"""The nodes that show whether a program was exported for training or for evaluation."""

from __future__ import annotations

from pt2kit.schema.arguments import ATEN, aten_name, graphs_in, label_of_node, variant
from pt2kit.schema.program import Graph, Node

_ALWAYS = {
    "_native_batch_norm_legit_no_training": False,
    "_batch_norm_no_update": False,
    "_batch_norm_with_update": True,
    "_batch_norm_with_update_functional": True,
}


def mode_conflicts(root: Graph) -> dict[str, str]:
    """Find the first node that contradicts ``train``, and the first that contradicts ``eval``."""
    found: dict[str, str] = {}
    for graph in graphs_in(root):
        for position, node in enumerate(graph.nodes):
            if node.target.startswith(ATEN) and (is_training := _mode_of(node)) is not None:
                found.setdefault("eval" if is_training else "train", label_of_node(node, position))
    return found


def _mode_of(node: Node) -> bool | None:
    """Tell whether it is a node of training. Return None if it is the same in either mode."""
    name = aten_name(node.target)
    if name in _ALWAYS:
        return _ALWAYS[name]
    args = {named.name: variant(named.arg) for named in node.inputs}
    rate = args.get("p") or args.get("dropout") or args.get("dropout_p")
    if rate is not None and rate[1] == 0:
        return None
    if "attention" in name:
        return True if "dropout_p" in args else None
    has_statistics = "as_tensor" in args.get("running_mean", ())
    if not (has_statistics or "dropout" in name or "dropout" in args or "rrelu" in name):
        return None
    flag = args.get("train") or args.get("training") or args.get("use_input_stats")
    return (False if "rrelu" in name else None) if flag is None else bool(flag[1])
