"""The values of ``runtime``. It imports no torch, so the command can list them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Final

import msgspec

from pt2kit.errors import quote
from pt2kit.gc_pause import paused_gc

if TYPE_CHECKING:
    from pt2kit.archive.reader import Wanted
    from pt2kit.runtime.graph_runtime import GraphRuntime


class RuntimeChoice(msgspec.Struct, frozen=True, kw_only=True):
    """What one value of ``runtime`` can run, and how."""

    runs: Wanted
    #: The class that runs a program, as its module in this package and its name.
    graph_runtime: str = "graph_runtime.GraphRuntime"

    @property
    def runs_builds(self) -> bool:
        return self.runs != "program"

    def graph_class(self) -> type[GraphRuntime]:
        module, _, name = self.graph_runtime.rpartition(".")
        with paused_gc():  # Else these imports may set off a pass over all of torch's objects.
            return getattr(importlib.import_module(f"pt2kit.runtime.{module}"), name)


RUNTIMES: Final = {
    "python": RuntimeChoice(runs="program"),
    "cpp": RuntimeChoice(runs="program", graph_runtime="cpp.CppRuntime"),
    "fast": RuntimeChoice(runs="program", graph_runtime="fast.FastRuntime"),
    "aoti": RuntimeChoice(runs="build"),
    "native": RuntimeChoice(runs="program", graph_runtime="cpp.CppRuntime"),
    "auto": RuntimeChoice(runs="either"),
}


def runtime_choice(runtime: str) -> RuntimeChoice:
    if not isinstance(runtime, str) or runtime not in RUNTIMES:
        raise ValueError(f"runtime must be one of {tuple(RUNTIMES)}, not {quote(runtime)}")
    return RUNTIMES[runtime]


def wanted_by(runtime: str) -> Wanted:
    """Which models of an archive this runtime can run."""
    return runtime_choice(runtime).runs
