"""What the fast runtime promises beside its results. Its passes are tested in ``tests/passes``."""

import copy
import ctypes
import gc
import hashlib
import io
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
from cli.shell import command
from cpp import c_api
from cpp.building import needs_cmake, needs_cpp
from passes.running import assert_like_eager, assert_near, steps_of
from runtime.decoder import Decoder, generate, programs_of
from support import Function, export, members, rezipped, run_python, saved
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pt2kit
from pt2kit.archive import paths
from pt2kit.errors import InputError, UnsupportedError
from pt2kit.plans.fast_code import FAST_PLAN_VERSION
from pt2kit.runtime import fast as fast_runtime
from pt2kit.runtime import fused

pytestmark = [needs_cpp, pytest.mark.usefixtures("shared_cache")]
X = torch.linspace(-1, 1, 2 * 4 * 64).view(2, 4, 64).sin()


class Net(nn.Module):
    """It has a weight that is read where it lies, one in a table, and some exact in bfloat16."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm1d(4)
        self.wide = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).bfloat16().float()
        self.eval()

    def forward(self, x):
        return self.wide(self.norm(self.conv(x)).relu().flatten(1))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    program = torch.export.export(Net(), (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    pt2kit.save(program, path := tmp_path_factory.mktemp("fast") / "net.pt2", cpp=True)
    return path


def through_a_pointer(module, name):
    weight = module.state_dict()[name]
    values = weight * 1.1
    ctypes.memmove(weight.data_ptr(), values.data_ptr(), values.nbytes)


def with_a_lazy_clone(module, name):
    """torch then marks the storage just as the fast runtime had."""
    weight = module.state_dict()[name]
    weight.data.mul_(1.1)
    if name.startswith("wide"):
        torch._lazy_clone(weight)


def assigned(module, name):
    owner, _, key = name.rpartition(".")
    old = getattr(module.get_submodule(owner), key)
    new = nn.Parameter(old * 1.1, False) if isinstance(old, nn.Parameter) else old * 1.1
    setattr(module.get_submodule(owner), key, new)


def replaced_data(module, name):
    weight = module.state_dict(keep_vars=True)[name]
    weight.data = weight.data * 1.1


CHANGES = {
    "in place": lambda m, name: m.state_dict(keep_vars=True)[name].mul_(1.1),
    "data": lambda m, name: m.state_dict(keep_vars=True)[name].data.mul_(1.1),
    "new data": replaced_data,
    "numpy": lambda m, name: m.state_dict()[name].numpy().__imul__(1.1),
    "dlpack": lambda m, name: torch.from_dlpack(m.state_dict()[name]).mul_(1.1),
    "pointer": through_a_pointer,
    "lazy clone": with_a_lazy_clone,
    "assignment": assigned,
    "state dict": lambda m, name: m.load_state_dict({name: m.state_dict()[name] * 1.1}, False),
    "assign": lambda m, name: m.load_state_dict({name: m.state_dict()[name] * 1.1}, False, True),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_every_way_of_changing_a_weight_takes_effect(archive, change, mmap):
    module, eager = pt2kit.load_module(archive, "fast", mmap=mmap), Net()
    for name in ("conv.weight", "norm.running_var", "wide.0.weight", "wide.3.weight"):
        before = module(X)
        for one in (module, eager):
            change(one, name)
        assert_like_eager(module, eager, X)
        assert not torch.equal(module(X), before)


def test_an_array_that_was_taken_earlier_still_reaches_the_weight(archive):
    module, eager = pt2kit.load_module(archive, "fast", mmap=True), Net()
    arrays = [one.state_dict()["wide.1.weight"].numpy() for one in (module, eager)]
    for _ in range(2):
        assert_like_eager(module, eager, X)
        for array in arrays:
            array *= 2


@pytest.mark.parametrize(("mmap", "copied"), [(True, 4), (False, 1)])
def test_exact_weights_are_read_as_bfloat16_within_a_budget(archive, mmap, copied):
    """A write that torch cannot know of shows which weights are read from a copy."""
    module = pt2kit.load_module(archive, "fast", mmap=mmap)
    unseen = 0
    for number in range(4):
        before = module(X)
        address = torch._C._data_address(module.get_parameter(f"wide.{number}.weight"))
        ctypes.memset(address, 0, 1024)
        unseen += torch.equal(module(X), before)
    assert unseen == copied


def test_copies_of_a_module_do_not_see_each_others_tables(archive):
    module = pt2kit.load_module(archive, "fast")
    twin = copy.deepcopy(module)
    want = module(X)
    module.norm.bias.data += 1
    for _ in range(2):
        assert not torch.equal(module(X), want)
        assert_near(twin(X), want)


def test_threads_with_different_sizes_get_their_own_answers(archive):
    module, eager = pt2kit.load_module(archive, "fast"), Net()
    inputs = [torch.randn(1 + count % 9, 4, 64) for count in range(200)]
    with ThreadPoolExecutor(4) as threads, torch.no_grad():
        assert_near(list(threads.map(module, inputs)), list(map(eager, inputs)))


def test_two_threads_of_torchs_pool_give_the_same(archive):
    module, count = pt2kit.load_module(archive, "fast"), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for rows in (2, 16, 131):
            assert_like_eager(module, Net(), torch.randn(rows, 4, 64))
    finally:
        torch.set_num_threads(count)


def test_inputs_are_checked_and_backward_raises(archive):
    module = pt2kit.load_module(archive, "fast")
    with pytest.raises(InputError, match=r"x.shape\[2\] must be 64"):
        module(X[..., :9])
    x = X.clone().requires_grad_()
    with pytest.raises(UnsupportedError, match="fast runtime cannot compute gradients"):
        (module(x).sum() + x.sum()).backward()
    assert not module(X).requires_grad and not module(X).is_inference()
    with torch.inference_mode():
        assert_near(module(X + 0), module(X))


def test_a_call_that_is_not_as_exported_runs_the_exported_graph(archive):
    module, eager = pt2kit.load_module(archive, "fast"), Net()
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_eager(module, eager, X)
    with FlopCounterMode(display=False) as counter:
        module(X)
    assert counter.get_total_flops() > 2 * 4 * 256 * 256
    assert_like_eager(module, eager, X[:0])
    torch.testing.assert_close(module.double()(X.double()), eager.double()(X.double()))


def test_on_another_device_it_applies_the_passes_that_need_no_kernels(archive):
    module = pt2kit.load_module(archive, "fast", map_location="meta")
    assert not any(name.startswith("fused") for name in steps_of(module))
    assert module(X.to("meta")).shape == (2, 256)
    module.load_state_dict(Net().state_dict(), assign=True)
    assert_like_eager(module, Net(), X)
    assert steps_of(module)["fused.linear"] == 4


def test_dropping_a_module_frees_its_weights_at_once(archive):
    module = pt2kit.load_module(archive, "fast")
    module(X)
    weight = weakref.ref(module.get_parameter("wide.0.weight"))
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_without_a_compiler_the_passes_run_on_torchs_operators(archive, tmp_path, monkeypatch):
    monkeypatch.setenv("PT2KIT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    code = """
        import sys, torch, pt2kit
        sys.stderr = sys.stdout
        x = torch.randn(3, 4, 64)
        module, plain = (pt2kit.load_module(sys.argv[1], name) for name in ("fast", "python"))
        for _ in range(2):
            torch.testing.assert_close(module(x), plain(x))
            for one in (module, plain):
                one.norm.running_mean.data += 1
        print(module.runtime)
    """
    message, runtime = run_python(code, archive).splitlines()
    assert "without its kernels" in message and "no-such-compiler" in message and runtime == "fast"


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_thousand_lengths_add_little_memory(tmp_path):
    class Masked(nn.Linear):
        def forward(self, x):
            places = torch.arange(x.shape[1])
            h = super().forward(x)
            return nn.functional.scaled_dot_product_attention(h, h, h, places[:, None] >= places)

    shapes = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Masked(8, 8), (torch.ones(1, 5, 8),), dynamic_shapes=shapes)
    pt2kit.save(program, tmp_path / "a.pt2")
    code = """
        import sys, torch, pt2kit
        private = lambda: int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])
        module = pt2kit.load_module(sys.argv[1], "fast")
        module(torch.ones(1, 1000, 8))
        before = private()
        for length in range(1, 1001):
            module(torch.ones(1, length, 8))
        print(private() - before)
    """
    assert int(run_python(code, tmp_path / "a.pt2")) < 32 << 10


def test_check_and_compare_take_it(archive, tmp_path):
    pt2kit.record(archive, recorded := tmp_path / "recorded.pt2")
    assert pt2kit.check(recorded, runtime="fast")
    assert pt2kit.compare(recorded, runtime=("python", "fast"))


def test_compare_names_the_fused_step_that_diverges(archive, monkeypatch):
    monkeypatch.setattr(fast_runtime, "_has_library", lambda: False)
    monkeypatch.setitem(fused._ACTIVATIONS, "clamp", lambda x, *_: x.abs())
    found = pt2kit.compare(archive, runtime=("python", "fast"))
    assert not found and found.first.node == "relu"
    assert found.notes == (
        "relu comes from the step fused.convolution, which does conv1d, batch_norm, relu.",
    )


@pytest.mark.parametrize("runtime", ["python", "cpp", "fast"])
def test_run_lists_the_time_by_module_and_by_operator(archive, runtime):
    text = command("run", archive, "--profile", "--runtime", runtime).out
    assert f"on the {runtime} runtime" in text and "wide.3" in text
    assert ("convolution: conv1d + batch_norm + relu" in text) == (runtime == "fast")
    assert ("Not fused" if runtime == "fast" else "Operator") in text and "flatten" in text
    found = json.loads(command("run", archive, "--profile", "--json", "--runtime", runtime).out)
    steps = {step["module"]: step for step in found["profile"]["steps"]}
    assert steps["wide.0"]["seconds"] > 0 and steps["wide.0"]["operator"].endswith("linear")


def test_profiling_leaves_the_state_as_it_was(tmp_path):
    pt2kit.save(programs_of(Decoder())["decode"], path := tmp_path / "a.pt2")
    plain, profiled = (
        json.loads(command("run", path, "--json", "--runtime", "fast", *flags).out)
        for flags in ([], ["--profile"])
    )
    assert plain["outputs"] == profiled["outputs"] and profiled["profile"]["calls"] > 1


def with_fast_plan(archive, path, change):
    files = members(archive.read_bytes())
    plan = change(msgspec.msgpack.decode(files.pop(paths.FAST_PLAN)))
    if plan is not None:
        files[paths.FAST_PLAN] = msgspec.msgpack.encode(plan)
    path.write_bytes(rezipped(files).getvalue())
    return path


@needs_cmake
@torch.no_grad()
def test_c_runs_the_stored_fast_plan_to_the_same_bits(archive):
    found = c_api.module_of(archive, fast=True, mmap=True)(X)
    assert torch.equal(found, pt2kit.load_module(archive, "fast")(X))
    assert not torch.equal(found, c_api.module_of(archive)(X))


@needs_cmake
@pytest.mark.filterwarnings("ignore:The models .* share state")
def test_c_sessions_keep_their_state_on_the_fast_plan(tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(saved(programs_of(Decoder()), cpp=True))
    opened = c_api.Archive(path, fast=True)
    for session in (opened.session(), opened.session()):
        modules = {
            name: lambda *args, name=name, session=session: session(*args, program=name)[0]
            for name in opened.programs
        }
        assert_near(generate(modules, [1, 2]), generate(dict.fromkeys(modules, Decoder()), [1, 2]))


@needs_cmake
@pytest.mark.parametrize(
    "change",
    [lambda plan: None, lambda plan: [99, *plan[1:], "more"], lambda plan: [plan[0], 7, plan[2]]],
    ids=["none", "another version", "of another plan"],
)
@torch.no_grad()
def test_c_runs_the_ordinary_plan_when_it_has_no_use_for_the_fast_one(archive, tmp_path, change):
    path = with_fast_plan(archive, tmp_path / "a.pt2", change)
    assert torch.equal(c_api.module_of(path, fast=True)(X), c_api.module_of(path)(X))
    assert pt2kit.verify(path)


@needs_cmake
def test_a_plan_from_before_fast_ones_refuses_a_layout_that_it_would_misread(tmp_path):
    x = torch.arange(6.0).view(2, 3)
    program = export(lambda m, x: x.as_strided((2,), (1,)) + 0, x)
    (path := tmp_path / "a.pt2").write_bytes(saved(program, cpp=True))
    turned = x.T.contiguous().T
    assert c_api.module_of(path)(turned).tolist() == [0, 1]
    module = c_api.module_of(with_fast_plan(path, tmp_path / "old.pt2", lambda plan: None))
    assert module(x).tolist() == [0, 1]
    with pytest.raises(c_api.Failed, match="must be contiguous.*'as_strided'.*convert --cpp"):
        module(turned)


def test_verify_refuses_a_fast_plan_that_computes_something_else(archive, tmp_path):
    assert pt2kit.verify(archive).warnings == ()

    def change(plan):
        ((name, code),) = plan[2]
        return [*plan[:2], [[name, code.replace(b"clamp", b"leaky")]]]

    report = pt2kit.verify(with_fast_plan(archive, tmp_path / "a.pt2", change))
    assert not report and "not the fast plan" in str(report)


def test_the_fast_plans_version_follows_what_the_passes_make():
    """If this fails, raise the version here, in plans/fast_code.py and in cpp/src/archive.cpp."""
    # It has a small Llama and a residual block, each as exported and as decomposed.
    pt2kit.convert(
        Path(__file__).parents[1] / "passes" / "patterns.pt2", planned := io.BytesIO(), cpp=True
    )
    _, _, programs = msgspec.msgpack.decode(members(planned.getvalue())[paths.FAST_PLAN])
    digest = hashlib.sha256(msgspec.msgpack.encode(programs)).hexdigest()
    assert (FAST_PLAN_VERSION, digest[:16]) == (2, "88aa55611df49de8")


def test_a_tensor_whose_class_overrides_functions_sees_each_call(archive):
    class Counted(torch.Tensor):
        calls = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cls.calls += "linear" in str(function)
            return super().__torch_function__(function, types, args, kwargs)

    found = pt2kit.load_module(archive, "fast")(X.as_subclass(Counted))
    assert Counted.calls == 4
    assert_near(found.as_subclass(torch.Tensor), Net()(X).detach())


def test_a_call_on_state_takes_the_short_way_once_and_gives_its_own_result(monkeypatch):
    def forward(m, index):
        m.count.add_(1)
        return m.count[:2], m.count[index]

    eager = Function(forward)
    eager.register_buffer("count", torch.zeros(4))
    data = saved(torch.export.export(eager, (torch.tensor([0]),)))
    session = pt2kit.load_modules(io.BytesIO(data), "fast")
    other = session.new_session()
    monkeypatch.setattr("pt2kit.runtime.history.run_on_state", None)
    first, _ = session["model"](torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        session["model"](torch.tensor([9]))
    assert session["model"](torch.tensor([1]))[1].tolist() == [3]
    assert first.tolist() == other["model"](torch.tensor([1]))[0].tolist() == [1, 1]
