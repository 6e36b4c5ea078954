"""Moves what depends only on the inputs' sizes and on small weights into a step that keeps it.

That folds constants, such as the scales of batch norms, and keeps masks and rotary tables by size.
The step compares those weights with copies on each call, so any change to one takes effect. A kept
tensor is never random, written to or returned, and is not made from state.
"""

from __future__ import annotations

import math
from typing import Final

from msgspec.structs import replace

from pt2kit.passes.rewriter import FUSED, Call, Rewriter, Value
from pt2kit.schema.arguments import argument, value_name
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import POSITIONAL, NamedArgument, Node, Subgraph, SymInt, TensorMeta

KEPT: Final = f"{FUSED}kept"
#: Comparing a larger weight would take longer than a few nodes do.
_MOST_WEIGHT_BYTES: Final = 32 << 10


def keep_tables(graph: Rewriter) -> None:
    weights = _small_weights(graph)
    keys: dict[str, Call] = {}
    known: dict[str, Call] = {}
    for call in graph.all_calls():
        if _measures_input(graph, call):
            keys[call.result] = call
        elif _can_be_kept(graph, call):
            # What has run before the first write cannot have seen a weight change.
            usable = weights if call.segment == 0 or not graph.is_written("") else ()
            if all(
                name in keys or name in known or name in usable
                for name in graph.editor.taken_by(call.node)
            ):
                known |= dict.fromkeys(call.results, call)
    tables = [name for name, call in known.items() if _is_table(graph, Value(name), known)]
    if tables:
        _keep(graph, tables, known, keys)


def _small_weights(graph: Rewriter) -> set[str]:
    checked = graph.editor.checked
    found = set()
    for name, given in checked.weight_inputs.items():
        meta = given.description
        if not isinstance(meta, TensorMeta) or not graph.has_kernels(meta.device):
            continue
        count = math.prod(math.inf if size.as_int is None else size.as_int for size in meta.sizes)
        is_small = count * DTYPE_BY_CODE[meta.dtype].itemsize <= _MOST_WEIGHT_BYTES
        if is_small and name not in checked.written:
            found.add(given.name)
    return found


def _measures_input(graph: Rewriter, call: Call) -> bool:
    if call.op != "sym_size" or not isinstance(call.args.get("dim"), int):
        return False
    return graph.producer(call.args["self"]) is None


def _can_be_kept(graph: Rewriter, call: Call) -> bool:
    effects = call.effects
    if not call.results or effects.writes or effects.is_random or call.op.startswith(FUSED):
        return False
    if not call.node.target.startswith("torch.ops."):
        return True  # Arithmetic on sizes.
    if effects.is_opaque or not call.op:
        return False
    # The work of another device would have to be ordered between the streams of later calls.
    devices = [meta.device for meta in map(graph.meta, call.results) if meta is not None]
    is_free = not any(graph.is_exposed(name) or name in graph.pinned for name in call.results)
    return is_free and all(map(graph.has_kernels, devices))


def _is_table(graph: Rewriter, value: Value, known: dict[str, Call]) -> bool:
    """Tell whether it is a tensor that the rest needs, and more than a view of a weight."""
    if graph.meta(value) is None or graph.group(value) == "":
        return False
    users = (graph.call_of(node) for node in graph.editor.users(value))
    return any(not user.results or known.get(user.result) is not user for user in users)


def _keep(
    graph: Rewriter, tables: list[str], known: dict[str, Call], keys: dict[str, Call]
) -> None:
    needed = set(tables)
    calls = []
    for call in reversed(dict.fromkeys(known.values())):
        if not needed.isdisjoint(call.results):
            needed.update(graph.editor.taken_by(call.node))
            calls.append(call)
    calls.reverse()
    first = next(call for call in calls if graph.meta(call.result) is not None)
    taken = sorted(map(Value, needed - known.keys()))
    editor = graph.editor
    body = replace(
        editor.graph,
        inputs=[graph.argument(name) for name in taken],
        outputs=[graph.argument(Value(name)) for name in tables],
        nodes=[replace(call.node) for call in calls],
        tensor_values={
            name: meta for name in (*taken, *known) if (meta := graph.meta(Value(name)))
        },
        sym_int_values=dict(editor.graph.sym_int_values),
        is_single_tensor_return=False,
        notes=None,
    )
    operands = [argument("as_graph", Subgraph(KEPT, body))]
    for name in taken:
        size = editor.description(name)
        if isinstance(size, SymInt):  # It may be measured only later.
            name = graph.emit(first, "sym_size.int", size, **keys[name].args)
        operands.append(graph.argument(name))
    results = [editor.new_value(str(name), graph.tensor(name)) for name in tables]
    outputs = [argument("as_tensors", [result["as_tensor"] for result in results])]
    node = Node(
        KEPT, [NamedArgument("", arg, POSITIONAL) for arg in operands], outputs, {}, name="kept"
    )
    graph.insert(node, first, sources=[])
    for table, result in zip(tables, results, strict=True):
        graph.replace(Value(table), Value(value_name(result)))
    for call in reversed(calls):  # The step refuses whatever these would.
        if graph.has(call) and not any(map(editor.is_used, call.results)):
            graph.remove(call)
