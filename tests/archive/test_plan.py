"""Making, keeping and verifying the plan for C++, none of which needs a compiler."""

import io
import zipfile
from pathlib import Path

import pytest
import torch
from cli.shell import command
from safetensors.torch import save_file
from support import assert_same_values, export, members, mlp, rezipped, run_python, saved

import pt2kit
from pt2kit.archive.plan import plan_of
from pt2kit.archive.reader import Reader
from pt2kit.errors import UnsupportedError

PLAN = "pt2kit/plan.msgpack"
X = torch.ones(5, 4)


def rewritten(tool, source, *args, **options):
    tool(source, file := io.BytesIO(), *args, **options)
    assert pt2kit.verify(io.BytesIO(file.getvalue()), strict=True).findings == ()
    return members(file.getvalue())


@pytest.mark.parametrize("target", [None, "2.7", "2.8", "2.9"])
def test_the_plan_is_all_that_is_added(target):
    program = mlp()
    plain, planned = (saved(program, target=target, cpp=cpp) for cpp in (False, True))
    added = members(planned).keys() - members(plain).keys()
    assert {name.rpartition("/")[2] for name in added} == {"plan.msgpack", "plan.msgpack.fast"}
    assert members(plain).items() < members(planned).items()
    assert pt2kit.verify(io.BytesIO(planned), strict=True)
    if target is None:
        assert_same_values(torch.export.load(io.BytesIO(planned)).module()(X), program.module()(X))


def test_converting_needs_no_torch_and_gives_the_plan_of_a_save(tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(saved(program := mlp()))
    code = """
        import sys, pt2kit.cli
        status = pt2kit.cli.main(["convert", "--cpp", sys.argv[1], sys.argv[1]])
        print(status, "torch" in sys.modules)
    """
    assert run_python(code, path) == "0 False"
    assert members(path.read_bytes())[PLAN] == members(saved(program, cpp=True))[PLAN]
    assert "a plan for C++" in command("inspect", path).out


def test_every_tool_keeps_a_plan_true(tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(saved(mlp(), cpp=True))
    save_file(dict(mlp(1).state_dict), tmp_path / "new.safetensors")

    def replace(source, file):
        pt2kit.replace_weights(source, tmp_path / "new.safetensors", file)

    assert PLAN in rewritten(pt2kit.convert, path, strip=True, device="cuda")
    assert PLAN in rewritten(pt2kit.merge, {"a": path, "b": io.BytesIO(saved(mlp(1)))})
    assert PLAN in rewritten(pt2kit.set_extra, path, "settings", {"a": 1})
    assert PLAN in rewritten(pt2kit.record, path)
    assert PLAN in rewritten(replace, path)
    assert not any(PLAN in name for name in rewritten(pt2kit.convert, path, cpp=False))
    assert PLAN not in rewritten(pt2kit.merge, [path], cpp=False)


FROZEN = sorted(Path(__file__).parents[1].glob("frozen/archives/**/plan*.pt2"))


def assert_plan_fails(files, kind="damaged"):
    (finding,) = pt2kit.verify(rezipped(files)).findings
    assert (finding.kind, finding.place) == (kind, PLAN)


def test_verify_fails_a_plan_that_computes_something_else():
    files = members(saved(mlp(), cpp=True))
    assert_plan_fails(files | {PLAN: files[PLAN].replace(b"aten::relu", b"aten::gelu")})
    assert_plan_fails(members(saved(export(lambda m, x: x.sin(), X))) | {PLAN: files[PLAN]})
    assert_plan_fails(members(saved({"model": mlp(), "more": mlp(1)})) | {PLAN: files[PLAN]})
    for garbage in (b"", files[PLAN][:-1], b"\x91\x01"):
        assert_plan_fails(files | {PLAN: garbage})
    assert_plan_fails(files | {PLAN: b"\x91\x02"}, kind="unsupported")


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_the_plan_of_an_earlier_release_passes_unless_it_was_edited(path):
    files = members(path.read_bytes())
    report = pt2kit.verify(path)
    outdated = "earlier pt2kit", f"{PLAN}.fast: is of another pt2kit"
    assert report and all(any(one in warning for one in outdated) for warning in report.warnings)
    assert_plan_fails(files | {PLAN: files[PLAN].replace(b"aten::", b"atem::", 1)})


def test_a_plan_without_todays_checks_gets_a_warning_until_it_is_made_again():
    data = saved(export(lambda m, x: x.view(-1) + torch.zeros(1), X), cpp=True)
    with Reader(io.BytesIO(data)) as reader:
        f = rezipped(members(data) | {PLAN: plan_of(reader, as_traced=True)})
    report = pt2kit.verify(f)
    assert report and "convert --cpp" in report.warnings[0]
    assert pt2kit.verify(f, strict=True).findings[0].place == PLAN
    assert rewritten(pt2kit.convert, f)[PLAN] == members(data)[PLAN]


@pytest.mark.parametrize("target", [None, "2.8"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again_or_unpacked_keeps_its_plan(target, compression, tmp_path):
    shared = mlp()
    data = saved({"prefill": shared, "other": mlp(1), "decode": shared}, cpp=True, target=target)
    path, folder = tmp_path / "again.pt2", tmp_path / "unpacked"
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(path, "w", compression) as new:
        old.extractall(folder)
        for name in sorted(old.namelist()):
            new.writestr(name, old.read(name))
    assert pt2kit.verify(path, strict=True)
    assert PLAN in rewritten(pt2kit.record, path) and PLAN in rewritten(pt2kit.convert, folder)
    assert [finding.kind for finding in pt2kit.verify(folder, strict=True).findings] == [
        "unverified"
    ]
    (plan,) = folder.rglob("plan.msgpack")
    plan.write_bytes(plan.read_bytes().replace(b"aten::relu", b"aten::gelu"))
    assert pt2kit.verify(folder).findings[-1].place == PLAN


def test_the_command_names_its_own_flag_in_a_refusal(tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(saved(export(lambda m, x: (x, 1 << 70), X)))
    error = command("convert", "--cpp", path, path, status=2).err
    assert "output[1]: the C++ runtime has no integers of more" in error and "--no-cpp" in error


def test_an_archive_without_a_program_has_no_plan():
    with pytest.raises(UnsupportedError, match="no exported program"):
        pt2kit.package_pt2(io.BytesIO(), extra_files={"a": "b"}, cpp=True)
