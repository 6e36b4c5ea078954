"""Exporting, under the name that newer torch releases have dropped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram


def export_for_training(
    mod: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """Export the training graph, which keeps in-place and composite operators as they are.

    `mod`, `args`, `kwargs`, `dynamic_shapes`, `strict`, `preserve_module_call_signature` and
    `prefer_deferred_runtime_asserts_over_guards` are those of ``torch.export.export``.
    """
    return torch.export.export(
        mod,
        args,
        kwargs,
        dynamic_shapes=dynamic_shapes,
        strict=strict,
        preserve_module_call_signature=preserve_module_call_signature,
        prefer_deferred_runtime_asserts_over_guards=prefer_deferred_runtime_asserts_over_guards,
    )
