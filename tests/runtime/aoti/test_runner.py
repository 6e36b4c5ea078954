"""Calling a compiled model, and replacing its weights."""

import copy
import io
import threading
import warnings

import pytest
import torch
from compiled_models import (
    WIDTH,
    Net,
    assert_runs_like,
    files_of,
    head_package,
    needs_compiler,
    net_inputs,
    net_package,
    packaged,
)
from support import TORCH

import pt2kit
from pt2kit.errors import InputError
from pt2kit.runtime.aoti.constant_inputs import ConstantInputs

pytestmark = needs_compiler


@pytest.fixture
def runner():
    return pt2kit.aoti_load_package(net_package())


@pytest.mark.parametrize("mmap", [False, True])
def test_it_matches_eager_on_new_shapes(mmap):
    before = net_package().read_bytes()
    runner, net = pt2kit.aoti_load_package(net_package(), mmap=mmap), Net()
    for rows in (3, 7, 40):
        assert_runs_like(runner, net, rows)
    assert net_package().read_bytes() == before, "the buffer's updates reached the file"


def test_it_has_torchs_methods(runner):
    assert runner.get_metadata()["author"] == "tests"
    assert {"scale", "last.bias", "calls", "offset"} <= set(runner.get_constant_fqns())


def test_load_package_takes_torchs_parameters_in_their_order():
    runner = pt2kit.load_package(net_package(), "model", False, 2, -1)
    assert isinstance(runner, pt2kit.CompiledModel)
    assert_runs_like(runner, Net())
    with pytest.raises(pt2kit.Pt2Error, match="holds no compiled model 'other'"):
        pt2kit.load_package(net_package(), model_name="other")


def test_it_loads_from_a_file_object():
    assert_runs_like(pt2kit.aoti_load_package(io.BytesIO(net_package().read_bytes())), Net())


def test_two_runners_of_one_build_have_their_own_state(runner):
    other = pt2kit.aoti_load_package(net_package())
    assert_runs_like(runner, Net())
    assert_runs_like(other, Net())


