"""The steps from live programs to a writer, which every call that saves shares."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from pt2kit.archive import paths
from pt2kit.archive.paths import check_model_name
from pt2kit.archive.writer import Writer
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.checks.program import Checked
from pt2kit.compat import running_release
from pt2kit.container import Buffer, File
from pt2kit.container.identity import refuse_same_file
from pt2kit.errors import Remedy, UnsupportedError, quote, warn
from pt2kit.objects.trust import trust_needs
from pt2kit.versions.releases import find_release


def new_writer(
    target: str | None, extra_files: object, protocol: int = 2, executorch_files: object = None
) -> Writer:
    release = running_release() if target is None else find_release(target)
    writer = Writer(release, is_explicit=target is not None, protocol=protocol)
    writer.add_extra_files(_mapping("extra_files", extra_files))
    for name, content in _mapping("executorch_files", executorch_files).items():
        if isinstance(content, str | os.PathLike):
            raise TypeError(f"executorch_files[{name!r}] must be a file's bytes, not its path")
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


def portable_programs(programs: Mapping[str, Checked]) -> dict[str, Checked]:
    """Those that can be stored beside their builds. A build has its kernels inside it."""
    portable = {}
    for name, checked in programs.items():
        try:
            refuse_process_indices(checked)
            portable[name] = checked
        except UnsupportedError as error:
            remedy = Remedy(
                "Pass {include_program} to say that this is meant.", include_program=False
            )
            warn(f"Only the build is stored, without its program. {error.problem}", remedy)
    return portable


def refuse_overwriting_builds(f: File, aoti_files: object) -> None:
    for files in aoti_files.values() if isinstance(aoti_files, Mapping) else [aoti_files]:
        for file in files if isinstance(files, list | tuple) else ():
            refuse_same_file(f, file, "the compiled file")


def warn_of_loading(writer: Writer, programs: Mapping[str, Checked]) -> None:
    """Say what whoever loads the archive will have to do."""
    names = sorted({name for checked in programs.values() for name in trust_needs(checked)})
    if names:
        remedy = Remedy("Pass {trust} when loading.", trust=set(names))
        warn(f"Loading this archive will need trust in {', '.join(map(repr, names))}.", remedy)
    if writer.manifest.programs or not writer.pickled_weights:  # Else stock torch shares it too.
        for group in writer.manifest.sharing or ():
            warn(
                f"The models {quote(group, 400)} share state, and torch will not share it.",
                "Load them with pt2kit.load_modules.",
            )
