"""Where tracing on ``meta`` relied on a memory layout that the real device does not give.

A convolution on ``meta`` is always contiguous, for one. Tracing then drops a ``contiguous()`` that
follows it, so the graph no longer shows that the model made a copy there.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Final

import torch
from torch.export import ExportedProgram

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.tracing import FakeTensorMode, example_of
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.objects.operators import operator_schema
from pt2kit.schema.values import is_contiguous

_WITH_FAKES: Final = "Export the model with fake tensors, which have the layouts of their device."
_WRAPPERS: Final = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_BY_ADDRESS: Final = ("aten::as_strided", "aten::as_strided_", "aten::as_strided_scatter")
_VIEWS: Final = ("aten::view", "aten::view_as", "aten::_unsafe_view")


class _UnknownError(Exception):
    """The run cannot go on without data, or without the device."""


def check_layouts(program: ExportedProgram, device: str, where: str) -> None:
    """Run the graph on fakes of `device`, at the sizes that it was traced with."""
    doubts: list[str] = []
    with suppress(_UnknownError), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        _Rehearsal(program.graph_module, device, where, doubts).run()
    if doubts:
        warn(
            f"{where}: node {quote(doubts[0])} writes to a tensor that is contiguous on meta and "
            f"not on {device}. If the model calls contiguous() before that, the archive is wrong.",
            f"{_WITH_FAKES} Or prove it with the eager model's answers as examples.",
        )


class _Rehearsal(torch.fx.Interpreter):
    def __init__(self, module: Any, device: str, where: str, doubts: list[str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._device, self._where, self._doubts = device, where, doubts

    def run_node(self, node: Any) -> Any:
        if node.op in ("get_attr", "output"):
            return super().run_node(node)
        args, kwargs = pytree.tree_map(self._moved, self.fetch_args_kwargs_from_env(node))
        if getattr(node.target, "__name__", "") in _WRAPPERS:
            at = next(at for at, arg in enumerate(args) if isinstance(arg, torch.fx.GraphModule))
            inner = _Rehearsal(args[at], self._device, self._where, self._doubts)
            return inner.run(
                initial_env=dict(zip(args[at].graph.nodes, args[at + 1 :], strict=False))
            )
        schema: Any = operator_schema(node.target) if node.op == "call_function" else None
        differs = schema is not None and bool(args) and _differs(node.args[0], args[0])
        if differs and schema.name in _BY_ADDRESS:
            raise self._refusal(node)
        if differs and schema.is_mutable:
            self._doubts.append(node.name)
        try:
            if node.op == "placeholder" or any(isinstance(a, torch.fx.GraphModule) for a in args):
                return pytree.tree_map(self._like, node.meta.get("val"))
            return node.target(*args, **kwargs)
        except Exception as error:
            if differs and schema.name in _VIEWS:
                raise self._refusal(node) from None
            raise _UnknownError from error

    def _moved(self, value: Any) -> Any:
        return self._device if isinstance(value, torch.device) and value.type == "meta" else value

    def _like(self, traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return example_of(traced)
        sizes, strides = (list(map(example_of, part)) for part in (traced.shape, traced.stride()))
        device = self._moved(traced.device)
        return torch.empty_strided(sizes, strides, dtype=traced.dtype, device=device)

    def _refusal(self, node: Any) -> UnsupportedError:
        return UnsupportedError(
            f"{self._where}: node {quote(node.name)} takes a tensor as contiguous, which it was on "
            f"meta and is not on {self._device}.",
            _WITH_FAKES,
        )


def _differs(node: Any, value: Any) -> bool:
    traced = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    if not (isinstance(traced, torch.Tensor) and traced.layout is torch.strided):
        return False
    sizes, strides = (list(map(example_of, part)) for part in (traced.shape, traced.stride()))
    return (
        None not in (*sizes, *strides)
        and is_contiguous(sizes, strides)
        and not value.is_contiguous()
    )
