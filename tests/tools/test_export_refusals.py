"""An export never silently lacks weights."""

import io

import pytest
from compiled_models import bound_package, needs_compiler
from safetensors.torch import load
from support import mlp, saved

import pt2kit


@needs_compiler
def test_a_build_whose_weights_are_inside_its_code_is_not_left_out():
    program = mlp()
    sources = {"program": io.BytesIO(saved(program)), "build": bound_package()}
    pt2kit.merge(sources, both := io.BytesIO(), trust=True)
    with pytest.raises(pt2kit.Pt2Error, match="'build' lists no weights.*model="):
        pt2kit.export_weights(both, io.BytesIO())
    pt2kit.export_weights(both, out := io.BytesIO(), model="program")
    assert load(out.getvalue()).keys() == program.state_dict.keys()
