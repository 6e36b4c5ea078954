"""The graph page, in headless Chromium and Firefox, at 1280 by 800 pixels."""

import io
import random

import pytest
import torch
from cli.shell import AWKWARD, command, with_awkward_names
from support import mlp, saved
from tools.draw import archives
from tools.draw.archives import text_model
from tools.draw.browser import chromium, firefox
from tools.draw.lines import shared_lines, wires_in
from torch.export import Dim

import pt2kit
from pt2kit.tools.display import bytes_text, printable

Keys = pytest.importorskip("selenium.webdriver").Keys
OVERVIEW = ["ids", "mask", "▸ 16 operators", "▸ layers × 12", "linear"]
OVERVIEW += ["▸ sizes and checks", "output['logits']"]


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request):
    with request.param() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens an archive's page. Afterwards it must have logged nothing and fetched nothing."""
    from tools.draw.page import Page

    path, page = tmp_path / "graph.html", Page(browser)

    def show(data, *options):
        command("graph", "-", "-o", path, *options, stdin=data)
        return page.open(path.as_uri())

    yield show
    page.assert_quiet()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(x).relu()


def blocks():
    net = torch.nn.Sequential(Block(), Block(), Block())
    return saved(torch.export.export(net, (torch.ones(2, 4),), dynamic_shapes=([Dim("n"), None],)))


def names(results):
    return [result.partition(" ")[0] for result in results]


def test_it_opens_on_the_whole_model(show):
    page = show(text_model())
    assert page.texts(".title") == OVERVIEW
    assert page.shows_all(".box") and page.scale > 0.9
    with pt2kit.open(io.BytesIO(text_model())) as archive:
        info = archive.program()
    assert page.texts("#details .row") == [
        f"Parameters {info.parameter_count:,}",
        f"Weights {bytes_text(info.weight_bytes)}",
        f"Nodes {sum(info.operators.values())}",
        "ids i64[2, seq]",
        "mask i64[2, seq]",
        "output['logits'] f32[2, seq, 50]",
        "seq 3 to 64",
    ]


def test_a_button_and_a_key_return_to_the_overview(show):
    page = show(text_model())
    first = page.place
    for leave in (lambda: page.click("#overview"), lambda: page.press("0")):
        page.search("layers.7 relu\n")
        page.click("#zoom-in")
        assert page.place != first
        leave()
        assert page.place == first


def test_small_models_are_shown_whole_and_wide_ones_gathered(show):
    assert show(saved(mlp())).texts(".title") == ["input", "linear", "relu", "linear", "output"]
    page = show(archives.with_cache(24))
    assert page.texts(".title") == ["▸ xs[…] × 25", "▸ layers × 24", "▸ output[…] × 25"]
    assert page.shows_all(".box") and page.scale > 0.9
    page.click("#details .link", "and 17 more")
    page.click("#details .link", "xs[24]")
    assert page.text(".selected .title") == "xs[24]" and page.shows_all(".selected")


def test_modules_fold_and_unfold(show):
    page, folded = show(blocks(), "--depth", "0"), ["input", "▸ 0", "▸ 1", "▸ 2", "output"]
    assert page.texts(".title") == folded
    assert page.texts(".caption") == ["f32[n, 4]"] * 4
    page.click(".box.group")
    assert page.texts(".title") == ["input", "linear", "relu", "add", "▸ 1", "▸ 2", "output"]
    page.click(".bar")
    assert page.texts(".title") == folded
    page.click("#unfold-all")
    assert len(page.texts(".title")) == 11
    page.click("#fold-all")
    assert page.texts(".title") == folded


def test_search_opens_the_module_of_what_it_finds(show):
    page = show(blocks(), "--depth", "0")
    page.search("relu")
    assert page.text("#count") == "3 found" and len(page.texts(".holds")) == 3
    page.press(Keys.ENTER * 2)
    assert page.text("#count") == "2 of 3" and page.text("#heading") == "relu_1"
    assert page.text(".selected .title") == "relu"
    page.click("#details .link")
    assert page.text("#heading") == "linear_1"
    assert "1.layer.weight f32[4, 4]" in page.text("#details")
    page.search("relu nothing")
    assert page.text("#count") == "0 found"


def test_search_takes_numbers_whole_and_puts_modules_first(show):
    page = show(text_model())
    found = page.search("layer 3 attention")
    assert names(found)[0] == "encoder.layers.3.attention"
    assert all("layers.3.attention" in result for result in found)
    found = page.search("layers.1")
    assert names(found)[:2] == ["encoder.layers.1", "encoder.layers.1.attention"]
    assert not any("layers.10" in result or "layers.11" in result for result in found)
    assert names(page.search("linear_1")) == ["linear_1"]
    assert names(page.search("attention 3"))[0] == "encoder.layers.3.attention"


