"""Upgrade steps for the tree specs that describe a program's inputs and outputs."""

from __future__ import annotations

import json
from collections.abc import Iterator

from pt2kit.versions.graphs import Json


def _branch(type_name: str, context: str, children: list[Json]) -> Json:
    return {"type": f"builtins.{type_name}", "context": context, "children_spec": children}


def root_call_signature(program: Json) -> None:
    """Move 2.1's ``call_spec`` into the call graph, always as ``(args, kwargs)``."""
    module = program["graph_module"]
    specs = module.pop("call_spec")
    protocol, tree = json.loads(specs["in_spec"])
    if not _has_keywords(tree):
        tree = _branch("tuple", "null", [tree, _branch("dict", "[]", [])])
    signature = {
        "inputs": [],
        "outputs": [],
        "in_spec": json.dumps([protocol, tree]),
        "out_spec": specs["out_spec"],
    }
    others = [entry for entry in module["module_call_graph"] if entry["fqn"]]
    module["module_call_graph"] = [{"fqn": "", "signature": signature}, *others]


def _has_keywords(tree: Json) -> bool:
    """2.1 could not tell ``f(*a, **k)`` from ``f(a, k)`` either. The first is far more common."""
    children = tree["children_spec"]
    if [child["type"] for child in children] != ["builtins.tuple", "builtins.dict"]:
        return False
    keys = json.loads(children[1]["context"])
    return bool(keys) and all(isinstance(key, str) and key.isidentifier() for key in keys)


def _branches(program: Json) -> Iterator[Json]:
    """Every node of every tree spec. Edits are written back."""
    for entry in program["graph_module"]["module_call_graph"]:
        signature = entry.get("signature")
        for side in ("in_spec", "out_spec") if signature else ():
            protocol, tree = json.loads(signature[side])
            pending = [tree]
            while pending:
                branch = pending.pop()
                yield branch
                pending += reversed(branch["children_spec"])
            signature[side] = json.dumps([protocol, tree])


def dataclass_contexts(program: Json) -> None:
    """``[type, fields, none_fields]`` becomes the text of the last two."""
    for branch in _branches(program):
        match branch["context"]:
            case [str(), list() as fields, list() as none_fields]:
                branch["context"] = json.dumps([fields, none_fields])


def namedtuple_names(program: Json) -> None:
    """A namedtuple that was described inline is named, and its fields are listed apart."""
    table = program["graph_module"].setdefault("treespec_namedtuple_fields", {})
    names: dict[tuple[str, ...], str] = {}
    for branch in _branches(program):
        context = branch["context"]
        if branch["type"] == "collections.namedtuple" and isinstance(context, dict):
            name, fields = context["class_name"], context["fields"]
            if (name, *fields) not in names:
                # Classes of one name are told apart by a prefix, as modules would do.
                unique = f"variant{len(table)}.{name}" if name in table else name
                names[(name, *fields)] = unique
                table[unique] = {"field_names": fields}
            branch["context"] = names[(name, *fields)]
