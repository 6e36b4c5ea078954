"""A session's weights to and from safetensors, through C."""

import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpp.building import needs_cmake
from cpp.c_api import Archive, Failed, call, from_value, make
from safetensors.torch import load_file, save_file
from support import TORCH, assert_same_values, export, mlp

import pt2kit
from pt2kit.schema.dtypes import DTYPE_BY_NAME

pytestmark = [needs_cmake, pytest.mark.filterwarnings("ignore:The models .* share state")]
X = torch.linspace(-1, 1, 20).view(5, 4)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "é.safetensors"


class Net(torch.nn.Module):
    """With weights that are tied, transposed, expanded and not persistent, and with state."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.norm = torch.nn.BatchNorm1d(4)
        self.norm.running_mean.normal_()
        self.turned = torch.nn.Parameter(torch.randn(4, 4).t())
        self.register_buffer("wide", torch.randn(1, 4).expand(4, 4))
        self.register_buffer("table", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return self.last(self.norm(self.first(x))) @ (self.turned + self.wide) + self.table


def exported(net):
    return torch.export.export(net, (X,), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])


def save_state(net, file):
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in net.state_dict().items()}, file
    )


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"fast": True}])
def test_what_a_session_has_learnt_goes_back_into_its_archive(planned, file, options):
    path = planned(exported(Net(0)))
    session, net = Archive(path, **options).session(), Net(1)
    save_state(net, file)
    session.load_weights(file)
    torch.testing.assert_close(session(X[:3])[0], net(X[:3]))
    session.save_weights(file)
    assert len(load_file(file)) == len([*net.parameters(), *net.buffers()])
    pt2kit.replace_weights(path, file, path)
    torch.testing.assert_close(pt2kit.load_module(path).state_dict(), net.state_dict())
    assert [other.name for other in file.parent.iterdir()] == [file.name]


@pytest.mark.parametrize("way", ["read", "mmap", "fast", "pinned"])
def test_a_hot_swap_reaches_every_session_and_not_the_file(planned, file, way):
    before = (path := planned(exported(Net(0).eval()))).read_bytes()
    options = {"read": {}, "pinned": {"sha256": hashlib.sha256(before).hexdigest()}}
    archive = Archive(path, **options.get(way, {way: True}))
    session, other = archive.session(), archive.session()
    torch.testing.assert_close(other(X)[0], Net(0).eval()(X))
    pt2kit.export_weights(planned(exported(Net(1).eval())), file)
    session.load_weights(file)
    for each in (session, other, archive.session()):
        torch.testing.assert_close(each(X)[0], Net(1).eval()(X))
    assert path.read_bytes() == before


@pytest.mark.parametrize("mmap", [False, True])
def test_the_fast_runtime_drops_what_it_made_of_the_old_weights(planned, file, mmap):
    def layer(seed):  # Large enough for a copy in bfloat16, which holds these values exactly.
        torch.manual_seed(seed)
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in "1234")).bfloat16().float()

    x = torch.randn(1, 256)
    session = Archive(planned(torch.export.export(layer(0), (x,))), fast=True, mmap=mmap).session()
    for seed in (1, 2):
        session(x)
        save_state(layer(seed), file)
        session.load_weights(file)
        torch.testing.assert_close(session(x)[0], layer(seed)(x))


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_weights_of_a_lower_precision_are_swapped_as_they_are_stored(planned, file, precision):
    x, paths = torch.randn(2, 64), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        paths.append(planned(torch.export.export(torch.nn.Linear(64, 64), (x,))))
        pt2kit.convert(paths[-1], paths[-1], precision=precision)
    old, new = (Archive(path, fast=True).session() for path in paths)
    assert not old(x)[0].equal(new(x)[0])
    new.save_weights(file)
    old.load_weights(file)
    assert_same_values(old(x), new(x))
    pt2kit.replace_weights(paths[0], file, paths[0])
    assert_same_values(Archive(paths[0], fast=True).session()(x), new(x))


def test_of_the_state_a_parameter_reaches_every_session_and_a_buffer_only_one(planned, file):
    w = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    program = export(lambda m: m.w.add_(1) + m.b.add_(1), w=w, buffers={"b": torch.zeros(1)})
    archive = Archive(planned(program))
    session, other = archive.session(), archive.session()
    archive.session()  # One that is gone.
    save_file({"w": torch.tensor([100.0]), "b": torch.tensor([10.0])}, file)
    session.load_weights(file)
    assert [each()[0] for each in (session, other, archive.session())] == [112, 102, 102]
    call("session_reset", session.handle)
    assert session()[0] == 102


def test_state_that_is_not_persistent_stays_out_of_a_checkpoint(planned, file):
    class Remembers(torch.nn.Linear):
        def forward(self, x):
            return super().forward(self.cache.copy_(x))

    net = Remembers(4, 4)
    net.register_buffer("cache", torch.zeros(5, 4), persistent=False)
    session = Archive(path := planned(torch.export.export(net, (X,)))).session()
    session(X)
    session.save_weights(file)
    assert load_file(file).keys() == {"weight", "bias"}
    session.load_weights(file)
    assert pt2kit.replace_weights(path, file, path).changed == ()


@pytest.mark.parametrize("fast", [False, True])
def test_a_call_sees_the_old_weights_or_the_new_and_no_mixture(planned, file, fast):
    x, files = torch.ones(64, 64), [file.with_name(name) for name in "01"]
    buffers = {name: torch.zeros(64, 64) for name in "ab"}
    program = export(lambda m, x: (x @ m.a @ x @ x)[0, 0] / 64**3 + m.b[-1, -1], x, buffers=buffers)
    archive = Archive(planned(program), fast=fast)
    for number, one in enumerate(files):
        save_file({name: torch.full((64, 64), float(number)) for name in "ab"}, one)

    def answer(number):
        session = archive.session()
        if number % 5 == 0:
            session.load_weights(files[number % 2])
        return session(x)[0].item()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(answer, range(400))) == {0, 2}


@pytest.mark.filterwarnings("ignore:Program .* will load only with pt2kit")
def test_every_dtype_and_name_is_written_as_python_writes_it(planned, file):
    names = [n for n, dtype in DTYPE_BY_NAME.items() if dtype.safetensors and hasattr(torch, n)]
    bits = torch.arange(48, dtype=torch.uint8).view(3, 16) % 2
    buffers = {name + "_": bits.clone().view(getattr(torch, name)) for name in names}
    buffers |= {
        'é "\\\n😀': torch.tensor(2.0),
        "none": torch.ones(0, 3),
        "odd": bits[0, :3].clone(),
    }
    path = planned(export(lambda m, x: x + 1, X, buffers=buffers))
    session = Archive(path).session()
    session.save_weights(file)
    assert pt2kit.replace_weights(path, file, file.with_name("a.pt2")).changed == ()
    size = int.from_bytes((data := file.read_bytes())[:8], "little")
    header = json.loads(data[8 : 8 + size])
    for name, tensor in buffers.items():
        assert (8 + size + header[name]["data_offsets"][0]) % tensor.itemsize == 0
    text = json.dumps(header, indent=1).encode()  # With spaces, and with escapes for all but ASCII.
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(len(data) - 8 - size))
    session.load_weights(file)
    assert from_value(make("buffer", session.handle, 'é "\\\n😀'.encode())) == 0
    if TORCH >= (2, 10):  # Before, libtorch cannot copy float4.
        assert session.tensors("buffer").keys() == buffers.keys()


def test_programs_that_give_one_name_two_values_are_taken_one_by_one(planned, file):
    path = planned({"a": mlp(0), "b": mlp(1), "c": mlp(0)})
    session = Archive(path).session()
    Archive(path, programs=["a", "c"]).session().save_weights(file)
    for action in (session.save_weights, session.load_weights):
        with pytest.raises(Failed, match="^input: .*different weights named '0.weight'. Name one"):
            action(file)
    session.save_weights(file, "b")
    session.load_weights(file, "a")
    want = [mlp(seed).module()(X) for seed in (1, 1, 0)]
    assert_same_values([session(X, program=name)[0] for name in "abc"], want)


EDITS = {
    "The file lacks 'turned'": lambda tensors: tensors.pop("turned"),
    "The file lacks 'norm.running_var'": lambda tensors: tensors.pop("norm.running_var"),
    "no weight 'more'": lambda tensors: tensors.update(more=torch.ones(1)),
    r"'wide' is F32\[4, 4\], and the file has F32\[16\]": lambda t: t.update(wide=torch.ones(16)),
    "'wide' is F32.*has F16": lambda tensors: tensors.update(wide=torch.ones(4, 4).half()),
    "'wide' is tied or expanded": lambda tensors: tensors.update(wide=torch.eye(4)),
    "'last.weight' is tied": lambda tensors: tensors.update({"last.weight": torch.eye(4)}),
}


def test_a_checkpoint_that_does_not_fit_changes_nothing(planned, file):
    session = Archive(planned(exported(Net(0).eval()))).session()
    want = session(X)
    for problem, edit in EDITS.items():
        edit(tensors := {n: t.contiguous().clone() for n, t in Net(1).state_dict().items()})
        save_file(tensors, file)
        with pytest.raises(Failed, match=f"^input: .*é.safetensors: .*{problem}"):
            session.load_weights(file)
        assert_same_values(session(X), want)


def test_a_damaged_checkpoint_changes_nothing(planned, file):
    session = Archive(path := planned(mlp(0))).session()
    save_file(dict(mlp(1).state_dict), file)
    data, want, chance = file.read_bytes(), session(X), random.Random(0)
    deep = b'{"__metadata__":' + b"[" * 100_000
    wrong = [data[:size] for size in range(0, len(data), 7)] + [data[:-1], path.read_bytes()]
    wrong += [len(deep).to_bytes(8, "little") + deep, b'{"weight_map": {}}']
    for place in chance.sample(range(data.rindex(b"]}}")), 100):
        wrong.append(data[:place] + b"\xff" + data[place + 1 :])
    for content in wrong:
        file.write_bytes(content)
        with pytest.raises(Failed, match="^(damaged|input|limit): "):
            session.load_weights(file)
    with pytest.raises(Failed, match="^file: .*cannot be opened"):
        session.load_weights(file.with_name("none"))
    assert_same_values(session(X), want)


def test_a_save_harms_no_other_file(planned, file):
    session = Archive(path := planned(mlp())).session()
    before = path.read_bytes()
    for target in (path, file.parent):
        with pytest.raises(Failed, match="^input: .*is an archive, a folder or a device"):
            session.save_weights(target)
    with pytest.raises(Failed, match=r"^file: .*cannot be written \(No such file"):
        session.save_weights(file / "below")
    file.write_bytes(b"old")
    file.chmod(0o600)
    odd = export(lambda m: m.z + 1, buffers={"z": torch.ones(1, dtype=torch.complex128)})
    with pytest.raises(Failed, match="^unsupported: .*'z', which is complex128"):
        Archive(planned(odd)).session().save_weights(file)
    assert (path.read_bytes(), file.read_bytes()) == (before, b"old")
    (link := file.with_name("link")).symlink_to(file)
    session.save_weights(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert_same_values(
        dict(sorted(load_file(file).items())), dict(sorted(mlp().state_dict.items()))
    )


def test_a_save_that_runs_out_of_room_leaves_the_old_file(planned, file):
    import resource

    session = Archive(planned(mlp())).session()
    file.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(Failed, match=r"^file: .*cannot be written \(File too large"):
            session.save_weights(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [other.read_bytes() for other in file.parent.iterdir()] == [b"old"]
