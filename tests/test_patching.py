"""`patch_torch`, through torch's own calls."""

import hashlib
import io
import logging
import threading
import zipfile

import pytest
import torch
from compiled_models import (
    QUICK,
    Head,
    Net,
    export_head,
    files_of,
    needs_compiler,
    net_inputs,
    net_package,
)
from same_module import is_ours
from support import export, members, mlp, run_python, saved, stock_saved

import pt2kit
from pt2kit.errors import CorruptArchiveError, UnsupportedError

X = torch.randn(5, 4)


def test_every_call_is_replaced_whenever_it_is_imported_and_then_restored():
    code = """
        import sys, torch, pt2kit
        from torch.export import load

        def calls():
            import torch._inductor.package as builds
            from torch.export.pt2_archive import _package as programs

            return [
                *(load, torch.export.load, torch.export.save),
                *(programs.load_pt2, programs.package_pt2),
                *(torch._inductor.aoti_load_package, torch._inductor.aoti_compile_and_package),
                *(builds.load_package, builds.package_aoti, builds.package.load_pt2),
            ]

        def owners():
            return {call.__globals__["__name__"].partition(".")[0] for call in calls()}

        with pt2kit.patch_torch():
            assert not {"sympy", "torch._dynamo", "torch.export.pt2_archive"} & set(sys.modules)
            print(owners())
        print(owners())
        patch = pt2kit.patch_torch()
        print(owners())
        patch.undo()
        patch.undo()
        print(owners())
        """
    assert run_python(code).split() == ["{'pt2kit'}", "{'torch'}"] * 2


def test_a_save_is_ours_and_a_load_gets_the_options(tmp_path):
    program, extra = mlp(), {"note": ""}
    with pt2kit.patch_torch(map_location="meta"):
        assert torch.export.save(program, tmp_path / "a.pt2", extra_files={"note": "hi"}) is None
        loaded = torch.export.load(tmp_path / "a.pt2", extra_files=extra)
    assert loaded.state_dict["0.weight"].is_meta and extra == {"note": "hi"}
    assert (tmp_path / "a.pt2").read_bytes() == saved(program, extra_files={"note": "hi"})
    assert torch.export.load(tmp_path / "a.pt2").module()(X).equal(program.module()(X))


def test_patches_nest_and_end_in_any_order():
    def device():
        return torch.export.load(io.BytesIO(data)).state_dict["0.bias"].device.type

    data, original = stock_saved(mlp()), torch.export.load
    outer, inner = pt2kit.patch_torch(), pt2kit.patch_torch(map_location="meta")
    kept = torch.export.load
    with outer, inner:
        assert device() == "meta"
        outer.undo()
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(device()))).start()
        thread.join()
        assert seen == ["meta"]
    assert torch.export.load is original and device() == "cpu"
    assert not is_ours(kept(io.BytesIO(data)).module())


def test_an_error_ends_the_block_and_the_patch():
    original = torch.export.save
    with pytest.raises(KeyError), pt2kit.patch_torch():
        raise KeyError
    with pytest.raises(TypeError, match="no option 'nmap'"):
        pt2kit.patch_torch(nmap=True)
    assert torch.export.save is original


@pytest.mark.parametrize(
    "option", [{"sha256": "zz"}, {"map_location": "nonsense"}, {"trust": 3}, {"limits": 3}]
)
def test_a_bad_option_is_refused_at_once(option):
    original = torch.export.load
    with pytest.raises((TypeError, ValueError)):
        pt2kit.patch_torch(**option)
    assert torch.export.load is original


def test_an_inner_patch_keeps_the_digest_of_an_outer_one():
    data = saved(mlp())
    with pt2kit.patch_torch(sha256="0" * 64), pt2kit.patch_torch(mmap=True):
        with pytest.raises(pt2kit.errors.WrongFileError):
            torch.export.load(io.BytesIO(data))
        with pt2kit.patch_torch(sha256=hashlib.sha256(data).hexdigest()):
            assert torch.export.load(io.BytesIO(data)).module()(X).equal(mlp().module()(X))


