"""Assigning weights, and what the submodules that only hold them refuse."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from support import export, mlp, saved
from torch.nn.utils import parametrizations, parametrize, prune, spectral_norm, weight_norm

import pt2kit
from pt2kit.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
X, BATCH = torch.ones(4), torch.ones(5, 4)


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Module()
        self.inner.gain = torch.nn.Parameter(X.clone())
        self.inner.register_buffer("cache", torch.zeros(4))
        self.shift = torch.zeros(4)

    def forward(self, x):
        return self.inner.cache.add_(x) * self.inner.gain + self.shift


def session_of(**programs):
    return pt2kit.load_modules(io.BytesIO(saved(programs)))


@pytest.fixture(scope="module")
def archive():
    net = Step()
    return saved({name: torch.export.export(net, (X,)) for name in "ab"})


@pytest.fixture(params=["loaded", "copied"])
def session(archive, request):
    session = pt2kit.load_modules(io.BytesIO(archive))
    return session if request.param == "loaded" else pickle.loads(pickle.dumps(session))


def parameter(value):
    return torch.nn.Parameter(value * X)


def after_deleting(holder, name, value):
    delattr(holder, name)
    setattr(holder, name, value)


NEW_WEIGHT = {
    "attribute": lambda m: setattr(m.inner, "gain", parameter(3)),
    "register_parameter": lambda m: m.inner.register_parameter("gain", parameter(3)),
    "data": lambda m: setattr(m.inner.gain, "data", 3 * X),
    "deleted first": lambda m: after_deleting(m.inner, "gain", parameter(3)),
    "a constant": lambda m: setattr(m, "shift", 2 * X),
    "a submodule's state dict": lambda m: m.inner.load_state_dict(
        {"gain": 3 * X}, strict=False, assign=True
    ),
}
NEW_STATE = {
    "attribute": lambda m: setattr(m.inner, "cache", 2 * X),
    "register_buffer": lambda m: m.inner.register_buffer("cache", 2 * X),
    "data": lambda m: setattr(m.inner.cache, "data", 2 * X),
    "deleted first": lambda m: after_deleting(m.inner, "cache", 2 * X),
}


@pytest.mark.parametrize("change", NEW_WEIGHT.values(), ids=NEW_WEIGHT)
def test_an_assigned_weight_reaches_every_program_and_session(session, change):
    earlier = session.new_session()
    change(session["a"])
    for one in (session, earlier, session.new_session()):
        assert one["b"](X).equal(3 * X)
        assert one["b"].inner.gain is session["a"].inner.gain


@pytest.mark.parametrize("change", NEW_STATE.values(), ids=NEW_STATE)
def test_assigned_state_reaches_its_session_alone(session, change):
    other = session.new_session()
    change(session["a"])
    assert [session[name](X)[0] for name in "bab"] == [3, 4, 5]
    assert other["b"](X).equal(X) and session.new_session()["a"](X).equal(X)
    session.reset()
    assert [session[name](X)[0] for name in "ab"] == [1, 2]


def test_a_value_that_torch_refuses_reaches_no_program(session):
    with pytest.raises(TypeError, match="cannot assign"):
        session["a"].inner.gain = 3 * X
    assert session["b"](X).equal(X)


def test_two_weights_can_be_swapped():
    program = export(lambda m, x: x * m.p - m.q, X, p=parameter(5), q=parameter(1))
    session = session_of(a=program, b=program)
    session["a"].p, session["a"].q = session["a"].q, session["a"].p
    assert session["b"](X).equal(-4 * X)


def test_tied_weights_are_not_untied():
    tied = parameter(2)
    module = session_of(a=export(lambda m, x: x * m.p + m.q, X, p=tied, q=tied))["a"]
    module.p = module.q
    with pytest.raises(UnsupportedError, match="'p' is tied to 'q'.*copy_"):
        module.p = parameter(3)
    assert module(X).equal(4 * X)


def test_a_view_of_state_is_not_parted_from_the_others():
    whole = torch.zeros(8)
    writer = export(lambda m, x: m.part.add_(x) + 0, X, buffers={"part": whole[2:6]})
    reader = export(lambda m, x: m.whole[2:6] + 0 * x, X, buffers={"whole": whole})
    session = session_of(writer=writer, reader=reader)
    with pytest.raises(UnsupportedError, match="'part', 'whole'.* views of one state.*copy_"):
        session["writer"].part = torch.zeros(4)
    session["writer"].part = session["writer"].part.detach()
    assert [session[name](X)[0] for name in session] == [1, 1]
    session["reader"].whole.data = torch.zeros(8)
    for module in session.values():
        with pytest.raises(UnsupportedError, match="views of one state"):
            module(X)
    session.reset()
    assert [session[name](X)[0] for name in session] == [1, 1]


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_gives_every_session_a_parameter_that_is_written_to(assign):
    def step(m, x):
        with torch.no_grad():
            m.w.add_(x)
        return m.w + m.count.add_(1)

    program = export(step, X, w=parameter(0), buffers={"count": torch.zeros(())})
    session = session_of(a=program, b=program)
    earlier, alone = session.new_session(), session.new_session()["b"]
    session["a"].load_state_dict({"w": 10 * X, "count": torch.tensor(100.0)}, assign=assign)
    assert session["b"](X)[0] == 112
    assert [one(X)[0] for one in (earlier["a"], alone, session.new_session()["b"])] == [12] * 3
    session["a"].load_state_dict({"count": torch.tensor(0.0)}, strict=False)
    session.reset()
    assert session["b"](X)[0] == 12


def test_state_that_was_left_on_meta_is_filled_in_every_session():
    program = export(lambda m, x: m.total.add_(x) + 0, X, buffers={"total": torch.zeros(4)})
    session = pt2kit.load_modules(
        io.BytesIO(saved(dict.fromkeys("ab", program))), map_location="meta"
    )
    earlier = session.new_session()
    session["a"].load_state_dict({"total": X.clone()}, assign=True)
    for one in (session, earlier, session.new_session()):
        assert [one[name](X)[0] for name in "ab"] == [2, 3]


@pytest.fixture(scope="module")
def layers():
    return saved(mlp())


@pytest.fixture
def module(layers):
    return pt2kit.load_module(io.BytesIO(layers))


@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "backward", "full_backward", "full_backward_pre"]
)
def test_a_hook_on_a_submodule_is_refused(module, kind):
    for one in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with pytest.raises(UnsupportedError, match="submodule '0' .* would never run"):
            getattr(one.get_submodule("0"), f"register_{kind}_hook")(print)


@pytest.mark.parametrize(
    "apply", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), weight_norm, spectral_norm]
)
def test_what_relies_on_a_hook_is_refused_and_changes_nothing(module, apply):
    want, state = module(BATCH), copy.deepcopy(dict(module.state_dict()))
    with warnings.catch_warnings(), pytest.raises(UnsupportedError, match="'weight'.*parametrize"):
        warnings.simplefilter("ignore", FutureWarning)
        apply(module.get_submodule("0"))
    assert module(BATCH).equal(want)
    torch.testing.assert_close(dict(module.state_dict()), state)


def test_a_submodule_is_neither_called_nor_replaced(module):
    with pytest.raises(UnsupportedError, match="'0' only holds weights, so it cannot be called"):
        module.get_submodule("0")(BATCH)
    for replace in (setattr, torch.nn.Module.register_module, torch.nn.Module.set_submodule):
        with pytest.raises(UnsupportedError, match="submodule '0', so another in its place"):
            replace(module, "0", torch.nn.Linear(4, 8))
    module.extra = torch.nn.ReLU()
    assert module(BATCH).equal(mlp().module()(BATCH))


def test_hooks_that_run_are_taken(module):
    seen, layer = [], module.get_submodule("0")
    module.register_forward_hook(lambda *_: seen.append("forward"))
    layer.register_state_dict_post_hook(lambda *_: seen.append("save"))
    layer.register_load_state_dict_pre_hook(lambda *_: seen.append("load"))
    layer.weight.register_hook(lambda _: seen.append("gradient"))
    module(BATCH).sum().backward()
    module.load_state_dict(module.state_dict())
    assert seen == ["forward", "gradient", "save", "load"]


def test_a_parametrization_takes_effect(module):
    want, layer = module(BATCH), module.get_submodule("0")
    parametrizations.weight_norm(layer)
    torch.testing.assert_close(module(BATCH), want)
    layer.weight = torch.zeros(8, 4) + 1
    ones = module(BATCH)
    parametrize.remove_parametrizations(layer, "weight")
    assert not ones.equal(want) and module(BATCH).equal(ones)


def test_the_whole_module_can_be_pruned():
    net = torch.nn.Linear(4, 4)
    module = pt2kit.load_module(io.BytesIO(saved(torch.export.export(net, (X,)))))
    for one in (net, module):
        prune.l1_unstructured(one, "weight", 0.5)
    assert module(X).equal(net(X))
