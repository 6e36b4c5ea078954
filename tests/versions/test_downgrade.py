"""One test for each downgrade step, named after it, and one for each kind of refusal."""

import math

import plain_programs as p
import pytest
from plain_programs import arguments, first_node, node, program, tensor, tensors, top

from pt2kit.archive.writer import Writer
from pt2kit.errors import UnsupportedError
from pt2kit.limits import Limits
from pt2kit.versions.downgrade import steps
from pt2kit.versions.downgrade.steps import downgrade
from pt2kit.versions.features import needed_imports
from pt2kit.versions.releases import find_release
from pt2kit.versions.upgrade.steps import upgrade

X = {"self": tensor("x")}
COUNT = {"as_sym_int": {"as_name": "n"}}


def written(document, target):
    return downgrade(document, find_release(target))


def test_every_step_has_a_test():
    assert [s.apply for s in steps.STEPS if f"test_{s.apply.__name__}" not in globals()] == []


def test_none_for_no_result():
    old = written(program(node("higher_order.wrap_with_autocast")), "2.13")
    assert first_node(old)["outputs"] == [{"as_none": True}]


def test_token_only_effects():
    old = written(program(node("higher_order.with_effects", out=["t", {"as_none": True}])), "2.9")
    assert first_node(old)["outputs"] == [tensor("t")]


@pytest.mark.parametrize(
    ("target", "given", "older", "taken"),
    [
        ("math.trunc", "a", "torch.sym_int", "a"),
        ("_operator.and_", "ab", "torch.sym_ite", "aba"),
        ("_operator.or_", "ab", "torch.sym_ite", "aab"),
    ],
)
def test_older_functions(target, given, older, taken):
    def flags(names):
        return [{"as_sym_bool": {"as_name": name}} for name in names]

    call = node("", *flags(given), out=flags("c")) | {"target": target}
    old = first_node(written(program(call), "2.6"))
    assert (old["target"], arguments(old)) == (older, flags(taken))


def test_drop_newer_fields():
    old = written(program(node("aten.relu.default", **X, out="y") | {"name": "y"}), "2.8")
    assert "guards_code" not in old and "name" not in first_node(old)
    assert old["schema_version"] == {"major": 8, "minor": 8}


def test_plain_optional_tensors():
    call = node("mine.f.default", a={"as_optional_tensor": tensor("x")})
    assert arguments(first_node(written(program(call), "2.7"))) == [tensor("x")]


def test_listed_subgraph_operands():
    call = node(
        "higher_order.invoke_subgraph", p.body(), {"as_string": "s"}, *map(tensor, "xx"), out="y"
    )
    assert arguments(first_node(written(program(call), "2.7")))[2:] == [tensors("x", "x")]


def test_scan_axis_arguments():
    call = node("higher_order.scan", p.body(), tensors("x"), tensors("x"), tensors(), out="ab")
    old = arguments(first_node(written(program(call), "2.6")))
    assert old[3:] == [{"as_int": 0}, {"as_bool": False}, tensors()]


@pytest.mark.parametrize(("is_bare", "out"), [(False, tensors("y")), (True, tensor("y"))])
def test_unflagged_results(is_bare, out):
    call = node("higher_order.cond", out="y") | {"is_hop_single_tensor_return": is_bare}
    assert first_node(written(program(call), "2.6")) == node("higher_order.cond", out=[out])


def test_drop_kinds_and_fields():
    document = program(node("aten.relu.default", **X))
    first_node(document)["inputs"][0]["kind"] = 1
    assert first_node(written(document, "2.6")) == node("aten.relu.default", **X)
    assert "treespec_namedtuple_fields" not in document["graph_module"]


def test_bare_floats():
    call = node("mine.f.default", {"as_floats": ["-Infinity", 1.0]}, {"as_string": "Infinity"})
    old = arguments(first_node(written(program(call), "2.6")))
    assert old == [{"as_floats": [-math.inf, 1.0]}, {"as_string": "Infinity"}]


@pytest.mark.parametrize(("path", "is_kept"), [("a[0]", True), ("f(1,2)", True), ("a[1,2]", False)])
def test_splittable_module_stacks(path, is_kept):
    call = node("mine.f.default") | {"metadata": {"nn_module_stack": f"k,{path},m.A"}}
    assert bool(first_node(written(program(call), "2.6"))["metadata"]) is is_kept


@pytest.mark.parametrize("target", ["2.6", "2.7", "2.8"])
def test_an_upgrade_undoes_a_downgrade(target):
    def original():
        flag = {"is_hop_single_tensor_return": False}
        return program(
            node("higher_order.scan", p.body(), tensors("x"), tensors("x"), tensors(), out="ab")
            | flag,
            node("higher_order.invoke_subgraph", p.body(), COUNT, tensor("a"), out="c") | flag,
            node("aten.add.Scalar", **X, other={"as_float": "Infinity"}, out="d"),
        )

    upgrade(document := written(original(), target), Limits(), "here")
    assert top(document) == top(original())


