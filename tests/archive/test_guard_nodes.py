"""The nodes that stand for a guard must accept exactly the inputs that the guard does."""

import io
import itertools
import math
import operator

import plain_programs as p
import pytest
import torch
from support import graph_json

from pt2kit.archive.guard_nodes import with_guard_nodes
from pt2kit.archive.writer import Writer
from pt2kit.errors import UnsupportedError
from pt2kit.schema.json_io import to_plain
from pt2kit.versions.downgrade.steps import downgrade
from pt2kit.versions.releases import find_release

ROWS, COLUMNS = "L['x'].size()[0]", "L['x'].size()[1]"


def prepare(document, release):
    return to_plain(with_guard_nodes(p.checked(document), release))


def accepts(document, **values):
    def read(arg):
        (value,) = arg.values()
        return values[next(iter(value.values()))] if isinstance(value, dict) else value

    for call in p.top(document)["nodes"]:
        root, _, path = call["target"].partition(".")
        function = operator.attrgetter(path)(torch if root == "torch" else operator)
        operands = list(map(read, p.arguments(call)))
        if call["outputs"]:
            (output,) = call["outputs"][0].values()
            values[output["as_name"]] = function(*operands)
        elif not operands[0]:
            return False
    return True


@pytest.mark.parametrize(
    "guard",
    [
        "(R*C) % 4 == 0",
        "R == 1 + 2*(C // 2)",
        "((R % 2) == 0) == 1",
        "(R < C) == 0 and (C == 2) != 1",
        "2 <= R <= C - 1",
        "R == 3 or (C == 2 and not R > 4)",
        "(R == 3) | (C == 2)",
        "max(1, R - C, 0) != min(R, 2)",
        "abs(R - C) ** 2 < 4",
        "math.floor((R - 4) / C) == -1",
        "math.ceil((R - 4) / C) == 0",
        "math.trunc(0.5*torch.sym_float(R - C)) == 0",
        "L['x'].stride()[0] == 3 + L['x'].storage_offset()",
        "R % L['y']",
        "1.0 / (torch.sym_float(R) ** 0.5) >= 0.6",
        "math.trunc(torch._sym_sqrt(torch.sym_float(R * C))) >= 3",
    ],
)
def test_assertions_agree_with_the_guard(guard):
    guard = guard.replace("R", ROWS).replace("C", COLUMNS)
    document = p.program(inputs=["x", {"as_int": 3}], x=p.meta("s0", "s1"), guards=[guard])
    document = downgrade(prepare(document, find_release("2.6")), find_release("2.6"))
    inputs = [torch.empty(shape) for shape in itertools.product(range(1, 7), repeat=2)]
    expected = [
        bool(eval(guard, {"L": {"x": x, "y": 3}, "math": math, "torch": torch})) for x in inputs
    ]
    assert [accepts(document, x=x) for x in inputs] == expected
    assert set(expected) == {True, False}


def test_a_guard_with_no_nodes_is_refused():
    document = p.program(x=p.meta("s0"), guards=[f"math.log2({ROWS}) > 2"])
    with pytest.raises(UnsupportedError, match=r'log2.* Pass target="2.9"'):
        prepare(document, find_release("2.8"))


def test_a_target_that_reads_guards_keeps_them():
    guard = f"{ROWS} != 3"
    writer = Writer(find_release("2.9"), is_explicit=True)
    writer.add_models({"model": p.checked(p.program(x=p.meta("s0"), guards=[guard]))})
    writer.write(file := io.BytesIO())
    document = graph_json(file.getvalue())
    assert (document["guards_code"], p.top(document)["nodes"]) == ([guard], [])


def test_the_range_of_an_integer_input_is_asserted_for_2_7():
    count = {"as_sym_int": {"as_name": "n"}}
    ranges = {"s0": {"min_val": 3, "max_val": 5}}
    document = p.program(inputs=["x", count], x=p.meta("s0"), ranges=ranges)
    p.top(document)["sym_int_values"]["n"] = p.size("s0")
    document = prepare(document, find_release("2.7"))
    assert [n for n in range(8) if accepts(document, x=torch.empty(n), n=n)] == [3, 4, 5]
    assert not accepts(document, x=torch.empty(4), n=5)
    count = len(p.top(document)["nodes"])
    assert len(p.top(prepare(document, find_release("2.7")))["nodes"]) == count


def test_a_program_gains_no_assertions_for_the_release_that_exported_it():
    document = p.program(inputs=["x", "y"], x=p.meta("s0 + s1"), y=p.meta("s0 + s1"))
    assert p.top(prepare(document | {"torch_version": "2.7.1"}, find_release("2.7")))["nodes"] == []
    assert p.top(prepare(document, find_release("2.7")))["nodes"]
