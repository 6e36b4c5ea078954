"""What a checked program knows: its labelled signature, and the weights that it writes to."""

import io

import msgspec
import pytest
import torch
from safety import specimens as s
from support import export, saved
from versions.corpus import all_cases

from pt2kit.archive import reader
from pt2kit.checks.program import check_model
from pt2kit.versions.aten import aliasing_of, aliasing_of_schema

F = torch.nn.functional


@torch.library.custom_op("pt2kit_checks::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def checked(data):
    with reader.Reader(io.BytesIO(data)) as opened:
        return opened.program("model")


def test_inputs_and_outputs_have_the_labels_that_a_person_would_write():
    program = checked(s.saved(s.varied()))
    labels = ["batch['rows']", "pair.left", "pair.right", "mode", "gain"]
    assert [given.label for given in program.user_inputs] == labels
    assert [output.label for output in program.outputs] == ["output['sum']", "output['right']"]
    assert program.weight_inputs["inner.weight"].kind == "parameter"


def test_checks_leave_their_input_as_it_was(monkeypatch):
    seen = []

    def watched(model, *args):
        before = msgspec.json.encode(model.program)
        found = check_model(model, *args)
        seen.append(msgspec.json.encode(model.program) == before)
        return found

    monkeypatch.setattr(reader, "check_model", watched)
    for case in all_cases()[::4]:
        with reader.Reader(case.path, trust=reader.Trust(True)) as opened:
            for name in opened.program_names:
                opened.program(name)
    assert len(seen) > 100 and all(seen)


def without_grad(m, x):
    with torch.no_grad():
        m.a.mul_(2)
    return x + m.b


WRITERS = {
    "nothing": (lambda m, x: x + m.a + m.b, ""),
    "a copy": (lambda m, x: m.a.clone().add_(x), ""),
    "the input": (lambda m, x: x.add_(m.a), ""),
    "in place": (lambda m, x: m.a.add_(x) + m.b, "a"),
    "a view": (lambda m, x: m.a.view(2, 2).t()[0].add_(1) + m.b[:2], "a"),
    "a piece": (lambda m, x: m.b.split(2)[1].add_(1) + m.a[:2], "b"),
    "an index": (lambda m, x: m.a.index_copy_(0, torch.tensor([1]), m.b[:1]) + x, "a"),
    "an undeclared view": (lambda m, x: m.a.type_as(x).add_(x), "a"),
    "a list": (lambda m, x: (torch._foreach_add_([m.a, m.b], 1), x + 1)[1], "ab"),
    "a subgraph": (without_grad, "a"),
    "statistics": (lambda m, x: F.batch_norm(x.expand(2, 4), m.a, m.b, training=True), "ab"),
    "fixed statistics": (lambda m, x: F.batch_norm(x.expand(2, 4), m.a, m.b), ""),
    "a custom operator": (lambda m, x: (bump(m.a), x + m.b)[1], "a"),
}


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(("function", "names"), WRITERS.values(), ids=WRITERS)
def test_written_weights_are_those_that_a_call_changes(function, names, decomposed):
    buffers = {"a": torch.ones(4), "b": torch.full((4,), 2.0)}
    program = export(function, torch.arange(4.0), buffers=buffers)
    program = program.run_decompositions() if decomposed else program
    assert checked(saved(program)).written == set(names)
    before = {name: buffer.clone() for name, buffer in program.state_dict.items()}
    (module := program.module())(torch.arange(4.0))
    assert {n for n, b in module.state_dict().items() if not b.equal(before[n])} == set(names)


def test_a_weight_that_shares_written_memory_is_written():
    whole = torch.zeros(8)
    buffers = {"a": whole[:4], "b": whole[2:6], "c": torch.ones(4)}
    program = export(lambda m, x: m.a.add_(x) + m.c, torch.ones(4), buffers=buffers)
    assert checked(saved(program)).written == {"a", "b"}


def test_the_table_of_aliasing_agrees_with_the_running_torch():
    schemas = (one for one in torch._C._jit_get_all_schemas() if one.name.startswith("aten::"))
    compared = 0
    for schema in schemas:
        known = aliasing_of(f"torch.ops.aten.{schema.name[6:]}.{schema.overload_name or 'default'}")
        if known is not None:
            declared, compared = aliasing_of_schema(schema), compared + 1
            assert set(declared.writes) <= set(known.writes), schema
            assert set(declared.returns) <= set(known.returns), schema
    assert compared > 3000
