"""``convert(precision=...)``: what is stored, what it computes, and what is refused."""

import copy
import io
import math
import warnings

import pytest
import torch
from cli.shell import command, edited, error_of
from cpp.building import drive, needs_cmake, needs_cpp
from passes.running import assert_near, load_fast, steps_of
from runtime import decoder
from safetensors.torch import save_file
from support import TORCH, Function, export, run_python, saved, stock_load
from torch import nn
from torch.export import Dim

import pt2kit

PRECISIONS = ["bfloat16", "int8", "int8-dynamic", "int4"]


class Net(nn.Module):
    """A layer of each kind, with a tie and a weight that lies as [input][output]."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(50, 64)
        self.conv = nn.Conv1d(64, 64, 3, padding=1)
        self.up = nn.Linear(64, 96)
        self.down = nn.Parameter(torch.randn(96, 64) / 10)
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.embed.weight
        self.eval()

    def forward(self, ids):
        x = self.conv(self.embed(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(self.norm(x + nn.functional.gelu(self.up(x)) @ self.down))


def ids(batch=2, length=9):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))


def program_of(net):
    return torch.export.export(net, (ids(),), dynamic_shapes=[{0: Dim("b"), 1: Dim("n")}])


@pytest.fixture(scope="module")
def original():
    return saved(program_of(Net()), examples=True, extra_files={"note": "kept"})


def converted(data, precision, **options):
    pt2kit.convert(io.BytesIO(data), out := io.BytesIO(), precision=precision, **options)
    return out.getvalue()


def weights_in(data):
    with pt2kit.open(io.BytesIO(data)) as archive:
        return {weight.name: weight for weight in archive.program().weights}


def relative(got, want):
    return float((got - want).detach().norm() / want.detach().norm())


def rounded(rows):
    """The same in a few words: each row at 255 levels."""
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize(
    "precision, share, error",
    [
        ("bfloat16", 0.52, 0.006),
        ("int8", 0.28, 0.02),
        ("int8-dynamic", 0.28, 0.03),
        ("int4", 0.18, 0.15),
    ],
)
def test_it_is_smaller_and_near_and_torch_alone_runs_it(precision, share, error, is_decomposed):
    program = program_of(net := Net())
    data = saved(program.run_decompositions() if is_decomposed else program)
    small = converted(data, precision)
    before, after = (pt2kit.open(io.BytesIO(one)).program() for one in (data, small))
    assert after.weight_bytes < share * before.weight_bytes
    assert (after.inputs, after.outputs, after.ranges) == (
        before.inputs,
        before.outputs,
        before.ranges,
    )
    assert after.parameter_count == before.parameter_count
    ours = pt2kit.load_module(io.BytesIO(small))
    theirs = stock_load(small).module()
    for x in ids(3, 2), ids(2, 21):
        assert error / 20 < relative(ours(x), net(x)) < error
        if TORCH >= (2, 10):
            assert torch.equal(theirs(x), ours(x))
        else:  # There the two round differently.
            assert relative(theirs(x), ours(x)) < 1e-5
    assert pt2kit.verify(io.BytesIO(small)).ok


def test_the_numbers_are_those_of_plain_rounding():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32), torch.randn(5, 64)
    data = saved(torch.export.export(layer, (x,)))
    linear = nn.functional.linear
    expected = {
        "bfloat16": linear(x, layer.weight.bfloat16().float(), layer.bias),
        "int8": linear(x, rounded(layer.weight), layer.bias),
        "int8-dynamic": linear(rounded(x), rounded(layer.weight), layer.bias),
    }
    for precision, want in expected.items():
        assert_near(pt2kit.load_module(io.BytesIO(converted(data, precision)))(x), want)


def test_the_smallest_layers_get_more_bits():
    net = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 256), nn.Linear(256, 512))
    data = saved(torch.export.export(net, (torch.randn(2, 32),)))
    for precision, wanted in ("int8", [None, "int8", "int8"]), ("int4", [None, "int8", "int4"]):
        found = weights_in(converted(data, precision))
        assert [found[f"{layer}.weight"].precision for layer in range(3)] == wanted


def test_int4_loses_less_than_giving_each_peak_the_last_level():
    torch.manual_seed(0)
    layer = nn.Linear(256, 64, bias=False)
    layer.weight.data = torch.randn(64, 256)
    layer.weight.data[0] = 0
    small = converted(saved(torch.export.export(layer, (torch.eye(256),))), "int4")
    found = pt2kit.load_module(io.BytesIO(small))(torch.eye(256)).T
    groups = layer.weight.detach()[1:].view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).round().clamp(-8, 7) * step
    assert relative(found[1:].reshape(-1, 32), groups) < 0.96 * relative(plain, groups)
    assert not found[0].any()


@needs_cpp
@pytest.mark.parametrize("form", ["exported", "decomposed before", "decomposed after"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_fast_reads_the_codes_and_makes_no_floats_of_them(precision, form):
    program = program_of(Net())
    small = converted(
        saved(program.run_decompositions() if "before" in form else program), precision
    )
    if "after" in form:
        small = saved(pt2kit.load(io.BytesIO(small)).run_decompositions())
    fast = load_fast(io.BytesIO(small), mmap=False)
    steps = steps_of(fast)
    assert (steps["fused.linear"], steps["fused.convolution"]) == (3, 1)
    assert steps["mul"] + steps["_to_copy"] == 1  # For the embedding's rows.
    assert not steps["round"] and not steps["gelu"] and not steps["cat"]
    plain = pt2kit.load_module(io.BytesIO(small))
    for x in ids(2, 2), ids(2, 9), ids(3, 70):
        if precision == "int8-dynamic":  # A few inputs fall on the other side of a step.
            assert relative(fast(x), plain(x)) < 1e-3
        else:
            assert_near(fast(x), plain(x))
        assert torch.equal(pt2kit.load_module(io.BytesIO(small), "cpp")(x), plain(x))


@needs_cpp
@pytest.mark.parametrize("has_library", [True, False])
def test_fast_reads_codes_with_zero_points_and_follows_their_changes(has_library, monkeypatch):
    def forward(m, x):
        x = nn.functional.conv1d(x, (m.filters - m.zeros[..., None]) * m.scales[..., None])
        return nn.functional.linear(x, (m.codes - m.zeros) * m.scales)

    torch.manual_seed(0)
    eager, x = Function(forward), torch.randn(2, 4, 34)
    eager.register_buffer("filters", torch.randint(-128, 128, (16, 4, 3), dtype=torch.int8))
    eager.register_buffer("codes", torch.randint(-128, 128, (16, 32), dtype=torch.int8))
    eager.register_buffer("zeros", torch.zeros(16, 1, dtype=torch.int64))
    eager.register_buffer("scales", torch.rand(16, 1) / 100)
    if not has_library:
        monkeypatch.setattr("pt2kit.runtime.fast._has_library", lambda: False)
    fast = load_fast(io.BytesIO(saved(torch.export.export(eager, (x,)))))
    assert not steps_of(fast)["sub"] and not steps_of(fast)["mul"]
    assert_near(fast(x), eager(x))
    fast.zeros[3] = eager.zeros[3] = 100
    assert_near(fast(x), eager(x))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fast_without_a_compiler(original, precision, monkeypatch):
    monkeypatch.setattr("pt2kit.runtime.fast._has_library", lambda: False)
    small = converted(original, precision)
    want = pt2kit.load_module(io.BytesIO(small))(ids())
    assert relative(load_fast(io.BytesIO(small))(ids()), want) < 1e-3


@needs_cpp
def test_rounding_keeps_nan_zeros_and_other_rows_apart():
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 32), torch.randn(20, 32)
    small = converted(saved(torch.export.export(layer, (x.clone(),))), "int8-dynamic")
    x[1, 3], x[2, 0], x[3], x[4] = math.nan, math.inf, 0, x[4] * 1e-35
    want = pt2kit.load_module(io.BytesIO(small))(x)
    assert want.isnan().all(1).nonzero().flatten().tolist() == [1, 2]
    assert torch.equal(want[3], layer.bias)
    assert_near(load_fast(io.BytesIO(small))(x), want)


@needs_cpp
def test_a_region_and_a_branch_get_their_weights_too():
    def forward(m, x):
        with torch.no_grad():
            rows = m.up(m.embed(x))
        return torch.cond(rows.sum() > 0, lambda r: m.a(r), lambda r: m.b(r), (rows,))

    torch.manual_seed(0)
    layers = {name: nn.Linear(32, 32) for name in ("up", "a", "b")}
    eager = Function(forward, embed=nn.Embedding(50, 32), **layers)
    small = converted(saved(torch.export.export(eager, (ids(),))), "int8-dynamic")
    assert {w.precision for n, w in weights_in(small).items() if "weight" in n} == {"int8-dynamic"}
    fast = load_fast(io.BytesIO(small))
    assert steps_of(fast)["embedding"] == 2  # Its codes and its scales, and not the whole table.
    assert relative(fast(ids()), eager(ids())) < 0.03
    assert torch.equal(
        stock_load(small).module()(ids()), pt2kit.load_module(io.BytesIO(small))(ids())
    )


def _in_one_storage():
    flat = torch.randn(32 * 65) / 6
    layer = nn.Linear(64, 32)
    layer.bias.data, layer.weight.data = flat[:32], flat[32:].view(32, 64)
    return layer, torch.randn(3, 64)


def _channels_last():
    conv = nn.Conv2d(32, 16, 1).to(memory_format=torch.channels_last)
    eager = Function(lambda m, x: m.conv(x).permute(0, 2, 3, 1).view(-1), conv=conv)
    return eager, torch.randn(2, 32, 5, 5)


def _viewed_too():
    weight = nn.Parameter(torch.randn(64, 32))
    return Function(lambda m, x: x @ m.w + m.w.view(-1)[:32], w=weight), torch.randn(3, 64)


OTHER_LAYERS = {
    "one storage": _in_one_storage,
    "channels last": _channels_last,
    "viewed too": _viewed_too,
    "lstm": lambda: (Function(lambda m, x: m.f(x)[0], f=nn.LSTM(32, 32)), torch.randn(4, 2, 32)),
    "attention": lambda: (
        Function(lambda m, x: m.f(x[:2], x, x)[0], f=nn.MultiheadAttention(32, 2)),
        torch.randn(4, 2, 32),
    ),
    "transposed convolution": lambda: (nn.ConvTranspose2d(8, 8, 2), torch.randn(1, 8, 4, 4)),
    "depthwise": lambda: (nn.Conv2d(20, 20, 7, groups=20), torch.randn(1, 20, 9, 9)),
    "experts": lambda: (
        Function(lambda m, x: x.bmm(m.w), w=nn.Parameter(torch.randn(3, 32, 32))),
        torch.randn(3, 2, 32),
    ),
    "half": lambda: (nn.Linear(32, 32).half(), torch.randn(3, 32).half()),
    "double": lambda: (nn.Linear(32, 32).double(), torch.randn(3, 32).double()),
}


@pytest.mark.parametrize("precision", ["int8-dynamic", "int4"])
@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers_layouts_and_dtypes(name, precision):
    torch.manual_seed(0)
    eager, x = OTHER_LAYERS[name]()
    data = saved(torch.export.export(eager.eval(), (x,)))
    small = converted(data, precision)
    before, after = (pt2kit.open(io.BytesIO(one)).program().weight_bytes for one in (data, small))
    assert after < (0.65 if name == "half" else 0.36) * before
    want = stock_load(small).module()(x)
    assert want.dtype == x.dtype and relative(want.double(), eager(x).double()) < 0.15
    assert relative(load_fast(io.BytesIO(small))(x).double(), want.double()) < 1e-3
    assert not [d for d in pt2kit.diff(io.BytesIO(data), io.BytesIO(small)) if d.kind == "graph"]


def test_programs_keep_their_shared_state_and_weights(tmp_path):
    net = decoder.Decoder()
    path, small = tmp_path / "a.pt2", tmp_path / "small.pt2"
    calls = [pt2kit.Example((torch.tensor([1, 2, 3]), torch.ones(16)), model="prefill")]
    calls += [pt2kit.Example((torch.tensor([4]), torch.ones(16)), model="decode")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pt2kit.Pt2Warning)
        pt2kit.package_pt2(path, exported_programs=decoder.programs_of(net), examples=calls)
    report = pt2kit.convert(path, small, precision="int8")
    assert report.weights == {"mix.weight": "int8"}  # The cache is a product's operand too.
    assert (report.bytes_before, report.bytes_after) == (path.stat().st_size, small.stat().st_size)
    assert pt2kit.open(small).state == pt2kit.open(path).state
    session = pt2kit.load_modules(small)
    prefill, decode = (session[name].get_parameter("mix.weight_int8") for name in session)
    assert prefill.data_ptr() == decode.data_ptr()
    checked = pt2kit.check(small)
    assert checked.ok and any(one.error for one in checked.state)


@needs_cmake
def test_the_plan_and_the_extra_files_carry_over(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32), torch.randn(7, 64)
    pt2kit.save(
        torch.export.export(layer, (x,)),
        path := tmp_path / "a.pt2",
        cpp=True,
        extra_files={"a": "b"},
    )
    pt2kit.convert(path, path, precision="int4")
    assert pt2kit.open(path).extra_files == {"a": "b"} and pt2kit.verify(path).ok
    for fast in False, True:
        (found,) = drive(path, "run", x, fast=fast).values()
        assert_near(found, pt2kit.load_module(path)(x).detach())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_examples_keep_their_answers_and_still_catch_a_wrong_model(
    original, precision, tmp_path
):
    report = pt2kit.convert(io.BytesIO(original), path := tmp_path / "a.pt2", precision=precision)
    checked = pt2kit.check(path)
    assert checked.ok and checked.outputs[0].relative == pytest.approx(report.error)
    assert report.error == pytest.approx(
        relative(pt2kit.load_module(path)(ids()), Net()(ids())), rel=0.02
    )
    assert not pt2kit.check(path, tolerances=1e-5).ok
    assert ": ok" in command("check", path).out
    save_file({"up.bias": torch.ones(96)}, checkpoint := tmp_path / "bias.safetensors")
    pt2kit.replace_weights(path, checkpoint, path, partial=True)
    assert not pt2kit.check(path).ok


def _fragile():
    """One huge weight in each row of the second layer meets an input that is always zero."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32, bias=False), nn.Linear(32, 32)
    )
    net[0].bias.data[0] = -1e3
    net[2].weight.data[:, 0] = 1e3
    return torch.export.export(net, (torch.randn(8, 32),))


