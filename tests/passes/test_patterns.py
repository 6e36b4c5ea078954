"""What each pass recognises, in a graph as exported and as decomposed, and what it leaves alone."""

import math

import pytest
import torch
from cpp.building import needs_cpp
from passes.running import assert_like_eager, assert_near, exported, steps_of
from support import members, mlp, rezipped, saved
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import pt2kit

pytestmark = needs_cpp
both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["exported", "decomposed"])
FREE = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


ROOT = math.sqrt(2 / math.pi)
ACTIVATIONS = {
    "relu": F.relu,
    "relu_": lambda x: F.relu(x, inplace=True),
    "relu6": F.relu6,
    "leaky": lambda x: F.leaky_relu(x, 0.2),
    "gelu": F.gelu,
    "gelu by erf": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu by tanh": lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))),
    "gelu, factored": lambda x: (1 + torch.tanh(x * ROOT * (1 + 0.044715 * x * x))) * x / 2,
    "silu": F.silu,
    "silu by sigmoid": lambda x: torch.sigmoid(x) * x,
    "hardswish": F.hardswish,
    "hardswish by relu6": lambda x: x * F.relu6(x + 3) / 6,
}


@both_forms
def test_a_linear_layer_takes_each_activation(decomposed):
    def function(m, x):
        return [one(layer(x)) for one, layer in zip(ACTIVATIONS.values(), m.layers, strict=True)]

    layers = nn.ModuleList(nn.Linear(5, 19) for _ in ACTIVATIONS)
    x = torch.randn(2, 9, 5) * 6
    eager, module = exported(function, x, dynamic=[FREE], decomposed=decomposed, layers=layers)
    steps = steps_of(module)
    assert steps.pop("fused.linear") == len(ACTIVATIONS) and set(steps) <= {"reshape", "view"}
    assert_like_eager(module, eager, x)
    assert_like_eager(module, eager, x[:1, :1])


def test_a_curve_that_only_resembles_gelu_stays():
    def function(m, x):
        y = m.layer(x)
        return 0.5 * y * (1 + torch.tanh(ROOT * (y + 0.045 * y**3))), y * torch.sigmoid(y + 1)

    eager, module = exported(function, x := torch.randn(3, 4) * 4, layer=nn.Linear(4, 4))
    assert steps_of(module)["tanh"] == steps_of(module)["sigmoid"] == 1
    assert_like_eager(module, eager, x)


@both_forms
def test_a_residual_block_is_its_convolutions(decomposed):
    def function(m, x):
        x = F.max_pool2d(m.stem(F.pad(x, (0, 1, 0, 1))), 3, 2, 1)
        y = m.last(m.depthwise(m.first(x)))
        y += x
        return F.relu(y).view(x.shape[0], -1)

    def unit(*args, **options):
        return nn.Sequential(nn.Conv2d(*args, **options), batch_norm(args[1]), nn.SiLU())

    layers = {
        "stem": unit(3, 17, 3, 2),
        "first": unit(17, 20, 3, padding="same"),
        "depthwise": unit(20, 20, 5, padding=2, groups=20),
        "last": unit(20, 17, 1, bias=False)[:2],
    }
    x = torch.randn(2, 3, 60, 50)
    eager, module = exported(function, x, decomposed=decomposed, **layers)
    steps = {"fused.kept": 1, "fused.convolution": 4, "fused.max_pool": 1}
    assert steps_of(module) == {**steps, "fused.contiguous": 1, "view": 1}
    assert_like_eager(module, eager, x)


@both_forms
@pytest.mark.parametrize("rank", [3, 4])
def test_a_group_norm_between_convolutions_leaves_the_channels_last(rank, decomposed):
    def function(m, x):
        y = m.first(x)
        return m.last(F.silu(F.group_norm(y, 3, m.weight, m.bias)) * y).amax(-1).sum(0)

    kind = nn.Conv1d if rank == 3 else nn.Conv2d
    parts = {"first": kind(2, 18, 3), "last": kind(18, 18, 9, groups=18)}
    parts |= {name: nn.Parameter(torch.randn(18)) for name in ("weight", "bias")}
    x = torch.randn(2, 2, *[23] * (rank - 2)) + 5
    eager, module = exported(function, x, decomposed=decomposed, **parts)
    ending = {"amax": 1, "sum": 1, "contiguous": 1}
    assert steps_of(module) == {"fused.convolution": 2, "fused.group_norm": 1, **ending}
    assert_like_eager(module, eager, x)


@pytest.mark.parametrize(("outputs", "size"), [(1, 6), (4, 3)])
def test_a_result_has_the_exported_strides_even_for_sizes_of_one(outputs, size):
    layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, outputs, 3))
    x = torch.randn(2, 3, size, size)
    eager, module = exported(lambda m, x: m.layers(x), x, layers=layers)
    assert module(x).stride() == eager(x).stride()


