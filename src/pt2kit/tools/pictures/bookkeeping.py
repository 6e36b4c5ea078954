"""The steps that only compute sizes or check them. Their edges would bury the model's."""

from __future__ import annotations

from pt2kit.schema.program import TensorMeta
from pt2kit.tools.listing import Body, Ref, Step

_CHECKS = ("aten._assert", "aten.sym_constrain_range")
_MEASURES = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride", "aten.sym_storage_offset")


def bookkeeping_of(body: Body) -> set[Step]:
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
