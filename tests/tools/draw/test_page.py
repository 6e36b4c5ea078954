"""The graph page, in headless Chromium and Firefox, at 1280 by 800 pixels."""

import io
import random

import compiled_models as compiled
import pytest
import torch
from cli.shell import AWKWARD, command, with_awkward_names
from replay import models
from support import export, mlp, saved
from tools.draw import archives
from tools.draw.archives import text_model
from tools.draw.browser import chromium, firefox
from tools.draw.lines import lines_of, shared_lines, wires_in
from torch.export import Dim

import pt2kit
from pt2kit.tools.display import bytes_text, printable

Keys = pytest.importorskip("selenium.webdriver").Keys
OVERVIEW = ["ids", "mask", "▸ 16 operators", "▸ layers × 12", "linear"]
OVERVIEW += ["▸ sizes and checks", "output['logits']"]
#: For what the page says, which is the same in each browser.
in_chromium = pytest.mark.parametrize("browser", [chromium], indirect=True)


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request):
    with request.param() as started:
        yield started


@pytest.fixture
def write(browser, tmp_path):
    """Opens the page that a command writes. Afterwards it must have logged and fetched nothing."""
    from tools.draw.page import Page

    path, page = tmp_path / "graph.html", Page(browser)

    def write(*args, **options):
        command(*args, "-o", path, **options)
        return page.open(path.as_uri())

    yield write
    page.assert_quiet()


@pytest.fixture
def show(write):
    return lambda data, *options: write("graph", "-", *options, stdin=data)


@pytest.fixture
def compare(write, tmp_path):
    def compare(a, b, *options, status=1):
        for name, data in (("a.pt2", a), ("b.pt2", b)):
            (tmp_path / name).write_bytes(data)
        return write("compare", tmp_path / "a.pt2", tmp_path / "b.pt2", *options, status=status)

    return compare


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
        f"Parameters {info.parameter_count:,} in {bytes_text(4 * info.parameter_count)}",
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
    assert page.search("(") == []
    page.search("float3")
    assert page.text("#count") == "0 found"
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
    assert {"first.weight f32[4, 4]", "first.bias f32[4]"} <= set(page.texts(".compute .line"))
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
    frames = page.texts("#details .frame")
    assert "self.up(x).relu()" in frames[0] and "self.encoder(ids, mask)" in frames[-1]


def test_names_stay_text(show):
    page = show(saved({"<img>": with_awkward_names(), "other": mlp()}))
    page.search("gelu\n")
    assert page.texts("#details pre") == [printable(AWKWARD)] * 2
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
    assert page.texts(".box.first .title") == ["▸ layers × 12"]
    assert page.texts(".box.shade-4 .title")[-1] == "output['logits']"
    page.click("#details .pair .link")
    assert page.text(".selected.first .line:nth-of-type(2)") == "down"
    assert "The two first diverge here." in page.text("#details")
    colour = "return getComputedStyle(document.querySelector(arguments[0])).fill"
    assert page.run(colour, ".shade-0 .shape") != page.run(colour, ".shade-4 .shape")


def with_weight_changed(data, name):
    program = pt2kit.load(io.BytesIO(data))
    program.state_dict[name].data.view(-1)[0] += 1
    return saved(program)


def in_int8(data):
    pt2kit.convert(io.BytesIO(data), small := io.BytesIO(), precision="int8")
    return small.getvalue()


def scaled(finish):
    return saved(export(lambda m, x: {"same": x + 1, "y": finish(x.exp())}, torch.ones(4)))


@in_chromium
def test_a_comparison_opens_with_the_verdict_the_tolerance_and_each_outputs_error(compare):
    # The product is off by a fifth, and the output that it goes into by far less.
    a, b = (scaled(lambda x, n=n: x * n + 1000) for n in (4, 5))
    error = f"{torch.e / (5 * torch.e + 1000):.1e}".replace("e-0", "e-")
    page = compare(a, b)
    assert page.texts("#details article > *")[0] == page.text("#summary") == "The outputs differ"
    assert page.facts["Tolerance"].startswith("float32: rtol 1e-4 for each element, atol from")
    assert page.texts("#details h3")[0] == "Relative error of each output"
    assert page.texts(".check .row") == [
        f"differs {error} output['y'] model #0",
        "ok 0 output['same'] model #0",
    ]
    assert page.texts(".check .users")[0].startswith("4 of 4 elements are beyond")
    assert page.lines["output['y']"] == [f"relative error {error}"]
    assert page.facts["Adds"] == "2.0e-1"
    page.click(".check .link")
    assert page.text("#heading") == "output['y']" and page.facts["Relative error"] == error
    page = compare(a, b, "--tolerance", "0.01,0.5", status=0)
    assert page.text("#summary") == "The outputs agree"
    assert page.facts["Tolerance"] == "float32: rtol 0.01 for each element, atol 0.5"


