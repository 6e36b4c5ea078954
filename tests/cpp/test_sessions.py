"""A session of the C API: forks, calls by name, its tensors, threads and a second backward."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake
from cpp.c_api import Archive, Failed, call, from_value, make, to_value
from support import assert_same_values, export, mlp
from torchbind_library import torchbind_library  # noqa: F401

pytestmark = [needs_cmake, pytest.mark.filterwarnings("ignore:The models .* share state")]
X = torch.ones(3, 4)


def accumulator():
    def function(m, x):
        m.part.add_((x @ m.w).sum(0))
        return m.whole * m.scale + m.calls.add_(1)

    whole, w = torch.zeros(6), torch.nn.Parameter(torch.eye(4), requires_grad=False)
    buffers = {"whole": whole, "part": whole[1:5], "scale": torch.tensor(2.0)}
    dynamic = [{0: torch.export.Dim("rows")}]
    return export(function, X, dynamic=dynamic, w=w, calls=torch.zeros(1), buffers=buffers)


@pytest.fixture(params=["read", "mmap", "fast", "bytes", "pinned"])
def opened(request, planned):
    def opened(program):
        data = (path := planned(program)).read_bytes()
        options = {"mmap": {"mmap": True}, "fast": {"fast": True}}
        options["pinned"] = {"sha256": hashlib.sha256(data).hexdigest(), "fast": True}
        return Archive(data if request.param == "bytes" else path, **options.get(request.param, {}))

    return opened


def test_a_fork_continues_from_its_session_and_resets_to_the_saved_values(opened):
    archive = opened(accumulator())
    session = archive.session()
    saved, start = session.tensors("state"), session.tensors("state")["calls"].item()
    session(X)
    fork = session.fork()
    assert fork(torch.ones(5, 4))[0][:2].tolist() == [start + 2, start + 18]
    assert session(torch.ones(2, 4))[0][:2].tolist() == [start + 2, start + 12]
    del session
    assert fork.fork()(X)[0][1] == start + 25
    call("session_reset", fork.handle)
    assert_same_values(fork.tensors("state"), saved)
    assert_same_values(archive.session().tensors("state"), saved)


def test_buffers_and_state_are_the_sessions_own_tensors(opened):
    session = opened(accumulator()).session()
    session(X)
    buffers = {name: tensor.tolist() for name, tensor in session.tensors("buffer").items()}
    assert buffers == {"whole": [0, 3, 3, 3, 3, 0], "part": [3, 3, 3, 3], "scale": 2}
    assert set(session.tensors("state")) == {"whole", "part", "calls"}
    call("assign", make("buffer", session.handle, b"scale"), to_value(torch.tensor(10.0)))
    call("assign", make("state", session.handle, b"calls"), to_value(torch.tensor([100.0])))
    assert session(X)[0][1] == 161
    for kind, name in ("buffer", "w"), ("state", "scale"), ("parameter", "part"):
        with pytest.raises(Failed, match=f"^input: There is no {kind} '{name}'"):
            make(kind, session.handle, name.encode())


def test_a_fork_never_sees_half_of_a_call(planned):
    def function(m, x):
        m.first.add_(1)
        return m.second.add_(1 + (x @ x).sum() * 0) + 0

    x, buffers = torch.ones(64, 64), {"first": torch.zeros(1), "second": torch.zeros(1)}
    session = Archive(planned(export(function, x, buffers=buffers))).session()

    def gap(_):
        session(x)
        first, second = session.fork().tensors("state").values()
        return (first - second).item()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(gap, range(200))) == {0}


def by_name():
    def function(m, batch, factor, mode):
        return {
            "sum": m.total.add_((batch["a"] - batch["b"]).sum()) * factor,
            "rows": batch["a"].shape[0],
        }

    rows = {0: torch.export.Dim("rows")}
    dynamic = [{"a": rows, "b": rows}, torch.export.Dim.DYNAMIC, None]
    buffers = {"total": torch.zeros(())}
    return export(function, {"a": X, "b": X + 1}, 3, None, dynamic=dynamic, buffers=buffers)


NAMED = [("args_2", None), ("args_0['b']", torch.ones(7, 4)), ("args_1", 2)]
NAMED += [("args_0['a']", torch.zeros(7, 4))]


def test_inputs_and_outputs_go_by_name_in_any_order(opened):
    session = opened(by_name()).session()
    assert session.run_named(NAMED, ["output['rows']", "output['sum']"]) == [7, -56]
    assert session.run_named(NAMED[::-1], ["output['sum']"] * 2, "model") == [-112, -112]


def test_a_wrong_name_is_refused_before_the_state_changes(planned):
    session = Archive(planned(by_name())).session()
    for inputs, wanted, problem in [
        (NAMED, ["sum"], r"'sum' does not name one of the outputs \(output\['sum'\], "),
        ([*NAMED, ("x", X)], [], r"'x' does not name one of the inputs \(args_0\['a'\], "),
        (NAMED[1:], [], "'args_2' is missing"),
        ([*NAMED, NAMED[2]], [], "'args_1' is given twice"),
    ]:
        with pytest.raises(Failed, match=f"^input: .*{problem}"):
            session.run_named(inputs, wanted)
    assert session.tensors("state")["total"] == 0


def test_a_session_describes_its_programs_after_its_archive_is_freed(planned):
    archive = Archive(planned({"other": accumulator(), "model": mlp()}))
    program, session = POINTER(c_api.Program)(), archive.session().handle
    call("archive_program", archive.handle, None, byref(program))
    assert program.contents.name == b"model"
    del archive
    call("session_program", session, b"other", byref(program))
    assert program.contents.inputs[0].description == b"float32[rows, 4]"
    with pytest.raises(Failed, match="^input: No program 'none'"):
        call("session_program", session, b"none", byref(program))


@pytest.mark.parametrize("fast", [False, True])
def test_the_number_of_threads_reaches_a_thread_that_has_already_run(planned, fast):
    session, before = (
        Archive(planned(program := mlp()), fast=fast).session(),
        torch.get_num_threads(),
    )

    def used():
        torch.testing.assert_close(session(X)[0], program.module()(X))
        return torch.get_num_threads(), c_api.library().pt2kit_threads()

    try:
        with ThreadPoolExecutor(1) as other:
            for count in (1, 3):
                call("set_threads", count)
                assert other.submit(used).result() == used() == (count, count)
        for count in (0, -1, 1 << 30):
            with pytest.raises(Failed, match="^input: The number of threads"):
                call("set_threads", count)
    finally:
        call("set_threads", before)


def test_the_graph_is_kept_for_a_second_backward_on_request(opened):
    def function(m, x):
        return x.square().sum() + m.calls.add_(1), x.square().square().sum()

    dynamic, buffers = [{0: torch.export.Dim("rows")}], {"calls": torch.zeros(())}
    session = opened(export(function, X, dynamic=dynamic, buffers=buffers)).session()
    call("require_gradient", x := to_value(torch.full((2, 4), 3.0)))
    c_api.library().pt2kit_record_gradients(True)
    try:
        first, second = session.run([x])
    finally:
        c_api.library().pt2kit_record_gradients(False)
    for name, output, slope in [
        ("backward_keeping_graph", first, 6),
        ("backward_keeping_graph", second, 108),
        ("backward", second, 108),
    ]:
        call(name, output, None)
        assert from_value(make("take_gradient", x)).eq(slope).all()
    with pytest.raises(Failed, match="second time"):
        call("backward", second, None)


@pytest.mark.usefixtures("torchbind_library")
def test_a_forks_torchbind_object_holds_the_forks_own_state(planned):
    def function(m, x):
        m.total.add_(x)
        return m.scaler.apply(x)

    total, x = torch.zeros(4), torch.ones(4)
    scaler = torch.classes.pt2kit_test.Scaler(total, 100)
    program = export(function, x, scaler=scaler, buffers={"total": total})
    session = Archive(planned(program)).session()
    assert session(x)[0][0] == 101
    fork = session.fork()
    assert [each(x)[0][0] for each in (fork, fork, session)] == [102, 103, 102]
