"""Awkward programs, each compiled for itself."""

import collections
import copy

import pytest
import torch
from compiled_models import (
    QUICK,
    Bound,
    Head,
    Net,
    export_bound,
    export_head,
    needs_compiler,
    stock_compile,
)
from support import export, run
from torch.export import Dim
from torch.nn import Parameter
from torch.utils import _pytree as pytree

import pt2kit
from pt2kit.errors import InputError, UnsupportedError

pytestmark = [needs_compiler, pytest.mark.slow]
Pair = collections.namedtuple("Pair", ["low", "high"])
pytree._register_namedtuple(Pair, serialized_type_name="test_kinds.Pair")


def values(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def weights(seed=0):
    def forward(m, x):
        y = x @ m.turned + m.row + m.column + m.wide.sum(0) + m.other_row + m.half_.float()
        m.count.add_(1)
        y = y * m.mask + m.count + m.nothing.sum() + m.one + m.whole.sum(0) + m.plain
        return y + torch.tensor([1.0, 2.0] * 8), m.turned

    base = values(16, 16, seed=seed)
    program = export(
        forward,
        values(3, 16),
        turned=Parameter(values(16, 16, seed=seed + 1).T),
        whole=Parameter(base),
        row=Parameter(base[2]),
        other_row=Parameter(base[5]),
        one=Parameter(values(1, seed=seed)),
        plain=values(16),
        buffers={
            "column": base[:, 3],
            "wide": values(1, 16, seed=seed).expand(4, 16),
            "half_": values(16, seed=seed).bfloat16(),
            "mask": values(16, seed=seed) > 0,
            "count": torch.tensor(seed),
            "nothing": torch.zeros(0),
        },
    )
    return program, [(values(3, 16, seed=4),)] * 2


def containers():
    def forward(m, pair, nothing, word, unused, flag):
        y = pair.low + pair.high
        return {"pair": Pair(y, y), "same": pair.low, "rest": [None, 3, y[1:].T]}

    args = (Pair(values(3, 4), values(3, 4, seed=1)), None, "word", values(2), False)
    return export(forward, *args), [args]


def sizes():
    def forward(m, x, y, image):
        chosen = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,))
        return (
            chosen,
            y[::2] + x[:, 0],
            (x > 0).nonzero(),
            image * 2,
            x.shape[0] * 2,
            x.max().item(),
        )

    def inputs(n):
        return (
            values(4, n).T,
            values(2 * n),
            values(2, 3, n, 5).to(memory_format=torch.channels_last),
        )

    rows = Dim("rows", max=32)
    program = export(forward, *inputs(6), dynamic=[{0: rows}, {0: 2 * rows}, {2: rows}])
    return program, [inputs(9), tuple(x.contiguous() for x in inputs(7)), inputs(2)]


def training():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    return torch.export.export(net, (values(2, 3, 8, 8),)), [(values(2, 3, 8, 8, seed=1),)] * 2


def assert_same_runs(module, reference, calls):
    for args in calls:
        got, want = (pytree.tree_flatten(run(m, args)[0]) for m in (module, reference))
        assert got[1] == want[1]
        for a, b in zip(got[0], want[0], strict=True):
            assert isinstance(a, torch.Tensor) or type(a) is type(b)
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4)


def compiled(program, path, share_weights=False, **configs):
    return pt2kit.aoti_compile_and_package(
        program, package_path=path, inductor_configs=QUICK | configs, share_weights=share_weights
    )


@pytest.mark.parametrize("share_weights", [False, True])
@pytest.mark.parametrize("make", [weights, containers, sizes, training])
def test_the_build_and_the_program_match_the_original(make, share_weights, tmp_path):
    program, calls = make()
    path = compiled(program, tmp_path / "a.pt2", share_weights)
    for runtime in ("aoti", "python"):
        assert_same_runs(pt2kit.load_module(path, runtime, mmap=True), make()[0].module(), calls)
    if make is weights:
        runner, (other, _) = pt2kit.aoti_load_package(path), weights(seed=7)
        runner.load_constants(copy.deepcopy(other.state_dict), check_full_update=True)
        assert_same_runs(runner, other.module(), calls)


def test_a_stock_package_is_checked_by_its_source(tmp_path):
    program, calls = sizes()
    runner = pt2kit.aoti_load_package(
        pt2kit.package_aoti(tmp_path / "a.pt2", stock_compile(program))
    )
    for args in calls:
        torch.testing.assert_close(runner(*args)[:4], program.module()(*args)[:4])
    x, y, image = calls[0]
    for args in ((x, y[2:], image), (x, y, image[:, :, 1:])):
        with pytest.raises(InputError):
            runner(*args)


def layers():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16)).eval()
    return torch.export.export(net, (values(2, 3, 8, 8),)), [(values(2, 3, 8, 8, seed=1),)]


@pytest.mark.parametrize("option", ["freezing", "aot_inductor.use_runtime_constant_folding"])
def test_weights_that_the_compiler_folds_are_replaced_wholly_or_not_at_all(option, tmp_path):
    program, calls = layers()
    with torch.no_grad():  # Otherwise nothing is frozen.
        runner = pt2kit.aoti_load_package(compiled(program, tmp_path / "a.pt2", **{option: True}))
    assert_same_runs(runner, program.module(), calls)
    twin, changed = copy.deepcopy(runner), layers()[0].module()
    for module in (twin, changed):
        module.get_parameter("0.weight").data.mul_(2)
    assert_same_runs(twin, changed, calls)
    other = layers()[0].module()
    other.load_state_dict({name: value + 1 for name, value in other.state_dict().items()})
    if option == "freezing":
        with pytest.raises(UnsupportedError, match="inside the compiled code"):
            runner.load_constants(other.state_dict(), check_full_update=True)
    else:
        runner.load_constants(other.state_dict(), check_full_update=True)
        assert_same_runs(runner, other, calls)


def test_a_weight_that_freezing_keeps_and_also_folds_is_followed(tmp_path):
    def forward(m, x):
        return x * m.table + x @ m.table.exp()

    x = values(16, 16)
    with torch.no_grad():
        program = export(forward, x, table=Parameter(values(16, 16, seed=1)))
        runner = pt2kit.aoti_load_package(compiled(program, tmp_path / "a.pt2", freezing=True))
        runner.table.data.mul_(0.5)
        torch.testing.assert_close(runner(x), forward(runner, x))


def test_models_that_differ_only_in_their_weights_keep_their_own(tmp_path):
    nets, x = {"a": Net(0), "b": Net(1)}, values(3, 256)
    path = compiled({name: export_head(net) for name, net in nets.items()}, tmp_path / "a.pt2")
    for name, runner in pt2kit.load_pt2(path).aoti_runners.items():
        torch.testing.assert_close(runner(x), Head(nets[name])(x))


@pytest.mark.parametrize("share_weights", [False, True])
def test_torchbind_beside_its_program(share_weights, tmp_path):
    path, x = compiled(export_bound(), str(tmp_path / "a.pt2"), share_weights), values(2, 16)
    for runtime in ("aoti", "python"):
        torch.testing.assert_close(pt2kit.load_module(path, runtime)(x), Bound()(x))
    if not share_weights:
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), Bound()(x))
