"""Calls that the trace did not see get the eager model's answer or a refusal, however they run."""

import contextlib
import inspect
import io
import random

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake, needs_cpp
from support import Function, export, saved, stock_saved
from torch.export import Dim
from torch.testing import assert_close

import pt2kit
from pt2kit.errors import InputError, UnsupportedError

REFUSED = (InputError, c_api.Failed)
WAYS = [
    "python",
    "fx",
    pytest.param("cpp", marks=needs_cpp),
    pytest.param("fast", marks=needs_cpp),
    pytest.param("plan", marks=needs_cmake),
]


@pytest.fixture(params=WAYS)
def load(request, tmp_path):
    """From a program to a function that runs it."""
    way = request.param
    if way in ("cpp", "fast"):
        request.getfixturevalue("shared_cache")

    def load(program):
        if way == "plan":
            path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt2"
            path.write_bytes(saved(program, cpp=True))
            return c_api.module_of(path)
        file = io.BytesIO(saved(program))
        return pt2kit.load(file).module() if way == "fx" else pt2kit.load_module(file, way)

    return load


def module_of(program, **options):
    return pt2kit.load_module(io.BytesIO(saved(program)), **options)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Encoder(torch.nn.Module):
    def forward(self, ids, mask, types):
        return ids * 100 + mask * 10 + types


def test_what_was_exported_by_keyword_is_keyword_only():
    ids, mask, types = torch.arange(3.0)[:, None].unbind()
    program = torch.export.export(Encoder(), (ids,), {"types": types, "mask": mask})
    module = module_of(program)
    assert str(inspect.signature(module.forward)) == "(ids, *, types, mask)"
    assert module(ids, mask=mask, types=types) == module(types=types, mask=mask, ids=ids) == 12
    for args, kwargs in (((ids, mask, types), {}), ((ids, types), {"mask": mask})):
        with pytest.raises(InputError, match=r"\['types', 'mask'\] as keywords.*by keyword"):
            module(*args, **kwargs)


def frames(_, x):
    """Windows that are cut by the strides and the offset that it is given."""
    rows, step = x.stride()
    return x.as_strided((x.shape[0], 3, 4), (rows, 2 * step, step), x.storage_offset()) * 1


def flat(_, x):
    return (x * 2).contiguous().view(-1).cumsum(0)


def in_a_branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: flat(m, x), lambda x: flat(m, x) + 1, (x,))


def layouts_of(x):
    """The same values as they may lie in memory."""
    rows, columns = x.shape
    return {
        "contiguous": x.clone(),
        "column-major": x.T.contiguous().T,
        "one channel of two": torch.stack([-x, x], -1)[..., 1],
        "further on": torch.cat([-x, x])[rows:],
        "with padding": torch.nn.functional.pad(x, (1, 2))[:, 1 : columns + 1],
    }


@pytest.mark.parametrize("function", [frames, flat, in_a_branch])
@pytest.mark.parametrize("sample", layouts_of(torch.ones(2, 8)))
def test_any_layout_gives_the_answer_whatever_the_sample_had(load, function, sample):
    x = torch.arange(16.0).view(2, 8)
    module = load(export(function, layouts_of(x)[sample]).run_decompositions())
    for name, given in layouts_of(x + 1).items():
        assert_close(module(given), function(None, x + 1), msg=name)


@pytest.mark.parametrize("sample", ["contiguous", "column-major", "one channel of two"])
def test_layouts_follow_dynamic_sizes(load, sample):
    def function(_, x):
        return x.as_strided(x.shape, x.stride()).flatten() + flat(_, x)

    x = layouts_of(torch.ones(3, 5))[sample].detach()
    module = load(export(function, x, dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}]).run_decompositions())
    x = torch.arange(28.0).view(4, 7)
    for name, given in layouts_of(x).items():
        assert_close(module(given), function(None, x), msg=name)


