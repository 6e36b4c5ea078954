"""``module()`` of a loaded program. The corpus and the round trips compare it with torch's too."""

import copy
import gc
import io
import logging
import math
import pickle
import re
import threading
import weakref

import pytest
import torch
from same_module import assert_same_module, changed, is_ours, outcome, torchs_module
from support import Function, export, mlp, round_trip, run_python, saved
from torch.export import Dim

import pt2kit
from pt2kit.fx.decode.metadata import LazyMeta

X = torch.randn(5, 4)
AUTO = [{0: Dim.AUTO}]


def is_deferred(module):
    return all(type(node.meta) is LazyMeta for node in module.graph.find_nodes(op="placeholder"))


def with_regions(self, x):
    with torch.no_grad():
        x = x + self.weight
        with torch.autocast("cpu", torch.bfloat16):
            x = x @ self.weight.t()
    return x.float() * self.weight.sum()


def regions():
    weight = torch.nn.Parameter(torch.linspace(0, 1, 4)[None])
    return export(with_regions, X, dynamic=[{0: Dim("rows", min=3, max=9)}], weight=weight)


def counter():
    def count(self, x):
        x.mul_(2)
        return self.total.add_(x.sum())

    return export(count, X.clone(), buffers={"total": torch.zeros(())}).run_decompositions()


def sized(*dims):
    inputs = [torch.ones(size) for size, _ in dims]
    shapes = [{0: dim} for _, dim in dims]
    return export(lambda _, *xs: sum(x.sum() for x in xs), *inputs, dynamic=shapes)


N = Dim("n", min=3, max=20)
GUARDED = {
    "equal": lambda: sized((4, N), (4, N)),
    "derived from a size": lambda: sized((4, N), (9, 2 * N + 1)),
    "derived once": lambda: sized((8, 2 * N)),
    "constants": lambda: export(lambda _, x, *rest: x + 1, X, 3, True, 0.5, "a b", None),
    "traced": lambda: export(lambda _, x: x.view(2, -1, 4), X[:4], dynamic=AUTO),
    "an int": lambda: export(lambda _, x, n: x * n, X, 4, dynamic=[None, Dim.DYNAMIC]),
    "regions": regions,
    "updates": counter,
}


@pytest.mark.parametrize("name", GUARDED)
def test_it_is_made_without_example_values(name):
    program = round_trip(GUARDED[name]())
    module = program.module()
    assert is_ours(module) and is_deferred(module) and is_deferred(program.graph_module)
    assert_same_module(program)


@pytest.mark.parametrize("check_guards", [True, False])
def test_sizes_that_share_a_hidden_root_get_torchs_equation(check_guards):
    program = round_trip(sized((8, 2 * N), (12, 3 * N)))
    module = assert_same_module(program, check_guards=check_guards)
    assert is_ours(module) and module(torch.ones(10), torch.ones(15)) == 25
    wrong = torch.ones(10), torch.ones(12)
    own = torchs_module(program, check_guards=check_guards)
    assert outcome(module, *wrong) == outcome(own, *wrong) is not None


def test_the_first_answer_imports_neither_sympy_nor_dynamo(tmp_path):
    program = regions()
    pt2kit.save(program, tmp_path / "a.pt2")
    torch.save((X, program.module()(X)), tmp_path / "call.pt")
    code = """
        import sys, torch, pt2kit

        module = pt2kit.load(sys.argv[1]).module()
        x, want = torch.load(sys.argv[2])
        assert torch.equal(module(x), want) and module(x).requires_grad
        try:
            module(x[:, :3])
        except AssertionError as error:
            print(error)
        assert not {"sympy", "torch._dynamo"} & set(sys.modules)

        outer = torch.nn.Sequential(module)
        is_whole = torch.__version__ >= "2.13"  # Before, torch's own hooks break the graph too.
        assert torch.equal(torch.compile(outer, backend="eager", fullgraph=is_whole)(x), want)
        assert torch.equal(module(x), want)
        """
    output = run_python(code, tmp_path / "a.pt2", tmp_path / "call.pt")
    assert output == "Guard failed: args_0.size()[1] == 4"


def swap_operator(program):
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    node.target = torch.ops.aten.tanh.default


def add_node(program):
    output = program.graph.output_node()
    with program.graph.inserting_before(output):
        negated = program.graph.call_function(torch.ops.aten.neg.default, output.args[0])
    output.args = ((negated,),)


def add_submodule(program):
    program.graph_module.act = torch.nn.Sigmoid()
    output = program.graph.output_node()
    with program.graph.inserting_before(output):
        output.args = ((program.graph.call_module("act", output.args[0]),),)


def replace_weight(program):
    program.state_dict["0.bias"] = torch.nn.Parameter(torch.ones(8))


def narrow_range(program):
    ((size, bounds),) = program.range_constraints.items()
    program.range_constraints[size] = type(bounds)(3, 4)


def change_example(program):
    *_, node = program.graph.find_nodes(op="placeholder")
    node.meta["val"] = torch.empty(6, 4)


