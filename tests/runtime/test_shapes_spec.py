"""The names and the ranges of sizes that were declared with a `ShapesSpec`."""

import io

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake
from support import TORCH, round_trip, saved

import pt2kit
from pt2kit.errors import InputError

pytestmark = pytest.mark.skipif(TORCH < (2, 14), reason="needs ShapesSpec")


class Sums(torch.nn.Module):
    def forward(self, x, y, n):
        return x.sum() + y.sum() + n


def inputs(batch=4, length=3, doubled=6, n=3):
    return torch.ones(batch, length, 5), torch.ones(batch, doubled), n


@pytest.fixture(scope="module", params=[False, True], ids=["non-strict", "strict"])
def program(request):
    from torch.fx.experimental import dynamic_spec as spec

    batch = spec.ShapeVar("batch", min=2, max=8)
    length = spec.ShapeVar("length")
    parameters = {
        "x": spec.TensorSpec([batch, length, spec.ShapeVar()]),
        "y": spec.TensorSpec([batch, 2 * length]),
        "n": spec.IntVar("count", min=1, max=9),
    }
    shapes = spec.ShapesSpec(spec.ParamsSpec(parameters))
    return torch.export.export(Sums(), inputs(), dynamic_shapes=shapes, strict=request.param)


def test_the_names_are_kept(program):
    loaded = round_trip(program)
    for candidate in (loaded, round_trip(loaded)):
        assert set(candidate.graph_module.meta["dim_names"].values()) == {
            "batch",
            "length",
            "count",
        }


@pytest.mark.parametrize("is_stored", [False, pytest.param(True, marks=needs_cmake)])
def test_the_ranges_are_checked_by_name(program, is_stored, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(saved(program, cpp=True))
    module = c_api.module_of(path) if is_stored else pt2kit.load_module(path)
    for args in (inputs(batch=2), inputs(length=0, doubled=0), inputs(n=1)):
        assert module(*args).equal(Sums()(*args))
    for args, message in (
        (inputs(batch=1), "batch must be at least 2"),
        (inputs(batch=9), "batch must be at most 8"),
        (inputs(doubled=7), r"not of the form 2\*length"),
        (inputs(n=0), "count must be at least 1"),
        (inputs(n=10), "count must be at most 9"),
    ):
        with pytest.raises((InputError, c_api.Failed), match=message):
            module(*args)
    assert pt2kit.verify(io.BytesIO(path.read_bytes()), strict=True)


def test_a_broken_assumption_names_the_input():
    from torch.fx.experimental import dynamic_spec as spec

    rows = spec.ShapeVar("rows")
    parameters = spec.ParamsSpec({"input": spec.TensorSpec([rows])})
    shapes = spec.ShapesSpec(parameters, assumptions=[rows % 2 == 0])
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=shapes)
    with pytest.raises(InputError, match=r"must satisfy .*input\.shape\[0\]"):
        pt2kit.load_module(io.BytesIO(saved(program)))(torch.ones(3))
