"""How values pass through a graph: which only size or check it, and which enter a subgraph."""

from __future__ import annotations

from typing import NamedTuple

from pt2kit.checks.effects import is_assertion, is_measure
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.schema.arguments import value_name
from pt2kit.schema.program import TensorMeta
from pt2kit.tools.listing.graph import Body, Ref, Step


class Operand(NamedTuple):
    outer: Ref
    #: If not, the subgraph gets a slice of it, or what the round before made of it.
    is_same: bool


def operands_of(step: Step, body: Body) -> dict[Ref, Operand]:
    """What each input of a step's subgraph stands for, where that is known."""
    call = subgraph_call(step.node)
    if call is None:
        return {}
    refs = {ref.name: ref for ref in refs_of(step)}
    first_shared = len(call.operands) - len(call.shared)
    return {
        inner: Operand(outer, is_same=position >= first_shared)
        for position, (inner, arg) in enumerate(zip(body.inputs, call.operands, strict=True))
        if (outer := refs.get(value_name(arg) or ""))
    }


def bookkeeping_of(body: Body) -> set[Step]:
    """The steps that only compute sizes or check them. Their edges would bury the model's."""
    steps: set[Step] = set()
    sizes: set[Ref] = set()
    for step in body.steps:
        is_derived = _gives_numbers(step) and sizes.issuperset(refs_of(step))
        if is_derived or is_measure(step.node.target):
            steps.add(step)
            sizes.update(step.results)
    needed = {token for term in body.outputs for token in term if isinstance(token, Ref)}
    for step in reversed(body.steps):
        is_check = is_assertion(step.node.target) or _gives_numbers(step)
        if is_check and needed.isdisjoint(step.results):
            steps.add(step)
        elif step not in steps:
            needed.update(refs_of(step))
    return steps


def refs_of(step: Step) -> list[Ref]:
    return [token for token in step.tokens() if isinstance(token, Ref)]


def is_number(ref: Ref) -> bool:
    return ref.meta is not None and not isinstance(ref.meta, TensorMeta)


def _gives_numbers(step: Step) -> bool:
    return bool(step.results) and all(map(is_number, step.results))
