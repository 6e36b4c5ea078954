"""Resolving the signature, which must agree with the graph, the weights and the tree specs."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from pt2kit.checks.allowed_values import check_inline_tagged, check_keys, check_value
from pt2kit.checks.context import Context
from pt2kit.checks.graph import is_literal
from pt2kit.errors import quote
from pt2kit.schema.arguments import Names, description_of, value_name, variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.model import Model
from pt2kit.schema.program import (
    Argument,
    CallSignature,
    ConstantInput,
    Description,
    InputSpec,
    TensorMeta,
    UserValue,
)
from pt2kit.schema.values import Fake, Object, Tensor, Wrapper, type_of
from pt2kit.syntax.escaping import is_variable, safe_path
from pt2kit.syntax.treespec import NAMEDTUPLE, Tree, is_call_tree, leaf_labels, parse_tree, trees_in

_PLACE = "the signature"


class Input(msgspec.Struct, gc=False):
    """An input of the graph, with what the signature says of it."""

    #: ``user_input``, ``constant_input``, ``parameter``, ``buffer``, ``tensor_constant``,
    #: ``custom_obj`` or ``token``.
    kind: str
    position: int
    arg: Argument
    name: str  #: In the graph. A constant that has no usable name is given one.
    description: Description | None = None
    target: str | None = None  #: The name of the weight, if it is one.
    persistent: bool | None = None  #: Of a buffer.
    #: Of an input that the caller gives: the parameter of ``forward``, and the way into it.
    parameter: str = ""
    path: str = ""

    @property
    def label(self) -> str:
        """As a person writes it: ``batch['mask']``, or the name of a weight."""
        return self.target or self.parameter + self.path

    @property
    def is_from_caller(self) -> bool:
        return self.kind in ("user_input", "constant_input")

    @property
    def user_spec(self) -> InputSpec:
        """The stored form of an input that the caller gives."""
        if self.kind == "constant_input":
            return {"constant_input": ConstantInput(self.name, self.arg)}
        return {"user_input": UserValue(self.arg)}


class Output(msgspec.Struct, gc=False):
    """An output of the graph, with what the signature says of it."""

    kind: str  #: A variant of `OutputSpec`.
    position: int
    arg: Argument
    label: str  #: As a person writes it: ``output.logits``, ``buffer mutation cache``.
    target: str | None = None  #: The weight or input that it updates, or is the gradient of.
    updates: Input | None = None  #: The input that it is copied into.

    @property
    def is_for_caller(self) -> bool:
        return self.kind in ("user_output", "loss_output")


class CallTrees(NamedTuple):
    inputs: Tree
    outputs: Tree


def resolve_inputs(context: Context, names: set[str]) -> list[Input]:
    """`names` are those of the graph's values and nodes. `label_inputs` completes the result."""
    module = context.model.program.graph_module
    specs, graph, inputs = module.signature.input_specs, module.graph, []
    if len(specs) != len(graph.inputs):
        problem = f"it lists {len(specs)} inputs, but the graph has {len(graph.inputs)}"
        context.fail(_PLACE, problem)
    free = Names(names)
    for position, (spec, arg) in enumerate(zip(specs, graph.inputs, strict=True)):
        (kind, body), name = _only_variant(context, spec), value_name(arg) or ""
        if kind in ("constant_input", "user_input") and is_literal(arg):
            if not _same_literal(body.value if kind == "constant_input" else body.arg, arg):
                context.fail(_PLACE, f"input {position} has another value in the graph")
            is_usable = kind == "constant_input" and is_variable(body.name)
            name = free.fresh(body.name if is_usable else f"arg{position}")
            inputs.append(Input("constant_input", position, arg, name))
            continue
        if kind == "constant_input" or _spec_name(context, body.arg) != name:
            context.fail(_PLACE, f"input {position} is {quote(name)} in the graph")
        found = graph.tensor_values[name] if "as_tensor" in arg else description_of(arg, graph)
        arg = {"as_custom_obj": body.arg} if kind == "custom_obj" else arg
        target: str | None = getattr(body, f"{kind}_name", None)
        persistent = getattr(body, "persistent", None)
        inputs.append(Input(kind, position, arg, name, found, target, persistent))
        if target is not None and (misfit := _weight_problem(context.model, inputs[-1])):
            context.fail(f"{kind.replace('_', ' ')} {quote(target)}", misfit)
    return inputs


def label_inputs(
    context: Context, inputs: list[Input], parameters: list[tuple[str, Tree]], are_named: bool
) -> list[str]:
    """Label the caller's `inputs`, and return the names of the parameters of ``forward``.

    Before torch 2.6 the signature has no names, and the graph's inputs bear the positional ones.
    """
    if sum(tree.leaf_count for _, tree in parameters) != len(inputs):
        context.fail("the call graph", "its inputs are not as many as the signature's")
    names, leaves, taken = [], iter(inputs), dict(parameters)
    for position, (name, tree) in enumerate(parameters):
        is_unnamed = not are_named and name == f"arg_{position}" and tree.kind == "leaf"
        for path, given in zip(leaf_labels(tree, ""), leaves, strict=False):
            if is_unnamed and given.kind == "user_input" and given.name not in taken:
                name = given.name
            given.parameter, given.path = name, path
        names.append(name)
    return names