@pytest.mark.parametrize("examples", [None, True])
def test_a_result_that_is_far_off_is_refused_with_its_worst_layer(tmp_path, examples):
    pt2kit.save(_fragile(), path := tmp_path / "a.pt2", examples=examples)
    message = error_of("convert", path, small := tmp_path / "b.pt2", "--precision", "int8")
    assert "far off" in message and "add most are '2' (1)" in message and "--keep 2" in message
    assert not small.exists()
    accepted = message.partition("--max-error ")[2].split()[0]
    command("convert", path, small, "--precision", "int8", "--max-error", accepted)
    said = command("convert", path, small, "--precision", "int8", "--keep", "2").out
    assert (
        "Weights: 2 in int8" in said and "Relative error: up to 0.00" in said and "Size: " in said
    )
    assert weights_in(small.read_bytes())["2.weight"].dtype == "float32"


def test_a_layer_that_nothing_uses_is_not_blamed():
    def forward(m, x):
        m.idle(x)
        return m.used(x)

    eager = Function(forward, idle=nn.Linear(32, 32), used=nn.Linear(32, 32))
    with pytest.raises(pt2kit.errors.MismatchError, match=r"add most are 'used' \([\d.]+\)\."):
        converted(saved(torch.export.export(eager, (torch.randn(8, 32),))), "int8", max_error=0)


