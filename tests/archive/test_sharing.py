"""Which models share state: what a save says, what the tools show, and what survives them."""

import io
import json
import warnings

import pytest
import safetensors.torch
import torch
from cli.shell import command
from runtime.decoder import Decoder, generate, programs_of
from support import members, rezipped, saved

import pt2kit

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")


@pytest.fixture(scope="module")
def shared():
    return saved(programs_of(Decoder()))


@pytest.fixture(scope="module")
def apart():
    return saved({name: programs_of(Decoder())[name] for name in ("prefill", "decode")})


def assert_generates(f, seed=0):
    want = generate(dict.fromkeys(("prefill", "decode"), Decoder(seed)), [1, 2])
    torch.testing.assert_close(generate(pt2kit.load_modules(f), [1, 2]), want)


def test_saving_a_group_warns_and_saving_others_does_not(apart):
    with pytest.warns(
        pt2kit.Pt2Warning, match=r"\['decode', 'prefill'\] share state.*, and torch will not"
    ):
        saved(programs_of(Decoder()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        saved(pt2kit.load_pt2(io.BytesIO(apart)).exported_programs)
        pt2kit.load_module(io.BytesIO(apart), model="decode")


@pytest.mark.parametrize("load", [pt2kit.load, pt2kit.load_pt2])
@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_drop_ins_warn_of_taking_one_and_the_others_refuse(shared, load, is_recorded):
    files = members(shared)
    if not is_recorded:  # As the first release wrote it.
        manifest = json.loads(files["pt2kit/manifest.json"])
        del manifest["sharing"]
        files["pt2kit/manifest.json"] = json.dumps(manifest)
    with pytest.warns(pt2kit.Pt2Warning, match="load_modules"):
        load(rezipped(files), model="prefill")
    with pytest.raises(pt2kit.Pt2Error, match="shares state with .*load_modules"):
        pt2kit.load_module(rezipped(files), model="prefill")
    assert_generates(rezipped(files))


def test_inspect_shows_state_and_who_shares_it(shared, apart):
    cache, position = sorted(pt2kit.open(io.BytesIO(shared)).state, key=lambda one: -one.bytes)
    assert {"cache", "first_row"} <= set(cache.names) and cache.bytes == 24 * 16 * 4
    assert position == pt2kit.StateInfo(("position",), 8, *[("prefill", "decode")] * 2)
    assert "shared by prefill, decode" in command("inspect", "-", "-m", "decode", stdin=shared).out
    found = command("inspect", "-", "--json", stdin=apart).json["state"]
    assert [one["models"] for one in found] == [["prefill"]] * 2 + [["decode"]] * 2


@pytest.mark.parametrize("options", [(), ("-m", "decode")])
def test_inspect_says_that_shared_state_needs_pt2kit(shared, apart, options):
    text = command("inspect", "-", *options, stdin=shared).out
    assert "no pt2kit" not in text and "pt2kit.load_modules, for the state" in text
    assert "no pt2kit" in command("inspect", "-", *options, stdin=apart).out


@pytest.mark.parametrize("model", [None, "decode"])
def test_diff_reports_a_change_in_sharing(shared, apart, model):
    found = pt2kit.diff(io.BytesIO(shared), io.BytesIO(apart), model=model)
    assert {change.kind for change in found} == {"state"}
    (change,) = (c for c in found if (c.model, c.place) == ("decode", "position"))
    assert (change.before, change.after) == ("shared with 'position' of 'prefill'", "not shared")
    assert pt2kit.diff(io.BytesIO(shared), io.BytesIO(shared), model=model) == []


@pytest.mark.parametrize("options", [{}, {"strip": True}, {"target": "2.8"}])
def test_sharing_survives_a_conversion(shared, options):
    pt2kit.convert(io.BytesIO(shared), out := io.BytesIO(), **options)
    assert_generates(out)


def test_sharing_survives_new_weights_and_a_merge(shared):
    state = {name: tensor.clone() for name, tensor in Decoder(1).state_dict().items()}
    checkpoint = io.BytesIO(safetensors.torch.save(state))
    pt2kit.replace_weights(io.BytesIO(shared), checkpoint, replaced := io.BytesIO())
    assert_generates(replaced, seed=1)
    pt2kit.merge({"a": io.BytesIO(shared), "b": replaced}, merged := io.BytesIO())
    groups = {one.models for one in pt2kit.open(merged).state}
    assert groups == {("a.prefill", "a.decode"), ("b.prefill", "b.decode")}
