"""Traces the operators that are written in Python, and adds their ATen forms to a program."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, Final, NoReturn

import torch
from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.checks.allowed_operators import trust_name
from pt2kit.compat.dispatcher import OpOverload
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.kernels import assumptions_of, kernel_of, real_tensors, registration_of, trace
from pt2kit.compat.pytrees import pytree
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.fx.branches import check_branches
from pt2kit.fx.decode.example_values import ExampleDecoder
from pt2kit.fx.encode.example_values import ExampleEncoder
from pt2kit.fx.encode.graph import Encoding, GraphEncoder
from pt2kit.limits import TRUST_ALL
from pt2kit.objects.decode.arguments import ArgumentDecoder, Operators
from pt2kit.objects.decode.values import decoder_without_data
from pt2kit.objects.devices import Placement
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.operators import find_operator, operator_name, operator_schema
from pt2kit.objects.origins import device_type_among, needs_python, record_origins
from pt2kit.plans.without_python import call_key, values_among
from pt2kit.schema.arguments import (
    arguments_of,
    description_of,
    label_of_node,
    tensors_among,
    value_name,
    value_tables,
    variant,
)
from pt2kit.schema.program import (
    OBLIVIOUS_SIZES,
    Description,
    Form,
    Graph,
    Node,
    ProgramNotes,
    TensorMeta,
    notes_of,
)
from pt2kit.syntax.sizes import is_unbacked, symbols_in

#: The elements of the largest ``torch.tensor([...])`` that a form spells out.
_LITERAL_ELEMENTS: Final = 256
_REMEDY: Final = Remedy(
    "Write it in torch's operators with no branch on values or sizes, register it in C++ and load "
    "that library before the export, or pass {cpp} and run it from Python.",
    cpp=False,
)


def add_forms(checked: Checked) -> None:
    """Change the notes of a live program. Raise for an operator that cannot be traced."""
    device = device_type_among(checked.usage.devices)
    names = (name for name in checked.usage.targets if not name.startswith("torch.ops.export."))
    found = {name: find_operator(name, TRUST_ALL, checked.model.where) for name in names}
    targets = {name for name, op in found.items() if needs_python(op, device)}
    if not targets:
        return
    tracer = _Tracer(checked, device)
    forms: dict[bytes, Form] = {}
    for graph in checked.graphs():
        for node in (node for node in graph.nodes if node.target in targets):
            if (key := call_key(node, graph)) not in forms:
                forms[key] = tracer.form(node, graph)
    notes_of(checked.model.program).forms = list(forms.values())


class _Tracer(ArgumentDecoder):
    """It traces in a shape environment of its own, so the caller's program learns no guard."""

    def __init__(self, checked: Checked, device: str) -> None:
        decoder = decoder_without_data(Placement(), TRUST_ALL, checked.limits)
        super().__init__(Operators(checked, decoder))
        self.checked = checked
        self.device = device
        self.examples = ExampleDecoder(_with_sizes_from_one(checked), Placement())

    def missing(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("it takes an object")

    subgraph = attribute = missing

    def whole_node(self, reference: Any) -> Any:
        return self.argument(reference.value)

    def form(self, node: Node, graph: Graph) -> Form:
        call = _alone(node, graph)
        try:
            with ordinary_tensors():
                body = self._body(node, call)
                if _steps_of(self._body(node, call)) != _steps_of(body):
                    raise ValueError("two traces of it differ, so it depends on Python's state")
            self._check_results(node, call, body)
        except Exception as error:  # A kernel may raise anything.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UnsupportedError(
                f"{self.checked.model.where}: {label_of_node(node)}: the C++ runtime cannot run "
                f"{quote(trust_name(node.target))}, which is defined in Python and cannot be "
                f"traced: {quote(reason, 300)}.",
                _REMEDY,
            ) from error
        return Form(call, body)

    def _body(self, node: Node, call: Graph) -> Graph:
        op = self.calls.operators[node.target]
        kernel = self._kernel(op)

        def function(*operands: Any) -> list[Any]:
            self.values = dict(zip(map(str, map(value_name, call.inputs)), operands, strict=True))
            args, kwargs = self.call_arguments(node)
            return [one for one in pytree.tree_leaves(kernel(*args, **kwargs)) if one is not None]

        if not (operator_schema(op).returns or operator_schema(op).is_mutable):
            raise ValueError("it has no result, so it is there for what it does in Python")
        replacements = {torch.ops.aten.lift_fresh.default: _spelled_out}
        while True:  # Each round takes apart the operators in Python that the last one met.
            operands = [self._example(description_of(arg, call)) for arg in call.inputs]
            module = trace(function, operands, self.examples.mode, replacements)
            ops = [one.target for one in module.graph.nodes if isinstance(one.target, OpOverload)]
            inner = [one for one in ops if needs_python(one, self.device)]
            if not set(inner) - replacements.keys():
                break
            replacements |= {one: self._kernel(one) for one in inner}
        check_branches(function, module, operands, assumptions_of(self.examples.mode))
        record_origins(self.checked.model.program, map(operator_name, ops), self.device)
        return _encoded(module)

    def _kernel(self, op: Any) -> Callable[..., Any]:
        if re.fullmatch(r"quantized_decomposed::choose_qparams(_symmetric)?\.tensor", op.name()):
            return functools.partial(_choose_qparams, is_symmetric="symmetric" in op.name())
        if not registration_of(op, self.device).has_python_kernel:
            raise ValueError(f"{op.name()} has a schema in Python, and no such kernel")
        return kernel_of(op, self.device)

    def _example(self, description: Description | None) -> Any:
        if description is None:
            self.missing(description)
        if isinstance(description, TensorMeta):
            return self.examples.tensor(replace(description, requires_grad=False))
        return self.examples.number(description)

    def _check_results(self, node: Node, call: Graph, body: Graph) -> None:
        declared = tensors_among(call.outputs, call)
        traced = tensors_among(body.outputs, body)
        if len(body.outputs) != len(call.outputs) or len(declared) != len(traced):
            raise ValueError("its kernel and its fake give different numbers of results")
        for fake, real in zip(declared, traced, strict=True):
            fits = fake.dtype == real.dtype and len(fake.sizes) == len(real.sizes)
            for size, other in zip(fake.sizes, real.sizes, strict=False):
                is_known = not any(map(is_unbacked, symbols_in(self.checked.size_of(size))))
                fits &= not is_known or size.traced == other.traced
            if not fits:
                raise ValueError("its kernel and its fake give different dtypes or sizes")


