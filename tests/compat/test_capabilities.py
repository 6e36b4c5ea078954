"""A torch that lacks one of the private names still saves and loads, or gives one clear error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import mlp, run_python

import pt2kit
from pt2kit.compat.capabilities import TorchChangedError, needs_private
from pt2kit.compat.eager import apply_to_weights
from pt2kit.compat.pytrees import pytree

#: Those that have a public route, on the way of the model that is tried.
SHORTCUTS = """_ _FrameAction _LazyGraphModule _Namespace _PyTreeCodeGen _PyTreeInfo _assert
    _are_functorch_transforms_active _copy_attr _find_nodes_lookup_table _graph_namespace _len
    _has_symbolic_sizes_strides _op _python_code _root _target_to_str torch.fx._lazy_graph_module"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_private_name_can_be_taken_away():
    folder = Path(__file__).parent
    path = os.pathsep.join([str(folder.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, folder / "renaming.py"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    worked, refused, faults = set(), set(), []
    for name, outcomes, warnings in map(json.loads, output.splitlines()):
        errors = list(filter(None, outcomes.values()))
        messages = [*warnings, *(message for _, message in errors)]
        is_clear = all("UnsupportedError" in classes for classes, _ in errors)
        is_named = all(f"{name}_gone" in text and "Upgrade pt2kit" in text for text in messages)
        if not is_clear or not is_named or len(warnings) > 1:
            faults.append((name, outcomes, warnings))
        if messages:
            (refused if errors else worked).add(name)
    assert not faults, "\n".join(map(str, faults))
    assert worked >= set(SHORTCUTS.split()) and {"_cdata", "_guards_code"} <= refused


def test_a_name_that_torch_really_lacks(tmp_path):
    pt2kit.save(mlp(), tmp_path / "a.pt2")
    code = """
        import sys, warnings, torch, pt2kit

        # torch's own modules need these names, so they are imported first.
        shapes = ({0: torch.export.Dim("batch")},)
        torch.export.export(torch.nn.ReLU(), (torch.ones(2),), dynamic_shapes=shapes).module()
        del torch.fx.graph._PyTreeInfo
        kept = vars(torch._subclasses.fake_tensor).pop("FakeTensorMode")
        try:
            pt2kit.load(sys.argv[1])
        except pt2kit.Pt2Error as error:
            print(error)
        torch._subclasses.fake_tensor.FakeTensorMode = kept
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert pt2kit.load(sys.argv[1]).module()(torch.ones(3, 4)).shape == (3, 2)
        print(*(one.message for one in caught if one.category is pt2kit.Pt2Warning), sep="\\n")
        """
    refusal, warning = run_python(code, tmp_path / "a.pt2").splitlines()
    assert "'FakeTensorMode'" in refusal and "Upgrade pt2kit" in refusal
    assert "'_PyTreeInfo'" in warning and "public route" in warning


def test_a_function_that_takes_other_arguments_is_named(monkeypatch):
    monkeypatch.setattr("torch.nn.Module._apply", lambda: None)
    with pytest.raises(TorchChangedError, match="takes 0 positional arguments"):
        apply_to_weights(mlp().module(), lambda tensor: tensor)
    with pytest.raises(TorchChangedError, match="_pytree has no attribute 'tree_gone'"):
        pytree.tree_gone()


@pytest.mark.parametrize("error", [AttributeError, ImportError, TypeError])
def test_an_error_of_the_callers_own_code_is_not_blamed_on_torch(error):
    def fail():
        raise error("the caller's")

    with pytest.raises(error, match="the caller's"):
        needs_private(fail)()
