"""State between calls: threads, autograd history, results and copies, on the Python runtime."""

import copy
import gc
import io
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import export, mlp, saved
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit
from pt2kit.errors import UnsupportedError
from pt2kit.runtime.module import state_of_module
from pt2kit.runtime.session import reset_models

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
X = torch.ones(4)
CUT = "backward has reached the state '.*' that a finished call left"
#: What the operator `midway` does when it runs, by thread.
MIDWAY = threading.local()


@torch.library.custom_op("pt2kit_state::midway", mutates_args=[])
def midway(x: torch.Tensor) -> torch.Tensor:
    getattr(MIDWAY, "action", lambda: None)()
    return x.clone()


midway.register_fake(torch.empty_like)


def loaded(program, **options):
    return pt2kit.load_module(io.BytesIO(saved(program)), **options)


def session_of(**programs):
    return pt2kit.load_modules(io.BytesIO(saved(programs)))


def two_steps(m, x):
    m.first.add_(x)
    m.second.add_(midway(x))
    return m.first - m.second


@pytest.fixture(scope="module")
def archive():
    """``a`` and ``b`` share their state, ``c`` has its own, and ``plain`` has none."""

    def program():
        return export(two_steps, X, buffers={"first": torch.zeros(4), "second": torch.zeros(4)})

    shared = program()
    plain = export(lambda m, x: midway(x), X)
    return saved({"a": shared, "b": shared, "c": program(), "plain": plain})


@pytest.fixture
def session(archive):
    return pt2kit.load_modules(io.BytesIO(archive))


def during_a_call(module, action, *, waits):
    """The result of `action`, which another thread starts in the middle of a call."""
    with ThreadPoolExecutor(1) as threads:
        futures, done = [], threading.Event()

        def start():
            futures.append(threads.submit(action))
            futures[0].add_done_callback(lambda _: done.set())
            futures.append(done.wait(0.1 if waits else 60))

        MIDWAY.action = start
        try:
            module(X)
        finally:
            del MIDWAY.action
        assert futures[1] != waits
        return futures[0].result()


@pytest.mark.parametrize("name", "ab")
def test_a_call_waits_for_one_on_the_same_state(session, name):
    assert not during_a_call(session["a"], lambda: session[name](X), waits=True).any()
    twin = copy.copy(session[name])
    assert not during_a_call(session["a"], lambda: twin(X), waits=True).any()


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_compiled_call_is_one_graph_and_holds_the_lock(session, is_in_place):
    torch._dynamo.reset()
    module, graphs = session["a"], []
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    compiled = module if is_in_place else torch.compile(module, **options)
    if is_in_place:
        module.compile(**options)
    compiled(X)
    assert not during_a_call(compiled, lambda: session["b"](X), waits=True).any()
    assert len(graphs) == 1


def test_a_stateful_module_compiles_as_part_of_a_larger_graph(session):
    torch._dynamo.reset()
    both = torch.compile(
        lambda x: session["a"](x) + session["b"](x), fullgraph=True, backend="eager"
    )
    assert not both(X).any() and session["a"].first.equal(2 * X)


