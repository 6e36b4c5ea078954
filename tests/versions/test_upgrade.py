"""One test for each upgrade step, named after it."""

import json
import math

import plain_programs as p
import pytest
from plain_programs import LEAF, arguments, first_node, node, program, tensor, tensors, top

from pt2kit.errors import CorruptArchiveError, LimitError, UnsupportedError
from pt2kit.limits import Limits
from pt2kit.versions.upgrade import conventions, fields, steps, torch_2_1
from pt2kit.versions.upgrade.steps import upgrade


def after(step, document):
    step(document)
    return document


def test_every_step_has_a_test():
    assert [
        s.apply.__name__ for s in steps.STEPS if f"test_{s.apply.__name__}" not in globals()
    ] == []


def test_one_key_unions():
    old = program(node("aten.f", a={"as_int": 0, "as_none": None, "as_bool": None}))
    old["graph_module"]["signature"]["input_specs"][0]["buffer"] = None
    assert after(fields.one_key_unions, old) == program(node("aten.f", a={"as_int": 0}))


def test_refuse_inline_objects():
    with pytest.raises(UnsupportedError, match="torchbind"):
        fields.refuse_inline_objects(program(node("a.f", a={"as_custom_obj": {"blob": ""}})))


def test_empty_fields():
    old = program()
    del old["guards_code"], old["graph_module"]["metadata"], top(old)["sym_float_values"]
    assert after(fields.empty_fields, old) == program()


def test_plain_values():
    old = program(x=p.meta("s0"))
    top(old)["tensor_values"]["x"]["sizes"][0]["as_expr"]["hint"] = 4
    top(old)["tensor_values"] = {"x": {"meta": top(old)["tensor_values"]["x"]}}
    top(old)["sym_bool_values"] = {"ge": {"as_expr": "s0 >= 2"}}
    new = top(after(torch_2_1.plain_values, old))
    assert new["tensor_values"] == {"x": p.meta("s0")}
    assert new["sym_bool_values"]["ge"]["as_expr"]["expr_str"] == "s0 >= 2"


def test_signature_specs():
    old = program(inputs=["w", "b", "x"], outputs=["y", "y", "g"])
    old["graph_module"]["signature"] = {
        "inputs_to_parameters": {"w": "weight"},
        "inputs_to_buffers": {"b": "total"},
        "user_outputs": ["y"],
        "buffers_to_mutate": {"y": "total"},
        "backward_signature": {"gradients_to_parameters": {"g": "weight"}},
    }
    assert after(torch_2_1.signature_specs, old)["graph_module"]["signature"] == {
        "input_specs": [
            {"parameter": {"arg": {"name": "w"}, "parameter_name": "weight"}},
            {"buffer": {"arg": {"name": "b"}, "buffer_name": "total"}},
            {"user_input": {"arg": tensor("x")}},
        ],
        "output_specs": [
            {"buffer_mutation": {"arg": {"name": "y"}, "buffer_name": "total"}},
            {"user_output": {"arg": tensor("y")}},
            {"gradient_to_parameter": {"arg": {"name": "g"}, "parameter_name": "weight"}},
        ],
    }


def test_equal_dimensions():
    ranges = {"s0": {"min_val": 3, "max_val": 40}, "s1": {"min_val": 2, "max_val": 9}}
    old = program(inputs="xy", x=p.meta("s0", "s10"), y=p.meta("s1", "2*s1"), ranges=ranges)
    old["equality_constraints"] = [[["y", 0], ["x", 0]]]
    new = after(torch_2_1.equal_dimensions, old)
    assert top(new)["tensor_values"] == {"x": p.meta("s0", "s10"), "y": p.meta("s0", "2*s0")}
    assert new["range_constraints"] == {"s0": {"min_val": 3, "max_val": 9}}


def test_module_stacks():
    old = program(node("aten.f"))
    stack = "a:(L['self'].a,m.A);b:(getattr(L['self'].a, 'x;y'),m.B)"
    first_node(old)["metadata"] = {"nn_module_stack": stack, "source_fn": "b,m.B"}
    assert first_node(after(torch_2_1.module_stacks, old))["metadata"] == {
        "nn_module_stack": "a,L['self'].a,m.A;b,getattr(L['self'].a, 'x;y'),m.B",
        "source_fn_stack": "b,m.B",
    }


