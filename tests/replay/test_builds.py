"""Examples with compiled code, and on the C++ runtime."""

import hashlib
import io
from unittest import mock

import compiled_models as compiled
import pytest
import torch
from cli.shell import command, error_of
from replay.models import exported, file_of
from support import export

import pt2kit
from pt2kit import errors

pytestmark = compiled.needs_compiler


def test_a_build_with_state_replays_its_programs_examples():
    calls = [pt2kit.Example(*compiled.net_inputs(rows)) for rows in (3, 9, 4)]
    pt2kit.record(compiled.net_package(), f := io.BytesIO(), calls)
    report = pt2kit.check(f, runtime="aoti")
    assert report and report.checked_with["runtime"] == "aoti"
    assert [output.name for output in report.outputs if output.example == 2] == [
        *("output['y']", "output['calls']", "output['rows']", "input 1 after the call")
    ]
    assert [one.example for one in report.state] == [0, 1, 2]
    found = pt2kit.compare(f, runtime=("python", "aoti"), page=(page := io.BytesIO()))
    assert found and not found.layers and "only its outputs" in found.notes[0]
    assert page.getvalue().count(b'"error":"') == 3


def test_a_build_alone_is_recorded_and_run_only_when_asked_for(tmp_path):
    path, x = compiled.head_package(), torch.ones(3, compiled.WIDTH)
    assert "with --runtime aoti" in error_of("record", path, "-o", tmp_path / "out.pt2")
    pt2kit.record(path, f := io.BytesIO(), [(x,)], runtime="aoti")
    assert "with --runtime aoti" in error_of("check", "-", stdin=f.getvalue())
    command("check", "-", "--runtime", "aoti", stdin=f.getvalue())
    for seed, is_ok in ((0, True), (1, False)):
        program = file_of(compiled.export_head(compiled.Net(seed)))
        assert pt2kit.compare(program, f, runtime=("python", "aoti")).ok is is_ok


def test_no_native_code_is_loaded_from_another_file():
    data = compiled.net_package().read_bytes()
    assert pt2kit.aoti_load_package(io.BytesIO(data), sha256=hashlib.sha256(data).hexdigest())
    with mock.patch("pt2kit.runtime.aoti.cache.Library.load") as load:
        with pytest.raises(errors.WrongFileError):
            pt2kit.aoti_load_package(compiled.net_package(), sha256="0" * 64)
        load.assert_not_called()


def test_a_build_that_gives_other_answers_is_not_written(tmp_path):
    """Compiled code draws its random numbers in a way of its own."""
    program = export(lambda m, x: x + torch.rand(8), torch.ones(8))
    options = {"package_path": (path := tmp_path / "a.pt2"), "inductor_configs": compiled.QUICK}
    with pytest.raises(errors.MismatchError, match="output of example 0.*fallback_random"):
        pt2kit.aoti_compile_and_package(program, examples=True, **options)
    assert not path.exists()
    options |= {"examples": True, "tolerances": (0, 1), "include_program": False}
    pt2kit.aoti_compile_and_package(program, **options)
    assert 0 < pt2kit.check(path, runtime="aoti").outputs[0].error < 1


def test_a_bad_example_is_refused_before_compiling():
    with mock.patch("pt2kit.runtime.aoti.compile.compile_program") as compile_program:
        with pytest.raises(errors.InputError, match="does not fit"):
            pt2kit.aoti_compile_and_package(exported(), examples=[(torch.ones(1),)])
        compile_program.assert_not_called()


def test_package_aoti_records_the_builds_own_answers(tmp_path):
    files = compiled.files_of(compiled.bound_package(), tmp_path / "files")
    compiled.torchbind_library.load_library()
    with pytest.raises(pt2kit.Pt2Error, match="no sample inputs"):
        pt2kit.package_aoti(io.BytesIO(), files, examples=True)
    f = pt2kit.package_aoti(io.BytesIO(), files, examples=[(torch.ones(2, 16),)])
    assert pt2kit.check(f, runtime="aoti")


@pytest.mark.parametrize("runtime", ["cpp", "native"])
def test_the_runtimes_in_cpp(runtime):
    f = file_of(exported(), examples=True)
    report = pt2kit.check(f, runtime=runtime)
    assert report and report.checked_with["runtime"] == "cpp"
    assert pt2kit.compare(f, runtime=("python", runtime))
