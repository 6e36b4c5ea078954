"""A checked graph as a function that torch's native runtime runs.

Its own reader ignores a weight's offset, copies a storage for each view, and knows few
containers. So it gets no weights and no containers: every tensor is passed in on each call.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any, Final, NoReturn

import torch
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.critical import critical_features, wording
from pt2kit.archive.stock_form import lower
from pt2kit.archive.writer import Writer
from pt2kit.checks import Checked
from pt2kit.checks.program import check_model
from pt2kit.compat import running_release
from pt2kit.compat.inductor import load_native
from pt2kit.errors import Pt2Error, UnsupportedError, quote
from pt2kit.limits import TRUST_ALL
from pt2kit.objects.decode.arguments import Operators
from pt2kit.runtime.base import RUN_IN_PYTHON, Runtime
from pt2kit.runtime.graph_runtime import GraphRuntime
from pt2kit.runtime.interpreter import Routine
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import (
    HIGHER_ORDER,
    SYMBOLIC_VARIANTS,
    graphs_in,
    label_of_node,
    leaves_of,
    names_in,
    value_name,
    variant,
)
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_NAME, STRIDED
from pt2kit.schema.model import Model
from pt2kit.schema.program import POSITIONAL, Argument, Device, Graph, NamedArgument, Node, Program
from pt2kit.syntax.treespec import flat_specs

_ZERO: Final = schema.SymInt(None, 0)
_KNOWN_HIGHER_ORDER: Final = (
    "cond",
    "while_loop",
    "call_torchbind",
    "auto_functionalized",
    "auto_functionalized_v2",
)
_OWN: Final = "pt2kit_"
#: Nothing else in a tensor's description is used.
_NOT_ON_CPU: Final = schema.TensorMeta(
    DTYPE_BY_NAME["float32"].code, (), False, Device("meta"), (), _ZERO, STRIDED
)
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class NativeRuntime(GraphRuntime):
    name = "native"
    is_differentiable = False
    traced = Runtime.traced

    def _prepare(self) -> Callable[..., Any]:
        return _NativeGraph(self._checked, self._operators)


class _NativeGraph:
    """A function from a graph's flat inputs to its flat outputs, as a `Routine` is."""

    def __init__(self, checked: Checked, calls: Operators) -> None:
        program, self._where = checked.model.program, checked.model.where
        graph, decoder = program.graph_module.graph, calls.decoder
        for inner in graphs_in(graph):
            for node in inner.nodes:
                calls.binding(node)  # The runtime would pass over an argument it does not know.
        flat = _Flat(program, decoder.placement.map, self._where)
        self._places, self._run = flat.places, _load(flat.program, checked)
        self._returns_one = flat.result_count == 1
        self._arrange = Routine(flat.rest, calls)

    def __call__(self, *inputs: Any) -> Any:
        given = [inputs[place] for place in self._places]
        for at, value in enumerate(given):
            if type(value) in _NUMBER_TYPES:
                given[at] = torch.tensor(value, dtype=_NUMBER_TYPES[type(value)], device="cpu")
        try:
            results = self._run(*given)
        except (RuntimeError, IndexError) as error:
            raise Pt2Error(
                f"{self._where}: the native runtime failed: {_problem(error)}. "
                f"The inputs may be wrong, or it may lack a kernel.",
                RUN_IN_PYTHON,
            ) from error
        return self._arrange(*inputs, *([results] if self._returns_one else results or ()))


def _load(program: Program, original: Checked) -> Callable[..., Any]:
    """The runtime reads only a path, and checks nothing. It is given a file of our own making."""
    where, name, release = original.model.where, paths.DEFAULT_MODEL, running_release()
    model = Model(name, program, objects=dict.fromkeys(original.model.objects), where=where)
    checked = check_model(model, original.limits, TRUST_ALL, schemas={})
    lacking = critical_features(checked, lower(checked, program, release), release)
    for feature, gap in lacking.items():
        problem = f"{gap.place}: the native runtime has no {wording(feature)}"
        raise UnsupportedError(f"{where}: {problem}.", RUN_IN_PYTHON)
    writer = Writer(release, is_explicit=False)
    writer.add_models({name: checked})
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        writer.write(path := os.path.join(folder, "graph.pt2"))
        try:
            return load_native(path, name)
        except (RuntimeError, IndexError, ValueError) as error:
            problem = f"the native runtime cannot load it: {_problem(error)}"
            raise UnsupportedError(f"{where}: {problem}.", RUN_IN_PYTHON) from error


def _problem(error: Exception) -> str:
    return quote(str(error).partition("\nException raised from")[0], 1000)


