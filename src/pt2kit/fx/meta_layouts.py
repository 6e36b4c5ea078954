"""The layouts that a graph which was traced on ``meta`` has on a real device.

`checks.meta_doubts` says why they matter.
"""

from __future__ import annotations

from typing import Any, Final

import torch
from torch.export import ExportedProgram

from pt2kit.checks import Checked
from pt2kit.checks.meta_doubts import find_doubt
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.tracing import FakeTensorMode, example_of

_WRAPPERS: Final = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def rehearsed_doubt(program: ExportedProgram, checked: Checked, device_type: str) -> str | None:
    """What may be wrong with the program on this kind of device. Only a whole run clears it."""
    if (doubt := find_doubt(checked)) is None:
        return None
    differing: set[str] = set()
    try:
        # Without the device, torch cannot tell which of its kernels it would choose.
        if not torch.get_device_module(device_type).is_available():
            return doubt
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            _Rehearsal(program.graph_module, device_type, differing).run()
    except Exception:  # It needs data, or a view has failed.
        return doubt
    return find_doubt(checked, differing)


class _Rehearsal(torch.fx.Interpreter):
    """Runs a graph on fakes of `device`, at the sizes that it was traced with."""

    def __init__(self, module: Any, device: str, differing: set[str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._device = device
        self._differing = differing

    def run_node(self, node: Any) -> Any:
        if node.op in ("get_attr", "output"):
            return super().run_node(node)
        traced = node.meta.get("val")
        if node.op == "placeholder":
            return pytree.tree_map(self._like, traced)
        args, kwargs = pytree.tree_map(self._moved, self.fetch_args_kwargs_from_env(node))
        graphs = [at for at, arg in enumerate(args) if isinstance(arg, torch.fx.GraphModule)]
        if node.target is torch.ops.aten.roll.default and not args[0].is_contiguous():
            raise NotImplementedError("A fake's roll is contiguous, and a real one is not")
        if not graphs:
            result = node.target(*args, **kwargs)
        elif node.target.__name__ in _WRAPPERS:
            module, *operands = args[graphs[0] :]
            inputs = dict(zip(module.graph.nodes, operands, strict=False))
            result = _Rehearsal(module, self._device, self._differing).run(initial_env=inputs)
        else:
            raise NotImplementedError(f"Which way {node.name} goes depends on data")
        if isinstance(result, torch.Tensor) and _layout(result) != _layout(traced):
            self._differing.add(node.name)
        return result

    def _moved(self, value: Any) -> Any:
        return self._device if isinstance(value, torch.device) and value.type == "meta" else value

    def _like(self, traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return example_of(traced)
        sizes, strides = (list(map(example_of, part)) for part in (traced.shape, traced.stride()))
        device = self._moved(traced.device)
        return torch.empty_strided(sizes, strides, dtype=traced.dtype, device=device)


def _layout(tensor: torch.Tensor) -> list[Any]:
    """List its strides, but for those of size 1, which nothing steps along."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [example_of(stride) for size, stride in pairs if example_of(size) != 1]
