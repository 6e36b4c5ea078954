"""Finding where two archives part."""

import io
import threading

import pytest
import torch
from replay.models import (
    aten,
    conversation,
    exported,
    file_of,
    net,
    node_of,
    sample,
    stateful,
    with_weight_changed,
)
from support import export, import_or_skip, run_python, stock_saved
from torch import nn

import pt2kit
from pt2kit import errors

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")


@pytest.fixture(scope="module")
def base():
    return file_of(exported())


def with_argument():
    node = node_of(program := exported(), aten.add.Tensor, "blocks.1")
    node.kwargs = {"alpha": 1.01}
    return program


def with_operator():
    node_of(program := exported(), aten.gelu.default, "blocks.2.act").target = aten.relu.default
    return program


def with_small_argument():
    model = net()
    model.blocks[0].norm.eps = 2e-5
    return exported(model)


CHANGES = {
    "blocks.1.out": lambda: with_weight_changed("blocks.1.out.weight"),
    "blocks.0.qkv": lambda: with_weight_changed("blocks.0.qkv.weight", 1e-4),
    "blocks.1": with_argument,
    "blocks.2.act": with_operator,
    "blocks.0.norm": with_small_argument,
}


def test_equal_archives_agree(base):
    found = pt2kit.compare(base, io.BytesIO(stock_saved(exported())))
    assert found and found.first is None and not found.ranked and not found.notes
    assert [layer.module for layer in found.layers][:3] == [
        "blocks.0.qkv",
        "blocks.0",
        "blocks.0.out",
    ]


def test_a_decomposed_copy_differs_by_rounding_alone(base):
    found = pt2kit.compare(base, file_of(exported().run_decompositions()))
    assert found and len(found.layers) == 3 * 7 + 1
    assert max(layer.error for layer in found.layers) < 1e-5


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("module", CHANGES)
def test_it_names_the_changed_module(base, module, is_decomposed):
    program = CHANGES[module]()
    program.graph_module.recompile()
    changed = file_of(program.run_decompositions() if is_decomposed else program)
    for files in ((base, changed), (changed, base)):
        found = pt2kit.compare(*files)
        assert found.first.module == found.ranked[0].module == module
        assert bool(found.first.weights) == module.endswith(("out", "qkv"))
    if not is_decomposed:
        assert len(found.ranked) == 1 and found.layers[-1].error > 0 == found.layers[-1].added


def test_it_gives_the_node_the_line_and_the_weight(base):
    found = pt2kit.compare(base, file_of(with_argument()), examples=[(sample(11),)])
    assert not found and found.outputs[0].type == "float32[2, 11, 5]"
    assert found.first.operator == "aten.add.Tensor" and "models.py:" in found.first.source
    assert found.first.source.endswith("return self.norm(x + self.drop(self.act(self.out(mixed))))")
    found = pt2kit.compare(base, file_of(with_weight_changed("head.bias"), strip=True))
    assert (found.first.node, found.first.weights) == ("linear_6", ("head.bias",))
    assert found.first.source.endswith('return {"logits": self.head(self.blocks(x))}')


def test_what_a_layer_adds_is_its_error_on_the_other_sides_input(base):
    changed = with_weight_changed("blocks.0.out.bias", 2)
    with torch.no_grad():
        changed.state_dict["head.weight"].mul_(1.25)
        model = net()
        hidden = model.blocks(sample())
        want, got = model.head(hidden), hidden @ (1.25 * model.head.weight).t() + model.head.bias
    found = pt2kit.compare(base, file_of(changed))
    assert [layer.module for layer in found.ranked] == ["blocks.0.out", "head"]
    added = (want - got).norm() / max(want.norm(), got.norm())
    assert found.ranked[1].added == pytest.approx(added.item(), rel=1e-4)


def test_int8_ranks_the_layer_with_an_outlier_first():
    quantization = import_or_skip("torchao").quantization
    model = net()
    with torch.no_grad():
        model.blocks[1].norm.weight[0] = 0  # So that the outliers below spoil only the scales.
        model.blocks[2].qkv.weight[:, 0] = 30
    f = file_of(exported(model))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    found = pt2kit.compare(f, file_of(exported(model)), trust=True)
    assert found.first.module == "blocks.0.qkv" and found.ranked[0].module == "blocks.2.qkv"
    assert {layer.module.rpartition(".")[2] for layer in found.ranked} == {"qkv", "out", "head"}


def test_a_model_inside_a_wrapper_and_another_dtype(base):
    class Wrapper(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens):
            return (self.model(tokens.double())["logits"],)

    model = net().double()
    with torch.no_grad():
        model.blocks[2].norm.bias += 0.1
    found = pt2kit.compare(base, file_of(exported(Wrapper(model))))
    assert (found.first.module, found.first.weights) == ("blocks.2.norm", ("blocks.2.norm.bias",))
    assert len(found.outputs) == 1 and found.outputs[0].index is not None


