"""Sound programs that cannot be carried to another process are refused as that, by name."""

import io

import plain_programs as p
import pytest
import torch
from safety.editing import Edit
from safety.specimens import LOADERS
from support import export, saved
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
)

import pt2kit
from pt2kit.errors import Pt2Warning, UnsupportedError
from pt2kit.fx.encode.program import ProgramEncoder
from pt2kit.fx.saving import portable_programs


class Kernel:
    """Enough of a Triton kernel for export."""

    arg_names = ("x", "out")


def with_kernel():
    indices = kernel_side_table.add_kernel(Kernel()), kernel_side_table.add_constant_args({})

    def forward(m, x):
        return triton_kernel_wrapper_functional(
            **dict(zip(("kernel_idx", "constant_args_idx"), indices, strict=True)),
            grid=[(1, 1, 1)],
            tma_descriptor_metadata={},
            kwargs={"x": x, "out": torch.empty_like(x)},
            tensors_to_clone=["out"],
        )["out"]

    return export(forward, torch.ones(2))


def test_a_triton_kernel_is_not_saved_by_its_index():
    program = with_kernel()
    with pytest.raises(UnsupportedError, match="node 'triton_kernel.*Triton kernel.*triton_op"):
        saved(program)
    with pytest.warns(Pt2Warning, match="will match no other"):
        assert pt2kit.fingerprint(program) != pt2kit.fingerprint(program)
    with pytest.warns(Pt2Warning, match="Only the build is stored"):
        assert portable_programs({"model": ProgramEncoder().encode("model", program)}) == {}


def assert_unsupported(data, words):
    for load in (load for name, load in LOADERS.items() if name != "convert"):
        with pytest.raises(UnsupportedError, match=words):
            load(io.BytesIO(data), trust=True)
    (finding,) = pt2kit.verify(io.BytesIO(data), trust=True).findings
    assert finding.kind == "unsupported" and words in finding.message


@pytest.mark.parametrize(
    ("target", "name", "words"),
    [
        ("higher_order.triton_kernel_wrapper_mutation", "kernel_idx", "a Triton kernel"),
        ("higher_order.inductor_compiled_code", "func", "compiled code"),
        ("streams.record_event.default", "event_index", "a stream"),
    ],
)
def test_a_stored_index_is_not_followed_even_with_trust(target, name, words):
    data = Edit().add(target, **{name: {"as_int": 0}}).data()
    assert_unsupported(data, words)
    with pt2kit.open(io.BytesIO(data)) as archive:
        assert target in archive.program().operators


@pytest.mark.parametrize(
    ("target", "dialect", "words"),
    [
        ("executorch.exir.dialects.edge.ops.aten.relu.default", "EDGE", "Edge dialect"),
        ("executorch.exir.dialects.edge._ops.aten.relu.default", "EDGE", "Edge dialect"),
        ("torch.ops.higher_order.executorch_call_delegate", "EDGE", "ExecuTorch has lowered"),
        ("vendor.ops.relu", "VENDOR", "the dialect 'VENDOR'"),
    ],
)
def test_a_program_of_another_dialect_is_not_called_damaged(target, dialect, words):
    edit = Edit()
    edit.graph["nodes"].append({**p.node("", p.tensor("x")), "target": target})
    edit.program["verifiers"] = [dialect]
    assert_unsupported(edit.data(), words)


def test_whatever_an_attribute_raises_is_a_refusal():
    class Stubborn:
        def __reduce_ex__(self, protocol):
            raise LookupError("not today")

    program = export(lambda m, x: x + 1, torch.ones(2))
    program.constants["extra"] = Stubborn()
    with pytest.raises(UnsupportedError, match="'extra'.*not today"):
        saved(program)
