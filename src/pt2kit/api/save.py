"""Writing exported programs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch.export import ExportedProgram

from pt2kit.checks.portability import refuse_process_indices
from pt2kit.checks.unused import may_be_blank
from pt2kit.container import File, write_zip
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import quote
from pt2kit.fx.encode.program import ProgramEncoder
from pt2kit.fx.saving import (
    new_writer,
    not_a_program,
    programs_by_name,
    refuse_overwriting_builds,
    warn_of_loading,
)
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import Progress, check_opset_argument, check_progress_argument, within_stack

if TYPE_CHECKING:
    import torch

    from pt2kit.replay.examples import ExamplesArgument
    from pt2kit.tools.weights.renaming import RenameArgument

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
    examples: ExamplesArgument = None,
    cpp: bool = False,
    libraries: bool = False,
    digest: bool = False,
    weights: File | None = None,
    prefix: str = "",
    rename: RenameArgument = None,
    cast: bool = False,
    partial: bool = False,
    ignore_unknown: bool = False,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write a program as an archive, under the name ``model``, as ``torch.export.save`` does.

    A program that calls a raw Triton kernel, a stream or code from ``torch.compile`` is refused, so
    wrap such a kernel with ``torch.library.triton_op``. ExecuTorch's Edge dialect is refused too,
    so save the program from before ``to_edge``.

    A program from ``meta`` that is [in doubt](scale.md#when-to-use-fake-tensors) is first rehearsed
    on fakes of the real device, which may clear it. So do `examples` with the eager model's
    ``outputs``. torch's files record no rehearsal, so load one and save it with `weights`.

    Args:
        ep: The ``ExportedProgram``.
        extra_files: Text, bytes or JSON values by name. Each comes back as it went in.
        opset_version: Whole numbers by name, which ``expected_opset_version`` is checked against.
        pickle_protocol: The protocol of the members that torch expects as pickles.
        target: The torch release that must read the file, such as ``"2.7"``. What it cannot read is
            then an error. By default it is the running release, and that is a warning.
        strip: Leave out stack traces and the values of the sample inputs. The input checks stay.
        examples: Calls to record with their answers, for `check`. True records the sample inputs. A
            list has tuples of arguments, dicts of keywords or an `Example` for each call. Another
            archive gives its examples with their answers, and must have none of other models.
        cpp: Add the plan that lets a C or C++ program run the archive without Python. Loading the
            program and saving it again needs this again.
        libraries: Pack the shared libraries of the operators that are written in C++. A loader that
            lacks those operators loads them if its ``trust`` allows it.
        digest: End the file in its own SHA-256, so that a cache can fetch only what has changed
            even if the reader gives no ``sha256``.
        weights: A checkpoint to stream the weights from: a safetensors file, the index of its
            shards, or their folder. ``hf://org/repo@revision`` names a repository, and on a web
            server a folder's URL ends in ``/``. One name of a tied weight is enough. Real constants
            and non-persistent buffers are kept, and so is a real cache of a program without data.
        prefix: What the program's names have before the checkpoint's, such as ``"model."``.
        rename: A function from the checkpoint's names to the program's, or a dict of rules such as
            ``{"attention.query": "q_proj"}``. A rule replaces or removes whole parts, from dot to
            dot. All apply at once, the longest first, and then the prefix. A name that fits only as
            it was stays so. The rules that an error suggests are a guess, so check them.
        cast: Convert among ``bfloat16``, ``float16``, ``float32`` and ``float64`` with torch's
            rounding, and among the integers. A value that the new dtype cannot hold is an error.
        partial: Keep the parameters and buffers that the checkpoint lacks, in place of an error.
        ignore_unknown: Skip the checkpoint's tensors that the program lacks.
        device: What takes the place of ``meta``, by default the CPU. This machine need not have it.
    """
    if not isinstance(ep, ExportedProgram):
        raise TypeError(not_a_program("ep", ep))
    package_pt2(
        f,
        exported_programs=ep,
        extra_files=extra_files,
        opset_version=opset_version,
        pickle_protocol=pickle_protocol,
        target=target,
        strip=strip,
        examples=examples,
        cpp=cpp,
        libraries=libraries,
        digest=digest,
        weights=weights,
        prefix=prefix,
        rename=rename,
        cast=cast,
        partial=partial,
        ignore_unknown=ignore_unknown,
        device=device,
        progress=progress,
        storage_options=storage_options,
        cache_dir=cache_dir,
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
    examples: ExamplesArgument = None,
    cpp: bool = False,
    libraries: bool = False,
    digest: bool = False,
    weights: File | None = None,
    prefix: str = "",
    rename: RenameArgument = None,
    cast: bool = False,
    partial: bool = False,
    ignore_unknown: bool = False,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> F:
    """Write several programs or builds as one archive, with their weights once, and return `f`.

    A build must have the inputs, outputs and parameter values of the program of its name. With
    `weights`, programs share the weights and the state that they shared on ``meta``.

    Args:
        exported_programs: One program, which is named ``model``, or several by name.
        aoti_files: What ``torch._inductor.aot_compile`` returned, or several such lists by name. A
            build has the name of the program that it was compiled from.
        executorch_files: Bytes by name, such as a ``.pte`` file, for ``data/executorch/``.
        share_weights: Store the builds' weights once with the programs', and with each other's.
            Only pt2kit loads such a build. Compile it with ``aot_inductor.package_constants_in_so``
            off and ``always_keep_tensor_constants`` on. A build with pickled weights beside its
            program is always written so, with a warning.

    `save` describes the other options.
    """
    if all(part is None for part in (exported_programs, aoti_files, extra_files, executorch_files)):
        raise ValueError("Nothing to save: pass exported_programs, aoti_files or extra_files")
    output, weights, examples = bind_urls(
        f, weights, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    programs = programs_by_name(exported_programs)
    check_opset_argument("opset_version", opset_version)
    if type(pickle_protocol) is not int or not -1 <= pickle_protocol <= 5:
        raise ValueError(f"pickle_protocol must be from 0 to 5, not {quote(pickle_protocol)}")
    if not isinstance(libraries, bool):
        raise TypeError(f"libraries must be True or False, not {quote(libraries)}")
    check_progress_argument(progress)
    writer = new_writer(target, extra_files, pickle_protocol, executorch_files)
    if weights is None and (prefix or rename or cast or partial or ignore_unknown or device):
        raise ValueError(
            "prefix, rename, cast, partial, ignore_unknown and device are options of weights"
        )
    with paused_gc(), within_stack("The archive"):
        encoder = ProgramEncoder()
        builds = {}
        checked = {
            name: encoder.encode(name, ep, opset_version, strip) for name, ep in programs.items()
        }
        for program in checked.values():
            refuse_process_indices(program)
        if aoti_files is not None:
            from pt2kit.runtime.aoti.compile import linked_builds

            refuse_overwriting_builds(output, aoti_files)
            builds = linked_builds(aoti_files, checked, encoder.value_encoder(), share_weights)
    with ExitStack() as opened:
        if weights is not None:
            from pt2kit.fx.filling import fill_programs
            from pt2kit.tools.weights.replace import Replacer

            replacer = Replacer(
                prefix=prefix,
                rename=rename,
                cast=cast,
                partial=partial,
                ignore_unknown=ignore_unknown,
                device=device,
            )
            proved: Collection[str] = ()
            if isinstance(examples, list | tuple):
                from pt2kit.replay.proof import proved_models

                proved = proved_models(examples, list(programs))
            checked = fill_programs(
                programs,
                checked,
                builds,
                replacer=replacer,
                checkpoint=weights,
                output=output,
                opened=opened,
                proved=proved,
            )
        elif any(map(may_be_blank, checked.values())):
            from pt2kit.fx.filling import note_blanks

            note_blanks(programs, checked)
        if cpp:
            from pt2kit.fx.forms import add_forms

            for program in checked.values():
                add_forms(program)
        if libraries:
            from pt2kit.objects.libraries import library_members

            for name, data in library_members(checked.values()).items():
                writer.add_file(name, data)
        # The collector is never paused while a server is waited for.
        with paused_gc() if weights is None else nullcontext(), within_stack("The archive"):
            writer.add_models(checked, builds)
            if cpp:
                writer.add_plan()
        warn_of_loading(writer, checked)
        if examples is not None and examples is not False:
            from pt2kit.replay.recording import add_examples

            add_examples(writer, examples, programs, builds)
        write_zip(output, writer.members(), progress, digest=digest)
    return f