def resolve_outputs(context: Context, inputs: list[Input], tree: Tree) -> list[Output]:
    module = context.model.program.graph_module
    specs, args, outputs = module.signature.output_specs, module.graph.outputs, []
    if len(specs) != len(args) or module.graph.is_single_tensor_return:
        context.fail(_PLACE, f"it lists {len(specs)} outputs, but the graph has {len(args)}")
    has_updates = any("user_output" not in spec for spec in specs)
    by_name = {(i.kind, i.target or i.name): i for i in inputs} if has_updates else {}
    for position, (spec, arg) in enumerate(zip(specs, args, strict=True)):
        kind, body = _only_variant(context, spec)
        name = _spec_name(context, body.arg)
        if name != value_name(arg) or (name is None and not _same_literal(body.arg, arg)):
            context.fail(_PLACE, f"output {position} is {quote(arg)} in the graph")
        subject = kind.removesuffix("_mutation").removeprefix("gradient_to_")
        target = getattr(body, f"{subject}_name", None)
        label = f"{kind.replace('_', ' ')} {target or ''}".rstrip()
        outputs.append(output := Output(kind, position, arg, label, target))
        if kind.endswith("_mutation"):
            context.usage.variants.setdefault(kind, f"output {position}")
            if (subject, target) not in by_name:
                context.fail(_PLACE, f"it updates {quote(target)}, which is no {subject}")
            output.updates = by_name[subject, target or ""]
    returned, labels = [o for o in outputs if o.is_for_caller], leaf_labels(tree, "output")
    if len(labels) != len(returned):
        if all(output.kind != "loss_output" for output in returned):
            context.fail("the call graph", "its outputs are not as many as the signature's")
        labels = [f"output[{position}]" for position in range(len(returned))]
    for output, label in zip(returned, labels, strict=True):
        output.label = label
    return outputs


def _weight_problem(model: Model, weight: Input) -> str | None:
    in_state, meta = weight.kind == "parameter" or weight.persistent, weight.description
    table = model.state if in_state else model.constants
    if weight.target not in table:
        return f"is missing from the {'state dict' if in_state else 'constants'}"
    value = table[weight.target]
    if weight.kind == "custom_obj":
        return None
    if not isinstance(meta, TensorMeta) or not isinstance(value, (Tensor, Fake, Wrapper, Object)):
        return "is not a tensor"
    if weight.kind == "parameter" and not (
        getattr(value, "is_parameter", True) or getattr(value, "cls", None)
    ):
        return "is not a torch.nn.Parameter"
    wanted = DTYPE_BY_CODE[meta.dtype].name, tuple([size.as_int for size in meta.sizes])
    if (found := type_of(value)) is None or found == wanted:
        return None
    fits = len(wanted[1]) == len(found[1]) and all(
        None in pair or pair[0] == pair[1] for pair in zip(wanted[1], found[1], strict=True)
    )
    if fits and wanted[0] == found[0]:
        return None
    return f"is {found[0]}{list(found[1])}, but the graph takes {wanted[0]}{list(wanted[1])}"


def check_paths(context: Context) -> None:
    """Weights keep apart, also once their names are made safe for generated code."""
    model = context.model
    seen: dict[str, str] = {}
    for name in (*model.state, *model.constants):
        if not name or seen.setdefault(safe_path(name), name) != name:
            context.fail(f"weight {quote(name)}", "its name is empty or too like another's")
    entries = model.program.graph_module.module_call_graph
    deepest = max([*seen, *(entry.fqn for entry in entries)], key=_depth, default="")
    # torch walks a module's children by recursion, as in ``state_dict``.
    context.limits.enforce("nesting", _depth(deepest), context.where(quote(deepest)))
    if clash := model.module_paths().intersection(seen.values()):
        context.fail(f"weight {quote(min(clash))}", "a module has the same name")


def _depth(path: str) -> int:
    return path.count(".")


def _only_variant(context: Context, union: Any) -> tuple[str, Any]:
    if len(union) != 1:
        context.fail(_PLACE, "an entry is not of exactly one known kind")
    return variant(union)


def _spec_name(context: Context, arg: Any) -> str | None:
    """The value that an entry of a signature names. None for a literal."""
    if not isinstance(arg, dict):
        return arg.name
    key, value = _only_variant(context, arg)
    if key == "as_optional_tensor":
        _only_variant(context, value)
    return value_name(arg)  # type: ignore[arg-type]


def _same_literal(first: Argument, second: Argument) -> bool:
    return first == second or first.keys() == second.keys() == {"as_none"}


def check_calls(context: Context, names: set[str]) -> list[CallTrees | None]:
    """One for each entry of the call graph. `names` are those of the graph's nodes."""
    entries = context.model.program.graph_module.module_call_graph
    if not entries or entries[0].fqn or entries[0].signature is None:
        context.fail("the call graph", "it does not start with the program's own signature")
    calls = [
        _check_call(context, entry.signature, entry.fqn, names) if entry.signature else None
        for entry in entries
    ]
    for tree in trees_in(calls[0].inputs) if calls[0] else ():
        if tree.leaf_count:
            check_keys(context, tree.context, "the program's inputs")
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
        name = _spec_name(context, arg)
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
