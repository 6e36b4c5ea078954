"""How values pass through a graph: which only size or check it, and which enter a subgraph."""

from __future__ import annotations

import re
from typing import Final, NamedTuple

from pt2kit.schema.program import TensorMeta
from pt2kit.tools.listing.graph import Body, Ref, Step, Term

_CHECKS: Final = ("aten._assert", "aten.sym_constrain_range")
_MEASURES: Final = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride", "aten.sym_storage_offset")
#: The operands that follow the subgraphs of these are the subgraphs' inputs.
_CALLS: Final = re.compile(
    r"higher_order\.(cond|invoke_subgraph|hints_wrapper|wrap_with_(set_grad_enabled|autocast))"
)
#: So are those of these, but only the last list is the same in every round.
_LOOPS: Final = re.compile(r"higher_order\.(while_loop|map_impl|(associative_)?scan)")


class Operand(NamedTuple):
    outer: Ref
    #: If not, the subgraph gets a slice of it, or what the round before made of it.
    is_same: bool


def operands_of(step: Step, body: Body) -> dict[Ref, Operand]:
    """What each input of a step's subgraph stands for, where that is known."""
    is_loop = bool(_LOOPS.fullmatch(step.target))
    if not is_loop and not _CALLS.fullmatch(step.target):
        return {}
    terms = [term for _, term in step.args if not _is_dict(term)]
    leaves = [
        (token, not is_loop or term is terms[-1])
        for term in terms
        for token in term
        if token not in ("[", ", ", "]")
    ]
    pairs = zip(reversed(body.inputs), reversed(leaves), strict=False)
    return {inner: Operand(ref, same) for inner, (ref, same) in pairs if isinstance(ref, Ref)}


def _is_dict(term: Term) -> bool:
    return isinstance(term[0], str) and term[0].startswith("{")


def bookkeeping_of(body: Body) -> set[Step]:
    """The steps that only compute sizes or check them. Their edges would bury the model's."""
    steps: set[Step] = set()
    sizes: set[Ref] = set()
    for step in body.steps:
        is_derived = _gives_numbers(step) and sizes.issuperset(refs_of(step))
        if is_derived or step.target.startswith(_MEASURES):
            steps.add(step)
            sizes.update(step.results)
    needed = {token for term in body.outputs for token in term if isinstance(token, Ref)}
    for step in reversed(body.steps):
        is_check = step.target.startswith(_CHECKS) or _gives_numbers(step)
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