def test_a_norm_that_was_folded_into_its_convolution():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1)
    ).eval()
    nn.init.uniform_(model[1].running_var, 4, 9)
    f = file_of(torch.export.export(model, args := (torch.randn(1, 2, 3, 3),)))
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    nn.init.zeros_(model[3].bias)
    assert pt2kit.compare(f, file_of(torch.export.export(model, args))).first.module == "3"


def test_state_that_an_earlier_call_spoilt():
    found = pt2kit.compare(file_of(stateful(), examples=conversation()), file_of(stateful(1)))
    assert [output.model for output in found.outputs if not output.ok] == ["read", "read"]
    assert (found.model, found.example, found.first.module) == ("fill", 0, "cache.project")


def test_two_models_of_one_archive():
    f = file_of({"base": exported(), "tuned": with_weight_changed("head.bias")})
    assert pt2kit.compare(f) and pt2kit.compare(f, model=("base", "tuned")).first.module == "head"
    assert pt2kit.compare(file_of(exported()), f, model=(None, "tuned")).first.module == "head"
    with pytest.raises(pt2kit.Pt2Error, match="no model in common"):
        pt2kit.compare(f, file_of(exported()))


def in_subgraphs(inner=1.0, limit=0):
    def forward(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = x.sin()
        x = torch.cond(x.sum() > limit, lambda y: y.exp() * inner, lambda y: y.cos(), (x,))
        return x.tanh()

    return file_of(export(forward, torch.ones(3)))


def test_it_looks_inside_subgraphs_and_notices_another_branch():
    assert pt2kit.compare(in_subgraphs(), in_subgraphs(2.0)).first.operator == "aten.mul.Tensor"
    assert pt2kit.compare(in_subgraphs(), in_subgraphs(limit=9)).first.operator == "aten.gt.Scalar"


def test_both_sides_draw_the_same_random_numbers():
    def program(scale):
        return file_of(export(lambda m, x: (x + torch.rand(9)).exp() * scale + torch.randn(9), X))

    before = torch.get_rng_state()
    assert pt2kit.compare(program(1), tolerances=0)
    assert [x.operator for x in pt2kit.compare(program(1), program(2)).ranked] == [
        "aten.mul.Tensor"
    ]
    assert torch.equal(before, torch.get_rng_state())


X = torch.linspace(-1, 1, 9)


def test_a_difference_that_comes_to_nothing_is_passed_over():
    def program(fill, scale):
        def forward(m, x):
            scratch = torch.empty(9).copy_(x)
            return scratch.masked_fill(x > 0, fill).softmax(0) * scale

        return file_of(export(forward, X))

    assert pt2kit.compare(program(-1e4, 1), program(-1e9, 1)).first is None
    assert pt2kit.compare(program(-1e4, 1), program(-1e9, 2)).first.operator == "aten.mul.Tensor"


def test_another_shape_is_a_difference():
    a, b = (file_of(export(lambda m, x, n=n: x.exp()[:n].sum(), X)) for n in (3, 4))
    found = pt2kit.compare(a, b)
    assert found.first.operator == "aten.slice.Tensor" and found.first.added == float("inf")


def test_it_finds_the_first_nan():
    def program(shift):
        return file_of(export(lambda m, x: (x.exp() - shift).log().abs() * 2, X))

    found = pt2kit.compare(program(0), program(1))
    assert found.nan_in_a is None and found.nan_in_b.operator == "aten.log.default"
    assert found.first.operator == "aten.sub.Tensor"
    assert pt2kit.compare(program(1)).nan_in_a.node == "log"


@pytest.mark.parametrize("failing", [0, 1])
def test_a_side_that_fails_is_named_and_leaves_no_thread(failing, tmp_path):
    paths = [tmp_path / "a.pt2", tmp_path / "b.pt2"]
    for n, path in enumerate(paths):
        step = 99 * (n == failing)
        pt2kit.save(export(lambda m, x, i, s=step: x.exp()[i + s].sin(), X, torch.arange(2)), path)
    before = threading.enumerate()
    with pytest.raises(pt2kit.Pt2Error, match=f"{paths[failing].name}: 'model' failed with Index"):
        pt2kit.compare(*paths)
    assert threading.enumerate() == before


def test_inputs_must_fit_both_and_the_page_replaces_no_archive(base, tmp_path):
    with pytest.raises(errors.InputError, match="One program takes"):
        pt2kit.compare(base, file_of(export(lambda m, x, y: x + y, X, X.clone())))
    (path := tmp_path / "a.pt2").write_bytes(base.getvalue())
    with pytest.raises(ValueError, match="would replace"):
        pt2kit.compare(base, path, page=path)


@pytest.mark.skipif("sys.platform != 'linux'", reason="it reads /proc")
def test_memory_is_that_of_two_calls_and_not_of_all_their_values(tmp_path):
    def chain(scale):
        def forward(m, x):
            x = x.expand(2 << 20) * scale
            for _ in range(60):
                x = x * 1.001
            return x.mean()

        return export(forward, torch.ones(1))

    for scale in (1, 2):
        pt2kit.save(chain(scale), tmp_path / f"{scale}.pt2")
    code = """
        import re, sys, torch, pt2kit
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        pt2kit.compare, pt2kit.load_module(sys.argv[1])(torch.ones(1))
        before = peak()
        assert pt2kit.compare(*sys.argv[1:]).first.node == "mul"
        print(peak() - before)
    """
    # One side's 60 values come to 480 MiB.
    assert int(run_python(code, tmp_path / "1.pt2", tmp_path / "2.pt2")) < 160


def test_tensors_inside_vmap_are_passed_over():
    def program(scale):
        return file_of(export(lambda m, x: torch.vmap(torch.sin)(x) * scale, X))

    assert pt2kit.compare(program(1), program(2)).first.operator == "aten.mul.Tensor"


def test_forward_mode_ad_is_compared_at_its_outputs():
    try:
        program = export(lambda m, x: torch.func.jvp(torch.sin, (x,), (x,)), X)
    except AssertionError:
        pytest.skip("this torch cannot export jvp")
    found = pt2kit.compare(file_of(program))
    assert found and "forward-mode" in found.notes[0]


def test_a_node_that_one_side_lacks_is_the_place(base):
    model = net()
    block = model.blocks[1]
    block.norm.register_forward_hook(lambda _, inputs, y: y + inputs[0])
    for program in (exported(model), exported(model).run_decompositions()):
        for files, side in (((base, file_of(program)), "b"), ((file_of(program), base), "a")):
            found = pt2kit.compare(*files)
            first = found.first
            assert (first.only_in, first.operator, first.other) == (side, "aten.add.Tensor", None)
            assert first.module.startswith("blocks.1")
            assert all(layer.added < 1e-5 for layer in found.ranked[1:])


def test_a_lost_write_to_state_is_named():
    def program(function):
        return file_of(export(function, X, buffers={"cache": torch.zeros(9)}))

    found = pt2kit.compare(
        program(lambda m, x: m.cache.add_(x) * 2), program(lambda m, x: m.cache * 2)
    )
    assert "after add_" in found.notes[0] and "the second side lacks" in found.notes[0]


def test_the_calls_of_both_sides_are_made_once_and_no_model_is_passed_over():
    whole, part = file_of(stateful(), examples=conversation()), conversation()[:1]
    assert len(pt2kit.compare(whole, io.BytesIO(whole.getvalue())).outputs) == 5
    assert not pt2kit.compare(file_of(stateful(1), examples=part), whole)
    found = pt2kit.compare(file_of(stateful(), examples=part))
    assert [output.model for output in found.outputs] == ["fill", "read", "other"]
    assert "['read', 'other']" in pt2kit.compare(whole, examples=part).notes[0]
    apart = file_of(stateful() | {"read": stateful()["read"]})
    assert "share their state on one side" in pt2kit.compare(whole, apart).problems[0]
    only = file_of({"fill": stateful()["fill"]})
    with pytest.raises(pt2kit.Pt2Error, match=r"cannot run \['read'\]"):
        pt2kit.compare(whole, only)
    with pytest.warns(pt2kit.Pt2Warning, match="left out"):
        assert len(pt2kit.compare(whole, only, model="fill").outputs) == 1


class Head(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.finish = nn.Linear(9, 4), finish

    def forward(self, x):
        return {"input": x * 2, "result": self.finish(self.layer(x))}


@pytest.mark.parametrize(
    ("finish", "name"),
    [
        (lambda y: y.softmax(-1), "softmax"),
        (lambda y: y.argmax(), "argmax"),
        (lambda y: (y.tanh() * 3).double(), "tanh"),
    ],
)
def test_an_extra_last_step_is_named_in_either_order(finish, name):
    plain, longer = (file_of(torch.export.export(Head(f), (X,))) for f in (lambda y: y, finish))
    for files, side in (((plain, longer), "b"), ((longer, plain), "a")):
        found = pt2kit.compare(*files)
        assert not found and found.first.only_in == side
        assert name in found.first.operator + "".join(found.notes)


@pytest.mark.parametrize("finish", [torch.Tensor.float, lambda y: y * torch.full((4,), 2.0)])
def test_a_node_that_only_widens_is_not_blamed_for_the_rounding_before_it(finish):
    full = torch.export.export(Head(finish), (X,))
    half = Head(finish).bfloat16()
    half.layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    found = pt2kit.compare(file_of(full), file_of(torch.export.export(half, (X,))))
    assert not found and found.first.module == "layer"


def test_a_cast_that_loses_nothing_adds_nothing_and_one_that_loses_is_blamed():
    plain, rounded = (
        file_of(torch.export.export(Head(finish), (X,)))
        for finish in (lambda y: y.float().float(), lambda y: y.bfloat16().float())
    )
    found = pt2kit.compare(plain, rounded)
    assert not found and [layer.node for layer in found.ranked] == ["to"]
