"""A checked graph as a function that the native runtime runs."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import torch
from msgspec.structs import replace

from pt2kit import versions
from pt2kit.archive import paths
from pt2kit.archive.lowering import lower
from pt2kit.archive.model import Model
from pt2kit.archive.needs import find_needs
from pt2kit.archive.writer import Writer
from pt2kit.bridge import compat_aoti
from pt2kit.bridge.arguments import Calls
from pt2kit.bridge.build import Builder
from pt2kit.bridge.devices import stored_device
from pt2kit.checks import Checked
from pt2kit.errors import Pt2Error, UnsupportedError, quote
from pt2kit.runtime.native.flat import REMEDY, Flat
from pt2kit.runtime.steps import Routine
from pt2kit.schema.program import Program
from pt2kit.schema.unions import graphs_in

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def require_native_runtime() -> None:
    if compat_aoti.native_runner_class() is None:
        raise UnsupportedError(
            f"torch {torch.__version__} has no native runtime: only 2.9, 2.10 and 2.11 ship it. "
            'Install one of those, or use runtime="python" or "aoti".'
        )


class NativeGraph:
    """It takes and returns what a `Routine` of the same graph does."""

    def __init__(self, checked: Checked, builder: Builder) -> None:
        program, self._where = checked.model.program, checked.model.where
        graph, calls = program.graph_module.graph, Calls(checked, builder)
        for inner in graphs_in(graph):
            for node in inner.nodes:
                calls.binding(node)  # The runtime would pass over an argument it does not know.
        flat = Flat(program, lambda saved: stored_device(builder.placement(saved)), self._where)
        self._places, self._runner = flat.places, _load(flat.program, checked)
        self._returns_one = flat.result_count == 1
        self._arrange = Routine(flat.rest, calls)

    def __call__(self, *inputs: Any) -> Any:
        given = [inputs[place] for place in self._places]
        for at, value in enumerate(given):
            if type(value) in _NUMBER_TYPES:
                given[at] = torch.tensor(value, dtype=_NUMBER_TYPES[type(value)], device="cpu")
        try:
            results = self._runner.run_with_flat_inputs_and_outputs(*given)
        except (RuntimeError, IndexError) as error:
            raise Pt2Error(
                f"{self._where}: the native runtime failed: {_problem(error)}. "
                f"The inputs may be wrong, or it may lack a kernel. {REMEDY}"
            ) from error
        # It returns None for no result, and a single one bare.
        return self._arrange(*inputs, *([results] if self._returns_one else results or ()))


def _load(program: Program, checked: Checked) -> Any:
    """The runtime reads only a path, and checks nothing. It is given a file of our own making."""
    model, where = Model(paths.DEFAULT_MODEL, program), checked.model.where
    usage = replace(checked.usage, our_trees=set(), functions={})
    release = versions.nearest_release(torch.__version__)
    lowered = lower(model, usage, release)
    for feature, place in find_needs(model, usage, lowered, release).items():
        raise UnsupportedError(f"{where}: {place}: the native runtime has no {feature}. {REMEDY}")
    writer = Writer(release, is_explicit=False)
    writer.add_model(model, usage)
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        writer.write(path := os.path.join(folder, "graph.pt2"))
        try:
            return compat_aoti.native_runner_class()(path, model.name)
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnsupportedError(
                f"{where}: the native runtime cannot load it: {_problem(error)}. {REMEDY}"
            ) from error


def _problem(error: Exception) -> str:
    return quote(str(error).partition("\nException raised from")[0], 1000)