def test_each_example_has_its_own_allowance():
    layer = nn.Linear(32, 32, bias=False)
    layer.weight.data[:, 0] = 20
    calls = [(torch.eye(32)[:2],), (torch.eye(32)[1:3],)]
    data = saved(torch.export.export(layer, calls[0]), examples=calls)
    report = pt2kit.check(io.BytesIO(converted(data, "int8", max_error=1)))
    first, second = map(float, report.recorded_with[0]["allowed relative error"].split())
    assert report.ok and first == pytest.approx(report.outputs[1].relative, 0.01)
    assert second == pytest.approx(1.25 * first, 0.01)


def test_bfloat16_names_its_layers_too(original):
    with pytest.raises(pt2kit.errors.MismatchError, match="add most are '(embed|conv|up|head)'"):
        converted(original, "bfloat16", max_error=1e-6)


def test_an_export_takes_the_precision(tmp_path):
    def job():
        return Net(), [(ids(),), (ids(3, 5),)]

    report = pt2kit.export(job, path := tmp_path / "a.pt2", precision="int8", keep=["conv"])
    assert report.bytes_after == path.stat().st_size and "conv.weight" not in report.weights
    assert weights_in(path.read_bytes())["up.weight"].precision == "int8" and pt2kit.check(path).ok
    with pytest.raises(pt2kit.errors.MismatchError, match="far off"):
        pt2kit.export(job, path, precision="int4", max_error=1e-4)
    assert path.stat().st_size == report.bytes_after


