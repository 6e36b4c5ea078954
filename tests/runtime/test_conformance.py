"""What every module does, whatever runs it."""

import copy
import functools
import inspect
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiled_models import needs_compiler
from cpp.building import needs_cpp
from runtime.decoder import WIDTH, Decoder, generate, package, programs_of, serve, shared_package
from support import saved

import pt2kit
from pt2kit.errors import InputError, ModeError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
PROMPTS = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 9], [3, 1, 4, 1]]
TOKENS, SCALE = torch.tensor([3, 1, 2]), torch.ones(WIDTH)


@functools.cache
def programs_only():
    return saved(programs_of(Decoder()))


def without_build_of_prefill():
    """`auto` then runs one program and one build."""
    from compiled_models import edited

    def change(files, manifest):
        for name in [name for name in files if name.startswith("data/aotinductor/prefill/")]:
            del files[name]
        del manifest["builds"]["prefill"]

    return edited(shared_package(), change)


#: Each with its file, the runtime to ask for, and what runs ``decode``.
FORMS = {
    "python": (lambda: io.BytesIO(programs_only()), "python", "python"),
    "cpp": (lambda: io.BytesIO(programs_only()), "cpp", "cpp"),
    "fast": (lambda: io.BytesIO(programs_only()), "fast", "fast"),
    "aoti": (package, "aoti", "aoti"),
    "aoti, shared weights": (shared_package, "aoti", "aoti"),
    "python, in a package": (package, "python", "python"),
    "a program and a build": (without_build_of_prefill, "auto", "aoti"),
}


def _marks(name):
    return {"python": (), "cpp": needs_cpp, "fast": needs_cpp}.get(name, needs_compiler)


@pytest.fixture(params=[pytest.param(name, marks=_marks(name)) for name in FORMS])
def load(request):
    file, runtime, expected = FORMS[request.param]
    if runtime in ("cpp", "fast"):
        request.getfixturevalue("shared_cache")

    def load(function=pt2kit.load_modules, **options):
        return function(file(), runtime, **options)

    load.runtime = expected
    return load


@pytest.fixture
def modules(load):
    return load()


def eager(prompt, seed=0, count=6):
    net = Decoder(seed)
    return generate({"prefill": net, "decode": net}, prompt, count)


def assert_generates(modules, prompt=PROMPTS[0], seed=0):
    torch.testing.assert_close(generate(modules, prompt), eager(prompt, seed))


@pytest.mark.parametrize("mmap", [False, True])
def test_programs_share_their_state(load, mmap):
    modules = load(mmap=mmap)
    assert sorted(modules) == ["decode", "prefill"] and modules["decode"].runtime == load.runtime
    assert all(isinstance(module, pt2kit.ProgramModule) for module in modules.values())
    assert_generates(modules)


def test_the_weights_are_there_once(modules):
    sessions = [modules, modules.new_session()]
    weights = {m.get_parameter("mix.weight").data_ptr() for s in sessions for m in s.values()}
    caches = [{m.get_buffer("cache").data_ptr() for m in s.values()} for s in sessions]
    assert (
        len(weights) == 1 and [len(found) for found in caches] == [1, 1] and caches[0] != caches[1]
    )


@pytest.mark.parametrize("mmap", [False, True])
def test_a_session_starts_from_the_saved_values_and_reset_returns_to_them(load, mmap):
    modules = load(mmap=mmap)
    assert_generates(modules)
    assert_generates(other := modules.new_session(), PROMPTS[1])
    address = other["decode"].cache.data_ptr()
    other.reset()
    assert_generates(other, PROMPTS[2])
    assert other["decode"].cache.data_ptr() == address
    assert modules["decode"].position == len(PROMPTS[0]) + 5


def test_sessions_run_in_threads(modules):
    def converse(prompt):
        session = modules.new_session()
        for _ in range(20):
            session.reset()
            assert_generates(session, prompt)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, PROMPTS))


def test_overlapping_calls_on_one_session_take_turns(modules):
    net, token = Decoder(), TOKENS[:1]
    with torch.no_grad():
        want = sorted(net(token, SCALE).tolist() for _ in range(20))
    for _ in range(5):
        modules.reset()
        with ThreadPoolExecutor(4) as threads:
            found = threads.map(lambda _: modules["decode"](token, SCALE).tolist(), range(20))
        torch.testing.assert_close(torch.tensor(sorted(found)), torch.tensor(want))


def test_what_is_assigned_to_one_program_reaches_the_other(modules):
    assert_generates(modules)
    modules.reset()
    net = Decoder()
    for module in (net, modules["prefill"]):
        module.mix.bias = torch.nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        module.position = torch.tensor(2)
    want = generate(dict.fromkeys(modules, net), PROMPTS[0])
    torch.testing.assert_close(generate(modules, PROMPTS[0]), want)
    with pytest.raises(UnsupportedError, match="views of one state"):
        modules["prefill"].first_row = torch.zeros(WIDTH)


def test_backward_never_skips_an_earlier_call(modules):
    scale = SCALE.clone().requires_grad_()
    modules["prefill"](TOKENS, scale)
    loss = modules["decode"](TOKENS[:1], SCALE).sum() + scale.sum()
    with pytest.raises(UnsupportedError, match="finished call|cannot compute gradients"):
        torch.autograd.grad(loss, scale)


def test_state_has_no_history_after_a_reset(modules):
    modules["prefill"](TOKENS, scale=SCALE)
    modules.reset()
    assert not any(buffer.requires_grad for buffer in modules["decode"].buffers())
    with torch.inference_mode():
        assert_generates(session := modules.new_session())
        session.reset()
    assert_generates(session)