def test_only_2_6_needs_imports():
    targets = ["torch.ops.higher_order.cond", "torch.ops.higher_order.map_impl"]
    assert needed_imports(find_release("2.7"), targets) == []
    assert needed_imports(find_release("2.6"), targets) == ["torch._higher_order_ops.map"]


NEW_OPERATOR = node("aten.hash_tensor.default", **X, out="y")
BRANCH = node("higher_order.cond", p.body(), out="y")
STFT = {**X, "n_fft": {"as_int": 4}, "align_to_window": {"as_bool": True}}
IMAGINARY = {"as_complex": {"real": 0.0, "imag": 1.0}}


@pytest.mark.parametrize(
    ("fields", "nodes", "last", "first", "message"),
    [
        ({}, [NEW_OPERATOR], "2.8", "2.9", "node 'y' .* operator 'aten.hash_tensor.default'"),
        ({}, [node("higher_order.cond", p.body(NEW_OPERATOR), out="z")], "2.8", "2.9", "node 'y'"),
        ({}, [node("aten.stft.default", **STFT, out="y")], "2.6", "2.7", "'align_to_window'"),
        ({"inputs": ["x", COUNT]}, [], "2.6", "2.7", "input 'n'.* dynamic integer"),
        ({"outputs": [{"as_bool": True}]}, [], "2.6", "2.7", "output 0"),
        ({}, [node("higher_order.cond", out=[COUNT])], "2.7", "2.8", "node 'n'.* number"),
        ({}, [node("higher_order.cond")], "2.6", "2.7", "call to .*higher_order.cond.* None"),
        ({}, [node("", out=[COUNT]) | {"target": "_operator.or_"}], "2.7", "2.8", "'n'.* bitwise"),
        ({"y": p.meta("Symbol('u0')")}, [BRANCH], "2.7", "2.8", "'y'.* data-dependent"),
        ({"guards": ["L['x'].size()[0] > 2"]}, [], "2.8", "2.9", "guard"),
    ],
)
def test_a_refusal_names_the_place_and_the_first_target_that_works(
    fields, nodes, last, first, message
):
    with pytest.raises(UnsupportedError, match=f'{message}.* Pass target="{first}"'):
        written(program(*nodes, **fields), last)
    written(program(*nodes, **fields), first)


@pytest.mark.parametrize(
    ("fields", "nodes", "last", "first", "message"),
    [
        (
            {},
            [node("aten.mul.Scalar", **X, other=IMAGINARY, out="y")],
            "2.8",
            "2.9",
            "complex.*'y'",
        ),
        ({"y": p.meta(dtype=34)}, [node("a.f.b", out="y")], "2.11", "2.12", "dtype uint32.*'y'"),
        ({"x": p.meta(dtype=29)}, [], "2.6", "2.7", "dtype float8_e4m3fn.*'x'"),
        ({}, [node("higher_order.while_loop", out="y")], "2.6", "2.7", "while_loop.*'y'"),
    ],
)
def test_so_does_one_of_what_the_checks_saw_in_use(fields, nodes, last, first, message):
    def write(target):
        programs = {"model": p.checked(program(*nodes, **fields))}
        Writer(find_release(target), is_explicit=True).add_models(programs)

    with pytest.raises(UnsupportedError, match=f'{message}.* Pass target="{first}"'):
        write(last)
    write(first)


@pytest.mark.parametrize("operator", ["aten.qr.default", "aten.from_the_future.default"])
def test_an_operator_that_no_later_release_has_is_refused(operator):
    with pytest.raises(UnsupportedError, match=f"{operator}'. Change the model"):
        written(program(node(operator, **X)), "2.16")


def test_2_6_takes_no_ordered_dict():
    document = program()
    mapping = p.branch("collections.OrderedDict", p.LEAF, context='["a"]')
    p.root_signature(document)["in_spec"] = p.spec(p.call_tree(mapping))
    with pytest.raises(UnsupportedError, match="OrderedDict"):
        written(document, "2.6")


def test_2_7_takes_no_enum_keys():
    document = program()
    context = '[{"__enum__": true, "fqn": "m:Side", "name": "LEFT"}]'
    mapping = p.branch("builtins.dict", p.LEAF, context=context)
    p.root_signature(document)["out_spec"] = p.spec(mapping)
    with pytest.raises(UnsupportedError, match=r'outputs .* enum .* target="2.8"'):
        written(document, "2.7")
    written(document, "2.8")
