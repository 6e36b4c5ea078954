"""Programs on the fast runtime, beside the eager functions that they were exported from."""

import collections
import io
from unittest import mock

import torch
from support import Function, run, saved
from torch.utils import _pytree as pytree

import pt2kit
from pt2kit.runtime.module import state_of_module


def fast(program, **options):
    return load_fast(io.BytesIO(saved(program)), **options)


def load_fast(file, **options):
    """Load it, and fail if a pass did, which would otherwise only cost speed."""
    with mock.patch("pt2kit.passes.pipeline._LOG") as log:
        log.warning.side_effect = AssertionError("a pass failed")
        return pt2kit.load_module(file, "fast", **options)


def exported(function, *args, dynamic=None, decomposed=False, **attributes):
    """The eager module, and its fast one."""
    eager = Function(function, **attributes).eval()
    shapes = None if dynamic is None else (tuple(dynamic),)
    with torch.no_grad():
        program = torch.export.export(eager, args, dynamic_shapes=shapes)
    if decomposed:
        program.example_inputs = None  # With them, torch 2.9 fails on its own guards.
        program = program.run_decompositions()
        program.example_inputs = args, {}
    return eager, fast(program)


def steps_of(module):
    """How often it runs each operator, but for reading sizes."""
    nodes = state_of_module(module).runtime.optimized.checked.graph.nodes
    names = (node.target.removeprefix("torch.ops.aten.") for node in nodes)
    names = (name if name.startswith("fused.") else name.partition(".")[0] for name in names)
    return collections.Counter(name for name in names if name not in ("sym_size", "_operator"))


def assert_near(got, want, tolerance=1e-5):
    """Within a share of the largest finite value, with NaN and infinities in the same places."""
    got_leaves, got_spec = pytree.tree_flatten(got)
    want_leaves, want_spec = pytree.tree_flatten(want)
    assert got_spec == want_spec
    for ours, theirs in zip(got_leaves, want_leaves, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert repr(ours) == repr(theirs)
            continue
        atol = 0
        if theirs.dtype == torch.float32 and theirs.layout == torch.strided and theirs.numel():
            atol = tolerance * float(theirs.detach().nan_to_num(0, 0, 0).abs().max()) + 1e-7
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)


@torch.no_grad()
def assert_like_eager(module, eager, *args, tolerance=1e-5):
    """The results agree, and so does what the call has done to its inputs."""
    assert_near(run(module, args), run(eager, args), tolerance)