def _with_sizes_from_one(checked: Checked) -> Checked:
    """Export assumes sizes of 2 and more, and the operator itself would be right for 1 too."""
    names = [symbol for size in checked.sizes.values() for symbol in symbols_in(size)]
    program = replace(checked.model.program, notes=ProgramNotes(values={OBLIVIOUS_SIZES: names}))
    ranges = [one._replace(low=1) if one.low == 2 else one for one in checked.ranges]
    return replace(checked, model=replace(checked.model, program=program), ranges=ranges)


def _alone(node: Node, graph: Graph) -> Graph:
    """Make a graph of one node, which takes its operands and returns its results."""
    inputs = values_among(arguments_of(node))
    outputs = values_among(node.outputs)
    alone = Graph(inputs, outputs, [replace(node, metadata={})], {}, {}, {}, False, {}, {})
    for arg in (*inputs, *outputs):
        if (description := description_of(arg, graph)) is not None:
            value_tables(alone)[variant(arg)[0]][value_name(arg) or ""] = description
    return alone


def _encoded(module: torch.fx.GraphModule) -> Graph:
    for node in list(module.graph.nodes):
        node.meta = {"val": node.meta.get("val")}
        if node.op == "get_attr" and node.users:
            raise ValueError("it reads a tensor that is none of its arguments")
        # Nothing in a form records gradients, so its changes of the grad mode mean nothing.
        if node.op == "get_attr" or operator_name(node.target).endswith("set_grad_enabled"):
            module.graph.erase_node(node)
    examples = ExampleEncoder()
    graph = GraphEncoder(module, Encoding(ValueEncoder(examples.tensor), examples)).encode()
    return replace(graph, notes=None)


def _steps_of(graph: Graph) -> list[object]:
    return [*((node.target, node.inputs) for node in graph.nodes), graph.outputs]


def _spelled_out(literal: torch.Tensor) -> torch.Tensor:
    """Make the result of ``torch.tensor`` from numbers, since a form has no constants."""
    if literal.numel() > _LITERAL_ELEMENTS:
        raise ValueError(f"it makes a tensor of more than {_LITERAL_ELEMENTS} Python numbers")
    with real_tensors():
        numbers = literal.flatten().tolist()
    kind = {"dtype": literal.dtype, "device": literal.device}
    if len(set(map(repr, numbers))) < 2:
        return torch.full(literal.shape, numbers[0] if numbers else 0, **kind)
    flat = torch.stack([torch.full((), number, **kind) for number in numbers])
    return flat.view(literal.shape).clone()  # torch.tensor detaches it in place, as no view can be.


def _choose_qparams(
    x: torch.Tensor, low: int, high: int, eps: float, dtype: torch.dtype, *, is_symmetric: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """PT2E's scale and zero point for a whole tensor. torch's kernel branches on its values."""
    least = x.amin().clamp(max=0).reshape(1)
    most = x.amax().clamp(min=0).reshape(1)
    span = 2 * torch.maximum(-least, most) if is_symmetric else most - least
    scale = (span / (high - low)).float().clamp(min=eps)
    if is_symmetric:
        zero = torch.full_like(scale, 128 if dtype == torch.uint8 else 0)
    else:
        zero = (low - (least / scale).round()).clamp(low, high)
    return scale.double(), zero.long()
