"""An archive with a plan, from C++ and C: what it lists, its state, and what it refuses."""

import ctypes
import io
import random
import re
import shutil
import warnings
import zipfile

import msgspec
import pytest
import torch
from compiled_models import Net, assert_runs_like, net_package
from cpp import c_api
from cpp.building import SOURCES, drive, needs_cmake
from cpp.c_api import STATUSES, Archive, Failed
from runtime import decoder
from support import assert_same_values, export, members, mlp, rezipped, saved

import pt2kit
from pt2kit.checks.allowed_operators import NEEDS_TRUST
from pt2kit.plans.encoding import Code, EncodedCall, Function, RoutineWriter

pytestmark = [needs_cmake, pytest.mark.filterwarnings("ignore:The models .* share state")]
X = torch.linspace(-1, 1, 20).view(5, 4)
PLAN = "pt2kit/plan.msgpack"


def counter():
    return export(
        lambda m, x: m.total.add_(x) * 1, torch.ones(2), buffers={"total": torch.zeros(2)}
    )


def with_members(path, change):
    change(files := members(path.read_bytes()))
    path.write_bytes(rezipped(files).getvalue())
    return path


def with_plan(path, change):
    def edit(files):
        change(plan := msgspec.msgpack.decode(files[PLAN]))
        files[PLAN] = msgspec.msgpack.encode(plan)

    return with_members(path, edit)


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"bytes": True}])
def test_a_training_step_matches_eager(planned, options):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    net[2].weight = net[0].weight
    before = (path := planned(torch.export.export(net, (X,)))).read_bytes()
    got = drive(path, "train", X, **options)
    (output := net(X)).square().mean().backward()
    torch.optim.SGD(net.parameters(), 1).step()
    want = {"output": output, **dict(net.named_parameters()), "after": net(X)}
    torch.testing.assert_close(got, want)
    assert path.read_bytes() == before


@pytest.mark.parametrize("mmap", [False, True])
def test_threads_make_sessions_at_once(planned, mmap):
    states = drive(planned(counter()), "threads", torch.ones(2), mmap=mmap)["states"]
    assert states[:, 0].tolist() == [1, 101, 201, 301]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("form", ["programs", "2.8", "builds", "builds that share"])
def test_programs_share_state_within_a_session(tmp_path, form, mmap):
    kept = {"builds": decoder.package, "builds that share": decoder.shared_package}.get(form)
    source = kept() if kept else io.BytesIO(saved(decoder.programs_of(decoder.Decoder())))
    if form == "2.8":  # Its weights lie inside pickles, and its programs cannot share them.
        program = io.BytesIO(saved(counter()))
        pt2kit.convert(program, path := tmp_path / "a.pt2", cpp=True, target="2.8")
        session = Archive(path, mmap=mmap).session()
        assert [session(torch.ones(2))[0][0] for _ in range(2)] == [1, 2]
        return
    pt2kit.convert(source, path := tmp_path / "a.pt2", cpp=True)
    archive = Archive(path, mmap=mmap)
    sessions = [archive.session(), archive.session()]
    for session, prompt in zip(sessions * 2, ([1, 2, 3], [4, 5], [9, 9], [3, 1, 4]), strict=True):
        modules = {
            n: lambda *args, n=n, s=session: s(*args, program=n)[0] for n in archive.programs
        }
        want = decoder.generate(dict.fromkeys(modules, decoder.Decoder()), prompt)
        torch.testing.assert_close(decoder.generate(modules, prompt), want)
        c_api.call("session_reset", session.handle)


@pytest.mark.parametrize("mmap", [False, True])
def test_state_that_was_only_equal_stays_apart(planned, mmap):
    session = Archive(planned({"a": counter(), "b": counter()}), mmap=mmap).session()
    assert [session(torch.ones(2), program=name)[0][0] for name in "aab"] == [1, 2, 1]
    with pytest.raises(Failed, match="^input: Name a program. The archive has: 'a' 'b'"):
        session(torch.ones(2))


