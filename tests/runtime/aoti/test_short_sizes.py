"""Calls in which a dynamic size is 0 or 1, which the compiler took to be at least 2."""

import contextlib
import copy
import pickle

import pytest
import torch
from compiled_models import QUICK, edited, kept, needs_compiler, stock_compile
from support import export
from torch.export import Dim
from torch.nn import functional

import pt2kit
from pt2kit.archive.builds.size_conditions import size_conditions
from pt2kit.errors import InputError
from pt2kit.fx.encode.program import ProgramEncoder
from pt2kit.syntax.sizes import evaluate_size, normal_form

#: Functions of a tensor of batch x length x 4, whose compiled code is right for a length of 1.
SOUND = {
    "first": lambda x: x[:, 0] * 2,
    "last": lambda x: x[:, -1] * 2,
    "last as a slice": lambda x: x[:, -1:] * 2,
    "sum": lambda x: x.softmax(1).sum(1),
    "attention": lambda x: x @ x.mT @ x,
    "features": lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1),
    "padded convolution": lambda x: functional.conv1d(x.mT, torch.ones(2, 4, 3), padding=1),
    "flip": lambda x: x.flip(1),
}
UNSOUND = {
    "second": lambda x: x[:, 1] * 2,
    "second to last": lambda x: x[:, -2] * 2,
    "counted from the size": lambda x: x[:, x.shape[1] - 2] * 2,
    "first two": lambda x: x[:, :2] * 2,
    "last two": lambda x: x[:, -2:].sum(1),
    "narrowed": lambda x: x.narrow(1, 1, 1) * 2,
    "a view for an operator": lambda x: x[:, 1] @ x.new_ones(4, 16),
    "all but one": lambda x: x[:, 1:] * 2,
    "constant index": lambda x: x[:, torch.tensor([1, 0])],
    "window": lambda x: functional.conv1d(x.mT, torch.ones(2, 4, 2)),
    "reflected": lambda x: functional.pad(x.mT, (1, 1), mode="reflect"),
}
#: The source has no trace of these, or the compiler is not asked.
ONLY_IN_THE_GRAPH = {
    "squeezed": lambda x: x.squeeze(1),
    "divided": lambda x: x * (6 // (x.shape[1] - 1)),
    "top two": lambda x: x.topk(2, 1)[0],
    "written": lambda x: x.clone().index_fill_(1, torch.tensor([1]), 0),
    "in a branch": lambda x: torch.cond(
        x.sum() > 0, lambda x: x[:, 0] * 2, lambda x: x[:, 1] * 2, (x,)
    ),
}
COMPILED = SOUND | UNSOUND


def values(batch, length):
    return torch.arange(batch * length * 4.0).view(batch, length, 4).sin()


@pytest.mark.parametrize("name", COMPILED | ONLY_IN_THE_GRAPH)
def test_the_graph_shows_which_size_may_be_one(name):
    function = (COMPILED | ONLY_IN_THE_GRAPH)[name]
    program = export(lambda m, x: function(x), values(3, 5), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}])
    checked = ProgramEncoder().encode("model", program)
    sizes = checked.user_inputs[0].description.sizes
    symbols = [normal_form(checked.size_of(size)) for size in sizes[:2]]

    def holds(*shape):
        known = dict(zip(symbols, shape, strict=True))
        with contextlib.suppress(ZeroDivisionError):
            return all(evaluate_size(one, known) >= 0 for one in size_conditions(checked))
        return False

    assert holds(1, 5)
    assert holds(3, 1) == holds(1, 1) == (name in SOUND)


def each(m, *inputs):
    """Every function has an input with a length of its own."""
    return [function(x) for function, x in zip(COMPILED.values(), inputs, strict=True)]


def inputs(batch=3, short=None, length=1):
    return [values(batch, length if name == short else 5) for name in COMPILED]


def export_each():
    return export(each, *inputs(), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}] * len(COMPILED))


@kept
def each_package(path):
    """Stock's, with no program."""
    from torch._inductor.package import package_aoti

    package_aoti(path, stock_compile(export_each()))


