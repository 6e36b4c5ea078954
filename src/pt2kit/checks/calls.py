"""How the program and its preserved submodules are called: tree specs and parameter names."""

from __future__ import annotations

from typing import NamedTuple

from pt2kit.checks.context import Context
from pt2kit.checks.graphs import is_literal
from pt2kit.checks.printed import check_inline_tagged, check_keys
from pt2kit.checks.signature import spec_name
from pt2kit.checks.values import check_value
from pt2kit.errors import quote
from pt2kit.schema.program import CallSignature
from pt2kit.schema.unions import arm
from pt2kit.syntax.names import is_variable
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree, is_call_tree, parse_tree, trees_in


class Call(NamedTuple):
    inputs: Tree
    outputs: Tree


def check_calls(context: Context, names: set[str]) -> list[Call | None]:
    """One for each entry of the call graph. `names` are those of the graph's nodes."""
    module = context.model.program.graph_module
    entries = module.module_call_graph
    if not entries or entries[0].fqn or entries[0].signature is None:
        context.fail("the call graph", "it does not start with the program's own signature")
    calls = [
        _check_call(context, entry.signature, entry.fqn, names) if entry.signature else None
        for entry in entries
    ]
    root, signature = calls[0], module.signature
    inputs = [arm(spec)[0] for spec in signature.input_specs]
    outputs = [arm(spec)[0] for spec in signature.output_specs]
    if root is not None:
        for tree in trees_in(root.inputs):
            if tree.leaf_count:
                check_keys(context, tree.context, "the program's inputs")
        if root.inputs.leaf_count != inputs.count("user_input") + inputs.count("constant_input"):
            context.fail("the call graph", "its inputs are not as many as the signature's")
        is_joint = "loss_output" in outputs
        if not is_joint and root.outputs.leaf_count != outputs.count("user_output"):
            context.fail("the call graph", "its outputs are not as many as the signature's")
    return calls


def _check_call(context: Context, signature: CallSignature, fqn: str, names: set[str]) -> Call:
    place = f"the signature of {quote(fqn)}" if fqn else "the program's signature"
    call = Call(
        *(_check_tree(context, text, place) for text in (signature.in_spec, signature.out_spec))
    )
    if not is_call_tree(call.inputs):
        context.fail(place, "its inputs are not (args, kwargs)")
    for group in (signature.forward_arg_names or (), call.inputs.children[1].keys or ()):
        for name in group:
            if not isinstance(name, str) or not is_variable(name):
                context.fail(place, f"{quote(name)} cannot name a parameter")
        if len(set(group)) != len(group):
            context.fail(place, "two parameters have one name")
    for arg in (*signature.inputs, *signature.outputs):
        name = spec_name(context, arg)
        if "as_value" in arg:
            check_inline_tagged(context, arg["as_value"], place)
        elif name not in names and not is_literal(arg):
            context.fail(place, f"{quote(name or arg)} is no node of the graph")
    return call


def _check_tree(context: Context, text: str, place: str) -> Tree:
    program = context.model.program
    namedtuples = program.graph_module.treespec_namedtuple_fields
    exact = program.notes.trees.get(text) if program.notes else None
    root = parse_tree(exact or text, namedtuples, context.limits, context.where(place))
    for tree in trees_in(root):
        if tree.is_ours and exact is None:
            context.usage.our_trees.add(tree.context if tree.type == NAMEDTUPLE else tree.type)
        check_value(context, tree.context, place)
    return root
