"""What an archive may name: operators, functions, classes and pickled calls."""

import io
import pickle
import re
import sys
from pathlib import Path

import plain_programs as p
import pytest
import torch
from container.zips import ours
from safety import specimens as s
from safety.editing import Edit, saved_value, stock_branch
from safety.isolation import in_child
from safety.specimens import LOADERS
from safety.watch import MARK, Watch

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.checks.allowed_operators import NEEDS_TRUST
from pt2kit.checks.allowed_values import RECIPES
from pt2kit.errors import CorruptArchiveError, Pt2Error, UntrustedError
from pt2kit.schema.values import Global, Object

DENIED = {
    "torch.ops.aten.from_file.default": "aten::from_file",
    "torch.ops.aten.save.default": "aten::save",
    "torch.ops.aten.manual_seed.default": "aten::manual_seed",
    "torch.ops.cuda._set_device.default": "cuda::_set_device",
    "torch.ops.debugprims.load_tensor.default": "debugprims::load_tensor",
    "torch.ops._c10d_functional.all_reduce.default": "_c10d_functional::all_reduce",
    "torch.ops.c10d.send.default": "c10d::send",
    "torch.ops.symm_mem.one_shot_all_reduce.default": "symm_mem::one_shot_all_reduce",
    "torch.ops.prim.rpc_sync.default": "prim::rpc_sync",
    "torch.ops.inductor._alloc_from_pool.default": "inductor::_alloc_from_pool",
    "torch.ops.higher_order.inline_asm_elementwise": "higher_order::inline_asm_elementwise",
    "torch.ops.higher_order.aoti_call_delegate": "higher_order::aoti_call_delegate",
    **{name: name for name in NEEDS_TRUST if name.startswith("torch.export.")},
}


def text(value):
    return {"as_string": value}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("target", DENIED)
def test_a_denied_operator_is_refused_wherever_it_stands(target, loader):
    inner = {**p.node(""), "target": target}
    for edit in (
        Edit().add(target),
        Edit().add("higher_order.wrap", {"as_list": [{"as_operator": target}]}),
        Edit().add("higher_order.wrap", p.body(inner), p.tensor("x")),
    ):
        with pytest.raises(UntrustedError, match=re.escape(f"trust={{'{DENIED[target]}'}}")):
            LOADERS[loader](io.BytesIO(edit.data()), trust={"aten::another"})


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("trust", [True, {"aten::from_file"}])
def test_trust_allows_the_one_thing(loader, trust):
    edit = Edit().add("aten.from_file.default", filename=text(MARK))
    LOADERS[loader](io.BytesIO(edit.data()), trust=trust)


@pytest.mark.parametrize(
    "target",
    [
        "os.getcwd",
        "builtins.print",
        "builtins.getattr",
        "_operator.attrgetter",
        "torch.get_num_threads",
        "torch.serialization.os.getcwd",
        "torch.ops.load_library",
        "torch.ops.aten.add",
        "torch.ops.aten.add.op",
        "torch.ops.aten.add.Tensor.__class__",
        "torch.ops.__class__.mro.default",
        "torch.ops.prim.Print.default",
        "torch.ops.aten.warn.default",
        "#nobody:thing",
    ],
)
def test_only_operators_and_listed_functions_are_targets(target):
    with pytest.raises(Pt2Error):
        Edit().add("higher_order.wrap", {"as_operator": target}).load()


def test_no_operator_of_this_torch_takes_a_file_or_a_module_without_trust():
    suspects = {
        schema.name
        for schema in torch._C._jit_get_all_schemas()
        for argument in schema.arguments
        if "str" in str(argument.type) and re.search("file|path|url|module|dir$", argument.name)
    }
    assert "aten::from_file" in suspects
    for name in suspects:
        namespace, _, operator = name.partition("::")
        overload = getattr(getattr(torch.ops, namespace), operator).overloads()[0]
        target = f"torch.ops.{namespace}.{operator}.{overload}"
        with pytest.raises(UntrustedError):
            Edit().add("higher_order.wrap", {"as_operator": target}).load()


