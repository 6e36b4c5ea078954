"""Files from a torch that is newer than we know, and pt2kit beside one that is too old."""

import io
import json

import pytest
import torch
from support import graph_json, members, mlp, rezipped, run_python, saved, stock_saved

import pt2kit
from pt2kit.versions.releases import NEWEST

SCHEMAS = [(8, 99), (9, 0)]
CONFIG = "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def program():
    return mlp()


def from_the_future(program, schema, edit):
    data = stock_saved(program)
    files, document = members(data), graph_json(data)
    config = json.loads(files[CONFIG])
    document["schema_version"] = {"major": schema[0], "minor": schema[1]}
    document["torch_version"] = "3.4.0"
    graph = document["graph_module"]["graph"]
    linear, weight = graph["nodes"][0], config["config"]["0.weight"]
    edit(
        {
            "program": document,
            "graph": graph,
            "node": linear,
            "inputs": linear["inputs"],
            "argument": linear["inputs"][0],
            "metadata": linear["metadata"],
            "value": graph["tensor_values"]["linear"],
            "size": graph["tensor_values"]["linear"]["sizes"][0]["as_expr"],
            "specs": document["graph_module"]["signature"]["output_specs"],
            "config": config,
            "weight": weight,
            "weight_meta": weight["tensor_meta"],
        }
    )
    files["models/model.json"], files[CONFIG] = json.dumps(document), json.dumps(config)
    return rezipped(files)


def setting(place, key, value):
    return lambda places: places[place].__setitem__(key, value)


UNUSED = {
    "nothing": lambda places: None,
    "program field": setting("program", "streams", []),
    "node field": setting("node", "stream", None),
    "tensor field": setting("value", "names", None),
    "metadata": setting("metadata", "profile", "slow"),
    "config field": setting("config", "groups", {}),
    "weight field": setting("weight", "compression", None),
    "weight tensor field": setting("weight_meta", "names", None),
}
NEW_ARGUMENT = {"name": "novel", "arg": {"as_int": 1}, "kind": 2}
USED = {
    "program field": setting("program", "novel", [1]),
    "node field": setting("node", "novel", 3),
    "argument kind": setting("argument", "arg", {"as_novel": 1}),
    "empty argument kind": setting("argument", "arg", {"as_novel": []}),
    "output kind": setting("specs", 0, {"novel": {"arg": {"name": "linear_1"}}}),
    "operator": setting("node", "target", "torch.ops.aten.novel.default"),
    "overload": setting("node", "target", "torch.ops.aten.linear.novel"),
    "operator argument": lambda places: places["inputs"].append(NEW_ARGUMENT),
    "higher-order operator": setting("node", "target", "torch.ops.higher_order.novel"),
    "function": setting("node", "target", "torch.sym_novel"),
    "size function": setting("size", "expr_str", "novel(Integer(2))"),
    "guard function": setting("program", "guards_code", ["torch.novel(L['input'].size()[0])"]),
    "dtype": setting("value", "dtype", 77),
    "layout": setting("value", "layout", 77),
    "weight field": setting("weight", "novel", "zstd"),
    "weight dtype": setting("weight_meta", "dtype", 77),
}


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
@pytest.mark.parametrize("edit", UNUSED.values(), ids=UNUSED)
def test_a_newer_file_loads_if_it_uses_nothing_unknown(program, schema, edit):
    x = torch.randn(7, 4)
    loaded = pt2kit.load(from_the_future(program, schema, edit))
    assert torch.equal(loaded.module()(x), program.module()(x))


@pytest.mark.parametrize("load", ["load", "load_module"])
@pytest.mark.parametrize("edit", USED.values(), ids=USED)
def test_an_unknown_thing_is_named_with_both_versions(program, edit, load):
    with pytest.raises(pt2kit.Pt2Error, match="novel|77") as caught:
        getattr(pt2kit, load)(from_the_future(program, SCHEMAS[0], edit))
    assert "3.4.0" in str(caught.value)
    assert NEWEST.name in str(caught.value) or torch.__version__ in str(caught.value)


def test_a_newer_file_converts_for_a_known_release(program):
    file, x = io.BytesIO(), torch.randn(7, 4)
    pt2kit.convert(from_the_future(program, SCHEMAS[1], UNUSED["node field"]), file, target="2.9")
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded.module()(x), program.module()(x))


def test_an_old_torch_is_named_and_conversion_still_works(program, tmp_path):
    (tmp_path / "new.pt2").write_bytes(saved(program))
    code = """
        import sys, types
        sys.modules["torch"] = types.SimpleNamespace(__version__="2.7.1")
        import pt2kit
        pt2kit.convert(sys.argv[1], sys.argv[2], target="2.7")
        try:
            pt2kit.load(sys.argv[2])
        except pt2kit.Pt2Error as error:
            print(error)
    """
    message = run_python(code, tmp_path / "new.pt2", tmp_path / "old.pt2")
    assert "needs torch 2.9 or later, and this is torch 2.7.1" in message
    assert pt2kit.load(tmp_path / "old.pt2").state_dict.keys() == program.state_dict.keys()
