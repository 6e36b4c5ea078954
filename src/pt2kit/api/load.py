"""Reading exported programs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram

from pt2kit.container import File
from pt2kit.container.urls import CacheDir, StorageOptions
from pt2kit.errors import quote
from pt2kit.fx.decode.program import load_programs
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading, LoadOptions, RunnerOptions

if TYPE_CHECKING:
    import torch

    from pt2kit.container.pinning import SignatureBundle
    from pt2kit.runtime.aoti.runner import CompiledModel


@dataclasses.dataclass
class PT2ArchiveContents:
    """What `load_pt2` returns."""

    exported_programs: dict[str, ExportedProgram]
    aoti_runners: Mapping[str, CompiledModel]
    extra_files: dict[str, Any]


def load(
    f: File,
    *,
    extra_files: MutableMapping[str, Any] | None = None,
    expected_opset_version: Mapping[str, int] | None = None,
    model: str | None = None,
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
) -> ExportedProgram:
    """Load one program, as ``torch.export.load`` does, from an archive of any torch release.

    Args:
        f: A path, a binary file or an fsspec URL.
        extra_files: A dict that receives every extra file of the archive.
        expected_opset_version: Versions that the program must have been saved with.
        model: Which program. By default it is the only one, or else the one named ``model``.
        device: The one device to load to, in place of `map_location`.
        map_location: As in ``torch.load``. With ``"meta"`` no weight is read.
        mmap: Make the weights copy-on-write views of the file, which nothing may then
            overwrite in place.
        prefetch: With `mmap`, first pull the weights into the page cache in large reads.
        verify: Check the CRC of every member that is read.
        sha256: The digest that the whole file must have. A private copy is checked and then read.
        signature: A signature that the whole file must have, checked in the same way.
        trust: True, or the names of operators and classes to allow that are refused by default.
        limits: Caps on what the archive may ask for.
        progress: Called with the bytes of tensor data read so far and the total.
        storage_options: For the fsspec backend of a URL. With URLs of several kinds in one call,
            a dict of them by scheme.
        cache_dir: A folder that keeps what is fetched, for all of this user's processes. By default
            it is ``$PT2KIT_CACHE_DIR``. Without that, or with False, nothing is cached.
    """
    options = LoadOptions.among(locals())
    if extra_files is not None and not isinstance(extra_files, MutableMapping):
        raise TypeError(f"extra_files must be a dict to fill, not {quote(extra_files)}")
    loading = Loading(f, options)
    with loading.reader as reader, options.worded_as_given():
        names = [reader.select_one(model)]
        loading.warn_of_parted_state(names)
        (program,) = load_programs(loading, names).values()
        if extra_files is not None:
            extra_files.update(reader.extra_files())
    return program


def load_pt2(
    f: File,
    *,
    expected_opset_version: Mapping[str, int] | None = None,
    run_single_threaded: bool = False,
    num_runners: int = 1,
    device_index: int = -1,
    load_weights_from_disk: bool = False,
    use_stream_affinity: bool = False,
    ignore_machine: bool = False,
    model: str | None = None,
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
) -> PT2ArchiveContents:
    """Load all that an archive holds, or with `model` only that one.

    A build's code is loaded when it is taken out of ``aoti_runners``. It gets its weights wherever
    they lie, so `load_weights_from_disk` changes nothing. `load` and `aoti_load_package` describe
    the other options.
    """
    options = LoadOptions.among(locals())
    runner_options = RunnerOptions(
        run_single_threaded=run_single_threaded,
        num_runners=num_runners,
        device_index=device_index,
        use_stream_affinity=use_stream_affinity,
        ignore_machine=ignore_machine,
    )
    loading = Loading(f, options)
    with contextlib.ExitStack() as opened, options.worded_as_given():
        reader = opened.enter_context(loading.reader)
        names = reader.select(None if model is None else [model])
        loading.warn_of_parted_state(names)
        programs = load_programs(loading, [name for name in names if name in reader.program_names])
        contents = PT2ArchiveContents(programs, {}, reader.extra_files())
        if builds := [name for name in names if name in reader.build_files]:
            from pt2kit.runtime.loader import Runners

            contents.aoti_runners = Runners(loading, builds, runner_options)
            opened.pop_all()
    return contents
