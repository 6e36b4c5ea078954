"""Each kind of script converts, and agrees at sizes and on data that the converter never saw."""

import copy

import pytest
import torch
from cpp.building import HAS_CMAKE
from cpp.c_api import module_of
from torch.utils._pytree import tree_leaves
from torchscript.scripts import CASES, save

import pt2kit


@pytest.mark.filterwarnings("error::pt2kit.Pt2Warning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_script_converts_and_agrees(case, tmp_path):
    save(case, source := tmp_path / "a.pt")
    pt2kit.convert(source, path := tmp_path / "a.pt2", inputs=list(map(case.call, case.given)))
    script = torch.jit.load(source)
    module = pt2kit.load_module(path)
    modules = [module, module_of(path)] if HAS_CMAKE else [module]
    for call in map(case.call, case.tried):
        answers = [tree_leaves(one(*copy.deepcopy(call))) for one in modules]
        expected = [tree_leaves(script(*call))] * len(modules)
        torch.testing.assert_close(answers, expected, rtol=1e-4, atol=1e-5)
    assert module.state_dict().keys() == script.state_dict().keys()
    assert pt2kit.check(path).ok