@in_chromium
def test_a_comparison_shows_the_other_sides_operator_sizes_and_nans(compare):
    page = compare(scaled(lambda x: (x - 3).sin()), scaled(lambda x: (x - 3).log()))
    assert page.facts["Node in B"] == "log (aten.log.default)"
    assert "The first NaN of B" in page.texts("h3") and "The first NaN of A" not in page.texts("h3")
    assert page.texts(".check .row")[0].startswith("differs ∞")
    page.click("#details .link", "log")
    assert page.text("#heading") == "sin" and "B makes its first NaN" in page.text("#details")
    assert page.facts["Result in B"] == "float32[4]" and "nan in B" in page.facts["Furthest apart"]
    page = compare(scaled(lambda x: (-x[:2]).log()), scaled(lambda x: (-x[:3]).log()))
    page.click("#details .pair .link")
    assert page.facts["Result"] == "float32[2] in A, float32[3] in B"
    page.click(".title", "log")
    assert "A makes its first NaN" in page.text("#details")
    page = compare(scaled(lambda x: x), scaled(torch.tanh))
    page.click("#details .pair .link")
    assert page.text("#heading") == "exp" and page.facts["Only in B"] == "tanh (aten.tanh.default)"


@in_chromium
def test_a_comparison_names_the_weight_that_changed_also_if_it_is_quantised(compare):
    name = "2.weight"
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
    base = saved(torch.export.export(torch.nn.Sequential(*layers), (torch.randn(8, 64),)))
    tuned = with_weight_changed(base, name)
    small = in_int8(base)
    for a, b, changed in (
        (base, tuned, [name]),
        (small, in_int8(tuned), [name]),
        (small, base, ["0.weight", name]),
        (base, small, ["0.weight", name]),
    ):
        page = compare(a, b)
        assert page.facts["Changed"] == changed[0]
        assert [text for text in page.texts("#details .link") if ".weight" in text] == changed
        assert page.texts(".box.first .title") == ["linear"]
        page.click(".box.first")
        assert page.facts["Changed"] == changed[0] and float(page.facts["Added here"]) > 1e-3
        assert page.facts["Node in B"].endswith("(aten.linear.default)")


@in_chromium
@compiled.needs_compiler
def test_a_comparison_with_a_build_colours_the_outputs_and_says_why_no_more(compare):
    tuned = saved(compiled.export_net(compiled.Net(1)))
    runtimes = "--runtime", "python", "--runtime", "aoti"
    page = compare(tuned, compiled.net_package().read_bytes(), *runtimes)
    assert page.text("#summary") == "The outputs differ"
    assert "aoti runtime, so only its outputs and state count" in page.text("#details")
    assert page.texts(".box.shade-0 .title") == ["output['calls']", "output['rows']"]
    assert page.texts(".box:is(.shade-4, .shade-5) .title") == ["output['y']"]


@in_chromium
@pytest.mark.filterwarnings("ignore:The models .* share state")
def test_a_comparison_draws_each_program_and_lists_each_call(compare):
    page = compare(
        saved(models.stateful(), examples=models.conversation()), saved(models.stateful(1))
    )
    assert sorted(page.texts("#details section h2")) == ["fill", "other", "read"]
    rows = [text.split() for text in page.texts(".check .row")]
    assert [(row[0], row[-2]) for row in rows[:3]] == [*[("differs", "read")] * 2, ("ok", "fill")]
    assert "Relative error of the state" in page.texts("h3")
    assert "They first diverge in fill #0" in page.texts("h3")
    assert page.facts["Changed"] == "cache.project.bias"
    page.click(".check .link")
    assert "in program read" in page.text("#details") and float(page.facts["Relative error"]) > 0.1


@in_chromium
def test_names_stay_text_in_a_comparison_and_a_profile(compare, write):
    def program(shift):
        made = export(lambda m, x: {AWKWARD: (x + shift).log()}, torch.ones(2))
        for node in made.graph.nodes:
            node.meta["nn_module_stack"] = {"root": ("", "Root"), "inner": (AWKWARD, AWKWARD)}
        return saved({"<img>": made})

    page = compare(program(1), program(-2))
    assert page.facts["Module"] == printable(AWKWARD)
    assert page.texts("img") == [] and len(page.texts("script")) == 2
    page = write("run", "-", "--profile", stdin=program(1))
    assert printable(AWKWARD) in page.text("#details") and page.texts("img") == []


