"""Archives that do not say whether their programs share state."""

import copy
import io
import json

import pytest
import safetensors.torch
import torch
from cli.shell import command
from runtime.decoder import Decoder, generate, programs_of
from support import export, members, rezipped, saved
from torch.export.pt2_archive._package import package_pt2 as stock_package
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit
from pt2kit import Pt2Error

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
X = torch.ones(4)
ASKS = "look as if they share the state .*share_state=True"


def by_stock(programs):
    stock_package(file := io.BytesIO(), exported_programs=programs)
    return file.getvalue()


def merged(programs, **options):
    sources = {name: io.BytesIO(saved(program)) for name, program in programs.items()}
    pt2kit.merge(sources, file := io.BytesIO(), **options)
    return file.getvalue()


def converted(data, **options):
    pt2kit.convert(io.BytesIO(data), file := io.BytesIO(), **options)
    return file.getvalue()


def session(data, **options):
    return pt2kit.load_modules(io.BytesIO(data), **options)


def manifest(data):
    return json.loads(members(data)["pt2kit/manifest.json"])


def counter(name="total", start=0.0, device="cpu"):
    buffers = {name: torch.full((4,), start, device=device)}
    return export(lambda m, x: getattr(m, name).add_(x) + 0, X.to(device), buffers=buffers)


def counts(modules, names):
    return [modules[name](X)[0].item() for name in names]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) + 0


def wrapped(name):
    return export(lambda m, x: getattr(m, name)(x), X, **{name: Counter()})


@pytest.fixture(scope="module")
def decoder():
    return programs_of(Decoder())


@pytest.fixture(scope="module")
def pair():
    return {"a": counter(), "b": counter()}


