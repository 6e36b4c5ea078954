import collections
import json

import pytest
from plain_programs import LEAF, branch, spec
from torch.utils import _pytree as pytree

from pt2kit.errors import CorruptArchiveError
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema.program import NamedTupleFields
from pt2kit.schema.values import Global
from pt2kit.syntax.treespec import is_call_tree, leaf_labels, parameters_of, parse_tree


def parsed(text, **namedtuples):
    fields = {name: NamedTupleFields(names) for name, names in namedtuples.items()}
    return parse_tree(text, fields, DEFAULT_LIMITS, "here")


def dumped(value):
    return pytree.treespec_dumps(pytree.tree_structure(value))


@pytest.mark.parametrize(
    "value",
    [
        0,
        (),
        [0, (0, [0]), {"it's": 0, 2: {}}],
        collections.OrderedDict(b=0, a=collections.deque([0, 0])),
        collections.defaultdict(list, k=[0]),
    ],
)
def test_leaves_are_where_torch_finds_them(value):
    paths = [f"x{pytree.keystr(path)}" for path, _ in pytree.tree_leaves_with_path(value)]
    tree = parsed(dumped(value))
    assert leaf_labels(tree, "x") == paths and tree.leaf_count == len(paths)


def test_parameters_are_named_as_torch_names_them():
    tree = parsed(dumped(((0, [0, 0]), {"k": 0})))
    assert is_call_tree(tree) and not is_call_tree(tree.children[0])
    assert [name for name, _ in parameters_of(tree, None)] == ["arg_0", "arg_1", "k"]
    assert [part.leaf_count for _, part in parameters_of(tree, ["a", "b", "k"])] == [1, 2, 1]


def test_fields_come_from_the_program_or_the_context():
    pair = branch("collections.namedtuple", LEAF, LEAF, context="Pair")
    batch = branch("mine.Batch", pair, context=json.dumps([["ids"], ["mask"]]))
    assert leaf_labels(parsed(spec(batch), Pair=["a", "b"]), "x") == ["x.ids.a", "x.ids.b"]
    with pytest.raises(CorruptArchiveError, match="not valid field names"):
        parsed(spec(batch), Pair=["a", "b()"])


def test_an_enum_key_is_only_a_name():
    key = {"__enum__": True, "fqn": "no_such_module:Mode", "name": "FAST"}
    tree = parsed(spec(branch("builtins.dict", LEAF, context=json.dumps([key]))))
    assert tree.keys == (Global("no_such_module", "Mode.FAST"),)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        json.dumps([2, LEAF]),
        spec({"type": None}),
        spec({**LEAF, "children_spec": [LEAF]}),
        spec(branch("builtins.dict", LEAF, context="null")),
        spec(branch("builtins.dict", LEAF, context='["a", "b"]')),
        spec(branch("builtins.dict", LEAF, LEAF, context='["a", "a"]')),
        spec(branch("builtins.dict", LEAF, context="[{}]")),
        spec(branch("collections.defaultdict", context="[]")),
        spec(branch("collections.namedtuple", context=None)),
    ],
)
def test_a_malformed_spec_is_refused(text):
    with pytest.raises(CorruptArchiveError, match="here: "):
        parsed(text)