def test_a_picture_that_was_decoded_with_its_channels_last(load):
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 2))
    x = torch.randn(1, 8, 8, 3).permute(0, 3, 1, 2)
    assert_close(load(torch.export.export(net, (x.contiguous(),)).run_decompositions())(x), net(x))


@pytest.mark.parametrize("is_functional", [False, True])
def test_writes_reach_the_caller_through_the_copy(load, is_functional):
    def function(m, x):
        return flat(m, x.add_(1))

    program = export(function, torch.ones(2, 4))
    module = load(program.run_decompositions() if is_functional else program)
    stereo = torch.arange(16.0).view(2, 4, 2)
    want = stereo.clone()
    assert_close(module(stereo[..., 1]), function(None, want[..., 1]))
    assert_close(stereo, want)


def test_an_input_that_is_only_read_may_be_expanded_or_need_a_gradient():
    module = module_of(export(flat, torch.ones(2, 3)))
    row = torch.arange(3.0, requires_grad=True)
    module(row.expand(2, 3)).sum().backward()
    assert row.grad.tolist() == [18, 14, 10]


def test_an_input_is_copied_only_where_the_graph_relies_on_its_layout():
    module = module_of(
        export(lambda m, x, y: (x[0], y[0], flat(m, y)), *torch.ones(2, 2, 3).clone())
    )
    for name, x in layouts_of(torch.ones(2, 3)).items():
        first, second, _ = module(x, x)
        assert first.data_ptr() == x.data_ptr(), name
        assert (second.data_ptr() == x.data_ptr()) == x.is_contiguous(), name


def test_an_expanded_sample(load):
    row = torch.arange(8.0)
    module = load(export(lambda m, x: x.view(2, 2, 4) * 2, row.expand(2, 8)))
    assert_close(module(x := torch.randn(2, 8)), x.view(2, 2, 4) * 2)
    module = load(export(frames, row.expand(2, 8)))
    assert_close(module(row.expand(2, 8)), frames(None, row.expand(2, 8)))
    with pytest.raises(REFUSED, match="strides.*of an expanded tensor"):
        module(x)


@pytest.mark.parametrize("trace", ["compile", "vmap", "export"])
def test_a_traced_module_brings_its_inputs_to_their_layout(trace):
    module = module_of(export(flat, torch.ones(2, 3)))
    x = torch.arange(6.0).view(3, 2).T
    torch._dynamo.reset()
    if trace == "compile":
        found = torch.compile(module, backend="eager", fullgraph=True)(x)
    elif trace == "vmap":
        found = torch.vmap(module)(x[None])[0]
    else:
        found = torch.export.export(module, (x,)).module()(x)
    assert_close(found, flat(None, x))


def test_a_memory_format_is_refused_only_if_the_graph_has_the_strides():
    conv, x = torch.nn.Conv2d(2, 2, 2), torch.randn(1, 2, 3, 3)

    def by_address(m, x):
        return (y := m.conv(x)).as_strided(y.shape, y.stride())

    with pytest.raises(UnsupportedError, match="'conv.weight' cannot change its memory format"):
        module_of(export(by_address, x, conv=conv)).to(memory_format=torch.channels_last)
    module = module_of(torch.export.export(conv, (x,))).to(memory_format=torch.channels_last)
    assert_close(module(x), conv(x))


def add_and_read(_, x, y):
    return x.add_(1) + y


def test_a_write_is_not_hidden_from_another_input_in_the_same_memory(load):
    program = export(add_and_read, torch.ones(2, 2), torch.ones(2, 2))
    x = torch.zeros(3, 2)
    assert load(program)(x[:2], x[:2]).tolist() == [[2, 2], [2, 2]]
    functional = load(program.run_decompositions())
    for other in (x[:2], x[1:]):
        with pytest.raises(REFUSED, match="shares? memory"):
            functional(x[:2], other)
    left, right = torch.zeros(2, 2, 2).unbind(-1)
    assert functional(left, right).tolist() == left.tolist() == [[1, 1], [1, 1]]
    copying = load(export(lambda m, x, y: flat(m, add_and_read(m, x, y)), x[:2], torch.ones(2, 2)))
    with pytest.raises(REFUSED, match="shares? memory"):
        copying(left, left)


