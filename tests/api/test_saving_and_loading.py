"""The calls that replace torch's, and the errors that they give."""

import copy
import inspect
import io
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    Function,
    assert_round_trips,
    assert_same_program,
    describe_trace,
    export,
    graph_json,
    members,
    mlp,
    rezipped,
    round_trip,
    run_python,
    saved,
    stock_saved,
)
from torch.export import Dim
from torch.export.pt2_archive import _package

import pt2kit


@pytest.fixture(scope="module")
def program():
    return mlp()


@pytest.fixture(scope="module")
def static_program():
    return mlp(dynamic=False)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("save", torch.export.save),
        ("load", torch.export.load),
        ("package_pt2", _package.package_pt2),
        ("load_pt2", _package.load_pt2),
    ],
)
def test_calls_take_torchs_parameters(ours, theirs):
    parameters = inspect.signature(getattr(pt2kit, ours)).parameters
    for name, parameter in inspect.signature(theirs).parameters.items():
        assert (parameters[name].kind, parameters[name].default) == (
            parameter.kind,
            parameter.default,
        )


def test_the_graph_json_is_what_stock_writes(program):
    ours, theirs = (graph_json(save(program)) for save in (saved, stock_saved))
    for document in (ours, theirs):
        for node in document["graph_module"]["graph"]["nodes"]:
            node.pop("name", None)  # Older releases do not write it.
            node["metadata"]["stack_trace"] = describe_trace(node["metadata"]["stack_trace"])
    assert ours == theirs


def test_stock_files_load_node_for_node(program):
    assert_same_program(pt2kit.load(io.BytesIO(stock_saved(program))), program)


def test_a_loaded_program_is_a_full_exported_program(program):
    loaded, x = assert_round_trips(program, stock_reads=True), torch.randn(7, 4)
    assert type(loaded) is torch.export.ExportedProgram
    loaded.validate()
    folders = re.compile(r"(?<=# File: ).*[/\\]")  # A save keeps only those of the package.
    assert folders.sub("", str(loaded)) == folders.sub("", str(program))
    again = torch.export.export(
        loaded.module(), (x,), dynamic_shapes=({0: Dim("n", max=64, min=3)},)
    )
    for derived in (loaded.run_decompositions(), copy.deepcopy(loaded), again, round_trip(loaded)):
        torch.testing.assert_close(derived.module()(x), program.module()(x))
    torch.testing.assert_close(torch.export.unflatten(round_trip(program))(x), program.module()(x))
    torch.testing.assert_close(
        round_trip(program).graph_module(*program.state_dict.values(), x)[0], program.module()(x)
    )


def test_saving_a_loaded_program_gives_the_same_bytes(program):
    assert saved(round_trip(program)) == saved(program)


@pytest.mark.parametrize("batch", [2, 65])
def test_inputs_out_of_range_are_refused(program, batch):
    for candidate in (program, round_trip(program), round_trip(program).run_decompositions()):
        with pytest.raises((AssertionError, RuntimeError)):
            candidate.module()(torch.randn(batch, 4))


def test_guards_survive_loading_and_decomposing():
    program = export(
        lambda m, x: x + (1 if x.shape[0] % 4 == 0 else 2), torch.ones(8), dynamic=[{0: Dim.AUTO}]
    )
    loaded = round_trip(program)
    for candidate in (loaded, loaded.run_decompositions(), round_trip(loaded.run_decompositions())):
        assert candidate.module()(torch.ones(12)).tolist() == [2] * 12
        with pytest.raises(AssertionError):
            candidate.module()(torch.ones(7))


def test_a_guard_may_name_its_input_through_varargs():
    module = Function(lambda m, x, parts: x + (1 if parts["a"].shape[0] % 4 == 0 else 2))
    args, shapes = (torch.ones(1), {"a": torch.ones(8)}), ((None, {"a": {0: Dim.AUTO}}),)
    loaded = round_trip(torch.export.export(module, args, dynamic_shapes=shapes)).module()
    assert loaded(torch.ones(1), {"a": torch.ones(12)}).item() == 2
    with pytest.raises(AssertionError):
        loaded(torch.ones(1), {"a": torch.ones(7)})


EXTRAS = {
    "notes.txt": "naïve\r\n",
    "text that is json": '{"a": 1}',
    "a/b/ascii.bin": b"abc",
    "binary.bin": b"\xff\x00\xfe",
    "config": {"layers": [1, 2.5, None, True], "name": "é"},
    "number": 3,
    "nothing": None,
    "empty": "",
}