def test_it_lists_its_programs_and_extra_files(planned):
    def function(m, batch, count, mode):
        return {"y": batch["x"] * count, "rows": 2 * batch["x"].shape[0], "mode": mode}

    shapes = [{"x": {0: torch.export.Dim("rows")}}, torch.export.Dim.DYNAMIC, None]
    program = export(function, {"x": X}, 3, "fast", dynamic=shapes)
    extras = {"a/b.txt": "é", "raw": b"\xff\0"}
    archive = Archive(planned({"one": program, "two": mlp()}, extra_files=extras), programs=["one"])
    (one,) = archive.programs.values()
    inputs = [port.plain() for port in one.inputs[: one.input_count]]
    assert inputs[0] == ("args_0['x']", "tensor", "float32", "float32[rows, 4]", [-1, 4])
    assert [port[1] for port in inputs[1:]] == ["int", "constant"] and inputs[2][3] == "'fast'"
    outputs = [port.plain() for port in one.outputs[: one.output_count]]
    assert outputs[1] == ("output['rows']", "int", "", "2*rows", [])
    assert c_api.listed("extra_file", archive.handle) == [b"a/b.txt", b"raw"]
    files = (c_api.make("extra_file", archive.handle, name.encode()) for name in extras)
    assert list(map(c_api.from_value, files)) == ["é", "\udcff\0"]
    with pytest.raises(Failed, match="^input: .*no extra file 'c'"):
        c_api.make("extra_file", archive.handle, b"c")


def test_training_through_c(planned):
    program = mlp()
    session, x = Archive(planned(program)).session(), c_api.to_value(X)
    names = [name.decode() for name in c_api.listed("parameter", session.handle)]
    assert names == list(program.state_dict)
    with pytest.raises(Failed, match="pt2kit_record_gradients"):
        c_api.call("backward", session.run([x])[0], None)
    c_api.call("require_gradient", x)
    c_api.library().pt2kit_record_gradients(1)
    try:
        c_api.call("backward", session.run([x])[0], c_api.to_value(torch.ones(5, 2)))
    finally:
        c_api.library().pt2kit_record_gradients(0)
    (module := program.module())(eager := X.clone().requires_grad_()).sum().backward()
    weight, theirs = (
        c_api.make("parameter", session.handle, b"0.weight"),
        module.get_parameter("0.weight"),
    )
    got = [c_api.from_value(c_api.make("take_gradient", value)) for value in (x, weight, weight)]
    assert_same_values(got, [eager.grad, theirs.grad, None])
    c_api.call("assign", weight, c_api.to_value(theirs.detach().mul_(2)))
    assert_same_values(session(X)[0], module(X))


def test_a_wrong_call_of_c_is_an_error(planned):
    session, x = Archive(planned(mlp())).session(), c_api.to_value(X)
    size, room = ctypes.c_size_t, ctypes.create_string_buffer(80)
    for problem, name, *args in [
        ("NULL", "open", None, None, ctypes.byref(ctypes.c_void_p())),
        ("has 1 outputs, not 0", "run", session.handle, None, None, size(0), None, size(0)),
        ("80 bytes of float32, not 40", "to_buffer", x, b"float32", room, size(40)),
        ("not 80 of int32", "to_buffer", x, b"int32", room, size(80)),
        ("of kind tensor, not int", "to_int", x, room),
        ("'float' is no dtype", "from_buffer", room, b"float", None, size(0), room),
        ("sizes are", "assign", x, c_api.to_value(X[0])),
        ("int64, which cannot hold float32", "assign", c_api.to_value(X.long()), x),
    ]:
        with pytest.raises(Failed, match=f"^input: .*{problem}"):
            c_api.call(name, *args)
    with pytest.raises(Failed, match=r"^input: .*takes \(input\), but was given 2"):
        session(X, X)
    with pytest.raises(Failed, match="(?s)^failed: .*'linear'.*input is float64, and was exported"):
        session(X.double())


def test_a_result_is_lent_through_dlpack(planned):
    (output,) = Archive(planned(program := mlp())).session().run([c_api.to_value(X)])
    c_api.call("to_dlpack", output, ctypes.byref(lent := ctypes.c_void_p()))
    del output
    assert_same_values(c_api.from_value(c_api.make("from_dlpack", lent)), program.module()(X))