@pytest.mark.parametrize(("key", "is_keyword"), [("scale", True), ("a b", False), (1, False)])
def test_root_call_signature(key, is_keyword):
    items = (
        p.branch("builtins.tuple", LEAF),
        p.branch("builtins.dict", LEAF, context=json.dumps([key])),
    )
    tree = p.branch("builtins.tuple", *items)
    old = program()
    old["graph_module"]["call_spec"] = {"in_spec": p.spec(tree), "out_spec": p.spec(LEAF)}
    in_spec = p.root_signature(after(fields.root_call_signature, old))["in_spec"]
    assert in_spec == p.spec(tree if is_keyword else p.call_tree(*items))


def test_symbolic_offsets():
    old = program(x=p.meta(3) | {"storage_offset": 0})
    assert after(fields.symbolic_offsets, old) == program()


def test_persistent_buffers():
    old, buffer = program(), {"arg": {"name": "x"}, "buffer_name": "b"}
    old["graph_module"]["signature"]["input_specs"] = [{"buffer": buffer}]
    fields.persistent_buffers(old)
    assert buffer["persistent"] is True


def test_named_optional_tensors():
    old = program(node("aten.f", a={"as_optional_tensors": [{"as_none": []}, {"as_tensor": "x"}]}))
    (arg,) = arguments(first_node(after(fields.named_optional_tensors, old)))
    assert arg["as_optional_tensors"] == [{"as_none": []}, tensor("x")]


def test_dataclass_contexts():
    old = program()
    p.root_signature(old)["out_spec"] = p.spec(p.branch("m.B", LEAF, context=["m.B", ["a"], ["b"]]))
    new = p.root_signature(after(fields.dataclass_contexts, old))
    assert new["out_spec"] == p.spec(p.branch("m.B", LEAF, context='[["a"], ["b"]]'))


def test_namedtuple_names():
    def outputs(*contexts):
        items = (p.branch("collections.namedtuple", LEAF, context=c) for c in contexts)
        return p.spec(p.branch("builtins.list", *items))

    old = program()
    inline = ({"class_name": "Out", "fields": [field]} for field in "aba")
    p.root_signature(old)["out_spec"] = outputs(*inline)
    fields.namedtuple_names(old)
    assert p.root_signature(old)["out_spec"] == outputs("Out", "variant1.Out", "Out")
    assert old["graph_module"]["treespec_namedtuple_fields"] == {
        "Out": {"field_names": ["a"]},
        "variant1.Out": {"field_names": ["b"]},
    }


@pytest.mark.parametrize(("old", "new"), [({}, "ATEN"), ({"dialect": "EDGE"}, "EDGE")])
def test_verifiers(old, new):
    assert after(fields.verifiers, dict(old)) == {"verifiers": [new]}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.ops.map_impl", "torch.ops.higher_order.map_impl"),
        ("torch._higher_order_ops.effects.with_effects", "torch.ops.higher_order.with_effects"),
        ("$mine:f", "#mine:f"),
        ("_operator.add", "_operator.add"),
    ],
)
def test_target_names(old, new):
    document = program(node("", {"as_operator": "mine.f.default"}) | {"target": old})
    call = first_node(after(conventions.target_names, document))
    assert (call["target"], arguments(call)) == (new, [{"as_operator": "torch.ops.mine.f.default"}])


def test_cpu_attention():
    def attention(suffix, out, result="a", **inputs):
        target = f"aten._scaled_dot_product_flash_attention{suffix}.default"
        return program(node(target, query=tensor("x"), **inputs, out=out), outputs=[result])

    old = attention("", "abcd", return_debug_mask={"as_bool": False})
    assert after(conventions.cpu_attention, old) == attention("_for_cpu", "ab")
    with pytest.raises(UnsupportedError, match="no longer"):
        conventions.cpu_attention(attention("", "abcd", result="c"))


def test_map_operands():
    old = program(node("higher_order.map_impl", p.body(), {"as_int": 2}, *map(tensor, "abc")))
    conventions.map_operands(old)
    assert arguments(first_node(old))[1:] == [tensors("a", "b"), tensors("c")]


def test_loop_extras():
    old = program(node("higher_order.while_loop", p.body(), p.body(), tensors("x")))
    assert arguments(first_node(after(conventions.loop_extras, old)))[3:] == [tensors()]


def test_empty_operands():
    old = program(node("higher_order.cond", {"as_bools": []}))
    assert arguments(first_node(after(conventions.empty_operands, old))) == [tensors()]


def test_tuple_results():
    old = program(node("higher_order.cond", p.body(inputs="y", outputs="y"), out="y"), outputs="y")
    (inner,) = (arg["as_graph"]["graph"] for arg in arguments(first_node(old)))
    inner["is_single_tensor_return"] = True
    call = first_node(after(conventions.tuple_results, old))
    assert (call["name"], call["is_hop_single_tensor_return"]) == ("y", False)
    assert call["outputs"] == top(old)["outputs"] == [tensor("getitem")]
    assert inner == p.graph(inputs="y", outputs="y")


