"""PyTorch's own sample programs round-trip wherever they export and run.

The default run takes a seeded slice. ``pytest -m slow -s`` on this file takes them all.
"""

import collections
import copy
import functools
import io
import random
import traceback
import warnings

import pytest
import torch
from cpp.building import HAS_COMPILER
from passes.running import assert_near, fast
from support import Function, assert_round_trips, assert_same_values, run, saved
from torch.export import Dim
from torch.utils import _pytree as pytree

import pt2kit

SHARDS = 16


def around(function, sample):
    """A module whose inputs are the sample's tensors."""
    leaves, spec = pytree.tree_flatten(sample)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(module, *tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = spec.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return (module.inner if hasattr(module, "inner") else function)(*args, **kwargs)

    inner = {"inner": function} if isinstance(function, torch.nn.Module) else {}
    args = tuple(leaves[i].detach() for i in places)
    return Function(call, **inner), args, {}, None


def richest(samples, count):
    """Of the first few samples, the one with the most data, so that its sizes can vary."""
    return max((sample for _, sample in zip(range(6), samples, strict=False)), key=count)


def elements(tree):
    return sum(min(t.numel(), 50) for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor))


def from_op_info(info):
    dtypes = info.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    samples = (((s.input, *s.args), s.kwargs) for s in info.sample_inputs("cpu", dtype))
    return around(info.op, richest(samples, elements))


def from_module_info(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
    samples = (s for s in info.module_inputs_func(info, **options) if s.forward_input)
    sample = richest(samples, lambda s: elements(s.forward_input.args))
    made, call = sample.constructor_input, sample.forward_input
    return around(info.module_cls(*made.args, **made.kwargs).eval(), (call.args, call.kwargs))


def from_export_case(case):
    args, kwargs = copy.deepcopy((case.example_args, case.example_kwargs))
    return case.model, args, kwargs, case.dynamic_shapes


@functools.cache
def makers(source):
    """Each sample's name, and a function that gives its module, inputs and dynamic shapes."""
    if source == "export_db":
        from torch._export.db.examples import all_examples

        cases = [c for c in all_examples().values() if c.support_level.name == "SUPPORTED"]
        return [(case.name, functools.partial(from_export_case, case)) for case in cases]
    if source == "module_db":
        from torch.testing._internal.common_modules import module_db

        return [(info.name, functools.partial(from_module_info, info)) for info in module_db]
    if source == "hop_db":
        from torch.testing._internal.hop_db import hop_db as infos
    else:
        from torch.testing._internal.common_methods_invocations import op_db as infos
    return [(f"{i.name}.{i.variant_test_name}", functools.partial(from_op_info, i)) for i in infos]


def forms(make):
    """The sample's programs, static and dynamic, before and after decomposition."""
    torch.manual_seed(0)
    module, args, kwargs, shapes = make()
    free = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            free[leaf] = dict.fromkeys(range(leaf.dim()), Dim.AUTO)
    for label, dynamic in (("static", None), ("dynamic", shapes or free)):
        try:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
            yield label, program, args, kwargs
            yield f"{label}, decomposed", program.run_decompositions(), args, kwargs
        except Exception:
            continue


def with_own_state(program):
    twin = copy.copy(program)
    twin._state_dict, twin._constants = copy.deepcopy((program.state_dict, program.constants))
    return twin


def is_repeatable(program, args, kwargs):
    """Whether torch itself runs the program, with the same results each time."""
    try:
        assert_same_values(*(run(with_own_state(program).module(), args, kwargs) for _ in "ab"))
    except Exception:
        return False
    return True


def assert_right_on_fast(program, args, kwargs):
    with torch.no_grad():
        got = run(fast(program), args, kwargs)
        want = run(pt2kit.load_module(io.BytesIO(saved(program))), args, kwargs)
    try:
        assert_same_values(got, want)
    except AssertionError:
        assert_near(got, want)


def check_samples(samples):
    counts, failures = collections.Counter(), []
    for name, make in samples:
        try:
            programs = list(forms(make))
        except Exception:
            programs = []
        counts["samples"] += 1
        for label, program, args, kwargs in programs:
            # These return memory that nothing has written, whose values no two runs share.
            is_unwritten = "empty" in name or name.startswith("resize_")
            if not is_unwritten and not is_repeatable(program, args, kwargs):
                counts["programs that torch cannot run"] += 1
                continue
            counts["programs"] += 1
            try:
                assert_round_trips(program, args, kwargs, compare_results=not is_unwritten)
                if HAS_COMPILER and not is_unwritten:
                    assert_right_on_fast(program, args, kwargs)
            except Exception:
                failures.append(f"{name} ({label}): {traceback.format_exc(limit=-3)[-1500:]}")
    print(dict(counts), f"{len(failures)} failed")
    assert not failures, "\n".join(failures)
    return counts["programs"]


@pytest.fixture(autouse=True)
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("source", ["export_db", "op_db", "module_db", "hop_db"])
def test_a_seeded_slice_round_trips(source):
    samples = makers(source)
    assert check_samples(random.Random(7).sample(samples, 12 if source == "op_db" else 4)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("source", ["export_db", "hop_db", "module_db"])
def test_every_sample_round_trips(source):
    assert check_samples(makers(source)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_operator_round_trips(shard):
    assert check_samples(makers("op_db")[shard::SHARDS]) > 0
