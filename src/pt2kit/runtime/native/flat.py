"""A program as the plain function that the native runtime is sure to read right.

Its own reader ignores a weight's offset, copies a storage for each view, and knows few
containers. So it gets no weights and no containers: every tensor is passed in on each call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NoReturn

from msgspec.structs import replace

from pt2kit.archive.builds.inference import flat_specs
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema import program as schema
from pt2kit.schema.codes import DTYPE_BY_NAME, STRIDED
from pt2kit.schema.program import POSITIONAL, Argument, Device, Graph, NamedArgument, Node
from pt2kit.schema.unions import HIGHER_ORDER, SYMBOLIC_ARMS, arm, leaves_of, value_name

REMEDY: Final = 'Load it with runtime="python".'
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
    DTYPE_BY_NAME["float32"].code, (), False, Device("meta"), (), schema.SymInt(None, 0), STRIDED
)


class Flat:
    def __init__(
        self, program: schema.Program, place: Callable[[Device], Device], where: str
    ) -> None:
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
        return replace(graph, nodes=nodes, tensor_values=elsewhere, notes=None)

    def _nodes(self, node: Node) -> list[Node]:
        operator = node.target.removeprefix(HIGHER_ORDER)
        if operator != node.target and operator not in _KNOWN_HIGHER_ORDER:
            self._refuse(node, f"has no {operator}")
        if any("as_string_to_argument" in named.arg for named in node.inputs):
            self._refuse(node, "would pass None for a dict")
        inputs = [replace(named, arg=self._argument(named.arg)) for named in node.inputs]
        node = replace(node, inputs=inputs, metadata={})
        if operator in ("_operator.floordiv", "_operator.mod"):
            return _rounding_down(node)
        takes_float = any(arm(named.arg)[0].endswith("float") for named in inputs)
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
        raise UnsupportedError(
            f"{self._where}: node {quote(node.name or node.target)}: the native runtime "
            f"{problem}. {REMEDY}"
        )


def _as_input(arg: Argument, graph: Graph) -> Argument:
    if arm(arg)[0] not in SYMBOLIC_ARMS:
        return arg
    tensor: Argument = {"as_tensor": schema.Name(f"{_OWN}{value_name(arg)}")}
    inputs = [NamedArgument("self", tensor, POSITIONAL)]
    graph.nodes.insert(0, Node("torch.ops.aten._local_scalar_dense.default", inputs, [arg], {}))
    return tensor


def _as_output(arg: Argument) -> Argument:
    """It takes only integers for numbers, but goes by the name and returns what it finds."""
    return _integer(value_name(arg) or "") if arm(arg)[0] in SYMBOLIC_ARMS else arg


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