def test_the_device_is_an_option(planned):
    program = export(lambda m, x: x * m.w + torch.ones(4, device=x.device), X, w=torch.ones(4))
    pt2kit.convert(planned(program), path := planned(program), device="xla:1")
    with pytest.raises(Failed, match="^unsupported: .*weight 'w'.*xla:1.*option device"):
        Archive(path).session()
    assert_same_values(Archive(path, device="cpu").session()(X), [X + 1])


def test_a_file_without_a_usable_plan_names_the_command(planned, tmp_path):
    def edited(files):
        files["models/model.json"] = files["models/model.json"].replace(b"relu", b"gelu")

    (bare := tmp_path / "bare.pt2").write_bytes(saved(mlp()))
    with zipfile.ZipFile(packed := tmp_path / "packed.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members(planned(mlp()).read_bytes()).items():
            archive.writestr(f"archive/{name}", content)
    shutil.unpack_archive(packed, folder := tmp_path / "folder", "zip")
    stale = with_members(planned(mlp()), edited)
    problems = {
        bare: "has no plan",
        packed: "compressed",
        folder: "folder",
        stale: "stale.*model.json",
    }
    for path, problem in problems.items():
        with pytest.raises(Failed, match=f"^no_plan: .*{problem}.*pt2kit convert --cpp"):
            Archive(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pt2kit.convert(path, fixed := tmp_path / "fixed.pt2", cpp=True)
        assert_same_values(Archive(fixed).session()(X), [pt2kit.load_module(fixed)(X)])


def test_another_kind_of_file_is_named(tmp_path):
    torch.save({"w": X}, path := tmp_path / "a.pt")
    with pytest.raises(Failed, match="^damaged: .*no PT2 archive. Export"):
        Archive(path)
    path.write_bytes(rezipped({"constants.pkl": b"", "data.pkl": b""}).getvalue())
    with pytest.raises(Failed, match="^no_plan: .*is a TorchScript file"):
        Archive(path)


def test_a_package_with_builds_keeps_its_weights_once(tmp_path):
    pt2kit.convert(net_package(), path := tmp_path / "a.pt2", cpp=True)
    assert path.stat().st_size < net_package().stat().st_size + 10_000
    assert_runs_like(c_api.module_of(path), Net())


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("size", [1, 15, 16, 17, 31, 32, 33, 1000, 70_000])
def test_damage_to_any_part_of_a_weight_is_found(planned, mmap, size):
    weight = torch.rand(size)
    data = (path := planned(export(lambda m, x: x + m.w, torch.ones(1), w=weight))).read_bytes()
    assert_same_values(Archive(path, mmap=mmap).session()(torch.zeros(1)), [weight])
    start = data.index(weight.numpy().tobytes())
    for place in (start, start + 2 * size, start + 4 * size - 1):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises(Failed, match="^damaged: .*weight 'w'.*CRC"):
            Archive(path, mmap=mmap).session()
        Archive(path, mmap=mmap, verify=False).session()


def test_a_damaged_file_is_refused_or_right(planned):
    data, chance = (path := planned(program := mlp(), strip=True)).read_bytes(), random.Random(0)
    want, refused = [program.module()(X)], 0
    for _ in range(1500):
        place = chance.randrange(len(data))
        rest = data[place + 1 :] if chance.random() < 0.9 else b""
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << chance.randrange(8)]) + rest)
        try:
            assert_same_values(Archive(path).session()(X), want)
        except Failed as error:
            assert not str(error).startswith(("failed", "input"))
            refused += 1
    assert refused > 200


def code_of(call, *operands, inputs=5):
    writer = RoutineWriter(Code(), inputs)
    writer.steps.append((call, list(operands)))
    writer.close(())
    return writer.code.encoded()


def set_code(*args, **options):
    return lambda plan: plan[5][0].__setitem__(5, code_of(*args, **options))


def set_weight(*fields):
    form = msgspec.msgpack.encode({"tensor": [*fields, False, False, False]})
    return lambda plan: plan[4][0].__setitem__(0, form)


