import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safety.fuzzing import targets

from pt2kit.errors import CorruptArchiveError
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.syntax.guards import evaluate, guard_text, inputs_in, parse_guards

LEAVES = [torch.empty(6, 4), torch.empty(3, 5).t(), 9, 2, torch.empty(8)[1:]]
L = {
    "x": LEAVES[0],
    "d": {"a": LEAVES[1], "it's": LEAVES[2], 1: LEAVES[3]},
    "batch": SimpleNamespace(ids=LEAVES[4]),
    "flat_args": LEAVES,
}
_ATOMS = (
    "L['x'].size()[0]",
    "L['d']['a'].stride()[1]",
    "L['d'][\"it's\"]",
    "L['batch'].ids.storage_offset()",
    "L['flat_args'][3]",
    *("0", "3", "True"),
)
_OPERATORS = ("+", "-", "*", "&", "|", "^", "==", "!=", "<", ">=", "and", "or")
GUARDS = st.recursive(
    st.sampled_from(_ATOMS),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(_OPERATORS), inner).map(" ".join),
        st.tuples(inner, inner, inner).map("({0[0]} if {0[1]} else {0[2]})".format),
        st.tuples(inner, inner).map("max({0[0]}, {0[1]})".format),
        *(inner.map(form.format) for form in ("-{}", "(not {})", "({}) // 2 % 5", "({}) ** 2")),
        inner.map("math.floor(({}) / 1.5)".format),
    ),
    max_leaves=6,
)


def parsed(text):
    return parse_guards([text], targets.PARAMETERS, DEFAULT_LIMITS, "here")[0]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(GUARDS)
def test_a_guard_means_what_python_takes_it_for(text):
    tree, names = parsed(text), {"L": L, "math": math}
    assert evaluate(tree, LEAVES) == eval(guard_text(tree), names) == eval(text, names)


@pytest.mark.parametrize(
    ("text", "leaf"),
    [("L['x']", 0), ("L['d'][1]", 3), ("L['batch'].ids", 4), ("L['opaque'].any['thing']", None)],
)
def test_an_input_is_found_among_the_leaves(text, leaf):
    (found,) = inputs_in(parsed(f"{text} == 1"))
    assert found.args[1] == leaf and guard_text(found) == text


@pytest.mark.parametrize(
    "text",
    [
        "len(L['x']) == 6",
        "L['x'].sum() > 0",
        "L['x'].__class__ == 1",
        "L['opaque'].__dict__ == 1",
        "L['missing'] == 1",
        "L['d'] == 1",
        "L['d']['b'] == 1",
        "L['d'][L['x']] == 1",
        "L['flat_args'][99] == 1",
        "L == 1",
        "G['x'] == 1",
        "torch.version == 1",
        "math.factorial(3)",
        "max(1, key=abs)",
        "'a' == 'a'",
        "[n for n in L]",
        "(n := 1)",
        "1 == 1 # note",
        "1 == 1; 2",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(CorruptArchiveError, match="here: cannot accept"):
        parsed(text)
