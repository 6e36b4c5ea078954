"""Which ATen operators and arguments each target has, from ``operators.json``.

``scripts/operator_table.py`` makes that file from real releases. ``stable`` lists the overloads
that every target has with the same arguments. ``changed`` gives the others' arguments from each
release on, with ``=`` after those that have a default, or null while the overload is absent.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection
from importlib import resources
from typing import Any, Final

from pt2kit.errors import quote
from pt2kit.versions.releases import Release, nearest_release

_ATEN: Final = "torch.ops.aten."


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(resources.files("pt2kit.versions").joinpath("operators.json").read_bytes())


def operator_problem(target: str, given: Collection[str] | None, release: Release) -> str | None:
    """What `release` lacks for a call with the named arguments, if anything."""
    if not target.startswith(_ATEN):
        return None
    operator = target.removeprefix(_ATEN)
    name, _, overload = operator.partition(".")
    if overload in _table()["stable"].get(name, "").split():
        return None
    signature = None
    for since, text in _table()["changed"].get(operator, {}).items():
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