def test_inputs_that_were_one_tensor_at_export_give_the_answer_or_must_be_equal(load):
    x = torch.ones(2)
    program = export(lambda m, a, b: a - 2 * b, x, x)
    module = load(program)
    assert module(x * 3, x * 3).tolist() == [-3, -3]
    if program.module()(x * 3, x).tolist() == [1, 1]:  # This torch keeps them apart.
        assert module(x * 3, x).tolist() == [1, 1]
        return
    with pytest.raises(REFUSED, match="args_. must equal args_., since they were one tensor"):
        module(x * 3, x)
    saved_again = load(pt2kit.load(io.BytesIO(saved(program))))
    with pytest.raises(REFUSED, match="must equal"):
        saved_again(x * 3, x)


@pytest.mark.parametrize(
    ("exported", "given"),
    [
        (torch.float32, torch.uint8),
        (torch.float32, torch.int64),
        (torch.float32, torch.complex64),
        (torch.int64, torch.float32),
        (torch.int64, torch.bool),
        (torch.int64, torch.uint8),
        (torch.bool, torch.int64),
    ],
    ids=str,
)
def test_another_kind_of_dtype_is_refused(load, exported, given):
    module = load(export(lambda m, x: x * 2, torch.ones(2, dtype=exported)))
    words = [f"(torch.)?{str(dtype).removeprefix('torch.')}" for dtype in (exported, given)]
    with pytest.raises(REFUSED, match=f"args_0 must be {words[0]}, not {words[1]}"):
        module(torch.ones(2, dtype=given))


def test_another_width_is_promoted_as_in_eager_code(load):
    table = torch.nn.Embedding(4, 2)

    def function(m, ids, x):
        return table(ids[1:] + torch.arange(2, dtype=torch.int64)).clamp_min(1e-12) * x / 128

    module = load(export(function, torch.arange(3), torch.ones(2), table=table))
    call = torch.arange(3, dtype=torch.int32), torch.tensor([0.1, 0.2], dtype=torch.float64)
    assert_close(module(*call), function(None, *call))


FIXING = {
    "tiny": (lambda y: y.clamp_min(torch.finfo(y.dtype).tiny), "a limit of float32"),
    "min": (lambda y: y.masked_fill(y > 0, torch.finfo(y.dtype).min), "a limit of float32"),
    "twice eps": (lambda y: y + 2 * torch.finfo(y.dtype).eps, "a limit of float32"),
    "root of tiny": (lambda y: y + torch.finfo(y.dtype).tiny ** 0.5, "a limit of float32"),
    "nearly one": (lambda y: y.clamp_max(1 - torch.finfo(y.dtype).eps), "a limit of float32"),
    "a factory": (lambda y: y * torch.full((2,), 0.1, dtype=y.dtype), "names float32"),
    "a cast": (lambda y: (y > 0).to(y.dtype) * 0.1, "names float32"),
    "a literal": (lambda y: y * y.new_tensor([0.1, 0.2]), "float32"),
    "bits": (lambda y: y.view(torch.int32), "reads the bits"),
}


@pytest.mark.parametrize(("then", "reason"), FIXING.values(), ids=FIXING)
def test_another_width_is_refused_where_the_graph_has_fixed_its_own(load, then, reason):
    module = load(export(lambda m, x: then(x * 2), torch.ones(2)))
    with pytest.raises(REFUSED, match=f"args_0 must be .*float32.*, since node .*{reason}"):
        module(torch.ones(2, dtype=torch.float64))


