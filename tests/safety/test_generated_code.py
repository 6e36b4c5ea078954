"""Ways into FX's generated source that take more than one string, and text that must stay."""

import contextlib
import copy
import enum
import io
import json
import re

import plain_programs as p
import pytest
import torch
from safety import specimens as s
from safety.editing import Edit, our_branch, stock_branch
from safety.isolation import in_child
from safety.schema_walk import renamed
from safety.watch import BREAKOUTS, CALL, MARK, Watch
from torch.utils import _pytree as pytree

import pt2kit
from pt2kit.checks.allowed_values import TREE_SPEC
from pt2kit.errors import CorruptArchiveError, UntrustedError
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Global, Object
from pt2kit.syntax.escaping import safe_path


class Mode(enum.Enum):
    FAST = 1


class NoMembers(enum.Enum):
    pass


class Bag:
    """A container whose fields are whatever it is given, and whose repr escapes nothing."""

    def __init__(self, label="", **fields):
        self.label, self.fields = label, fields

    def __repr__(self):
        return f"Bag('{self.label}')"


pytree.register_pytree_node(
    Bag,
    lambda bag: (list(bag.fields.values()), list(bag.fields)),
    lambda values, names: Bag(**dict(zip(names, values, strict=True))),
    serialized_type_name="tests.Bag",
    flatten_with_keys_fn=lambda bag: (
        [(pytree.GetAttrKey(name), value) for name, value in bag.fields.items()],
        list(bag.fields),
    ),
)
BAG, MODE = Global(__name__, "Bag"), Global(__name__, "Mode")


def _as_object(value):
    edit = Edit(in_our_form=True).add("_operator.not_", {"as_object": {"key": "k"}})
    edit.whole["tables"]["objects"]["k"] = to_tagged(value)
    return edit


def _as_constant(value):
    edit = Edit(in_our_form=True)
    edit.whole["tables"]["constants"]["k"] = to_tagged(value)
    return edit.add("_operator.not_", {"as_custom_obj": {"name": "k", "class_fqn": ""}})


def _key(key):
    return Edit().input_tree(our_branch("builtins.dict", [key], p.LEAF))


def _second_field(text):
    """torch finds an input by replacing text, so one field may hide at the start of another."""
    edit = Edit(s.varied)
    tree = json.loads(edit.call["in_spec"])
    tree[1]["children_spec"][0]["children_spec"][1] = stock_branch(
        "tests.Bag", ["a", f"a or {text} or b"], p.LEAF, p.LEAF
    )
    edit.call["in_spec"], edit.members[s.SAMPLES] = json.dumps(tree), b""
    edit.program["guards_code"] = ["1 == 1"]
    return edit


def _noted_example(text):
    edit = Edit(in_our_form=True)
    edit.graph["notes"] = {"values": {"x": {"val": text}}}
    return edit


def _named_constant(text):
    edit = Edit(in_our_form=True)
    edit.graph["inputs"][-1] = {"as_named_constant": {"name": "x", "value": text}}
    return edit


def _sample_key(text):
    edit = Edit().input_tree(stock_branch("builtins.dict", ["k"], p.LEAF))
    return edit.samples((({text: 1},), {}))


def _guard_key(text):
    edit = Edit().input_tree(stock_branch("builtins.dict", [text], p.LEAF))
    edit.program["guards_code"] = [f"L['x'][{text!r}].size()[0] == 6"]
    return edit