def test_search_finds_types_and_says_when_its_list_is_cut(show):
    page = show(text_model())
    for query in ("[3, 8]", "f32[3,8]", "float32 [3, 8]"):
        found = page.search(query)
        assert len(found) == 12 and all(result.endswith(".up") for result in found)
    assert names(page.search("embed 50")) == ["embedding"]
    assert not page.find("#pages").is_displayed()
    assert page.search("(") == page.search("float3") == []
    page = show(archives.chain(450))
    assert len(page.search("float32")) == 200
    assert page.find("#listed").text == "Showing 1 to 200 of 451"
    page.click("#earlier")
    assert page.find("#listed").text == "Showing 401 to 451 of 451"
    page.click("#results button:last-child")
    assert page.text("#heading") == "step_450"


def test_results_and_the_panel_name_the_program(show):
    page = show(archives.two_programs())
    assert page.texts("#details section h2") == ["prefill", "decode"]
    assert page.search("decode")[0] == "decode program"
    assert page.search("relu_1\n\n") == [
        f"relu_1 {name} · encoder.layers.1" for name in ("prefill", "decode")
    ]
    assert "in program decode" in page.text("#details")
    assert names(page.search("prefill relu")) == ["relu", "relu_1"]


def test_a_click_leaves_the_box_and_a_drawing_that_fits_on_screen(show):
    page = show(text_model())
    before = page.view
    page.click(".title", "mask")
    assert page.text("#heading") == "mask" and page.view == before
    page.click(".title", "▸ layers × 12")
    assert page.shows_all(".selected") and not page.shows_all(".box")
    page.press(Keys.END)
    page.click(".title", "▸ layers.11")
    assert page.shows_all(".selected")
    page.click("#place .link", "layers × 12")
    page.click("#fold")
    assert page.texts(".title") == OVERVIEW and page.shows_all(".box")


def test_nothing_covers_the_drawing(show):
    page = show(text_model())
    ((left, top, right, bottom),) = page.bounds("#stage")
    for a, b, c, d in page.bounds("#hint, #place, #panel, body > header"):
        assert a >= right or c <= left or b >= bottom or d <= top


def test_back_undoes_a_link_and_the_url_restores_the_place(show):
    page = show(text_model())
    places = [page.place]
    page.search("layers.4 scaled_dot\n")
    page.press(Keys.ESCAPE, Keys.DOWN)
    places.append(page.place)
    page.click("#details .link", "mul_11")
    last, url = page.place, page.browser.current_url
    assert last[0] == "mul_11" and last[1] != places[-1][1]
    for place in reversed(places):
        page.browser.back()
        assert page.place == place
    page.browser.forward()
    assert page.place == places[-1]
    assert page.open(url).place[:2] == last[:2] and page.shows_all(".selected")
    assert page.open(url.partition("#")[0] + "#at=99999&open=1-").place == places[0]


def test_a_url_brings_its_search_and_a_selection_that_can_be_read(show):
    page = show(text_model())
    found = page.search("attn_mask\n\n\n")
    assert len(found) == 12
    page.click("#unfold-all")
    page.open(page.browser.current_url)
    assert page.texts("#results button") == found
    assert page.text("#heading") == "scaled_dot_product_attention_2"
    ((_, top, _, bottom),) = page.bounds(".selected")
    assert page.scale == 1 and 200 < top < bottom < 600


def test_the_breadcrumb_names_the_selection_and_leads_there(show):
    page = show(text_model())
    page.search("layers.9 scaled_dot\n")
    crumbs = ["encoder", "layers × 12", "layers.9", "attention", "scaled_dot_product_attention_9"]
    assert page.texts("#place .link")[1:] == crumbs
    unfolded = page.texts(".title")
    page.click("#place .link", "encoder")
    assert page.texts("#place .link")[1:] == ["encoder"] and page.text("#heading") == "encoder"
    assert page.texts(".title") == unfolded and page.shows_all(".selected")


def test_each_user_is_given_with_its_module(show):
    page = show(text_model())
    page.search("mul_11\n")
    users = [text.partition(" in ")[2] for text in page.texts(".users .row")]
    assert users == [f"encoder.layers.{n}.attention" for n in range(12)]


def test_the_page_and_the_svg_draw_the_same_edges(show):
    tangles = (archives.tangle(random.Random(seed)) for seed in range(4))
    for data in (archives.two_programs(), archives.with_cache(50), *tangles):
        still = wires_in(pt2kit.draw(io.BytesIO(data), "svg"))
        assert show(data, "--depth", "9").wires == still != []


