"""Where `map_location` and `convert` put a program's devices, for devices that are not here."""

import io
import json

import pytest
import torch
from cli.shell import command, edited, error_of, written
from support import export, mlp, saved, stock_saved
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import pt2kit

X = torch.linspace(-1, 1, 12).view(3, 4)


def traced(function, *devices):
    with FakeTensorMode():
        samples = [torch.empty(3, 4, device=device) for device in devices]
    program = export(function, *samples)
    program.example_inputs = None
    return saved(program)


def converted(data, **options):
    pt2kit.convert(io.BytesIO(data), file := io.BytesIO(), **options)
    return file.getvalue()


def by_loading(data, rule):
    return pt2kit.load(io.BytesIO(data), map_location=rule)


def by_converting(data, rule):
    return pt2kit.load(io.BytesIO(converted(data, device=rule)))


both_ways = pytest.mark.parametrize("move", [by_loading, by_converting])


def devices_of(program):
    """Those of the inputs, those that nodes name, and those of the outputs."""
    nodes = list(program.graph.nodes)
    named = (n.kwargs["device"] for n in nodes if "device" in n.kwargs and n.users)
    inputs = (n.meta["val"].device for n in nodes if n.op == "placeholder")
    outputs = (n.meta["val"].device for n in nodes[-1].args[0])
    return [list(map(str, group)) for group in (inputs, named, outputs)]


@both_ways
@pytest.mark.parametrize(
    ("saved_on", "rule"),
    [
        ("cuda:0", {"cuda:0": "cpu"}),
        ("cuda:0", {"cuda": "cpu"}),
        ("cuda:0", {torch.device("cuda", 0): torch.device("cpu")}),
        ("cuda:0", torch.device("cpu")),
        ("mps:0", {"mps": "cpu"}),
    ],
)
def test_a_device_without_an_index_goes_with_the_tensors(move, saved_on, rule):
    kind = saved_on.partition(":")[0]
    data = traced(lambda m, x: x + torch.arange(4, device=kind), saved_on)
    program = move(data, rule)
    assert devices_of(program) == [["cpu"]] * 3
    assert torch.equal(program.module()(X), X + torch.arange(4))


def test_a_function_gets_the_tags_of_torch_load():
    for device, tags in (("cuda", {"cuda:0"}), ("mps", {"mps"})):
        seen = set()
        data = traced(lambda m, x, device=device: x + torch.ones(4, device=device), device)
        by_loading(data, lambda storage, tag, seen=seen: seen.add(tag) or storage).module()(X)
        assert seen == tags


@both_ways
def test_the_cpu_stays_beside_an_accelerator_unless_it_is_named(move):
    data = traced(lambda m, x, y: (x * 2).cpu() + y, "cuda:0", "cpu")
    assert devices_of(move(data, "cuda:1")) == [["cuda:1", "cpu"], ["cpu"], ["cpu"]]
    rule = {"cuda": "cuda:1", "cpu": "cuda:1"}
    assert devices_of(move(data, rule)) == [["cuda:1"] * 2, ["cuda:1"], ["cuda:1"]]


@both_ways
def test_two_devices_can_change_places(move):
    data = traced(lambda m, x, y: (x + 1, y + 1), "cuda:0", "cuda:1")
    found = devices_of(move(data, {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}))
    assert found == [["cuda:1", "cuda:0"], [], ["cuda:1", "cuda:0"]]


def mixed_precision(kind):
    def forward(m, x):
        with torch.autocast(kind, torch.bfloat16):
            y = m.linear(x)
        return y.float()

    torch.manual_seed(0)
    return export(forward, X, linear=torch.nn.Linear(4, 4))


@both_ways
def test_an_autocast_region_comes_back_with_its_tensors(move):
    program = mixed_precision("cpu")
    on_cuda = converted(saved(program), device="cuda:0")
    with pt2kit.open(io.BytesIO(on_cuda)) as archive:
        assert 'wrap_with_autocast("cuda"' in archive.code()
    want = program.module()(X)
    assert torch.equal(move(on_cuda, "cpu").module()(X), want)
    assert torch.equal(pt2kit.load_module(io.BytesIO(on_cuda), map_location="cpu")(X), want)


@both_ways
@pytest.mark.skipif(torch.cuda.is_available(), reason="the region is then another")
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_region_that_did_nothing_still_does_nothing(move):
    data = edited(saved(mixed_precision("cpu")), lambda d: _set_string(d, "cuda"))
    (node,) = (n for n in move(data, "cpu").graph.nodes if "autocast" in str(n.target))
    assert node.args[0] == "cuda"


def _set_string(document, text):
    for node in document["graph_module"]["graph"]["nodes"]:
        for named in node["inputs"]:
            if named["arg"] == {"as_string": "cpu"}:
                named["arg"] = {"as_string": text}


@both_ways
def test_a_device_that_a_pass_of_torch_left_as_text(move):
    def as_text(document):
        for node in document["graph_module"]["graph"]["nodes"]:
            for named in (named for named in node["inputs"] if named["name"] == "device"):
                named["arg"] = {"as_string": "cuda:0"}

    data = edited(traced(lambda m, x: x + torch.ones(4, device=x.device), "cuda:0"), as_text)
    assert torch.equal(move(data, "cpu").module()(X), X + 1)


@pytest.mark.parametrize("save", [saved, stock_saved])
def test_converting_leaves_no_trace_of_the_old_device(save):
    def forward(m, x):
        y = torch.cond(x.sum() > 0, lambda x: x + torch.ones(4), lambda x: x - 1, (x,))
        return y * m.pair + m.tied

    weight, pair = torch.nn.Parameter(X.clone()), torch.nn.Parameter(TwoTensor(X + 1, X + 2))
    program = export(forward, X, weight=weight, tied=weight, pair=pair)
    data = save(program)
    on_cuda = converted(data, device="cuda:1")
    with pt2kit.open(io.BytesIO(on_cuda)) as archive:
        files = {name: archive.read(name).replace(b"+cpu", b"") for name in archive.members}
    assert [name for name, content in files.items() if b"cpu" in content] == []
    back = converted(on_cuda, device="cpu")
    assert pt2kit.diff(io.BytesIO(back), io.BytesIO(data)) == []
    found, want = torch.export.load(io.BytesIO(back)).module()(X), program.module()(X)
    assert all(map(torch.equal, pytree.tree_leaves((found.a, found.b)), (want.a, want.b)))


def test_the_command(tmp_path):
    path, out = written(tmp_path / "m.pt2", mlp()), tmp_path / "out.pt2"
    for flags, device in ((["--device", "cuda"], "cuda"), (["--device", "cpu=xpu:1"], "xpu:1")):
        command("convert", path, out, *flags)
        (program,) = json.loads(command("inspect", out, "--json").data)["programs"]
        assert program["inputs"][0]["device"] == device
    assert "OLD=NEW" in error_of("convert", path, out, "--device", "a", "--device", "b")
    for device in ("meta", "cuda:x", ""):
        assert "is not a device" in error_of("convert", path, out, "--device", device)


@pytest.mark.parametrize(
    ("device", "text"), [("gpu", "has no device 'gpu'"), ({"cuda:1": "cpu"}, "nothing is moved")]
)
def test_converting_warns_of_a_slip(device, text):
    with pytest.warns(pt2kit.Pt2Warning, match=text):
        pt2kit.convert(io.BytesIO(saved(mlp())), io.BytesIO(), device=device)
