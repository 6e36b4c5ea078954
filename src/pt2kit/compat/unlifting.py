"""The insides of ``ExportedProgram.module()`` and of the graph module that it returns.

torch's own ``_unlift`` imports dynamo and sympy, so it is imported only where it is called.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pickle import PicklingError
from types import FrameType, SimpleNamespace
from typing import Any, Final, NoReturn

import torch
from torch import fx

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private
from pt2kit.compat.pytrees import input_tree, pytree, tree_children

GUARDS: Final = "_guards_fn"
_UNLIFT: Final = "torch.export._unlift"
#: torch leaves the guards out if the path of any caller's file has one of these in it.
_CALLERS_WITHOUT_GUARDS: Final = ("executorch", "torchao", "modai", "on_device_ai")


def is_called_by_a_client_without_guards() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not any(part in frame.f_code.co_filename for part in _CALLERS_WITHOUT_GUARDS):
        frame = frame.f_back
    return frame is not None


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


@needs_private
def name_giver(graph: fx.Graph) -> Callable[[str], str]:
    """What ``create_node`` makes of a name. Each is given out once."""
    create = graph._graph_namespace.create_name
    return lambda name: create(name, None)


@needs_private
def attribute_node_name(graph: fx.Graph, path: str) -> str:
    return graph._target_to_str(path)


@needs_private
def take_trees(graph: fx.Graph, names: list[str], in_spec: Any, out_spec: Any) -> None:
    """Have the generated code flatten its arguments and rebuild its results."""
    info = fx.graph._PyTreeInfo(names, in_spec, out_spec)
    graph.set_codegen(fx.graph._PyTreeCodeGen(info))


@needs_private
def install_graph(module: fx.GraphModule, graph: fx.Graph) -> None:
    """Do ``module.graph = graph``, for nodes whose names came from `name_giver`.

    FX would name them all again for the code, which only a clash with one of its globals needs.
    """

    def python_code(root_module: str, **options: Any) -> Any:
        others = fx.graph._Namespace()
        code = graph._python_code(root_module, others, **options)
        if graph._graph_namespace._used_names.isdisjoint(others._used_names):
            return code
        return fx.Graph.python_code(graph, root_module, **options)

    graph.python_code = python_code
    try:
        module.graph = graph
    finally:
        del graph.python_code


@needs_private
def copy_attribute(source: torch.nn.Module, target: torch.nn.Module, path: str) -> None:
    fx.graph_module._copy_attr(source, target, path)


def wrap_conversions(module: fx.GraphModule, wrap: Callable[[Any], Any]) -> None:
    """Have ``to``, ``to_empty`` and their relatives pass their function through `wrap` first."""

    def apply(self: fx.GraphModule, fn: Any, recurse: bool = True) -> fx.GraphModule:
        return torch.nn.Module._apply(self, wrap(fn), recurse)

    type(module)._apply = apply  # Each graph module has a class of its own.


@needs_private
def provenance(node: SimpleNamespace | None, is_replaced: bool = False) -> list[Any]:
    """The ``from_node`` of a copy of `node`, or of what unlifting put in its place."""
    traceback = import_module("torch.fx.traceback")
    action = traceback.NodeSourceAction
    if is_replaced:
        actions = [action.CREATE, action.REPLACE]
        return [traceback.NodeSource(node, "ExportedProgram.module().unlift()", actions)]
    return [traceback.NodeSource(node, "ExportedProgram.module()", action.CREATE)]


@needs_private
def assertion() -> Callable[[Any, str], None]:
    """What guards call, in a form that torch's tracers keep."""
    return torch._assert


@functools.cache
@needs_private
def guards_see_through_stars() -> bool:
    """Whether torch's ``module()`` finds an input that a guard names as an item of ``*args``.

    Importing the module to ask it would import dynamo, so the names in its code are read.
    """
    spec: Any = importlib.util.find_spec(_UNLIFT)
    return "_force_gm_signature_match" in spec.loader.get_code(_UNLIFT).co_names


class GuardsFn(torch.nn.Module):
    """The submodule that runs the guards. Nothing uses its result, but no pass may drop it."""

    def __init__(self, forward: Callable[..., None]) -> None:
        super().__init__()
        self.forward = forward
        self._is_impure = True


@needs_private
def torchs_guards(
    program: Any, inputs: Sequence[fx.Node], paths: Sequence[Any], signature: inspect.Signature
) -> torch.nn.Module:
    """The guards as torch works them out, from the example values of `inputs`."""
    unlift = import_module(_UNLIFT)
    traced = program._guards_code
    if guards_see_through_stars():
        traced = unlift._force_ep_signature_match(traced, paths)
        traced = unlift._force_gm_signature_match(traced, signature)
    implied = unlift._get_input_guards_for_graph(inputs, program.range_constraints, paths)
    return unlift._convert_guards_code_to_fn([*implied, *traced], paths)


class ModuleHook:
    """The base of our hooks, which copying and pickling the module come across."""

    def __deepcopy__(self, memo: object) -> ModuleHook:
        return self

    def __reduce__(self) -> NoReturn:
        raise PicklingError(
            "What module() returns cannot be pickled, with pt2kit or without. Load the archive in "
            "each process, or use pt2kit.load_module, whose modules can be."
        )


@needs_private
def spare_hooks(*hooks: Callable[..., Any]) -> None:
    """Let dynamo inline these, as it does torch's hook, but never compile one as its own frame."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for hook in hooks:
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))


class CallCheck(ModuleHook):
    """The pre-hook. It passes a call that torch's would, and leaves any other to that."""

    def __init__(self, fits: Callable[[Any, list[Any]], bool] | None) -> None:
        """`fits` says of a module without guards and of flat inputs that they are surely right."""
        self._fits = fits
        spare_hooks(self.__call__)

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling() or not self._passes(module, args, kwargs):
            _torchs_call_check()(module, args, kwargs)

    def _passes(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not module.validate_inputs:
            return True
        expected = input_tree(module)
        keywords = tree_children(expected)[1].context
        if kwargs.keys() != set(keywords):
            return False
        ordered = {keyword: kwargs[keyword] for keyword in keywords}
        leaves, found = pytree.tree_flatten((args, ordered))
        if found != expected:
            return False
        return hasattr(module, GUARDS) or (self._fits is not None and self._fits(module, leaves))

    def __eq__(self, other: object) -> bool:
        """Pass for torch's own hook, since ``torch.export`` makes this check if it finds that."""
        name = getattr(other, "__name__", None)
        return type(other) is CallCheck or name == "_check_input_constraints_pre_hook"

    def __hash__(self) -> int:
        return hash(CallCheck)


@needs_private
def _torchs_call_check() -> Callable[..., None]:
    from torch.export._unlift import _check_input_constraints_pre_hook

    return _check_input_constraints_pre_hook