class _Flat:
    """A program as the plain function that the native runtime is sure to read right."""

    def __init__(self, program: schema.Program, place: DeviceMap, where: str) -> None:
        self._place, self._where = place, where
        whole = program.graph_module.graph
        graph = self._graph(whole)
        #: The places of the inputs that it takes. Numbers go in as tensors.
        self.places = [at for at, arg in enumerate(whole.inputs) if value_name(arg)]
        inputs = [_as_input(whole.inputs[at], graph) for at in self.places]
        given = set(map(value_name, whole.inputs))
        leaves = {value_name(leaf): leaf for arg in whole.outputs for leaf in leaves_of(arg)}
        results = [leaf for name, leaf in leaves.items() if name and name not in given]
        #: It returns the values that the caller does not have, each once.
        self.result_count = len(results)
        #: From all the inputs, followed by those results, to the program's own outputs.
        self.rest = replace(whole, inputs=whole.inputs + results, nodes=[])
        graph = replace(graph, inputs=inputs, outputs=list(map(_as_output, results)))
        signature = schema.Signature(
            [{"user_input": schema.UserValue(arg)} for arg in graph.inputs],
            [{"user_output": schema.UserValue(arg)} for arg in graph.outputs],
        )
        call = schema.CallSignature([], [], *flat_specs(len(graph.inputs), len(graph.outputs)))
        module = schema.GraphModule(graph, signature, [schema.CallEntry("", call)])
        self.program = replace(program, graph_module=module, guards_code=[], notes=None)

    def _graph(self, graph: Graph) -> Graph:
        nodes = [new for node in graph.nodes for new in self._nodes(node)]
        # Where tensors are described as on the CPU, it takes kernels of its own for torch's. Some
        # ignore strides: ``x[:, ::2] * 2`` is wrong, and an expanded `x` corrupts the heap.
        elsewhere = dict.fromkeys(graph.tensor_values, _NOT_ON_CPU)
        graph = replace(graph, nodes=nodes, tensor_values=elsewhere, notes=None)
        added = (name for name in sorted(names_in(graph)) if name.startswith(_OWN))
        graph.sym_int_values = dict.fromkeys(added, _ZERO) | graph.sym_int_values
        return graph

    def _nodes(self, node: Node) -> list[Node]:
        operator = node.target.removeprefix(HIGHER_ORDER)
        if operator != node.target and operator not in _KNOWN_HIGHER_ORDER:
            self._refuse(node, f"has no {operator}")
        if any("as_string_to_argument" in named.arg for named in node.inputs):
            self._refuse(node, "would pass None for a dict")
        node = self._place.with_texts(node)
        inputs = [replace(named, arg=self._argument(named.arg)) for named in node.inputs]
        node = replace(node, inputs=inputs, metadata={})
        if operator in ("_operator.floordiv", "_operator.mod"):
            return _rounding_down(node)
        takes_float = any(variant(named.arg)[0].endswith("float") for named in inputs)
        if operator == "_operator.pow" and "as_sym_float" in node.outputs[0] and not takes_float:
            self._refuse(node, "would round a power of integers to an integer")
        return [node]

    def _argument(self, arg: Argument) -> Argument:
        if "as_device" in arg:
            return {"as_device": self._place(arg["as_device"])}
        if "as_graph" in arg:
            return {"as_graph": replace(arg["as_graph"], graph=self._graph(arg["as_graph"].graph))}
        return arg

    def _refuse(self, node: Node, problem: str) -> NoReturn:
        problem = f"{label_of_node(node)}: the native runtime {problem}"
        raise UnsupportedError(f"{self._where}: {problem}.", RUN_IN_PYTHON)


def _as_input(arg: Argument, graph: Graph) -> Argument:
    if variant(arg)[0] not in SYMBOLIC_VARIANTS:
        return arg
    tensor: Argument = {"as_tensor": schema.Name(f"{_OWN}{value_name(arg)}")}
    graph.tensor_values[tensor["as_tensor"].name] = _NOT_ON_CPU
    inputs = [NamedArgument("self", tensor, POSITIONAL)]
    graph.nodes.insert(0, Node("torch.ops.aten._local_scalar_dense.default", inputs, [arg], {}))
    return tensor


def _as_output(arg: Argument) -> Argument:
    """The runtime refuses a float or boolean output, but returns one that is declared an int."""
    return _integer(value_name(arg) or "") if variant(arg)[0] in SYMBOLIC_VARIANTS else arg


def _rounding_down(node: Node) -> list[Node]:
    """Python's ``//`` or ``%`` in terms of the native runtime's, which round toward zero."""
    (a, b), nodes = (named.arg for named in node.inputs), list[Node]()

    def apply(operator: str, left: Argument, right: Argument) -> Argument:
        result = _integer(f"{_OWN}{len(nodes)}_{value_name(node.outputs[0])}")
        inputs = [NamedArgument("a", left, POSITIONAL), NamedArgument("b", right, POSITIONAL)]
        nodes.append(Node(f"_operator.{operator}", inputs, [result], {}))
        return result

    remainder = apply("mod", apply("add", apply("mod", a, b), b), b)
    if node.target == "_operator.floordiv":
        apply("floordiv", apply("sub", a, remainder), b)
    return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs)]


def _integer(name: str) -> Argument:
    return {"as_sym_int": {"as_name": name}}
