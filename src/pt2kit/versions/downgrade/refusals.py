"""The operators and forms of call that a target cannot hold. `features.gaps` judges the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from pt2kit.errors import quote
from pt2kit.versions import json_graph as g
from pt2kit.versions.aten import operator_problem
from pt2kit.versions.features import NEVER, refusal
from pt2kit.versions.json_graph import Json
from pt2kit.versions.releases import RELEASES, Release, Version

#: Each with the first release that has a node for it.
BITWISE: Final = {"_operator.and_": (2, 7), "_operator.or_": (2, 8)}
_ENUM_IN_CONTEXT: Final = r"{\"__enum__\":"
_UNBACKED: Final = re.compile(r"'((?:u|zuf)\d+)'")


def refuse_unreadable(program: Json, release: Release) -> None:
    for place, what, since in _problems(program, release):
        raise refusal(f"{place}: torch {release.name} cannot read {what}.", since)


class _Problem(NamedTuple):
    place: str
    what: str
    since: Version  #: The first later release that can hold it.


def _problems(program: Json, release: Release) -> Iterator[_Problem]:
    if release.number < (2, 9):
        for guard in program.get("guards_code", ()):
            yield _Problem(f"guard {quote(guard)}", "guards", (2, 9))
    if release.number < (2, 8):
        yield from _enum_keys(program)
    if release.number < (2, 7):
        yield from _input_containers(program)
    for graph in g.graphs(program):
        if release.number == (2, 7):
            yield from _unbacked_beside_subgraph(graph)
        yield from _graph_edges(graph, release)
        for node in graph["nodes"]:
            for what, since in (*_conventions(node), *_operators(node, release)):
                if release.number < since:
                    yield _Problem(g.label_of_json_node(node), what, since)


def _input_place(arg: Json) -> str:
    return f"input {quote(next((item[key] for item, key in g.references(arg)), arg))}"


def _graph_edges(graph: Json, release: Release) -> Iterator[_Problem]:
    if release.number >= (2, 7):
        return
    for arg in graph["inputs"]:
        if "as_sym_int" in arg:
            yield _Problem(_input_place(arg), "a dynamic integer as an input", (2, 7))
    for index, arg in enumerate(graph["outputs"]):
        if "as_bool" in arg:
            yield _Problem(f"output {index}", "a constant boolean as an output", (2, 7))


def _input_containers(program: Json) -> Iterator[_Problem]:
    in_spec = program["graph_module"]["module_call_graph"][0]["signature"]["in_spec"]
    for name in ("OrderedDict", "defaultdict", "deque"):
        if f'"collections.{name}"' in in_spec:
            yield _Problem("the program's inputs", f"an input of type {name}", (2, 7))


def _enum_keys(program: Json) -> Iterator[_Problem]:
    for entry in program["graph_module"]["module_call_graph"]:
        owner = f"of {quote(entry['fqn'])}" if entry["fqn"] else "of the program"
        for side, place in (("in_spec", "inputs"), ("out_spec", "outputs")):
            if _ENUM_IN_CONTEXT in (entry.get("signature") or {}).get(side, ""):
                yield _Problem(f"the {place} {owner}", "an enum member as a key", (2, 8))


def _unbacked_in(graph: Json) -> set[str]:
    values = g.objects([list(graph[table].values()) for table in g.VALUE_TABLES])
    return {name for item in values for name in _UNBACKED.findall(item.get("expr_str", ""))}


def _unbacked_beside_subgraph(graph: Json) -> Iterator[_Problem]:
    """2.7 alone expects a graph's first subgraph to bind all of its data-dependent sizes."""
    node = next((node for node in graph["nodes"] if g.subgraphs(node)), None)
    if node is not None and _unbacked_in(graph) - _unbacked_in(g.subgraphs(node)[0]):
        yield _Problem(
            g.label_of_json_node(node), "a subgraph beside a data-dependent size", (2, 8)
        )


def _conventions(node: Json) -> Iterator[tuple[str, Version]]:
    """Shapes of a call that older readers fail on or, worse, take for something else."""
    variants = [g.variant_of(output) for output in node["outputs"]]
    operator = g.higher_order_name(node)
    if variants == ["as_none"] or (operator and not variants):
        yield "a call whose result is None", (2, 7)
    if node["target"] in BITWISE and variants != ["as_sym_bool"]:
        yield "a bitwise operation on integers", BITWISE[node["target"]]
    if operator and len(variants) == 1 and variants[0].startswith("as_sym_"):
        yield "a subgraph whose only result is a number", (2, 8)
    if operator == "invoke_subgraph" and any(
        "as_tensor" not in item["arg"] for item in node["inputs"][2:]
    ):
        yield "operands other than tensors", (2, 8)


def _operators(node: Json, release: Release) -> Iterator[tuple[str, Version]]:
    names = [item["name"] for item in node["inputs"]]
    calls: list[tuple[str, list[str] | None]] = [(node["target"], names)]
    calls += [(i["arg"]["as_operator"], None) for i in node["inputs"] if "as_operator" in i["arg"]]
    for target, given in calls:
        if what := operator_problem(target, given, release):
            later = (row for row in RELEASES if row.number > release.number)
            readers = (row.number for row in later if not operator_problem(target, given, row))
            yield what, next(readers, NEVER)