def test_tokens_that_are_enlarged_as_an_image_keep_their_channels_last():
    def function(m, tokens):
        image = m.linear(tokens).mT.reshape(1, 9, 4, 5)
        return m.conv(F.interpolate(image, scale_factor=2.0, mode="bilinear"))

    layers = {"linear": nn.Linear(3, 9), "conv": nn.Conv2d(9, 4, 1)}
    eager, module = exported(function, x := torch.randn(1, 20, 3), **layers)
    assert steps_of(module)["clone"] == 1
    assert_like_eager(module, eager, x)


def rms(x, weight):
    return weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def centered(x, weight):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt(
        (x - mean).pow(2).mean(-1, keepdim=True) + 1e-6
    ) * weight + weight


@both_forms
def test_each_spelling_of_a_norm_is_one_step(decomposed):
    def function(m, x):
        variance = x.var(-1, keepdim=True, unbiased=False)
        by_variance = (x - x.mean(-1, keepdim=True)) * torch.rsqrt(variance + 1e-3)
        called = F.layer_norm(x, (7,), m.w), F.layer_norm(x, (3, 7)), F.rms_norm(x, (7,), m.w)
        return rms(x, 1 + m.w), centered(x, m.w), by_variance, *called

    x = torch.randn(2, 3, 7) + 2
    eager, module = exported(function, x, decomposed=decomposed, w=nn.Parameter(torch.randn(7)))
    assert steps_of(module) == {"fused.norm": 6, "fused.kept": 1}
    assert_like_eager(module, eager, x)


def spelled_out(q, k, v, allowed):
    scores = (q @ k.transpose(-2, -1) / 3).masked_fill(~allowed, -math.inf)
    return F.dropout(scores.softmax(-1), 0.1, training=False) @ v


ATTENTIONS = {
    "called": F.scaled_dot_product_attention,
    "filled": spelled_out,
    "added": lambda q, k, v, allowed: (q * 0.3 @ k.mT + allowed * 2.0).softmax(-1) @ v,
    "chosen": lambda q, k, v, allowed: torch.where(allowed, q @ k.mT, -1e9).softmax(-1) @ v,
}


