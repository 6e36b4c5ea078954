"""The C++ runtime gives the answers of the program, called from Python and through C."""

import copy
import io
import threading
import time
import warnings

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake, needs_cpp
from passes.running import load_fast
from runtime.test_python_runtime import ALIVE, Strict, call, count_alive
from support import assert_same_values, export, members, mlp, run, saved
from torch.export import Dim
from torchbind_library import torchbind_library  # noqa: F401
from versions.corpus import all_cases, cases, runs_here

import pt2kit
from pt2kit.errors import InputError, UnsupportedError

X = torch.linspace(-1, 1, 12).view(3, 4)


def loaded(program, **options):
    return pt2kit.load_module(io.BytesIO(saved(program)), "cpp", **options)


def from_python(case, path):
    return pt2kit.load_module(case.path, "cpp", model=case.model)


def through_c(case, path, **options):
    pt2kit.convert(case.path, path, cpp=True)
    assert options or pt2kit.verify(path).warnings == ()
    return c_api.module_of(path, case.model, **options)


def fast_from_python(case, path):
    return load_fast(case.path, model=case.model)


def fast_through_c(case, path):
    return through_c(case, path, fast=True)


@pytest.mark.parametrize(
    "load",
    [
        *(pytest.param(load, marks=needs_cpp) for load in (from_python, fast_from_python)),
        *(pytest.param(load, marks=needs_cmake) for load in (through_c, fast_through_c)),
    ],
)
@pytest.mark.filterwarnings("ignore::pt2kit.errors.Pt2Warning")
def test_the_corpus_gives_its_recorded_results_or_is_refused_when_planned(load, tmp_path):
    right, refused = [], []
    for case in filter(runs_here, all_cases()):
        try:
            module = load(case, tmp_path / "planned.pt2")
        except UnsupportedError as error:
            assert "the C++ runtime" in str(error)
            refused.append(f"{case}: {error.problem}")
            continue
        (record,) = (p for p in case.record["programs"] if p["model"] == case.model)
        for entry in record["calls"]:
            args, kwargs = cases.decode(entry["args"]), cases.decode(entry["kwargs"])
            with torch.no_grad():
                cases._compare(module(*args, **kwargs), cases.decode(entry["output"]), str(case))
            cases._compare(args, cases.decode(entry.get("args_after", entry["args"])), str(case))
        right.append(case)
    print(f"{len(right)} are right, and {len(refused)} refused", *refused, sep="\n")
    assert len(right) > 750 and len(refused) <= 0.03 * len(right)
    assert not refused or load is not fast_from_python


@pytest.fixture(scope="module")
def strict():
    rows = Dim("rows", min=3, max=10)
    pair = {"a": {0: rows + 1}, "b": {0: Dim.DYNAMIC}}
    shapes = {0: 2 * rows}, pair, None, Dim.DYNAMIC(min=3, max=9)
    return torch.export.export(Strict(), *call(), dynamic_shapes=shapes)


