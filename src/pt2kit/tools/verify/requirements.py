"""What a program asks of the process that loads it, as far as that shows without torch."""

from __future__ import annotations

from typing import Literal

import msgspec

from pt2kit.archive.critical import wording
from pt2kit.checks import Checked
from pt2kit.checks.allowed_operators import (
    FUNCTIONS,
    SAFE_BUILTINS,
    SAFE_HIGHER_ORDER,
    split_operator,
    trust_name,
)
from pt2kit.versions.aten import operator_problem
from pt2kit.versions.releases import RELEASES


class Requirement(msgspec.Struct, frozen=True):
    """Something that only the loading process can settle."""

    kind: Literal["operator", "class", "pt2kit", "native code"]
    """An operator or class to register, a feature that stock torch lacks, or a compiled build."""
    name: str
    place: str
    """The first use."""


def requirements_of(checked: Checked) -> list[Requirement]:
    usage = checked.usage
    operators: dict[str, str] = {}
    for target, place in usage.targets.items():
        if not _every_torch_has(target):
            operators.setdefault(trust_name(target), place)
    return [
        *(Requirement("operator", name, place) for name, place in operators.items()),
        *(Requirement("class", name, place) for name, place in usage.classes.items()),
        *(Requirement("pt2kit", wording(need), "the program") for need in checked.model.needs),
    ]


def _every_torch_has(target: str) -> bool:
    if target in FUNCTIONS or target in SAFE_HIGHER_ORDER or trust_name(target) in SAFE_BUILTINS:
        return True
    parts = split_operator(target)
    if parts is None or parts[0] != "aten":
        return False
    supported = (release for release in RELEASES if release.layout == "raw")
    return not any(operator_problem(target, None, release) for release in supported)
