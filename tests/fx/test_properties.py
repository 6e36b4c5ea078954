"""Random argument trees, pytrees, size expressions and storage layouts round-trip."""

import collections
import io
import operator

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same_program, describe_example, export, round_trip, saved, stock_load
from torch.export import Dim
from torch.utils import _pytree as pytree

import pt2kit


def quick(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=4)
KEYS = st.one_of(TEXT, st.integers(), st.none(), st.tuples(st.integers(0, 3), TEXT))
LITERALS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.complex_numbers(),
    TEXT,
    st.sampled_from(
        [torch.int8, torch.bits8, torch.strided, torch.channels_last, torch.device("cpu")]
    ),
    st.sampled_from([..., b"bytes"]),
)
TENSOR, SIZE = object(), object()


def trees(leaves, *containers):
    def extend(children):
        items = st.lists(children, max_size=3)
        mappings = st.dictionaries(KEYS, children, max_size=3)
        return st.one_of(
            items, items.map(tuple), mappings, *(make(children) for make in containers)
        )

    return st.recursive(leaves, extend, max_leaves=8)


@quick(150)
@given(trees(st.one_of(LITERALS, st.sampled_from([TENSOR, SIZE]))))
def test_argument_trees(tree):
    program = round_trip(SIZED)
    x, size, add, _ = program.graph.nodes
    arg = pytree.tree_map(
        lambda leaf: x if leaf is TENSOR else size if leaf is SIZE else leaf, tree
    )
    with program.graph.inserting_before(add):
        node = program.graph.call_function(operator.getitem, ((arg, 1), 1))
    node.meta.update(val=1, nn_module_stack={})
    assert_same_program(round_trip(program), program)
    assert pt2kit.load_module(io.BytesIO(saved(program)))(torch.zeros(3)).tolist() == [3] * 3


SIZED = export(lambda m, x: x + x.shape[0], torch.ones(4), dynamic=[{0: Dim("n")}])
Two = collections.namedtuple("Two", "first second")
CONTAINERS = (
    lambda children: st.builds(Two, children, children),
    lambda children: st.dictionaries(KEYS, children, max_size=2).map(collections.OrderedDict),
    lambda children: st.lists(children, max_size=2).map(lambda items: collections.deque(items, 5)),
    lambda children: st.dictionaries(TEXT, children, max_size=2).map(
        lambda d: collections.defaultdict(list, d)
    ),
)


@quick(40)
@given(trees(st.one_of(st.just(TENSOR), st.integers(0, 9), st.none()), *CONTAINERS))
def test_pytrees(tree):
    numbers = iter(range(100))
    given = pytree.tree_map(
        lambda leaf: torch.tensor(next(numbers)) if leaf is TENSOR else leaf, tree
    )
    program = export(
        lambda m, x, tree: (x, pytree.tree_map_only(torch.Tensor, torch.neg, tree)),
        torch.ones(1),
        given,
    )
    loaded, want = round_trip(program), pytree.tree_map_only(torch.Tensor, torch.neg, given)
    assert_same_program(loaded, program)
    assert loaded.example_inputs[0][1] == given
    for module in (loaded.module(), pt2kit.load_module(io.BytesIO(saved(program)))):
        assert repr(module(torch.ones(1), given)[1]) == repr(want)


COMBINE = [
    operator.add,
    operator.mul,
    torch.sym_max,
    torch.sym_min,
    lambda a, b: a // b + 1,
    lambda a, b: a % b + 1,
    lambda a, b: abs(a - b) + 1,
    lambda a, b: torch.sym_int(a / b) + 1,
    lambda a, b: (
        torch.sym_ite(a > b, a + 0 * b, b + 0 * a)
        if isinstance(a > b, torch.SymBool) and type(a) is type(b)
        else a
    ),
]
SIZES = st.recursive(
    st.sampled_from(["rows", "columns", 2, 3]),
    lambda parts: st.tuples(st.sampled_from(COMBINE), parts, parts),
    max_leaves=5,
)


def size_of(tree, x):
    if isinstance(tree, tuple):
        return tree[0](size_of(tree[1], x), size_of(tree[2], x))
    return {"rows": x.shape[0], "columns": x.shape[1]}.get(tree, tree)


@quick(25)
@given(SIZES)
def test_size_expressions(tree):
    x = torch.ones(7, 5)
    program = export(
        lambda m, x: x.new_ones(size_of(tree, x), 2), x, dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}]
    )
    loaded = round_trip(program)
    assert_same_program(loaded, program)
    got, want = (p.graph.output_node().args[0][0].meta["val"].shape[0] for p in (loaded, program))
    assert not isinstance(want, torch.SymInt) or (got.node.expr, got.node.hint) == (
        want.node.expr,
        want.node.hint,
    )
    assert loaded.module()(x).shape == program.module()(x).shape


@st.composite
def views(draw):
    rank = draw(st.integers(0, 3))
    numbers = st.lists(st.integers(0, 3), min_size=rank, max_size=rank)
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]))
    return (
        draw(st.integers(0, 1)),
        dtype,
        draw(numbers),
        draw(numbers),
        draw(st.integers(0, 4)),
        draw(st.sampled_from(["state_dict", "constants"])),
    )


@quick(80)
@given(st.lists(views(), min_size=1, max_size=5), st.integers(0, 7))
def test_storage_layouts(layouts, spare):
    storages = [(torch.arange(256 + spare) * step).byte().untyped_storage() for step in (1, 3)]
    program, tensors = round_trip(SIZED), {}
    for index, (storage, dtype, sizes, strides, offset, table) in enumerate(layouts):
        tensor = torch.empty(0, dtype=dtype).set_(storages[storage], offset, sizes, strides)
        getattr(program, table)[f"t{index}"] = tensors[f"t{index}"] = tensor
    loaded, by_stock = round_trip(program), stock_load(saved(program))
    ours, theirs = ({**p.state_dict, **p.constants} for p in (loaded, by_stock))
    for name, tensor in tensors.items():
        assert describe_example(ours[name]) == describe_example(tensor)
        assert torch.equal(ours[name], tensor)
        assert torch.equal(theirs[name], tensor)
        for other in tensors:
            was, now = (
                t[name].untyped_storage()._cdata == t[other].untyped_storage()._cdata
                for t in (tensors, ours)
            )
            assert was == now
