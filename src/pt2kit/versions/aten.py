"""What is known of ATen's operators without torch: which each target has, and what they do.

``scripts/operator_table.py`` makes the tables from real releases. In ``operators.json``,
``stable`` lists the overloads that every target has with the same arguments. ``changed`` gives
the others' arguments from each release on, with ``=`` after those that have a default, or null
while the overload is absent. ``aliasing.json`` groups overloads by their `Aliasing`, and
``tags.json`` lists those that some release tags as ``nondeterministic_seeded``.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from importlib import resources
from typing import Any, NamedTuple

import msgspec

from pt2kit.errors import quote
from pt2kit.schema.arguments import ATEN
from pt2kit.versions.releases import NEWEST, Release, nearest_release


@functools.cache
def _table(name: str) -> dict[str, Any]:
    return msgspec.json.decode(
        resources.files("pt2kit.versions").joinpath(f"{name}.json").read_bytes()
    )


def operator_problem(target: str, given: Collection[str] | None, release: Release) -> str | None:
    """What `release` lacks for a call with the named arguments, if anything."""
    if not target.startswith(ATEN):
        return None
    operator = target.removeprefix(ATEN)
    name, _, overload = operator.partition(".")
    if overload in _table("operators")["stable"].get(name, "").split():
        return None
    signature = None
    for since, text in _table("operators")["changed"].get(operator, {}).items():
        if nearest_release(since).number <= release.number:
            signature = text
    if signature is None:
        return f"operator {quote('aten.' + operator)}"
    if given is None:
        return None
    # A reader skips an argument that it does not know, and so would compute something else.
    known = signature.replace("=", "").split()
    if unknown := [argument for argument in given if argument not in known]:
        return f"the argument {quote(unknown[0])}"
    required = (argument for argument in signature.split() if not argument.endswith("="))
    if missing := [argument for argument in required if argument not in given]:
        return f"a call without the argument {quote(missing[0])}"
    return None


class Aliasing(NamedTuple):
    """The arguments that an operator writes to, and those that its results may be views of."""

    writes: tuple[str, ...] = ()
    returns: tuple[str, ...] = ()


def aliasing_of_schema(schema: Any) -> Aliasing:
    """What a ``torch.FunctionSchema`` declares."""
    marked = [argument for argument in schema.arguments if argument.alias_info is not None]
    has_views = any(result.alias_info is not None for result in schema.returns)
    writes = tuple(argument.name for argument in marked if argument.alias_info.is_write)
    return Aliasing(writes, tuple(argument.name for argument in marked) if has_views else ())


def aliasing_of(target: str) -> Aliasing | None:
    """Look up an ATen operator that the newest release has. Return None for any other target."""
    if not target.startswith(ATEN) or operator_problem(target, None, NEWEST):
        return None
    return _aliasing_by_operator().get(target.removeprefix(ATEN), Aliasing())


def is_seeded(target: str) -> bool:
    """Tell whether `target` is an ATen operator that may draw from a random generator."""
    return target.removeprefix(ATEN) in _seeded()


@functools.cache
def _seeded() -> frozenset[str]:
    return frozenset(_table("tags")["nondeterministic_seeded"].split())


@functools.cache
def _aliasing_by_operator() -> dict[str, Aliasing]:
    found: dict[str, Aliasing] = {}
    for key, operators in _table("aliasing").items():
        writes, _, returns = key.partition(";")
        aliasing = Aliasing(tuple(writes.split()), tuple(returns.split()))
        found |= dict.fromkeys(operators.split(), aliasing)
    return found
