"""The insides of ``ExportedProgram.module()`` and of the graph module that it returns.

torch's own ``_unlift`` imports dynamo and sympy, so it is imported only where it is called.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from pickle import PicklingError
from types import FrameType, SimpleNamespace
from typing import Any, Final, NoReturn

import torch
from torch import fx
from torch.fx.graph import _Namespace, _PyTreeCodeGen, _PyTreeInfo
from torch.fx.graph_module import _copy_attr
from torch.fx.traceback import NodeSource, NodeSourceAction

from pt2kit.compat import import_module
from pt2kit.compat.pytrees import pytree, tree_children

GUARDS: Final = "_guards_fn"
#: torch leaves the guards out if the path of any caller's file has one of these in it.
_CALLERS_WITHOUT_GUARDS: Final = ("executorch", "torchao", "modai", "on_device_ai")


def is_called_by_a_client_without_guards() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not any(part in frame.f_code.co_filename for part in _CALLERS_WITHOUT_GUARDS):
        frame = frame.f_back
    return frame is not None


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def name_giver(graph: fx.Graph) -> Callable[[str], str]:
    """What ``create_node`` makes of a name. Each is given out once."""
    create = graph._graph_namespace.create_name
    return lambda name: create(name, None)


def attribute_node_name(graph: fx.Graph, path: str) -> str:
    return graph._target_to_str(path)


def take_trees(graph: fx.Graph, names: list[str], in_spec: Any, out_spec: Any) -> None:
    """Have the generated code flatten its arguments and rebuild its results."""
    graph._codegen = _PyTreeCodeGen(_PyTreeInfo(names, in_spec, out_spec))


def install_graph(module: fx.GraphModule, graph: fx.Graph) -> None:
    """``module.graph = graph``, for nodes whose names came from `name_giver`.

    FX would name them all again for the code, which only a clash with one of its globals needs.
    """

    def python_code(root_module: str, **options: Any) -> Any:
        code = graph._python_code(root_module, others := _Namespace(), **options)
        if graph._graph_namespace._used_names.isdisjoint(others._used_names):
            return code
        return fx.Graph.python_code(graph, root_module, **options)

    graph.python_code = python_code
    try:
        module.graph = graph
    finally:
        del graph.python_code


def copy_attribute(source: torch.nn.Module, target: torch.nn.Module, path: str) -> None:
    _copy_attr(source, target, path)


def wrap_conversions(module: fx.GraphModule, wrap: Callable[[Any], Any]) -> None:
    """Have ``to``, ``to_empty`` and their relatives pass their function through `wrap` first."""

    def apply(self: fx.GraphModule, fn: Any, recurse: bool = True) -> fx.GraphModule:
        return torch.nn.Module._apply(self, wrap(fn), recurse)

    type(module)._apply = apply  # Each graph module has a class of its own.


def provenance(node: SimpleNamespace | None, is_replaced: bool = False) -> list[Any]:
    """The ``from_node`` of a copy of `node`, or of what unlifting put in its place."""
    if is_replaced:
        actions = [NodeSourceAction.CREATE, NodeSourceAction.REPLACE]
        return [NodeSource(node, "ExportedProgram.module().unlift()", actions)]
    return [NodeSource(node, "ExportedProgram.module()", NodeSourceAction.CREATE)]


def require(condition: Any, message: str) -> None:
    torch._assert(condition, message)


class GuardsFn(torch.nn.Module):
    """Its instance is given a ``forward``. Nothing uses its result, but no pass may drop it."""

    def __init__(self, forward: Callable[..., None]) -> None:
        super().__init__()
        self.forward, self._is_impure = forward, True


def torchs_guards(
    program: Any, inputs: Sequence[fx.Node], paths: Sequence[Any], signature: inspect.Signature
) -> torch.nn.Module:
    """The guards as torch works them out, from the example values of `inputs`."""
    unlift, traced = import_module("torch.export._unlift"), program._guards_code
    if hasattr(unlift, "_force_gm_signature_match"):
        traced = unlift._force_ep_signature_match(traced, paths)
        traced = unlift._force_gm_signature_match(traced, signature)
    implied = unlift._get_input_guards_for_graph(inputs, program.range_constraints, paths)
    return unlift._convert_guards_code_to_fn([*implied, *traced], paths)


class CallCheck:
    """The pre-hook. It passes a call of the right structure, and leaves any other to torch's."""

    def __init__(self) -> None:
        # As for torch's hook: dynamo may inline it, but must not compile it as a frame of its own.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(self.__call__.__code__, frames._FrameExecStrategy(skip, skip))

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling() or not _passes(module, args, kwargs):
            from torch.export._unlift import _check_input_constraints_pre_hook

            _check_input_constraints_pre_hook(module, args, kwargs)

    def __eq__(self, other: object) -> bool:
        """``torch.export`` runs no hooks, but makes this check if it finds its own among them."""
        name = getattr(other, "__name__", None)
        return type(other) is CallCheck or name == "_check_input_constraints_pre_hook"

    def __hash__(self) -> int:
        return hash(CallCheck)

    def __deepcopy__(self, memo: object) -> CallCheck:
        return self

    def __reduce__(self) -> NoReturn:
        raise PicklingError(
            "What module() returns cannot be pickled, with pt2kit or without. Load the archive in "
            "each process, or use pt2kit.load_module, whose modules can be."
        )


def _passes(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not module.validate_inputs:
        return True
    keywords = tree_children(module._in_spec)[1].context
    if GUARDS not in module._modules or kwargs.keys() != set(keywords):
        return False
    ordered = {keyword: kwargs[keyword] for keyword in keywords}
    return pytree.tree_structure((args, ordered)) == module._in_spec
