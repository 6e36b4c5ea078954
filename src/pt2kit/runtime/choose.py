"""Which runtime runs a model. Each but the interpreter is imported when it is chosen."""

from __future__ import annotations

from typing import Final

import torch

from pt2kit.archive.reader import Wanted
from pt2kit.checks.program import Checked
from pt2kit.errors import UnsupportedError, warn
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.loading import Loading
from pt2kit.runtime.module import program_module

#: Each value of ``runtime``, to what it can run.
RUNTIMES: Final[dict[str, Wanted]] = {
    "python": "program",
    "aoti": "build",
    "auto": "either",
    "native": "program",
}


def module_of(loading: Loading, runtime: str, model: str | None) -> torch.nn.Module:
    reader = loading.reader
    name = reader.select_one(model, RUNTIMES[runtime])
    if RUNTIMES[runtime] != "program" and name in reader.build_files:
        from pt2kit.runtime.aoti.loader import load_runner

        if runtime == "aoti" or name not in reader.program_names:
            return load_runner(loading, name)
        try:
            runner = load_runner(loading.with_new_memory(), name)
            runner.require_weights()
            return runner
        except UnsupportedError as error:
            problem = f"The program runs in Python, as its compiled code cannot. {error.problem}"
            warn(problem, error.remedy)
    with paused_gc():
        checked = loading.program(name, samples=False)
        module = (_native_module if runtime == "native" else _python_module)(checked, loading)
    loading.memory.finish()
    return module


def _python_module(checked: Checked, loading: Loading) -> torch.nn.Module:
    module = program_module(checked, loading)
    if module is None:
        from pt2kit.fx.decode.program import decode_program

        module = decode_program(checked, loading).module()
        vars(module).setdefault("runtime", "python")
    return module


def _native_module(checked: Checked, loading: Loading) -> torch.nn.Module:
    from pt2kit.runtime.native import RUN_IN_PYTHON, NativeGraph, require_native_runtime

    require_native_runtime()
    module = program_module(checked, loading, NativeGraph)
    if module is None:
        raise UnsupportedError(
            f"{checked.model.where}: has fake weights, or guards on a container of a custom class, "
            "which only torch's own module can run.",
            RUN_IN_PYTHON,
        )
    module.runtime = "native"
    return module
