"""Finds what a target release cannot hold, and says where it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from pt2kit.errors import UnsupportedError, quote
from pt2kit.versions import json_graph as g
from pt2kit.versions.aten import operator_problem
from pt2kit.versions.features import first_reader, gaps
from pt2kit.versions.json_graph import Json
from pt2kit.versions.releases import RELEASES, Release, Version

#: Each with the first release that has a node for it.
BITWISE: Final = {"_operator.and_": (2, 7), "_operator.or_": (2, 8)}
_ENUM_IN_CONTEXT: Final = r"{\"__enum__\":"
_UNBACKED: Final = re.compile(r"'((?:u|zuf)\d+)'")
_FUNCTION: Final = re.compile(r"\b(\w+)\(")


class Problem(NamedTuple):
    place: str
    what: str
    since: Version | None  #: The first later release that can hold it.


def refusal(release: Release, problem: Problem) -> UnsupportedError:
    remedy = "Change the model to avoid it, or save without a target."
    if problem.since is not None:
        name = ".".join(map(str, problem.since))
        remedy = f'Pass target="{name}" or later, or change the model to avoid it.'
    return UnsupportedError(
        f"{problem.place}: torch {release.name} cannot read {problem.what}. {remedy}"
    )


def refuse_unreadable(program: Json, release: Release) -> None:
    for problem in _problems(program, release):
        raise refusal(release, problem)


def _problems(program: Json, release: Release) -> Iterator[Problem]:
    if release.number < (2, 9):
        for guard in program.get("guards_code", ()):
            yield Problem(f"guard {quote(guard)}", "guards", (2, 9))
    if release.number < (2, 8):
        yield from _enum_keys(program)
    if release.number < (2, 7):
        yield from _input_containers(program)
    for graph in g.graphs(program):
        if release.number == (2, 7):
            yield from _unbacked_beside_subgraph(graph)
        yield from _unknown_features(graph, release)
        yield from _graph_edges(graph, release)
        for node in graph["nodes"]:
            for what, since in (*_conventions(node), *_operators(node, release)):
                if since is None or release.number < since:
                    yield Problem(g.describe(node), what, since)
    for spec in program["graph_module"]["signature"]["output_specs"]:
        for key, what in gaps(release, variants=spec.keys()).items():
            yield Problem(f"output {quote(spec[key]['arg']['name'])}", what, first_reader(key))


def _gaps_in(part: Any, release: Release) -> dict[str, str]:
    """`gaps` for some nodes, arguments and tensor descriptions, without their subgraphs."""
    variants, dtypes, targets, sizes = set[str](), set[int | str](), set[str](), set[str]()
    for item in g.objects(part, skip=("as_graph", "metadata")):
        if "strides" in item and "dtype" in item:
            dtypes.add(item["dtype"])
            sizes.update(size["as_expr"]["expr_str"] for size in item["sizes"] if "as_expr" in size)
        elif "target" in item and "outputs" in item:
            targets.add(item["target"])
        elif len(item) == 1:
            variants.update(item)
            if "as_scalar_type" in item:
                dtypes.add(item["as_scalar_type"])
    functions = {name for size in sizes for name in _FUNCTION.findall(size)}
    return gaps(release, variants=variants, dtypes=dtypes, targets=targets, functions=functions)


def _unknown_features(graph: Json, release: Release) -> Iterator[Problem]:
    metas = graph["tensor_values"]
    if not _gaps_in(
        [graph["inputs"], graph["nodes"], graph["outputs"], [*metas.values()]], release
    ):
        return
    places = [(_input_place(arg), arg, arg) for arg in graph["inputs"]]
    places += [(g.describe(node), node, node["outputs"]) for node in graph["nodes"]]
    places.append(("the graph's outputs", [graph["outputs"], *metas.values()], ()))
    for place, part, made in places:
        described = [metas.get(item[key]) for item, key in g.references(made)]
        for key, what in _gaps_in([part, described], release).items():
            yield Problem(place, what, first_reader(key))


def _input_place(arg: Json) -> str:
    return f"input {quote(next((item[key] for item, key in g.references(arg)), arg))}"


def _graph_edges(graph: Json, release: Release) -> Iterator[Problem]:
    if release.number >= (2, 7):
        return
    for arg in graph["inputs"]:
        if "as_sym_int" in arg:
            yield Problem(_input_place(arg), "a dynamic integer as an input", (2, 7))
    for index, arg in enumerate(graph["outputs"]):
        if "as_bool" in arg:
            yield Problem(f"output {index}", "a constant boolean as an output", (2, 7))


def _input_containers(program: Json) -> Iterator[Problem]:
    in_spec = program["graph_module"]["module_call_graph"][0]["signature"]["in_spec"]
    for name in ("OrderedDict", "defaultdict", "deque"):
        if f'"collections.{name}"' in in_spec:
            yield Problem("the program's inputs", f"an input of type {name}", (2, 7))


def _enum_keys(program: Json) -> Iterator[Problem]:
    for entry in program["graph_module"]["module_call_graph"]:
        owner = f"of {quote(entry['fqn'])}" if entry["fqn"] else "of the program"
        for side, place in (("in_spec", "inputs"), ("out_spec", "outputs")):
            if _ENUM_IN_CONTEXT in (entry.get("signature") or {}).get(side, ""):
                yield Problem(f"the {place} {owner}", "an enum member as a key", (2, 8))


def _unbacked_in(graph: Json) -> set[str]:
    values = g.objects([list(graph[table].values()) for table in g.VALUE_TABLES])
    return {name for item in values for name in _UNBACKED.findall(item.get("expr_str", ""))}


def _unbacked_beside_subgraph(graph: Json) -> Iterator[Problem]:
    """2.7 alone expects a graph's first subgraph to bind all of its data-dependent sizes."""
    node = next((node for node in graph["nodes"] if g.subgraphs(node)), None)
    if node is not None and _unbacked_in(graph) - _unbacked_in(g.subgraphs(node)[0]):
        yield Problem(g.describe(node), "a subgraph beside a data-dependent size", (2, 8))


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


def _operators(node: Json, release: Release) -> Iterator[tuple[str, Version | None]]:
    names = [item["name"] for item in node["inputs"]]
    calls: list[tuple[str, list[str] | None]] = [(node["target"], names)]
    calls += [(i["arg"]["as_operator"], None) for i in node["inputs"] if "as_operator" in i["arg"]]
    for target, given in calls:
        if what := operator_problem(target, given, release):
            later = (row for row in RELEASES if row.number > release.number)
            yield (
                what,
                next((r.number for r in later if not operator_problem(target, given, r)), None),
            )