def add_guard(program):
    program._guards_code.append("L['input'].size()[0] != 5")


def rename_keyword(program):
    program.module_call_graph[0].signature.forward_arg_names = ["rows"]


def drop_samples(program):
    program.example_inputs = None


def drop_weight(program):
    del program.state_dict["0.bias"]


@pytest.mark.parametrize(
    "edit",
    [
        *(swap_operator, add_node, add_submodule, replace_weight, narrow_range, change_example),
        *(add_guard, rename_keyword, drop_samples, drop_weight),
    ],
)
def test_an_edit_before_it_counts(edit):
    def behaviour(make):
        try:
            return str(make()(X)), make().code
        except Exception as error:
            return type(error), str(error)

    program, unedited = round_trip(mlp()), round_trip(mlp())
    edit(program)
    got = behaviour(program.module)
    assert got == behaviour(lambda: torchs_module(program))
    assert got != behaviour(unedited.module)
    edit(program := round_trip(mlp()))
    assert_same_module(program)


def test_an_attribute_that_is_replaced_counts_though_the_program_is_gone():
    def edited():
        program = round_trip(mlp(1))
        program._state_dict = mlp(2).state_dict
        return program

    module = edited().module()
    assert is_ours(module) and module(X).equal(mlp(2).module()(X))


