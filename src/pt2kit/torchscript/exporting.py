"""One method of a script as an exported program."""

from __future__ import annotations

import bisect
import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import is_check, size_oblivious
from pt2kit.torchscript.builtins import whole
from pt2kit.torchscript.calls import DynamicSize, MethodCalls, ScriptCall, size_in
from pt2kit.torchscript.interpreter import ScriptInterpreter
from pt2kit.torchscript.model import ScriptModel
from pt2kit.torchscript.stand_ins import real_operator
from pt2kit.torchscript.state import NewForm, ScriptState
from pt2kit.torchscript.tracer import Tracer, Untraceable, untraceable

#: A bound on a size is looked for up to here.
_LARGEST: Final = 1 << 24


class ExportedMethod(NamedTuple):
    program: ExportedProgram
    calls: MethodCalls
    #: The symbol of each dynamic size, and what the trace has assumed of them at which line.
    symbols: list[Any]
    assumptions: dict[Any, str]
    #: The last line that has a part in the result.
    last_line: str

    def _values(self, call: ScriptCall) -> dict[Any, int]:
        sizes = (size_in(call.leaves, size) for size in self.calls.dynamic)
        return dict(zip(self.symbols, sizes, strict=True))

    def broken_by(self, call: ScriptCall) -> Any:
        """The first assumption that does not hold for this call, or None."""
        values = self._values(call)
        return next((expr for expr in self.assumptions if _is_false(expr, values)), None)

    def text(self, assumption: Any) -> str:
        pairs = zip(self.symbols, self.calls.dynamic, strict=True)
        names = {symbol: type(symbol)(self.calls.describe(size)) for symbol, size in pairs}
        named = assumption.xreplace(names)
        return f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)

    def past_bounds(self) -> Iterator[tuple[list[DynamicSize], int, Any]]:
        """Each group of sizes with a value that just breaks an assumption, and that assumption."""
        values = self._values(self.calls.sample())
        for group in self.calls.groups().values():
            symbols = [self.symbols[self.calls.dynamic.index(size)] for size in group]
            for expr in self.assumptions:
                if not expr.free_symbols.isdisjoint(symbols):
                    yield from ((group, one, expr) for one in _bounds(expr, values, symbols))


def _is_false(expr: Any, values: dict[Any, int]) -> bool:
    try:
        return expr.subs(values) == False  # noqa: E712
    except ZeroDivisionError:
        return True


def _bounds(expr: Any, values: dict[Any, int], symbols: list[Any]) -> set[int]:
    """The values of `symbols` for which `expr` fails that are nearest to the sample's."""

    def fails(test: Any, number: int) -> bool:
        return _is_false(test, values | dict.fromkeys(symbols, number))

    start = values[symbols[0]]
    monotonic = expr
    if getattr(expr, "rel_op", "") == "!=":  # It fails where its sides cross.
        is_above = _is_false(expr.lhs < expr.rhs, values)
        monotonic = expr.lhs > expr.rhs if is_above else expr.lhs < expr.rhs
    found = set()
    is_past = functools.partial(fails, monotonic)
    for numbers in range(start + 1, _LARGEST), range(start - 1, 2, -1):
        if numbers and is_past(numbers[-1]):
            found.add(numbers[bisect.bisect_left(numbers, True, key=is_past)])
    # A test of remainders fails at a number that it names, or next to the sample.
    found = found or {abs(int(atom)) for atom in expr.atoms() if atom.is_Integer}
    return {number for number in found if number > 2 and fails(expr, number)}


class Strategy(NamedTuple):
    """What to leave out of a graph when the two sides of a test do not fit in one."""

    #: Follow only the sample's side of a test of sizes, and refuse other calls.
    guards_sizes: bool = False
    #: Give each value of the state's numbers a form of its own.
    lists_numbers: bool = False
    #: Make no guard of whether a computed size is 1, and trace as if it were not.
    ignores_ones: bool = False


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
                calls.method: _export(model, state, calls, own, strategy) for calls, own in pairs
            }
        except NewForm:
            continue


def _export(
    model: ScriptModel, state: ScriptState, calls: MethodCalls, defaults: Any, strategy: Strategy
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

        tracers.append(tracer := Tracer(given, sizes, strategy.guards_sizes))
        interpreter = ScriptInterpreter(model, module, tracer, refuse_fixed_sizes)

        def call() -> Any:
            # Mapping also copies the lists, which the script may change.
            values = pytree.tree_map(interpreter.live, defaults | given)
            return interpreter.call(calls.method, list(values.values()))

        try:
            result = state.run(interpreter, call)
        except RuntimeError as error:  # If torch saw this, it would print the graph so far.
            raise untraceable(error, "it", tracer.line) from error
        tracer.refuse_stale([result, given, *module.buffers(), *module.parameters()])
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
        with torch.no_grad(), size_oblivious(strategy.ignores_ones):
            program = torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes or None, strict=False
            )
    except NewForm:
        raise
    except Exception as error:
        raise untraceable(error, "it", tracers[-1].line if tracers else "") from error
    checks = tracers[-1].checks.items()
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.target = real_operator(node.target)
            for expr, line in checks if is_check(node) else ():
                if f" {expr} on node" in node.args[1]:
                    node.update_arg(
                        1, f"the program needs {expr} of sizes that data gives ({line})"
                    )
            node.meta.pop("stack_trace", None)  # It is this file's.
        graph_module.recompile()
    return ExportedMethod(program, calls, symbols, tracers[-1].assumptions, tracers[-1].line)
