"""What exporting a model needs of torch's internals."""

from __future__ import annotations

import os
import traceback
from typing import Any

import torch

from pt2kit.compat.capabilities import needs_private

_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")


@needs_private
def assert_in_graph(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def line_that_fixed_a_size(error: Exception) -> traceback.FrameSummary | None:
    """Where the model made a dynamic size a constant, which torch refuses only after the trace."""
    for frame, _ in traceback.walk_tb((error.__context__ or error).__traceback__):
        if frame.f_code.co_name not in ("make_constraints", "produce_guards_and_solve_constraints"):
            continue
        shapes: Any = getattr(frame.f_locals.get("fake_mode"), "shape_env", None)
        for symbol, place in getattr(shapes, "replacements_slocs", {}).items():
            line = place.framework_loc
            is_constant = shapes.replacements[symbol].is_number
            if is_constant and isinstance(line, traceback.FrameSummary):
                return None if line.filename.startswith(_TORCH_FOLDER) else line
    return None