def test_extra_files_come_back_as_they_went_in(program):
    data, found = saved(program, extra_files=EXTRAS), {}
    pt2kit.load(io.BytesIO(data), extra_files=found)
    assert found == EXTRAS == pt2kit.load_pt2(io.BytesIO(data)).extra_files
    by_stock = _package.load_pt2(io.BytesIO(data)).extra_files
    assert by_stock["notes.txt"] == EXTRAS["notes.txt"]
    assert json.loads(by_stock["config"]) == EXTRAS["config"]


@pytest.mark.parametrize("value", [object(), (1, 2), {1: 2}, float("nan")])
def test_an_extra_file_that_would_change_is_refused(program, tmp_path, value):
    path = tmp_path / "m.pt2"
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=r"extra_files\['bad'\]"):
        pt2kit.save(program, path, extra_files={"bad": value})
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("m.pt2", b"old")]


def test_an_archive_may_hold_only_files():
    file = io.BytesIO()
    assert (
        pt2kit.package_pt2(file, extra_files={"a": "b"}, executorch_files={"m.pte": b"\0"}) is file
    )
    assert members(file.getvalue())["data/executorch/m.pte"] == b"\0"
    assert pt2kit.load_pt2(file).extra_files == {"a": "b"}
    with pytest.raises(pt2kit.Pt2Error, match="holds no program"):
        pt2kit.load(io.BytesIO(file.getvalue()))


def test_opset_versions_are_stored_and_checked(program):
    data = saved(program, opset_version={"mine": 3})
    assert graph_json(data)["opset_version"]["mine"] == 3
    pt2kit.load(io.BytesIO(data), expected_opset_version={"mine": 3})
    with pytest.raises(pt2kit.Pt2Error, match="version 3 of the opset 'mine'.* 4"):
        pt2kit.load(io.BytesIO(data), expected_opset_version={"mine": 4})
    with pytest.warns(pt2kit.Pt2Warning, match="no version of the opset 'other'"):
        pt2kit.load(io.BytesIO(data), expected_opset_version={"other": 1})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_pickle_protocol_is_written(program, protocol):
    data = saved(program, pickle_protocol=protocol)
    assert members(members(data)["data/sample_inputs/model.pt"])["data.pkl"][1] == protocol
    for load in (pt2kit.load, torch.export.load):
        assert torch.equal(
            load(io.BytesIO(data)).example_inputs[0][0], program.example_inputs[0][0]
        )


def test_several_programs_are_picked_by_name(program):
    data = saved({"encode": program, "decode": mlp(seed=1)})
    with pytest.raises(pt2kit.Pt2Error, match=r"model=.*\['encode', 'decode'\]"):
        pt2kit.load(io.BytesIO(data))
    with pytest.raises(pt2kit.Pt2Error, match="no program 'other'"):
        pt2kit.load(io.BytesIO(data), model="other")
    assert torch.equal(
        pt2kit.load(io.BytesIO(data), model="encode").state_dict["0.bias"],
        program.state_dict["0.bias"],
    )
    assert list(pt2kit.load_pt2(io.BytesIO(data), model="decode").exported_programs) == ["decode"]
    assert (
        pt2kit.load(io.BytesIO(saved({"only": program}))).state_dict.keys()
        == program.state_dict.keys()
    )


def test_progress_runs_up_to_the_total(program):
    for action in (lambda p: saved(program, progress=p), lambda p: round_trip(program, progress=p)):
        calls = []
        action(lambda done, total, calls=calls: calls.append((done, total)))
        assert calls == sorted(calls)
        assert {total for _, total in calls} == {calls[-1][0]}
        assert calls[-1][0] >= sum(t.nbytes for t in program.state_dict.values())


def test_mistaken_arguments_are_named(program, tmp_path):
    path = tmp_path / "m.pt2"
    with pytest.raises(TypeError, match="Export it first"):
        pt2kit.save(torch.nn.ReLU(), path)
    with pytest.raises(TypeError, match="program comes first"):
        pt2kit.save(path, program)
    with pytest.raises(ValueError, match="cannot name a model"):
        pt2kit.package_pt2(path, exported_programs={"a/b": program})
    with pytest.raises(ValueError, match="Nothing to save"):
        pt2kit.package_pt2(path)
    with pytest.raises(FileNotFoundError, match="m.pt2"):
        pt2kit.load(path)
    for options in ({"map_location": 3}, {"trust": "all"}, {"model": 0}, {"limits": {}}):
        with pytest.raises(TypeError, match=next(iter(options))):
            round_trip(program, **options)
    assert not list(tmp_path.iterdir())


