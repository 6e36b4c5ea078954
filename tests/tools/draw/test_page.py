"""The graph page, in headless Chromium."""

import json
from xml.etree import ElementTree

import pytest
import torch
from cli.shell import AWKWARD, command, edited, with_awkward_names
from support import export, saved
from tools.draw.browser import chromium
from torch.export import Dim

from pt2kit.tools.display import printable


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(x).relu()


def blocks():
    net = torch.nn.Sequential(Block(), Block(), Block())
    return saved(torch.export.export(net, (torch.ones(2, 4),), dynamic_shapes=([Dim("n"), None],)))


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens an archive's page. Afterwards it must have logged nothing and fetched nothing."""
    path = tmp_path / "graph.html"

    def show(data, *options):
        command("graph", "-", "-o", path, *options, stdin=data)
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(path.as_uri())
        return browser

    yield show
    assert browser.get_log("browser") == []
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    sent = (event["params"] for event in events if event["method"] == "Network.requestWillBeSent")
    assert [params["request"]["url"] for params in sent] == [path.as_uri()]


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return page.execute_script(script, selector)


def click(page, selector):
    page.find_element("css selector", selector).click()


def test_modules_fold_and_unfold(show):
    page, folded = show(blocks(), "--depth", "0"), ["input", "▸ 0", "▸ 1", "▸ 2", "output"]
    assert texts(page, ".title") == folded
    assert texts(page, ".caption") == ["f32[n, 4]"] * 4
    click(page, ".box.group")
    assert texts(page, ".title") == ["input", "linear", "relu", "add", "▸ 1", "▸ 2", "output"]
    click(page, ".bar")
    assert texts(page, ".title") == folded
    click(page, "#unfold-all")
    assert len(texts(page, ".title")) == 11
    click(page, "#fold-all")
    assert texts(page, ".title") == folded


def test_search_opens_the_module_of_what_it_finds(show):
    page = show(blocks(), "--depth", "0")
    search = page.find_element("id", "search")
    search.send_keys("relu")
    assert texts(page, "#count") == ["3 found"] and len(texts(page, ".holds")) == 3
    search.send_keys("\n\n")
    assert texts(page, "#count") == ["2 of 3"] and texts(page, "#details h2") == ["relu_1"]
    assert texts(page, ".selected .title") == ["relu"]
    click(page, "#details .link")
    assert texts(page, "#details h2") == ["linear_1"]
    assert "1.layer.weight f32[4, 4]" in texts(page, "#details")[0]
    search.send_keys(" nothing")
    assert texts(page, "#count") == ["0 found"]


def test_the_page_and_the_svg_draw_the_same_edges(show):
    data = blocks()
    still = command("graph", "-", "-o", "-", "--format", "svg", stdin=data).out
    paths = (e.get("d") for e in ElementTree.fromstring(still) if e.get("class") == "wire")
    script = "return [...document.querySelectorAll('.wire')].map((e) => e.getAttribute('d'))"
    assert "".join(show(data, "--depth", "9").execute_script(script)) == "".join(paths) != ""


def test_names_stay_text(show):
    page = show(saved(with_awkward_names()))
    page.find_element("id", "search").send_keys("gelu\n")
    assert texts(page, "#details pre") == [printable(AWKWARD)]
    assert texts(page, "img") == [] and len(texts(page, "script")) == 2


def test_two_thousand_nodes(show):
    def repeat(document):
        graph = document["graph_module"]["graph"]
        first, last = json.dumps(graph["nodes"][0]), graph["inputs"][0]["as_tensor"]["name"]
        nodes = []
        for n in range(2000):
            node, name = json.loads(first), "sin" if n == 1999 else f"step_{n}"
            node["inputs"][0]["arg"] = {"as_tensor": {"name": last}}
            node["outputs"], node["name"] = [{"as_tensor": {"name": name}}], name
            node["metadata"] = {"nn_module_stack": f"root,,Net;{n // 50},layers.{n // 50},Layer"}
            graph["tensor_values"][name], last = graph["tensor_values"]["sin"], name
            nodes.append(node)
        graph["nodes"] = nodes

    page = show(edited(saved(export(lambda m, x: x.sin(), torch.ones(2))), repeat))
    assert texts(page, "#summary") == ["2,000 nodes"] and len(texts(page, ".box")) == 42
    click(page, "#unfold-all")
    assert len(texts(page, ".box")) == 2002
    page.find_element("id", "search").send_keys("step_1900\n")
    assert 0 < page.find_element("css selector", ".selected").rect["y"] < 900