def test_true_for_none():
    old = program(node("aten.f", a={"as_none": []}))
    assert arguments(first_node(after(fields.true_for_none, old))) == [{"as_none": True}]


@pytest.mark.parametrize("huge", [math.inf, 2**63 - 2, 2**63 - 3, 2**64])
def test_open_ranges(huge):
    old = program(ranges={"s0": {"min_val": 2, "max_val": huge}, "u0": {"min_val": -huge}})
    new = after(fields.open_ranges, old)["range_constraints"]
    assert new == {"s0": {"min_val": 2, "max_val": None}, "u0": {"min_val": None}}


def test_constant_inputs():
    old = program(inputs=["arg1_1", {"as_none": True}, {"as_bool": True}], outputs=())
    specs = old["graph_module"]["signature"]["input_specs"]
    specs[2] = {"constant_input": {"name": "flag", "value": {"as_int": True}}}
    fields.constant_inputs(old)
    assert specs[1:] == [
        {"constant_input": {"name": "arg1_1_1", "value": {"as_none": True}}},
        {"constant_input": {"name": "flag", "value": {"as_bool": True}}},
    ]


def test_quoted_floats():
    old = program(node("aten.f", a={"as_float": -math.inf}, b={"as_floats": [math.nan, 1.5]}))
    new = arguments(first_node(after(fields.quoted_floats, old)))
    assert new == [{"as_float": "-Infinity"}, {"as_floats": ["NaN", 1.5]}]


@pytest.mark.parametrize(
    ("out", "names", "is_bare"),
    [(tensor("a"), "a", True), (tensors("a"), "a", False), (tensors("a", "b"), "ab", False)],
)
def test_result_flags(out, names, is_bare):
    call = first_node(after(conventions.result_flags, program(node("higher_order.f", out=[out]))))
    assert call["outputs"] == list(map(tensor, names))
    assert call["is_hop_single_tensor_return"] is is_bare


def test_scan_axes():
    args = p.body(), tensors("c"), tensors("x"), {"as_int": 1}, {"as_bool": True}, tensors()
    old = program(node("higher_order.scan", *args, out="dy"), inputs="cx", x=p.meta(2, 5))
    move, flip, scan, flip_back = top(after(conventions.scan_axes, old))["nodes"]
    assert arguments(move) == [tensor("x"), {"as_int": 1}, {"as_int": 0}]
    assert arguments(flip)[:1] == move["outputs"]
    assert arguments(scan)[1:] == [tensors("c"), tensors("flip"), tensors()]
    assert top(old)["tensor_values"]["flip"] == p.meta(5, 2)
    assert scan["outputs"] == [tensor("d"), arguments(flip_back)[0]]
    assert flip_back["outputs"] == [tensor("y")]


def test_subgraph_operands():
    old = program(
        node("higher_order.invoke_subgraph", p.body(), {"as_string": "s"}, tensors(*"ab"))
    )
    conventions.subgraph_operands(old)
    assert arguments(first_node(old))[2:] == [tensor("a"), tensor("b")]


@pytest.mark.parametrize("document", [[], {}, {"schema_version": "1"}, {"schema_version": 1}])
def test_a_document_that_is_no_program_is_corrupt(document):
    with pytest.raises(CorruptArchiveError, match="does not follow the schema"):
        upgrade(document, Limits(), "here")


def test_subgraphs_are_limited_in_depth():
    nested = program(node("higher_order.f", p.body(node("higher_order.f", p.body()))))
    with pytest.raises(LimitError, match="nesting"):
        upgrade(nested, Limits(nesting=1), "here")


def test_a_bare_infinity_is_quoted_in_any_schema():
    edited = program(node("aten.f", a={"as_float": math.inf}))
    upgrade(edited, Limits(), "here")
    assert arguments(first_node(edited)) == [{"as_float": "Infinity"}]


def test_srepr_sizes():
    document = program(x=p.meta("Min(i0, i12) + s0", "f3"), ranges={"i0": {}, "2*i12": {}})
    fields.srepr_sizes(document, Limits(), "here")
    assert [n["as_expr"]["expr_str"] for n in top(document)["tensor_values"]["x"]["sizes"]] == [
        "Add(Min(Symbol('u0', integer=True), Symbol('u12', integer=True)), "
        "Symbol('s0', positive=True, integer=True))",
        "Symbol('zuf3', real=True)",
    ]
    assert list(document["range_constraints"]) == ["u0", "2*u12"]
