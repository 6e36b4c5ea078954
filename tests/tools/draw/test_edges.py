"""Edges show only the joins that a program has."""

import io
import random
from xml.etree import ElementTree

import pytest
import torch
from support import export, saved
from tools.draw import archives
from tools.draw.lines import lines_of, shared_lines, wires_in
from versions.corpus import all_cases

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.limits import TRUST_ALL
from pt2kit.tools.draw.boxes import boxes_in
from pt2kit.tools.draw.geometry import Frame
from pt2kit.tools.draw.scene import build_scene


def scene_of(f):
    with Reader(f, trust=TRUST_ALL) as reader:
        programs = {name: reader.program(name, samples=False) for name in reader.program_names}
        return build_scene("", programs, is_outlined=True)


def assert_true_edges(f):
    """In the image, and in the page's groups at each depth."""
    assert not shared_lines(wires_in(pt2kit.draw(f, "svg")))
    scene, counts = scene_of(f), [-1, 0]
    while counts[-1] > counts[-2]:
        frames = Frame(scene.root, len(counts) - 2).place(0, 0, [])
        groups = (frame for frame in frames if frame.is_open)
        wires = [
            (str(wire.value), group.path(wire)) for group in groups for wire in group.box.wires
        ]
        assert not shared_lines(wires)
        counts.append(len(frames))


def test_the_check_sees_a_shared_line():
    crossing = ("a", "M0 0V10H20V30"), ("b", "M8 0V20H30V30")
    assert not shared_lines(crossing) and not shared_lines([("a", "M0 0V9"), ("a", "M0 5V20")])
    for path in ("M8 0V10H30V30", "M8 0V11H30V30", "M30 0V5H20V15"):
        assert shared_lines([crossing[0], ("b", path)])


def test_no_two_values_share_a_line_in_the_corpus():
    paths = {case.path for case in all_cases()}
    assert len(paths) > 700
    for path in paths:
        assert_true_edges(path)


@pytest.mark.parametrize("seed", range(40))
def test_no_two_values_share_a_line_in_a_tangle(seed):
    assert_true_edges(io.BytesIO(archives.tangle(random.Random(seed))))


@pytest.mark.parametrize(
    "make",
    [archives.text_model, lambda: archives.with_cache(80), lambda: archives.with_cache(80, False)],
)
def test_no_two_values_share_a_line_in_a_model(make):
    assert_true_edges(io.BytesIO(make()))


@pytest.mark.parametrize("seed", range(10))
def test_edges_are_whole_and_pass_no_box(seed):
    svg = pt2kit.draw(io.BytesIO(archives.tangle(random.Random(seed))), "svg")
    shapes = (e for e in ElementTree.fromstring(svg).iter() if e.get("class") == "shape")
    boxes = [[float(e.get(key)) for key in ("x", "y", "width", "height")] for e in shapes]
    starts, ends = set(), set()
    for value, path in wires_in(svg):
        for part in path.split("M")[1:]:
            lines = list(lines_of(f"M{part}"))
            starts.add((value, lines[0][1], lines[0][2]))
            ends.add((value, lines[-1][1], lines[-1][3]))
            for direction, at, low, high in lines:
                for x, y, w, h in boxes:
                    x, y, w, h = (x, y, w, h) if direction == "down" else (y, x, h, w)
                    assert not (x <= at <= x + w and low < y + h and y < high)
    # Each piece starts at a box or where another ends, and ends at a box or where another starts.
    for _, at, height in starts - ends:
        assert any(x < at < x + w and height == y + h for x, y, w, h in boxes)
    for _, at, height in ends - starts:
        assert any(x < at < x + w and height == y for x, y, w, _ in boxes)


def inputs_of(data, title):
    """The lines of each input box of a subgraph, and the weights that its nodes take."""
    scene = scene_of(io.BytesIO(data))
    (group,) = (box for box in boxes_in(scene.root) if box.title.startswith(title))
    taken = (token for box in boxes_in(group) for _, term in box.args for token in term)
    values = [scene.values[token] for token in taken if isinstance(token, int)]
    lines = [line for box in group.children if box.kind == "input" for line in box.lines]
    return lines, {value.name for value in values if value.is_weight}


def test_a_branch_takes_outer_values_and_weights():
    assert inputs_of(archives.branches(), "true") == (["is exp"], {"first.weight", "first.bias"})


def test_what_a_loop_carries_only_starts_as_the_outer_value():
    def forward(m, x, shift):
        def body(n, y):
            return n + 1, m.first(y) + shift

        return torch.while_loop(lambda n, y: n < 3, body, (x.sum().long(), x.exp()))

    program = export(forward, torch.ones(2, 4), torch.ones(4), first=torch.nn.Linear(4, 4))
    lines, weights = inputs_of(saved(program), "while_loop_body")
    assert lines[1:] == ["from exp", "is args_1"] and weights == {"first.weight", "first.bias"}
