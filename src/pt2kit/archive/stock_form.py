"""From our exact program to the one that stock torch reads, and back.

Lowering replaces each of our variants by an equivalent of torch's where there is one, and records
the exact form as a refinement. Where there is none, the program has a critical feature.
"""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from pt2kit.checks.program import Checked
from pt2kit.schema.arguments import (
    HIGHER_ORDER,
    NONE,
    OUR_VARIANTS,
    SYMBOLIC_VARIANTS,
    argument,
    as_names,
    graphs_in,
    items_of,
    label_of_node,
    pack_list,
    result_of,
    value_name,
    variant,
)
from pt2kit.schema.manifest import Feature, GraphEntry, Refinement
from pt2kit.schema.program import (
    Argument,
    Graph,
    Node,
    Notes,
    OutputSpec,
    Program,
    Signature,
    Subgraph,
    UserValue,
)
from pt2kit.schema.tagged import to_tagged
from pt2kit.syntax.module_stack import awkward_paths, is_read_by_stock, read_stack, write_stack
from pt2kit.versions.features import NEVER, Gap
from pt2kit.versions.releases import SINCE, Release

_STOCK_RESULTS = ("as_tensor", "as_none", "as_tensors", "as_sym_ints", *SYMBOLIC_VARIANTS)
_STOCK_OUTPUTS = ("as_tensor", "as_int", "as_float", "as_bool", "as_none", *SYMBOLIC_VARIANTS)


class Lowered(msgspec.Struct):
    program: Program
    graphs: dict[int, GraphEntry]
    #: Those of torch's, with those that lowering brought in, each to its first place.
    variants: dict[str, str]
    #: What has no equivalent in torch's schema.
    gaps: dict[Feature, Gap]


def lower(checked: Checked, program: Program, release: Release) -> Lowered:
    """`program` is the checked one, with any nodes that stand for its guards."""
    module = program.graph_module
    lowering = _Lowering(checked, module.graph, release)
    inputs = list(module.signature.input_specs)
    for given in checked.user_inputs:
        inputs[given.position] = given.user_spec
    signature = Signature(inputs, list(map(_lower_output_spec, module.signature.output_specs)))
    module = replace(module, graph=lowering.graph(module.graph), signature=signature)
    variants = {key: at for key, at in lowering.variants.items() if key not in OUR_VARIANTS}
    lowered = replace(program, graph_module=module, notes=None)
    return Lowered(lowered, lowering.entries, variants, lowering.gaps)


def _lower_output_spec(spec: OutputSpec) -> OutputSpec:
    """Up to 2.13 a signature cannot name a symbolic boolean. Only its name is ever used."""
    match spec:
        case {"user_output": UserValue({"as_sym_bool": {"as_name": str(name)}})}:
            return {"user_output": UserValue({"as_sym_int": {"as_name": name}})}
    return spec


def lower_argument(arg: Argument) -> Argument | None:
    """An equivalent in torch's variants, or None."""
    key, value = variant(arg)
    if key == "as_node":
        return lower_argument(value.value)
    if key == "as_string_to_argument":
        parts = {name: lower_argument(part) for name, part in value.items()}
        return None if None in parts.values() else argument(key, parts)
    if key not in ("as_list", "as_tuple"):
        return None if key in OUR_VARIANTS else arg
    if not value:
        return {"as_tensors": []}
    items = [lowered for item in value if (lowered := lower_argument(item)) is not None]
    if len(items) != len(value):
        return None
    if all("as_ints" in item or items_of(item) == [] for item in items):
        return {"as_int_lists": [item.get("as_ints", []) for item in items]}
    packed = pack_list(items)
    return as_names(items) if "as_list" in packed else packed


def lower_result(node: Node) -> list[Argument] | None:
    """The node's outputs in a form that stock torch reads, or None."""
    result = result_of(node)
    key, value = variant(result)
    # The native runtime takes a delegate's results as one list.
    is_higher_order = node.target.startswith(HIGHER_ORDER) and "delegate" not in node.target
    is_list = key == "as_tensors" and value and not is_higher_order
    if is_list or key in ("as_tensor", "as_none", *SYMBOLIC_VARIANTS):
        return node.outputs
    items = items_of(result)
    if items is None:
        return None
    outputs = [_lower_result_item(item) for item in items]
    if not all(variant(output)[0] in _STOCK_RESULTS for output in outputs):
        return None
    if len(outputs) > 1:
        return outputs
    if outputs in ([], [NONE]):
        return [NONE]
    if is_higher_order:
        return outputs if value_name(outputs[0]) else None
    return [pack_list(outputs)] if "as_tensor" in outputs[0] else None


def _lower_result_item(item: Argument) -> Argument:
    parts = item.get("as_tuple", item.get("as_list"))
    if parts is None:
        return item
    return pack_list(parts) if parts else {"as_tensors": []}


