"""A program that contradicts itself is refused, in the same words by `load` and by `verify`."""

import io

import plain_programs as p
import pytest
from safety.editing import Edit

import pt2kit


def _result(edit):
    return edit.graph["tensor_values"][edit.graph["outputs"][0]["as_tensor"]["name"]]


def _specs(edit, side):
    return edit.module["signature"][f"{side}_specs"]


def _rename_weight(edit, old, new):
    edit.weights[new] = edit.weights.pop(old)


RULES = {
    "nothing before it defines": lambda e: e.graph["nodes"].reverse(),
    "defined twice": lambda e: e.graph["nodes"].append(e.graph["nodes"][0]),
    "has no description": lambda e: e.graph["tensor_values"].pop("x"),
    "exactly one known kind": lambda e: e.add("_operator.not_", {"as_int": 1, "as_bool": True}),
    "one overload": lambda e: e.add("torch.ops.aten.sin", p.tensor("x")),
    "dtype 999 is unknown": lambda e: _result(e).update(dtype=999),
    "layout 99 is unknown": lambda e: _result(e).update(layout=99),
    "is not a device": lambda e: _result(e)["device"].update(index=-1),
    "sizes and strides do not fit": lambda e: _result(e)["strides"].pop(),
    "cannot be a size": lambda e: _result(e)["sizes"][0].update(as_int=-1),
    "lists 3 inputs, but the graph has 4": lambda e: _specs(e, "input").pop(),
    "input 0 is 'p_weight'": lambda e: _specs(e, "input").reverse(),
    "lists 0 outputs": lambda e: _specs(e, "output").pop(),
    "missing from the state dict": lambda e: _rename_weight(e, "shift", "other"),
    "is not a torch.nn.Parameter": lambda e: e.weights["weight"].update(is_param=False),
    "but the graph takes float32": lambda e: e.weights["shift"]["tensor_meta"].update(dtype=4),
    "a module has the same name": lambda e: e.weights.update({"shift.a": e.weights["shift"]}),
    "too like another's": lambda e: e.weights.update(
        dict.fromkeys(("if", "if_"), e.weights["shift"])
    ),
    "own signature": lambda e: e.module["module_call_graph"].clear(),
    "inputs are not as many": lambda e: e.input_tree(p.branch("builtins.list", p.LEAF, p.LEAF)),
    r"not \(args, kwargs\)": lambda e: e.call.update(in_spec=p.spec(p.LEAF)),
    "two parameters have one name": lambda e: e.call.update(forward_arg_names=["x", "x"]),
    "has no input 'y'": lambda e: e.program.update(guards_code=["L['y'] == 1"]),
    "it is empty": lambda e: e.program["range_constraints"].update(s0={"min_val": 3, "max_val": 2}),
}


@pytest.mark.parametrize("words", RULES)
def test_load_and_verify_refuse_alike(words):
    RULES[words](edit := Edit())
    with pytest.raises(pt2kit.Pt2Error, match=f"models/model.json: .*{words}") as caught:
        edit.load()
    (finding,) = pt2kit.verify(io.BytesIO(edit.data())).findings
    assert str(caught.value).endswith(finding.message)


def test_the_unedited_program_passes():
    assert pt2kit.verify(io.BytesIO(Edit().data())).ok
