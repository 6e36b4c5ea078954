"""Where a graph that was traced on ``meta`` may not do what the model does on a real device.

A convolution on ``meta`` is always contiguous, for one. Tracing then drops a ``contiguous()`` that
follows it, so the graph no longer shows that the model made a copy there. That matters only to a
node that writes to the tensor or relies on its layout.

This search needs no torch, so it guesses which layouts differ and errs towards doubt.
A save finds out with `fx.meta_layouts`, and notes the devices on which the graph is sound.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Final

from pt2kit.checks.effects import STRICT_VIEWS, Flow, is_in_place
from pt2kit.checks.program import Checked
from pt2kit.checks.subgraphs import subgraph_call
from pt2kit.errors import UnsupportedError
from pt2kit.schema.arguments import (
    ATEN,
    HIGHER_ORDER,
    aten_name,
    label_of_node,
    names_made,
    names_taken,
    subgraphs_of,
    value_names,
)
from pt2kit.schema.program import SOUND_ON, Graph, Node, TensorMeta, traced_values
from pt2kit.schema.values import contiguous_strides, is_contiguous

#: Each device has a layout of its own for the results of these, whatever they are given.
_OWN_LAYOUT: Final = re.compile(
    r".*(attention|fft|linalg|rnn|lstm|gru|ctc_loss).*|i?stft|svd|qr|nonzero(_static|_numpy)?"
)
#: The results of these are contiguous on every device.
_CONTIGUOUS: Final = re.compile(
    r"linear|matmul|b?mm|addmm|baddbmm|embedding|(native_)?layer_norm|_?(log_)?softmax|contiguous"
    r"|new_\w+"
)
#: The results of these follow the layouts of their arguments, by one rule for all devices.
_FOLLOWING: Final = re.compile(
    r"add|r?sub|mul|div|neg|pow|r?sqrt|exp|log|sin|cos|tanh|sigmoid|relu|gelu|silu|where|eq|ne"
    r"|[gl][te]|__(and|or)__|cat|clone|_to_copy|dropout|type_as|mean|sum|einsum"
    r"|(bitwise|logical)_\w+|any|clamp|floor|index|full_like|upsample_bicubic2d"
)
_AUTOCAST: Final = f"{HIGHER_ORDER}wrap_with_autocast"
_REMEDY: Final = (
    "Export the model with fake tensors, which behave as their device does. Or fill it with "
    "pt2kit.save(program, f, weights=...), which rehearses it. If that leaves the doubt, prove it "
    "there with examples=[pt2kit.Example(args, outputs=eager_model(*args))]."
)


def find_doubt(checked: Checked, differing: Collection[str] | None = None) -> str | None:
    """What may be wrong with a program that was traced on ``meta``, if anything.

    `differing` has the values whose layouts differ on the real device, if a rehearsal found them.
    """
    if not checked.is_traced_on_meta:
        return None
    schemas = {} if differing is None else checked.schemas or {}
    return _Search(checked.graph, differing, Flow(schemas), inherited=()).run()


def sound_devices(checked: Checked) -> list[str]:
    """The kinds of device on which a save has cleared the program of its doubt."""
    notes = checked.model.program.notes
    noted = notes.values.get(SOUND_ON) if notes else None
    return [noted] if isinstance(noted, str) else []


def doubt_error(where: str, doubt: str) -> UnsupportedError:
    return UnsupportedError(f"{where}: was traced on meta, and {doubt}.", _REMEDY)


class _Search:
    """Goes through one graph. The `inherited` inputs may have another layout outside it."""

    def __init__(
        self,
        graph: Graph,
        differing: Collection[str] | None,
        flow: Flow,
        inherited: Collection[str],
    ) -> None:
        self._graph = graph
        self._known = differing
        self._flow = flow
        self._inherited = inherited
        self.differing = {*(differing or ()), *inherited}
        #: For each value, itself and the values of which it may be a view.
        self._bases = {name: {name} for name in value_names(graph.inputs)}
        self._effects = [flow.effects(node, graph) for node in graph.nodes]
        self._last_read = {
            name: position
            for position, effects in enumerate(self._effects)
            for name in value_names(effects.reads)
        }
        self._last_read |= dict.fromkeys(
            [*value_names(graph.outputs), *inherited], len(graph.nodes)
        )

    def run(self) -> str | None:
        for position, node in enumerate(self._graph.nodes):
            if doubt := self._visit(node, position):
                return doubt
        return None

    def _visit(self, node: Node, position: int) -> str | None:
        operator = aten_name(node.target)
        args = names_taken(node)
        effects = self._effects[position]
        subgraphs = list(subgraphs_of(node))
        written = [] if subgraphs else value_names(effects.writes)  # Those are searched below.
        returned = value_names(effects.returns)
        is_differing = not self.differing.isdisjoint(args[:1])
        # A rehearsal that finished has shown that every view works.
        is_view = operator in STRICT_VIEWS and self._known is None
        if is_differing and (is_view or operator.startswith("as_strided")):
            problem = "takes a tensor as contiguous, which it may not be on a real device"
            return f"{label_of_node(node, position)} {problem}"
        was_write = self._may_differ(args) and _was_write(node)
        if any(self._is_felt(name, position) for name in written) or (was_write and not written):
            problem = (
                "writes to a tensor that may not be contiguous on a real device. If the model "
                "calls contiguous() on that, the graph lacks the copy"
            )
            return f"{label_of_node(node, position)} {problem}"
        if node.target == _AUTOCAST and {"as_bool": True} in [n.arg for n in node.inputs[2:3]]:
            problem = "turns on autocast, which does nothing there, so later dtypes may be wrong"
            return f"{label_of_node(node, position)} {problem}"
        results = names_made(node)
        for subgraph in subgraphs:
            inner = self._search_inside(subgraph.graph, node)
            if doubt := inner.run():
                return doubt
            if self._known is None and inner._may_differ(value_names(subgraph.graph.outputs)):
                self.differing.update(results)
        for name in results:
            self._bases[name] = {name}.union(*(self._bases.get(arg, ()) for arg in returned))
            if self._known is None and self._is_guessed(node, operator, args, name):
                self.differing.add(name)
        return None

    def _search_inside(self, graph: Graph, node: Node) -> _Search:
        """Start the search of a subgraph. If its operands are not known, any may be any."""
        call = subgraph_call(node)
        inherited = []
        for position, inner in enumerate(graph.inputs):
            outer = names_taken(node) if call is None else value_names([call.operands[position]])
            if self._may_differ(outer):
                inherited += value_names([inner])
        return _Search(graph, self._known, self._flow, inherited)

    def _may_differ(self, names: Iterable[str]) -> bool:
        """Whether any of these has another layout on a real device, or is a view of such."""
        return any(not self.differing.isdisjoint(self._bases.get(name, ())) for name in names)

    def _is_felt(self, written: str, position: int) -> bool:
        """Whether a copy that tracing dropped could change who sees this write."""
        if not self._may_differ([written]):
            return False
        if self._may_lack_copy(written):
            return True  # The graph has one name for the tensor and for its copy.
        aliases = [name for name, bases in self._bases.items() if bases & self._bases[written]]
        is_read = any(self._last_read.get(name, -1) > position for name in aliases)
        return is_read and any(map(self._may_lack_copy, aliases))

    def _may_lack_copy(self, name: str) -> bool:
        if name not in self.differing or name in self._inherited:
            return name in self.differing
        sizes, strides = _example_layout(self._graph.tensor_values.get(name))
        channels_last = [0, *range(2, len(sizes)), 1]
        return is_contiguous(sizes, strides) or (
            len(sizes) in (4, 5)
            and is_contiguous(
                [sizes[d] for d in channels_last], [strides[d] for d in channels_last]
            )
        )

    def _is_guessed(self, node: Node, operator: str, args: list[str], result: str) -> bool:
        """Whether `result` may have another layout on a real device."""
        described = self._graph.tensor_values
        if result not in described or described[result].device.type != "meta":
            return False
        if _OWN_LAYOUT.fullmatch(operator):
            return True
        if _CONTIGUOUS.fullmatch(operator):
            return False
        if not self.differing.isdisjoint(args):
            return True
        is_view = node.target.startswith(ATEN) and len(self._bases[result]) > 1
        if is_view or node.target.startswith(HIGHER_ORDER) or _FOLLOWING.fullmatch(operator):
            return False
        return not all(_has_usual_strides(described[arg]) for arg in args if arg in described)


def _was_write(node: Node) -> bool:
    """Tell whether decomposing made it of a write. That gives a copy, and keeps the mistake."""
    origins = re.findall(r"aten\.(\w+\.\w+)", node.metadata.get("from_node", ""))
    return any(is_in_place(ATEN + origin) for origin in origins)


def _has_usual_strides(meta: TensorMeta) -> bool:
    """Tell whether it is plainly contiguous. With one channel, channels-last is contiguous too."""
    sizes, strides = _example_layout(meta)
    if len(sizes) != len(meta.sizes):
        return False
    if len(sizes) < 3:
        return is_contiguous(sizes, strides)
    return tuple(strides) == contiguous_strides(sizes)


def _example_layout(meta: TensorMeta | None) -> tuple[list[int], list[int]]:
    """Return the traced sizes and strides. Both are empty if any number depends on data."""
    sizes = meta and traced_values(meta.sizes)
    strides = meta and traced_values(meta.strides)
    return (sizes, strides) if sizes and strides else ([], [])