@both_forms
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_a_decoder_layer_is_its_products(attend, decomposed):
    def function(m, x, allowed):
        batch, length, _ = x.shape
        angles = torch.arange(length)[:, None] * m.rates
        cos, sin = (table.repeat(1, 2) for table in (angles.cos(), angles.sin()))
        q, k, v = (layer(x).view(batch, length, -1, 6).transpose(1, 2) for layer in m.inward)
        q, k = (h * cos + torch.cat((-h[..., 3:], h[..., :3]), -1) * sin for h in (q, k))
        k, v = (h[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for h in (k, v))
        x = x + m.outward(attend(q, k, v, allowed).transpose(1, 2).flatten(2))
        return rms(F.silu(m.gate(x)) * m.up(x), m.rates[0])

    layers = {
        "inward": nn.ModuleList(nn.Linear(10, width) for width in (24, 12, 12)),
        "outward": nn.Linear(24, 10),
        "gate": nn.Linear(10, 9),
        "up": nn.Linear(10, 9),
        "rates": torch.rand(3),
    }

    def inputs(batch, length):
        return torch.randn(batch, length, 10), torch.rand(length, length) > 0.4

    eager, module = exported(
        function, *inputs(2, 5), dynamic=[FREE, FREE], decomposed=decomposed, **layers
    )
    steps = steps_of(module)
    assert (steps["fused.linear"], steps["fused.rotary"], steps["fused.attention"]) == (6, 2, 1)
    assert not steps.keys() & {"reshape", "permute", "transpose", "cos", "add", "silu", "expand"}
    for sizes in ((2, 5), (1, 1), (3, 37), (2, 5)):
        x, allowed = inputs(*sizes)
        allowed[-1] = False  # Zeros from torch's operator, and NaN from a plain softmax.
        assert_like_eager(module, eager, x, allowed)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_reaches_what_it_does_in_eager_code(poison):
    def function(m, x, q, k, v, allowed):
        y = m.conv(x)
        attended = [attend(q, k, v, allowed) for attend in ATTENTIONS.values()]
        return y.relu(), F.max_pool2d(x, 2), F.layer_norm(x, (20,)), F.silu(m.linear(x)), attended

    def inputs():
        heads = [torch.rand(1, 2, 40, 8) for _ in range(3)]
        return [torch.randn(1, 16, 20, 20), *heads, torch.ones(40, 40).tril().bool()]

    layers = {"conv": nn.Conv2d(16, 16, 3, padding=1), "linear": nn.Linear(20, 3)}
    eager, module = exported(function, *inputs(), **layers)
    for place in (1, 2, 3):
        given = inputs()
        given[0][0, 3, 9, 9] = poison
        given[place][0, 1, 39, 2] = poison  # Only the last query may see the last key.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert_like_eager(module, eager, *given)


def test_regions_without_gradients_or_autocast_are_seen_through():
    def function(m, x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            y = m.first(x)
        with torch.autocast("cpu", torch.bfloat16):
            low = m.second(x)
        return y.relu(), low, torch.cond(x.sum() > 0, lambda t: m.first(t).relu(), torch.sin, (x,))

    layers = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    eager, module = exported(function, x := torch.rand(3, 4), **layers)
    assert steps_of(module)["fused.linear"] == 1 and "relu" not in steps_of(module)
    for given in (x, -x):
        assert_like_eager(module, eager, given)


def test_no_pass_removes_a_refusal():
    def function(m, x, index):
        m.table(index), m.table(index)
        torch._assert_async(x.sum() > 0)
        return m.table(torch.arange(x.shape[0])) + x

    x, index = torch.ones(3, 2), torch.tensor([1])
    _, module = exported(
        function, x, index, dynamic=[{0: Dim.DYNAMIC}, None], table=nn.Embedding(4, 2)
    )
    module(x, index)
    for _ in range(2):
        for given in ((x, index + 9), (torch.ones(5, 2), index)):
            with pytest.raises(IndexError, match="out of range"):
                module(*given)
        with pytest.raises(RuntimeError, match="nonzero"):
            module(-x, index)


def test_random_operators_are_neither_kept_nor_merged():
    def function(m, x):
        y = m.conv(x)
        noise = torch.rand(3) + torch.rand(3)
        return F.dropout(y, 0.5) + torch.rand_like(y) + noise, F.dropout(y, 0.5).sum()

    eager, module = exported(function, x := torch.randn(2, 2, 3, 3), conv=nn.Conv2d(2, 4, 1))
    assert_like_eager(module, eager, x)
    assert not torch.equal(module(x)[0], module(x)[0])


def test_each_answer_is_the_callers_own():
    def function(m, x):
        table = torch.arange(4.0) * m.scale
        return table, table[1:], x + table, x + table, x.clone(), x * 1, m.scale.clone()

    eager, module = exported(function, x := torch.ones(4), scale=torch.full((4,), 2.0))
    first = module(x)
    for result in module(x):
        result.mul_(-3)
    assert len({one.untyped_storage().data_ptr() for one in (x, *first)}) == len(first)
    assert_like_eager(module, eager, x)
    assert_like_eager(lambda _: first, eager, torch.ones(4))


def test_a_size_of_one_that_changes_the_graphs_shapes_gives_eagers_result():
    def function(m, x):
        return (m.layer(x).squeeze().view(x.shape[0], 4) + 1, x[:2].expand(2, 4) + 1)

    x = torch.randn(3, 4)
    eager, module = exported(function, x, dynamic=[{0: Dim.DYNAMIC}], layer=nn.Linear(4, 4))
    for given in (x, x[:1]):
        assert_like_eager(module, eager, given)


def test_a_read_never_moves_past_a_write():
    def function(m, x, same):
        y = m.layer(same)
        doubled = same * 2
        x.add_(1)
        return (y + same).relu(), doubled + same * 2

    x = torch.randn(3, 4)
    eager, module = exported(function, x.clone(), x.clone(), layer=nn.Linear(4, 4))
    assert_like_eager(module, eager, x, x)


NORMS = {
    "group": lambda y: F.group_norm(y, 2),
    "instance": F.instance_norm,
    "batch": lambda y: F.batch_norm(y, None, None, training=True),
    "vector": lambda y: y.norm(dim=(2, 3)),
    "distance": lambda y: F.pairwise_distance(y.flatten(2), y.flatten(2) / 2),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_after_a_convolution_keeps_its_precision(norm):
    page = torch.ones(1, 4, 256, 256)
    page[..., 9, :] = 0
    eager, module = exported(lambda m, x: norm(m.conv(x)), page, conv=nn.Conv2d(4, 8, 1))
    assert "fused.convolution" in steps_of(module)
    assert_like_eager(module, eager, page)


BY_LAYOUT = {
    "write": lambda y: (y.flatten(1).mul_(2), y)[1],
    "noise": lambda y: y + torch.randn_like(y),
    "dropout": lambda y: F.dropout(y, 0.5, True),
}


@pytest.mark.parametrize("use", BY_LAYOUT.values(), ids=BY_LAYOUT)
def test_values_that_depend_on_an_inputs_layout_are_eagers(use):
    x = torch.randn(2, 4, 6, 5)
    layouts = x, x.contiguous(memory_format=torch.channels_last)
    for sample in layouts:
        eager, module = exported(lambda m, x: use(m.conv(x)), sample, conv=nn.Conv2d(4, 8, 1))
        for given in layouts:
            answers = []
            for one in (module, eager):
                torch.manual_seed(1)
                answers.append(torch.no_grad()(one)(given))
            assert_near(*answers)


def test_a_node_whose_arguments_do_not_fit_is_refused_by_its_name():
    files = members(saved(mlp()))
    files["models/model.json"] = files["models/model.json"].replace(
        b'"name":"weight"', b'"name":"w"'
    )
    with pytest.raises(pt2kit.errors.UnsupportedError, match="node 'linear'.*do not fit"):
        pt2kit.load_module(rezipped(files), "fast")