def test_no_two_values_share_a_line_whatever_is_folded(show):
    page = show(text_model())
    page.search("layers.2 query\n")
    assert not shared_lines(page.wires)
    page = show(archives.tangle(random.Random(5)))
    page.click("#fold-all")
    for _ in range(12):
        page.press("jjf")
        assert not shared_lines(page.wires)


def test_a_branch_links_to_its_outer_value_and_shows_weights(show):
    page = show(archives.branches())
    assert page.texts(".compute .line")[-2:] == ["first.weight f32[4, 4]", "first.bias f32[4]"]
    assert len(page.texts(".input")) == 3
    page.click(".line", "is exp")
    page.click("#details .link", "exp")
    assert "aten.exp.default" in page.text("#details")


def test_keys_select_fold_and_unfold(show):
    page = show(text_model())
    page.press("jjjjj")
    assert page.text("#heading") == "layers × 12"
    page.press(Keys.ENTER, "j", Keys.SPACE, "jjfj")
    assert page.text("#heading") == "add" and "▸ attention" in page.texts(".title")
    page.press("f")
    assert page.text(".selected .title") == "▸ 5 operators"
    page.press("uuf")
    assert page.texts(".title") == OVERVIEW
    page.press("?")
    assert "Fold or unfold the selected module" in page.find("#keys").text
    page.press(Keys.ESCAPE)
    assert not page.find("#keys").is_displayed() and page.text("#heading") == "layers × 12"


def test_the_panel_keeps_the_focus_and_its_arrows(show):
    page = show(text_model())
    page.search("layers.3 relu\n")
    page.find("#details .link").send_keys(Keys.ENTER)
    assert page.browser.switch_to.active_element.text == "linear_18"
    page.press(Keys.TAB, Keys.ENTER)
    assert page.browser.switch_to.active_element.text == "add_6"
    before = page.view
    page.press(Keys.DOWN, Keys.PAGE_DOWN, Keys.END)
    assert page.view == before
    page.click("#results button")
    assert page.browser.switch_to.active_element.text.startswith("relu_3")
    page.press(Keys.ESCAPE)
    before = page.view
    page.press(Keys.DOWN)
    assert page.view != before


def test_a_pinch_zooms_and_one_finger_moves(show):
    page = show(archives.chain(40), "--depth", "1")
    scale, top = page.scale, page.bounds(".box")[0][1]
    page.touch([(400, 500), (400, 300)])
    assert page.scale == scale and page.bounds(".box")[0][1] == pytest.approx(top - 200, abs=1)
    page.touch([(400, 400), (350, 400)], [(500, 400), (550, 400)])
    assert page.scale == pytest.approx(2 * scale, rel=0.01) and not page.texts(".selected")


def test_a_stack_trace_starts_with_the_nodes_own_line(show):
    page = show(text_model())
    page.search("relu\n")
    frames = page.texts("#details pre")
    assert "self.up(x).relu()" in frames[0] and "self.encoder(ids, mask)" in frames[-1]


def test_names_stay_text(show):
    page = show(saved({"<img>": with_awkward_names(), "other": mlp()}))
    page.search("gelu\n")
    assert page.texts("#details pre") == [printable(AWKWARD)]
    assert page.texts("#place .link")[1] == "<img>"
    assert page.texts("img") == [] and len(page.texts("script")) == 2


def test_two_thousand_nodes(show):
    page = show(archives.chain(2000, per_layer=50))
    assert page.text("#summary") == "2,000 nodes" and page.text(".layers .title") == "▸ layers × 40"
    page.click("#unfold-all")
    assert len(page.texts(".box")) == 2002 and len(page.browser.current_url.partition("#")[2]) < 20
    page.search("step_1900\n")
    assert page.shows_all(".selected")


def test_a_comparison_is_coloured_by_error_and_leads_to_its_cause(show, tmp_path):
    changed = pt2kit.load(io.BytesIO(text_model()))
    changed.state_dict["encoder.layers.7.down.bias"].data[0] += 1
    page = show(text_model())
    assert not page.texts("[class*=shade-]")
    path = tmp_path / "comparison.html"
    pt2kit.compare(io.BytesIO(text_model()), io.BytesIO(saved(changed)), page=path)
    page.open(path.as_uri())
    assert page.texts(".box.shade-0 .title") == ["▸ 16 operators"]
    assert page.texts(".box.parting .title") == ["▸ layers × 12"]
    assert page.texts(".box.shade-4 .title")[-1] == "output['logits']"
    page.click("#details .link")
    assert page.text(".selected.parting .line:nth-of-type(2)") == "down"
    assert "The two first part here." in page.text("#details")
    colour = "return getComputedStyle(document.querySelector(arguments[0])).fill"
    assert page.run(colour, ".shade-0 .shape") != page.run(colour, ".shade-4 .shape")
