"""Builds for another machine, the choice of a runtime, and the cache of extracted code."""

import json
import subprocess
import sys
import warnings

import pytest
from compiled_models import (
    Net,
    assert_runs_like,
    edited,
    export_net,
    needs_compiler,
    net_package,
)
from support import run_python

import pt2kit
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.runtime.aoti import host

pytestmark = needs_compiler


def built_for(metadata=(), source=bytes, **origin):
    def change(files, manifest):
        manifest["builds"]["model"]["origin"].update(origin)
        for name in files:
            if name.endswith("_metadata.json"):
                files[name] = json.dumps(json.loads(files[name]) | dict(metadata))
            elif name.endswith(".cpp"):
                files[name] = source(files[name])

    return edited(net_package(), change)


MISFITS = {
    "compiled by torch '2.5.0'": {"torch_version": "2.5.0"},
    "lacks.*avx1024": {"cpu_features": ["avx1024"]},
    "lacks.*amx_future": {"metadata": {"AOTI_CPU_ISA": "AMX_FUTURE"}},
    "compiled for '.* s390x'": {"metadata": {"AOTI_MACHINE": "s390x"}},
    "compiled for 'sunos5": {"metadata": {"AOTI_PLATFORM": "sunos5"}},
    "device 'mtia'": {"metadata": {"AOTI_DEVICE_KEY": "mtia"}},
}


@pytest.mark.parametrize("reason", MISFITS)
def test_a_misfit_is_refused_before_its_code_is_touched(reason, cache):
    with pytest.raises(UnsupportedError, match=reason):
        pt2kit.aoti_load_package(built_for(**MISFITS[reason]))
    with pytest.warns(pt2kit.Pt2Warning, match=reason):
        module = pt2kit.load_module(built_for(**MISFITS[reason]), "auto")
    assert module.runtime == "python" and not cache.exists()
    assert_runs_like(module, Net())


@pytest.mark.parametrize(
    "load",
    [
        pt2kit.aoti_load_package,
        pt2kit.load_package,
        lambda f, **options: pt2kit.load_pt2(f, **options).aoti_runners["model"],
        lambda f, **options: pt2kit.load_module(f, "aoti", **options),
        lambda f, **options: pt2kit.load_modules(f, "aoti", **options).new_session()["model"],
    ],
)
def test_the_caller_can_overrule_the_check(load):
    origin = {"torch_version": "2.5.0", "cpu_features": ["avx1024"]}
    with pytest.raises(UnsupportedError, match="pass ignore_machine=True"):
        load(built_for(**origin))
    assert_runs_like(load(built_for(**origin), ignore_machine=True), Net())


@pytest.mark.parametrize(
    ("feature", "change"),
    [
        ("amx_tile", lambda source: source + b"AMXState amx_state;"),
        ("sse4a", lambda source: source.replace(b"cmd\n// ", b"cmd\n// clang-")),
    ],
)
def test_a_feature_of_the_compiling_cpu_counts_only_if_the_code_may_use_it(
    feature, change, monkeypatch
):
    monkeypatch.setattr(host, "cpu_features", lambda: {"sse2"})
    assert_runs_like(pt2kit.aoti_load_package(built_for(cpu_features=[feature])), Net())
    with pytest.raises(UnsupportedError, match=f"lacks.*{feature}"):
        pt2kit.aoti_load_package(built_for(source=change, cpu_features=[feature]))


@pytest.mark.parametrize("runtime", ["aoti", "auto"])
def test_a_build_that_fits_is_used(runtime):
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        module = pt2kit.load_module(net_package(), runtime)
    assert module.runtime == "aoti"
    assert_runs_like(module, Net())


def test_an_archive_without_a_build(tmp_path):
    pt2kit.save(export_net(Net()), path := tmp_path / "a.pt2")
    assert pt2kit.load_module(path, "auto").runtime == "python"
    with pytest.raises(pt2kit.Pt2Error, match="holds no compiled code"):
        pt2kit.load_module(path, "aoti")
    with pytest.raises(ValueError, match="runtime must be one of"):
        pt2kit.load_module(path, "quick")


def test_no_code_is_loaded_unless_it_is_asked_for(cache):
    pt2kit.load(net_package())
    pt2kit.load_pt2(net_package())
    assert pt2kit.load_module(net_package()).runtime == "python"
    assert not cache.exists()


def test_a_replaced_library_is_noticed():
    def change(files, _):
        files[next(name for name in files if name.endswith(".so"))] += b"\0"

    with pytest.raises(CorruptArchiveError, match="code was changed"):
        pt2kit.aoti_load_package(edited(net_package(), change))


CALL = """
import sys, torch, pt2kit
runner, options = pt2kit.aoti_load_package(sys.argv[1]), {"times": 2, "shift": torch.ones(3)}
assert runner(torch.ones(5, 256), torch.ones(4, 2), options=options)["rows"] == 5
print("torch._inductor" in sys.modules)
"""


def test_processes_without_a_compiler_fill_one_private_entry_at_once(cache, monkeypatch):
    command = [sys.executable, "-c", CALL, net_package()]
    monkeypatch.setenv("PATH", "")
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [child.communicate()[0] for child in children] == ["False\n"] * 3
    assert len({entry.stem for entry in cache.iterdir()}) == 1
    assert not cache.stat().st_mode & 0o077


def test_a_damaged_entry_is_mended(cache):
    run_python(CALL, net_package())
    for file in cache.rglob("*"):
        if file.is_file():
            file.write_bytes(bytes(file.stat().st_size))
    assert_runs_like(pt2kit.aoti_load_package(net_package()), Net())


def test_a_cache_that_others_can_change_is_not_used(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    with pytest.warns(pt2kit.Pt2Warning, match="other users can change"):
        assert_runs_like(pt2kit.aoti_load_package(net_package()), Net())
    assert not list(cache.iterdir())