def test_an_edit_after_it_does_not():
    program = round_trip(mlp())
    module, code = program.module(), program.module().code
    swap_operator(program)
    for node in program.graph.nodes:
        node.meta["custom"] = {"late": True}
        node.name = f"late_{node.name}"
    module.recompile()
    assert module.code == code and not any("custom" in node.meta for node in module.graph.nodes)
    (relu,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    (source,) = relu.meta["from_node"]
    assert (source.name, source.target) == ("relu", "aten.relu.default")
    relu.meta["own"] = True
    assert not any("own" in node.meta for node in program.graph.nodes)


def test_a_node_may_have_the_name_of_something_that_the_code_calls():
    program = round_trip(export(lambda _, x: x[: math.floor(x.size(0) / 2)], X, dynamic=AUTO))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    node.name = "math_floor"
    assert assert_same_module(program)(X).equal(X[:2])


def test_it_updates_the_programs_own_state():
    program, x = round_trip(counter()), torch.ones(5, 4)
    assert program.module()(x) == 40 and program.module()(x) == 120
    assert program.state_dict["total"] == 120 and x[0, 0] == 4


def test_its_checks_can_be_turned_off_as_torchs_can():
    module = round_trip(mlp()).module(check_guards=False)
    with pytest.raises(RuntimeError, match="<= 64"):
        module(torch.ones(65, 4))
    module.validate_inputs = False
    assert module(torch.ones(65, 4)).shape == (65, 2)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("check_guards", [False, True])
def test_exporting_it_again_gives_what_torchs_gives(strict, check_guards):
    def again(make):
        module = make(round_trip(mlp()), check_guards=check_guards)
        program = torch.export.export(module, (X,), dynamic_shapes=({0: Dim.AUTO},), strict=strict)
        wrong = outcome(torch.export.export, module, ([X],), strict=strict)
        return str(program.graph), list(program.range_constraints.values()), wrong and wrong[0]

    assert again(lambda program, **options: program.module(**options)) == again(torchs_module)


def test_it_can_be_copied_traced_and_compiled():
    program = round_trip(mlp())
    want = torchs_module(round_trip(mlp()))
    twin = copy.deepcopy(program.module())
    assert twin.code == copy.deepcopy(want).code and twin(X).equal(want(X))
    assert outcome(twin, X[:2]) == (AssertionError, "Guard failed: input.size()[0] >= 3")
    compiled = torch.compile(round_trip(mlp()).module(), backend="eager", fullgraph=True)
    assert compiled(X).equal(want(X))
    assert torch.func.vmap(round_trip(mlp()).module())(X[None])[0].allclose(want(X))


@pytest.mark.parametrize("make", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("exported", [mlp, regions])
def test_a_copy_of_the_program_is_torchs_own(make, exported):
    program = round_trip(exported())
    twin = make(program)
    assert type(twin) is type(program) is torch.export.ExportedProgram
    assert not is_ours(twin.module())
    assert twin.range_constraints == program.range_constraints != {}
    assert twin.module()(X).equal(program.module()(X))


@pytest.mark.parametrize("check_guards", [True, False])
def test_it_cannot_be_pickled_any_more_than_torchs_and_says_what_can(check_guards):
    program = round_trip(mlp())
    assert outcome(pickle.dumps, torchs_module(program, check_guards=check_guards))
    with pytest.raises(pickle.PicklingError, match="load_module"):
        pickle.dumps(program.module(check_guards))


def test_a_caller_that_torch_gives_no_guards_gets_none():
    program = round_trip(mlp())
    module = eval(compile("program.module()", "/site-packages/executorch/exir.py", "eval"))
    assert not hasattr(module, "_guards_fn") and hasattr(program.module(), "_guards_fn")


@pytest.mark.parametrize("version", ["2.12.1", "2.17.0+cpu", "2.16.0.dev20260901", "2.13.0a0+git1"])
def test_it_is_ours_whatever_torch_calls_its_version(version, monkeypatch):
    data = saved(GUARDED["traced"]())
    monkeypatch.setattr(torch, "__version__", version)
    assert is_ours(assert_same_module(pt2kit.load(io.BytesIO(data))))


def with_unused_nodes():
    def function(self, x):
        return x * 2, x.sin().sort()[1] + self.bias, torch.rand(1)

    program = export(function, X, dynamic=AUTO, bias=torch.nn.Parameter(X[0])).run_decompositions()
    output = program.graph.output_node()
    used = output.args[0][0]
    output.args = ((used, used, used),)
    for spec in program.graph_signature.output_specs:
        spec.arg.name = used.name
    return program


def without_samples():
    program = GUARDED["equal"]()
    program.example_inputs = None
    return program


def test_unused_nodes_of_a_decomposed_program_are_left_out_as_torch_does():
    module = assert_same_module(round_trip(with_unused_nodes()))
    assert is_ours(module) and "aten.sin" not in module.code and "aten.rand" in module.code


def test_the_common_cases_import_no_dynamo_either(tmp_path):
    for name, program in {"a": mlp(), "b": with_unused_nodes(), "c": without_samples()}.items():
        pt2kit.save(program, tmp_path / f"{name}.pt2")
    code = """
        import logging, os, sys, torch, pt2kit

        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        os.chdir(sys.argv[1])
        pt2kit.load("a.pt2").module(check_guards=False)(torch.ones(3, 4))
        pt2kit.load("b.pt2").module()(torch.ones(3, 4))
        print(pt2kit.load("c.pt2").module()(torch.ones(3), torch.ones(3)).item())
        print({"sympy", "torch._dynamo"} & set(sys.modules))
        """
    assert run_python(code, tmp_path).split() == ["6.0", "set()"]


@pytest.mark.parametrize("name", GUARDED)
def test_without_guards_it_refuses_what_torchs_refuses(name):
    exported = GUARDED[name]()
    data, args = saved(exported), exported.example_inputs[0]
    torchs = torchs_module(pt2kit.load(io.BytesIO(data)), check_guards=False)
    for place, leaf in enumerate(args):
        for other in changed(leaf):
            if isinstance(other, torch.Tensor):
                other = torch.ones([min(size, 99) for size in other.shape])
            call = (*args[:place], other, *args[place + 1 :])
            # A refusal reads the metadata, after which torch's check is used.
            ours = pt2kit.load(io.BytesIO(data)).module(check_guards=False)
            assert outcome(ours, *call) == outcome(torchs, *call)


def constant_with_gradient():
    program = round_trip(export(lambda m, x: x + m.bias, X, bias=X[0].clone()))
    program.constants["bias"].requires_grad_()
    return program


def read_metadata():
    program = round_trip(mlp())
    assert all("val" in node.meta for node in program.graph.nodes)
    return program


@pytest.mark.filterwarnings("ignore:A model attribute")
@pytest.mark.parametrize(
    ("make", "check_guards", "logged"),
    [
        (lambda: round_trip(mlp()), True, None),
        (constant_with_gradient, True, "build the module.*'bias' requires a gradient"),
        (read_metadata, True, "work out the guards.*node.meta has been read"),
        (read_metadata, False, "check each call.*node.meta has been read"),
        (lambda: round_trip(sized((8, 2 * N), (12, 3 * N))), True, "guards.*tied by an equation"),
    ],
)
def test_the_reason_for_a_slow_path_is_logged(make, check_guards, logged, caplog):
    program = make()
    with caplog.at_level(logging.INFO, "pt2kit"):
        program.module(check_guards)
    messages = [record.getMessage() for record in caplog.records if record.name == "pt2kit"]
    assert len(messages) == bool(logged) and all(re.search(logged, text) for text in messages)


def test_threads_may_make_modules_while_the_metadata_is_filled():
    program, start, found = round_trip(regions()), threading.Barrier(4), []

    def work():
        start.wait()
        module = program.module()
        found.append([(node.name, sorted(node.meta)) for node in module.graph.nodes])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [[(n.name, sorted(n.meta)) for n in torchs_module(program).graph.nodes]] * 4


def test_neither_keeps_the_other_or_the_weights_alive():
    program = round_trip(mlp())
    graph = weakref.ref(program.module().graph)
    gc.collect()
    assert graph() is None
    data = saved(torch.export.export(Function(lambda m, x: x + m.bias, bias=X[0].clone()), (X,)))
    gc.disable()
    try:
        weight = weakref.ref(pt2kit.load(io.BytesIO(data)).constants["bias"])
        assert weight() is None
    finally:
        gc.enable()


def test_neither_keeps_the_file_that_it_came_from():
    class Download(io.BytesIO):
        pass

    file = Download(saved(mlp()))
    program, kept = pt2kit.load(file), weakref.ref(file)
    module = program.module()
    del file
    gc.collect()
    assert kept() is None and is_deferred(module)
