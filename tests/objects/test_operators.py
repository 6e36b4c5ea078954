"""Operators from elsewhere: extensions, torchbind and tensor subclasses."""

import io
import json
import pickle

import pytest
import torch
from support import (
    assert_round_trips,
    assert_same_values,
    export,
    graph_json,
    members,
    rezipped,
    round_trip,
    saved,
    stock_load,
    stock_saved,
)
from torch._export.serde import serialize
from torch._export.verifier import Verifier
from torch.testing._internal.two_tensor import TwoTensor
from torchbind_library import torchbind_library  # noqa: F401

import pt2kit
from pt2kit.archive.layouts.torch_save import read_bare, write_bare
from pt2kit.container import open_container, read_all
from pt2kit.fx.encode.example_values import ExampleEncoder
from pt2kit.limits import Limits
from pt2kit.objects.encode.values import ValueEncoder


def test_an_argument_named_by_a_keyword_is_never_passed_by_keyword():
    program = export(lambda m, x: torch.ops.aten.uniform.default(x, 2.0, 3.0), torch.ones(4))
    files = members(saved(program))
    del files["pt2kit/manifest.json"]
    document = json.loads(files["models/model.json"])
    for kind in (None, 2):
        for named in document["graph_module"]["graph"]["nodes"][0]["inputs"][1:]:
            named["kind"] = kind
        loaded = pt2kit.load(rezipped({**files, "models/model.json": json.dumps(document)}))
        node = list(loaded.graph.nodes)[1]
        assert (node.args[1:], dict(node.kwargs)) == ((2.0,), {"to": 3.0})
        assert loaded.module()(torch.ones(4)).min() >= 2
    node.args, node.kwargs = node.args[:1], {"to": 3.0, "from": 2.0}
    inputs = graph_json(saved(loaded))["graph_module"]["graph"]["nodes"][0]["inputs"]
    assert [(named["name"], named["kind"]) for named in inputs] == [
        ("self", 1),
        ("from", 1),
        ("to", 2),
    ]


def extension(name):
    """An operator type of another library, its handler, and a program that uses it."""

    class Op:
        __name__ = "relu"

        def __call__(self, x):
            return x.relu() + 10

    op = Op()

    class Handler(serialize.ExtensionHandler):
        namespace = classmethod(lambda cls: name)
        to_op_name = classmethod(lambda cls, op: "shifted_relu")
        from_op_name = classmethod(lambda cls, text: {"shifted_relu": op}[text])
        op_schema = classmethod(lambda cls, op: torch.ops.aten.relu.default._schema)

    class Dialect(Verifier):
        dialect = name.upper()

        def allowed_op_types(self):
            return (*super().allowed_op_types(), Op)

    program = export(lambda m, x: x.relu() * 2, torch.ones(2))
    list(program.graph.nodes)[1].target = op
    return (
        Op,
        Handler,
        program._update(program.graph_module, program.graph_signature, verifiers=[Dialect]),
    )


@pytest.mark.parametrize("registry", ["ours", "torchs"])
def test_extension_operators_are_saved_by_their_handler(registry):
    op_type, handler, program = extension(f"edge_{registry}")
    with pytest.raises(pt2kit.Pt2Error, match="node 'relu'.*register_extension"):
        saved(program)
    (pt2kit if registry == "ours" else serialize).register_extension(op_type, handler)
    data = saved(program)
    assert (
        graph_json(data)["graph_module"]["graph"]["nodes"][0]["target"]
        == f"#edge_{registry}:shifted_relu"
    )
    loaded = pt2kit.load(io.BytesIO(data))
    assert loaded.dialect == f"EDGE_{registry.upper()}"
    for module in (loaded.module(), pt2kit.load_module(io.BytesIO(data))):
        assert module(torch.ones(2)).tolist() == [22, 22]
    files = members(data)
    del files["pt2kit/manifest.json"]
    files["models/model.json"] = files["models/model.json"].replace(b"#edge", b"#other")
    with pytest.raises(pt2kit.Pt2Error, match="no extension is registered for '#other"):
        pt2kit.load(rezipped(files))


