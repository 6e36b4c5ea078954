"""A save holds the weights of one moment, or it fails and leaves the old file."""

import contextlib
import io
import sys
import threading

import pytest
import torch
from support import run_python

import pt2kit
from pt2kit.container import read_all
from pt2kit.fx.encode.program import ProgramEncoder


def layers(width=768):
    """Each layer is over 2 MiB, so progress is reported between them."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(4)))
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
        weight.grad = -torch.ones_like(weight)
    return model, torch.export.export(model, (torch.ones(1, width),))


def steps_in(f):
    weights = pt2kit.load(f).state_dict.values()
    return torch.cat([weight.flatten() for weight in weights]).unique().tolist()


def each(change):
    return lambda model: lambda: [change(weight) for weight in model.parameters()]


def optimiser(kind, **options):
    return lambda model: kind(model.parameters(), lr=1, **options).step


UPDATES = {
    "plain": optimiser(torch.optim.SGD, foreach=False),
    "foreach": optimiser(torch.optim.Adam, foreach=True),
    "fused": optimiser(torch.optim.AdamW, fused=True),
    "data": each(lambda weight: weight.data.add_(1)),
    "numpy": each(lambda weight: weight.detach().numpy().fill(1)),
    "one element": each(lambda weight: weight.detach()[100, 700].add_(1)),
    "freed": each(lambda weight: weight.untyped_storage().resize_(0)),
    "grown": each(lambda weight: weight.data.resize_(1 << 21)),
}


@pytest.mark.parametrize("target", [None, "2.7"])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_during_a_save_is_refused(update, target, tmp_path):
    model, program = layers()
    step = UPDATES[update](model)
    (path := tmp_path / "a.pt2").write_bytes(b"old")
    with pytest.raises(pt2kit.Pt2Error, match=r"Weight '\d.weight': .* being saved.*Pause"):
        pt2kit.save(program, path, target=target, progress=lambda *_: step())
    assert path.read_bytes() == b"old"


def test_an_update_of_inference_tensors_is_refused_and_a_stream_gets_no_archive():
    _, program = layers()
    with torch.inference_mode():
        weights = {name: torch.nn.Parameter(w.clone()) for name, w in program.state_dict.items()}
        program.state_dict.update(weights)
        pt2kit.save(program, io.BytesIO())
        with pytest.raises(pt2kit.Pt2Error, match="being saved"):
            pt2kit.save(
                program, out := io.BytesIO(), progress=lambda *_: weights["0.weight"].add_(1)
            )
    assert not pt2kit.is_pt2_package(out.getvalue())


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.share_memory_(),
        lambda weight: setattr(weight, "data", weight.data + 1),
        lambda weight: weight.grad.add_(1),
    ],
    ids=["moved", "new data", "gradient"],
)
def test_what_leaves_the_saved_values_alone_is_no_error(change, monkeypatch):
    monkeypatch.setattr("pt2kit.objects.live.others_are_busy", lambda: False)
    model, program = layers()
    step = each(change)(model)
    pt2kit.save(program, out := io.BytesIO(), progress=lambda *_: step())
    assert steps_in(out) == [0]


@pytest.mark.parametrize("update", ["fused", "one element", "freed"])
def test_a_storage_checks_itself_when_a_rank_or_a_build_reads_it(update):
    model, program = layers()
    checked = ProgramEncoder().encode("model", program)
    payload = checked.model.state["0.weight"].storage.data
    assert read_all(payload) == bytes(payload.size)
    UPDATES[update](model)()
    with pytest.raises(pt2kit.Pt2Error, match="'0.weight': .* being saved"):
        read_all(payload)


def test_a_sample_input_may_change():
    _, program = layers()
    (sample,), _ = program.example_inputs
    pt2kit.save(program, out := io.BytesIO(), progress=lambda *_: sample.add_(1))
    assert steps_in(out) == [0]


@contextlib.contextmanager
def running(work):
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            work()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    "change",
    [lambda w: w.data.add_(1), lambda w: setattr(w, "data", w.data + 1)],
    ids=["in place", "new data"],
)
def test_a_save_beside_a_training_thread_never_mixes_steps(change):
    model, program = layers()
    stepped = threading.Event()

    def step():
        each(change)(model)()
        stepped.set()

    def let_it_run(done, total):
        for _ in range(2):
            stepped.clear()
            stepped.wait()

    with running(step), pytest.raises(pt2kit.Pt2Error, match="being saved"):
        pt2kit.save(program, io.BytesIO(), progress=let_it_run)


def test_a_busy_thread_that_leaves_the_weights_alone_changes_no_byte():
    model, program = layers()
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    pt2kit.save(program, alone := io.BytesIO())
    with running(lambda: model(torch.ones(64, 768))):
        pt2kit.save(program, beside := io.BytesIO())
    assert beside.getvalue() == alone.getvalue()


def test_a_waiting_thread_is_not_busy():
    code = """
import threading, time
from pt2kit.container.own_memory import others_are_busy
threading.Thread(target=threading.Event().wait, daemon=True).start()
while others_are_busy():
    time.sleep(0.001)
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
print(others_are_busy())
"""
    assert run_python(code).strip() == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the call")
def test_reading_freed_memory_is_no_crash():
    code = """
import ctypes, mmap
from pt2kit.container.own_memory import copy_through_system
mapping = mmap.mmap(-1, 1 << 26)
mapping[:4] = b"live"
address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
before = copy_through_system(address, 4)
mapping.close()
print(before, list(copy_through_system(address, 4)))
"""
    assert run_python(code).strip() == "b'live' [0, 0, 0, 0]"
