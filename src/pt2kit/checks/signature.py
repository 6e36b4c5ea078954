"""The signature agrees with the graph, and the weights agree with both."""

from __future__ import annotations

from typing import Any, NamedTuple

from pt2kit.checks.allowed_values import check_inline_tagged, check_keys, check_value
from pt2kit.checks.context import Context
from pt2kit.checks.graph import is_literal
from pt2kit.errors import quote
from pt2kit.schema.arguments import value_name, variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.model import Model, lifted_target
from pt2kit.schema.program import Argument, CallSignature, ConstantInput, TensorMeta
from pt2kit.schema.values import Fake, Object, Tensor, Value, Wrapper
from pt2kit.syntax.escaping import is_variable, safe_path
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree, is_call_tree, parse_tree, trees_in

_PLACE = "the signature"


def check_inputs(context: Context, names: set[str]) -> None:
    """Also names each constant input that has no usable name, and adds it to `names`."""
    module = context.model.program.graph_module
    specs, inputs = module.signature.input_specs, module.graph.inputs
    if len(specs) != len(inputs):
        context.fail(_PLACE, f"it lists {len(specs)} inputs, but the graph has {len(inputs)}")
    for position, (spec, arg) in enumerate(zip(specs, inputs, strict=True)):
        kind, body = _only_variant(context, spec)
        if kind in ("constant_input", "user_input") and is_literal(arg):
            if not _same_literal(body.value if kind == "constant_input" else body.arg, arg):
                context.fail(_PLACE, f"input {position} has another value in the graph")
            name = body.name if kind == "constant_input" else ""
            if not is_variable(name) or name in names:
                name = f"arg{position}"
                while name in names:
                    name += "_"
            names.add(name)
            specs[position] = {"constant_input": ConstantInput(name, arg)}
        elif kind == "constant_input" or spec_name(context, body.arg) != value_name(arg):
            context.fail(_PLACE, f"input {position} is {quote(value_name(arg))} in the graph")
        elif (target := lifted_target(kind, body)) is not None:
            meta = module.graph.tensor_values.get(body.arg.name)
            persistent = getattr(body, "persistent", None)
            if problem := _lifted_problem(context.model, kind, target, persistent, meta):
                context.fail(f"{kind.replace('_', ' ')} {quote(target)}", problem)


def check_outputs(context: Context) -> None:
    module = context.model.program.graph_module
    specs, outputs = module.signature.output_specs, module.graph.outputs
    if len(specs) != len(outputs) or module.graph.is_single_tensor_return:
        context.fail(_PLACE, f"it lists {len(specs)} outputs, but the graph has {len(outputs)}")
    has_updates = any("user_output" not in spec for spec in specs)
    inputs = {
        (kind, lifted_target(kind, body) or spec_name(context, body.arg))
        for kind, body in map(variant, module.signature.input_specs if has_updates else ())
        if kind != "constant_input"
    }
    for position, (spec, arg) in enumerate(zip(specs, outputs, strict=True)):
        kind, body = _only_variant(context, spec)
        name = spec_name(context, body.arg)
        if name != value_name(arg) or (name is None and not _same_literal(body.arg, arg)):
            context.fail(_PLACE, f"output {position} is {quote(arg)} in the graph")
        if kind.endswith("_mutation"):
            context.usage.variants.setdefault(kind, f"output {position}")
            subject = kind.removesuffix("_mutation")
            target = getattr(body, f"{subject}_name")
            if (subject, target) not in inputs:
                context.fail(_PLACE, f"it updates {quote(target)}, which is no {subject}")


def check_paths(context: Context) -> None:
    """Weights keep apart, also once their names are made safe for generated code."""
    model = context.model
    seen: dict[str, str] = {}
    for name in (*model.state, *model.constants):
        if not name or seen.setdefault(safe_path(name), name) != name:
            context.fail(f"weight {quote(name)}", "its name is empty or too like another's")
    if clash := model.module_paths().intersection(seen.values()):
        context.fail(f"weight {quote(min(clash))}", "a module has the same name")


def _only_variant(context: Context, union: Any) -> tuple[str, Any]:
    if len(union) != 1:
        context.fail(_PLACE, "an entry is not of exactly one known kind")
    return variant(union)


def spec_name(context: Context, arg: Any) -> str | None:
    """The value that an entry of a signature names. None for a literal."""
    if not isinstance(arg, dict):
        return arg.name
    key, value = _only_variant(context, arg)
    if key == "as_optional_tensor":
        _only_variant(context, value)
    return value_name(arg)  # type: ignore[arg-type]


def _same_literal(first: Argument, second: Argument) -> bool:
    return first == second or first.keys() == second.keys() == {"as_none"}


def _lifted_problem(
    model: Model, kind: str, target: str, persistent: bool | None, meta: TensorMeta | None
) -> str | None:
    in_state = kind == "parameter" or persistent
    table = model.state if in_state else model.constants
    if target not in table:
        return f"is missing from the {'state dict' if in_state else 'constants'}"
    value = table[target]
    if kind == "custom_obj":
        return None
    if meta is None or not isinstance(value, (Tensor, Fake, Wrapper, Object)):
        return "is not a tensor"
    if kind == "parameter" and not (
        getattr(value, "is_parameter", True) or getattr(value, "cls", None)
    ):
        return "is not a torch.nn.Parameter"
    wanted = DTYPE_BY_CODE[meta.dtype].name, tuple([size.as_int for size in meta.sizes])
    if (found := _dtype_and_sizes(value)) is None or found == wanted:
        return None
    fits = len(wanted[1]) == len(found[1]) and all(
        None in pair or pair[0] == pair[1] for pair in zip(wanted[1], found[1], strict=True)
    )
    if fits and wanted[0] == found[0]:
        return None
    return f"is {found[0]}{list(found[1])}, but the graph takes {wanted[0]}{list(wanted[1])}"


def _dtype_and_sizes(value: Value) -> tuple[str, tuple[int | None, ...]] | None:
    if isinstance(value, Tensor):
        return value.dtype.name, value.sizes
    if isinstance(value, (Fake, Wrapper)):
        return DTYPE_BY_CODE[value.meta.dtype].name, tuple(n.as_int for n in value.meta.sizes)
    return None


class CallTrees(NamedTuple):
    inputs: Tree
    outputs: Tree


def check_calls(context: Context, names: set[str]) -> list[CallTrees | None]:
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
    inputs = [variant(spec)[0] for spec in signature.input_specs]
    outputs = [variant(spec)[0] for spec in signature.output_specs]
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


def _check_call(context: Context, signature: CallSignature, fqn: str, names: set[str]) -> CallTrees:
    place = f"the signature of {quote(fqn)}" if fqn else "the program's signature"
    call = CallTrees(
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