ROUTES = {
    "stock": by_stock,
    "merged": merged,
    "stock, converted": lambda programs: converted(by_stock(programs)),
    "merged, converted": lambda programs: converted(merged(programs), strip=True),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_caller_is_asked_and_true_joins_every_view(route, decoder):
    data = route(decoder)
    with pytest.raises(Pt2Error, match=ASKS):
        session(data)
    want = generate(dict.fromkeys(decoder, Decoder()), [1, 2])
    settled = converted(data, share_state=True)
    for modules in (session(data, share_state=True), session(settled)):
        torch.testing.assert_close(generate(modules, [1, 2]), want)
        assert modules["decode"].first_row.equal(modules["prefill"].cache[0])
    assert "saves" not in manifest(settled)


@pytest.mark.parametrize("route", [by_stock, merged])
def test_false_keeps_them_apart_and_one_alone_needs_it(route, pair):
    data = route(pair)
    for modules in (session(data, share_state=False), session(converted(data, share_state=False))):
        assert counts(modules, "aab") == [1, 2, 1]
    for share_state in (None, True):
        with pytest.raises(Pt2Error, match="look as if .*load_modules.*share_state=False"):
            pt2kit.load_module(io.BytesIO(data), model="a", share_state=share_state)
    assert pt2kit.load_module(io.BytesIO(data), model="a", share_state=False)(X)[0] == 1
    assert list(pt2kit.load_pt2(io.BytesIO(data)).exported_programs) == ["a", "b"]
    assert pt2kit.load(io.BytesIO(data), model="a").module()(X)[0] == 1


def test_only_an_open_question_raises_the_format_version(pair):
    assert manifest(merged(pair))["format_version"] == 3
    assert manifest(merged(pair, share_state=True))["format_version"] == 1
    assert manifest(merged({"a": counter(), "b": counter("other")}))["format_version"] == 1
    assert counts(session(converted(merged(pair), models=["a"], share_state=False)), "a") == [1]


def test_what_an_archive_says_holds(pair):
    assert counts(session(saved(pair), share_state=True), "ab") == [1, 1]
    shared = saved(dict.fromkeys("ab", pair["a"]))
    assert counts(session(shared, share_state=False), "ab") == [1, 2]
    pt2kit.merge({"x": io.BytesIO(shared), "y": io.BytesIO(shared)}, file := io.BytesIO())
    modules = session(file.getvalue(), share_state=False)
    assert counts(modules, ["x.a", "x.b", "y.a"]) == [1, 2, 1]
    assert counts(session(file.getvalue(), model=["x.a", "x.b"], share_state=False), ["x.a"]) == [1]


@torch.library.custom_op("pt2kit_lookalikes::scale", mutates_args=[])
def scale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x * factor


scale.register_fake(lambda x, factor: torch.empty_like(x))
UNRELATED = {
    "other names": lambda: (counter(), counter("other")),
    "other values": lambda: (counter(), counter(start=1.0)),
    "statistics that are only read": lambda: (
        [torch.export.export(torch.nn.BatchNorm1d(4).eval(), (torch.ones(2, 4),))] * 2
    ),
    "a custom operator that only reads": lambda: (
        [export(lambda m, x: scale(x, m.factor), X, buffers={"factor": X + 1})] * 2
    ),
}


@pytest.mark.parametrize("make", UNRELATED.values(), ids=UNRELATED)
def test_what_cannot_be_one_state_is_not_asked_about(make):
    data = by_stock(dict(zip("ab", make(), strict=True)))
    for file in (data, converted(data)):
        assert list(session(file)) == ["a", "b"]
        assert pt2kit.load_module(io.BytesIO(file), model="b").runtime == "python"


def test_inspect_says_that_the_question_is_open(pair):
    for options in ((), ("-m", "b")):
        text = command("inspect", "-", *options, stdin=by_stock(pair)).out
        assert "no pt2kit" not in text and "may share (the archive does not say)" in text
    assert command("inspect", "-", "--json", stdin=merged(pair)).json["may_share_state"] == [
        "a",
        "b",
    ]


def test_ranks_never_share(pair):
    data = merged({"model.rank0": pair["a"], "model.rank1": pair["b"]})
    assert "saves" not in manifest(data)


def test_a_cache_that_changed_between_two_saves_starts_from_the_first():
    data = merged({"a": counter(), "b": counter(start=5.0)})
    with pytest.raises(Pt2Error, match=ASKS):
        session(data)
    assert counts(session(data, share_state=True), "ba") == [1, 2]


def test_a_program_that_only_reads_is_joined_too():
    reader = export(lambda m, x: m.total + 0 * x, X, buffers={"total": torch.zeros(4)})
    assert counts(session(by_stock({"a": counter(), "b": reader}), share_state=True), "aab")[2] == 2


def test_the_path_of_a_wrapper_does_not_hide_a_cache_or_join_two():
    data = by_stock({"a": counter(), "b": wrapped("model")})
    assert counts(session(data, share_state=True), "ab") == [1, 2]
    programs = dict(zip("abcd", map(wrapped, ["left", "left", "right", "right"]), strict=True))
    assert counts(session(by_stock(programs), share_state=True), "abcd") == [1, 2, 1, 2]


@pytest.mark.usefixtures("torchbind_library")
def test_objects_are_joined():
    scaler = torch.classes.pt2kit_test.Scaler(torch.arange(4.0), 2)
    data = merged({name: export(lambda m, x: m.scaler.apply(x), X, scaler=scaler) for name in "ab"})
    with pytest.raises(Pt2Error, match=ASKS):
        session(data)
    for modules in (session(data, share_state=True), session(converted(data, share_state=True))):
        assert modules["a"].scaler is modules["b"].scaler


def test_the_question_outlasts_new_weights(pair):
    checkpoint = io.BytesIO(safetensors.torch.save({"total": torch.zeros(4)}))
    pt2kit.replace_weights(io.BytesIO(merged(pair)), checkpoint, file := io.BytesIO())
    with pytest.raises(Pt2Error, match=ASKS):
        session(file.getvalue())
    assert counts(session(file.getvalue(), share_state=True), "ab") == [1, 2]


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
def test_an_archive_cannot_say_it_of_state_without_values():
    data = saved(dict.fromkeys("ab", counter(device="meta")))
    with pytest.raises(Pt2Error, match=ASKS):
        session(data)
    modules = session(data, share_state=True)
    assert modules["a"].total is modules["b"].total


@pytest.mark.filterwarnings("ignore:.*was changed after it was saved")
def test_an_edited_program_no_longer_says(pair):
    files = members(saved(dict.fromkeys("ab", pair["a"])))
    entries = json.loads(files["pt2kit/manifest.json"])
    entries["programs"]["b"]["digest"] = "crc32:00000000:0"
    files["pt2kit/manifest.json"] = json.dumps(entries)
    with pytest.raises(Pt2Error, match=ASKS):
        pt2kit.load_modules(rezipped(files))


def test_no_plan_is_made_on_a_guess(pair):
    with pytest.raises(Pt2Error, match="share the state.*convert --cpp and --share-state"):
        converted(by_stock(pair), cpp=True)
    assert "pt2kit/plan.msgpack" in members(merged(pair, cpp=True, share_state=True))


def test_the_answer_must_be_a_bool(pair):
    for call in (session, converted):
        with pytest.raises(TypeError, match="share_state must be"):
            call(saved(pair), share_state="no")


def scaled_counter(scale=2.0, device="cpu"):
    weight = torch.nn.Parameter(torch.full((4,), scale, device=device), requires_grad=False)
    buffers = {"total": torch.zeros(4, device=device)}
    return export(lambda m, x: m.total.add_(x * m.w) + 0, X.to(device), buffers=buffers, w=weight)


@pytest.mark.parametrize(
    "write",
    [
        by_stock,
        merged,
        lambda programs: converted(by_stock(programs), share_state=True),
        lambda programs: merged(programs, share_state=True),
    ],
)
def test_a_state_dict_reaches_all_the_models_that_are_said_to_share_state(write):
    data = write({"a": scaled_counter(), "b": scaled_counter()})
    modules = session(data, share_state=True)
    modules["b"].load_state_dict({"w": X * 10}, strict=False)
    assert counts(modules, "ab") == [10, 20]


def test_models_with_different_weights_share_only_their_state():
    modules = session(by_stock({"a": scaled_counter(1), "b": scaled_counter(2)}), share_state=True)
    modules["b"].load_state_dict({"w": X * 10}, strict=False)
    assert counts(modules, "ab") == [1, 11]


@pytest.mark.filterwarnings("ignore:.*had no data when it was saved")
def test_blanks_that_are_said_to_share_state_are_filled_together():
    programs = {name: scaled_counter(device="meta") for name in "ab"}
    pt2kit.package_pt2(file := io.BytesIO(), exported_programs=programs)
    modules = session(file.getvalue(), share_state=True)
    with pytest.raises(Pt2Error, match="the weight '(w|total)' is on meta"):
        modules["a"](X)
    modules["b"].to_empty(device="cpu").load_state_dict({"w": X * 10, "total": X * 0})
    assert counts(modules, "ab") == [10, 20]


@pytest.mark.parametrize("write", [by_stock, merged])
def test_loading_and_saving_again_does_not_settle_it(write):
    programs = pt2kit.load_pt2(io.BytesIO(write({"a": counter(), "b": counter()})))
    pt2kit.package_pt2(file := io.BytesIO(), exported_programs=programs.exported_programs)
    with pytest.raises(Pt2Error, match=f"{ASKS} if it is one state, and share_state=False"):
        session(file.getvalue())
    assert counts(session(file.getvalue(), share_state=True), "ab") == [1, 2]


@pytest.mark.parametrize("share_state", [None, True])
def test_a_conversion_does_not_part_state_unless_it_is_told_to(share_state):
    data = merged({"a": counter(), "b": counter()}, share_state=share_state)
    with pytest.raises(Pt2Error, match="may share state with .*'b'.*share_state=False"):
        converted(data, models=["a"])
    assert counts(session(converted(data, models=["a"], share_state=False)), "aa") == [1, 2]


def test_a_session_that_is_copied_in_inference_mode_runs_outside_it():
    modules = session(merged({"a": counter(), "b": counter()}, share_state=True))
    with torch.inference_mode():
        twin = copy.deepcopy(modules)
    assert counts(twin, "ab") == [1, 2]
