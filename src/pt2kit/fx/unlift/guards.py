"""The module's guards, worked out from the archive's descriptions of its inputs.

They have torch's order and torch's messages. Any that would take sympy are left to torch.
"""

from __future__ import annotations

import ast
import collections
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.unlifting import assertion
from pt2kit.errors import InputError, quote
from pt2kit.fx.decode.metadata import LazyMeta
from pt2kit.fx.unlift.slow_paths import expect
from pt2kit.objects.input_sizes import check_sizes
from pt2kit.plans.expectations import Expectations
from pt2kit.schema.arguments import variant
from pt2kit.schema.program import Argument, SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import is_unbacked, linear_form

#: An input that was not found, text that needs escapes, and the functions of torch's shape code.
_FOR_TORCH = re.compile(r'\bL\[|["\\]|IsNonOverlappingAndDense|cast_symbool')
_STARRED = re.compile(r"(.+)_([0-9]+)")


def guard_function(
    checked: Checked, traced: Sequence[str], paths: Sequence[Any]
) -> Callable[..., None]:
    """Make a function that checks the flat inputs. `traced` are the program's own guards."""
    sources = [f"L{pytree.keystr(path)}" for path in paths]
    expect(len(sources) == len(checked.user_inputs), "the sample inputs do not fit the graph")
    guards = [*_implied_guards(checked, sources), *traced]
    leaves = {source: leaf for leaf, source in enumerate(sources)}
    leaves = dict(_other_spellings(paths)) | leaves
    shown = [path[0].key + pytree.keystr(path[1:]) for path in paths]
    pattern = re.compile("|".join(map(re.escape, sorted(leaves, key=len, reverse=True))))
    lines = ["def _(*args):"]
    for guard in guards:
        test = pattern.sub(lambda found: f"args[{leaves[found[0]]}]", guard)
        text = pattern.sub(lambda found: shown[leaves[found[0]]], guard)
        is_plain = not _FOR_TORCH.search(test) and not _FOR_TORCH.search(text)
        expect(is_plain, f"the guard {quote(guard)} needs torch's own functions or escapes")
        message = f"Guard failed: {ast.unparse(ast.parse(text, mode='eval'))}"
        lines.append(f"    require({test}, {message!r})")
    scope = {"require": assertion(), "math": math, "torch": torch, "inf": math.inf}
    # dynamo would skip a function whose file is "<string>", and so lose the guards.
    exec(compile("\n".join([*lines, "    return"]), "<guards>", "exec"), scope)
    return scope["_"]


def _other_spellings(paths: Sequence[Any]) -> Iterator[tuple[str, int]]:
    """A tracer may name an input by its place among all, or as an item of ``*args``."""
    for leaf, path in enumerate(paths):
        yield f"L['flat_args'][{leaf}]", leaf
        if starred := _STARRED.fullmatch(path[0].key):
            yield f"L['{starred[1]}'][{starred[2]}]{pytree.keystr(path[1:])}", leaf


def _implied_guards(checked: Checked, sources: Sequence[str]) -> list[str]:
    """Print the guards on constants, fixed sizes, ranges and equal sizes, in torch's order."""
    expected = plain_expectations(checked)
    #: Each with its leaf and its dimension, by which torch orders them.
    guards: list[tuple[int, int, str]] = []
    for leaf, arg in expected.constants:
        guards += [(leaf, 0, f"{sources[leaf]} == {text}") for text in _constant_texts(arg)]
    for leaf, _, fixed in expected.tensors:
        guards += [(leaf, dim, f"{sources[leaf]}.size()[{dim}] == {size}") for dim, size in fixed]
    ranged = [size for size in expected.dynamic if size.has_range]
    first_seen: dict[Expr, str] = {}
    for size in ranged:
        place = sources[size.leaf] + ("" if size.dim is None else f".size()[{size.dim}]")
        if size.size in first_seen:
            tests = [f"== {first_seen[size.size]}"]
        else:
            first_seen[size.size] = place
            bounds = {">=": size.low, "<=": size.high}.items()
            tests = [f"{symbol} {bound}" for symbol, bound in bounds if bound is not None]
        guards += [(size.leaf, size.dim or 0, f"{place} {test}") for test in tests]
    roots = {size.key for size in ranged if not size.is_derived}
    uses = collections.Counter(size.key for size in ranged if size.key not in roots)
    expect(max(uses.values(), default=0) < 2, "sizes are tied by an equation that sympy prints")
    return [text for _, _, text in sorted(guards, key=lambda guard: guard[:2])]


def plain_expectations(checked: Checked) -> Expectations:
    """Derive the expectations, or raise `LeftToTorch` if torch would derive more than these."""
    notes = checked.graph.notes
    for given in checked.user_inputs:
        is_subclass = notes is not None and "val" in notes.values.get(given.name, {})
        is_plain = isinstance(given.description, TensorMeta | SymInt) and not is_subclass
        expect(
            is_plain or given.kind == "constant_input",
            f"the input {given.label} is neither a plain tensor, an int nor a constant",
        )
    expected = Expectations(checked)
    for size in expected.dynamic:
        is_linear = size.line is not None and not is_unbacked(size.line.symbol)
        expect(is_linear, f"{size.label} is from a ShapesSpec, or is not linear in one Dim")
    if expected.dynamic:
        are_linear = all(linear_form(bounds.size) for bounds in checked.ranges)
        expect(are_linear, "a range is not linear in one Dim")
    return expected


def _constant_texts(arg: Argument) -> list[str]:
    """Print a constant for its guard. torch has no guard for None."""
    kind, value = variant(arg)
    if kind == "as_none":
        return []
    if kind == "as_float" and math.isfinite(float(value)):
        return [str(float(value))]
    expect(kind in ("as_int", "as_bool", "as_string"), f"an input is fixed to {quote(value)}")
    return [repr(value)]


class QuickCheck:
    """Says, without sympy, that a call would pass torch's check of a module that has no guards."""

    def __init__(self, checked: Checked) -> None:
        self._expected = plain_expectations(checked)
        self._has_ranges = bool(checked.ranges)
        self._constants = {
            leaf: ast.literal_eval(text)
            for leaf, arg in self._expected.constants
            for text in _constant_texts(arg)
        }

    def __call__(self, module: Any, leaves: list[Any]) -> bool:
        # torch's check reads these on each call, so whoever has read them may have changed them.
        tables = [node.meta for node in module.graph.find_nodes(op="placeholder")]
        if len(tables) != len(leaves):
            return False
        if self._has_ranges:
            tables.append(module.range_constraints)
        if any(type(table) is not LazyMeta for table in tables):
            return False
        try:
            check_sizes(self._expected, leaves)
        except InputError:
            return False
        return all(
            type(leaves[leaf]) is type(constant) and leaves[leaf] == constant
            for leaf, constant in self._constants.items()
        )
