"""Node and graph metadata."""

import ast
import copy
import io

import pytest
import torch
from support import assert_round_trips, export, members, round_trip, saved, stock_load, stock_saved

import pt2kit


def with_every_kind_of_node():
    def function(module, x, scale):
        values, _ = (x * module.w).sort()
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (values,)) * scale

    return export(function, torch.ones(3), 2, w=torch.nn.Parameter(torch.ones(3)))


def tags(module):
    """torch adds keys of its own to `custom` when it decomposes."""
    found = {node.name: node.meta.get("custom", {}).get("tag") for node in module.graph.nodes}
    return {name: tag for name, tag in found.items() if tag is not None}


def test_custom_metadata_survives_on_the_graph_and_every_kind_of_node():
    program = with_every_kind_of_node()
    program.graph_module.meta["custom"] = {"axes": {0: (1, 2)}, "dtype": torch.int8}
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta["custom"] = {"tag": node.name}
    loaded = assert_round_trips(program, stock_reads=True)
    assert {node.op for node in loaded.graph.nodes} == {
        "placeholder",
        "call_function",
        "get_attr",
        "output",
    }
    for twin in (loaded, copy.copy(loaded), copy.deepcopy(loaded), round_trip(loaded)):
        assert twin.graph_module.meta["custom"] == program.graph_module.meta["custom"]
        assert tags(twin.graph_module) == tags(program.graph_module)
        assert tags(twin.graph_module.true_graph_0) == tags(program.graph_module.true_graph_0)


@pytest.mark.parametrize("save", [saved, stock_saved])
@pytest.mark.parametrize("name", ["mul", "sort", "cond"])
def test_custom_metadata_spreads_to_no_other_node(save, name):
    program = with_every_kind_of_node()
    next(node for node in program.graph.nodes if node.name == name).meta["custom"] = {"tag": 1}
    assert tags(pt2kit.load(io.BytesIO(save(program))).graph_module) == {name: 1}


def test_custom_metadata_is_kept_through_decomposition_and_export():
    program = export(lambda m, x: x.sin().cos() + 1, torch.ones(3))
    program.graph_module.meta["custom"] = {"tag": "graph"}
    next(node for node in program.graph.nodes if node.name == "cos").meta["custom"] = {"tag": 1}
    again = torch.export.export(round_trip(program).module(), (torch.ones(3),))
    for derived in (round_trip(program).run_decompositions(), again):
        assert tags(derived.graph_module) == {"cos": 1}
        assert derived.graph_module.meta["custom"] == {"tag": "graph"}


def test_custom_metadata_that_is_not_data_names_its_node():
    program = with_every_kind_of_node()
    next(iter(program.graph.nodes)).meta["custom"] = {"layer": torch.nn.ReLU()}
    with pytest.raises(pt2kit.Pt2Error, match="'p_w'.*custom"):
        saved(program)


def test_quantization_tag_survives_if_it_is_json_and_else_names_the_node():
    program = with_every_kind_of_node()
    for node in program.graph.nodes:
        node.meta["quantization_tag"] = {"bits": (4, 8), "node": node.name}
    for node in assert_round_trips(program, stock_reads=True).graph.nodes:
        assert node.meta["quantization_tag"] == {"bits": (4, 8), "node": node.name}
    next(node for node in program.graph.nodes if node.name == "sort").meta["quantization_tag"] = {1}
    with pytest.raises(pt2kit.Pt2Error, match="'sort'.*quantization_tag.*JSON"):
        saved(program)


def stacks(program):
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    return [dict(node.meta["nn_module_stack"]) for node in nodes]


@pytest.mark.parametrize("name", ["3,3", "a;b", "a,b;c,d", "f(x", "x]", "it's", "(a,b)", ";", ",,"])
def test_the_module_stack_is_exact_whatever_its_names_contain(name):
    inner = torch.nn.ModuleDict({name: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())})
    program = export(lambda m, x: m.parts[name](x) + 1, torch.ones(2), parts=inner)
    assert stacks(assert_round_trips(program, stock_reads=True)) == stacks(program)
    from_stock = pt2kit.load(io.BytesIO(stock_saved(program)))
    assert [list(s.values()) for s in stacks(from_stock)] == [
        list(s.values()) for s in stacks(program)
    ]
    converted = io.BytesIO()
    pt2kit.convert(io.BytesIO(stock_saved(program)), converted)
    assert stock_load(converted.getvalue()).module()(torch.ones(2)).shape == (2,)


@pytest.mark.parametrize("name", ['a"b', 'x", MARKER or "', "back\\slash", "class"])
@pytest.mark.filterwarnings("ignore::pt2kit.Pt2Warning")
def test_the_module_stack_is_exact_where_torch_would_paste_it_into_code(name):
    parts = torch.nn.ModuleDict({name: torch.nn.Sequential(torch.nn.ReLU())})
    x = torch.ones(2)
    program = export(lambda m, x: m.parts[name](m.parts[name](x) + 1), x, parts=parts)
    loaded = round_trip(program)
    assert stacks(loaded) == stacks(round_trip(loaded)) == stacks(program)
    derived = [copy.deepcopy(loaded), loaded.run_decompositions()]
    derived += [torch.export.export(loaded.module(), (x,), strict=s) for s in (False, True)]
    for candidate in (loaded, *derived):
        assert candidate.module()(x).tolist() == [2, 2]
        unflattened = torch.export.unflatten(candidate)
        assert unflattened(x).tolist() == [2, 2]
        graphs = [module.graph for module in unflattened.modules() if hasattr(module, "graph")]
        for graph in graphs:
            code = ast.parse(graph.python_code("self").src)
            assert "MARKER" not in {n.id for n in ast.walk(code) if isinstance(n, ast.Name)}


def test_source_functions_come_back_as_objects():
    program = export(
        lambda m, x: torch.relu(m.layer(x)) + 1,
        torch.ones(2),
        strict=True,
        layer=torch.nn.Linear(2, 2),
    )
    got, want = (
        [n.meta.get("source_fn_stack") for n in p.graph.nodes]
        for p in (round_trip(program), program)
    )
    assert got == want


def test_provenance_is_kept_without_addresses():
    first, second = (with_every_kind_of_node().run_decompositions() for _ in "ab")
    assert members(saved(first)) == members(saved(second))
    for node, original in zip(round_trip(first).graph.nodes, first.graph.nodes, strict=True):
        got, want = (
            [(s.name, s.pass_name) for s in n.meta.get("from_node", [])] for n in (node, original)
        )
        assert got == want


def test_the_guards_module_of_a_program_that_was_exported_again_keeps_its_name():
    x = (torch.ones(2),)
    inner = torch.export.export(torch.nn.Sequential(torch.nn.ReLU()), x).module()
    for module in (inner, torch.nn.Sequential(inner)):
        program = torch.export.export(module, x)
        loaded = round_trip(program)
        before, after = ([entry.fqn for entry in p.module_call_graph] for p in (program, loaded))
        assert after == before and any(name.endswith("_guards_fn") for name in before)
        assert torch.equal(loaded.module()(*x), x[0])
        assert torch.equal(torch.export.unflatten(loaded)(*x), x[0])
