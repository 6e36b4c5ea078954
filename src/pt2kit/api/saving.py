"""Writing exported programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram

from pt2kit import versions
from pt2kit.api.options import check_opset_argument, check_progress_argument
from pt2kit.archive import paths
from pt2kit.archive.model import Model, Usage
from pt2kit.archive.strip import strip as strip_model
from pt2kit.archive.writer import Progress, Writer, check_model_name
from pt2kit.bridge.encode_program import ProgramEncoder
from pt2kit.checks import check_model
from pt2kit.collector import paused_collector
from pt2kit.container import Buffer, File
from pt2kit.errors import quote
from pt2kit.limits import UNLIMITED, Trust

F = TypeVar("F", bound=File)


def save(
    ep: ExportedProgram,
    f: File,
    *,
    extra_files: Mapping[str, Any] | None = None,
    opset_version: Mapping[str, int] | None = None,
    pickle_protocol: int = 2,
    target: str | None = None,
    strip: bool = False,
    progress: Progress | None = None,
) -> None:
    """Save one program, as ``torch.export.save`` does. `package_pt2` describes the options."""
    if not isinstance(ep, ExportedProgram):
        raise TypeError(_not_a_program("ep", ep))
    package_pt2(
        f,
        exported_programs=ep,
        extra_files=extra_files,
        opset_version=opset_version,
        pickle_protocol=pickle_protocol,
        target=target,
        strip=strip,
        progress=progress,
    )


def package_pt2(
    f: F,
    *,
    exported_programs: ExportedProgram | Mapping[str, ExportedProgram] | None = None,
    aoti_files: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    extra_files: Mapping[str, Any] | None = None,
    opset_version: Mapping[str, int] | None = None,
    pickle_protocol: int = 2,
    executorch_files: Mapping[str, bytes] | None = None,
    share_weights: bool = False,
    target: str | None = None,
    strip: bool = False,
    progress: Progress | None = None,
) -> F:
    """Write an archive to `f`, a path, a binary file or an fsspec URL, and return `f`.

    Args:
        exported_programs: One program, which is named ``model``, or several by name.
        aoti_files: What ``torch._inductor.aot_compile`` returned, or several such lists by name.
            A build has the name of the program that it was compiled from.
        extra_files: Text, bytes or JSON values by name. Each comes back as it went in.
        opset_version: Versions to record, which ``expected_opset_version`` is checked against.
        share_weights: Store the builds' weights once with the programs', and with each other's.
            Only pt2kit loads such a build.
        target: The torch release that must read the file, such as ``"2.7"``. What it cannot
            read is then an error. By default it is the running release, and that is a warning.
        strip: Leave out stack traces and the values of the sample inputs.
        progress: Called with the bytes written so far and the total.
    """
    if all(part is None for part in (exported_programs, aoti_files, extra_files, executorch_files)):
        raise ValueError("Nothing to save: pass exported_programs, aoti_files or extra_files")
    programs = programs_by_name(exported_programs)
    check_opset_argument("opset_version", opset_version)
    if type(pickle_protocol) is not int or not -1 <= pickle_protocol <= 5:
        raise ValueError(f"pickle_protocol must be from 0 to 5, not {quote(pickle_protocol)}")
    check_progress_argument(progress)
    writer = new_writer(target, extra_files, pickle_protocol)
    for name, content in _mapping("executorch_files", executorch_files).items():
        writer.add_file(paths.EXECUTORCH + name, Buffer(content))
    with paused_collector():
        encoder = ProgramEncoder()
        encoded = {
            name: encode_checked(encoder, name, program, opset_version, strip)
            for name, program in programs.items()
        }
        if aoti_files is None:
            for model, usage in encoded.values():
                writer.add_model(model, usage)
        else:
            from pt2kit.api.packaging import add_compiled

            add_compiled(writer, programs, encoded, aoti_files, share_weights)
    writer.write(f, progress)
    return f


def new_writer(target: str | None, extra_files: object, protocol: int = 2) -> Writer:
    release = (
        versions.nearest_release(torch.__version__)
        if target is None
        else versions.find_release(target)
    )
    writer = Writer(release, is_explicit=target is not None, protocol=protocol)
    writer.add_extra_files(_mapping("extra_files", extra_files))
    return writer


def encode_checked(
    encoder: ProgramEncoder,
    name: str,
    program: ExportedProgram,
    opset_version: Mapping[str, int] | None,
    strip: bool,
) -> tuple[Model, Usage]:
    model = encoder.encode(name, program, opset_version)
    if strip:
        strip_model(model)
    return model, check_model(model, UNLIMITED, Trust(True), is_saving=True).usage


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {quote(value)}")
    return value or {}


def programs_by_name(programs: object) -> Mapping[str, ExportedProgram]:
    if isinstance(programs, ExportedProgram):
        return {paths.DEFAULT_MODEL: programs}
    if programs is not None and not isinstance(programs, Mapping):
        raise TypeError(_not_a_program("exported_programs", programs))
    for name, program in (programs or {}).items():
        check_model_name(name)
        if not isinstance(program, ExportedProgram):
            raise TypeError(_not_a_program(f"exported_programs[{name!r}]", program))
    return programs or {}


def _not_a_program(name: str, value: object) -> str:
    remedy = (
        "Export it first, with torch.export.export(module, example_args)"
        if isinstance(value, torch.nn.Module)
        else "The program comes first and the file second in save(ep, f)"
    )
    return f"{name} must be an ExportedProgram, not {type(value).__name__}. {remedy}"