def test_taking_one_of_a_group_is_refused_unless_it_is_meant(load):
    for function in (pt2kit.load_module, pt2kit.load_modules):
        for share_state in (None, True):
            with pytest.raises(pt2kit.Pt2Error, match=r"state with \['prefill'\].*load_modules"):
                load(function, model="decode", share_state=share_state)
    assert load(pt2kit.load_module, model="decode", share_state=False).runtime == load.runtime
    assert list(load(model=["decode"], share_state=False)) == ["decode"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        load()


def test_forward_has_the_exported_signature(modules):
    module, want = modules["decode"], Decoder()(TOKENS[:1], SCALE)
    assert list(inspect.signature(module.forward).parameters) == ["tokens", "scale"]
    for args, kwargs in (
        ((TOKENS[:1], SCALE), {}),
        ((TOKENS[:1],), {"scale": SCALE}),
        ((), {"scale": SCALE, "tokens": TOKENS[:1]}),
    ):
        modules.reset()
        torch.testing.assert_close(module(*args, **kwargs), want)
    for args, kwargs in (
        ((TOKENS[:1],), {}),
        ((TOKENS[:1], SCALE), {"tokens": 1}),
        ((1, 2, 3), {}),
    ):
        with pytest.raises(InputError, match=r"takes \['tokens', 'scale'\]"):
            module(*args, **kwargs)


def test_the_state_dict_is_the_eager_models(modules):
    for module in modules.values():
        torch.testing.assert_close(dict(module.state_dict()), dict(Decoder().state_dict()))


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_reach_every_program_and_session(modules, assign):
    earlier = modules.new_session()
    assert_generates(earlier)
    modules["decode"].load_state_dict(Decoder(1).state_dict(), assign=assign)
    earlier.reset()
    for session in (modules, earlier, modules.new_session()):
        assert_generates(session, seed=1)


def test_a_weight_that_is_changed_in_place_takes_effect(modules):
    assert_generates(modules)
    for name, weight in Decoder(1).named_parameters():
        modules["decode"].get_parameter(name).data.copy_(weight)
    modules.reset()
    assert_generates(modules, seed=1)


def through_torch_save(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
@torch.no_grad()
def test_a_copy_carries_on_by_itself(modules, copied):
    net, token = Decoder(), torch.tensor([5])
    for module in (net, modules["prefill"]):
        module(TOKENS, SCALE)
    twin, pair, session = copied(modules["decode"]), copied(dict(modules)), copied(modules)
    want = net(token, SCALE)
    for module in (twin, pair["decode"], session["decode"], modules["decode"]):
        assert module.runtime == modules["decode"].runtime
        torch.testing.assert_close(module(token, SCALE), want)
    want = net(TOKENS, SCALE)
    for group in (pair, session):  # What was copied together still shares its state.
        torch.testing.assert_close(group["prefill"](TOKENS, SCALE), want)
    twin.load_state_dict(Decoder(1).state_dict())
    assert_generates(session.new_session())
    assert_generates(modules.new_session())


def test_a_spawned_worker_has_a_state_of_its_own(modules):
    worker = torch.multiprocessing.get_context("spawn").Process(target=serve, args=(modules,))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert_generates(modules)


def test_a_mode_is_refused_only_by_a_node_that_contradicts_it(modules):
    parent = torch.nn.ModuleDict(modules)
    assert parent.eval() is parent and not any(module.training for module in parent.modules())
    with pytest.raises(ModeError, match=r"node 'dropout'.*exported in eval mode.*Call train\(\)"):
        parent.train()
    assert_generates(modules)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_differentiates_or_says_that_it_cannot(modules, is_compiled):
    scale, theirs = (SCALE.clone().requires_grad_() for _ in range(2))
    torch._dynamo.reset()
    decode = torch.compile(modules["decode"], backend="eager") if is_compiled else modules["decode"]
    loss = decode(TOKENS[:1], scale).sum() + scale.sum()
    runtime = modules["decode"].runtime
    if runtime == "aoti" or (runtime == "fast" and not is_compiled):  # The compiler gets the graph.
        with pytest.raises(UnsupportedError, match="cannot compute gradients.*python"):
            loss.backward()
        modules.reset()  # The cache now depends on `scale`.
        assert not modules["decode"](TOKENS[:1], SCALE).requires_grad
        return
    loss.backward()
    (Decoder()(TOKENS[:1], theirs).sum() + theirs.sum()).backward()
    torch.testing.assert_close(scale.grad, theirs.grad)


def test_it_moves_and_casts_or_says_that_it_cannot(modules):
    assert modules.to("cpu", torch.float32) is modules
    if modules["decode"].runtime == "aoti":
        for change in (torch.float64, "meta"):
            with pytest.raises(
                UnsupportedError, match="aoti runtime cannot (change|move)|cannot go from"
            ):
                modules["prefill"].to(change)
        return assert_generates(modules)
    earlier = modules.new_session()
    modules["decode"].to(torch.float64)
    for session in (modules, earlier, modules.new_session()):
        found = generate(session, PROMPTS[0], scale=SCALE.double())
        assert found.dtype == torch.float64
        torch.testing.assert_close(found.float(), eager(PROMPTS[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_it_is_traced_or_says_that_it_cannot(modules):
    module, args = modules["decode"], (TOKENS[:1], SCALE)
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(module, backend="eager")(*args), Decoder()(*args))
    if module.runtime in ("python", "cpp", "fast"):
        return
    for trace in (
        lambda: torch.export.export(module, args),
        *[lambda: torch.jit.trace(module, args)] * hasattr(torch.jit, "trace"),
        lambda: torch.vmap(module, (None, 0))(args[0], torch.ones(2, WIDTH)),
    ):
        with pytest.raises(UnsupportedError, match="cannot be traced"):
            trace()
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(module, backend="eager", fullgraph=True)(*args)
