"""Compiling, packaging and loading AOTInductor builds."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.archive.sharing import sharing_groups, state_of
from pt2kit.container import File
from pt2kit.container.files import path_of
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument, check_progress_argument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading, LoadOptions, RunnerOptions
from pt2kit.runtime.aoti.runner import CompiledModel
from pt2kit.runtime.loader import modules_of

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from pt2kit.container.pinning import SignatureBundle
    from pt2kit.replay.distance import TolerancesArgument
    from pt2kit.replay.examples import ExamplesArgument

F = TypeVar("F", bound=File)
_OUTPUT_PATH = "aot_inductor.output_path"


def aoti_compile_and_package(
    exported_program: ExportedProgram | Mapping[str, ExportedProgram],
    _deprecated_unused_args: Any = None,
    _deprecated_unused_kwargs: Any = None,
    *,
    package_path: File | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
    include_program: bool = True,
    share_weights: bool = False,
    extra_files: Mapping[str, Any] | None = None,
    target: str | None = None,
    examples: ExamplesArgument = None,
    tolerances: TolerancesArgument = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Any:
    """Compile a program with AOTInductor, write it as an archive, and return `package_path`.

    torch's compiler refuses a program that writes to one view of a storage and reads another. A
    program with a raw Triton kernel is stored as its build alone, with a warning.

    Args:
        exported_program: One program, or a dict of them by name.
        package_path: A path, a binary file or an fsspec URL. By default, a new path in the
            temporary folder.
        inductor_configs: Options for torch's compiler.
        include_program: Also store the program, without stack traces or sample values.
        share_weights: Store equal weights once across all models. Only pt2kit loads the result.
        target: The torch release whose ``torch.export.load`` must read the program too, which takes
            a second copy of the weights.
        examples: As for `save`. The build must give the program's answers, or nothing is written.
        tolerances: How far those answers may be off, as for `check`.

    `save` describes the other options.
    """
    from pt2kit.fx.encode.program import ProgramEncoder
    from pt2kit.fx.saving import new_writer, portable_programs, programs_by_name, warn_of_loading
    from pt2kit.runtime.aoti.compile import compile_program, linked_builds, require_default_dtype

    programs = programs_by_name(exported_program)
    configs = inductor_configs or {}
    if not programs:
        raise TypeError(f"exported_program must be an ExportedProgram, not {exported_program!r}")
    if _deprecated_unused_args is not None or _deprecated_unused_kwargs is not None:
        warn("args and kwargs are ignored: the program's own example_inputs are used.")
    if not isinstance(configs, Mapping):
        raise TypeError(f"inductor_configs must be a dict, not {quote(configs)}")
    if configs.get(_OUTPUT_PATH):
        raise ValueError(f'Pass package_path instead of the option "{_OUTPUT_PATH}"')
    # Compiling takes minutes, so a wrong argument should fail before it.
    if package_path is not None:
        path_of(package_path, "write")
    output, examples = bind_urls(
        package_path, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    check_progress_argument(progress)
    writer = new_writer(target, extra_files)
    encoder = ProgramEncoder()
    encoded = {}
    for name, program in programs.items():
        try:
            encoded[name] = encoder.encode(name, program, strip=True)
        except UnsupportedError:
            if include_program:  # Otherwise the build's source will have to describe it.
                raise
    for name, checked in encoded.items():
        require_default_dtype(checked, f"Program {quote(name)}")
    proof = None
    if examples is not None and examples is not False:
        from pt2kit.replay.recording import BuildProof

        proof = BuildProof(examples, programs, encoded, tolerances)
    elif tolerances is not None:
        raise ValueError("tolerances has no effect without examples")
    with tempfile.TemporaryDirectory(prefix="pt2kit-", ignore_cleanup_errors=True) as scratch:
        # With no program to take it from, state inside a library could not be shared.
        is_outside = share_weights or (
            not include_program and bool(sharing_groups(state_of(encoded, {})))
        )
        files = {}
        for name, program in programs.items():
            # In one folder, models that differ only in their weights overwrite each other's files.
            own = {**configs, _OUTPUT_PATH: tempfile.mkdtemp(dir=scratch)}
            written = encoded[name].written if name in encoded else ()
            files[name] = compile_program(
                program, written, own, is_outside, f"Program {quote(name)}"
            )
        builds = linked_builds(files, encoded, encoder.value_encoder(), share_weights, configs)
        included = portable_programs(encoded) if include_program else {}
        writer.add_models(included, builds)
        warn_of_loading(writer, included)
        if proof is not None:
            proof.add_to(writer)
        if package_path is None:
            package_path = output = os.path.join(tempfile.mkdtemp(prefix="pt2kit-"), "model.pt2")
        writer.write(output, progress)
    return package_path


def package_aoti(
    archive_file: F,
    aoti_files: Sequence[Any] | Mapping[str, Sequence[Any]],
    *,
    share_weights: bool = False,
    target: str | None = None,
    examples: ExamplesArgument = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> F:
    """Write compiled code alone to the file `archive_file`, and return that.

    The compiling machine's folders are blanked in the sources and, on Linux, in the library. A
    package of sources alone keeps them.

    `package_pt2` describes the other options.
    """
    from pt2kit.api.save import package_pt2

    return package_pt2(
        archive_file,
        aoti_files=aoti_files,
        share_weights=share_weights,
        target=target,
        examples=examples,
        progress=progress,
        storage_options=storage_options,
        cache_dir=cache_dir,
    )


def aoti_load_package(
    path: File,
    run_single_threaded: bool = False,
    device_index: int = -1,
    *,
    model: str | None = None,
    num_runners: int = 1,
    use_stream_affinity: bool = False,
    ignore_machine: bool = False,
    device: str | torch.device | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> CompiledModel:
    """Load one compiled model, and nothing else. This runs native code from the archive.

    Args:
        path: The file of the archive.
        run_single_threaded: Leave out torch's locks, as CUDA graphs require.
        device_index: Which GPU. By default, that of `map_location`, or else the current one.
        num_runners: How many calls may run at once.
        use_stream_affinity: Keep each GPU stream on one of those. It needs a recent torch.
        ignore_machine: Load a build that seems to be for another CPU, GPU or torch. If it is, the
            process may crash.

    `load` describes the other options.
    """
    options = LoadOptions.among(locals())
    runner_options = RunnerOptions(
        run_single_threaded=run_single_threaded,
        num_runners=num_runners,
        device_index=device_index,
        use_stream_affinity=use_stream_affinity,
        ignore_machine=ignore_machine,
    )
    loading = Loading(path, options)
    with loading.reader as reader, options.worded_as_given():
        names = [reader.select_one(model, "build")]
        loading.warn_of_parted_state(names)
        (runner,) = modules_of(loading, names, "aoti", runner_options).values()
    return runner


def load_package(
    path: File,
    model_name: str = "model",
    run_single_threaded: bool = False,
    num_runners: int = 1,
    device_index: int = -1,
    **options: Any,
) -> CompiledModel:
    """Load the build `model_name`, with the positional parameters of torch's function.

    Args:
        options: Any other keywords of `aoti_load_package`.

    `aoti_load_package` describes the other options.
    """
    options.setdefault("model", None if model_name == DEFAULT_MODEL else model_name)
    return aoti_load_package(
        path, run_single_threaded, device_index, num_runners=num_runners, **options
    )