def test_an_operator_that_is_not_registered_is_named(program):
    files = members(saved(program))
    del files["pt2kit/manifest.json"]
    files["models/model.json"] = files["models/model.json"].replace(b"aten.relu", b"mylib.rope")
    with pytest.raises(
        pt2kit.Pt2Error, match="node 'relu'.*'mylib::rope' is not registered.*Import"
    ):
        pt2kit.load(rezipped(files))


def test_a_state_dict_that_contradicts_the_graph_is_refused():
    program = mlp()
    program.state_dict["0.bias"] = torch.nn.Parameter(torch.zeros(9))
    with pytest.raises(pt2kit.Pt2Error, match=r"'0.bias': is float32\[9\].*float32\[8\]"):
        saved(program)


def test_a_critical_feature_warns_once_and_is_an_error_with_a_target():
    bits = torch.zeros(4, dtype=torch.uint8).view(torch.bits8)
    program = export(lambda m, x: x + m.w.view(torch.uint8), torch.ones(4), buffers={"w": bits})
    with pytest.warns(pt2kit.Pt2Warning, match="only with pt2kit.*bits8") as caught:
        pt2kit.save(program, file := io.BytesIO())
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(KeyError, match="needs pt2kit: dtype bits8"):
        torch.export.load(file)
    with pytest.raises(pt2kit.Pt2Error, match="bits8"):
        saved(program, target="2.13")


def test_threads_save_and_load_at_once(program):
    x = torch.randn(9, 4)

    def work(_):
        loaded = round_trip(program)
        return str(next(iter(loaded.graph.nodes)).meta["val"].shape), loaded.state_dict["0.bias"]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(24)))
    assert all(shape == "torch.Size([8, 4])" for shape, _ in results)
    assert all(torch.equal(bias, program.state_dict["0.bias"]) for _, bias in results)
    assert torch.equal(round_trip(program).module()(x), program.module()(x))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch._subclasses.FakeTensorMode, lambda: torch.device("meta")]
)
def test_the_callers_modes_do_not_reach_the_weights(program, mode):
    with mode():
        loaded = round_trip(program)
        next(iter(loaded.graph.nodes)).meta["val"]
    assert_same_program(loaded, program)
    loaded.module()(torch.randn(5, 4)).sum().backward()
    assert torch.equal(loaded.state_dict["0.weight"], program.state_dict["0.weight"])


@pytest.mark.parametrize(
    "use",
    [
        len,
        list,
        dict,
        repr,
        bool,
        copy.copy,
        lambda meta: {**meta},
        lambda meta: {} | meta,
        lambda meta: meta | {},
        lambda meta: meta.copy(),
        lambda meta: list(reversed(meta)),
        lambda meta: list(meta.values()),
        lambda meta: list(meta.items()),
        lambda meta: "torch_fn" in meta,
        lambda meta: meta.get("val"),
        lambda meta: (meta.pop("val"), list(meta)),
        lambda meta: (meta.popitem(), list(meta)),
        lambda meta: (meta.setdefault("val"), list(meta)),
        lambda meta: (meta.update(val=1), meta["val"], len(meta)),
        lambda meta: (meta.clear(), len(meta)),
        lambda meta: {"val": None} == meta,  # noqa: SIM300
        lambda meta: json.dumps(meta, default=str),
        lambda meta: (type(made := copy.deepcopy(meta)), made),
        lambda meta: (meta.pop("val"), type(made := pickle.loads(pickle.dumps(meta))), made),
    ],
)
def test_metadata_is_a_dict_whatever_touches_it_first(static_program, use):
    lazy, filled = (list(round_trip(static_program).graph.nodes)[-2].meta for _ in "ab")
    plain = {key: filled[key] for key in filled}
    assert len(plain) > 2
    assert repr(use(lazy)) == repr(use(plain))


def test_loading_imports_nothing_of_torchs_serializer(static_program, tmp_path):
    # With symbolic sizes torch's own compiler stack is imported, and brings the serializer along.
    pt2kit.save(static_program, tmp_path / "m.pt2")
    code = """
        import sys, torch, pt2kit
        for module in (pt2kit.load(sys.argv[1]).module(), pt2kit.load_module(sys.argv[1])):
            module(torch.ones(5, 4))
        banned = ("torch._export.serde", "torch.export.pt2_archive")
        print([name for name in sys.modules if name.startswith(banned)])
    """
    assert run_python(code, tmp_path / "m.pt2") == "[]"