_PRINT, _WALK = "torch.ops.higher_order.print", text("{0.__class__}")
_NAMES_IN_STRINGS = {
    "a format": lambda e: e.add(_PRINT, _WALK, p.tensor("x")),
    "a format's spec": lambda e: e.add(_PRINT, text("{0:{0.shape}}"), p.tensor("x")),
    "a format with effects": lambda e: e.add(
        "higher_order.with_effects", p.tensor("x"), {"as_operator": _PRINT}, _WALK
    ),
    "a format by way of another operator": lambda e: e.add(
        "higher_order.wrap", {"as_operator": _PRINT}, _WALK, p.tensor("x")
    ),
    "a format behind a keyword": lambda e: (
        e.add(_PRINT, text("{a}"), _WALK).graph["nodes"][-1]["inputs"][0].update(name="a", kind=2)
    ),
    "an inner tensor whose name is computed": lambda e: e.add(
        "export.access_subclass_inner_tensor.default",
        src_subclass_tensor=p.tensor("x"),
        attr={"as_value": "__class__"},
    ),
    "a method": lambda e: e.add("higher_order.call_torchbind", p.tensor("x"), text("__class__")),
    "an inner tensor": lambda e: e.add(
        "export.access_subclass_inner_tensor.default",
        src_subclass_tensor=p.tensor("x"),
        attr=text("__class__"),
    ),
}


@pytest.mark.parametrize("case", _NAMES_IN_STRINGS)
def test_a_string_argument_cannot_walk_attributes(case):
    _NAMES_IN_STRINGS[case](edit := Edit())
    with pytest.raises(CorruptArchiveError):
        LOADERS["convert"](io.BytesIO(edit.data()))


def test_an_argument_that_the_operator_lacks_is_not_dropped():
    with pytest.raises(Pt2Error, match="do not fit"):
        Edit().add("aten.sin.default", self=p.tensor("x"), stranger={"as_int": 1}).load()


def _with_member(layout, suffix, content):
    files = s.unzipped(s.saved(s.small(), target=s.LAYOUTS[layout]))
    (name,) = (name for name in files if name.endswith(suffix))
    if isinstance(content, dict):
        with Reader(io.BytesIO(ours(files))) as reader:
            model = reader.program("model").model
            content = saved_value({**model.state, **model.constants, **content})
    return ours({**files, name: content})


def _with_payload(name, content):
    edit = Edit()
    entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
    edit.members[s.CONSTANTS]["config"]["spare"] = entry
    edit.members[f"archive/data/constants/{name}"] = content
    return edit.data()


def _in_a_tree(name):
    context = [{"__enum__": True, "fqn": f"{name.module}:{name.name}", "name": "A"}]
    return Edit().input_tree(stock_branch("builtins.dict", context, p.LEAF)).data()


def _as_a_factory(name):
    context = {"default_factory_module": name.module, "default_factory_name": name.name}
    tree = p.branch("collections.defaultdict", p.LEAF, context={**context, "dict_context": ["k"]})
    return Edit().input_tree(tree).data()


def _table(name):
    return {"spare": Object(name)}


PICKLES = {
    "samples": lambda name: Edit().samples(((Object(name),), {})).data(),
    "flat samples": lambda name: _with_member(
        "flat", "example_inputs.pt", saved_value(((Object(name),), {}))
    ),
    "flat weights": lambda name: _with_member("flat", "state_dict.pt", _table(name)),
    "pickled constants": lambda name: _with_member("pickled", "constants/model.pt", _table(name)),
    "use_pickle": lambda name: _with_payload("tensor_9", saved_value(Object(name))),
    "custom_obj": lambda name: _with_payload("custom_obj_0", saved_value(Object(name))),
    "opaque_obj": lambda name: _with_payload(
        "opaque_obj_0", f"\x80\x02c{name.module}\n{name.name}\n)R.".encode("latin1")
    ),
    "an enum in a tree spec": _in_a_tree,
    "a defaultdict's factory": _as_a_factory,
}
#: Harmless if they were ever called.
STRANGERS = (
    Global(MARK, "Thing"),
    Global("os", "getcwd"),
    Global("torch", "get_num_threads"),
    Global("torch.serialization", "os.getcwd"),
    Global("torch.nn", "Identity"),
    Global("pytest", "Stash"),
)


@pytest.mark.parametrize("place", PICKLES)
def test_a_pickled_name_is_neither_imported_nor_called(place):
    archives = [PICKLES[place](name) for name in STRANGERS]
    for data in archives:
        if "samples" in place:
            with pytest.warns(pt2kit.Pt2Warning, match="sample inputs are left out.*trust="):
                assert s.load(data).example_inputs is None
        else:
            with pytest.raises(UntrustedError, match="trust="):
                s.load(data)
    outcomes = in_child(lambda: [*map(Watch().use, archives)])
    assert [signs for _, signs in outcomes] == [[]] * len(archives)
    assert "samples" in place or not any(is_loaded for is_loaded, _ in outcomes)