@pytest.mark.parametrize(("then", "reason"), FIXING.values(), ids=FIXING)
def test_a_cast_of_the_weights_is_refused_there_too(then, reason):
    weight = torch.nn.Parameter(torch.ones(2))
    program = export(lambda m, ids: then(m.weight[ids]), torch.arange(2), weight=weight)
    module, message = module_of(program), f"'weight' cannot go from torch.float32 .*{reason}"
    for cast in (
        module.half,
        lambda: module.load_state_dict({"weight": weight.double()}, assign=True),
        lambda: pt2kit.load(io.BytesIO(saved(program))).module().double()(torch.arange(2)),
    ):
        with pytest.raises(UnsupportedError, match=message):
            cast()
    assert_close(module.float()(torch.arange(2)), then(weight))


def test_a_graph_that_names_no_dtype_follows_a_cast():
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4, eps=1e-12))
    module, x = module_of(torch.export.export(net, (torch.ones(4),))), torch.randn(4).double()
    assert_close(module.double()(x), net.double()(x), rtol=0, atol=0)


def by_default(_, x, n):
    """Each result takes the default dtype."""
    return (
        torch.zeros(3).index_add(0, n % 3, x),
        torch.arange(1, 7) * torch.pi / 5.1,
        torch.arange(0, 1, 0.1),
        torch.linspace(0, 1, 7),
        torch.linspace(n[0], n[1], 7),
        torch.full((2,), 0.1),
        torch.eye(2),
        torch.hann_window(5),
        n / 7,
        n.sqrt(),
        0.3**n,
        n.atan2(n + 1),
        (n > 1) * 0.1,
        torch.where(n > 1, 0.1, 0.2),
        torch.where(n > 1, n, 0.2),
        torch.div(x.shape[0], 7),
        torch.view_as_real(torch.fft.fft(n)),
        torch.view_as_real(n * 0.1j),
        torch.cond(n.sum() > 0, lambda n: n / 3, lambda n: n / 7, (n,)),
        n.float_power(0.3),
    )


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize(
    ("exported", "running"),
    [(torch.float64, torch.float32), (torch.float32, torch.float64)],
    ids=str,
)
def test_the_running_process_has_no_say_in_the_default_dtype(
    load, exported, running, is_decomposed
):
    with default_dtype(exported):
        call = torch.rand(5), torch.arange(5)
        program = export(by_default, *call, dynamic=[{0: Dim.AUTO}] * 2)
        program = program.run_decompositions() if is_decomposed else program
        want = program.module(check_guards=False)(*call)  # torch 2.9 cannot run these guards.
    with default_dtype(running):
        assert_close(load(program)(*call), want, rtol=0, atol=0)


def test_the_default_dtype_may_change_after_loading():
    with default_dtype(torch.float64):
        data = stock_saved(export(lambda m, n: n / 7, n := torch.arange(3)))
        module, fx = pt2kit.load_module(io.BytesIO(data)), pt2kit.load(io.BytesIO(data)).module()
    assert_close(module(n), n.double() / 7, rtol=0, atol=0)
    with pytest.raises(UnsupportedError, match="node 'div'.*default dtype float64.*Load it again"):
        fx(n)


def test_compare_sees_the_nodes_that_got_a_dtype(tmp_path):
    n = torch.arange(4)
    for name, function in (("a", lambda m, n: (n / 3).sin()), ("b", lambda m, n: (n / 5).sin())):
        pt2kit.save(export(function, n), tmp_path / f"{name}.pt2")
    assert "div" in repr(pt2kit.compare(tmp_path / "a.pt2", tmp_path / "b.pt2").first)


STEPS = [
    lambda x: x.contiguous(),
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x * 2,
    lambda x: x[None],
    lambda x: x.as_strided(x.shape, x.stride(), x.storage_offset()),
    lambda x: x.flip(0),
    lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
]


