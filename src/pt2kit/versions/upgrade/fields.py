"""Upgrade steps for which fields exist, and for how values and tree specs are spelled."""

from __future__ import annotations

import functools
import json
import keyword
import re
from collections.abc import Iterator
from typing import Final

from pt2kit.errors import UnsupportedError
from pt2kit.limits import Limits
from pt2kit.schema.arguments import json_float
from pt2kit.syntax.sizes import parse_size, to_srepr
from pt2kit.syntax.treespec import container_json
from pt2kit.versions.json_graph import (
    VALUE_TABLES,
    Json,
    fresh_names,
    graphs,
    nodes,
    objects,
    variant_of,
)

#: Old releases stood for "unbounded" with numbers near 2**63, and did arithmetic on them.
_UNBOUNDED: Final = 1 << 62
_LITERALS: Final = ("as_none", "as_int", "as_float", "as_string", "as_bool")
_OLD_UNBACKED: Final = re.compile(r"\b[if](?=\d+\b)")


def srepr_sizes(program: Json, limits: Limits, where: str) -> None:
    """Up to 2.5 sizes are infix text, which stock torch misreads.

    Data-dependent integers were ``i<n>`` and floats ``f<n>``. They are now ``u`` and ``zuf``.
    """

    def renamed(text: str) -> str:
        return _OLD_UNBACKED.sub(lambda found: "u" if found[0] == "i" else "zuf", text)

    srepr = functools.cache(lambda text: to_srepr(parse_size(renamed(text), limits, where)))
    for item in objects(program["graph_module"]["graph"]):
        if isinstance(item.get("expr_str"), str):
            item["expr_str"] = srepr(item["expr_str"])
    ranges, program["range_constraints"] = program["range_constraints"], {}
    for key, bounds in ranges.items():
        tree = parse_size(renamed(key), limits, where)
        program["range_constraints"][tree.args[0] if tree.op == "Symbol" else renamed(key)] = bounds


def one_key_unions(program: Json) -> None:
    """2.1 and 2.2 write every variant of a union, all but one of them null."""
    signature = program["graph_module"]["signature"]
    for spec in (*signature.get("input_specs", ()), *signature.get("output_specs", ())):
        for variant in [variant for variant, value in spec.items() if value is None]:
            del spec[variant]
    for item in objects(program):
        for variant in [
            variant for variant, value in item.items() if value is None and variant[:3] == "as_"
        ]:
            del item[variant]


def refuse_inline_objects(program: Json) -> None:
    """Before 2.3 a torchbind object is a bare pickle, with no class to check it against."""
    for node in nodes(program):
        if any("as_custom_obj" in item["arg"] for item in node["inputs"]):
            raise UnsupportedError(
                "the program passes a torchbind object in the form of torch 2.1 or 2.2, which "
                "does not record its class.",
                "Export it again with a later torch.",
            )


def symbolic_offsets(program: Json) -> None:
    for graph in graphs(program):
        for meta in graph["tensor_values"].values():
            if isinstance(meta["storage_offset"], int):
                meta["storage_offset"] = {"as_int": meta["storage_offset"]}


def named_optional_tensors(program: Json) -> None:
    for node in nodes(program):
        for argument in node["inputs"]:
            for item in argument["arg"].get("as_optional_tensors", ()):
                if isinstance(item.get("as_tensor"), str):
                    item["as_tensor"] = {"name": item["as_tensor"]}


def persistent_buffers(program: Json) -> None:
    """Before 2.3 every buffer is in the state dict."""
    for spec in program["graph_module"]["signature"]["input_specs"]:
        if "buffer" in spec:
            spec["buffer"].setdefault("persistent", True)


def verifiers(program: Json) -> None:
    dialect = program.pop("dialect", None)
    program["verifiers"] = program.get("verifiers") or [dialect or "ATEN"]


def true_for_none(program: Json) -> None:
    for item in objects(program["graph_module"]):
        if item.get("as_none") == []:
            item["as_none"] = True


def open_ranges(program: Json) -> None:
    for bounds in program["range_constraints"].values():
        for side, sign in (("min_val", -1), ("max_val", 1)):
            if bounds.get(side) is not None and sign * bounds[side] >= _UNBOUNDED:
                bounds[side] = None


def constant_inputs(program: Json) -> None:
    """Give each literal input a `constant_input` spec, a usable name and its true type."""
    graph = program["graph_module"]["graph"]
    specs = program["graph_module"]["signature"]["input_specs"]
    names = fresh_names(graph, ("self", "torch"))
    for index, spec in enumerate(specs):
        if "user_input" in spec and variant_of(spec["user_input"]["arg"]) in _LITERALS:
            spec["constant_input"] = {"name": "", "value": spec.pop("user_input")["arg"]}
        if constant := spec.get("constant_input"):
            name = constant["name"]
            usable = name.isidentifier() and not keyword.iskeyword(name)
            constant["name"] = names.fresh(name if usable else f"arg{index}_1")
            if isinstance(constant["value"].get("as_int"), bool):
                constant["value"] = {"as_bool": constant["value"]["as_int"]}


def quoted_floats(program: Json) -> None:
    """Up to 2.6 infinities and NaN are bare tokens, which are not JSON."""
    for item in objects(program["graph_module"]):
        if isinstance(item.get("as_float"), float):
            item["as_float"] = _quoted(item["as_float"])
        elif isinstance(item.get("as_floats"), list):
            item["as_floats"] = [_quoted(value) for value in item["as_floats"]]


def _quoted(value: object) -> object:
    return json_float(value) if isinstance(value, float) else value


def empty_fields(program: Json) -> None:
    """Add the fields that a later release introduced, with nothing in them."""
    program.setdefault("guards_code", [])
    program["graph_module"].setdefault("metadata", {})
    program["graph_module"].setdefault("treespec_namedtuple_fields", {})
    for graph in graphs(program):
        graph.setdefault("is_single_tensor_return", False)
        for table in VALUE_TABLES:
            graph.setdefault(table, {})


def root_call_signature(program: Json) -> None:
    """Move 2.1's ``call_spec`` into the call graph, always as ``(args, kwargs)``."""
    module = program["graph_module"]
    specs = module.pop("call_spec")
    protocol, tree = json.loads(specs["in_spec"])
    if not _has_keywords(tree):
        tree = container_json("tuple", [tree, container_json("dict")])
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