def test_stale_examples_are_not_blamed_on_the_precision(original, tmp_path):
    save_file({"up.bias": torch.ones(96) * 9}, checkpoint := tmp_path / "bias.safetensors")
    pt2kit.replace_weights(
        io.BytesIO(original), checkpoint, path := tmp_path / "a.pt2", partial=True
    )
    with pytest.raises(
        pt2kit.errors.MismatchError, match="original does not give its recorded answers"
    ):
        converted(path.read_bytes(), "int8")


def test_keep_takes_layers_patterns_and_any_name_of_a_tie(original):
    found = weights_in(converted(original, "int4", keep=["head", "d*"]))
    dtypes = {name: weight.dtype for name, weight in found.items() if len(weight.shape) > 1}
    kept = dict.fromkeys(["down", "embed.weight", "head.weight"], "float32")
    assert dtypes == kept | {"conv.weight": "int4", "up.weight": "int4"}
    with pytest.raises(pt2kit.Pt2Error, match="is named 'haed'.*nearest name is 'head.weight'"):
        converted(original, "int4", keep=["haed"])


def _with(name, number):
    net = Net()
    net.get_parameter(name).data.view(-1)[-1] = number
    return saved(program_of(net))


@pytest.mark.parametrize(
    "make, precision, message",
    [
        (lambda data: converted(data, "bfloat16"), "int8", "already quantised"),
        (lambda data: saved(pt2kit.load(io.BytesIO(converted(data, "int8")))), "int4", "already"),
        (lambda _: _with("up.weight", math.nan), "int4", "'up.weight' has NaN"),
        (lambda _: _with("norm.bias", -math.inf), "int8", "'norm.bias' has NaN or an infinity"),
        (lambda _: _with("down", 3.4e38), "bfloat16", "'down' has a number too large for bfloat16"),
        (lambda _: saved(export(lambda m, x: x + 1, torch.ones(2))), "int8", "has no layer"),
        (
            lambda _: saved(
                torch.export.export(
                    nn.Linear(32, 32, device="meta"), (torch.ones(32, device="meta"),)
                )
            ),
            "int8",
            "has no data",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
def test_what_cannot_be_converted_leaves_the_old_file(original, make, precision, message, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(data := make(original))
    with pytest.raises(pt2kit.Pt2Error, match=message):
        pt2kit.convert(path, path, precision=precision)
    assert path.read_bytes() == data and list(tmp_path.iterdir()) == [path]


def test_wrong_options(original):
    for options in (
        {"precision": "int3"},
        {"keep": ["up"]},
        {"precision": "int8", "max_error": math.nan},
    ):
        with pytest.raises(ValueError):
            pt2kit.convert(io.BytesIO(original), io.BytesIO(), **options)


def test_without_inputs_the_error_is_unknown_and_stripping_still_measures(original):
    pt2kit.convert(io.BytesIO(original), stripped := io.BytesIO(), strip=True)
    bare, out = stripped.getvalue(), io.BytesIO()
    with pytest.raises(pt2kit.Pt2Error, match=r"(?s)error is not known.*max_error=inf"):
        pt2kit.convert(io.BytesIO(bare), out, precision="int8")
    assert not out.getvalue()
    report = pt2kit.convert(io.BytesIO(bare), out, precision="int8", max_error=float("inf"))
    assert report.error is None and report.weights
    report = pt2kit.convert(io.BytesIO(original), out := io.BytesIO(), precision="int8", strip=True)
    assert report.error > 0 and not pt2kit.open(out).examples


def test_without_torch_it_converts_only_when_told_not_to_measure(original, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(original)
    code = """
import sys; sys.modules["torch"] = None
import pt2kit
try:
    pt2kit.convert(sys.argv[1], sys.argv[1], precision="int8")
except pt2kit.Pt2Error as error:
    print(error)
print(pt2kit.convert(sys.argv[1], sys.argv[1], precision="int8", max_error=float("inf")).error)
"""
    said = run_python(code, path)
    assert "needs torch" in said and "max_error=inf" in said and said.split()[-1] == "None"
    assert pt2kit.check(path).ok


def test_progress_only_rises(original):
    seen = []
    converted(original, "int8", progress=lambda *numbers: seen.append(numbers))
    assert seen == sorted(seen) and len(set(seen)) > 3 and seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_float_checkpoint_is_stored_as_a_conversion_would(original, precision, tmp_path):
    tuned = Net(seed=1)
    state = {name: one for name, one in tuned.state_dict().items() if name != "head.weight"}
    save_file(state, checkpoint := tmp_path / "tuned.safetensors")
    small = converted(original, precision)
    pt2kit.replace_weights(io.BytesIO(small), checkpoint, out := io.BytesIO())
    wanted = converted(saved(program_of(tuned), extra_files={"note": "kept"}), precision)
    assert pt2kit.diff(out, io.BytesIO(wanted)) == []
    assert pt2kit.diff(out, io.BytesIO(small)) != []
    save_file({"up.weight": torch.ones(3, 3)}, checkpoint)
    with pytest.raises(pt2kit.Pt2Error, match=r"'up.weight' is quantised from float32\[96, 64\]"):
        pt2kit.replace_weights(io.BytesIO(small), checkpoint, io.BytesIO(), partial=True)


def test_its_own_weights_go_out_and_in_again_and_floats_never_load_into_codes(original, tmp_path):
    small = converted(original, "int4")
    pt2kit.export_weights(io.BytesIO(small), checkpoint := tmp_path / "own.safetensors")
    assert pt2kit.replace_weights(io.BytesIO(small), checkpoint, io.BytesIO()).changed == ()
    module = pt2kit.load_module(io.BytesIO(small))
    before = copy.deepcopy(module)(ids())
    with pytest.raises(RuntimeError, match="up.weight_int4"):
        module.load_state_dict(Net().state_dict())
    assert torch.equal(module(ids()), before)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_tools_show_each_layer_as_one(original, precision):
    small = converted(original, precision)
    weights = weights_in(small)
    assert weights.keys() == weights_in(original).keys()
    assert (weights["up.weight"].precision, weights["up.weight"].shape) == (precision, (96, 64))
    assert weights["head.weight"].shares_with or weights["embed.weight"].shares_with
    assert pt2kit.open(io.BytesIO(small)).code() == pt2kit.open(io.BytesIO(original)).code()
    changes = {one.place: one for one in pt2kit.diff(io.BytesIO(original), io.BytesIO(small))}
    assert changes.keys() == {"conv.weight", "down", "embed.weight", "head.weight", "up.weight"}
    assert precision in changes["down"].after and changes["down"].deviation is not None
    drawings = [pt2kit.draw(io.BytesIO(one), "dot") for one in (original, small)]
    assert drawings[0].count("->") == drawings[1].count("->")
    assert precision.replace("bfloat", "bf").replace("int", "i") + "[96, 64]" in drawings[1]
    comparison = pt2kit.compare(io.BytesIO(small), io.BytesIO(original), page=io.BytesIO())
    blamed = {layer.module: layer.weights for layer in comparison.ranked}
    for layer in "up", "conv":
        assert blamed[layer] == (() if precision == "bfloat16" else (f"{layer}.weight",))


def test_arithmetic_that_was_edited_is_not_hidden(original):
    def edit(document):
        nodes = document["graph_module"]["graph"]["nodes"]
        node = next(node for node in nodes if node["target"].endswith("sub.Tensor"))
        node["inputs"][1]["arg"] = {"as_int": 7}

    small = converted(original, "int4")
    found = pt2kit.diff(io.BytesIO(small), io.BytesIO(edited(small, edit)))
    assert any("other=7" in (one.after or "") for one in found)