BAD_CALLS = {
    "must be torch.float32, not torch.float64": lambda x, t, o: (x.double(), t, o),
    "must be on cpu, not on meta": lambda x, t, o: (x.to("meta"), t, o),
    r"shape\[1\] must be 256, not 255": lambda x, t, o: (x[:, 1:], t, o),
    "must have 2 dimensions": lambda x, t, o: (x[0], t, o),
    "at most 40": lambda x, t, o: (x.repeat(9, 1), t, o),
    "at least 3": lambda x, t, o: (x[:2], t, o),
    "assumes .* <= 50": lambda x, t, o: (x.repeat(8, 1), t.repeat(4, 1), o),
    "must be 2, not 3": lambda x, t, o: (x, t, o | {"times": 3}),
    "must be a dict with": lambda x, t, o: (x, t, {"times": 2}),
    "must be a tensor": lambda x, t, o: (x, [0.0], o),
    "plain dense": lambda x, t, o: (x.to_sparse(), t, o),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_it_refuses_other_inputs(runner, message):
    (x, total), kwargs = net_inputs()
    runner(x, total, **kwargs)  # What passed before must not let this through.
    x, total, options = BAD_CALLS[message](x, total, kwargs["options"])
    with pytest.raises(InputError, match=message):
        runner(x, total, options=options)


OTHER_LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "with an offset": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view_as(x),
    "negated lazily": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_it_takes_any_strides_and_passes_on_its_writes(runner, layout):
    (x, total), kwargs = net_inputs()
    x, total = map(OTHER_LAYOUTS[layout], (x, total))
    torch.testing.assert_close(runner(x, total, **kwargs), Net()(*net_inputs()[0], **kwargs))
    assert total.tolist() == [[1, 1]] * 4


def test_a_build_without_its_program_checks_its_inputs_too():
    runner, x = pt2kit.aoti_load_package(head_package()), torch.randn(WIDTH, 9).T
    torch.testing.assert_close(runner(x), Net().first(x))
    for bad, message in ((x.double(), "float32"), (x[:, 1:], "256"), (x.repeat(8, 1), "at most")):
        with pytest.raises(InputError, match=message):
            runner(bad)


@pytest.mark.parametrize("rows", [1, 64])
def test_the_ends_of_a_range(rows):
    x = torch.ones(rows, WIDTH)
    torch.testing.assert_close(pt2kit.aoti_load_package(head_package())(x), Net().first(x))


def test_a_constant_input_that_is_not_recorded_is_held_to_the_first_call(tmp_path):
    path = packaged(tmp_path / "a.pt2", aoti_files=files_of(net_package(), tmp_path / "files"))
    runner = pt2kit.aoti_load_package(path)
    args, kwargs = net_inputs()
    for times in (2.5, 77):
        with pytest.raises(InputError, match=f"is {times}, and the compiled code has no such"):
            runner(*args, options=kwargs["options"] | {"times": times})
    for times in (0, 1, 4, -2, -2.0):
        with pytest.raises(InputError, match="does not record what it was compiled with"):
            runner(*args, options=kwargs["options"] | {"times": times})
    torch.testing.assert_close(runner(*args, **kwargs)["y"], Net()(*args, **kwargs)["y"])
    for module in (runner, copy.deepcopy(runner)):
        with pytest.raises(InputError, match="must be 2 as in the first call, not 3"):
            module(*args, options=kwargs["options"] | {"times": 3})


@pytest.mark.skipif(TORCH > (2, 13), reason="this torch may have the option")
def test_an_option_that_this_torch_lacks_is_refused():
    with pytest.raises(ValueError, match="has no use_stream_affinity"):
        pt2kit.aoti_load_package(head_package(), use_stream_affinity=True)


def test_threads_may_call_at_once():
    runner, layer = pt2kit.aoti_load_package(head_package(), num_runners=2), Net().first
    inputs, results = [torch.randn(rows, WIDTH) for rows in range(2, 10)], {}
    threads = [
        threading.Thread(target=lambda x=x: results.update({len(x): runner(x)})) for x in inputs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {len(x): layer(x) for x in inputs})


def test_a_state_dict_replaces_every_weight_however_small(runner):
    other = Net(seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        runner.load_constants(other.state_dict(), check_full_update=True)
    assert_runs_like(runner, other)


@pytest.mark.parametrize("user_managed", [False, True])
def test_later_writes_count_only_if_user_managed(runner, user_managed):
    net, bias = Net(), torch.zeros(3)
    runner.load_constants({"last.bias": bias}, check_full_update=False, user_managed=user_managed)
    bias += 1
    net.last.bias.data.fill_(user_managed)
    assert_runs_like(runner, net)


def test_a_weight_may_have_other_strides(runner):
    net = Net()
    net.last.weight.data = torch.randn(WIDTH, 3).T
    runner.load_constants({"last.weight": net.last.weight}, check_full_update=False)
    assert_runs_like(runner, net)


BAD_WEIGHTS = {
    "has no weight 'lsat.bias'": {"lsat.bias": torch.ones(3)},
    r"must be torch.float32 \[3\], not torch.float32 \[4\]": {"last.bias": torch.ones(4)},
    "not torch.float64": {"last.bias": torch.ones(3).double()},
    "not on meta": {"last.bias": torch.ones(3, device="meta")},
    "is tied": {"first.weight": torch.eye(WIDTH), "tied.weight": -torch.eye(WIDTH)},
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_one_bad_weight_means_that_none_is_replaced(runner, message):
    with pytest.raises(InputError, match=message):
        weights = {"scale": torch.tensor(9.0), **BAD_WEIGHTS[message]}
        runner.load_constants(weights, check_full_update=False)
    assert_runs_like(runner, Net())


def test_a_full_update_names_what_is_missing(runner):
    state = Net().state_dict()
    del state["scale"]
    with pytest.raises(InputError, match=r"\['scale'\] were not given"):
        runner.load_constants(state, check_full_update=True)


@pytest.mark.parametrize("flag", [True, "fast"])
def test_a_flag_that_the_code_cannot_confirm_is_refused_unless_trusted(flag):
    with pytest.raises(InputError, match="compiled with for .*'mode'.*unchecked_calls"):
        ConstantInputs(None, "here", trusts_caller=False).check([flag], ["mode"])
    trusted = ConstantInputs(None, "here", trusts_caller=True)
    trusted.check([flag], ["mode"])
    with pytest.raises(InputError, match="as in the first call"):
        trusted.check([not flag], ["mode"])
