"""One method of a script as an exported program."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from pt2kit.compat.pytrees import pytree
from pt2kit.torchscript.builtins import whole
from pt2kit.torchscript.calls import MethodCalls, ScriptCall, size_in
from pt2kit.torchscript.interpreter import ScriptInterpreter
from pt2kit.torchscript.model import ScriptModel
from pt2kit.torchscript.stand_ins import real_operator
from pt2kit.torchscript.state import NewForm, ScriptState
from pt2kit.torchscript.tracer import Tracer, Untraceable, untraceable


class ExportedMethod(NamedTuple):
    program: ExportedProgram
    calls: MethodCalls
    #: The symbol of each dynamic size, and what the trace has assumed of them at which line.
    symbols: list[Any]
    assumptions: dict[Any, str]
    #: The last line that has a part in the result.
    last_line: str

    def line_against(self, call: ScriptCall) -> str:
        """The line that is to blame if the program fails this call."""
        sizes = (size_in(call.leaves, size) for size in self.calls.dynamic)
        values = dict(zip(self.symbols, sizes, strict=True))
        broken = (line for expr, line in self.assumptions.items() if expr.subs(values) == False)  # noqa: E712
        return next(broken, self.last_line)


class Strategy(NamedTuple):
    """What to leave out of a graph when the two sides of a test do not fit in one."""

    #: Follow only the sample's side of a test of sizes, and refuse other calls.
    guards_sizes: bool = False
    #: Give each value of the state's numbers a form of its own.
    lists_numbers: bool = False


def export_methods(
    model: ScriptModel, methods: list[MethodCalls], strategy: Strategy
) -> dict[str, ExportedMethod]:
    """Export methods on one state."""
    defaults = [model.named(calls.completed({}), "default") for calls in methods]
    model = copy.copy(model)  # It gets the buffers of this strategy.
    state = ScriptState(model, strategy.lists_numbers)
    while True:
        state.add_buffers()
        try:
            pairs = zip(methods, defaults, strict=True)
            return {
                calls.method: _export(model, state, calls, own, strategy.guards_sizes)
                for calls, own in pairs
            }
        except NewForm:
            continue


def _export(
    model: ScriptModel, state: ScriptState, calls: MethodCalls, defaults: Any, guards_sizes: bool
) -> ExportedMethod:
    module = model.new_module()
    symbols: list[Any] = []
    tracers = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(calls.names, args, strict=False)) | kwargs
        sizes = [size_in(pytree.tree_leaves(given), size) for size in calls.dynamic]
        symbols[:] = [size.node.expr for size in sizes]

        def refuse_fixed_sizes() -> None:
            for size, number in zip(calls.dynamic, sizes, strict=True):
                if number.node.expr.is_number:
                    reason = f"it fixes {calls.describe(size)} at {number}, which is to be dynamic"
                    raise Untraceable(reason)

        tracers.append(tracer := Tracer(sizes, guards_sizes))
        interpreter = ScriptInterpreter(model, module, tracer, refuse_fixed_sizes)

        def call() -> Any:
            # Mapping also copies the lists, which the script may change.
            values = pytree.tree_map(interpreter.live, defaults | given)
            return interpreter.call(calls.method, list(values.values()))

        try:
            result = state.run(interpreter, call)
        except RuntimeError as error:  # If torch saw this, it would print the graph so far.
            raise untraceable(error, "it", tracer.line) from error
        tracer.refuse_stale([result, given, *module.buffers()])
        pytree.tree_map(whole, result, is_leaf=lambda part: isinstance(part, list))
        return result

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in calls.names])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    module.forward = forward
    sample = calls.sample()
    args, kwargs = calls.arguments(sample.leaves)
    shapes: list[Any] = [{} if isinstance(one, torch.Tensor) else None for one in sample.leaves]
    for leaf, dim in calls.dynamic:
        shapes[leaf] = Dim.AUTO if dim is None else shapes[leaf] | {dim: Dim.AUTO}
    positional, by_name = calls.arguments(shapes)
    dynamic_shapes = dict(zip(calls.names, positional, strict=False)) | by_name
    try:
        with torch.no_grad():
            program = torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes or None, strict=False
            )
    except NewForm:
        raise
    except Exception as error:
        raise untraceable(error, "it", tracers[-1].line if tracers else "") from error
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.target = real_operator(node.target)
            node.meta.pop("stack_trace", None)  # It is this file's.
        graph_module.recompile()
    return ExportedMethod(program, calls, symbols, tracers[-1].assumptions, tracers[-1].line)
