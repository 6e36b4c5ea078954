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
    """Holds what `load_pt2` has loaded."""

    exported_programs: dict[str, ExportedProgram]
    """The programs by name."""
    aoti_runners: Mapping[str, CompiledModel]
    """The builds by name. The code of one is loaded when it is taken out."""
    extra_files: dict[str, Any]
    """Text, bytes or JSON values by name."""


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

    It keeps the graph with its names and metadata, the ranges and guards, and the weights' strides,
    ties and layouts. The metadata ``custom`` may hold plain data, enums, dtypes and devices, and
    ``graph_module.meta["dim_names"]`` has the name of each ``Dim``. A program that shares state
    with another is loaded alone, with a warning.

    Import custom operators, tensor subclasses and torchbind classes first. A namedtuple, dataclass
    or ``ModelOutput`` that the process has not registered gets a stand-in with the same fields, and
    ``example_inputs`` has an instance of each input's. For a ``DynamicCache``, pass on the stand-in
    that another program returned.

    Its ``module()`` gives the ``GraphModule`` that torch's would, on the same weights and with any
    edits, but sooner. That raises torch's own errors for a wrong size or structure, and applies the
    other rules of `ProgramModule` unless you set ``validate_inputs = False``. It cannot be pickled,
    and a deep copy lacks those rules, as does the module of a copied or derived program. Do not
    clone a program through its ``__dict__``, since the clone would run the original. After
    ``unflatten``, a string input with quotes or escapes may need ``check_input_constraints =
    False``.

    Args:
        extra_files: A dict that receives every extra file of the archive.
        expected_opset_version: Versions by name. A recorded one that differs is an error, and a
            missing one a warning.
        device: The one device to load to. It is short for `map_location`, so give only one.
        map_location: Where the weights and the devices in the graph go. One device takes everything
            but the CPU part of a program that also uses another. In a dict, ``"cuda"`` matches
            every index. A function is called as by ``torch.load``, once for each device. ``"meta"``
            reads no weight. Autocast follows its tensors, and may cast other operators there.
        mmap: Make the weights copy-on-write views of the file, which nothing may then overwrite in
            place. On a URL it has an effect only with a cache.
        prefetch: With `mmap`, first pull the weights into the page cache in large reads.
        verify: Check the CRC of every member that is read.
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
    """Load all that an archive holds, or with `model` only that one, as torch's does.

    Weights that were one storage when saved are one again, and those that were only equal never see
    each other's writes. The programs share their state, and the builds share another.

    Args:
        load_weights_from_disk: It changes nothing, since a build gets its weights wherever they
            lie.

    `load` and `aoti_load_package` describe the other options.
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
