"""Where a build's weights lie when they are replaced, and when their memory is given back."""

import copy
import gc
import io
import threading
import warnings
import weakref

import pytest
import safetensors.torch
import torch
from compiled_models import Net, assert_runs_like, edited, needs_compiler, net_package
from runtime.aoti.watched import SEEN, Watched, X, inside_package, pickled_package
from runtime.decoder import Decoder, shared_package
from support import TORCH
from torch.export.pt2_archive._package import load_pt2 as stock_load_pt2
from torch.multiprocessing.reductions import StorageWeakRef

import pt2kit
from pt2kit.errors import InputError, UnsupportedError

pytestmark = [needs_compiler, pytest.mark.filterwarnings("ignore:.*were not given, and keep")]


def state_of(seed):
    """Stock's packages do not know the weights that they leave out."""
    return {name: t for name, t in Watched(seed).state_dict().items() if "unused" not in name}


def addresses(module):
    return {name: tensor.data_ptr() for name, tensor in module.state_dict().items()}


def assert_gives(module, seed):
    want = Watched(seed)(X)  # First, so that `SEEN` is left with what the module read.
    torch.testing.assert_close(tuple(module(X)), want, check_device=False)


def by_stock(path):
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        return stock_load_pt2(str(path), load_weights_from_disk=True).aoti_runners["model"]


