"""Which of a program's weights belong to layers, and along which dimension their channels run.

Any way of storing a weight is right for any use of it, so this only steers size and quality.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.passes.rewriter import PERMUTES
from pt2kit.schema.arguments import aten_name, names_made, value_name, value_names
from pt2kit.schema.program import Node

#: The arguments that are the rows and the weight, and whether that lies as [input][output].
PRODUCTS: Final = {
    "linear": ("input", "weight", False),
    "addmm": ("mat1", "mat2", True),
    "mm": ("self", "mat2", True),
    "bmm": ("self", "mat2", True),
    "baddbmm": ("batch1", "batch2", True),
    "matmul": ("self", "other", True),
}
#: These hand a weight on, or some of it.
_PASSES_ON: Final = re.compile(
    r"alias|detach|clone|contiguous|to|_to_copy|type_as|expand|view|_unsafe_view|reshape"
    r"|unsqueeze|slice|narrow|select|split.*|chunk|unbind"
)
_CONVOLUTIONS: Final = re.compile(r"_?convolution|conv(_transpose)?\dd")
#: Each matrix that these take is a layer's.
_LAYERS: Final = re.compile(
    r"(lstm|gru|rnn_\w+)(_cell)?|mkldnn_rnn_layer|einsum|bilinear|mv|addmv|matmul|mm"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd"
)


class Use(NamedTuple):
    weight: str
    #: ``product``, ``convolution``, ``lookup`` or ``other``.
    kind: str
    #: Whether its last dimension counts the outputs.
    is_transposed: bool
    editor: GraphEditor
    node: Node


class _Origin(NamedTuple):
    weight: str
    is_flipped: bool = False


def uses_of_weights(editor: GraphEditor) -> list[Use]:
    weights = editor.checked.weight_inputs
    return list(_uses(editor, {given.name: _Origin(name) for name, given in weights.items()}))


def _uses(editor: GraphEditor, origins: dict[str, _Origin]) -> Iterator[Use]:
    for node in editor.nodes():
        if origins.keys().isdisjoint(editor.taken_by(node)):
            continue
        op = aten_name(node.target)
        if (call := None if op else subgraph_call(node)) is not None:
            for inner in dict.fromkeys(editor.subgraphs(node)):
                pairs = zip(inner.graph.inputs, call.operands, strict=True)
                names = ((value_name(own) or "", value_name(outer)) for own, outer in pairs)
                yield from _uses(inner, {own: origins[n] for own, n in names if n in origins})
        elif op in PERMUTES or _PASSES_ON.fullmatch(op):
            for name in value_names([node.inputs[0].arg]):
                if (origin := origins.get(name)) is not None:
                    is_flipped = origin.is_flipped != _swaps_last_two(op, node)
                    origins |= dict.fromkeys(names_made(node), _Origin(origin.weight, is_flipped))
        else:
            for named in node.inputs:
                if (role := _role(op, named.name)) is not None:
                    kind, is_transposed = role
                    for origin in filter(None, map(origins.get, value_names([named.arg]))):
                        yield Use(
                            origin.weight, kind, is_transposed != origin.is_flipped, editor, node
                        )


def _swaps_last_two(op: str, node: Node) -> bool:
    if op == "permute":
        dims = node.inputs[-1].arg.get("as_ints", [])
        return bool(dims) and dims[-1] not in (-1, len(dims) - 1)
    return op in PERMUTES


def _role(op: str, argument: str) -> tuple[str, bool] | None:
    if op in PRODUCTS and argument == PRODUCTS[op][1]:
        return "product", PRODUCTS[op][2]
    if argument == "weight" and _CONVOLUTIONS.fullmatch(op):
        return "convolution", False
    if argument == "weight" and "embedding" in op:
        return "lookup", False
    return ("other", False) if _LAYERS.fullmatch(op) and argument != "hx" else None
