"""A model that has passed every check, with the trees that were parsed on the way."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from pt2kit.checks.allowed_values import check_tagged, check_value
from pt2kit.checks.context import Context
from pt2kit.checks.graph import check_graph
from pt2kit.checks.signature import CallTrees, check_calls, check_inputs, check_outputs, check_paths
from pt2kit.errors import quote
from pt2kit.limits import Limits, Trust, within_stack
from pt2kit.schema.arguments import variant
from pt2kit.schema.json_io import plain_json
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.program import Argument
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import parse_guard
from pt2kit.syntax.treespec import Tree, parameters_of
from pt2kit.versions.newer import blaming_newer_format


class Bounds(NamedTuple):
    size: Expr
    low: int | None
    high: int | None


class Checked(msgspec.Struct):
    """Only `check_model` makes one."""

    model: Model
    usage: Usage
    limits: Limits
    trust: Trust
    #: Every size expression of the program, by its text.
    sizes: dict[str, Expr]
    ranges: list[Bounds]
    #: For each entry of the call graph.
    calls: list[CallTrees | None]
    call: CallTrees
    parameters: list[tuple[str, Tree]]
    guards: list[Expr]

    @property
    def user_inputs(self) -> list[Argument]:
        """The graph's inputs that the caller gives, one for each leaf of the input tree."""
        module = self.model.program.graph_module
        return [
            arg
            for spec, arg in zip(module.signature.input_specs, module.graph.inputs, strict=True)
            if variant(spec)[0] in ("user_input", "constant_input")
        ]


def check_model(model: Model, limits: Limits, trust: Trust, *, is_saving: bool = False) -> Checked:
    """Raise a `Pt2Error` at the first rule that `model` breaks."""
    with within_stack(model.where), blaming_newer_format(model.program):
        return _check(Context(model, limits, trust, is_saving))


def _check(context: Context) -> Checked:
    model, program = context.model, context.model.program
    module = program.graph_module
    for _, name, value in model.entries():
        check_value(context, value, f"weight {name!r}")
    check_value(context, model.samples, "the sample inputs")
    names = check_graph(context, module.graph)
    check_inputs(context, names)
    check_outputs(context)
    check_paths(context)
    calls = check_calls(context, names)
    call, signature = calls[0], module.module_call_graph[0].signature
    assert call is not None and signature is not None  # `check_calls` refuses anything else.
    parameters = parameters_of(call.inputs, signature.forward_arg_names)
    where = context.where("guards_code")
    guards = [parse_guard(text, parameters, context.limits, where) for text in program.guards_code]
    _check_metadata(context)
    return Checked(
        model,
        context.usage,
        context.limits,
        context.trust,
        context.sizes,
        _check_ranges(context),
        calls,
        call,
        parameters,
        guards,
    )


def _check_ranges(context: Context) -> list[Bounds]:
    ranges = []
    for key, bounds in context.model.program.range_constraints.items():
        place, low, high = f"the range of {quote(key)}", bounds.min_val, bounds.max_val
        if low is not None and high is not None and low > high:
            context.fail(place, f"it is empty ({low} to {high})")
        ranges.append(Bounds(context.size(key, place), low, high))
    return ranges


def _check_metadata(context: Context) -> None:
    program, place = context.model.program, "the program's metadata"
    if custom := program.graph_module.metadata.get("custom"):
        plain_json(custom, context.where(place))
    if program.notes is not None:
        for key in program.notes.dim_names:
            context.size(key, place)
        for tagged in program.notes.values.values():
            check_tagged(context, tagged, place)
