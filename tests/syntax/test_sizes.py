import pytest
import sympy
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pt2kit.errors import CorruptArchiveError
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.syntax.sizes import (
    Linear,
    is_unbacked,
    linear_form,
    normal_form,
    parse_size,
    symbols_in,
    to_infix,
    to_srepr,
)

VALUES = {"s0": 7, "s1": 12}
INFIX = st.recursive(
    st.sampled_from([*VALUES, "0", "1", "5"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", "-", "*"]), inner).map(" ".join),
        st.tuples(inner, st.sampled_from(["// 3", "% 4", "**2"])).map("({0[0]}){0[1]}".format),
        inner.map("-({})".format),
    ),
    max_leaves=6,
)


def parsed(text):
    return parse_size(text, DEFAULT_LIMITS, "here")


def value_of(text):
    names = {**VALUES, "Mod": lambda a, b: a % b, "FloorDiv": lambda a, b: a // b}
    return eval(text, names)


@settings(derandomize=True, deadline=None, database=None)
@given(INFIX)
@example("(-1)**2")
@example("s0 + (-1)//3")
def test_infix_text_means_what_python_takes_it_for(text):
    tree = parsed(text)
    assert parsed(to_srepr(tree)) == tree
    assert value_of(to_infix(tree)) == value_of(to_infix(normal_form(tree))) == value_of(text)


def test_sympys_own_text_is_printed_back_unchanged():
    s0, u1 = sympy.Symbol("s0", positive=True, integer=True), sympy.Symbol("u1", integer=True)
    for expression in (
        2 * s0 - u1,
        s0**2 / 3,
        sympy.Max(1, u1) * sympy.Float(1.5, precision=53),
        sympy.Piecewise((s0, sympy.Eq(u1, 1)), (2, True)),
        (s0 > 3) & sympy.Ne(u1, 0),
    ):
        text = sympy.srepr(expression)
        assert to_srepr(parsed(text)) == text


def test_each_symbol_is_listed_once_with_its_kind():
    names = symbols_in(parsed("u0 + s1*zuf2 + s1"))
    assert names == ["u0", "s1", "zuf2"] and list(map(is_unbacked, names)) == [True, False, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1 + s0*2", Linear("s0", 2, 1)), ("s0", Linear("s0", 1, 0)), ("s0*s1", None), ("3", None)],
)
def test_linear_forms(text, expected):
    assert linear_form(parsed(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "s0 +",
        "s0 s1",
        "len(s0)",
        "s0.real",
        "s0[0]",
        "'s0'",
        "Add('s0', 1)",
        "Symbol('a b')",
        "Symbol('s0', cls=True)",
        "Symbol('u12345678901')",
        "Float('1e9999')",
        "Float('1.0', precision=99999)",
        "Rational(1, 0)",
        "Integer(s0)",
        "Mod(s0)",
        "Max()",
        "lambda: 1",
        "s0 if s1 else 2",
        "1" * 401,
        "٣",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(CorruptArchiveError, match="here: cannot accept"):
        parsed(text)