def torchbind_program(decomposed):
    def function(module, x):
        # torch cannot decompose a method that returns a tuple.
        first, second = (module.scaler.apply(x), x) if decomposed else module.scaler.both(x)
        y = module.again.apply_times(first, 2) + second * module.scaler.shift()
        return torch.ops.pt2kit_test.scale(module.inner.scaler, y)

    scaler, inner = torch.classes.pt2kit_test.Scaler(torch.arange(3.0), 2), torch.nn.Module()
    inner.scaler = scaler
    program = export(function, torch.ones(3), scaler=scaler, again=scaler, inner=inner)
    return program.run_decompositions() if decomposed else program


@pytest.mark.usefixtures("torchbind_library")
@pytest.mark.parametrize("decomposed", [False, True])
def test_torchbind_objects_round_trip(decomposed):
    program = torchbind_program(decomposed)
    x, data, by_stock = torch.randn(3), saved(program), stock_saved(program)
    want = torchbind_program(decomposed).module()(x)  # module() edits its program's signature.
    assert [name for name in members(data) if "custom_obj" in name] == [
        "data/constants/custom_obj_0"
    ]
    nodes = graph_json(data)["graph_module"]["graph"]["nodes"]
    calls = [
        [i["arg"] for i in n["inputs"]][2 * decomposed :]
        for n in nodes
        if "higher_order.call_torchbind" in json.dumps(n["inputs"][:2]) + n["target"]
    ]
    assert len(calls) == 3
    assert all("as_custom_obj" in call[0] and "as_string" in call[1] for call in calls)
    loaded = assert_round_trips(program, stock_reads=True)
    module = loaded.module()
    assert module.scaler is module.again is module.inner.scaler
    again = torch.export.export(module, (x,))
    derived = [again, pt2kit.load(io.BytesIO(by_stock))]
    for other in derived + ([loaded.run_decompositions()] if decomposed else []):
        torch.testing.assert_close(other.module()(x), want)


def test_tensors_inside_an_opaque_object_are_embedded_as_torch_embeds_them():
    whole = torch.arange(6.0)
    value = [whole[1:], whole, torch.ones(3, dtype=torch.uint16), torch.empty(0)]
    data = read_all(write_bare(ValueEncoder(ExampleEncoder().tensor)(value, "here"), 2))
    loaded = pickle.loads(data)
    assert_same_values(loaded, value)
    assert loaded[0].untyped_storage().data_ptr() == loaded[1].data_ptr()
    with open_container(rezipped({"object": data}), limits=Limits()) as container:
        first, second, *_ = read_bare(container.members["archive/object"], Limits(), "here")
    assert first.storage is second.storage
    assert read_all(first.storage.data) == whole.numpy().tobytes()


def two_tensors():
    weight = torch.nn.Parameter(TwoTensor(torch.arange(4.0), torch.ones(4)))
    return export(lambda m, x: x * m.w, torch.ones(4), w=weight)


def test_a_subclass_is_read_through_its_inner_tensors_and_not_its_pickle():
    program = two_tensors()
    data = saved(program)
    assert repr(stock_load(data).state_dict["w"]) == repr(program.state_dict["w"])
    # Only stock torch needs the recipe beside the inner tensors.
    broken = io.BytesIO(data.replace(b"__tensor_unflatten__", b"__tensor_unusable___"))
    loaded = pt2kit.load(broken, verify=False)
    assert repr(loaded.state_dict["w"]) == repr(program.state_dict["w"])
    assert isinstance(loaded.state_dict["w"], torch.nn.Parameter)
    assert type(next(iter(loaded.graph.nodes)).meta["val"]) is TwoTensor


@pytest.mark.parametrize("save", [saved, stock_saved])
def test_a_torchao_int8_model_loads_without_trust(save):
    quantization = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    quantization.quantize_(net.eval(), quantization.Int8WeightOnlyConfig())
    x = torch.randn(4, 32)
    data = save(torch.export.export(net, (x,)))
    loaded = pt2kit.load(io.BytesIO(data))
    assert type(loaded.state_dict["0.weight"]) is type(net[0].weight) is not torch.nn.Parameter
    modules = (loaded, round_trip(loaded), stock_load(data))
    for module in (
        *(program.module() for program in modules),
        pt2kit.load_module(io.BytesIO(data)),
    ):
        assert torch.equal(module(x), net(x))
    torch.testing.assert_close(loaded.run_decompositions().module()(x), net(x))
