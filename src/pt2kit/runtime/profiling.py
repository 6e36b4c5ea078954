"""Where the time of a call goes, step by step."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Final

import msgspec
import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.passes.rewriter import FUSED
from pt2kit.runtime.cpp_library import native_classes
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.runtime.module import call_flat, state_of_module
from pt2kit.runtime.session import Session
from pt2kit.schema.arguments import names_made, subgraphs_of
from pt2kit.schema.program import Node
from pt2kit.syntax.module_stack import NO_MODULE, read_stack
from pt2kit.tools.diff.counterparts import nodes_in_order

_MOST_CALLS: Final = 20
_ENOUGH_SECONDS: Final = 1.0


class StepTime(msgspec.Struct):
    node: str
    operator: str
    #: The path of the innermost module, or an empty string for the model itself.
    module: str
    #: Of a fused step, the operators of the exported nodes that it stands for.
    fuses: list[str]
    seconds: float


class Profile(msgspec.Struct):
    runtime: str
    threads: int
    #: Each time is the least of this many calls.
    calls: int
    exported_nodes: int
    steps: list[StepTime]


def profile(session: Session, name: str, args: Any, kwargs: Any) -> tuple[Profile, list[list[int]]]:
    """Time calls of a model, each on copies of the inputs and from the saved state.

    It also returns, for each step, where its exported nodes stand in `nodes_in_order`.
    """
    module = session[name]
    own = state_of_module(module)
    runtime = own.runtime
    if not isinstance(runtime, GraphRuntime) or not runtime.can_be_timed:
        raise UnsupportedError(
            f"{runtime.where}: it runs as one piece, so there are no steps to time.",
            Remedy("Profile a program with {runtime}.", runtime="fast"),
        )
    leaves = own.signature.check(args, kwargs)

    def call(watched: GraphRuntime | None) -> None:
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, leaves)
        with torch.no_grad():
            call_flat(module, copies, watched)
        session.reset()

    call(None)  # It fills the caches and the tables.
    least = defaultdict[object, float](lambda: math.inf)
    end = time.perf_counter() + _ENOUGH_SECONDS
    calls = 0
    while not calls or (calls < _MOST_CALLS and time.perf_counter() < end):
        calls += 1
        for step, seconds in _timed(runtime, call).items():
            least[step] = min(least[step], seconds)
    places = {id(node.outputs): n for n, node in enumerate(nodes_in_order(runtime.graph))}
    found = Profile(runtime.name, torch.get_num_threads(), calls, len(places), [])
    origins = []
    for node, sources in runtime.steps():
        if (key := _name_of(node) if runtime.runs_in_cpp else id(node)) in least:
            fuses = list(map(_operator_of, sources)) if node.target.startswith(FUSED) else []
            found.steps.append(
                StepTime(
                    _name_of(node), _operator_of(node), _module_of(node), fuses, least.pop(key)
                )
            )
            origins.append(
                [places[id(one.outputs)] for one in sources if id(one.outputs) in places]
            )
    return found, origins


def _timed(runtime: GraphRuntime, call: Callable[[Any], None]) -> dict[Any, float]:
    """Time each step: by the id of its node or, in C++, by its name."""
    if runtime.runs_in_cpp:
        stopwatch = native_classes().Stopwatch()
        try:
            call(None)
        finally:
            found = stopwatch.stop()
        return dict(found)
    seconds = defaultdict[int, float](float)

    def watch(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[id(node)] += time.perf_counter() - start
            return result

        return function if any(subgraphs_of(node)) else timed

    call(runtime.with_watched_steps(watch))
    return seconds


def _name_of(node: Node) -> str:
    return node.name or next(iter(names_made(node)), "")


def _operator_of(node: Node) -> str:
    name = node.target.removeprefix("torch.ops.").removeprefix("aten.")
    return name.rpartition(".")[0] if node.target.startswith("torch.ops.") and "." in name else name


def _module_of(node: Node) -> str:
    entries = read_stack(node.metadata.get("nn_module_stack", ""), ())
    return next((path for _, path, _ in reversed(entries) if path not in NO_MODULE), "")
