"""Programs and their compiled builds, into one writer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from pt2kit.archive import paths
from pt2kit.archive.builds import Build, add_models
from pt2kit.archive.builds.gathering import borrow_weights, unify_storages
from pt2kit.archive.builds.interfaces import interface_of
from pt2kit.archive.builds.records import NUMBERED_WEIGHT
from pt2kit.archive.builds.source import Source
from pt2kit.archive.model import Model, Usage
from pt2kit.archive.writer import Writer, check_model_name
from pt2kit.bridge.aliasing import may_write
from pt2kit.bridge.describe import Describer
from pt2kit.bridge.descriptions import Descriptions
from pt2kit.errors import quote, warn
from pt2kit.runtime.aoti.compiling import gather_build

#: With any of these, the caller may have let the compiler put values of weights in the code.
_FOLDING_OPTIONS = {"always_keep_tensor_constants", "joint_graph_constant_folding"}


def add_compiled(
    writer: Writer,
    programs: Mapping[str, ExportedProgram],
    encoded: Mapping[str, tuple[Model, Usage]],
    aoti_files: Sequence[Any] | Mapping[str, Sequence[Any]],
    share_weights: bool,
    compiled_with: Mapping[str, Any] | None = None,
    include_programs: bool = True,
) -> None:
    """`compiled_with` has the caller's options, if it was pt2kit that ran the compiler."""
    describe, builds = Describer(Descriptions().tensor), {}
    is_named = isinstance(aoti_files, Mapping)
    named: Any = aoti_files if is_named else {paths.DEFAULT_MODEL: aoti_files}
    for name, files in named.items():
        check_model_name(name)
        where = f"aoti_files[{name!r}]" if is_named else "aoti_files"
        build = builds[name] = gather_build(files, describe, where)
        build.shares_weights, build.holds_program = share_weights, compiled_with is not None
        if name in encoded:
            _link(build, encoded[name][0], programs[name], compiled_with)
        _warn_if_unshared(name, build)
    add_models(writer, encoded if include_programs else {}, builds)


def _link(
    build: Build, model: Model, program: ExportedProgram, compiled_with: Mapping[str, Any] | None
) -> None:
    if build.source is None:
        return
    build.interface = known = interface_of(model, build.source)
    if known is None:
        warn(
            f"The build {quote(model.name)} has other inputs or outputs than the program of "
            'that name, so runtime="auto" may run either. Give them different names.'
        )
        return
    known.keeps_parameters = not may_write(program, set(program.graph_signature.parameters))
    is_unfolded = compiled_with is not None and _FOLDING_OPTIONS.isdisjoint(compiled_with)
    if is_unfolded and _has_original_names(build.source, model):
        known.unused, known.inside = known.unused + known.inside, []  # It was dead code.
    if build.shares_weights:
        borrow_weights(build, model)
    if different := unify_storages(build, model):
        warn(
            f"The build {quote(model.name)} and the program of that name have different values "
            f"for {quote(different, 300)}, so their results will differ. Compile the program "
            'again, with an "aot_inductor.output_path" that no other model has.'
        )


def _has_original_names(source: Source, model: Model) -> bool:
    """Freezing, or taking a tensor subclass apart, leaves weights under new names."""
    return all(
        c.fqn in model.state or c.fqn in model.constants or c.fqn.startswith(NUMBERED_WEIGHT)
        for c in source.constants
    )


def _warn_if_unshared(name: str, build: Build) -> None:
    source = build.source
    is_inside = source is not None and source.constants and source.has_weights
    if build.shares_weights and (is_inside or build.has_opaque_blob):
        warn(
            f"The build {quote(name)} holds its weights in a form that cannot be shared, so they "
            "are stored again. Compile it with pt2kit.aoti_compile_and_package, or with "
            '"aot_inductor.package_constants_in_so" off, and without freezing.'
        )
