"""The builtins of a plan compute what Python does, or fail."""

import itertools
import math
import operator

import pytest
import torch
from cpp.building import needs_cpp
from hypothesis import given, settings
from syntax.test_guards import GUARDS, LEAVES, parsed

from pt2kit.plans import lowering
from pt2kit.plans.encoding import Code, RoutineWriter
from pt2kit.plans.guard_steps import add_guard
from pt2kit.plans.schedule import first_registers
from pt2kit.runtime.cpp_library import native_classes
from pt2kit.syntax import guards
from pt2kit.syntax.expressions import Expr

pytestmark = needs_cpp
INTS = [0, 1, -1, 2, -2, 3, 7, -7, 62, 63, 64, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), True, False]
FLOATS = [0.0, -0.0, 0.1, 0.5, -0.5, 1.5, 2.5, -2.675, 3.0, 1e-320, 2.0**53, 2.0**63, -1e308]
NUMBERS = [*INTS, *FLOATS, math.inf, -math.inf, math.nan]
_TWO = "add sub mul truediv floordiv mod pow eq ne lt le gt ge and_ or_ xor lshift rshift"
_MATH = "trunc floor ceil isnan isinf sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan"
FUNCTIONS = {
    **{name.rstrip("_"): (getattr(operator, name), 2) for name in _TWO.split()},
    **{name.rstrip("_"): (getattr(operator, name), 1) for name in ("neg", "pos", "abs", "not_")},
    **{name: (getattr(math, name), 1) for name in _MATH.split()},
    **{function.__name__: (function, 2) for function in (max, min, torch.sym_max, torch.sym_min)},
    **{function.__name__: (function, 1) for function in (float, round)},
    "invert": (lambda a: ~int(a) if isinstance(a, int) else ~a, 1),
    "round_to_digits": (round, 2),
}


def compiled(count, make):
    writer = RoutineWriter(Code(), count)
    writer.close((make(writer, first_registers(count)),))
    run = native_classes().Runner(writer.code.encoded(), [], 100).run
    return lambda *args: run(list(args))[0][0]


def in_python(name, args):
    """None where it fails, or where C++ is known to have no such number."""
    is_whole = all(isinstance(arg, int) for arg in args)
    if (
        name in ("pow", "lshift")
        and is_whole
        and args[1] > 64
        and args[0] not in (0, *[1, -1] * (name == "pow"))
    ):
        return None
    if name == "round_to_digits" and args[1] < 0:
        return None
    try:
        result = FUNCTIONS[name][0](*args)
    except (ArithmeticError, ValueError, TypeError):
        return None
    is_huge = isinstance(result, int) and not -(2**63) <= result < 2**63
    return None if is_huge or isinstance(result, complex) else result


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_builtin_is_pythons_function(name):
    count, answered = FUNCTIONS[name][1], 0
    ours = compiled(count, lambda writer, slots: writer.builtin(name, *slots))
    for args in itertools.product(NUMBERS, repeat=count):
        want = in_python(name, args)
        try:
            got = ours(*args)
        except (RuntimeError, ValueError, TypeError):
            # Python divides integers exactly, where a double would round them first.
            is_wide = name == "truediv" and any(type(a) is int and abs(a) > 2**53 for a in args)
            assert want is None or is_wide, args
        else:
            assert repr(got) == repr(want), args
            answered += 1
    assert answered >= 10


def test_every_function_of_a_graph_and_of_a_guard_has_its_builtin():
    counts = {"ite": 3, "getitem": 2, "is_dense": 2} | {n: c for n, (_, c) in FUNCTIONS.items()}
    assert set(lowering._BUILTINS.values()) <= counts.keys()
    for name, function in guards.FUNCTIONS.items():
        count = 3 if "ite" in name else 2 if name.endswith(("max", "min", "Indicator")) else 1
        args = (1, 3, 2)[:count]
        tree = Expr("apply", (name, *(Expr("int", (arg,)) for arg in args)))
        ours = compiled(0, lambda writer, _, tree=tree: add_guard(writer, tree, {}))
        assert repr(ours()) == repr(function(*args)), name


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(GUARDS)
def test_a_guard_means_what_python_takes_it_for(text):
    def make(writer, slots):
        return add_guard(writer, tree, dict(enumerate(slots)))

    tree = parsed(text)
    assert repr(compiled(len(LEAVES), make)(*LEAVES)) == repr(guards.evaluate(tree, LEAVES))


@pytest.mark.parametrize("text", ["1 or 1 // 0", "not (0 and 1 // 0)", "1 if 1 else 1 // 0"])
def test_a_branch_that_is_not_taken_cannot_fail(text):
    assert compiled(0, lambda writer, _: add_guard(writer, parsed(text), {}))()
