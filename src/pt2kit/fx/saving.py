"""The steps from live programs to a writer, which every call that saves shares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from pt2kit.archive import paths
from pt2kit.archive.paths import check_model_name
from pt2kit.archive.writer import Writer
from pt2kit.compat import running_release
from pt2kit.container import Buffer
from pt2kit.errors import quote
from pt2kit.versions.releases import find_release


def new_writer(
    target: str | None, extra_files: object, protocol: int = 2, executorch_files: object = None
) -> Writer:
    release = running_release() if target is None else find_release(target)
    writer = Writer(release, is_explicit=target is not None, protocol=protocol)
    writer.add_extra_files(_mapping("extra_files", extra_files))
    for name, content in _mapping("executorch_files", executorch_files).items():
        writer.add_file(paths.EXECUTORCH + name, Buffer(content))
    return writer


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {quote(value)}")
    return value or {}


def programs_by_name(programs: object) -> Mapping[str, ExportedProgram]:
    if isinstance(programs, ExportedProgram):
        return {paths.DEFAULT_MODEL: programs}
    if programs is not None and not isinstance(programs, Mapping):
        raise TypeError(not_a_program("exported_programs", programs))
    for name, program in (programs or {}).items():
        check_model_name(name)
        if not isinstance(program, ExportedProgram):
            raise TypeError(not_a_program(f"exported_programs[{name!r}]", program))
    return programs or {}


def not_a_program(name: str, value: object) -> str:
    remedy = (
        "Export it first, with torch.export.export(module, example_args)"
        if isinstance(value, torch.nn.Module)
        else "The program comes first and the file second in save(ep, f)"
    )
    return f"{name} must be an ExportedProgram, not {type(value).__name__}. {remedy}"
