"""DOT and SVG."""

import itertools
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from cli.shell import AWKWARD, command, with_awkward_names
from support import export, mlp, saved

from pt2kit.tools.display import printable

SVG = "{http://www.w3.org/2000/svg}"


def picture(program, format, *options):
    return command("graph", "-", "-o", "-", "--format", format, *options, stdin=saved(program)).out


def encoder():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return torch.export.export(torch.nn.Sequential(layer), (torch.ones(2, 3, 8),))


def test_dot_has_each_node_and_each_edge_with_its_shape():
    text = picture(mlp(), "dot")
    titles = re.findall(r'^ +n\d+ \[label="(\w+)', text, re.MULTILINE)
    assert titles == ["input", "linear", "relu", "linear", "output"]
    assert re.findall(r'n(\d) -> n(\d) \[label="(.*)"', text) == [
        (str(n), str(n + 1), f"f32[batch, {width}]") for n, width in enumerate((4, 8, 8, 2))
    ]


def test_modules_are_clusters_down_to_a_depth():
    assert "self_attn (MultiheadAttention)" in picture(encoder(), "dot")
    folded = picture(encoder(), "dot", "--depth", "0")
    assert "cluster" not in folded and folded.count("->") == 2


def test_branches_and_several_programs_are_drawn():
    branching = export(
        lambda m, x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
        torch.ones(2),
    )
    root = ElementTree.fromstring(picture({"first": mlp(), "second": branching}, "svg"))
    texts = {element.text for element in root.iter(f"{SVG}text")}
    assert texts >= {"first", "second", "relu", "cond", "true_graph_0", "sin", "cos"}


def test_no_two_boxes_overlap():
    root = ElementTree.fromstring(picture(encoder().run_decompositions(), "svg"))
    shapes = (rect for rect in root.iter(f"{SVG}rect") if rect.get("class") == "shape")
    boxes = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in shapes]
    assert len(boxes) > 50
    for (x, y, w, h), (left, top, width, height) in itertools.combinations(boxes, 2):
        assert x + w <= left or left + width <= x or y + h <= top or top + height <= y
    assert all(0 <= x < x + w <= float(root.get("width")) for x, _, w, _ in boxes)


def test_names_stay_text_in_svg():
    root = ElementTree.fromstring(picture(with_awkward_names(), "svg"))
    tags = {element.tag.removeprefix(SVG) for element in root.iter()}
    assert tags == {"svg", "title", "style", "rect", "path", "g", "text"}
    assert printable(AWKWARD) in "".join(root.itertext())


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_dot():
    drawn = subprocess.check_output(
        ["dot", "-Tsvg"], input=picture(with_awkward_names(), "dot").encode()
    )
    root = ElementTree.fromstring(drawn)
    assert sum(group.get("class") == "node" for group in root.iter(f"{SVG}g")) == 4
    assert printable(AWKWARD) in "".join(root.itertext())