@needs_compiler
def test_the_source_shows_which_size_may_be_one(compiled_calls):
    runner = pt2kit.aoti_load_package(each_package())
    for given in (inputs(batch=1), *(inputs(batch, name) for name in SOUND for batch in (1, 3))):
        torch.testing.assert_close(list(runner(*given)), each(None, *given))
    # The code checks this itself. Older releases of torch do not pass its message on.
    with pytest.raises(RuntimeError, match="index out of bounds|run_func_"):
        runner(*inputs(short="constant index"))
    compiled_calls.clear()
    for name in UNSOUND.keys() - {"constant index"}:
        with pytest.raises(
            InputError, match=r"shape\[1\] is 1, (and the code was|but .* at least 3)"
        ):
            runner(*inputs(short=name))
    for given in (inputs(batch=0), inputs(short="first", length=0)):
        with pytest.raises(InputError, match="is 0, and the code was compiled for larger sizes"):
            runner(*given)
    assert not compiled_calls


class Recent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0), requires_grad=False)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, pairs):
        self.total.add_(x[:, -2:].sum((0, 1)))
        x.add_(1)
        return self.total * self.weight, pairs[:4].sum(), x.shape[1]


def recent_inputs(batch=3, length=5, pairs=3):
    return values(batch, length), torch.ones(2 * pairs)


def export_recent():
    shapes = {0: Dim("batch"), 1: Dim.AUTO}, {0: 2 * Dim("pairs", max=9)}
    return torch.export.export(Recent(), recent_inputs(), dynamic_shapes=shapes)


@kept
def recent_package(path):
    pt2kit.aoti_compile_and_package(export_recent(), package_path=path, inductor_configs=QUICK)


def without_program(files, manifest):
    for name in [name for name in files if name.startswith(("models/", "pt2kit/models/"))]:
        del files[name]
    del manifest["programs"]
    manifest.pop("same_weights", None)


def without_conditions(files, manifest):
    manifest["builds"]["model"]["interface"]["signature"]["graph_module"]["metadata"] = {}


LOADERS = {
    "runner": lambda: pt2kit.aoti_load_package(recent_package(), mmap=True),
    "session": lambda: pt2kit.load_modules(recent_package(), "auto").new_session()["model"],
    "copy": lambda: copy.deepcopy(pt2kit.load_module(recent_package(), "aoti")),
    "pickled": lambda: pickle.loads(pickle.dumps(pt2kit.load_module(recent_package(), "aoti"))),
    "not recorded": lambda: pt2kit.aoti_load_package(edited(recent_package(), without_conditions)),
}


@needs_compiler
@pytest.mark.parametrize("loader", LOADERS)
def test_the_program_takes_such_a_call_on_the_same_weights_and_state(loader, compiled_calls):
    module, eager = LOADERS[loader](), Recent()
    for shape, is_compiled in [
        ((1, 5), True),
        ((3, 1), False),
        ((0, 5), False),
        ((3, 0), False),
        ((1, 7), True),
    ]:
        compiled_calls.clear()
        for model in (module, eager):
            model.weight.data.add_(1)
        given, own = recent_inputs(*shape), recent_inputs(*shape)
        torch.testing.assert_close(module(*given), eager(*own))
        torch.testing.assert_close(given, own)
        assert bool(compiled_calls) == is_compiled, shape


@needs_compiler
@pytest.mark.parametrize("is_recorded", [True, False])
def test_without_the_program_such_a_call_is_refused_and_changes_nothing(is_recorded):
    def change(files, manifest):
        without_program(files, manifest)
        if not is_recorded:
            without_conditions(files, manifest)

    module = pt2kit.aoti_load_package(edited(recent_package(), change))
    for shape, size in (((3, 1), r"x.shape\[1\] is 1"), ((3, 5, 1), r"pairs.shape\[0\] is 2")):
        with pytest.raises(InputError, match=size):
            module(*recent_inputs(*shape))
    torch.testing.assert_close(module(*recent_inputs(1)), Recent()(*recent_inputs(1)))


@needs_compiler
def test_inputs_that_overlap_one_that_is_written_are_treated_alike():
    def overlapping():
        x = values(3, 5)
        return x, x.view(-1)[:6]

    module = pt2kit.aoti_load_package(recent_package())
    torch.testing.assert_close(module(*overlapping()), Recent()(*overlapping()))
    alone = pt2kit.aoti_load_package(edited(recent_package(), without_program))
    with pytest.raises(InputError, match="x and pairs share memory"):
        alone(*overlapping())
