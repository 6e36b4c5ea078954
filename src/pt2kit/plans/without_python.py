"""A program as libtorch alone can run it: on plain tensors, and with the operators' ATen forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import Final

import msgspec
from msgspec.structs import replace

from pt2kit.checks import Checked, check_model
from pt2kit.checks.allowed_operators import in_libtorch, split_operator, trust_name
from pt2kit.errors import UnsupportedError, quote
from pt2kit.limits import Trust
from pt2kit.plans.inner_tensors import on_inner_tensors
from pt2kit.schema.arguments import (
    HIGHER_ORDER,
    Names,
    arguments_of,
    description_of,
    leaves_in,
    names_in,
    parts_of,
    value_name,
    with_leaves,
)
from pt2kit.schema.origins import IN_TORCHS_PYTHON, origins_of
from pt2kit.schema.program import (
    FORM_OF,
    POSITIONAL,
    Argument,
    Graph,
    NamedArgument,
    Node,
    Subgraph,
)

#: Namespaces that are known to exist only in Python.
_IN_PYTHON: Final = (*IN_TORCHS_PYTHON, "torchao")


def without_python(
    checked: Checked, trust: Trust, keeps: Callable[[str], bool] = lambda target: False
) -> Checked:
    """Rewrite what can be. A target that `keeps` accepts stays, though it has a form."""
    model = on_inner_tensors(checked)
    notes = model.program.notes
    calls = [(node, form) for form in (notes.forms if notes else ()) for node in form.call.nodes]
    if targets := {node.target for node, _ in calls if not keeps(node.target)}:
        bodies = {call_key(node, form.call): form.body for node, form in calls}
        module = model.program.graph_module
        module = replace(module, graph=_with_forms(module.graph, targets, bodies))
        model = replace(model, program=replace(model.program, graph_module=module))
    return checked if model is checked.model else check_model(model, checked.limits, trust)


def values_among(args: list[Argument]) -> list[Argument]:
    """List each value that `args` name once, in order."""
    named = {value_name(leaf): leaf for leaf in leaves_in(args)}
    return [leaf for name, leaf in named.items() if name is not None]


def call_key(node: Node, graph: Graph) -> bytes:
    """Return what is equal for the calls that one form serves."""
    places = {value_name(arg): at for at, arg in enumerate(values_among(arguments_of(node)))}

    def described(arg: Argument) -> object:
        if (name := value_name(arg)) is not None:
            return {"place": places.get(name), "description": description_of(arg, graph)}
        return list(map(described, parts_of(arg))) or arg

    inputs = [(named.name, described(named.arg)) for named in node.inputs]
    return msgspec.json.encode([node.target, inputs, list(map(described, node.outputs))])


def _with_forms(graph: Graph, targets: Set[str], bodies: Mapping[bytes, Graph]) -> Graph:
    names = Names(names_in(graph))

    def inside(leaf: Argument) -> Argument:
        if (subgraph := leaf.get("as_graph")) is None:
            return leaf
        return {"as_graph": Subgraph(subgraph.name, _with_forms(subgraph.graph, targets, bodies))}

    nodes = []
    for node in graph.nodes:
        if node.target.startswith(HIGHER_ORDER):
            inputs = [replace(one, arg=with_leaves(one.arg, inside)) for one in node.inputs]
            node = replace(node, inputs=inputs)
        elif node.target in targets and (body := bodies.get(call_key(node, graph))):
            node = _region(node, names.fresh(f"{node.name or 'call'}_form"), body)
        nodes.append(node)
    notes = graph.notes and replace(graph.notes, picks={}, order=None, attribute_names=[])
    return replace(graph, nodes=nodes, notes=notes)


def _region(node: Node, name: str, body: Graph) -> Node:
    """Make a node that gives the results of `node` by running `body` on its operands."""
    subgraph: Argument = {"as_graph": Subgraph(f"{name}_body", body)}
    args = [subgraph, *values_among(arguments_of(node))]
    return Node(
        target=f"{HIGHER_ORDER}wrap",
        inputs=[NamedArgument("", arg, POSITIONAL) for arg in args],
        outputs=values_among(node.outputs),
        metadata={**node.metadata, FORM_OF: node.target},
        is_hop_single_tensor_return=False,
        name=name,
    )


def foreign_operators(checked: Checked) -> dict[str, str]:
    """Find the operators that libtorch lacks, each with its first place."""
    targets = checked.usage.targets.items()
    return {target: place for target, place in targets if not in_libtorch(target)}


def operators_to_link(checked: Checked) -> dict[str, str]:
    """Return the known origins of what a rewritten program links, or raise if it needs Python."""
    origins = origins_of(checked.model)
    linked = {}
    for target, place in foreign_operators(checked).items():
        namespace, _, overload = split_operator(target) or ("", "", None)
        origin = origins.get(target)
        # torch's saves record no origins, and their users link what they know to be in C++.
        if not origin.is_native if origin else namespace in _IN_PYTHON:
            raise UnsupportedError(
                f"{checked.model.where}: {place}: the C++ runtime would lack the operator "
                f"{quote(trust_name(target))}. It is defined in Python, and the archive does not "
                "have its ATen form.",
                "Import its package, load the program, and save it with cpp=True. If it has "
                "been decomposed, save the program from before that.",
            )
        if origin:
            linked[f"{trust_name(target)}.{overload}".removesuffix(".default")] = str(origin)
    return linked