UPDATES = {
    "constants": lambda module, state: module.load_constants(state, check_full_update=True),
    "state dict": lambda module, state: module.load_state_dict(state, strict=False),
    "lent": lambda m, state: m.load_constants(state, check_full_update=True, user_managed=True),
    "assigned": lambda module, state: module.load_state_dict(state, strict=False, assign=True),
}
LOADERS = {
    "runner": pt2kit.aoti_load_package,
    "load_pt2": lambda f, **options: pt2kit.load_pt2(f, **options).aoti_runners["model"],
    "session": lambda f, **options: pt2kit.load_modules(f, "aoti", **options)["model"],
    "copy": lambda f, **options: copy.deepcopy(pt2kit.load_module(f, "aoti", **options)),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("loader", LOADERS)
def test_load_constants_leaves_every_weight_at_its_address(loader, mmap):
    runner, file = LOADERS[loader](net_package(), mmap=mmap), net_package().read_bytes()
    before = addresses(runner)
    for seed in (1, 2):
        runner.load_constants(Net(seed).state_dict(), check_full_update=True)
        assert addresses(runner) == before
        assert_runs_like(runner, Net(seed))
    assert net_package().read_bytes() == file


@pytest.mark.parametrize("update", ["constants", "state dict"])
@pytest.mark.parametrize("package", [pickled_package, inside_package])
def test_memory_that_a_call_has_read_gets_the_new_values_with_no_further_call(package, update):
    runner = pt2kit.aoti_load_package(package(), run_single_threaded=True)
    runner(X)
    captured = list(SEEN)
    for seed in (1, 2):
        UPDATES[update](runner, state := state_of(seed))
        wanted = [state[name] for name in ("layer.weight", "shift", "inner.table")]
        torch.testing.assert_close(captured, wanted, check_device=False)
        assert_gives(runner, seed)
        assert SEEN[0].data_ptr() == runner.layer.weight.data_ptr()


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("package", [pickled_package, inside_package])
def test_an_update_reaches_the_copy_for_another_device_in_every_session(package, update):
    first = pt2kit.load_modules(package(), "aoti")
    assert "inner_table_cpu0" in first["model"].get_constant_fqns()
    second = first.new_session()
    assert_gives(second["model"], 0)
    UPDATES[update](first["model"], state_of(1))
    for session in (first, second, first.new_session()):
        assert_gives(session["model"], 1)


@pytest.mark.parametrize("package", [pickled_package, inside_package])
def test_a_copy_may_be_named_but_not_given_values_of_its_own(package):
    runner, state = pt2kit.aoti_load_package(package()), state_of(1)
    with pytest.raises(InputError, match="tied to another weight"):
        runner.load_constants(state | {"inner_table_cpu0": X[0]}, check_full_update=True)
    assert_gives(runner, 0)
    state["inner_table_cpu0"] = state.pop("inner.table")
    runner.load_constants(state, check_full_update=True)
    assert_gives(runner, 1)


def without_program(files, manifest):
    del files["pt2kit/models/model.json"], manifest["programs"], manifest["same_weights"]


@pytest.mark.parametrize("has_program", [True, False])
def test_a_checkpoint_reaches_the_copy_in_the_file(has_program, tmp_path):
    source = pickled_package() if has_program else edited(pickled_package(), without_program)
    state = Watched(1).state_dict() if has_program else state_of(1)
    checkpoint = safetensors.torch.save({name: tensor.clone() for name, tensor in state.items()})
    pt2kit.replace_weights(source, io.BytesIO(checkpoint), path := tmp_path / "a.pt2")
    assert_gives(by_stock(path), 1)
    assert_gives(pt2kit.aoti_load_package(path), 1)


def test_pickled_weights_run_in_torchs_loader_and_are_stored_once(tmp_path):
    pt2kit.convert(pickled_package(), again := tmp_path / "a.pt2")
    for path in (pickled_package(), again):
        assert_gives(by_stock(path), 0)
        assert_gives(pt2kit.load(path).module(), 0)
        assert pt2kit.verify(path).ok
        assert path.read_bytes().count(Watched().layer.bias.numpy().tobytes()) == 1


@pytest.mark.skipif(TORCH < (2, 10), reason="with no blob, torch sees the program")
def test_the_default_form_loads_in_torch_with_its_option_for_pickled_weights():
    runner, args = by_stock(net_package()), (torch.ones(5, 256), torch.ones(4, 2))
    options = {"times": 2, "shift": torch.ones(3)}
    want = Net()(*args, options=options)["y"]
    torch.testing.assert_close(runner(*args, options=options)["y"], want)


def test_weights_may_be_given_each_others_values():
    runner, net = pt2kit.aoti_load_package(net_package()), Net()
    own = runner.state_dict()
    swapped = {"first.bias": own["tied.bias"], "tied.bias": own["first.bias"]}
    runner.load_constants(swapped, check_full_update=False)
    net.first.bias, net.tied.bias = net.tied.bias, net.first.bias
    assert_runs_like(runner, net)


def test_views_of_one_storage_keep_the_values_that_each_was_given():
    runner, net = pt2kit.aoti_load_package(pickled_package()), Watched(1)
    net.row = torch.nn.Parameter(torch.ones(16), requires_grad=False)
    runner.load_constants(net.state_dict(), check_full_update=True)
    torch.testing.assert_close(runner(X), net(X), check_device=False)


@pytest.mark.parametrize("how", ["lent", "assigned"])
def test_the_callers_tensors_are_never_overwritten(how):
    runner = pt2kit.aoti_load_package(pickled_package(), run_single_threaded=True)
    UPDATES[how](runner, lent := state_of(1))
    assert_gives(runner, 1)
    with pytest.warns(pt2kit.Pt2Warning, match="layer.weight.* have moved.*CUDA graph"):
        runner.load_constants(state_of(2), check_full_update=True)
    torch.testing.assert_close(lent, state_of(1))
    before = addresses(runner)
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        runner.load_constants(state_of(3), check_full_update=True)
    assert addresses(runner) == before
    assert_gives(runner, 3)


@pytest.mark.parametrize("when", ["before", "after", "copied"])
def test_another_build_on_the_same_weights_keeps_them(when):
    runners = pt2kit.load_pt2(shared_package()).aoti_runners
    if when != "after":
        runners = copy.deepcopy(dict(runners)) if when == "copied" else dict(runners)
    runners["prefill"].load_constants({"mix.bias": torch.ones(16)}, check_full_update=False)
    assert runners["prefill"].state_dict()["mix.bias"].equal(torch.ones(16))
    assert runners["decode"].state_dict()["mix.bias"].equal(Decoder().mix.bias)


def test_in_a_session_an_update_reaches_every_program_that_has_the_weight():
    modules = pt2kit.load_modules(shared_package(), "aoti")
    modules["prefill"].load_constants({"mix.bias": torch.ones(16)}, check_full_update=False)
    assert modules["decode"].state_dict()["mix.bias"].equal(torch.ones(16))


def test_weights_that_workers_share_are_not_overwritten():
    runner = pt2kit.aoti_load_package(net_package()).share_memory()
    theirs = runner.state_dict()["last.bias"]
    runner.load_constants({"last.bias": torch.ones(3)}, check_full_update=False)
    assert theirs.equal(Net().last.bias)


@pytest.mark.parametrize("user_managed", [False, True])
def test_an_update_waits_for_a_running_call(user_managed, monkeypatch):
    first = pt2kit.load_modules(pickled_package(), "aoti")
    options = {"check_full_update": True, "user_managed": user_managed}
    update = threading.Thread(
        target=first["model"].load_constants, args=(state_of(1),), kwargs=options
    )
    want, running = Watched()(X), first.new_session()["model"]

    class Interrupting(list):
        def __setitem__(self, *_):
            update.start()
            update.join(0.2)  # It would be done by then, were it not kept waiting.

    with monkeypatch.context() as patch:
        patch.setattr("runtime.aoti.watched.SEEN", Interrupting())
        torch.testing.assert_close(running(X), want, check_device=False)
    update.join()
    assert_gives(running, 1)


def test_a_weight_that_the_code_has_twice_is_refused():
    def rename(files, _):
        (name,) = (name for name in files if name.endswith(".wrapper.cpp"))
        files[name] = files[name].replace(b'fqn = "row"', b'fqn = "shift"')

    runner = pt2kit.aoti_load_package(edited(inside_package(), rename))
    with pytest.raises(UnsupportedError, match="'shift' is in the compiled code more than once"):
        runner.load_constants({"shift": X[0]}, check_full_update=False)
    assert_gives(runner, 0)


@pytest.fixture
def no_collector():
    """It knows nothing of a tensor's size, so a cycle could keep gigabytes for a long time."""
    gc.disable()
    yield
    gc.enable()


def memory_in(module):
    """The counter of calls is left out: it is state, which a session has a copy of."""
    tensors = (t for name, t in module.state_dict().items() if name != "calls")
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("loader", LOADERS)
def test_a_dropped_runner_frees_its_weights_at_once(loader, mmap):
    runner = LOADERS[loader](net_package(), mmap=mmap)
    assert_runs_like(runner, Net())
    memory, reference = memory_in(runner), weakref.ref(runner)
    del runner
    assert reference() is None and memory and all(storage.expired() for storage in memory)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("update", ["lent", "assigned"])
def test_replaced_weights_are_freed_at_once_in_every_session(update, mmap):
    first = pt2kit.load_modules(net_package(), "aoti", mmap=mmap)
    sessions = [first, first.new_session()]
    for seed in (1, 2):
        for session in sessions:
            session.reset()
            assert_runs_like(session["model"], Net(seed - 1))
        memory = memory_in(first["model"])
        UPDATES[update](first["model"], Net(seed).state_dict())
        kept = [storage for storage in memory if not storage.expired()]
        # The code has no use for two of them, so load_constants leaves those alone.
        assert len(kept) == (2 if update == "lent" else 0)


def test_torchs_loader_outlives_its_runner():
    loader = pt2kit.aoti_load_package(pickled_package()).loader
    gc.collect()
    other = pt2kit.aoti_load_package(net_package())
    torch.testing.assert_close(tuple(loader.run([X])), Watched()(X), check_device=False)
    assert_runs_like(other, Net())


def test_an_update_wins_over_one_that_went_through_torchs_loader():
    runner = pt2kit.aoti_load_package(pickled_package())
    runner.loader.load_constants({"shift": X[0].clone()}, False, False, True)
    runner.load_constants(state_of(1), check_full_update=True)
    assert_gives(runner, 1)
