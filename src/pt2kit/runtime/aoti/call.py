"""A call's flat inputs to the tensors that compiled code takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from pt2kit.archive.builds.build import CheckedBuild
from pt2kit.archive.builds.interface import Inferred, signature_of
from pt2kit.checks import Checked
from pt2kit.checks.program import check_model
from pt2kit.errors import InputError, warn
from pt2kit.limits import Limits, Trust
from pt2kit.runtime.aoti.tensor_layout import Repair, TensorLayouts, restrided, same_bits
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.treespec import flat_specs, parse_tree

Run = Callable[[list[torch.Tensor]], list[Any]]

_MOST_REMEMBERED: Final = 1024


class CompiledCall:
    """For a signature that says which leaves are tensors, and what they must be like."""

    def __init__(self, checked: Checked, device: torch.device) -> None:
        self._layouts = TensorLayouts(checked, device)
        self._passed: dict[object, list[Repair]] = {}

    def __call__(self, run: Run, leaves: list[Any]) -> list[Any]:
        tensors = [leaves[place] for place in self._layouts.places]
        if (repairs := self._passed.get(key := _call_key(tensors))) is None:
            repairs = self._layouts.repairs(tensors)
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            if key is not None:
                self._passed[key] = repairs
        return _run_on_copies(run, tensors, repairs) if repairs else run(tensors)


class CallByType:
    """For a build whose source does not say which of the leaves are the tensors."""

    def __init__(self, tensors: tuple[ModuleSignature, CompiledCall] | None) -> None:
        self._tensors = tensors

    def __call__(self, run: Run, leaves: list[Any]) -> list[Any]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self._tensors is None:
            dense = [(at, t.contiguous().stride()) for at, t in enumerate(tensors)]
            repairs = [(at, strides) for at, strides in dense if not tensors[at].is_contiguous()]
            return _run_on_copies(run, tensors, repairs)
        signature, call = self._tensors
        if len(tensors) != (count := len(signature.check.names)):
            raise InputError(
                f"The compiled code takes {count} tensors, but was given {len(tensors)}.",
                "Pass inputs like those it was compiled for.",
            )
        return call(run, signature.check(tuple(tensors), {}))


def _call_key(tensors: list[Any]) -> object:
    """All that the checks of layout look at, so that they run once for each kind of call."""
    key: list[object] = []
    for x in tensors:
        if type(x) is not torch.Tensor or x.layout is not torch.strided or x.is_nested:
            return None
        key += x.dtype, x.device, x.shape, x.stride(), x.is_conj(), x.is_neg()
    return tuple(key)


def _run_on_copies(run: Run, tensors: list[torch.Tensor], repairs: Sequence[Repair]) -> list[Any]:
    copies = {at: restrided(tensors[at], strides, tensors[at].device) for at, strides in repairs}
    outputs = run([copies.get(place, tensor) for place, tensor in enumerate(tensors)])
    for place, copy in copies.items():
        if not same_bits(copy, tensors[place]):  # The model writes to this input.
            tensors[place].detach().copy_(copy)
    return outputs


def how_to_call(
    build: CheckedBuild, specs: Sequence[str], device: torch.device, limits: Limits, trust: Trust
) -> tuple[ModuleSignature, CompiledCall | CallByType]:
    """`specs` are the library's own two trees, which serve if it came without its program."""
    code, where = build.code, build.where

    def typed(checked: Checked) -> tuple[ModuleSignature, CompiledCall]:
        signature = ModuleSignature(checked, trust, (code and code.inputs) or ())
        return signature, CompiledCall(checked, device)

    if build.signature is not None:
        return typed(build.signature)
    inferred = Inferred(code.inputs, device.type) if code and code.inputs is not None else None
    metas = inferred.metas if inferred else []
    if code and not all(specs):  # It was compiled from a bare graph.
        specs = flat_specs(len(metas), code.output_count)
    inputs, outputs = (parse_tree(text, {}, limits, where).leaf_count for text in specs)

    def checked(leaves: Sequence[TensorMeta | None], trees: Sequence[str]) -> Checked:
        model = Model("", signature_of(leaves, trees[0], trees[1], outputs), where=where)
        return check_model(model, limits, trust)

    _warn_of_gaps(inferred, inputs, where)
    if inferred and inputs == len(metas):
        return typed(checked(metas, specs))
    tensors = typed(checked(metas, flat_specs(len(metas), outputs))) if inferred else None
    return ModuleSignature(checked([None] * inputs, specs), trust), CallByType(tensors)


def _warn_of_gaps(inferred: Inferred | None, leaf_count: int, where: str) -> None:
    gaps = []
    if inferred is None:
        gaps.append("the dtypes, sizes and strides of its inputs")
    elif not inferred.is_exact:
        gaps.append("how the dynamic sizes of its inputs depend on each other")
    if inferred is not None and leaf_count != len(inferred.metas):
        gaps.append("the values that were compiled in for its inputs that are not tensors")
    if gaps:
        warn(
            f"{where}: does not record {' or '.join(gaps)}, so calls cannot be checked for that.",
            "Package it together with its exported program.",
        )