@in_chromium
def test_each_module_gives_its_parameters_and_buffers(show):
    model, data = archives.staged_model()
    page = show(data)
    page.click("#fold-all")
    assert page.lines["▸ stages"][-2:] == ["7.75K parameters, 30.3 KiB", "buffers 4.1 KiB"]
    page.click("#unfold-level")
    assert page.lines["▸ Stage × 3"][-1] == "largest: 1, 5.63K"
    page.click("#unfold-level")
    assert page.lines["▸ 1"][-2:] == ["5.63K parameters, 22.0 KiB", "buffers 4.0 KiB"]
    for path in ("stages", "stages.1", "stages.1.0", "stages.2.1"):
        page.paste(path)
        page.click("#results button")
        module = model.get_submodule(path)
        for label, tensors in (("Parameters", module.parameters), ("Buffers", module.buffers)):
            count, size = sum(t.numel() for t in tensors()), sum(t.nbytes for t in tensors())
            assert page.facts.get(label) == (f"{count:,} in {bytes_text(size)}" if count else None)


@in_chromium
def test_a_tied_weight_counts_once_and_a_quantised_one_as_stored(show):
    def forward(m, x):
        return m.pair(x)

    first, second = (torch.nn.Linear(64, 64, bias=False) for _ in range(2))
    second.weight = first.weight
    data = saved(export(forward, torch.randn(8, 64), pair=torch.nn.Sequential(first, second)))
    for archive, size in ((data, "16.0 KiB"), (in_int8(data), "4.2 KiB")):
        page = show(archive, "--depth", "0")
        assert page.lines["▸ pair"][-1] == f"4.1K parameters, {size}"


def stack_of(name, count, *parts):
    return [[f"{name}{n}", part] for n in range(count) for part in parts]


@in_chromium
def test_search_takes_what_people_type(show):
    page = show(archives.in_modules(stack_of("encoder.layer.", 6, "attention", "intermediate")))
    for query, wanted in {
        "encoder.layer[3]": "3",
        "layers[-1]": "5",
        "the first layer": "0",
        "layer3 attention": "3.attention",
        "attention of layer 3": "3.attention",
        "Layer #3's attn": "3.attention",
        "encoder/layer_4/attention": "4.attention",
        "block 2 feed-forward": "2.intermediate",
    }.items():
        assert names(page.paste(query))[0] == f"encoder.layer.{wanted}", query
        assert page.text("#count") != "0 found", query
    page = show(archives.in_modules(stack_of("transformer.h.", 6, "attn", "mlp")))
    assert names(page.search("layer 3 attention"))[0] == "transformer.h.3.attn"
    page = show(archives.in_modules(stack_of("layer", 4, "conv1", "conv2")))
    assert names(page.paste("conv2 in layer 3"))[0] == "layer3.conv2"


@in_chromium
def test_a_search_with_no_hit_gives_the_range_of_layers_and_the_nearest_names(show):
    stacks = stack_of("encoder.layers.", 20, "self_attn", "mlp")
    page = show(archives.in_modules(stacks + stack_of("decoder.layers.", 2, "cross", "gate")))
    for query in ("layer 20 mlp", "layers.20.mlp"):
        assert names(page.paste(query))[0] == "encoder.layers.19.mlp"
        assert page.text("#count") == "0 found"
        assert "There is no layer 20. The layers run from 0 to 19." in page.find("#advice").text
    page.paste("decoder layer 5")
    assert "run from 0 to 1." in page.text("#advice")
    assert names(page.paste("layer 1 corss"))[0] == "decoder.layers.1.cross"
    assert page.text("#advice") == "The nearest names are:"
    page.click("#results button")
    assert page.text("#heading") == "decoder.layers.1.cross"
    assert page.paste("zzz") == [] and not page.find("#found").is_displayed()


@in_chromium
@pytest.mark.parametrize("runtime", ["python", "fast"])
def test_a_profile_colours_boxes_by_their_share_of_the_time(show, write, tmp_path, runtime):
    data, path = archives.staged_model()[1], tmp_path / "graph.html"
    page = show(data)
    options = "--profile", "--runtime", runtime, "--json"
    steps = command("run", "-", *options, "-o", path, stdin=data).json["profile"]["steps"]
    total = sum(step["seconds"] for step in steps)
    page.open(path.as_uri())
    assert page.facts["Time"].startswith(f"{1000 * total:.3f} ms")
    page.click("#fold-all")
    page.click("#unfold-level")
    page.click("#unfold-level")
    for n in range(3):
        # What the passes add at the end counts with the last node.
        own = (s for s in steps if (s["module"] or "stages.2").startswith(f"stages.{n}"))
        share = sum(step["seconds"] for step in own) / total
        assert page.lines[f"▸ {n}"][-1] == f"{share:.1%} of the time"
        shade = 1 + sum(share >= least for least in (0.001, 0.01, 0.1, 0.3))
        assert f"▸ {n}" in page.texts(f".box.shade-{shade} .title")
    page.search("conv1d_1\n")
    assert page.facts["Time"].endswith("of a call")
    page.search("relu_1\n")
    if runtime == "fast":
        assert page.facts["Time"] == "none of its own" and "conv1d" in page.facts["Fused as"]


