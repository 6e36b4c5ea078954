"""Brings a call's tensors to the memory layouts that its graph relies on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.errors import InputError, UnsupportedError, quote
from pt2kit.objects.operators import operator_schema
from pt2kit.objects.views import is_ordinary
from pt2kit.schema.dtypes import STRIDED
from pt2kit.schema.program import TensorMeta, traced_values
from pt2kit.schema.values import contiguous_strides, is_contiguous, overlaps, span_of
from pt2kit.syntax.guards import evaluate

if TYPE_CHECKING:
    from pt2kit.plans.layouts import Layout


class _Needs(NamedTuple):
    layouts: list[Layout]
    #: The leaves that the program may write to.
    written: list[int]


class InputLayouts:
    """Conforms one program's inputs. It searches the graph only once one is not contiguous."""

    def __init__(self, checked: Checked, operators: Mapping[str, Any]) -> None:
        self._checked = checked
        self._operators = operators
        metas = {
            leaf: given.description
            for leaf, given in enumerate(checked.user_inputs)
            if isinstance(given.description, TensorMeta) and given.description.layout == STRIDED
        }
        self._tensors = list(metas)
        self.has_plain_samples = all(map(_is_plain, metas.values()))
        self._updates_inputs = checked.updates_inputs
        #: A list, which a tracer sees filled once `prepare` has run outside the trace.
        self._needs: list[_Needs] = []

    @property
    def has_writes_to_pass_on(self) -> bool:
        """Whether `write_back` could have anything to do for a call so far."""
        return bool(self._needs and self._needs[0].written)

    def prepare(self) -> _Needs:
        if not self._needs:
            from pt2kit.plans.layouts import required_layouts

            schemas = {name: operator_schema(op) for name, op in self._operators.items()}
            written = replace(self._checked, schemas=schemas).written_leaves
            self._needs.append(_Needs(required_layouts(self._checked), written))
        return self._needs[0]

    def conformed(self, leaves: list[Any]) -> list[Any]:
        """Return `leaves` itself if the graph can take them, or else a list with copies in it."""
        result = leaves
        if not (self.has_plain_samples and self._are_plain(leaves)):
            self.prepare()
            result = self.with_copies(leaves)
        if self._updates_inputs or result is not leaves:
            self._refuse_parting(leaves, result)
        return result

    def with_copies(self, leaves: list[Any]) -> list[Any]:
        """Make the copies in operators that a tracer can follow. `prepare` must have run."""
        result = leaves
        for layout in self._needs[0].layouts:
            tensor = _in_layout(leaves[layout.leaf], layout, leaves)
            if tensor is not leaves[layout.leaf]:
                result = list(result)
                result[layout.leaf] = tensor
        return result

    def write_back(self, leaves: list[Any], copies: list[Any], results: list[Any]) -> list[Any]:
        """Pass the graph's writes on to the caller's tensors, and return those for the copies."""
        for leaf in self._needs[0].written:
            tensor = leaves[leaf]
            copy = copies[leaf]
            if tensor is not copy:
                # Only a region without gradients can have written to such a tensor.
                is_guarded = tensor.requires_grad and tensor.is_leaf
                (tensor.detach() if is_guarded else tensor).copy_(copy)
                results = [tensor if result is copy else result for result in results]
        return results

    def check_memory_format(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Refuse to lay out the weights otherwise, if the graph finds elements by their strides."""
        probes = {rank: torch.empty((2,) * rank) for rank in (4, 5)}
        ranks = [rank for rank, probe in probes.items() if not _stays_contiguous(convert, probe)]
        if not ranks:
            return
        from pt2kit.checks.effects import Reliance
        from pt2kit.plans.layouts import reliance_by_input

        reliances = reliance_by_input(self._checked.graph)
        for name, given in self._checked.weight_inputs.items():
            meta = given.description
            is_moved = isinstance(meta, TensorMeta) and len(meta.sizes) in ranks and _is_plain(meta)
            if is_moved and reliances[given.position] >= Reliance.ADDRESSES:
                raise UnsupportedError(
                    f"{self._checked.model.where}: the weight {quote(name)} cannot change its "
                    "memory format, since the graph has the strides of what is computed from it.",
                    "Change the model's memory format first, and export it again.",
                )

    def _are_plain(self, leaves: list[Any]) -> bool:
        for leaf in self._tensors:
            tensor = leaves[leaf]
            if tensor.layout is not torch.strided:
                continue
            if not tensor.is_contiguous() or tensor.storage_offset():
                return False
        return True

    def _refuse_parting(self, leaves: list[Any], copies: list[Any]) -> None:
        """Refuse two inputs with one memory, if the one would not see a write to the other."""
        written = self.prepare().written
        if not written:
            return
        for first, second in overlapping(leaves, self._tensors):
            is_copied = any(leaves[leaf] is not copies[leaf] for leaf in (first, second))
            if (first in written or second in written) and (self._updates_inputs or is_copied):
                inputs = self._checked.user_inputs
                raise InputError(
                    f"{inputs[first].label} and {inputs[second].label} share memory, and the "
                    "program writes to one of them as if they did not.",
                    "Pass a clone of one.",
                )


def _is_plain(meta: TensorMeta) -> bool:
    """Tell whether the sample is known to have been contiguous, and first in its storage."""
    sizes = traced_values(meta.sizes)
    strides = traced_values(meta.strides)
    if sizes is None or strides is None or meta.storage_offset.as_int != 0:
        return False
    return is_contiguous(sizes, strides)


def _stays_contiguous(convert: Callable[[torch.Tensor], torch.Tensor], probe: torch.Tensor) -> bool:
    try:
        return convert(probe).is_contiguous()
    except RuntimeError:  # The format is for tensors of the other rank.
        return True


def _in_layout(tensor: Any, layout: Layout, leaves: Sequence[Any]) -> Any:
    if tensor.layout is not torch.strided or not tensor.numel():
        return tensor
    offset = None if layout.offset is None else evaluate(layout.offset, leaves)
    is_in_place = offset is None or tensor.storage_offset() == offset
    if layout.strides is None:
        if is_in_place and tensor.is_contiguous():
            return tensor
        if not offset:
            return tensor.clone(memory_format=torch.contiguous_format)
        strides: Sequence[int] = contiguous_strides(tensor.shape)
    else:
        strides = [evaluate(stride, leaves) for stride in layout.strides]
        found = zip(tensor.shape, tensor.stride(), strides, strict=True)
        if is_in_place and all(size == 1 or own == wanted for size, own, wanted in found):
            return tensor
    if overlaps(tensor.shape, strides):
        raise InputError(
            f"{layout.label} must have the strides {list(strides)} of an expanded tensor, "
            f"not {list(tensor.stride())}.",
            "Pass one that is laid out like the sample, or export it with a contiguous sample.",
        )
    memory = tensor.new_zeros((offset or 0) + span_of(tensor.shape, strides))
    return memory.as_strided(tensor.shape, strides, offset or 0).copy_(tensor)


def overlapping(leaves: Sequence[Any], tensors: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs that certainly have an element in common. Interleaved tensors do not."""
    spans = []
    for leaf in tensors:
        tensor = leaves[leaf]
        if is_ordinary(tensor) and tensor.numel() and not tensor.is_meta:
            size = tensor.nbytes if tensor.is_contiguous() else 1
            spans.append(_Span(tensor.data_ptr(), size, leaf))
    pairs = []
    open_spans: list[_Span] = []
    for span in sorted(spans):
        open_spans = [other for other in open_spans if other.start + other.size > span.start]
        pairs += [(other.leaf, span.leaf) for other in open_spans]
        open_spans.append(span)
    return pairs


class _Span(NamedTuple):
    start: int
    size: int
    leaf: int