@pytest.mark.parametrize("seed", range(20))
def test_random_views_of_random_layouts(seed):
    chance = random.Random(seed)
    steps = chance.choices(STEPS, k=5)

    def function(_, x):
        for step in steps:
            x = step(x)
        return x + 0

    def laid_out(x):
        order = chance.sample(range(3), 3)
        padded = torch.nn.functional.pad(x.permute(order), (chance.randrange(2), 0)).contiguous()
        return padded[..., -x.shape[order[-1]] :].permute([order.index(dim) for dim in range(3)])

    x = torch.arange(24.0).view(2, 3, 4)
    module = module_of(torch.export.export(Function(function), (laid_out(x),)).run_decompositions())
    for _ in range(8):
        assert_close(module(laid_out(x)), function(None, x))


def blank_linear():
    with torch.device("meta"):
        net = torch.nn.Linear(4, 2, bias=False)
        net.register_buffer("scale", torch.ones(2), persistent=False)
        return saved(export(lambda m, x: m.net(x).mul_(m.net.scale), torch.ones(3, 4), net=net))


@pytest.mark.filterwarnings("ignore:.*had no data")
@pytest.mark.parametrize("map_location", [None, "cpu", "meta"])
def test_the_fx_module_of_a_blank_program_makes_up_no_answer(map_location):
    module = pt2kit.load(io.BytesIO(blank_linear()), map_location=map_location).module()
    assert module(torch.ones(3, 4, device="meta")).shape == (3, 2)
    with pytest.raises(RuntimeError, match="meta"):  # Unless torch itself refuses.
        module(torch.ones(3, 4))


LOADERS = {
    "load_module": pt2kit.load_module,
    "fx": lambda *args, **options: pt2kit.load(*args, **options).module(),
}


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_memory_from_to_empty_is_refused_until_it_has_values(loader):
    module = loader(io.BytesIO(blank_linear()), map_location="meta")
    module.to_empty(device="cpu")
    with pytest.raises(InputError, match="'net.weight' has had no values since to_empty"):
        module(torch.ones(3, 4))
    module.load_state_dict({"net.weight": torch.ones(2, 4)})
    with pytest.raises(InputError, match="'net.scale' has had no values"):
        module(torch.ones(3, 4))
    module.net.scale.data.fill_(2)
    assert module(torch.ones(3, 4)).eq(8).all()


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_to_empty_keeps_the_weights_that_have_values(loader):
    module = loader(io.BytesIO(blank_linear()), map_location="meta")
    module.net.scale = torch.tensor([2.0, 3.0])
    module.to_empty(device="cpu").load_state_dict({"net.weight": torch.ones(2, 4)})
    assert module(torch.ones(3, 4))[0].tolist() == [8, 12]


@pytest.mark.filterwarnings("ignore:.*had no data")
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_weight_that_went_to_meta_after_the_trace_makes_up_no_answer(loader):
    program = torch.export.export(torch.nn.Linear(4, 2, bias=False), (torch.ones(3, 4),))
    program.state_dict["weight"] = torch.nn.Parameter(torch.empty(2, 4, device="meta"))
    module = loader(io.BytesIO(saved(program)))
    with pytest.raises(RuntimeError, match="meta"):  # Unless torch itself refuses.
        module(torch.ones(3, 4))


def test_a_cast_that_fails_for_a_narrower_input_names_that_input():
    mask = torch.ones(3, dtype=torch.int64)
    module = module_of(export(lambda _, mask: mask.to(torch.float32), mask))
    with pytest.raises(InputError, match="Pass args.* as torch.int64, or export"):
        module(mask.int())


def test_a_float_is_not_the_integer_that_was_exported():
    module = module_of(export(lambda _, x, k: x * k, torch.arange(3), 2))
    with pytest.raises(InputError, match="must be 2, not 2.0"):
        module(torch.arange(3), 2.0)


def test_the_fx_module_of_a_program_without_samples_checks_ranks():
    rows = {0: Dim("rows")}
    program = export(lambda _, x, y: x + y, torch.ones(4), torch.ones(4), dynamic=(rows, rows))
    program.example_inputs = None
    module = pt2kit.load(io.BytesIO(saved(program))).module()
    with pytest.raises(RuntimeError, match="dimensions"):
        module(torch.ones(3), torch.ones(3, 1))