def test_other_state_other_sessions_and_stateless_modules_do_not_wait(session):
    other, twin = session.new_session(), copy.deepcopy(session["a"])
    for module in (session["c"], session["plain"], other["a"], twin):
        during_a_call(session["a"], lambda module=module: module(X), waits=False)
    during_a_call(session["plain"], lambda: session["plain"](X), waits=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_sees_whole_calls_and_has_one_lock_of_its_own(session, copied):
    twin = during_a_call(session["a"], lambda: copied(session), waits=True)
    assert twin["b"].first.equal(X) and twin["b"].second.equal(X)
    during_a_call(twin["a"], lambda: twin["b"](X), waits=True)
    during_a_call(twin["a"], lambda: session["b"](X), waits=False)


def test_a_pickler_that_is_kept_leaves_no_old_values_for_the_next_copy(session):
    pickler = pickle.Pickler(io.BytesIO())
    pickler.dump(session["a"])
    session["a"](X)
    assert copy.deepcopy(session["a"]).first.equal(X)


CHANGES = {
    "reset": lambda session: session.reset(),
    "load": lambda s: s["b"].load_state_dict({"first": 0 * X, "second": 0 * X}),
    "to": lambda session: session.to(torch.float64),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_the_state_waits_for_a_call(session, change):
    during_a_call(session["a"], lambda: change(session), waits=True)
    assert session["a"].first.equal(session["a"].second)


@pytest.mark.usefixtures("torchbind_library")
def test_a_call_on_a_torchbind_object_waits():
    scaler = torch.classes.pt2kit_test.Scaler(torch.arange(4.0), 2)
    module = loaded(export(lambda m, x: midway(m.scaler.apply(x)), X, scaler=scaler))
    during_a_call(module, lambda: module(X), waits=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_call_can_call(session):
    def fork():
        if not (child := os.fork()):
            session.reset()
            os._exit(int(session["b"](X).any()))
        return os.waitpid(child, 0)[1]

    assert during_a_call(session["a"], fork, waits=False) == 0


@pytest.mark.parametrize("is_functional", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_later_call_changes_a_result(is_functional, is_compiled):
    program = export(lambda m, x: (m.total.add_(x), m.total[1:]), X, buffers={"total": 0 * X})
    module = loaded(program.run_decompositions() if is_functional else program)
    torch._dynamo.reset()
    call = torch.compile(module, backend="aot_eager", fullgraph=True) if is_compiled else module
    whole, part = call(X)
    call(X)
    assert whole.equal(X) and part.equal(X[1:]) and module.total.equal(2 * X)


def accumulating(function=lambda m, x: m.total.add_(x * m.w) * 1, **buffers):
    buffers = buffers or {"total": torch.zeros(4)}
    return export(function, X, w=torch.nn.Parameter(torch.arange(4.0)), buffers=buffers)


def through_another_view():
    whole = torch.zeros(8)

    def function(m, x):
        m.part.add_(x * m.w)
        return m.total[2:6] * 1

    return accumulating(function, total=whole, part=whole[2:6])


def with_gradients_switched_on():
    def function(m, x):
        with torch.enable_grad():
            return m.total.add_(x * m.w) * 1

    with torch.no_grad():
        return accumulating(function)


KINDS = {
    "in place": accumulating,
    "functional": lambda: accumulating().run_decompositions(),
    "a slice": lambda: accumulating(lambda m, x: m.total[2:6].add_(x * m.w) * 1, total=X.repeat(2)),
    "another view": through_another_view,
}


def nodes_behind(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(seen)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_backward_works_within_a_call_and_raises_across_two(make):
    module = loaded(make())
    first = module(2 * X)
    first.sum().backward()
    assert module.w.grad.equal(2 * X)
    second = module(X)
    with pytest.raises(UnsupportedError, match=CUT):
        second.sum().backward(retain_graph=True)
    with pytest.raises(UnsupportedError, match=CUT):
        torch.autograd.grad(second.sum(), module.w)
    with pytest.raises(UnsupportedError, match=CUT):
        module.total.sum().backward()
    for buffer in module.buffers():
        buffer.detach_()
    assert torch.autograd.grad(module(3 * X).sum(), module.w)[0].equal(3 * X)


@pytest.mark.parametrize("make", [*KINDS.values(), with_gradients_switched_on])
def test_history_does_not_grow(make):
    module, sizes, inputs = loaded(make()), [], []
    for _ in range(6):
        x = X.clone().requires_grad_()
        inputs.append(weakref.ref(x))
        with torch.set_grad_enabled(make is not with_gradients_switched_on):
            module(x)
        sizes.append(nodes_behind(module.total))
    gc.collect()
    assert sizes[2:] == [sizes[2]] * 4 and [one() for one in inputs[1:-1]] == [None] * 4


def test_history_does_not_grow_under_compile():
    torch._dynamo.reset()
    module = loaded(accumulating())
    call = torch.compile(module, backend="aot_eager")
    call(X).sum().backward()
    assert module.w.grad.equal(X)
    results = [call(X) for _ in range(3)]
    assert nodes_behind(results[1]) == nodes_behind(results[2])
    with pytest.raises(UnsupportedError, match=CUT):
        results[2].sum().backward()


def test_a_gradient_for_the_first_input_is_not_left_partial():
    module, prompt = loaded(accumulating()), X.clone().requires_grad_()
    loss = sum(module(x).sum() for x in (prompt, X, X))
    with pytest.raises(UnsupportedError, match=CUT):
        torch.autograd.grad(loss, prompt)


def test_the_cut_holds_between_programs_and_a_reset_removes_it():
    whole = torch.zeros(8)
    writer = accumulating(lambda m, x: m.part.add_(x * m.w) * 1, part=whole[2:6])
    reader = accumulating(lambda m, x: m.whole[2:6] * m.w * x, whole=whole)
    session = session_of(writer=writer, reader=reader)
    session["writer"](X)
    with pytest.raises(UnsupportedError, match=CUT):
        session["reader"](X).sum().backward()
    assert not copy.deepcopy(session)["reader"].whole.requires_grad
    session.reset()
    x = X.clone().requires_grad_()
    session["reader"](x).sum().backward()
    assert x.grad.equal(0 * X)


@pytest.mark.parametrize("change", [lambda s: s["writer"](X), pt2kit.Session.reset])
def test_backward_never_uses_state_that_has_changed_since(change):
    whole = torch.ones(8)
    writer = export(lambda m, x: m.part.add_(x) * 1, X, buffers={"part": whole[2:6]})
    reader = accumulating(lambda m, x: m.whole[2:6] * m.w, whole=whole)
    session = session_of(writer=writer, reader=reader)
    loss = session["reader"](X).sum() + session["reader"](X).sum()
    loss.backward(retain_graph=True)
    change(session)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_loaded_state_dict_has_no_cut():
    module = loaded(accumulating())
    module(X)
    module.load_state_dict(module.state_dict())
    module(X).sum().backward()
    assert module.w.grad.equal(X)


def test_state_that_is_lent_for_one_call_does_not_reach_the_session():
    session, start = session_of(**dict.fromkeys("ab", accumulating())), X.clone().requires_grad_()
    torch.func.functional_call(session["a"], {"total": start * 2}, X).sum().backward()
    assert start.grad.equal(2 * X) and session["a"].total is session["b"].total
    assert not session["b"].total.any()


def test_state_that_carries_no_gradient_lets_every_call_be_differentiated():
    scratch = loaded(accumulating(lambda m, x: m.total.copy_(x * m.w) * 1))
    for _ in range(3):
        scratch(X).sum().backward()
    assert scratch.w.grad.equal(3 * X)
    net, batch = torch.nn.BatchNorm1d(4), torch.arange(8.0).view(2, 4)
    module = loaded(torch.export.export(net, (batch,)))
    for one in (net, module):
        (one(batch).exp().sum() + one(-batch).exp().sum()).backward()
    torch.testing.assert_close(module.weight.grad, net.weight.grad)


@pytest.mark.parametrize("is_view", [False, True])
def test_assigned_state_keeps_its_own_history_and_does_not_grow(is_view):
    module, start = loaded(accumulating()), torch.ones(2, 4, requires_grad=True)
    module.total = given = (start * 2)[0] if is_view else start[0] * 2
    module(X).sum().backward(retain_graph=True)
    assert start.grad[0].equal(2 * X)
    size = nodes_behind(given)
    module(X)
    assert nodes_behind(given) == size
    given.sum().backward()


def calls_made_by(action):
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def test_copying_grows_linearly_and_resetting_one_program_not_at_all():
    program = accumulating()
    small, large = (session_of(**{f"p{n}": program for n in range(count)}) for count in (4, 40))
    for action in (copy.deepcopy, pickle.dumps, pt2kit.Session.new_session, pt2kit.Session.reset):
        action(small)
        assert calls_made_by(lambda a=action: a(large)) < 11 * calls_made_by(
            lambda a=action: a(small)
        )
    assert calls_made_by(lambda: reset_models(large, ["p1"])) == calls_made_by(
        lambda: reset_models(small, ["p1"])
    )


def test_a_stateless_module_has_no_lock():
    assert state_of_module(loaded(mlp())).session is None
