"""The downgrade steps, in order. No step adds or moves a node."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Final, NamedTuple

from pt2kit.errors import quote, warn
from pt2kit.versions import json_graph as g
from pt2kit.versions.downgrade import refusals
from pt2kit.versions.json_graph import Json
from pt2kit.versions.releases import Release, Version, nearest_release

_PARENTHESES: Final = re.compile(r"\([^()]*\)")


def none_for_no_result(program: Json) -> None:
    """The verifier wants a value for every higher-order call, and an empty list gives none."""
    for node in g.nodes(program):
        if g.higher_order_name(node) and not node["outputs"]:
            node["outputs"] = [{"as_none": True}]


def token_only_effects(program: Json) -> None:
    """``module()`` fails if a node picks the None that follows an effect's token."""
    for _, node in g.calls_to(program, "with_effects"):
        if list(node["outputs"][1:]) == [{"as_none": True}]:
            node["outputs"] = [node["outputs"][0]]
            node["is_hop_single_tensor_return"] = False


def drop_newer_fields(program: Json) -> None:
    """Readers before 2.9 fail on a key that they do not know."""
    program.pop("guards_code", None)  # Empty, or the write was refused.
    for node in g.nodes(program):
        node.pop("name", None)


def plain_optional_tensors(program: Json) -> None:
    for node in g.nodes(program):
        for arg in (*node["outputs"], *(item["arg"] for item in node["inputs"])):
            arg.update(arg.pop("as_optional_tensor", {}))


def older_functions(program: Json) -> None:
    """Spell `trunc`, and the logic of booleans, with functions that 2.6 already had."""
    for node in g.nodes(program):
        if node["target"] == "math.trunc":
            node["target"], node["inputs"][0]["name"] = "torch.sym_int", "a"
        elif node["target"] in refusals.BITWISE and "as_sym_bool" in node["outputs"][0]:
            left, right = node["inputs"]
            choice = (left, right, left) if node["target"].endswith("and_") else (left, left, right)
            node["target"] = "torch.sym_ite"
            node["inputs"] = [{**item, "name": n} for n, item in zip("btf", choice, strict=True)]


def listed_subgraph_operands(program: Json) -> None:
    for _, node in g.calls_to(program, "invoke_subgraph"):
        operands = g.gather([item["arg"] for item in node["inputs"][2:]])
        node["inputs"] = [*node["inputs"][:2], g.positional(operands)]


def scan_axis_arguments(program: Json) -> None:
    for _, node in g.calls_to(program, "scan"):
        forwards = g.positional({"as_int": 0}), g.positional({"as_bool": False})
        node["inputs"] = [*node["inputs"][:3], *forwards, *node["inputs"][3:]]


def unflagged_results(program: Json) -> None:
    """Without the flag, a tuple of one tensor is a list of one."""
    for node in g.nodes(program):
        is_bare = node.pop("is_hop_single_tensor_return", None)
        variants = [g.variant_of(output) for output in node["outputs"]]
        if g.higher_order_name(node) and not is_bare and variants == ["as_tensor"]:
            node["outputs"] = [g.gather(node["outputs"])]


def drop_kinds_and_fields(program: Json) -> None:
    program["graph_module"].pop("treespec_namedtuple_fields", None)
    for node in g.nodes(program):
        for item in node["inputs"]:
            item.pop("kind", None)


def bare_floats(program: Json) -> None:
    for item in g.objects(program["graph_module"]):
        if item.get("as_float") in ("Infinity", "-Infinity", "NaN"):
            item["as_float"] = float(item["as_float"])
        elif isinstance(item.get("as_floats"), (list, tuple)):
            item["as_floats"] = [float(value) for value in item["as_floats"]]


def splittable_module_stacks(program: Json) -> None:
    """2.6 fails on a comma in square brackets, which later releases step over."""
    for node in g.nodes(program):
        text = node["metadata"].get("nn_module_stack", "")
        if "[" in text or "(" in text:
            entries = (_PARENTHESES.sub("", entry) for entry in text.split(";"))
            if any(entry.count(",") != 2 or "(" in entry for entry in entries):
                del node["metadata"]["nn_module_stack"]


class _Downgrade(NamedTuple):
    before: Version  #: The first release that does not need the step.
    apply: Callable[[Json], None]


STEPS: Final = (
    _Downgrade((2, 16), none_for_no_result),
    _Downgrade((2, 10), token_only_effects),
    _Downgrade((2, 9), drop_newer_fields),
    _Downgrade((2, 8), plain_optional_tensors),
    _Downgrade((2, 8), older_functions),
    _Downgrade((2, 8), listed_subgraph_operands),
    _Downgrade((2, 7), scan_axis_arguments),
    _Downgrade((2, 7), unflagged_results),
    _Downgrade((2, 7), drop_kinds_and_fields),
    _Downgrade((2, 7), bare_floats),
    _Downgrade((2, 7), splittable_module_stacks),
)


def _warn_of_bare_namedtuples(program: Json) -> None:
    """Stock torch finds the class by its registered name, which was not saved before 2.4."""
    names = list(program["graph_module"].get("treespec_namedtuple_fields", ()))
    if names and nearest_release(program["torch_version"]).number < (2, 4):
        warn(
            f"torch.export.load will find the namedtuples {quote(names)} only if they are "
            "registered under exactly these names.",
            "To record the names that you use, register them, then call pt2kit.load and "
            "pt2kit.save instead of converting.",
        )


def downgrade(program: Json, release: Release) -> Json:
    refusals.refuse_unreadable(program, release)
    _warn_of_bare_namedtuples(program)
    for step in STEPS:
        if release.number < step.before:
            step.apply(program)
    program["schema_version"] = {"major": release.schema[0], "minor": release.schema[1]}
    return program
