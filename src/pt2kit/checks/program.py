"""A model that has passed every check, with its signature resolved and its text parsed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple

import msgspec

from pt2kit.checks.allowed_values import check_tagged, check_value
from pt2kit.checks.collectives import check_ranks
from pt2kit.checks.context import Context
from pt2kit.checks.graph import check_graph
from pt2kit.checks.signature import (
    CallTrees,
    Input,
    Output,
    check_calls,
    check_paths,
    label_inputs,
    resolve_inputs,
    resolve_outputs,
)
from pt2kit.errors import quote
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import Limits, Trust, within_stack
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.json_io import plain_json
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.origins import origins_of
from pt2kit.schema.program import SAME_INPUTS, Graph, Ranks, SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import parse_guards
from pt2kit.syntax.sizes import integer
from pt2kit.syntax.treespec import Tree, parameters_of
from pt2kit.versions.newer import blaming_newer_format

SAMPLES: Final = "the sample inputs"


class Bounds(NamedTuple):
    size: Expr
    low: int | None
    high: int | None


class Checked(msgspec.Struct, dict=True):
    """A model that has passed the checks. Only `check_model` and a `GraphEditor` make one."""

    model: Model
    usage: Usage
    limits: Limits
    #: Of the operators, by target, if the model comes from a live program.
    schemas: Mapping[str, Any] | None
    inputs: list[Input]
    outputs: list[Output]
    #: The inputs that the caller gives, one for each leaf of the input tree.
    user_inputs: list[Input]
    #: The trees of the program's own call, and of each entry of the call graph.
    call: CallTrees
    calls: list[CallTrees | None]
    #: The parameters of ``forward`` as guards name them, and as people know them.
    parameters: list[tuple[str, Tree]]
    parameter_names: list[str]
    #: Every size expression of the program, by its text.
    sizes: dict[str, Expr]
    ranges: list[Bounds]
    guards: list[Expr]

    @property
    def graph(self) -> Graph:
        return self.model.program.graph_module.graph

    @property
    def ranks(self) -> Ranks | None:
        notes = self.model.program.notes
        return None if notes is None else notes.ranks

    @property
    def is_traced_on_meta(self) -> bool:
        if all(device.type != "meta" for device in self.usage.devices):
            return False
        # Stripped sample inputs are on meta too.
        described = (given.description for given in self.inputs)
        return any(isinstance(one, TensorMeta) and one.device.type == "meta" for one in described)

    @property
    def same_inputs(self) -> list[list[int]]:
        notes = self.model.program.notes
        return [] if notes is None else notes.values.get(SAME_INPUTS, [])

    @property
    def updates_inputs(self) -> bool:
        """Whether writes to the caller's tensors were turned into results, which are copied in."""
        return any(output.kind == "user_input_mutation" for output in self.outputs)

    def graphs(self) -> Iterable[Graph]:
        """List its graph, and then every graph inside that."""
        return graphs_in(self.graph) if "as_graph" in self.usage.variants else [self.graph]

    def size_of(self, number: SymInt) -> Expr:
        expr = number.as_expr
        return integer(number.as_int or 0) if expr is None else self.sizes[expr.expr_str]

    @cached_property
    def weight_inputs(self) -> dict[str, Input]:
        """The inputs that are weights, by the weight's name."""
        return {given.target: given for given in self.inputs if given.target is not None}

    @cached_property
    def written(self) -> frozenset[str]:
        """The weights that the program may write to, through any view, alias or subgraph."""
        from pt2kit.checks.writes import written_weights

        return written_weights(
            self.model, self.usage, self.inputs, self.outputs, self.schemas or {}
        )

    @property
    def written_leaves(self) -> list[int]:
        """The places among `user_inputs` of those that the program may write to."""
        from pt2kit.checks.writes import written_positions

        positions = written_positions(self.model, self.outputs, self.schemas or {})
        return [leaf for leaf, given in enumerate(self.user_inputs) if given.position in positions]


def check_model(
    model: Model, limits: Limits, trust: Trust, schemas: Mapping[str, Any] | None = None
) -> Checked:
    """Raise a `Pt2Error` at the first rule that `model` breaks. It is left as it is.

    A model that is being saved comes with the `schemas` of its operators.
    """
    context = Context(model, limits, schemas is not None)
    program = model.program
    with paused_gc(), within_stack(model.where), blaming_newer_format(program):
        for _, name, value in model.entries():
            check_value(context, value, f"weight {name!r}")
        names = check_graph(context, program.graph_module.graph)
        inputs = resolve_inputs(context, names)
        check_paths(context)
        given = [one for one in inputs if one.is_from_caller]
        calls = check_calls(context, names | {one.name for one in given})
        call = calls[0]
        signature = program.graph_module.module_call_graph[0].signature
        assert call is not None and signature is not None  # `check_calls` refuses anything else.
        parameters = parameters_of(call.inputs, signature.forward_arg_names)
        labels = label_inputs(context, given, parameters, bool(signature.forward_arg_names))
        outputs = resolve_outputs(context, inputs, call.outputs)
        where = context.where("guards_code")
        guards = parse_guards(program.guards_code, parameters, limits, where)
        _check_metadata(context)
        _check_same_inputs(context, given)
        ranges = _check_ranges(context)
        check_value(context, model.samples, SAMPLES)  # Last, so usage shows what only they need.
    trust.require_all(context.usage.trust)
    return Checked(
        model=model,
        usage=context.usage,
        limits=limits,
        schemas=schemas,
        inputs=inputs,
        outputs=outputs,
        user_inputs=given,
        call=call,
        calls=calls,
        parameters=parameters,
        parameter_names=labels,
        sizes=context.sizes,
        ranges=ranges,
        guards=guards,
    )


def _check_ranges(context: Context) -> list[Bounds]:
    ranges = []
    for key, bounds in context.model.program.range_constraints.items():
        place = f"the range of {quote(key)}"
        low = bounds.min_val
        high = bounds.max_val
        if low is not None and high is not None and low > high:
            context.fail(place, f"it is empty ({low} to {high})")
        ranges.append(Bounds(context.size(key, place), low, high))
    return ranges


def _check_metadata(context: Context) -> None:
    program = context.model.program
    place = "the program's metadata"
    if custom := program.graph_module.metadata.get("custom"):
        plain_json(custom, context.where(place))
    if program.notes is not None:
        if program.notes.ranks is not None:
            check_ranks(context, program.notes.ranks)
        for key in program.notes.dim_names:
            context.size(key, place)
        for tagged in program.notes.values.values():
            check_tagged(context, tagged, place)
        origins_of(context.model)
        of_forms = Context(context.model, context.limits, context.is_saving)
        of_forms.usage.trust = context.usage.trust  # What else they use, stock torch never sees.
        for form in program.notes.forms:
            check_graph(of_forms, form.call)
            check_graph(of_forms, form.body)


def _check_same_inputs(context: Context, given: list[Input]) -> None:
    notes = context.model.program.notes
    pairs = [] if notes is None else notes.values.get(SAME_INPUTS, [])
    tensors = [leaf for leaf, one in enumerate(given) if isinstance(one.description, TensorMeta)]

    def is_pair(pair: object) -> bool:
        if not isinstance(pair, list) or len(pair) != 2:
            return False
        return all(type(leaf) is int and leaf in tensors for leaf in pair)

    if not isinstance(pairs, list) or not all(map(is_pair, pairs)):
        context.fail("the program's metadata", f"{SAME_INPUTS} does not list pairs of tensors")
