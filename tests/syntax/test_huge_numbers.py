"""Short guards and sizes that would take minutes to work out."""

import io
import json

import pytest
import torch
from support import members, mlp, rezipped, saved

import pt2kit
from pt2kit.errors import LimitError
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.syntax.guards import evaluate, parse_guards
from pt2kit.syntax.sizes import parse_size
from pt2kit.syntax.treespec import LEAF


def guard(text):
    text = text.replace("N", "L['x'].size()[0]")
    return parse_guards([text], [("x", LEAF)], DEFAULT_LIMITS, "here")[0]


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9 > 0",
        "1 << 10**10",
        "1 << (1 << 40)",
        "N**N**N",
        "9**9**N",
        "N**99999999",
        "((N**99)**99)**99",
        "9**(9**9 * (N != 64))",
        "N > 0 or 9**9**9",
        "1 if N else max(1, 9**9**9)",
        "9**int(1e9)",
        "9**int(1 / 1e-9)",
        "9**int(1 / 10**-9)",
        "9**int(0.1**-9)",
        "9**math.floor(math.exp(20))",
        "round(1, -1000000000)",
    ],
)
def test_a_guard_that_grows_without_bound_is_refused(text):
    with pytest.raises(LimitError, match="limit on expression size"):
        guard(text)


@pytest.mark.parametrize(
    "text",
    [
        "N**2 + N**3 < 2**63",
        "2**N == 1024",
        "1 << N == 1024",
        "N**N > 0",
        "2**math.ceil(math.log2(torch.sym_float(N))) == 16",
        "2**math.floor(N / 2) == 32",
        "2**math.floor(N**0.5) == 8",
        "torch.sym_float(N)**-0.5 < 1",
        "(N / 3)**200 > 1",
        "round(N / 3, 2) == 3.33",
    ],
)
def test_powers_that_real_programs_have_are_kept(text):
    assert evaluate(guard(text), [torch.empty(10)]) is True


@pytest.mark.parametrize("text", ["9**N", "1 << N"])
def test_a_power_of_a_vast_input_is_not_worked_out(text):
    with pytest.raises(OverflowError):
        evaluate(guard(text), [torch.empty(1 << 23, 0)])


@pytest.mark.parametrize(
    "text", ["s0**s0**s0", "9**9**s0", "((s0**s0)**s0)**s0", "9**floor(OpaqueUnaryFn_exp(20))"]
)
def test_a_tower_in_a_size_is_refused(text):
    with pytest.raises(LimitError, match="limit on expression size"):
        parse_size(text, DEFAULT_LIMITS, "here")


@pytest.mark.parametrize(
    "text", ["2**(s0 + 1)", "(s0 + 1)**s1", "2**CeilToInt(OpaqueUnaryFn_log2(ToFloat(s0)))"]
)
def test_a_power_in_a_size_is_kept(text):
    assert parse_size(text, DEFAULT_LIMITS, "here").op == "Pow"


def test_no_loader_or_plan_gets_as_far_as_the_guard():
    files = members(saved(mlp()))
    program = json.loads(files["models/model.json"]) | {"guards_code": ["9**9**9 > 0"]}
    files.pop("pt2kit/manifest.json", None)
    f = rezipped(files | {"models/model.json": json.dumps(program)})
    for use in (
        pt2kit.load,
        pt2kit.load_module,
        lambda f: pt2kit.convert(f, io.BytesIO(), cpp=True),
    ):
        with pytest.raises(LimitError, match=r"9\*\*9\*\*9"):
            use(f)
    assert [finding.kind for finding in pt2kit.verify(f).findings] == ["limit"]
