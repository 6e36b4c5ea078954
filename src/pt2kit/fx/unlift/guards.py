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
from pt2kit.checks.signature import Input
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.unlifting import require
from pt2kit.schema.arguments import variant
from pt2kit.schema.program import SymInt, TensorMeta
from pt2kit.syntax.sizes import Linear, enforced_minimum, is_unbacked, linear_form

#: An input that was not found, text that needs escapes, and the functions of torch's shape code.
_FOR_TORCH = re.compile(r'\bL\[|["\\]|IsNonOverlappingAndDense|cast_symbool')
_STARRED = re.compile(r"(.+)_([0-9]+)")


class _NeedsTorch(Exception):
    pass


def guard_function(
    checked: Checked, traced: Sequence[str], paths: Sequence[Any]
) -> Callable[..., None] | None:
    """A function of the flat inputs. `traced` are the program's own guards, which we printed."""
    sources = [f"L{pytree.keystr(path)}" for path in paths]
    if len(sources) != len(checked.user_inputs):
        return None
    try:
        guards = [*_implied_guards(checked, sources), *traced]
    except _NeedsTorch:
        return None
    leaves = {source: leaf for leaf, source in enumerate(sources)}
    leaves = dict(_other_spellings(paths)) | leaves
    shown = [path[0].key + pytree.keystr(path[1:]) for path in paths]
    pattern = re.compile("|".join(map(re.escape, sorted(leaves, key=len, reverse=True))))
    lines = ["def _(*args):"]
    for guard in guards:
        test = pattern.sub(lambda found: f"args[{leaves[found[0]]}]", guard)
        text = pattern.sub(lambda found: shown[leaves[found[0]]], guard)
        if _FOR_TORCH.search(test) or _FOR_TORCH.search(text):
            return None
        message = f"Guard failed: {ast.unparse(ast.parse(text, mode='eval'))}"
        lines.append(f"    require({test}, {message!r})")
    scope: dict[str, Any] = {"require": require, "math": math, "torch": torch, "inf": math.inf}
    # dynamo would skip a function whose file is "<string>", and so lose the guards.
    exec(compile("\n".join([*lines, "    return"]), "<guards>", "exec"), scope)
    return scope["_"]


def _other_spellings(paths: Sequence[Any]) -> Iterator[tuple[str, int]]:
    """A tracer may name an input by its place among all, or as an item of ``*args``."""
    for leaf, path in enumerate(paths):
        yield f"L['flat_args'][{leaf}]", leaf
        if starred := _STARRED.fullmatch(path[0].key):
            yield f"L['{starred[1]}'][{starred[2]}]{pytree.keystr(path[1:])}", leaf


def _implied_guards(checked: Checked, sources: Sequence[str]) -> Iterator[str]:
    """That constants and fixed sizes are as exported, and other sizes in range and consistent."""
    ranges = {linear_form(size): (low, high) for size, low, high in checked.ranges}
    first_seen: dict[Linear, str] = {}
    roots: collections.Counter[str] = collections.Counter()
    for given, source in zip(checked.user_inputs, sources, strict=True):
        if given.kind == "constant_input":
            yield from _constant_guard(given, source)
            continue
        for size, place in _sizes(checked, given, source):
            if size.as_expr is None:
                yield f"{place} == {size.as_int}"
                continue
            line = linear_form(checked.size_of(size))
            if line is None or None in ranges or is_unbacked(line.symbol):
                raise _NeedsTorch
            if line not in ranges:
                continue
            roots[line.symbol] += 1
            if line in first_seen:
                yield f"{place} == {first_seen[line]}"
                continue
            first_seen[line], (low, high) = place, ranges[line]
            yield from [f"{place} >= {low}"] * (enforced_minimum(low) is not None)
            yield from [f"{place} <= {high}"] * (high is not None)
    # Sizes that share a root which is no size itself are tied by an equation that sympy prints.
    if any(count > 1 and Linear(root, 1, 0) not in first_seen for root, count in roots.items()):
        raise _NeedsTorch


def _sizes(checked: Checked, given: Input, source: str) -> list[tuple[SymInt, str]]:
    notes, meta = checked.graph.notes, given.description
    if isinstance(meta, SymInt):
        return [(meta, source)]
    if not isinstance(meta, TensorMeta) or (notes and "val" in notes.values.get(given.name, {})):
        raise _NeedsTorch
    return [(size, f"{source}.size()[{dim}]") for dim, size in enumerate(meta.sizes)]


def _constant_guard(given: Input, source: str) -> Iterator[str]:
    kind, value = variant(given.arg)
    if kind in ("as_int", "as_bool"):
        yield f"{source} == {value}"
    elif kind == "as_float" and math.isfinite(float(value)):
        yield f"{source} == {float(value)}"
    elif kind == "as_string":
        yield f"{source} == {value!r}"
    elif kind != "as_none":
        raise _NeedsTorch