def test_trust_imports_and_calls_what_it_names(tmp_path, monkeypatch):
    (tmp_path / f"{MARK}.py").write_text("class Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = PICKLES["opaque_obj"](Global(MARK, "Thing"))
    with pytest.raises(UntrustedError):
        s.load(data, trust={f"{MARK}.Other"})
    assert MARK not in sys.modules
    made = s.load(data, trust={f"{MARK}.Thing"}).constants["spare"]
    assert type(made) is sys.modules.pop(MARK).Thing


@pytest.mark.parametrize("name", sorted(RECIPES, key=str), ids=str)
def test_the_function_behind_a_recipe_is_never_handed_out(name):
    with pytest.raises(UntrustedError):
        Edit().inline(name).load()
    with pytest.raises(UntrustedError):
        Edit().inline(Object(name, (None, name))).load()


def test_text_cannot_be_decoded_by_a_codec_that_the_file_names():
    with pytest.raises(UntrustedError, match="codec"):
        Edit().inline(Object(Global("builtins", "str"), (b"a", MARK))).load()


@pytest.mark.parametrize("target", DENIED)
def test_verify_refuses_what_load_refuses(target):
    data = Edit().add(target).data()
    (finding,) = pt2kit.verify(io.BytesIO(data)).findings
    assert finding.kind == "untrusted" and DENIED[target] in finding.message
    assert pt2kit.verify(io.BytesIO(data), trust={DENIED[target]}).ok


def test_verify_lists_what_only_torch_can_settle():
    edit = Edit().add(f"{MARK}.op.default").samples(((Object(Global(MARK, "Thing")),), {}))
    report = pt2kit.verify(io.BytesIO(edit.data()))
    assert report.ok
    assert [MARK in need.name for need in report.requirements] == [True, True]


def test_convert_cannot_turn_a_name_into_opcodes():
    stream = pickle.dumps(range, 4).replace(b"\x08builtins", b"\x0fmine\nA\n0cmine.b")
    with pytest.raises(CorruptArchiveError, match="not the name"):
        LOADERS["convert"](io.BytesIO(_with_payload("opaque_obj_0", stream)))


def test_the_manual_lists_every_operator_that_needs_trust():
    page = (Path(__file__).parents[2] / "docs" / "security.md").read_text(encoding="utf-8")
    assert [name for name in NEEDS_TRUST if f"`{name}`" not in page] == []


def needing(*targets):
    edit = Edit()
    for target in targets:
        edit.add(target)
    return edit.data()


def refusal_of(call, *args, **options):
    with pytest.raises(UntrustedError) as caught:
        call(*args, **options)
    return caught.value


@pytest.mark.parametrize("loader", LOADERS)
def test_one_refusal_names_all_that_needs_trust(loader):
    data, names = needing(*DENIED, "torch.ops.prim.Print.default"), set(DENIED.values())
    names |= set() if loader == "convert" else {"prim::Print"}  # Only torch knows about this one.
    for given in (False, {"aten::from_file"}):
        error = refusal_of(LOADERS[loader], io.BytesIO(data), trust=given)
        assert error.remedy.options == {"trust": names}
        assert all(repr(name) in str(error.remedy) for name in names)
        assert all(repr(name) in error.problem for name in names - set(given or ()))


def test_one_refusal_covers_every_program_and_every_source():
    sources = {
        "a": io.BytesIO(needing("torch.ops.aten.from_file.default")),
        "b": io.BytesIO(needing("torch.ops.aten.manual_seed.default")),
    }
    names, both = {"aten::from_file", "aten::manual_seed"}, io.BytesIO()
    assert refusal_of(pt2kit.merge, sources, io.BytesIO()).remedy.options == {"trust": names}
    pt2kit.merge(sources, both, trust=names)
    for call in (pt2kit.load_pt2, pt2kit.load_modules, lambda f: pt2kit.convert(f, io.BytesIO())):
        assert refusal_of(call, both).remedy.options == {"trust": names}
    assert refusal_of(pt2kit.load, both, model="a").remedy.options == {"trust": {"aten::from_file"}}
