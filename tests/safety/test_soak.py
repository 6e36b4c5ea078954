"""A service that loads, calls, updates and drops models from threads neither grows nor errs.

Each case has a process of its own, so that nothing else moves the figures.
"""

import ctypes
import gc
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compiled_models import (
    WIDTH,
    Head,
    Net,
    export_head,
    files_of,
    head_package,
    needs_compiler,
    net_package,
    packaged,
)
from runtime.aoti.watched import Watched, X, inside_package
from support import run_python

import pt2kit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
THREADS, WARM_UP = 4, 40


def one(runtime, **options):
    return lambda path: pt2kit.load_module(path, runtime, **options)


def second_session(runtime, **options):
    return lambda path: pt2kit.load_modules(path, runtime, **options).new_session()["model"]


def runner(**options):
    return lambda path: pt2kit.aoti_load_package(path, **options)


#: The form of the package, and how it is loaded.
CASES = {
    "python": ("program", one("python")),
    "python, mmap, session": ("program", second_session("python", mmap=True)),
    "cpp": ("program", one("cpp")),
    "cpp, mmap, session": ("program", second_session("cpp", mmap=True)),
    "fast": ("program", one("fast")),
    "fast, mmap, session": ("program", second_session("fast", mmap=True)),
    "aoti": ("default", one("aoti")),
    "aoti, mmap, session": ("default", second_session("aoti", mmap=True)),
    "aoti, shared": ("shared", one("aoti")),
    "aoti, shared, mmap": ("shared", one("aoti", mmap=True)),
    "runner": ("default", runner()),
    "runner, mmap": ("default", runner(mmap=True)),
    "runner, pickled": ("pickled", runner()),
    "runner, pickled, mmap": ("pickled", runner(mmap=True)),
    "runner, in the library": ("inside", runner()),
    "load_pt2, mmap": ("default", lambda f: pt2kit.load_pt2(f, mmap=True).aoti_runners["model"]),
}


def package_for(form, folder):
    kept = {"default": net_package, "pickled": head_package, "inside": inside_package}
    if form in kept:
        return kept[form]()
    files = files_of(head_package(), folder / "head") if form == "shared" else None
    options = {"aoti_files": files, "share_weights": form == "shared"}
    return packaged(folder / "a.pt2", exported_programs=export_head(Net()), **options)


def eager(form, seed):
    """A model with that seed, and how to get one tensor from it or from its package."""
    x = torch.ones(5, WIDTH)
    if form == "default":
        options = {"times": 2, "shift": torch.ones(3)}
        return Net(seed), lambda module: module(x, torch.ones(4, 2), options=options)["y"]
    if form == "inside":
        del (model := Watched(seed)).unused
        return model, lambda module: module(X)[0]
    return Head(Net(seed)), lambda module: module(x)


def usage():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc keeps freed pages for a while.
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    files = [line for line in Path("/proc/self/maps").read_text().splitlines() if " /" in line]
    return resident / 2**20, len(os.listdir("/proc/self/fd")), len(files)


def soak(case, path, cycles):
    """The MiB, descriptors and mappings of files that the cycles add."""
    form, load = CASES[case]
    models = [eager(form, seed) for seed in range(3)]
    states, call = [model.state_dict() for model, _ in models], models[0][1]
    wanted = [call(model).detach() for model, _ in models]

    @torch.no_grad()
    def cycle(number):
        module = load(path)
        torch.testing.assert_close(call(module), wanted[0])
        for seed in (1, 2):
            state = {name: tensor.clone() for name, tensor in states[seed].items()}
            is_lent = (number + seed) % 4 < 2
            if isinstance(module, pt2kit.CompiledModel) and number % 3:
                module.load_constants(state, check_full_update=True, user_managed=is_lent)
            else:
                module.load_state_dict(state, assign=is_lent)
            torch.testing.assert_close(call(module), wanted[seed])

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(cycle, range(WARM_UP)))
        before = usage()
        list(threads.map(cycle, range(cycles)))
        return [after - first for first, after in zip(before, usage(), strict=True)]


def growth(case, cycles, folder, monkeypatch):
    if not case.startswith(("cpp", "fast")):
        monkeypatch.setenv("PT2KIT_CACHE", str(folder / "cache"))
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from safety.test_soak import soak
        print(soak(sys.argv[2], sys.argv[3], int(sys.argv[4])))
    """
    path = package_for(CASES[case][0], folder)
    output = run_python(code, Path(__file__).parents[1], case, path, str(cycles))
    mebibytes, descriptors, mappings = json.loads(output.splitlines()[-1])
    print(f"\n{case}: {mebibytes:.1f} MiB, {descriptors} descriptors, {mappings} mappings")
    assert (descriptors, mappings) == (0, 0)
    return mebibytes


def marked(cases):
    compiles = {
        case for case in cases if CASES[case][0] != "program" or not case.startswith("python")
    }
    return [pytest.param(case, marks=[needs_compiler] * (case in compiles)) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize("case", marked(CASES))
def test_a_thousand_cycles(case, tmp_path, monkeypatch):
    assert growth(case, 1000, tmp_path, monkeypatch) < 16


@pytest.mark.parametrize("case", marked(["python, mmap, session", "cpp", "aoti, mmap, session"]))
def test_a_few_cycles(case, tmp_path, monkeypatch):
    """Keeping one set of weights in each would add 15 MiB."""
    assert growth(case, 60, tmp_path, monkeypatch) < 8
