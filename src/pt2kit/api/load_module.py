"""The short way from a file to answers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from pt2kit.container import File
from pt2kit.container.urls import CacheDir, StorageOptions
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading, LoadOptions, RunnerOptions
from pt2kit.runtime.loader import modules_of
from pt2kit.runtime.module import ProgramModule
from pt2kit.runtime.registry import wanted_by

if TYPE_CHECKING:
    import torch

    from pt2kit.container.pinning import SignatureBundle
    from pt2kit.runtime.session import Session


def load_module(
    f: File,
    runtime: str = "python",
    *,
    expected_opset_version: Mapping[str, int] | None = None,
    model: str | None = None,
    share_state: bool | None = None,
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
) -> ProgramModule:
    """Load one model as a `ProgramModule`, which is ready much sooner than ``load(f).module()``.

    A program with an unusual higher-order operator, such as ``flex_attention``, runs through FX and
    so starts more slowly.

    Args:
        runtime: ``"python"``; ``"cpp"`` for pt2kit's C++ interpreter, which is compiled on first
            use; ``"fast"`` for that with passes and kernels for inference; ``"aoti"`` for the
            archive's compiled code; ``"auto"`` for that where it can run here, and otherwise the
            program, with a warning that says why; or ``"native"``, which is another name for
            ``"cpp"``. The module's ``runtime`` attribute says which one runs it.
        share_state: False loads a program that shares state with another, or looks as if it does,
            with a state of its own. Otherwise that is refused.

    `load` and `aoti_load_package` describe the other options.
    """
    options = LoadOptions.among(locals())
    runner_options = RunnerOptions(ignore_machine=ignore_machine)
    wanted = wanted_by(runtime)
    loading = Loading(f, options)
    with loading.reader as reader, options.worded_as_given():
        name = reader.select_one(model, wanted)
        return modules_of(loading, [name], runtime, runner_options, share_state=share_state)[name]


def load_modules(
    f: File,
    runtime: str = "python",
    *,
    expected_opset_version: Mapping[str, int] | None = None,
    model: str | Collection[str] | None = None,
    share_state: bool | None = None,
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
) -> Session:
    """Load an archive's models as a `Session`, with the weights once and the state shared.

    Args:
        model: One name or several. By default, all that `runtime` can run.
        share_state: Whether state that looks shared is, in an archive that does not say: one that
            torch wrote, or whose programs were saved apart. False also allows leaving out a model
            that shares state. What the archive does say of the loaded models holds either way.
            State looks shared if some program writes to it and it has one dtype, layout and name in
            each, and None then raises an error. With True it starts from the first model's values,
            and the models have their other weights in common too, unless two of one name differ.

    `load_module` describes the other options.
    """
    from pt2kit.runtime.session import first_session

    options = LoadOptions.among(locals())
    runner_options = RunnerOptions(ignore_machine=ignore_machine)
    wanted = wanted_by(runtime)
    loading = Loading(f, options)
    with loading.reader as reader, options.worded_as_given():
        names = list(dict.fromkeys(reader.select(model, wanted)))
        if not names:
            names = [reader.select_one(None, wanted)]
        modules = modules_of(loading, names, runtime, runner_options, share_state=share_state)
        return first_session(modules)
