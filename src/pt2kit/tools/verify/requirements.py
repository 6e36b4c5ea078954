"""What a model asks of the process that loads it, as far as that shows without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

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
from pt2kit.container import read_all
from pt2kit.limits import Limits
from pt2kit.schema import json_io
from pt2kit.schema.origins import origins_of
from pt2kit.versions.aten import operator_problem
from pt2kit.versions.releases import RELEASES

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild

_CODE = "the compiled code"
_CODE_SUFFIXES = (".so", ".pyd", ".cpp")


class Requirement(msgspec.Struct, frozen=True):
    """Names something that only the loading process can settle."""

    kind: Literal["operator", "class", "pt2kit", "native code"]
    """An operator or class to register, a feature that torch lacks, or compiled code."""
    name: str
    """Its name, as ``trust`` takes it."""
    place: str
    """The first use."""
    origin: str = ""
    """Where an operator came from, if the save recorded it, or the platform of a library."""


def requirements_of(checked: Checked) -> list[Requirement]:
    usage = checked.usage
    origins = origins_of(checked.model)
    operators: dict[str, tuple[str, str]] = {}
    for target, place in usage.targets.items():
        if not _every_torch_has(target):
            operators.setdefault(trust_name(target), (place, str(origins.get(target, ""))))
    return [
        *(Requirement("operator", name, *details) for name, details in operators.items()),
        *(Requirement("class", name, place) for name, place in usage.classes.items()),
        *(Requirement("pt2kit", wording(need), "the program") for need in checked.model.needs),
    ]


class _Argument(msgspec.Struct):
    arg: dict[str, Any]


class _Call(msgspec.Struct):
    target: str
    inputs: list[_Argument] = []


class _Fallback(msgspec.Struct):
    node: _Call


class _Fallbacks(msgspec.Struct):
    """The calls that compiled code makes through torch's dispatcher."""

    nodes: list[_Fallback]


def requirements_of_build(build: CheckedBuild, limits: Limits) -> list[Requirement]:
    found = requirements_of(build.signature) if build.signature else []
    # torch's loader looks for the calls under the name of the library or of its source.
    stems = {name.rpartition(".")[0] for name in build.files if name.endswith(_CODE_SUFFIXES)}
    for name in sorted(build.files.keys() & {f"{stem}.json" for stem in stems}):
        limits.enforce("json_bytes", build.files[name].size, where := f"{build.where}/{name}")
        for fallback in json_io.decode(read_all(build.files[name]), _Fallbacks, where).nodes:
            call = fallback.node
            space, _, operator = call.target.partition("::")
            if operator and space != "aten":
                found.append(Requirement("operator", f"{space}::{operator.split('.')[0]}", _CODE))
            for given in call.inputs:
                match given.arg:
                    case {"as_custom_obj": {"class_fqn": str(fqn)}}:
                        found.append(Requirement("class", fqn, _CODE))
    return list(dict.fromkeys(found))


def _every_torch_has(target: str) -> bool:
    if target in FUNCTIONS or target in SAFE_HIGHER_ORDER or trust_name(target) in SAFE_BUILTINS:
        return True
    parts = split_operator(target)
    if parts is None or parts[0] != "aten":
        return False
    supported = (release for release in RELEASES if release.layout == "raw")
    return not any(operator_problem(target, None, release) for release in supported)