@needs_cmake
def test_it_refuses_the_inputs_that_python_refuses_in_the_same_words(strict, planned):
    ours, theirs = c_api.module_of(path := planned(strict)), pt2kit.load_module(path)
    calls = [call(x=(x, 2), a=a) for x in range(24) for a in (x // 2, x // 2 + 1)]
    calls += [call(b=b) for b in range(12)] + [call(count=count) for count in range(-1, 12)]
    calls += [call(x=(8, 3)), call(x=(8,)), call(x=(8, 2, 1)), call(mode="slow"), call(mode=None)]
    calls += [call(count=4.0), call(count=torch.tensor(4)), ((3, *call()[0][1:]), call()[1])]
    refusals = []
    for args, kwargs in calls:
        try:
            want = theirs(*args, **kwargs)
        except InputError as error:
            with pytest.raises(c_api.Failed, match="^input: ") as failure:
                ours(*args, **kwargs)
            # What was given in the place of a constant or a number is spelled as C++ has it.
            start = str(error).partition(", not ")[0]
            assert str(failure.value).removeprefix("input: ").startswith(start)
            refusals.append(error)
        except RuntimeError:  # It passed the checks, and an operator failed.
            with pytest.raises(c_api.Failed, match="^failed: "):
                ours(*args, **kwargs)
        else:
            assert_same_values(ours(*args, **kwargs), want)
    assert 50 < len(refusals) < len(calls) - 15


def regions(m, x):
    with torch.no_grad():
        frozen = x @ m.w
    with torch.autocast("cpu", torch.bfloat16):
        low = x @ m.w
    chosen = torch.cond(x.sum() > 0, lambda t: t.sin() * 2, lambda t: t.cos(), (x @ m.w,))
    return frozen.sum() + low.float().sum() + chosen.sum()


@needs_cpp
@pytest.mark.parametrize("shift", [1, -1])
def test_gradients_pass_through_control_flow_and_regions(shift):
    program = export(regions, X, w=torch.nn.Parameter(torch.rand(4, 4)))
    gradients = []
    for module in (loaded(program), pt2kit.load_module(io.BytesIO(saved(program)))):
        module(x := (X + shift).requires_grad_()).backward()
        gradients.append((x.grad, module.w.grad))
    assert_same_values(*gradients)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@needs_cpp
def test_a_region_ends_when_a_node_in_it_fails():
    def function(m, x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return (x @ x.T).index_select(0, index)

    module = loaded(export(function, X, torch.tensor([0])))
    with pytest.raises(IndexError, match="(?s)out of range.*node 'index_select'"):
        module(X, torch.tensor([7]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@needs_cpp
def test_the_callers_autocast_and_inference_mode_hold():
    program, x = mlp(), torch.randn(6, 4)
    with torch.inference_mode():
        module = loaded(program)
        assert module(x).is_inference()
    with torch.autocast("cpu"):
        assert_same_values(module(x), program.module()(x))
    assert module(x).requires_grad


def test_an_unused_node_is_left_out_only_if_it_has_no_effect(in_cpp):
    def function(m, x, y):
        torch.nn.functional.linear(x, m.w).tanh()
        torch.rand(3)
        torch.add(x, 1, out=y)
        x[0].view(2, 2).mul_(2)
        return torch.rand(3)

    program = export(function, X.clone(), X.clone(), w=torch.ones(4, 4))
    assert_same_values(run(in_cpp(program), (X, X * 0)), run(program.module(), (X, X * 0)))
    plan = members(saved(program, cpp=True))["pt2kit/plan.msgpack"]
    assert "aten.linear" in program.graph_module.code and b"aten::linear" not in plan


def test_values_are_freed_after_their_last_use(in_cpp, without_forms):
    def function(module, x):
        for _ in range(10):
            x, _ = count_alive(x)
        return x

    ALIVE.clear()
    assert in_cpp(export(function, torch.ones(1)))(torch.ones(1)).item() == 1


@torch.library.custom_op("pt2kit_test::spread", mutates_args=("first", "others"))
def spread(first: torch.Tensor, others: list[torch.Tensor], step: float) -> torch.Tensor:
    for tensor in (first, *others):
        tensor.add_(step)
    return first * 2


spread.register_fake(lambda first, others, step: torch.empty_like(first))


@pytest.mark.parametrize("form", ["plain", "auto_functionalized", "auto_functionalized_v2"])
def test_a_custom_operator_that_writes(in_cpp, form, without_forms):
    def function(m, x, y):
        return spread(x[1:], [y.T[1::2], m.total], 0.5) + m.total.sum()

    program = export(function, X.clone(), X.clone(), buffers={"total": torch.zeros(2)})
    if form != "plain":
        from torch._higher_order_ops import auto_functionalize as module

        chosen = getattr(module, f"do_{form}".replace("functionalized", "functionalize"))
        with pytest.MonkeyPatch.context() as patch:  # Releases differ in which they choose.
            for name in ("do_auto_functionalize", "do_auto_functionalize_v2"):
                patch.setattr(module, name, chosen)
            program = program.run_decompositions()
        assert f"higher_order.{form}(" in program.graph_module.code
    ours, theirs = in_cpp(program), copy.deepcopy(program.module())
    for _ in range(2):
        assert_same_values(run(ours, (X, X + 1)), run(theirs, (X, X + 1)))


@pytest.mark.usefixtures("torchbind_library")
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_torchbind_object(in_cpp, is_decomposed):
    def function(m, x):
        first, second = (x, x + 1) if is_decomposed else m.scaler.both(x)  # torch cannot do both.
        return m.scaler.apply_times(first, 3) + torch.ops.pt2kit_test.scale(m.scaler, second)

    scaler = torch.classes.pt2kit_test.Scaler(torch.arange(4.0), 2)
    program = export(function, X, scaler=scaler)
    program = program.run_decompositions() if is_decomposed else program
    assert_same_values(in_cpp(program)(X), program.module()(X))


def test_quantised_weights(in_cpp):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        whole = torch.quantize_per_tensor(X, 0.1, 3, torch.quint8)
        scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2])
        by_row = torch.quantize_per_channel(X, scales, zeros, 0, torch.qint8)
    for weight in (whole, by_row):
        program = export(lambda m, x: x + m.q.dequantize(), X, buffers={"q": X.clone()})
        program.state_dict["q"] = weight
        node = next(node for node in program.graph.nodes if node.name == "b_q")
        node.meta["val"] = torch.empty(3, 4, dtype=torch.uint8, device="meta").view(weight.dtype)
        assert_same_values(in_cpp(program)(X), X + weight.dequantize())


@needs_cpp
def test_other_threads_run_python_during_a_call():
    """The loop ends only when this thread writes to its input."""

    def wait(m, flag):
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(
            lambda n: (flag.sum() == 0) & (n < 10**7), lambda n: (n + 1,), (count,)
        )

    module, flag, counts = loaded(export(wait, torch.zeros(1))), torch.zeros(1), []
    lock_free = flag.numpy()
    thread = threading.Thread(target=lambda: counts.extend(module(flag)))
    thread.start()
    time.sleep(0.2)
    lock_free[0] = 1
    thread.join()
    assert counts[0] < 10**7


@needs_cpp
def test_a_class_that_sees_calls_from_python_is_not_passed_over():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    module = loaded(export(lambda m, x: x + 1, X))
    with pytest.raises(UnsupportedError, match="__torch_function__ of 'args_0'.*python"):
        module(X.as_subclass(Doubling))
    with torch.device("cpu"):
        assert_same_values(module(X), X + 1)


@needs_cpp
def test_what_it_cannot_run_is_refused_by_node_before_any_call(tmp_path):
    program = export(lambda m, x: torch.vmap(torch.sin)(x), X)
    problem = r"node 'lazy_load_decompositions' .*: the C\+\+ runtime does not have"
    with pytest.raises(UnsupportedError, match=f'{problem}.*runtime="python"'):
        loaded(program)
    (path := tmp_path / "a.pt2").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=f"{problem}.*cpp=False"):
        pt2kit.save(program, path, cpp=True)
    assert path.read_bytes() == b"old"