@in_chromium
def test_a_profile_gives_no_time_to_the_branch_that_was_not_taken(write):
    def forward(m, x):
        return torch.cond(x.sum() < 0, lambda y: y.sin().exp(), lambda y: y.sin().cos(), (x,))

    page = write("run", "-", "--profile", stdin=saved(export(forward, torch.ones(4))))
    for graph, is_taken in (("true", False), ("false", True)):
        page.search(f"{graph}_graph_0\n")
        assert page.facts["Time"].endswith("of a call") == is_taken
    assert sorted(page.texts(".shade-unknown:not(.input, .output) .title")) == [
        "cond",
        "exp",
        "sin",
    ]


@in_chromium
def test_keys_act_on_the_selection_and_the_results_after_a_click(show):
    page = show(text_model())
    page.press("jjjjj")
    page.click("#zoom-out")
    page.press(Keys.ENTER)
    assert "▸ layers.0" in page.texts(".title")
    page.click("#zoom-out")
    scale = page.scale
    page.press(Keys.SPACE)
    assert page.texts(".title") == OVERVIEW and page.scale == scale
    page.find("#zoom-in").send_keys(Keys.ENTER)
    assert page.scale > scale
    page.paste("relu")
    page.click("#results button:nth-child(3)")
    page.press(Keys.DOWN, Keys.DOWN, Keys.UP)
    assert page.text("#count") == "4 of 12" and page.text("#heading") == "relu_3"
    assert page.browser.switch_to.active_element.text.startswith("relu_3")


@in_chromium
def test_a_click_on_an_edge_selects_its_value(show):
    page = show(saved(mlp()))
    left, top, _, bottom = page.bounds(".wire")[1]
    page.click_at(left + 6, (top + bottom) / 2 + 3)
    assert page.text("#heading") == "linear" and len(page.texts(".wire.lit")) == 1
    assert page.texts("#details h3") == ["Made by", "Used by"] and not page.texts(".selected")
    assert page.texts("#details .link") == ["linear", "relu"]
    assert page.open(page.browser.current_url).texts(".lit") == ["linear: f32[batch, 8]"]
    page.press(Keys.ESCAPE)
    assert not page.texts(".lit")


@in_chromium
def test_unfolding_brings_the_new_content_into_view(show):
    page = show(archives.chain(100), "--depth", "0")
    bottom = page.bounds("#stage")[0][3]
    last = max(n for n, box in enumerate(page.bounds(".box.group")) if box[3] < bottom)
    page.click(".title", f"▸ layers.{last}")
    assert len(page.texts(".box.layout")) == 5 and page.shows_all(".border")
    page = show(archives.in_modules([[]] * 15 + [["last"]]), "--depth", "0")
    assert not page.shows_all(".group")
    page.click("#unfold-level")
    assert page.shows_all(".border")


@in_chromium
def test_no_edge_runs_through_a_caption_or_a_heading(show):
    for data in (archives.two_programs(), archives.tangle(random.Random(1))):
        page = show(data)
        for _ in range(3):
            script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.getBBox())"
            texts = page.run(script, ".caption, .heading, .note")
            lines = {line for _, path in page.wires for line in lines_of(path)}
            assert texts and lines
            for text in texts:
                x, y, w, h = (text[key] for key in ("x", "y", "width", "height"))
                for direction, at, low, high in lines:
                    a, b, c, d = (x, w, y, h) if direction == "down" else (y, h, x, w)
                    assert not (a < at < a + b and low < c + d and c < high)
            page.click("#unfold-level")


@in_chromium
def test_names_break_between_their_parts(show):
    path = "language_model.transformer.encoder.layers.0.post_attention_layernorm_of_the_block"
    page = show(archives.in_modules([[path], ["other"]]))
    for query in ("language\n", "v_1\n"):
        page.search(query)
        assert path in page.text("#details") and page.broken_words == []

    def forward(m, x):
        return x.logical_not().float().nan_to_num().log1p().relu().exp().sin().cos().tan()

    page = show(saved(export(forward, torch.ones(2))))
    page.click("#fold-all")
    assert page.lines["▸ 9 operators"] == ["logical_not, to, nan_to_num, …"]


@in_chromium
def test_the_models_own_line_stands_out_over_torchs(show):
    page = show(text_model())
    page.search("layers.0.up\n")
    assert "self.up(x)" in page.find(".source").text
    library = page.texts(".library")
    assert library and all(frame.startswith('File "torch/') for frame in library)
    colour = "return getComputedStyle(document.querySelector(arguments[0])).color"
    assert page.run(colour, ".library") != page.run(colour, ".frame:not(.library)")