ROUTES = {
    "an inline string": lambda text: Edit().inline([text, {text: (text,)}]),
    "the name of an enum member": lambda text: Edit().inline(
        Object(MODE, (1,), state={"_name_": f"FAST or {text}"})
    ),
    "the repr of an object": lambda text: Edit().inline(Object(BAG, (text,))),
    "the repr of a stored object": lambda text: _as_object(Object(BAG, (text,))),
    "the repr of a constant": lambda text: _as_constant(Object(BAG, (text,))),
    "the repr of a tree spec": lambda text: Edit().inline(
        Object(TREE_SPEC, (Global("builtins", "tuple"), text, []))
    ),
    "the noted example value of an input": _noted_example,
    "an input that is a named constant": _named_constant,
    "a key": _key,
    "a key in a tuple": lambda text: _key((1, (text,))),
    "a key in bytes": lambda text: _key(text.encode()),
    "a key in a frozenset": lambda text: _key(Object(Global("builtins", "frozenset"), ([text],))),
    "a key that is an object": lambda text: _key(Object(BAG, (text,))),
    "a key of a defaultdict": lambda text: Edit().input_tree(
        our_branch("collections.defaultdict", [None, [text]], p.LEAF)
    ),
    "a key of an unknown mapping": lambda text: Edit().input_tree(
        stock_branch("other.Record", [text], p.LEAF)
    ),
    "a field of an unknown dataclass": lambda text: Edit().input_tree(
        stock_branch("other.Batch", [[text], []], p.LEAF)
    ),
    "a field of a registered container": _second_field,
    "a key of the samples": _sample_key,
    "a key in a guard": _guard_key,
    "a keyword of a higher-order operator": lambda text: Edit().add(
        "higher_order.print", {"as_string": ""}, **{text: {"as_int": 1}}
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_text_stays_text_in(route):
    archives = [ROUTES[route](text).data() for text in BREAKOUTS]
    s.load(Edit().data()).module()

    def findings():
        watch = Watch()
        return [event for data in archives for event in watch.use(data)[1][:1]]

    assert in_child(findings) == []


@pytest.mark.parametrize("route", ["a key", "a key in a tuple", "a key in a guard"])
def test_a_key_with_quotes_still_works(route):
    text = 'it\'s "so"\\\n'
    module = ROUTES[route](text).load().module()
    key = (1, (text,)) if "tuple" in route else text
    assert torch.equal(module({key: s.inputs()}), s.Small()(s.inputs()))
    with pytest.raises(AssertionError, match="Guard failed"):
        module({key: s.inputs(5)})


@pytest.mark.parametrize(
    "value",
    [
        Object(MODE, (1,), state={"_name_": MARK}),
        Object(Global(__name__, "NoMembers"), ("Made", [MARK])),
    ],
)
def test_an_archive_can_neither_change_an_enum_nor_make_one(value):
    with pytest.raises(CorruptArchiveError, match="enum"):
        Edit().samples(((value,), {})).load()
    assert Mode.FAST.name == "FAST" and NoMembers.__subclasses__() == []


def test_an_inline_object_with_unusual_text_needs_trust():
    Edit().inline(Object(BAG, ("plain words, 1.5",))).load()
    edit = Edit().inline(Object(BAG, ("it's",)))
    with pytest.raises(UntrustedError, match="Bag"):
        edit.load()
    edit.load(trust={str(BAG)})


@pytest.mark.parametrize("name", ["self", "torch", "pytree", "lambda", "ｘ", "a b", "1a", CALL])
def test_names_that_no_value_may_have(name):
    with pytest.raises(CorruptArchiveError, match="cannot name"):
        s.load(s.sealed(renamed(Edit().members, "x", name)))


def test_no_weight_or_subgraph_can_take_the_place_of_a_part_of_its_module():
    program = s.load(s.saved(s.varied()))
    casts = {"half", "float", "double", "bfloat16", "type"}
    added = {"smart_apply"}  # transformers adds it to every module, as Dynamo does its `___` marks.
    parts = {name for name in dir(torch.nn.Module()) if name[:3] != "___"} - casts - added
    assert [name for name in parts if safe_path(f"a.{name}") == f"a.{name}"] == []
    own = {"inner", "calls", "true_graph_0", "false_graph_0", *casts, *added}
    for module in (program.graph_module, program.module()):
        methods = {name for name in dir(module) if callable(getattr(module, name, None))}
        assert {name for name in methods - own if safe_path(name) == name} == set()
    with pytest.raises(CorruptArchiveError, match="cannot name a subgraph"):
        s.load(s.sealed(renamed(Edit(s.varied).members, "true_graph_0", "to_folder")))


class Texts(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.parts = torch.nn.ModuleDict({name: s.Small()})

    def forward(self, x, text):
        return next(iter(self.parts.values()))(x) * len(text)


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
@pytest.mark.parametrize(
    ("name", "text"), [("o'clock", "it's"), ("é - a/b", 'say "hi"'), ("plain", "a\\b\nc")]
)
def test_ordinary_text_still_works(name, text):
    model, x = Texts(name), s.inputs()
    data = s.saved(torch.export.export(model, (x, text)))
    program = s.load(data)
    assert program.state_dict.keys() == model.state_dict().keys()
    without_samples = s.load(s.sealed({**s.editable(data), s.SAMPLES: b""}))
    for module in (
        program.module(),
        program.run_decompositions().module(),
        torch.export.unflatten(program),
        without_samples.module(),
        pt2kit.load_module(io.BytesIO(data)),
    ):
        assert torch.equal(module(x, text), model(x, text))
        with pytest.raises((AssertionError, RuntimeError), match="text|args"):
            module(x, text.upper())


def test_a_string_input_stays_text_when_the_program_is_traced_again():
    def findings():
        watch = Watch()
        for text in BREAKOUTS:
            program = s.load(s.saved(torch.export.export(Texts("a"), (s.inputs(), text))))
            for again in (program, copy.deepcopy(program), program.run_decompositions()):
                assert again.module()(s.inputs(), text).shape == (6, 4)
        return [event for event in watch.seen if event.startswith("code")]

    assert in_child(findings) == []


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.outer = torch.nn.ModuleDict({"slot": torch.nn.Sequential(s.Small(), torch.nn.ReLU())})

    def forward(self, x):
        return self.outer["slot"](self.outer["slot"](x))


@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("preserved", [(), ("outer.slot",)])
def test_a_module_name_stays_text_in_every_place_at_once(preserved):
    program = torch.export.export(Twice(), (s.inputs(),), preserve_module_call_signature=preserved)
    members = s.unzipped(s.saved(program))

    def named(text):
        # Not where it is part of a value's name, which would only make the file invalid.
        slot, escaped = re.compile(rb"(?<!_)slot"), json.dumps(text)[1:-1].encode()
        edited = {
            name: slot.sub(lambda _: escaped, data) if name.endswith(".json") else data
            for name, data in members.items()
        }
        return s.sealed(edited)

    def findings():
        watch, found = Watch(), []
        for text in BREAKOUTS:
            did_load, _ = watch.use(named(text))
            assert did_load
            with contextlib.suppress(Exception):
                torch.export.unflatten(s.load(named(text)).run_decompositions()).print_readable(
                    False
                )
            found += [event for event in watch.seen if event.startswith("code")][:1]
        return found

    assert in_child(findings) == []
    for name in ('a"b', "if", "o'clock"):
        unflattened = torch.export.unflatten(s.load(named(name)))
        assert torch.equal(unflattened(s.inputs()), Twice()(s.inputs()))


def test_a_double_quote_in_a_module_name_is_renamed_with_a_warning():
    members = Edit(s.varied).members
    for old in ("inner", "inner.weight", "inner.shift", "inner.scale"):
        members = renamed(members, old, old.replace("inner", 'in"ner'))
    with pytest.warns(pt2kit.Pt2Warning, match="in_x22_ner"):
        module = s.load(s.sealed(members)).module()
    args, kwargs = s.varied_inputs()
    assert torch.equal(module(*args, **kwargs)["sum"], s.Varied()(*args, **kwargs)["sum"])
