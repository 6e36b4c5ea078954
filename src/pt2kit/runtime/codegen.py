"""A checked graph to one Python function.

The source holds only numbered names and whole numbers.
Everything else that comes from the archive reaches it as a global.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pt2kit.bridge import compat
from pt2kit.bridge.arguments import ArgumentDecoder, Calls
from pt2kit.errors import UnsupportedError
from pt2kit.runtime.control_flow import IMPLEMENTATIONS
from pt2kit.schema.program import Argument, Graph, Node, NodeReference, Subgraph
from pt2kit.schema.unions import HIGHER_ORDER, result_items, result_of, subgraphs_of, value_name


class NeedsFullPath(UnsupportedError):
    """The program uses something that only torch's own module can run."""


class _Value:
    """A value of the graph. It has a variable from its definition to its last use."""

    __slots__ = ("variable",)

    def __init__(self) -> None:
        self.variable = ""


#: A callable, its arguments, and its result: a value, or values by their paths inside it.
_Step = tuple[Any, tuple[Any, ...], dict[str, Any], _Value | list[tuple[tuple[Any, ...], _Value]]]


def compile_graph(graph: Graph, calls: Calls) -> Callable[..., Any]:
    """A function from the graph's inputs to its outputs, which frees each value after its last use."""
    return _Compiler(graph, calls).function()


class _Compiler(ArgumentDecoder):
    def __init__(self, graph: Graph, calls: Calls) -> None:
        super().__init__(calls)
        self.graph = graph
        self.callables = {name: compat.fastest_call(op) for name, op in calls.operators.items()}
        self.subgraphs: dict[str, Callable[..., Any]] = {}
        self.globals: dict[str, Any] = {}
        self.global_names: dict[Any, str] = {}
        self.free: list[str] = []
        self.count = 0
        self.last_used: list[str] = []

    def missing(self, name: str) -> Any:
        raise KeyError(name)  # The checks have seen every name defined.

    def subgraph(self, subgraph: Subgraph) -> Any:
        if subgraph.name not in self.subgraphs:
            self.subgraphs[subgraph.name] = compile_graph(subgraph.graph, self.calls)
        return self.subgraphs[subgraph.name]

    def attribute(self, name: str, value: Any) -> Any:
        return value

    def whole_node(self, reference: NodeReference) -> Any:
        return self.argument(reference.value)

    def function(self) -> Callable[..., Any]:
        graph = self.graph
        inputs = [_Value() for _ in graph.inputs]
        self.values.update(zip(map(value_name, graph.inputs), inputs, strict=True))  # type: ignore[arg-type]
        steps = [self.step(node) for node in graph.nodes]
        outputs = [self.argument(arg) for arg in graph.outputs]
        # Backwards, the first use that is met is the last one to run.
        lines = [
            f"return {self.text(outputs[0] if graph.is_single_tensor_return else tuple(outputs))}"
        ]
        lines += map(self.line, reversed(steps))
        parameters = ",".join(value.variable or f"unused{i}" for i, value in enumerate(inputs))
        source = f"def run({parameters}):\n " + "\n ".join(reversed(lines))
        exec(compile(source, "<pt2kit program>", "exec"), self.globals)
        return self.globals.pop("run")

    def step(self, node: Node) -> _Step:
        function = self.callables[node.target]
        if node.target.startswith(HIGHER_ORDER):
            function = self.higher_order(node, function)
        args, kwargs = self.call_arguments(node)
        outputs = node.outputs
        tensor = outputs[0].get("as_tensor") if len(outputs) == 1 else None
        if tensor is not None and node.is_hop_single_tensor_return is None:
            value = self.values[tensor.name] = _Value()
            return function, args, kwargs, value
        parts = self.define(result_of(node), ())
        return function, args, kwargs, parts[0][1] if parts and not parts[0][0] else parts

    def higher_order(self, node: Node, function: Any) -> Any:
        ours, count = IMPLEMENTATIONS.get(node.target, (None, -1))
        takes_keywords = node.target.endswith(("with_effects", "call_torchbind", "hints_wrapper"))
        fits = count in (None, len(node.inputs)) and (
            takes_keywords or self.calls.binding(node).is_direct
        )
        has_subgraph = next(subgraphs_of(node), None) is not None
        if fits and not (has_subgraph and node.target.endswith("with_effects")):
            return ours
        if has_subgraph:
            raise NeedsFullPath(node.target)
        return function

    def define(
        self, result: Argument, path: tuple[Any, ...]
    ) -> list[tuple[tuple[Any, ...], _Value]]:
        if (name := value_name(result)) is not None:
            self.values[name] = _Value()
            return [(path, self.values[name])]
        items = result_items(result) or ()
        return [part for key, item in items for part in self.define(item, (*path, key))]

    def line(self, step: _Step) -> str:
        function, args, kwargs, result = step
        if type(result) is _Value:
            target, rest = result.variable, ""
            if target:
                self.free.append(target)
        else:
            used = [(path, value.variable) for path, value in result if value.variable]  # type: ignore[union-attr]
            self.free += [variable for _, variable in used]
            picks = (
                f";{v}=whole" + "".join(f"[{self.text(key)}]" for key in path) for path, v in used
            )
            target, rest = ("whole", "".join(picks) + ";del whole") if used else ("", "")
        dead = self.last_used = []
        parts = [(type(arg) is _Value and arg.variable) or self.text(arg) for arg in args]
        if kwargs:
            parts.append(f"**{self.text(kwargs)}")
        call = f"{self.global_name(function, id(function))}({','.join(parts)})"
        if target in dead:
            dead.remove(target)  # Assigning the result frees what the variable held.
        release = f";del {','.join(dead)}" if dead else ""
        return f"{target}={call}{release}{rest}" if target else call + release

    def text(self, arg: Any) -> str:
        kind = type(arg)
        if kind is _Value:
            if not arg.variable:
                self.count += 1
                arg.variable = self.free.pop() if self.free else f"v{self.count}"
                self.last_used.append(arg.variable)
            return arg.variable
        if arg is None or kind is bool or (kind is int and abs(arg) < 1 << 64):
            return repr(arg)
        if kind is list or kind is tuple:
            if all([type(item) is int for item in arg]):  # noqa: C419
                return self.global_name(arg, (kind, *arg))
            items = "".join([f"{self.text(item)}," for item in arg])
            return f"[{items}]" if kind is list else f"({items})"
        if kind is dict:
            if not any(
                type(item) in (_Value, list, tuple, dict, slice) for item in (*arg, *arg.values())
            ):
                return self.global_name(arg, id(arg))
            return "{" + ",".join(f"{self.text(k)}:{self.text(v)}" for k, v in arg.items()) + "}"
        if kind is slice:
            return self.global_name(slice, id(slice)) + self.text((arg.start, arg.stop, arg.step))
        return self.global_name(arg, (str, arg) if kind is str else id(arg))

    def global_name(self, value: Any, key: Any) -> str:
        name = self.global_names.get(key)
        if name is None:
            name = self.global_names[key] = f"g{len(self.global_names)}"
            self.globals[name] = value
        return name
