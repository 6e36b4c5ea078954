"""A call's arguments to the tensors that compiled code takes, and its tensors to results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch

from pt2kit.archive.builds.build import Build, CheckedBuild
from pt2kit.archive.builds.interface import Inferred, signature_of
from pt2kit.checks import Checked
from pt2kit.checks.program import check_model
from pt2kit.errors import InputError, warn
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.runtime.aoti.tensor_layout import Repair, TensorLayouts, restrided, same_bits
from pt2kit.runtime.inputs import InputChecker
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.treespec import flat_specs, parse_tree

Run = Callable[[list[torch.Tensor]], list[Any]]

_MOST_REMEMBERED: Final = 1024
_PLAIN_TYPES: Final = (type(None), bool, int, float, str)


class CompiledCall:
    """For a signature that says which leaves are tensors, and what they must be like."""

    def __init__(
        self, checked: Checked, build: Build, decoder: ValueDecoder, device: torch.device, run: Run
    ) -> None:
        compiled = build.code.inputs if build.code else None
        self.check_inputs, self.run = InputChecker(checked, decoder, compiled or ()), run
        self.layouts = TensorLayouts(checked, device)
        self.out_spec = decode_tree(checked.call.outputs, decoder, checked.model.where)
        self.numbers = set(build.interface.numbers if build.interface else ())
        self._passed: dict[object, list[Repair]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        leaves = self.check_inputs.flatten(args, kwargs)
        tensors, key = [leaves[place] for place in self.layouts.places], _call_key(leaves)
        if (repairs := self._passed.get(key)) is None:
            self.check_inputs(args, kwargs)
            repairs = self.layouts.repairs(tensors)
            if len(self._passed) >= _MOST_REMEMBERED:
                self._passed.clear()
            if key is not None:
                self._passed[key] = repairs
        outputs = _run_on_copies(self.run, tensors, repairs) if repairs else self.run(tensors)
        if self.numbers:
            outputs = [out.item() if at in self.numbers else out for at, out in enumerate(outputs)]
        return self.out_spec.unflatten(outputs)


def _call_key(leaves: list[Any]) -> object:
    """All that the checks look at, so that they run once for each kind of call. Or None."""
    key: list[object] = []
    for x in leaves:
        if type(x) in _PLAIN_TYPES:
            key += type(x), x
        elif type(x) is torch.Tensor and x.layout is torch.strided and not x.is_nested:
            key += x.dtype, x.device, x.shape, x.stride(), x.storage_offset()
            key += x.is_conj(), x.is_neg()
        else:
            return None
    return tuple(key)


def _run_on_copies(
    run: Run, tensors: list[torch.Tensor], repairs: Sequence[tuple[int, Sequence[int]]]
) -> list[Any]:
    copies = {at: restrided(tensors[at], strides, tensors[at].device) for at, strides in repairs}
    outputs = run([copies.get(place, tensor) for place, tensor in enumerate(tensors)])
    for place, copy in copies.items():
        if not same_bits(copy, tensors[place]):  # The model writes to this input.
            tensors[place].detach().copy_(copy)
    return outputs


def inferred_call(
    build: CheckedBuild,
    specs: Sequence[str],
    decoder: ValueDecoder,
    device: torch.device,
    run: Run,
) -> Callable[[tuple[Any, ...], Mapping[str, Any]], Any]:
    """For a build that came without its program. `specs` are the library's own two trees."""
    code, where = build.code, build.where
    inferred = Inferred(code.inputs, device.type) if code and code.inputs is not None else None
    metas = inferred.metas if inferred else []
    if code and not all(specs):  # It was compiled from a bare graph.
        specs = flat_specs(len(metas), code.output_count)
    inputs, outputs = (parse_tree(text, {}, decoder.limits, where).leaf_count for text in specs)

    def call(leaves: Sequence[TensorMeta | None], trees: Sequence[str], run: Run) -> CompiledCall:
        model = Model("", signature_of(leaves, trees[0], trees[1], outputs), where=where)
        checked = check_model(model, decoder.limits, decoder.trust)
        return CompiledCall(checked, build, decoder, device, run)

    _warn_of_gaps(inferred, inputs, where)
    if inferred and inputs == len(metas):
        return call(metas, specs, run)
    # The source does not say which of the leaves are the tensors.
    whole = call([None] * inputs, specs, run)
    flat = call(metas, flat_specs(len(metas), outputs), run) if inferred else None

    def by_type(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        tensors = [x for x in whole.check_inputs(args, kwargs) if isinstance(x, torch.Tensor)]
        if flat is None:
            dense = [(at, t.contiguous().stride()) for at, t in enumerate(tensors)]
            repairs = [(at, strides) for at, strides in dense if not tensors[at].is_contiguous()]
            return whole.out_spec.unflatten(_run_on_copies(run, tensors, repairs))
        if len(tensors) != len(metas):
            raise InputError(
                f"The compiled code takes {len(metas)} tensors, but was given {len(tensors)}.",
                "Pass inputs like those it was compiled for.",
            )
        return whole.out_spec.unflatten(flat(tuple(tensors), {}))

    return by_type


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