def test_torchs_conventions_win(tmp_path):
    several = saved({"first": mlp(1), "model": mlp(2)}, extra_files={"note": "hi"})
    with pt2kit.patch_torch():
        from torch.export.pt2_archive._package import PT2ArchiveContents, load_pt2, package_pt2

        empty = {}
        program = torch.export.load(io.BytesIO(several), extra_files=empty)
        assert program.module()(X).equal(mlp(2).module()(X)) and not empty
        contents = load_pt2(io.BytesIO(several))
        assert list(contents.exported_programs) == ["first", "model"]
        assert type(contents) is PT2ArchiveContents
        path = package_pt2(tmp_path / "a.pt2", exported_programs={"other": program})
        assert path == str(tmp_path / "a.pt2")
        with pytest.raises(pt2kit.Pt2Error, match="other.*go to pt2kit.patch_torch"):
            torch.export.load(path)
        with pytest.raises(TypeError):
            torch.export.load(path, mmap=True)
    with pt2kit.patch_torch(model="other"):
        assert torch.export.load(path).module()(X).equal(program.module()(X))


def test_no_saved_file_needs_pt2kit(tmp_path, caplog):
    program = export(lambda _, x: {(1, 2): x + 1}, X)
    with pytest.warns(pt2kit.Pt2Warning, match="only with pt2kit"):
        pt2kit.save(program, io.BytesIO())
    with pt2kit.patch_torch(), pytest.raises(UnsupportedError):
        torch.export.save(program, tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir()) and "refused torch's save()" in caplog.text


def test_a_refusal_is_logged_for_callers_that_swallow_it(caplog):
    data = bytearray(saved(mlp()))
    data[data.index(members(bytes(data))["data/weights/weight_0"])] ^= 1
    with pt2kit.patch_torch(), pytest.raises(CorruptArchiveError) as caught:
        torch.export.load(io.BytesIO(data))
    (record,) = [record for record in caplog.records if record.name == "pt2kit"]
    assert record.levelno == logging.ERROR and str(caught.value) in record.getMessage()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_that_torch_would_run_is_not_run(tmp_path):
    files, pickled, sign = members(stock_saved(mlp())), io.BytesIO(), tmp_path / "ran"
    torch.save(((Payload(sign),), {}), pickled)
    with zipfile.ZipFile(tmp_path / "a.pt2", "w") as archive:
        for name, content in (files | {"data/sample_inputs/model.pt": pickled.getvalue()}).items():
            archive.writestr(f"archive/{name}", content)
    with pt2kit.patch_torch(), pytest.warns(pt2kit.Pt2Warning, match="sample inputs"):
        torch.export.load(tmp_path / "a.pt2")
    assert not sign.exists()


@needs_compiler
def test_builds_load_and_package_through_it(tmp_path):
    from torch._inductor import package

    args, kwargs = net_inputs()
    want = Net()(*net_inputs()[0], **kwargs)
    with pt2kit.patch_torch(mmap=True):
        runner = torch._inductor.aoti_load_package(net_package())
        assert isinstance(runner, pt2kit.CompiledModel)
        torch.testing.assert_close(runner(*args, **kwargs), want)
        path = torch._inductor.aoti_compile_and_package(
            export_head(Net()), package_path=tmp_path / "a.pt2", inductor_configs=dict(QUICK)
        )
        renamed = package.package_aoti(tmp_path / "b.pt2", {"head": files_of(path, tmp_path / "f")})
        ours = package.load_package(renamed, "head")
    assert path == str(tmp_path / "a.pt2")
    assert "models/model.json" not in members((tmp_path / "a.pt2").read_bytes())
    x = torch.randn(3, 256)
    for loaded in (
        ours,
        torch._inductor.aoti_load_package(path),
        package.load_package(renamed, "head"),
    ):
        torch.testing.assert_close(loaded(x), Head(Net())(x))