EDITS = {
    "unsupported: .*version 2": lambda plan: plan.__setitem__(0, 2),
    "damaged: .*needs 132 bytes": set_weight(0, "float32", [8, 4], [4, 1], 1),
    "damaged: .*does not have": set_weight(0, "float32", [8, 4], [-4, 1], 28),
    "damaged: .*do not fit": set_weight(0, "float32", [8, 4], [4], 0),
    "damaged: .*weight '0.weight'.*malformed": set_weight(9, "float32", [8, 4], [4, 1], 0),
    "limit: .*tensor_bytes": set_weight(0, "float32", [1 << 40, 1 << 40], [0, 0], 0),
    "unsupported: .*no dtype 'float3'": set_weight(0, "float3", [8, 4], [4, 1], 0),
    "damaged: .*asks for others": lambda plan: plan[3][0].__setitem__(1, 1),
    "damaged: .*is missing": lambda plan: plan[3][0].__setitem__(0, "nothing"),
    "damaged: .*program 'model'.*malformed": set_code(EncodedCall(Function("neg")), 5),
    "damaged: .*'model'.*does not have": set_code(EncodedCall(Function("invoke"), (0,))),
    "damaged: .*node 'n'.*malformed": set_code(EncodedCall(Function("add"), (), "n"), 0),
    "damaged: .*'model': the plan is malformed": set_code(EncodedCall(Function("list")), inputs=4),
    "unsupported: .*no function 'eval'": set_code(EncodedCall(Function("eval"))),
    "unsupported: .*'n'.*'my::op' is not registered": set_code(
        EncodedCall(Function("my::op"), (), "n")
    ),
    "unsupported: .*do not fit aten::relu": set_code(
        EncodedCall(Function("aten::relu", "", ("x",))), 0
    ),
    "unsupported: .*'prim::PythonOp' is not": set_code(EncodedCall(Function("prim::PythonOp"))),
}


@pytest.mark.parametrize("problem", EDITS)
def test_a_plan_is_proved_before_it_runs(planned, problem):
    path = with_plan(planned(mlp()), EDITS[problem])
    with pytest.raises(Failed, match=f"^{problem}"):
        Archive(path).session()


def test_the_operators_that_need_trust_are_the_python_loaders(planned, tmp_path):
    table = (SOURCES / "src" / "linking.cpp").read_text(encoding="utf-8")
    operators = {n: why for n, why in NEEDS_TRUST.items() if "::" in n and "higher_order" not in n}
    assert dict(re.findall(r'^    \{"(.+)", "(.+)"\},$', table, re.MULTILINE)) == operators
    for name in (name + "any" * name.endswith(":") for name in operators):
        with pytest.raises(Failed, match=f"^untrusted: .*'{name}'"):
            Archive(with_plan(planned(mlp()), set_code(EncodedCall(Function(name))))).session()
    X.numpy().tofile(file := str(tmp_path / "numbers"))
    writer, read = RoutineWriter(Code(), 5), Function("aten::from_file", "", ("", "size"))
    writer.close((writer.add_step(EncodedCall(read), (file, 20)),))
    path = with_plan(planned(mlp()), lambda plan: plan[5][0].__setitem__(5, writer.code.encoded()))
    assert_same_values(Archive(path, trust=["aten::from_file"]).session()(X), [X.view(-1)])


@pytest.mark.parametrize("limit", ["members", "json_bytes", "nesting", "tensor_bytes"])
def test_the_limits(planned, limit):
    message = drive(planned(mlp()), "run", X, status=STATUSES.index("limit"), **{limit: 0})
    assert f"{limit}=0" in message and "Options::limits" in message


def test_storages_cannot_multiply_one_member(planned):
    def multiply(plan):
        for number in range(1, 400):
            form = {"tensor": [number, "uint8", [1], [1], 0, False, False, False]}
            plan[3].append(plan[3][0])
            plan[4].append([msgspec.msgpack.encode(form), False])
            plan[5][0][3].append(["w", "buffer", number])
        set_code(EncodedCall(Function("list")), inputs=400)(plan)

    path = with_plan(planned(export(lambda m: m.w + 1, w=torch.ones(1 << 17))), multiply)
    with pytest.raises(Failed, match="^limit: .*inflation_ratio"):
        Archive(path).session()
