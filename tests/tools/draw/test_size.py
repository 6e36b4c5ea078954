"""Graphs that are very large or very deep."""

import io
import sys

import pytest
from tools.draw import archives
from tools.draw.archives import archive, call, step

import pt2kit
from pt2kit.errors import LimitError

FORMATS = "html", "svg", "dot"


def subgraphs(count):
    inner = {"inputs": ["x"], "outputs": ["y"]}
    nodes = [call(f"v{n + 1}", f"v{n}", step("y", "x"), **inner) for n in range(count)]
    return archive(nodes, ["v0"], [f"v{count}"])


def pairs(count):
    nodes = [step(f"a{n}", "x") for n in range(2 * count)]
    nodes += [step(f"b{n}", f"a{2 * n}", f"a{2 * n + 1}") for n in range(count)]
    return archive(nodes, ["x"], [f"b{n}" for n in range(count)])


def lines_run(data):
    """Unlike time, this is the same on every machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for format in ("html", "svg"):
            pt2kit.draw(io.BytesIO(data), format)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "make",
    [
        archives.chain,
        archives.with_cache,
        lambda count: archives.with_cache(count, has_modules=False),
        subgraphs,
        pairs,
        lambda count: archives.chain(2, copies=count // 2),
    ],
    ids=["layers", "cache", "flat cache", "subgraphs", "wide", "programs"],
)
def test_ten_times_the_graph_is_at_most_twelve_times_the_work(make):
    pt2kit.draw(io.BytesIO(make(2)))  # Imports are no part of it.
    assert lines_run(make(200)) <= 12 * lines_run(make(20))


def nested(depth, modules):
    """Subgraphs in subgraphs, each of which lies some modules further down."""
    nodes = [step("y", "x")]
    for level in range(depth):
        path = [f"m{level}"] * modules
        last = call("y", f"v{modules}", *nodes, inputs=["x"], outputs=["y"])
        nodes = [step(f"v{n + 1}", f"v{n}" if n else "x", path=path[:n]) for n in range(modules)]
        nodes.append(last | {"metadata": step("y", path=path)["metadata"]})
    return archive(nodes, ["x"], ["y"])


def deep_modules(depth):
    levels = (*range(40), depth)
    nodes = [step(f"v{n + 1}", f"v{n}", path=["m"] * level) for n, level in enumerate(levels)]
    return archive(nodes, ["v0"], [f"v{len(nodes)}"])


@pytest.mark.parametrize("make", [lambda: deep_modules(1200), lambda: nested(90, 14)])
def test_depth_does_not_exhaust_the_stack(make):
    data = make()
    assert pt2kit.verify(io.BytesIO(data)).ok
    for format in FORMATS:
        assert "cat" in pt2kit.draw(io.BytesIO(data), format)


def test_past_pythons_stack_the_error_names_the_limit(monkeypatch):
    def endless(*args, **options):
        return endless()

    monkeypatch.setattr("pt2kit.tools.draw.render.build_scene", endless)
    with pytest.raises(LimitError, match="limit on nesting"):
        pt2kit.draw(io.BytesIO(archives.chain(2)))
