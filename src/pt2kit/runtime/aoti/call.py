"""A call's flat inputs to the tensors that compiled code takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch

from pt2kit.archive.builds.build import CheckedBuild
from pt2kit.archive.builds.interface import Inferred, signature_of
from pt2kit.checks import Checked
from pt2kit.checks.program import check_model
from pt2kit.errors import InputError, Remedy, UnsupportedError
from pt2kit.limits import Limits, Trust
from pt2kit.objects.input_layouts import overlapping
from pt2kit.runtime.aoti.cache import Library
from pt2kit.runtime.aoti.constant_inputs import PACKAGE_OR_TRUST, UNCHECKED_CALLS, ConstantInputs
from pt2kit.runtime.aoti.short_sizes import ShortSizes
from pt2kit.runtime.aoti.tensor_layout import Repair, TensorLayouts, restrided, same_bits
from pt2kit.runtime.module_signature import ModuleSignature
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.treespec import flat_specs, parse_tree

Run = Callable[[list[torch.Tensor]], list[Any]]

_MOST_REMEMBERED: Final = 1024


class Obstacle(NamedTuple):
    """Why the code cannot answer a call, and what a caller who has no program can do."""

    problem: str
    remedy: Remedy | str


#: Answers a call in the code's place, given the flat inputs, or refuses it.
Detour = Callable[[Obstacle, list[Any]], list[Any]]


class CompiledCall:
    """Calls code whose signature says which leaves are tensors, and what they must be like."""

    def __init__(
        self, checked: Checked, device: torch.device, short_sizes: ShortSizes, written: set[int]
    ) -> None:
        self._layouts = TensorLayouts(checked, device)
        self._short_sizes = short_sizes
        self._labels = [checked.user_inputs[place].label for place in self._layouts.places]
        #: The places among the tensors of those that the code writes to.
        self._written = written if len(self._labels) > 1 else set()
        self._passed: dict[object, tuple[list[Repair], Obstacle | None]] = {}

    def __call__(
        self, run: Run, leaves: list[Any], detour: Detour, obstacle: Obstacle | None
    ) -> list[Any]:
        """Make the call, by the `detour` if there is an `obstacle` or its sizes are one."""
        tensors = [leaves[place] for place in self._layouts.places]
        if (verdict := self._passed.get(key := _call_key(tensors))) is None:
            verdict = self._layouts.repairs(tensors), self._obstacle_in(tensors)
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            if key is not None:
                self._passed[key] = verdict
        repairs, in_sizes = verdict
        if self._written and obstacle is None:
            obstacle = self._shared_memory(tensors)
        if obstacle := obstacle or in_sizes:
            return detour(obstacle, leaves)
        return _run_on_copies(run, tensors, repairs) if repairs else run(tensors)

    def _shared_memory(self, tensors: list[torch.Tensor]) -> Obstacle | None:
        """Find a written input that overlaps another, which the compiler assumes none does."""
        for first, second in map(sorted, overlapping(tensors, range(len(tensors)))):
            if first in self._written or second in self._written:
                names = f"{self._labels[first]} and {self._labels[second]}"
                problem = f"{names} share memory, and the code writes to one of them"
                return Obstacle(problem, "Pass a clone for one of them.")
        return None

    def _obstacle_in(self, tensors: list[torch.Tensor]) -> Obstacle | None:
        values = self._layouts.values(tensors)
        for size in self._layouts.short_sizes(values):
            if size.value == 0 or not self._short_sizes.allows(set(size.symbols), values):
                is_certain = size.value == 0 or self._short_sizes.is_exact
                return Obstacle(
                    f"{size.label} is {size.value}, and the code was compiled for larger sizes",
                    "Package the build with its exported program, which then takes such calls."
                    if is_certain
                    else PACKAGE_OR_TRUST,
                )
        return None


class CallByType:
    """Calls code whose source does not say which of the leaves are the tensors."""

    def __init__(
        self,
        tensors: tuple[ModuleSignature, CompiledCall] | None,
        constants: ConstantInputs,
        labels: list[str],
    ) -> None:
        self._tensors = tensors
        self._constants = constants
        self._labels = labels

    def __call__(
        self, run: Run, leaves: list[Any], detour: Detour, obstacle: Obstacle | None
    ) -> list[Any]:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self._tensors is None:
            self._constants.check(leaves, self._labels)
            dense = [(at, t.contiguous().stride()) for at, t in enumerate(tensors)]
            repairs = [(at, strides) for at, strides in dense if not tensors[at].is_contiguous()]
            return _run_on_copies(run, tensors, repairs)
        signature, call = self._tensors
        if len(tensors) != (count := len(signature.check.names)):
            raise InputError(
                f"The compiled code takes {count} tensors, but was given {len(tensors)}.",
                "Pass inputs like those it was compiled for.",
            )
        tensors = signature.check(tuple(tensors), {})
        self._constants.check(leaves, self._labels)
        return call(run, tensors, detour, obstacle)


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
    build: CheckedBuild,
    program: Checked | None,
    written: set[int],
    library: Library,
    specs: Sequence[str],
    device: torch.device,
    limits: Limits,
    trust: Trust,
) -> tuple[ModuleSignature, CompiledCall | CallByType]:
    """Work out a build's signature and call. Without a program, its own two `specs` serve."""
    code = build.code
    where = build.where
    compiled = (code and code.inputs) or ()
    trusts_caller = trust.allows(UNCHECKED_CALLS)

    def typed(checked: Checked) -> tuple[ModuleSignature, CompiledCall]:
        short_sizes = ShortSizes(checked, program, library, compiled, trusts_caller)
        call = CompiledCall(checked, device, short_sizes, written)
        return ModuleSignature(checked, trust, compiled), call

    if build.signature is not None:
        return typed(build.signature)
    inferred = Inferred(code.inputs, device.type) if code and code.inputs is not None else None
    metas = inferred.metas if inferred else []
    if code and not all(specs):  # It was compiled from a bare graph.
        specs = flat_specs(len(metas), code.output_count)
    inputs, outputs = (parse_tree(text, {}, limits, where).leaf_count for text in specs)

    def checked(leaves: Sequence[TensorMeta | None], trees: Sequence[str]) -> Checked:
        in_spec, out_spec = trees
        model = Model("", signature_of(leaves, in_spec, out_spec, outputs), where=where)
        return check_model(model, limits, trust)

    if not trusts_caller and not (inferred and inferred.is_exact):
        gap = "how the sizes of its inputs are related" if inferred else "what its inputs must be"
        problem = f"{where}: does not record {gap}, so a wrong call could crash the process."
        raise UnsupportedError(problem, PACKAGE_OR_TRUST)
    if inferred and inputs == len(metas):
        return typed(checked(metas, specs))
    tensors = typed(checked(metas, flat_specs(len(metas), outputs))) if inferred else None
    signature = ModuleSignature(checked([None] * inputs, specs), trust)
    constants = ConstantInputs(library, where, trusts_caller)
    return signature, CallByType(tensors, constants, signature.check.labels)
