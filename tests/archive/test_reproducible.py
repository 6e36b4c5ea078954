"""The same program gives the same bytes, and a stripped one says nothing of its author."""

import hashlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safety import specimens as s

import pt2kit

TESTS = Path(__file__).parents[1]


def print_digests():
    everywhere = (None, *s.LAYOUTS.values())
    for program, targets in (
        (s.varied(), everywhere),
        (s.varied().run_decompositions(), everywhere),
        (s.load(s.saved(s.varied())).run_decompositions(), [None]),
    ):
        for target in targets:
            data = s.saved(program, target=target, extra_files={"b": "1", "a": {"k": [1]}})
            converted = s.LOADERS["convert"](io.BytesIO(data), strip=True)
            print(hashlib.sha256(data + converted).hexdigest())


def test_another_process_writes_the_same_bytes(tmp_path):
    def digests(seed):
        code = "from archive.test_reproducible import print_digests; print_digests()"
        path = os.pathsep.join([str(TESTS), *sys.path])
        variables = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": path, "TZ": f"UTC+{seed}"}
        (folder := tmp_path / seed).mkdir()
        return subprocess.check_output([sys.executable, "-c", code], env=variables, cwd=folder)

    first = digests("1").split()
    assert len(set(first)) >= 7 and first == digests("2").split()


def test_the_name_of_the_file_does_not_reach_it(tmp_path):
    pt2kit.save(s.small(), tmp_path / "private-name.pt2")
    assert (tmp_path / "private-name.pt2").read_bytes() == s.saved(s.small())


def _stripped_on_saving(program, target):
    return s.saved(program, target=target, strip=True)


def _stripped_later(program, target):
    return s.LOADERS["convert"](io.BytesIO(s.saved(program)), target=target, strip=True)


@pytest.mark.parametrize("strip", [_stripped_on_saving, _stripped_later])
@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_strip_removes_paths_and_samples_and_keeps_the_checks(layout, strip):
    secrets = (Path(s.__file__).name.encode(), s.inputs().numpy().tobytes())
    plain = s.saved(s.varied(), target=s.LAYOUTS[layout])
    assert all(secret in plain for secret in secrets)
    data = strip(s.varied(), s.LAYOUTS[layout])
    assert not any(secret in data for secret in (*secrets, b'.py\\"', b"site-packages"))
    assert s.saved(s.varied(), target=s.LAYOUTS[layout]) == plain
    for module in (s.load(data).module(), pt2kit.load_module(io.BytesIO(data))):
        args, kwargs = s.varied_inputs(8)
        assert torch.equal(module(*args, **kwargs)["sum"], s.Varied()(*args, **kwargs)["sum"])
        with pytest.raises((AssertionError, RuntimeError), match="% 2|Mod|% 8"):
            module(*s.varied_inputs(7)[0], **kwargs)
        with pytest.raises(AssertionError, match="tanh"):
            module(*args[:2], "none", **kwargs)