def refine(program: Program, entries: dict[int, GraphEntry]) -> None:
    """Put the exact forms back. One that is no equivalent of what stock reads is left out."""
    root, specs = program.graph_module.graph, program.graph_module.signature.output_specs
    for position, (spec, arg) in enumerate(zip(specs, root.outputs, strict=False)):
        if "as_sym_bool" in arg and spec == _lower_output_spec({"user_output": UserValue(arg)}):
            specs[position] = {"user_output": UserValue(arg)}
    graphs = [root] if entries.keys() <= {0} else list(graphs_in(root))
    for position, graph in enumerate(graphs):
        entry = entries.get(position, GraphEntry())
        graph.notes = entry.notes
        for refinement in entry.refinements:
            node = graph.nodes[refinement.node]
            if refinement.input is None:
                if lower_result(replace(node, outputs=[refinement.exact])) == node.outputs:
                    node.outputs = [refinement.exact]
            else:
                named = node.inputs[refinement.input]
                if lower_argument(refinement.exact) == named.arg:
                    named.arg = refinement.exact


class _Lowering:
    def __init__(self, checked: Checked, root: Graph, release: Release) -> None:
        self.model, self.release, self.variants = (
            checked.model,
            release,
            dict(checked.usage.variants),
        )
        self.changes_arguments = not self.variants.keys().isdisjoint({*OUR_VARIANTS, "as_graph"})
        graphs = graphs_in(root) if "as_graph" in self.variants else [root]
        self.positions = {id(graph): position for position, graph in enumerate(graphs)}
        self.entries: dict[int, GraphEntry] = {}
        self.gaps: dict[Feature, Gap] = {}

    def graph(self, graph: Graph) -> Graph:
        entry = GraphEntry(graph.notes)
        nodes = self.with_readable_stacks(graph.nodes, entry)
        for index, node in enumerate(nodes):
            if self.changes_arguments:
                node = nodes[index] = self.with_stock_inputs(node, index, entry)
            if len(node.outputs) != 1 or "as_tensor" not in node.outputs[0]:
                nodes[index] = self.with_stock_outputs(node, index, entry)
        for key, _ in map(variant, graph.inputs):
            if key in (*OUR_VARIANTS, "as_sym_float", "as_sym_bool"):
                self.gaps.setdefault(Feature("input_form", key[3:]), Gap("the graph's inputs"))
        for key, _ in map(variant, graph.outputs):
            if key not in _STOCK_OUTPUTS:
                self.gaps.setdefault(Feature("output_form", key[3:]), Gap("the graph's outputs"))
        if entry != GraphEntry():
            self.entries[self.positions[id(graph)]] = entry
        return replace(graph, nodes=nodes, notes=None)

    def with_stock_inputs(self, node: Node, index: int, entry: GraphEntry) -> Node:
        inputs = list(node.inputs)
        for position, named in enumerate(inputs):
            key, value = variant(named.arg)
            if key == "as_graph":
                subgraph = Subgraph(value.name, self.graph(value.graph))
                inputs[position] = replace(named, arg={"as_graph": subgraph})
            elif key in OUR_VARIANTS or key == "as_string_to_argument":
                lowered, place = lower_argument(named.arg), label_of_node(node)
                if lowered is None or any("as_graph" in part for part in _dict_values(lowered)):
                    self.gaps.setdefault(Feature("argument_form", key[3:]), Gap(place))
                elif lowered != named.arg:
                    for part in (lowered, *_dict_values(lowered)):
                        self.variants.setdefault(variant(part)[0], place)
                    entry.refinements.append(Refinement(index, position, named.arg))
                    inputs[position] = replace(named, arg=lowered)
        return replace(node, inputs=inputs)

    def with_stock_outputs(self, node: Node, index: int, entry: GraphEntry) -> Node:
        outputs = lower_result(node)
        has_boolean = outputs and len(outputs) > 1 and any("as_sym_bool" in o for o in outputs)
        if outputs is None or (has_boolean and not self.release.has("booleans among results")):
            since = NEVER if outputs is None else SINCE["booleans among results"]
            self.gaps.setdefault(Feature("result_form"), Gap(label_of_node(node), since))
        elif outputs != node.outputs:
            entry.refinements.append(Refinement(index, None, result_of(node)))
            return replace(node, outputs=outputs)
        return node

    def with_readable_stacks(self, nodes: list[Node], entry: GraphEntry) -> list[Node]:
        """A copy of `nodes`. Stock torch writes module stacks that it cannot read; fix those."""
        texts = {node.metadata.get("nn_module_stack", "") for node in nodes}
        broken = {text for text in texts if not is_read_by_stock(text)}
        nodes = list(nodes)
        if not broken:
            return nodes
        awkward = awkward_paths(self.model.module_paths())
        notes = entry.notes = replace(entry.notes or Notes())
        notes.values = dict(notes.values)
        for index, node in enumerate(nodes):
            if (text := node.metadata.get("nn_module_stack", "")) in broken:
                stack = read_stack(text, awkward)
                metadata = {**node.metadata, "nn_module_stack": write_stack(stack)[0]}
                nodes[index] = replace(node, metadata=metadata)
                if name := node.name or (node.outputs and value_name(node.outputs[0])):
                    exact = to_tagged({key: (path, cls) for key, path, cls in stack})
                    notes.values[name] = {**notes.values.get(name, {}), "nn_module_stack": exact}
        return nodes


def _dict_values(arg: Argument) -> list[Argument]:
    parts = list(arg.get("as_string_to_argument", {}).values())
    return parts + [inner for part in parts for inner in _dict_values(part)]
