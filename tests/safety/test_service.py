"""What a long-running process needs: threads, forks, interrupts, and nothing that only grows."""

import contextlib
import copy
import gc
import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import plain_programs as p
import pytest
import torch
from safety import specimens as s
from safety.editing import Edit
from safety.isolation import needs_fork
from support import describe_graph, export, mlp, run_python, saved
from torch.utils import _pytree as pytree

import pt2kit
from pt2kit.gc_pause import paused_gc

READERS = {
    "load": pt2kit.load,
    "load_pt2": pt2kit.load_pt2,
    "load_module": pt2kit.load_module,
    "load_modules": pt2kit.load_modules,
    "verify": pt2kit.verify,
    "draw": pt2kit.draw,
    "open": lambda f: (pt2kit.open(f).program(), pt2kit.open(f).code(), pt2kit.open(f).state),
    "fingerprint": lambda f: pt2kit.fingerprint(f, weights=True),
    "diff": lambda f: pt2kit.diff(f, io.BytesIO(saved(mlp(1)))),
    "convert": lambda f: pt2kit.convert(f, io.BytesIO()),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_the_collector_runs_during_every_read(read):
    seen = set()

    class Watched(io.BytesIO):
        def seek(self, *args):
            seen.add(gc.isenabled())
            return super().seek(*args)

    read(Watched(saved(mlp())))
    assert seen == {True} and gc.isenabled()


def test_a_collector_that_the_caller_stopped_stays_stopped():
    gc.disable()
    try:
        pt2kit.load(io.BytesIO(saved(mlp()))).module()
        assert not gc.isenabled()
    finally:
        gc.enable()


@contextlib.contextmanager
def stopped_in_another_thread(work):
    """`work` gets a function to call at the place where it is to wait."""
    inside, go_on = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda: (inside.set(), go_on.wait()),))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        go_on.set()
        thread.join()


def is_true_in_a_child(check):
    import signal

    if not (child := os.fork()):
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@needs_fork
def test_a_child_that_is_forked_during_a_pause_collects():
    def work(wait):
        with paused_gc():
            wait()

    with stopped_in_another_thread(work):
        assert not gc.isenabled() and is_true_in_a_child(gc.isenabled)
    assert gc.isenabled()


@pytest.fixture(scope="module")
def branching():
    def forward(m, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x,))
        return y, y.nonzero() * 2

    data = saved(export(forward, torch.ones(3, 4), dynamic=[{0: torch.export.Dim.AUTO}]))
    return data, whole_state(pt2kit.load(io.BytesIO(data)))


def whole_state(program):
    bindings = [str(node.meta.get("unbacked_bindings")) for node in program.graph.nodes]
    return describe_graph(program.graph_module), bindings, saved(program)


def first_use(program, at_call, action):
    """Call `action` as the first use of the metadata enters its function number `at_call`."""
    calls = 0

    def watch(frame, event, argument):
        nonlocal calls
        if event == "call" and frame.f_globals.get("__name__", "").startswith("pt2kit.fx"):
            calls += 1
            if calls == at_call:
                action()

    sys.setprofile(watch)
    try:
        next(iter(program.graph.nodes)).meta["val"]
    finally:
        sys.setprofile(None)
    return calls


def test_ctrl_c_at_any_point_of_the_first_use_harms_nothing(branching):
    def interrupt():
        raise KeyboardInterrupt

    data, want = branching
    count = first_use(pt2kit.load(io.BytesIO(data)), 0, interrupt)
    assert count > 100
    for at_call in range(1, count, count // 25):
        program = pt2kit.load(io.BytesIO(data))
        with pytest.raises(KeyboardInterrupt):
            first_use(program, at_call, interrupt)
        assert whole_state(program) == want and gc.isenabled()


@needs_fork
def test_a_child_that_is_forked_during_the_first_use_gets_a_whole_program(branching):
    data, want = branching
    count = first_use(pt2kit.load(io.BytesIO(data)), 0, None)
    program = pt2kit.load(io.BytesIO(data))
    with stopped_in_another_thread(lambda wait: first_use(program, count // 2, wait)):
        assert is_true_in_a_child(lambda: whole_state(program) == want)
    assert whole_state(program) == want


def test_equal_weights_of_two_programs_are_ordinary_memory():
    x, model = torch.randn(1, 64), torch.nn.Sequential(torch.nn.LSTM(64, 64)).eval()
    data = saved({name: torch.export.export(copy.deepcopy(model), (x,)) for name in "ab"})
    programs = pt2kit.load_pt2(io.BytesIO(data)).exported_programs
    weights = [weight for program in programs.values() for weight in program.state_dict.values()]
    # Threads that materialise a copy-on-write storage together abort the process.
    assert not any(map(torch._C._is_cow_tensor, weights))
    module = programs["b"].module()
    with ThreadPoolExecutor(4) as pool:
        for found, _ in pool.map(module, [x] * 8):
            torch.testing.assert_close(found, model(x)[0])
    weights[-1].data.resize_(10_000).fill_(7)
    torch.testing.assert_close(programs["a"].module()(x)[0], model(x)[0])


def with_output_type(name, context='["y"]'):
    edit = Edit()
    edit.call["out_spec"] = p.spec(p.branch(name, p.LEAF, context=context))
    return edit.data()


def test_stand_ins_leave_the_registry_once_nothing_uses_them():
    def load(name, *context):
        return pt2kit.load_module(io.BytesIO(with_output_type(name, *context)))

    args, _ = s.small().example_inputs
    module, result = load("shop.KeptByModule"), load("shop.KeptByResult")(*args)
    derived = torch.export.export(load("shop.KeptByExport"), args)
    before = len(pytree.SUPPORTED_NODES)
    for number in range(300):
        load(f"shop.Type{number}", ('["y"]', '[["y"], []]', "null")[number % 3])(*args)
    assert len(pytree.SUPPORTED_NODES) < before + 150
    for output in (result, module(*args), derived.module()(*args), load("shop.Type0")(*args)):
        assert [type(leaf) for leaf in pytree.tree_leaves(output)] == [torch.Tensor]
    assert type(load("shop.KeptByResult")(*args)) is type(result)


def test_a_frozen_heap_keeps_its_stand_ins(tmp_path):
    for number in range(70):
        (tmp_path / f"{number}.pt2").write_bytes(with_output_type(f"shop.Type{number}"))
    torch.save(s.small().example_inputs[0], tmp_path / "inputs.pt")
    code = """
        import gc, sys, torch, pt2kit
        first = pt2kit.load_module(f"{sys.argv[1]}/0.pt2")
        gc.freeze()
        for number in range(1, 70):
            pt2kit.load_module(f"{sys.argv[1]}/{number}.pt2")
        names = [getattr(cls, "__module__", "") for cls in torch.utils._pytree.SUPPORTED_NODES]
        result = first(*torch.load(f"{sys.argv[1]}/inputs.pt"))
        print(type(result).__name__, names.count("shop") < 10)
    """
    assert run_python(code, tmp_path) == "Type0 True"
