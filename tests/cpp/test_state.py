"""A session of the C API between calls: threads, autograd history, results, and taking a part."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake
from cpp.c_api import Archive, Failed, from_value, make, to_value
from support import export
from torch.multiprocessing.reductions import StorageWeakRef

pytestmark = [needs_cmake, pytest.mark.filterwarnings("ignore:The models .* share state")]
X = torch.ones(4)


@pytest.fixture
def with_gradients():
    c_api.library().pt2kit_record_gradients(True)
    yield
    c_api.library().pt2kit_record_gradients(False)


def test_calls_and_resets_of_one_session_take_turns(planned):
    def function(m, x):
        m.cache.copy_(x)
        return (x @ x).sum() * 0 + m.cache.mean()

    program = export(function, torch.ones(128, 128), buffers={"cache": torch.zeros(128, 128)})
    session = Archive(planned({"a": program, "b": program})).session()

    def answer(number):
        c_api.call("session_reset", session.handle)
        return session(torch.full((128, 128), float(number)), program="ab"[number % 2])[0].item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, range(200))) == list(range(200))


def test_no_later_call_changes_a_result(planned):
    program = export(lambda m, x: m.total.add_(x)[1:], X, buffers={"total": torch.zeros(4)})
    session = Archive(planned(program)).session()
    (first,) = session.run([to_value(X)])
    session(X)
    assert from_value(first).equal(X[1:])


def accumulating(function, **buffers):
    return export(function, X, w=torch.nn.Parameter(torch.arange(4.0)), buffers=buffers)


def through_another_view():
    whole = torch.zeros(8)

    def function(m, x):
        m.part.add_(x * m.w)
        return m.whole.sum()

    return accumulating(function, whole=whole, part=whole[2:6])


def gradient_after(session, x):
    (loss,) = session.run([to_value(x)])
    c_api.call("backward", loss, None)
    return from_value(make("take_gradient", make("parameter", session.handle, b"w")))


@pytest.mark.usefixtures("with_gradients")
@pytest.mark.parametrize(
    "program",
    [lambda: accumulating(lambda m, x: m.a.add_(x * m.w).sum(), a=0 * X), through_another_view],
)
def test_backward_works_within_a_call_and_fails_across_two(planned, program):
    session = Archive(planned(program())).session()
    assert gradient_after(session, 2 * X).equal(2 * X)
    with pytest.raises(Failed, match="reached state that a finished call left"):
        gradient_after(session, X)
    make("take_gradient", make("parameter", session.handle, b"w"))
    c_api.call("session_reset", session.handle)
    assert gradient_after(session, 3 * X).equal(3 * X)


@pytest.mark.usefixtures("with_gradients")
def test_state_that_each_call_overwrites_lets_every_call_be_differentiated(planned):
    program = accumulating(lambda m, x: m.a.copy_(x * m.w).sum(), a=0 * X)
    session = Archive(planned(program)).session()
    assert [gradient_after(session, n * X)[0] for n in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.usefixtures("with_gradients")
def test_the_state_does_not_keep_the_inputs_of_earlier_calls(planned):
    program = accumulating(lambda m, x: m.a.add_(x * m.w).sum(), a=0 * X)
    session, memories = Archive(planned(program)).session(), []
    for _ in range(3):
        x = X.clone()
        memories.append(StorageWeakRef(x.untyped_storage()))
        session.run([to_value(x)])
    del x
    assert all(memory.expired() for memory in memories)


def test_a_program_is_not_loaded_without_those_that_share_its_state(planned):
    whole = torch.zeros(8)
    programs = {
        "writer": export(lambda m, x: m.part.add_(x) + 0, X, buffers={"part": whole[2:6]}),
        "reader": export(lambda m, x: m.whole[2:6] + x, X, buffers={"whole": whole}),
        "own": export(lambda m, x: m.part.add_(x) + 0, X, buffers={"part": torch.zeros(4)}),
    }
    path = planned(programs)
    for name in ("writer", "reader"):
        with pytest.raises(Failed, match="^input: .*'writer' and 'reader' share the state"):
            Archive(path, programs=[name, "own"])
    assert Archive(path, programs=["own"]).session()(X)[0].equal(X)
    assert list(Archive(path, programs=["writer", "reader"]).programs) == ["writer", "reader"]
