"""Moves the checks on a program's inputs into its graph, for targets that would skip them."""

from __future__ import annotations

from collections.abc import Iterator

from pt2kit.errors import quote
from pt2kit.limits import Limits
from pt2kit.schema.program import NamedTupleFields
from pt2kit.syntax.algebra import normal_form
from pt2kit.syntax.guards import guard_text, parse_guard
from pt2kit.syntax.parser import Expr
from pt2kit.syntax.sizes import parse_size, symbols_in
from pt2kit.syntax.treespec import parameters_of, parse_tree
from pt2kit.versions import graphs as g
from pt2kit.versions.assertions import Assertions, NoAssertionError
from pt2kit.versions.graphs import Json
from pt2kit.versions.refusals import Problem, refusal
from pt2kit.versions.releases import Release, nearest_release


def assert_guards(program: Json, release: Release, limits: Limits) -> None:
    module = program["graph_module"]
    graph, specs = module["graph"], module["signature"]["input_specs"]
    inputs = [
        arg
        for arg, spec in zip(graph["inputs"], specs, strict=True)
        if "user_input" in spec or "constant_input" in spec
    ]
    constants = [spec["constant_input"]["name"] for spec in specs if "constant_input" in spec]
    assertions = Assertions(graph, inputs, g.Names(graph, constants), limits)
    for guard in (*_implied(program, inputs, release, limits), *_written(program, limits)):
        text = guard_text(guard)
        try:
            assertions.add(guard, text)
        except NoAssertionError:
            what = "guards, and this one cannot become an assertion in the graph"
            raise refusal(release, Problem(f"guard {quote(text)}", what, (2, 9))) from None
    program["guards_code"] = []
    if assertions.nodes:
        graph["nodes"] = [*assertions.nodes, *graph["nodes"]]
        (graph.get("notes") or {}).pop("order", None)  # It no longer lists every node.


def _written(program: Json, limits: Limits) -> list[Expr]:
    if not program.get("guards_code"):
        return []
    module = program["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    fields = module.get("treespec_namedtuple_fields", {})
    namedtuples = {name: NamedTupleFields(**entry) for name, entry in fields.items()}
    tree = parse_tree(signature["in_spec"], namedtuples, limits, "in_spec")
    parameters = parameters_of(tree, signature.get("forward_arg_names"))
    return [parse_guard(text, parameters, limits, "guards_code") for text in program["guards_code"]]


def _implied(program: Json, inputs: list[Json], release: Release, limits: Limits) -> Iterator[Expr]:
    """The range and equality checks that later releases make and the target omits.

    Integer inputs are checked since 2.8, and sizes with several symbols since 2.9.
    """
    if nearest_release(program["torch_version"]).number <= release.number:
        return  # The torch that exported the program checked no more than the target does.
    sources = _sources(program["graph_module"]["graph"], inputs, limits)
    ranges = {
        normal_form(parse_size(key, limits, "range_constraints")): bounds
        for key, bounds in program["range_constraints"].items()
    }
    for size, (first, *others) in sources.items():
        has_integer = any(source.op == "input" for source in (first, *others))
        if (has_integer and release.number < (2, 8)) or len(symbols_in(size)) > 1:
            yield from (Expr("chain", (other, "==", first)) for other in others)
            low, high = (ranges.get(size, {}).get(side) for side in ("min_val", "max_val"))
            if low is not None and low > 2:  # No release enforces a lower one.
                yield Expr("chain", (first, ">=", Expr("int", (low,))))
            if high is not None:
                yield Expr("chain", (first, "<=", Expr("int", (high,))))


def _sources(graph: Json, inputs: list[Json], limits: Limits) -> dict[Expr, list[Expr]]:
    """Each symbolic size among the inputs, with the guard trees of the places that have it."""
    found: dict[Expr, list[Expr]] = {}
    for leaf, arg in enumerate(inputs):
        places = []
        for item, key in g.references(arg):
            source = Expr("input", ((("index", item[key]),), leaf))
            if "as_sym_int" in arg:
                places.append((source, graph["sym_int_values"][item[key]]))
            elif "as_tensor" in arg:
                sizes = enumerate(graph["tensor_values"][item[key]]["sizes"])
                places += [(Expr("size", (source, dim)), size) for dim, size in sizes]
        for source, size in places:
            if size.get("as_expr"):
                tree = parse_size(size["as_expr"]["expr_str"], limits, "an input's size")
                found.setdefault(normal_form(tree), []).append(source)
    return found
