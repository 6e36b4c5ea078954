"""Recording an archive's answers, checking them, and finding where two archives part."""

from __future__ import annotations

from pt2kit.container import File
from pt2kit.container.pinning import SignatureBundle
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import with_parameter_renamed
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument, check_progress_argument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import REPLAY_MMAP, Loading, LoadOptions
from pt2kit.replay.checking import CheckReport, check_archive
from pt2kit.replay.comparing import Comparison, compare_files
from pt2kit.replay.distance import Tolerances, TolerancesArgument
from pt2kit.replay.examples import ExamplesArgument


def record(
    src: File,
    dst: File,
    examples: ExamplesArgument = None,
    *,
    model: str | None = None,
    replace: bool = False,
    runtime: str = "python",
    device: MapLocation = None,
    ignore_machine: bool = False,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write `src` as `dst`, which may be the same path, with calls and their answers recorded.

    Args:
        examples: True for the sample inputs, or a list of calls, which run in order from the saved
            state, or another archive, whose examples are taken with their answers. They are added
            to those that are there. By default the answers of those are recorded
            again, and a model that has none gets its sample inputs.
        model: Only this model. It is also that of each call which names none.
        replace: Drop the examples that are there.

    `check` describes the other options.
    """
    from pt2kit.replay.recording import record_archive

    src, dst, examples = bind_urls(
        src, dst, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    check_progress_argument(progress)
    with with_parameter_renamed("map_location", "device"):
        record_archive(
            src,
            dst,
            examples,
            model=model,
            is_replacing=replace,
            runtime=runtime,
            device=device,
            ignore_machine=ignore_machine,
            trust=trust,
            limits=limits,
            progress=progress,
        )


def check(
    f: File,
    *,
    model: str | None = None,
    runtime: str = "python",
    device: MapLocation = None,
    tolerances: TolerancesArgument = None,
    ignore_machine: bool = False,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> CheckReport:
    """Replay the recorded examples. An archive that has none does not pass.

    Args:
        model: Only this model's outputs and state.
        runtime: As in `load_module`.
        device: Where to run, as with ``map_location``.
        tolerances: ``rtol`` or ``(rtol, atol)`` for every floating-point dtype, or a dict of them
            by dtype. Without an ``atol``, that follows from the rounding of an element's
            neighbours.
        progress: Called with the calls made so far and the total.

    `load` describes the other options.
    """
    allowed = Tolerances(tolerances)
    check_progress_argument(progress)
    options = LoadOptions(
        map_location=device,
        mmap=REPLAY_MMAP,
        sha256=sha256,
        signature=signature,
        trust=trust,
        limits=limits,
        storage_options=storage_options,
        cache_dir=cache_dir,
    )
    with with_parameter_renamed("map_location", "device"):
        loading = Loading(f, options)
        with loading.reader:
            return check_archive(loading, model, runtime, allowed, ignore_machine, progress)


def compare(
    a: File,
    b: File | None = None,
    *,
    examples: ExamplesArgument = None,
    model: str | tuple[str, str] | None = None,
    runtime: str | tuple[str, str] = "python",
    device: MapLocation | tuple[MapLocation, MapLocation] = None,
    tolerances: TolerancesArgument = None,
    page: File | None = None,
    ignore_machine: bool = False,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Comparison:
    """Run two archives, or `a` twice, on the same inputs, and find the first place where they part.

    Each of `model`, `runtime` and `device` is one value for both sides, or a pair.

    Args:
        examples: The calls, as for `record`. By default they are the recorded ones of `a` or else
            of `b`, or else the sample inputs.
        page: Where to write the graph page of `a`, coloured by error.
        progress: Called with the values compared so far and the total, which may grow.

    `check` describes the other options.
    """
    allowed = Tolerances(tolerances)
    check_progress_argument(progress)
    a, b, page, examples = bind_urls(
        a, b, page, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    with with_parameter_renamed("map_location", "device"):
        return compare_files(
            a,
            b,
            examples,
            model=model,
            runtime=runtime,
            device=device,
            tolerances=allowed,
            page=page,
            ignore_machine=ignore_machine,
            trust=trust,
            limits=limits,
            progress=progress,
        )
