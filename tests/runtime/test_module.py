"""Devices, dtypes, modes and the kinds of state. `test_conformance` runs each runtime."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from support import export, import_or_skip, mlp, saved
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit
from pt2kit.errors import ModeError
from pt2kit.runtime import graph_runtime, registry

X, F = torch.ones(3, 4), torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")


def loaded(program, **options):
    return pt2kit.load_module(io.BytesIO(saved(program)), **options)


def session_of(**programs):
    return pt2kit.load_modules(io.BytesIO(saved(programs)))


def test_to_moves_the_devices_in_the_graph_and_the_constants():
    def function(m, x):
        with torch.no_grad():
            return x + torch.arange(4, device=x.device) + m.constant

    module = loaded(export(function, X, constant=torch.ones(4)))
    twin = copy.deepcopy(module)
    assert module.to("meta")(X.to("meta")).is_meta and module.constant.is_meta
    assert pickle.loads(pickle.dumps(module))(X.to("meta")).is_meta
    assert torch.compile(module, fullgraph=True, backend="eager")(X.to("meta")).is_meta
    assert twin(X).equal(X + torch.arange(4) + 1)


def test_a_device_that_no_input_was_on_stays():
    program = export(lambda m, x: (x + torch.ones(4), torch.ones(2, device="meta")), X)
    module = loaded(program)
    module._apply(lambda tensor: tensor.to("cpu") if tensor.is_cpu else 1 / 0)
    assert module(X)[1].is_meta


def test_to_casts_parameters_and_buffers_and_no_constant():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.frequencies = (
                torch.nn.Linear(4, 4),
                torch.tensor([1, 0.7499, 0.56, 0.42]),
            )
            self.register_buffer("shift", torch.rand(4))
            self.register_buffer("count", torch.ones(4, dtype=torch.int64))

        def forward(self, x):
            return self.layer(x) + self.shift + self.count + torch.cos(4000 * self.frequencies)

    net = Net()
    module = loaded(torch.export.export(net, (X,)))
    weight = module.layer.weight
    parent = torch.nn.Sequential(module).to(torch.bfloat16)
    assert parent(X.bfloat16()).equal(net.to(torch.bfloat16)(X.bfloat16()))
    assert module.layer.weight is weight and module.frequencies.dtype == torch.float32


def test_weights_left_on_meta_can_be_assigned():
    net = torch.nn.Linear(4, 4)
    program = export(lambda m, x: m.net(x) + torch.arange(4), X, net=net)
    module = loaded(program, map_location="meta")
    module.load_state_dict(program.state_dict, assign=True)
    assert module(X).equal(program.module()(X))


def with_mode(layer, is_training, x=X):
    return torch.export.export(layer.train(is_training), (x,))


class Recurrent(torch.nn.Module):
    def forward(self, x):
        weights, hidden = [torch.ones(4, 4)] * 4, torch.zeros(2, 3, 4)
        return torch.rnn_tanh(x, hidden, weights, False, 2, 0.5, self.training, False, False)


LAYERS = {
    "dropout": (torch.nn.Dropout, X),
    "batch norm": (lambda: torch.nn.BatchNorm1d(4), X),
    "instance norm": (lambda: torch.nn.InstanceNorm1d(3, track_running_stats=True), X[None]),
    "rrelu": (torch.nn.RReLU, X),
    "recurrent": (Recurrent, X[None]),
}


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_only_the_exported_mode_is_taken(name, is_training):
    make, x = LAYERS[name]
    module = loaded(with_mode(make(), is_training, x))
    assert module.train(is_training).training == is_training
    with pytest.raises(ModeError, match="node '") as caught:
        module.train(not is_training)
    assert isinstance(caught.value, NotImplementedError) and module.training == is_training


@pytest.mark.parametrize("is_training", [False, True])
def test_the_mode_shows_after_decomposing_and_in_subgraphs(is_training):
    def function(m, x):
        with torch.no_grad():
            return F.dropout(x, 0.5, is_training)

    decomposed = with_mode(torch.nn.BatchNorm1d(4), is_training).run_decompositions()
    for program in (decomposed, export(function, X)):
        with pytest.raises(ModeError):
            loaded(program).train(not is_training)


def test_either_mode_is_taken_where_it_changes_nothing():
    def function(m, x):
        x = F.batch_norm(F.dropout(x, 0.0, True), None, None, training=True)
        return F.scaled_dot_product_attention(x, x, x)

    assert loaded(export(function, X)).eval().train().training
    with pytest.raises(ModeError, match="attention"):
        loaded(
            export(lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), X)
        ).eval()


def test_the_items_of_star_parameters_are_parameters():
    class Net(torch.nn.Module):
        def forward(self, *tensors, **others):
            return tensors[0] - tensors[1] + others["shift"]

    module = loaded(torch.export.export(Net(), (X + 2, X + 1), {"shift": X}))
    assert str(inspect.signature(module.forward)) == "(tensors_0, tensors_1, *, shift)"
    assert module(X * 3, shift=X, tensors_1=X).equal(3 * X)


def test_a_quantised_state_dict_loads():
    quantization = import_or_skip("torchao").quantization
    nets = [torch.nn.Sequential(torch.nn.Linear(32, 32)) for _ in range(2)]
    for net in nets:
        quantization.quantize_(net, quantization.Int8WeightOnlyConfig())
    x = torch.randn(3, 32)
    for assign in (False, True):
        module = loaded(torch.export.export(nets[0], (x,)))
        twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
        module.load_state_dict(nets[1].state_dict(), assign=assign)
        assert module(x).equal(nets[1](x)) and all(twin(x).equal(nets[0](x)) for twin in twins)


def views_of_one_storage():
    whole = torch.zeros(8)
    writer = export(lambda m, x: m.part.add_(x) + 0, torch.ones(4), buffers={"part": whole[2:6]})
    reader = export(lambda m, x: m.whole + x, torch.zeros(8), buffers={"whole": whole})
    return session_of(writer=writer, reader=reader)


@pytest.mark.parametrize(
    "change",
    [
        lambda session: session,
        lambda session: session.new_session(),
        lambda session: session.to(torch.float64),
        lambda session: pickle.loads(pickle.dumps(session)).new_session(),
        lambda session: pickle.loads(pickle.dumps(dict(session))),
        lambda session: copy.deepcopy(dict(session)),
    ],
)
def test_a_program_that_only_reads_sees_writes_through_another_view(change):
    session = change(views_of_one_storage())
    session["writer"](torch.ones(4))
    assert session["reader"](torch.zeros(8)).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("mmap", [False, True])
def test_state_that_was_only_equal_stays_apart(mmap, tmp_path):
    def counter():
        return export(lambda m, x: m.n.add_(x) + 0, torch.ones(4), buffers={"n": torch.zeros(4)})

    path = pt2kit.package_pt2(
        tmp_path / "a.pt2", exported_programs={"a": counter(), "b": counter()}
    )
    session = pt2kit.load_modules(path, mmap=mmap)
    assert [session[name](torch.ones(4))[0] for name in "aab"] == [1, 2, 1]


def test_a_module_is_saved_beside_its_state_dict():
    module = views_of_one_storage()["writer"]
    torch.save([module, module.state_dict()], file := io.BytesIO())
    twin, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert twin.part.equal(state["part"])


def test_a_parameter_can_be_state():
    def step(m, x):
        with torch.no_grad():
            m.w.add_(x)
        return m.w * 1

    session = session_of(model=export(step, torch.ones(4), w=torch.nn.Parameter(torch.zeros(4))))
    other = session.new_session()
    assert [s["model"](torch.ones(4))[0] for s in (session, session, other)] == [1, 2, 1]
    assert isinstance(other["model"].w, torch.nn.Parameter) and other["model"].w.requires_grad


@torch.library.custom_op("pt2kit_state::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, step: torch.Tensor) -> None:
    total.add_(step)


def test_only_what_a_custom_operator_declares_is_state():
    buffers = {"total": torch.zeros(4), "step": torch.ones(4)}
    program = export(lambda m, x: (accumulate(m.total, m.step), m.total + x)[1], X, buffers=buffers)
    pt2kit.convert(io.BytesIO(saved(program)), file := io.BytesIO())
    assert [one.names for one in pt2kit.open(file).state] == [("total",)]
    one = pt2kit.load_modules(file)
    two = one.new_session()
    assert one["model"].step is two["model"].step
    assert [session["model"](X)[0, 0] for session in (one, one, two)] == [2, 3, 2]


@pytest.mark.usefixtures("torchbind_library")
def test_a_torchbind_object_is_state():
    scaler, x = torch.classes.pt2kit_test.Scaler(torch.arange(3.0), 2), torch.ones(3)
    programs = {name: export(lambda m, x: m.scaler.apply(x), x, scaler=scaler) for name in "ab"}
    session = session_of(**programs)
    other, before = session.new_session(), session["a"].scaler
    assert before is session["b"].scaler and before is not other["a"].scaler is other["b"].scaler
    session.reset()
    assert before is not session["a"].scaler is session["b"].scaler
    assert other["b"](x).equal(scaler.apply(x)) and session["a"](x).equal(scaler.apply(x))


@pytest.mark.parametrize("load", [pt2kit.load_module, lambda f: pt2kit.load_modules(f)["model"]])
def test_a_dropped_module_frees_its_weights_at_once(load):
    module = load(io.BytesIO(saved(mlp())))
    module(torch.ones(5, 4))
    weight = weakref.ref(module.get_parameter("0.weight").untyped_storage())
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_dropped_sessions_and_copies_free_their_state_at_once():
    session = session_of(a=export(lambda m, x: m.total.add_(x) + 1, X, total=torch.zeros(3, 4)))
    gc.disable()
    try:
        for module in (session.new_session()["a"], copy.deepcopy(session["a"])):
            module(X)
            reference = weakref.ref(module.total.untyped_storage())
        del module
        assert reference() is None
    finally:
        gc.enable()
    session.to(torch.float32)
    assert session["a"](X).equal(X + 1)


def test_a_shallow_copy_has_the_same_weights_and_outlives_its_original():
    module = loaded(mlp())
    twin = copy.copy(module)
    x = torch.ones(5, 4)
    want = module(x)
    assert twin.get_parameter("0.weight") is module.get_parameter("0.weight")
    del module
    torch.testing.assert_close(twin.double()(x.double()).float(), want)


@pytest.mark.filterwarnings("ignore:.*loaded under others")
@pytest.mark.parametrize("as_buffers", [False, True])
def test_no_weight_can_take_the_place_of_what_a_module_keeps(as_buffers):
    kept = vars(loaded(mlp())).keys() - vars(torch.nn.Module()).keys()
    assert len(kept) == 2
    names = [*kept, "_runtime", "_slots", "_state", "_signature", "_family"]

    class Clashing(torch.nn.Module):
        def forward(self, x):
            return sum(x * getattr(self, name) for name in names)

    model = Clashing()
    for number, name in enumerate(names):
        give = model.register_buffer if as_buffers else model.__setattr__
        give(name, torch.full((4,), 2.0**number))
    module = loaded(torch.export.export(model, (X,)))
    for one in (module, copy.deepcopy(module).to("cpu")):
        assert one(X).equal(model(X)) and one._runtime.equal(model._runtime)


def test_a_runtime_is_one_row_and_one_class(monkeypatch):
    class Doubling(graph_runtime.GraphRuntime):
        name = "doubling"

        def _compute(self, weights, leaves):
            return [result * 2 for result in super()._compute(weights, leaves)]

    row = registry.RuntimeChoice(runs="program", graph_runtime="graph_runtime.Doubling")
    monkeypatch.setattr(graph_runtime, "Doubling", Doubling, raising=False)
    monkeypatch.setitem(registry.RUNTIMES, "doubling", row)
    program = export(lambda m, x: x + 1, X)
    module = loaded(program, runtime="doubling")
    assert module.runtime == "doubling" and module(X).equal(X * 4)
    with pytest.raises(ValueError, match="one of .*'doubling'.*, not 'other'"):
        loaded(program, runtime="other")
