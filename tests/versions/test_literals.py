"""The tensors that torch 2.1 kept inside its graphs."""

import base64
import io

import plain_programs as p
import pytest
import torch
from plain_programs import arguments, node, tensor, tensors

from pt2kit.errors import UnsupportedError
from pt2kit.limits import Limits
from pt2kit.versions.upgrade.torch_2_1 import lift_literals


def body_with(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    body = p.body(node("aten.mul.Tensor", self=tensor("x"), other=tensor("literal"), out="y"))
    body["as_graph"]["graph"]["constants"] = {
        "literal": base64.b64encode(buffer.getvalue()).decode()
    }
    return body


def test_literals_of_both_branches_become_inputs():
    branches = body_with(torch.tensor([1, 2])), body_with(torch.ones(3))
    program = p.program(node("higher_order.cond", tensor("x"), *branches, tensors("x"), out="y"))
    blobs = lift_literals(program, Limits(), "here")

    assert [torch.load(io.BytesIO(blob)).tolist() for blob in blobs.values()] == [[1, 2], [1.0] * 3]
    specs = [s["tensor_constant"] for s in program["graph_module"]["signature"]["input_specs"][:2]]
    assert [spec["tensor_constant_name"] for spec in specs] == list(blobs)
    names = [spec["arg"]["name"] for spec in specs]
    assert p.top(program)["inputs"] == [*map(tensor, names), tensor("x")]
    assert p.top(program)["tensor_values"][names[0]] == p.meta(2, dtype=5)
    _, *branches, operands = arguments(p.first_node(program))
    assert operands == tensors("x", *names)
    for name, graph in zip(names, (b["as_graph"]["graph"] for b in branches), strict=True):
        assert graph["inputs"] == [tensor("x"), *map(tensor, names)]
        assert arguments(graph["nodes"][0])[1] == tensor(name)


def test_a_literal_that_cannot_be_passed_in_is_refused():
    program = p.program(node("higher_order.wrap", body_with(torch.ones(3)), out="y"))
    with pytest.raises(UnsupportedError, match="node 'y'.* literal tensor"):
        lift_literals(program, Limits(), "here")
